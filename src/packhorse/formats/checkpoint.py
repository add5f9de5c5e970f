"""Reads a folder of safetensors shards a few rows at a time, so that no shard is ever resident."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from packhorse.errors import CheckpointError
from packhorse.formats.json_file import read_json_object
from packhorse.formats.numbers import BF16, F32, Floats

SINGLE_SHARD = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"

_LFS_POINTER = b"version https://git-lfs"
_FLOAT_TYPES: dict[str, np.dtype[Any]] = {"BF16": BF16, "F16": np.dtype(np.float16), "F32": F32}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    shard: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


def shard_names(folder: Path) -> list[str]:
    index = folder / SHARD_INDEX
    # As in transformers, the single file wins: saving it over a sharded checkpoint can leave the old index behind.
    if (folder / SINGLE_SHARD).exists() or not index.exists():
        return [SINGLE_SHARD]
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensor names to files.")
    return sorted(set(weight_map.values()))


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.shards = [folder / name for name in shard_names(folder)]
        self.tensors: dict[str, StoredTensor] = {}
        for shard in self.shards:
            for name, tensor in _read_header(shard).items():
                if name in self.tensors:
                    raise CheckpointError(f"Tensor {name} is in both {self.tensors[name].shard} and {shard}.")
                self.tensors[name] = tensor

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Check from the headers alone that all of these tensors can be read."""
        for name, shape in shapes.items():
            tensor = self.tensors.get(name)
            if tensor is None:
                raise CheckpointError(f"Tensor {name} is missing from {self.folder}.")
            if tensor.shape != shape:
                raise CheckpointError(
                    f"Tensor {name} in {tensor.shard} has shape {list(tensor.shape)}, "
                    f"but config.json implies {list(shape)}."
                )
            if tensor.dtype not in _FLOAT_TYPES:
                raise CheckpointError(
                    f"Tensor {name} in {tensor.shard} is {tensor.dtype}; only {', '.join(_FLOAT_TYPES)} can be loaded."
                )

    def read_rows(self, name: str, start: int, count: int) -> Floats:
        """[count, last axis], with all other axes flattened. Any thread may call this."""
        tensor = self.tensors[name]
        dtype, width = _FLOAT_TYPES[tensor.dtype], tensor.shape[-1]
        size = count * width * dtype.itemsize
        with tensor.shard.open("rb") as file:
            file.seek(tensor.offset + start * width * dtype.itemsize)
            data = file.read(size)
        if len(data) != size:
            raise CheckpointError(f"{tensor.shard} was cut short while {name} was being read.")
        return np.frombuffer(data, dtype).reshape(count, width).astype(np.float32)

    def fingerprint(self) -> list[tuple[str, int, int, int]]:
        """Changes when a shard does. Copying tools restore a file's mtime, but none can restore its ctime."""
        states = ((shard.name, shard.stat()) for shard in self.shards)
        return [(name, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for name, state in states]


def _read_header(shard: Path) -> dict[str, StoredTensor]:
    if not shard.is_file():
        remedy = (
            "Packhorse reads weights in safetensors format only" if shard.name == SINGLE_SHARD else "Fetch it again"
        )
        raise CheckpointError(f"{shard} is missing. {remedy}.")
    try:
        with shard.open("rb") as file:
            if file.peek().startswith(_LFS_POINTER):
                raise CheckpointError(f"{shard} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
            # The library checks the header against the file, but doesn't tell where a tensor lies.
            with safe_open(shard, framework="numpy"):
                header_size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_size))
    except SafetensorError as error:
        raise CheckpointError(f"{shard} is truncated or damaged ({error}). Fetch it again.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {shard}: {error.strerror or error}.") from error
    return {
        name: StoredTensor(shard, 8 + header_size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
        if name != "__metadata__"
    }
