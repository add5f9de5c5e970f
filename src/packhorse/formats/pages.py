"""The bytes of a cache page (the kernels' side is csrc/kernels/attention.h).

A page holds everything that the model caches for its tokens, in all layers, so the pool, the prefix index and the
guard never look inside one. It is [slab][head][strip], where a strip is 16 tokens: [token][width] elements, or
[width][token] in a slab of keys, so that a vector lane follows a token and scores need no horizontal sum.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packhorse.formats.numbers import BF16, E4M3, Bytes, Floats, to_e4m3

STRIP_TOKENS = 16

CACHE_FORMATS: dict[str, np.dtype[Any]] = {"fp8": E4M3, "bf16": BF16}

Indices = NDArray[np.integer[Any]]


@dataclass(frozen=True, slots=True)
class Slab:
    """One kind of cached vector in one layer: keys or values, and just as well a latent or an indexer's keys."""

    name: str
    heads: int
    width: int
    token_minor: bool


class PageLayout:
    def __init__(self, slabs: Sequence[Slab], cache_format: str, page_size: int) -> None:
        if page_size <= 0 or page_size % STRIP_TOKENS:
            raise ValueError(f"a page holds whole strips of {STRIP_TOKENS} tokens, not {page_size} tokens")
        self.slabs = tuple(slabs)
        self.format = cache_format
        self.page_size = page_size
        self._dtype = CACHE_FORMATS[cache_format]
        self.offsets: dict[Slab, int] = {}
        self.page_bytes = 0
        for slab in slabs:
            self.offsets[slab] = self.page_bytes
            self.page_bytes += self._slab_bytes(slab)

    def strip_bytes(self, slab: Slab) -> int:
        return STRIP_TOKENS * slab.width * self._dtype.itemsize

    def write(self, pool: Bytes, slab: Slab, pages: Indices, slots: Indices, values: Floats) -> None:
        """Store [tokens, heads, width] in a pool of [pages, page_bytes]."""
        strips, lanes = np.divmod(slots, STRIP_TOKENS)
        codes = to_e4m3(values) if self._dtype == E4M3 else values.astype(self._dtype)
        self._codes(pool, slab)[pages, :, strips, lanes] = codes

    def read(self, pool: Bytes, slab: Slab, pages: Indices, slots: Indices) -> Floats:
        strips, lanes = np.divmod(slots, STRIP_TOKENS)
        return self._codes(pool, slab)[pages, :, strips, lanes].astype(np.float32)

    def _slab_bytes(self, slab: Slab) -> int:
        return slab.heads * self.page_size // STRIP_TOKENS * self.strip_bytes(slab)

    def _codes(self, pool: Bytes, slab: Slab) -> NDArray[Any]:
        """A view of [page, head, strip, token, width]."""
        start = self.offsets[slab]
        strips = pool[:, start : start + self._slab_bytes(slab)].view(self._dtype)
        outer = (len(pool), slab.heads, self.page_size // STRIP_TOKENS)
        if slab.token_minor:
            return strips.reshape(*outer, slab.width, STRIP_TOKENS).swapaxes(-1, -2)
        return strips.reshape(*outer, STRIP_TOKENS, slab.width)
