"""Measures peak resident memory from a first start through a workload, and how soon a second start answers.

Flags that are not listed here go to `packhorse serve`.
"""

import argparse
import json
import time
from dataclasses import asdict, dataclass
from tempfile import TemporaryDirectory

import rich
from rich.table import Column, Table

from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder
from benchmarks.host import cpu_name
from benchmarks.progress import progress
from benchmarks.prompts import Corpus
from benchmarks.server import serve
from packhorse.engine.machine import usable_cores

MB = 1_000_000
ALLOWANCE_BYTES = 600 * MB  # For all that is neither weights nor pool.

STREAMS = 16
PROMPT_TOKENS = 512
NEW_TOKENS = 16
SHORT_PROMPT_TOKENS = 16

# Pages become resident when first written, so the unused part of a large pool would hide other memory in the budget.
SMALL_POOL = ["--kv-cache-memory-bytes", "128MiB"]


@dataclass(frozen=True)
class FirstStart:
    seconds_to_ready: float
    weights_bytes: int
    pool_bytes: int
    pool_share_filled: float
    budget_bytes: int
    peak_bytes_when_ready: int
    peak_bytes: int


def first_start(model: str, flags: list[str], cache_dir: str, corpus: Corpus) -> FirstStart:
    prompts = corpus.prompts(STREAMS, PROMPT_TOKENS)
    with serve(model, flags, {"PACKHORSE_CACHE_DIR": cache_dir}) as server:
        peak_bytes_when_ready = server.peak_resident_bytes()
        progress(f"Ready after {server.seconds_to_ready:.1f} s; running the workload")
        server.client.stream_together(prompts, NEW_TOKENS)
        server.client.complete(prompts[0], 1, echo=True, logprobs=1)  # Needs logits for every prompt token.
        weights_bytes, pool_bytes = server.info["weights_bytes"], server.info["kv_cache_memory_bytes"]
        return FirstStart(
            seconds_to_ready=server.seconds_to_ready,
            weights_bytes=weights_bytes,
            pool_bytes=pool_bytes,
            pool_share_filled=min(1.0, STREAMS * (PROMPT_TOKENS + NEW_TOKENS) / server.info["kv_cache_tokens"]),
            budget_bytes=weights_bytes + pool_bytes + ALLOWANCE_BYTES,
            peak_bytes_when_ready=peak_bytes_when_ready,
            peak_bytes=server.peak_resident_bytes(),
        )


def seconds_to_first_answer(model: str, flags: list[str], cache_dir: str, corpus: Corpus) -> float:
    (prompt,) = corpus.prompts(1, SHORT_PROMPT_TOKENS)
    with serve(model, flags, {"PACKHORSE_CACHE_DIR": cache_dir}) as server:
        server.client.complete(prompt, 1)
        return time.perf_counter() - server.spawned_at


def memory_table(starts: dict[str, FirstStart]) -> Table:
    figures = ["Ready, s", "Weights", "Pool", "Pool filled", "Budget", "Peak when ready", "Peak"]
    table = Table("Pool size", *(Column(name, justify="right") for name in figures))
    table.title = "First start and workload: resident memory in MB"
    table.caption = f"The budget is weights + pool + {ALLOWANCE_BYTES // MB} MB. A filled pool is the strict case."
    for name, start in starts.items():
        table.add_row(
            name,
            f"{start.seconds_to_ready:.1f}",
            f"{start.weights_bytes / MB:.0f}",
            f"{start.pool_bytes / MB:.0f}",
            f"{start.pool_share_filled:.0%}",
            f"{start.budget_bytes / MB:.0f}",
            f"{start.peak_bytes_when_ready / MB:.0f}",
            f"{start.peak_bytes / MB:.0f}",
        )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face id or a folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    args, flags = parser.parse_known_args()
    corpus = Corpus(checkpoint_folder(args.model))

    starts = {}
    with TemporaryDirectory() as cache_dir:
        progress("First start")
        starts["usual"] = first_start(args.model, flags, cache_dir, corpus)
        progress("Second start")
        seconds = seconds_to_first_answer(args.model, flags, cache_dir, corpus)
    with TemporaryDirectory() as cache_dir:
        progress("First start with a small pool")
        starts["small"] = first_start(args.model, flags + SMALL_POOL, cache_dir, corpus)

    if args.json:
        setup = {"model": args.model, "flags": flags, "cpu": cpu_name(), "cores": usable_cores()}
        first_starts = {name: asdict(start) for name, start in starts.items()}
        print(json.dumps(setup | {"first_starts": first_starts, "second_start_seconds": seconds}))
    else:
        print(f"{args.model} on {usable_cores()} cores of {cpu_name()}")
        rich.print(memory_table(starts))
        print(f"A second start answered its first completion {seconds:.2f} s after it was spawned.")


if __name__ == "__main__":
    main()
