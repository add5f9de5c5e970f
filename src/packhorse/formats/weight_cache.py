"""Quantizes a checkpoint once, into a file that later starts map into memory.

The file is disposable and has no header: the matrices lie in the manifest's order, codes then scales, each aligned
to 64 bytes. Its name is a hash of all that decides its bytes, and it gets that name only when it is complete.
"""

import hashlib
import logging
import mmap
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import Progress

from packhorse.errors import SettingsError
from packhorse.formats.checkpoint import Checkpoint
from packhorse.formats.numbers import Bytes, Floats, ceil_div, round_up
from packhorse.formats.sizes import format_size
from packhorse.formats.specs import Manifest, MatrixSpec, Role, Rows, Weights
from packhorse.formats.weights import LAYOUT_VERSION, TILE_ROWS, WEIGHT_FORMATS, Matrix, WeightFormat

logger = logging.getLogger(__name__)

PRECISIONS: dict[str, dict[Role, str]] = {
    "int4": {Role.EXPERT: "int4", Role.GENERAL: "int8", Role.ABSORBED: "int8", Role.VOCABULARY: "int8"},
    "int8": {Role.EXPERT: "int8", Role.GENERAL: "int8", Role.ABSORBED: "int8", Role.VOCABULARY: "int8"},
    "fp8": {Role.EXPERT: "fp8", Role.GENERAL: "fp8", Role.ABSORBED: "bf16", Role.VOCABULARY: "bf16"},
    "bf16": {Role.EXPERT: "bf16", Role.GENERAL: "bf16", Role.ABSORBED: "bf16", Role.VOCABULARY: "bf16"},
}

_ALIGNMENT = 64
_BLOCK_VALUES = 1 << 20  # what one thread quantizes at once
_MAX_THREADS = 8  # more would add memory, and wait for the GIL


@dataclass(frozen=True, slots=True)
class _Placement:
    """Where one matrix lies in the file."""

    spec: MatrixSpec
    format: WeightFormat
    offset: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.spec.rows, TILE_ROWS)

    def regions(self) -> list[tuple[int, int]]:
        """The offset and the bytes per tile, of the codes and then of the scales."""
        codes, scales = self.format.tile_bytes(self.spec.columns)
        return [(self.offset, codes), (self._after(self.offset, codes), scales)]

    def end(self) -> int:
        return self._after(*self.regions()[-1])

    def _after(self, offset: int, tile_bytes: int) -> int:
        return round_up(offset + len(self.spec.experts) * self.tiles * tile_bytes, _ALIGNMENT)

    def matrix(self, file: Bytes) -> Matrix:
        shape = (len(self.spec.experts), self.tiles)
        codes, scales = (
            file[offset : offset + shape[0] * shape[1] * size].reshape(*shape, size) for offset, size in self.regions()
        )
        return Matrix(self.format, self.spec.rows, self.spec.columns, codes, scales)


def cache_folder() -> Path:
    if chosen := os.environ.get("PACKHORSE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "packhorse"


class WeightCache:
    """Building one checks the checkpoint's headers against the manifest, and reads no weights."""

    def __init__(self, checkpoint: Checkpoint, manifest: Manifest, precision: str) -> None:
        checkpoint.require(manifest.tensor_shapes())
        self._checkpoint, self._manifest = checkpoint, manifest
        self._placements: list[_Placement] = []
        self.size = 0
        for spec in manifest.matrices:
            self._placements.append(_Placement(spec, _choose_format(checkpoint, spec, precision), self.size))
            self.size = self._placements[-1].end()
        # A family is one folder in one precision. Only its newest file is kept.
        self._family = f"{precision}-{_digest(str(checkpoint.folder.resolve()))}"
        contents = [(placement.format.name, placement.spec) for placement in self._placements]
        key = _digest((LAYOUT_VERSION, checkpoint.fingerprint(), contents))
        self.path = cache_folder() / f"{self._family}-{key}.weights"

    def load(self, threads: int) -> Weights:
        try:
            file = self._map(threads)
        except OSError as error:
            raise SettingsError(
                f"Cannot keep weights in {self.path.parent}: {error}. Set PACKHORSE_CACHE_DIR to another folder."
            ) from error
        vectors = {
            spec: np.concatenate([self._checkpoint.read_rows(name, 0, 1)[0] for name, _ in spec.parts])
            for spec in self._manifest.vectors
        }
        return Weights({placement.spec: placement.matrix(file) for placement in self._placements}, vectors)

    def _map(self, threads: int) -> Bytes:
        path = self.path
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{self._family}.lock")):  # of servers that start together, one does the work
            if not path.exists() or path.stat().st_size != self.size:
                for outdated in path.parent.glob(f"{self._family}-*"):
                    outdated.unlink()  # a server that has it mapped keeps its bytes
                if (free := shutil.disk_usage(path.parent).free) < self.size:
                    raise OSError(f"they take {format_size(self.size)}, and {format_size(free)} is free")
                logger.info("Converting the weights, once, into %s (%s)", path, format_size(self.size))
                _write_atomically(path, self._checkpoint, self._placements, threads)
            with path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_WILLNEED)
        return np.frombuffer(mapping, np.uint8)


def _choose_format(checkpoint: Checkpoint, spec: MatrixSpec, precision: str) -> WeightFormat:
    if spec.role is Role.ROUTER:  # kept exactly, since a rounded router picks other experts
        return WEIGHT_FORMATS["bf16" if checkpoint.tensors[spec.experts[0][0].tensor].dtype == "BF16" else "f32"]
    return WEIGHT_FORMATS[PRECISIONS[precision][spec.role]]


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


def _write_atomically(path: Path, checkpoint: Checkpoint, placements: Sequence[_Placement], threads: int) -> None:
    partial = path.with_suffix(".partial")
    try:
        with (
            partial.open("wb") as file,
            ThreadPoolExecutor(min(threads, _MAX_THREADS)) as workers,
            Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress,
        ):
            file.truncate(placements[-1].end())

            def convert(block: tuple[_Placement, int, range]) -> None:
                placement, expert, rows = block
                values = _read_matrix(checkpoint, placement.spec, expert, rows)
                first_tile = expert * placement.tiles + rows.start // TILE_ROWS
                for data, (offset, size) in zip(placement.format.pack(values), placement.regions(), strict=True):
                    if os.pwrite(file.fileno(), data.tobytes(), offset + first_tile * size) != data.nbytes:
                        raise OSError("the disk is full")

            for placement in progress.track(placements, description="Converting weights"):
                list(workers.map(convert, _blocks(placement)))
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _blocks(placement: _Placement) -> Iterator[tuple[_Placement, int, range]]:
    spec = placement.spec
    height = round_up(ceil_div(_BLOCK_VALUES, spec.columns), placement.format.block_rows)
    for expert in range(len(spec.experts)):
        for start in range(0, spec.rows, height):
            yield placement, expert, range(start, min(start + height, spec.rows))


def _read_matrix(checkpoint: Checkpoint, spec: MatrixSpec, expert: int, rows: range) -> Floats:
    if spec.transposed:
        return _read_stacked(checkpoint, spec.experts[expert], range(spec.columns)).T[rows.start : rows.stop]
    return _read_stacked(checkpoint, spec.experts[expert], rows)


def _read_stacked(checkpoint: Checkpoint, runs: Sequence[Rows], rows: range) -> Floats:
    """Some rows of the matrix that these runs make when stacked."""
    pieces, top = [], 0
    for run in runs:
        start, stop = max(rows.start - top, 0), min(rows.stop - top, run.count)
        if start < stop:
            pieces.append(checkpoint.read_rows(run.tensor, run.start + start, stop - start))
        top += run.count
    return np.concatenate(pieces)
