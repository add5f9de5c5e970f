"""Serves random-weight slices of Kimi K2.6 and GLM-5.2, and sets decode against the machine's memory bandwidth."""

import argparse
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import rich
from rich.table import Column, Table

from benchmarks.client import decode_rate
from benchmarks.host import cpu_name
from benchmarks.progress import progress
from benchmarks.server import serve
from benchmarks.slices import SLICES
from packhorse.engine.loading import Blueprint
from packhorse.engine.machine import usable_cores
from packhorse.engine.settings import Settings
from packhorse.formats.pages import STRIP_TOKENS, PageLayout
from packhorse.formats.source import ModelSource
from packhorse.formats.specs import Role

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 128, 32, 3
PROBE_BYTES, PROBE_STREAMS = 2**30, 4


@dataclass(frozen=True)
class Result:
    model: str
    weights: str
    prefill_rate: float
    decode_rate: float
    bytes_per_token: int
    bandwidth: float
    bandwidth_share: float


def read_bandwidth() -> float:
    """Bytes a second on all cores. Each reads several places in turn, which keeps more requests in flight."""
    parts = np.ones((usable_cores(), PROBE_STREAMS, PROBE_BYTES // 8 // usable_cores() // PROBE_STREAMS), np.float64)
    with ThreadPoolExecutor(len(parts)) as threads:
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            list(
                threads.map(
                    lambda part: np.einsum("i,i->", part[0], part[1]) + np.einsum("i,i->", part[2], part[3]), parts
                )
            )
            seconds.append(time.perf_counter() - start)
    return parts.nbytes / min(seconds)


def bytes_per_token(blueprint: Blueprint) -> int:
    """The weights that one decoded token reads. Its short context adds under a thousandth."""
    config, matrices = blueprint.model.config, blueprint.weights.load(blueprint.threads).matrices
    routed = config.size("num_experts_per_tok") / config.size("n_routed_experts")
    shares = {Role.EXPERT: routed, Role.VOCABULARY: 0.5}  # the head, but not the table of the same size
    return round(sum(matrix.nbytes * shares.get(spec.role, 1) for spec, matrix in matrices.items()))


def latent_row_bytes(blueprint: Blueprint) -> dict[str, int]:
    latents = blueprint.model.slabs[-1]
    return {name: PageLayout([latents], name, STRIP_TOKENS).page_bytes // STRIP_TOKENS for name in ("bf16", "fp8")}


def measure(model: str, blueprint: Blueprint, weights: str) -> Result:
    size = bytes_per_token(blueprint)
    prompts = np.random.default_rng(0).integers(0, blueprint.model.vocab_size, (ROUNDS, PROMPT_TOKENS)).tolist()
    with serve(blueprint.settings.model, ["--weights", weights]) as server:
        server.client.stream(prompts[0], 2)  # touches every expert's pages
        rounds = [(server.client.stream(prompt, NEW_TOKENS), read_bandwidth()) for prompt in prompts]
    return Result(
        model,
        weights,
        prefill_rate=median(PROMPT_TOKENS / stream.seconds_to_first_token for stream, _ in rounds),
        decode_rate=median(decode_rate([stream]) for stream, _ in rounds),
        bytes_per_token=size,
        bandwidth=median(bandwidth for _, bandwidth in rounds),
        bandwidth_share=median(decode_rate([stream]) * size / bandwidth for stream, bandwidth in rounds),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_models", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    args = parser.parse_args()
    results, row_bytes = [], {}
    for model, cut in SLICES.items():
        with TemporaryDirectory() as folder:
            os.environ["PACKHORSE_CACHE_DIR"] = f"{folder}/cache"
            progress(f"Writing a slice of {model}")
            cut.write(Path(folder))
            for weights in ("auto", "int4"):
                progress(f"{model} with --weights {weights}")
                blueprint = Blueprint(Settings(folder, weights), ModelSource(folder))
                results.append(measure(model, blueprint, weights))
            row_bytes[model] = latent_row_bytes(blueprint)
    if args.json:
        setup = {"cpu": cpu_name(), "cores": usable_cores(), "latent_row_bytes": row_bytes}
        print(json.dumps(setup | {"results": [asdict(result) for result in results]}))
        return
    figures = ("Prefill tok/s", "Decode tok/s", "MB a token", "Memory GB/s", "Share")
    table = Table("Slice", "--weights", *(Column(name, justify="right") for name in figures))
    for each in results:
        rates = f"{each.prefill_rate:.0f}", f"{each.decode_rate:.1f}"
        memory = f"{each.bytes_per_token / 1e6:.0f}", f"{each.bandwidth / 1e9:.1f}", f"{each.bandwidth_share:.0%}"
        table.add_row(each.model, each.weights, *rates, *memory)
    print(f"Random weights, on {usable_cores()} cores of {cpu_name()}")
    rich.print(table)
    print(f"Bytes in a latent row: {row_bytes}")


if __name__ == "__main__":
    main()
