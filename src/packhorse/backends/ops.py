"""The ops that every back end supplies.

A tensor is opaque: float rows of a fixed width, one for each token in the step. A model can't see its values or even
how many rows it has, so one trace of the model holds for every step, be it on a tape or in a CUDA graph.
"""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from packhorse.formats.numbers import Floats
from packhorse.formats.pages import Slab
from packhorse.formats.specs import MatrixSpec, VectorSpec

T = TypeVar("T")


@dataclass(frozen=True, slots=True, eq=False)
class Rope:
    """Turns element i of each head with element i + half, by position * frequencies[i] radians."""

    frequencies: Floats


class Ops(Protocol[T]):
    """Bound to one step's batch, and to the back end's weights and cache."""

    def embed(self, table: MatrixSpec) -> T:
        """The table's row for each token."""

    def norm(self, x: T, gain: VectorSpec, epsilon: float) -> T:
        """RMS norm."""

    def scale(self, x: T, factor: float) -> T: ...

    def add(self, x: T, branch: T, factor: float = 1.0) -> T:
        """x + factor * branch"""

    def columns(self, x: T, start: int, stop: int) -> T:
        """A view, which costs nothing."""

    def linear(self, x: T, matrix: MatrixSpec, bias: VectorSpec | None = None) -> T: ...

    def gated_linear(self, x: T, gate: MatrixSpec, up: MatrixSpec) -> T:
        """silu(linear(x, gate)) * linear(x, up)"""

    def rotate(self, x: T, rope: Rope) -> T: ...

    def store(self, x: T, slab: Slab) -> None:
        """Write each row to its token's slot. The store to a page's last slab completes the slot, and stamps it."""

    def attend(self, queries: T, keys: Slab, values: Slab, scale: float) -> T:
        """Causal grouped-query attention over the cache alone, so this step's keys and values must be stored first."""

    def route(self, logits: T, top: int) -> T:
        """Choose the `top` best experts (in a tie, the first), weighted by a softmax. Only `experts` reads this."""

    def experts(self, x: T, routing: T, gate: MatrixSpec, up: MatrixSpec, down: MatrixSpec) -> T:
        """The weighted sum of the chosen experts' gated MLPs."""

    def select_rows(self, x: T) -> T:
        """Keep the rows that need logits."""


class Forward(Protocol):
    def __call__(self, ops: Ops[T], /) -> T: ...
