"""What the benchmarks need to know about this Linux machine."""

import platform
from pathlib import Path


def cpu_name() -> str:
    return _cpu_info().get("model name", platform.machine())


def cpu_features() -> set[str]:
    info = _cpu_info()
    return set(info.get("flags", info.get("Features", "")).split())  # x86 and Arm name the field differently.


def _cpu_info() -> dict[str, str]:
    fields = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}
