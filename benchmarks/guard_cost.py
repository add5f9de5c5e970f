"""Times the guard's own work inside real decode steps. End to end, the machine's noise is larger than that.

Streams with a long context share all but their last pages through the prefix cache. Their page tables have the full
length, so the guard's work is the same, while attention finds more in the processor's caches than it would otherwise.
The step is thus shorter, and the guard's share is overstated.
"""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import rich
from rich.table import Column, Table

from benchmarks.checkpoint import DEFAULT_MODEL
from benchmarks.host import cpu_name
from benchmarks.progress import progress
from benchmarks.prompts import Corpus
from packhorse.engine.engine import Engine
from packhorse.engine.loading import load_engine
from packhorse.engine.machine import usable_cores
from packhorse.engine.request import Request, SamplingParams
from packhorse.engine.settings import Settings
from packhorse.formats.source import ModelSource

STREAMS = (1, 16, 64)
SHORT, LONG = 128, 8192
OWN_TOKENS = 8
STEPS = 32  # each stream fills two pages, which `full` must seal


@dataclass(frozen=True)
class Cost:
    mode: str
    streams: int
    context: int
    step_seconds: float
    guard_seconds: float


class Stopwatch:
    """Adds up the time spent in some methods. The cost of asking the time counts against them."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def watch(self, owner: object, name: str) -> None:
        method: Callable[..., Any] = getattr(owner, name)

        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            result = method(*args)
            self.seconds += time.perf_counter() - start
            return result

        setattr(owner, name, timed)


def time_steps(engine: Engine, stopwatch: Stopwatch, prompts: list[list[int]]) -> tuple[float, float]:
    """The mean seconds of a step in which all streams decode, and of the guard within it."""
    params = SamplingParams(max_tokens=LONG, temperature=0)
    jobs = [engine.add(Request(str(i), tuple(prompt), params)) for i, prompt in enumerate(prompts)]
    while not all(job.generated for job in jobs):
        engine.step()
    stopwatch.seconds, start = 0, time.perf_counter()
    for _ in range(STEPS):
        if sum(output.token is not None for output in engine.step()) != len(jobs):
            raise SystemExit("A stream was aborted or preempted, so the step is not the one to be measured.")
    elapsed = time.perf_counter() - start
    for job in jobs:
        engine.remove(job.request.id)
    return elapsed / STEPS, stopwatch.seconds / STEPS


def measure(model: str, mode: str) -> list[Cost]:
    source = ModelSource(model)
    engine, info = load_engine(Settings(model, kv_guard=mode), source)
    stopwatch, corpus = Stopwatch(), Corpus(source.folder)
    for name in ("sweep", "before_step", "after_step"):
        stopwatch.watch(engine.guard, name)
    if engine.scheduler.pool.seals:
        stopwatch.watch(engine.scheduler.pool.seals, "seal")
    costs = []
    for context in (SHORT, min(LONG, info.max_model_len - 2 * STEPS)):
        shared = [] if context == SHORT else corpus.prompts(1, context - OWN_TOKENS)[0]
        for streams in STREAMS:
            progress(f"{mode}: {streams} streams at {context} tokens")
            prompts = [shared + own for own in corpus.prompts(streams, context - len(shared))]
            costs.append(Cost(mode, streams, context, *time_steps(engine, stopwatch, prompts)))
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.guard_cost", description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face id or a folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    args = parser.parse_args()
    costs = [cost for mode in ("tags", "full") for cost in measure(args.model, mode)]
    if args.json:
        setup = {"model": args.model, "cpu": cpu_name(), "cores": usable_cores()}
        print(json.dumps(setup | {"costs": [asdict(cost) for cost in costs]}))
        return
    figures = ("Streams", "Context", "Step, ms", "Guard, ms", "Share")
    table = Table("--kv-guard", *(Column(name, justify="right") for name in figures), title=f"Mean of {STEPS} steps")
    for cost in costs:
        times = f"{cost.step_seconds * 1e3:.1f}", f"{cost.guard_seconds * 1e3:.3f}"
        share = f"{cost.guard_seconds / cost.step_seconds:.2%}"
        table.add_row(cost.mode, str(cost.streams), str(cost.context), *times, share)
    print(f"{args.model} on {usable_cores()} cores of {cpu_name()}")
    rich.print(table)


if __name__ == "__main__":
    main()
