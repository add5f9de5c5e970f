"""What this process may use of the machine. A container's limits are in its cgroup, not in the host's totals."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, psutil.cpu_count(logical=False) or cores)  # two threads on one core only slow each other
    match _limit("cpu.max"):
        case [quota, period]:
            return min(cores, math.ceil(quota / period))
        case _:
            return cores


def usable_memory() -> int:
    return min([psutil.virtual_memory().available, *_limit("memory.max")])


def _limit(name: str) -> list[int]:
    try:
        return [int(word) for word in (CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no such controller, or the word "max"
        return []
