"""Weight formats, in the byte layout that the kernels read (csrc/kernels/matmul.h).

A matrix is [rows out, columns in]. It is cut into tiles of 16 rows, and within a tile the row is the fastest index,
so one vector lane follows one row and no kernel needs a horizontal sum. Zeros pad the last tile and the last group.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packhorse.formats.numbers import (
    BF16,
    E4M3,
    E4M3_MAX,
    F32,
    Bytes,
    Floats,
    ceil_div,
    divide_or_zero,
    round_up,
    to_e4m3,
)
from packhorse.formats.scale_search import quantize_groups

LAYOUT_VERSION = 1
"""Part of the weight cache's key. Raise it when any format's bytes or rounding change."""

TILE_ROWS = 16


class WeightFormat(ABC):
    name: str
    group: int
    """Columns that share a scale."""
    code_bits: int
    scale_bytes: int
    block_rows = TILE_ROWS
    """A matrix may be packed in parts that each start at a multiple of this."""

    def tile_bytes(self, columns: int) -> tuple[int, int]:
        """The size of one tile's codes and of its scales."""
        groups = ceil_div(columns, self.group)
        return groups * self.group * TILE_ROWS * self.code_bits // 8, groups * TILE_ROWS * self.scale_bytes

    def pack(self, values: Floats) -> tuple[Bytes, Bytes]:
        """Codes and scales, each [tiles, bytes]."""
        rows, columns = values.shape
        padded = np.pad(values, ((0, -rows % TILE_ROWS), (0, -columns % self.group)))
        codes, scales = self._encode(padded.reshape(-1, TILE_ROWS, padded.shape[1]))
        return _tile_bytes(codes), _tile_bytes(scales)

    def unpack(self, codes: Bytes, scales: Bytes, columns: int) -> Floats:
        """The values of these tiles, padding rows included."""
        return self._decode(codes, scales).reshape(-1, round_up(columns, self.group))[:, :columns]

    @abstractmethod
    def _encode(self, tiles: Floats) -> tuple[NDArray[Any], NDArray[Any]]:
        """From [tiles, 16, columns] to codes and scales with their axes in storage order."""

    @abstractmethod
    def _decode(self, codes: Bytes, scales: Bytes) -> Floats:
        """To [tiles, 16, columns...]."""


class _Plain(WeightFormat):
    """Codes: [column][row] floats. No scales."""

    group = 1
    scale_bytes = 0

    def __init__(self, name: str, dtype: np.dtype[Any]) -> None:
        self.name, self.code_bits, self._dtype = name, dtype.itemsize * 8, dtype

    def _encode(self, tiles: Floats) -> tuple[NDArray[Any], NDArray[Any]]:
        return tiles.astype(self._dtype).swapaxes(1, 2), np.empty((len(tiles), 0), np.uint8)

    def _decode(self, codes: Bytes, scales: Bytes) -> Floats:
        return codes.view(self._dtype).reshape(len(codes), -1, TILE_ROWS).swapaxes(1, 2).astype(np.float32, order="C")


class _Integer(WeightFormat):
    """value = (code - 2**(bits - 1)) * scale, in groups of 32 columns.

    Scales: [group][row] BF16. Codes: [quad][row][4] bytes, where a quad is 4 neighbouring columns. With 4 bits, two
    quads share their bytes, the even quad in the low nibbles.
    """

    group = 32
    scale_bytes = 2

    def __init__(self, bits: int) -> None:
        self.name, self.code_bits, self._offset = f"int{bits}", bits, 1 << bits - 1

    def _encode(self, tiles: Floats) -> tuple[NDArray[Any], NDArray[Any]]:
        signed, scales = quantize_groups(tiles.reshape(-1, self.group), self.code_bits)
        quads = (signed.view(np.uint8) + np.uint8(self._offset)).view(np.uint32).reshape(len(tiles), TILE_ROWS, -1)
        if self.code_bits == 4:
            quads = quads[..., 0::2] | quads[..., 1::2] << np.uint32(4)
        return quads.swapaxes(1, 2), scales.astype(BF16).reshape(len(tiles), TILE_ROWS, -1).swapaxes(1, 2)

    def _decode(self, codes: Bytes, scales: Bytes) -> Floats:
        quads = codes.view(np.uint32).reshape(len(codes), -1, TILE_ROWS).swapaxes(1, 2)
        if self.code_bits == 4:
            quads = np.stack([quads, quads >> 4], axis=-1) & np.uint32(0x0F0F0F0F)
        steps = np.ascontiguousarray(quads).view(np.uint8).reshape(len(codes), TILE_ROWS, -1, self.group)
        sizes = scales.view(BF16).reshape(len(codes), -1, TILE_ROWS, 1).swapaxes(1, 2).astype(np.float32)
        return (steps.astype(np.float32) - np.float32(self._offset)) * sizes


class _BlockFp8(WeightFormat):
    """value = code * scale, with one scale for each block of 128 x 128, as DeepSeek and GLM publish theirs.

    Codes: [column][row] e4m3. Scales: [group][row] float32. A block's scale is repeated for each of its rows, so the
    kernel need not know where blocks start.
    """

    name = "fp8"
    group = block_rows = 128
    code_bits = 8
    scale_bytes = 4

    def _encode(self, tiles: Floats) -> tuple[NDArray[Any], NDArray[Any]]:
        groups = tiles.reshape(len(tiles) * TILE_ROWS, -1, self.group)
        peaks = np.abs(groups).max(axis=-1)
        finite = np.isfinite(peaks)  # a NaN spoils its own row, not its block
        block_peaks = np.maximum.reduceat(np.where(finite, peaks, 0), np.arange(0, len(peaks), self.block_rows))
        shared = np.where(finite, block_peaks.repeat(self.block_rows, axis=0)[: len(peaks)], peaks)
        scales = (shared / E4M3_MAX).astype(np.float32)
        codes = to_e4m3(divide_or_zero(groups, scales[..., None]))
        return codes.reshape(tiles.shape).swapaxes(1, 2), scales.reshape(len(tiles), TILE_ROWS, -1).swapaxes(1, 2)

    def _decode(self, codes: Bytes, scales: Bytes) -> Floats:
        steps = codes.view(E4M3).reshape(len(codes), -1, self.group, TILE_ROWS).astype(np.float32)
        return (steps * scales.view(np.float32).reshape(len(codes), -1, 1, TILE_ROWS)).transpose(0, 3, 1, 2)


def _tile_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).view(np.uint8).reshape(len(array), array[0].nbytes)


WEIGHT_FORMATS: dict[str, WeightFormat] = {
    each.name: each for each in (_Plain("f32", F32), _Plain("bf16", BF16), _BlockFp8(), _Integer(8), _Integer(4))
}


@dataclass(frozen=True, slots=True)
class Matrix:
    """One matrix for each expert, or just one. `codes` and `scales` are [experts, tiles, bytes]."""

    format: WeightFormat
    rows: int
    columns: int
    codes: Bytes
    scales: Bytes

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def values(self, expert: int = 0) -> Floats:
        return self.format.unpack(self.codes[expert], self.scales[expert], self.columns)[: self.rows]

    def take_rows(self, rows: NDArray[np.int32]) -> Floats:
        tiles, lanes = np.divmod(rows, TILE_ROWS)
        values = self.format.unpack(self.codes[0, tiles], self.scales[0, tiles], self.columns)
        return values[np.arange(len(rows)) * TILE_ROWS + lanes]
