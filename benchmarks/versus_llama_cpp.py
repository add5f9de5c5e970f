"""Times Packhorse, with default flags and through HTTP, against llama.cpp at its best on the same cores."""

import argparse
import json
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from statistics import median

import rich
from rich.table import Column, Table

from benchmarks import llama_timing
from benchmarks.cases import CASES, Case
from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder
from benchmarks.client import Client, decode_rate
from benchmarks.gguf_store import gguf_files
from benchmarks.host import cpu_name
from benchmarks.llama_driver import load_model, require_native_build
from benchmarks.llama_timing import FOUR_BIT_QUANTIZATIONS, WARM_UP_TOKENS, Models, Prompts
from benchmarks.progress import progress
from benchmarks.prompts import Corpus
from benchmarks.server import Server, serve
from packhorse.engine.machine import usable_cores

SETTLE_SECONDS = 0.2  # llama.cpp's threads spin for a moment after their last work.
CAVEAT = "llama.cpp is timed without HTTP or sampling, which favours it."


@dataclass(frozen=True)
class Comparison:
    """Each side's tokens per second in every pair of runs."""

    case: Case
    llama_cpp_setting: str
    packhorse_rates: list[float]
    llama_cpp_rates: list[float]

    @property
    def ratios(self) -> list[float]:
        """The machine's speed drifts, so only runs that were made back to back are compared."""
        return [ours / theirs for ours, theirs in zip(self.packhorse_rates, self.llama_cpp_rates, strict=True)]

    def summary(self) -> dict[str, float]:
        return {
            "packhorse_median": median(self.packhorse_rates),
            "llama_cpp_median": median(self.llama_cpp_rates),
            "ratio_median": median(self.ratios),
            "ratio_min": min(self.ratios),
            "ratio_max": max(self.ratios),
        }


def packhorse_rate(client: Client, case: Case, prompts: Prompts) -> float:
    streams = client.stream_together(prompts, case.new_tokens)
    if case.is_prefill:
        return case.streams * case.prompt_tokens / max(stream.seconds_to_first_token for stream in streams)
    return decode_rate(streams)


def compare(server: Server, models: Models, case: Case, prompts: Prompts, pairs: int) -> Comparison:
    progress(f"{case.name}: trying llama.cpp's settings")
    with server.paused():
        setting = llama_timing.fastest_setting(models, case, prompts)
    ours: list[float] = []
    theirs: list[float] = []

    with llama_timing.timer(models, setting, case, prompts) as llama_cpp_rate:
        server.client.stream(prompts[0][:WARM_UP_TOKENS], new_tokens=2)

        def run_packhorse() -> None:
            time.sleep(SETTLE_SECONDS)
            ours.append(packhorse_rate(server.client, case, prompts))

        def run_llama_cpp() -> None:
            with server.paused():
                theirs.append(llama_cpp_rate())

        order = [run_packhorse, run_llama_cpp]
        for pair in range(1, pairs + 1):
            for run in order:
                run()
            order.reverse()
            progress(f"  Pair {pair} of {pairs}: Packhorse {ours[-1]:.1f} tok/s, llama.cpp {theirs[-1]:.1f} tok/s")
    return Comparison(case, str(setting), ours, theirs)


def comparison_table(comparisons: list[Comparison]) -> Table:
    figures = [Column(name, justify="right", no_wrap=True) for name in ("Packhorse", "llama.cpp", "Ratio (range)")]
    table = Table("Case", *figures, "llama.cpp's best", caption=CAVEAT)
    table.title = f"Tokens per second, median of {len(comparisons[0].ratios)} pairs of runs"
    for comparison in comparisons:
        ratios = comparison.ratios
        table.add_row(
            comparison.case.name,
            f"{median(comparison.packhorse_rates):.1f}",
            f"{median(comparison.llama_cpp_rates):.1f}",
            f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            comparison.llama_cpp_setting,
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.versus_llama_cpp", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face id or a folder")
    parser.add_argument("--pairs", type=int, default=5, help="how many times each engine runs each case")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    args = parser.parse_args()
    if args.pairs < 1:
        parser.error("--pairs must be at least 1")

    require_native_build()
    checkpoint = checkpoint_folder(args.model)
    files, corpus = gguf_files(checkpoint), Corpus(checkpoint)
    with ExitStack() as stack:
        progress("Starting Packhorse and loading llama.cpp")
        server = stack.enter_context(serve(args.model))
        models = {name: stack.enter_context(load_model(files[name])) for name in FOUR_BIT_QUANTIZATIONS}
        comparisons = [
            compare(server, models, case, corpus.prompts(case.streams, case.prompt_tokens), args.pairs)
            for case in CASES
        ]

    if args.json:
        setup = {"model": args.model, "cpu": cpu_name(), "cores": usable_cores(), "caveat": CAVEAT}
        print(json.dumps(setup | {"cases": [asdict(comparison) | comparison.summary() for comparison in comparisons]}))
    else:
        print(f"{args.model} on {usable_cores()} cores of {cpu_name()}")
        rich.print(comparison_table(comparisons))


if __name__ == "__main__":
    main()
