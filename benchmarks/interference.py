"""The gaps between running streams' tokens while long prompts arrive, split and unsplit on the same cores."""

import argparse
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple, dataclass
from itertools import pairwise
from statistics import median

import numpy as np
import rich
from rich.table import Column, Table

from benchmarks.checkpoint import DEFAULT_MODEL, checkpoint_folder
from benchmarks.client import Client
from benchmarks.host import cpu_name
from benchmarks.progress import progress
from benchmarks.prompts import Corpus
from benchmarks.server import serve
from packhorse.engine.machine import usable_cores

STREAMS, STREAM_PROMPT_TOKENS = 4, 32
LONG_PROMPTS, LONG_PROMPT_TOKENS = 2, 2048
QUIET_SECONDS = 2

SETUPS = {
    "unsplit": [],
    "unsplit, steps of 64 tokens": ["--max-num-batched-tokens", "64"],
    "split": ["--disaggregate"],
    "split, int8 prefill": ["--disaggregate", "--prefill-weights", "int8"],
}


@dataclass(frozen=True)
class Result:
    """In seconds."""

    quiet_gap_p50: float
    gap_p50: float
    gap_p95: float
    long_prompt_first_token: float


def gaps(streams: list[list[float]], start: float, end: float) -> list[float]:
    """Those that overlap this stretch of time."""
    return [later - sooner for times in streams for sooner, later in pairwise(times) if later > start and sooner < end]


def measure(client: Client, corpus: Corpus) -> Result:
    streams: list[list[float]] = [[] for _ in range(STREAMS)]
    enough = threading.Event()
    with ThreadPoolExecutor(STREAMS) as threads:
        prompts = corpus.prompts(STREAMS, STREAM_PROMPT_TOKENS)
        followers = [threads.submit(client.follow, *pair, enough) for pair in zip(prompts, streams, strict=True)]
        try:
            while not all(streams) and not any(follower.done() for follower in followers):
                time.sleep(0.05)
            quiet_from = time.perf_counter()
            time.sleep(QUIET_SECONDS)
            start = time.perf_counter()
            long = [client.stream(prompt, 1) for prompt in corpus.prompts(LONG_PROMPTS, LONG_PROMPT_TOKENS)]
        finally:
            enough.set()
        for follower in followers:
            follower.result()
    p50, p95 = np.percentile(gaps(streams, start, long[-1].arrivals[0]), [50, 95]).tolist()
    first_token = median(each.seconds_to_first_token for each in long)
    return Result(median(gaps(streams, quiet_from, start)), p50, p95, first_token)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interference", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face id or a folder")
    parser.add_argument("--rounds", type=int, default=3, help="how many times each setup runs, in turn")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    args = parser.parse_args()
    corpus = Corpus(checkpoint_folder(args.model))
    results: dict[str, list[Result]] = {name: [] for name in SETUPS}
    for number in range(1, args.rounds + 1):
        for name, flags in SETUPS.items():
            progress(f"Round {number} of {args.rounds}: {name}")
            with serve(args.model, flags) as server:
                results[name].append(measure(server.client, corpus))
    if args.json:
        setup = {"model": args.model, "cpu": cpu_name(), "cores": usable_cores()}
        print(json.dumps(setup | {"rounds": {name: list(map(asdict, runs)) for name, runs in results.items()}}))
        return
    figures = ("Quiet gap, ms", "Gap p50, ms", "Gap p95, ms", "p95 against unsplit", "Long prompt, s")
    table = Table(
        "Setup", *(Column(name, justify="right") for name in figures), title=f"Median of {args.rounds} rounds"
    )
    for name, runs in results.items():
        *gap_seconds, first_token = map(median, zip(*map(astuple, runs), strict=True))
        ratio = median(run.gap_p95 / base.gap_p95 for run, base in zip(runs, results["unsplit"], strict=True))
        table.add_row(name, *(f"{gap * 1e3:.0f}" for gap in gap_seconds), f"{ratio:.2f}", f"{first_token:.1f}")
    print(f"{args.model} on {usable_cores()} cores of {cpu_name()}")
    rich.print(table)


if __name__ == "__main__":
    main()
