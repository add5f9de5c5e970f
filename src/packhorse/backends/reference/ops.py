"""Each op as its equation."""

import numpy as np

from packhorse.backends.backend import Program
from packhorse.backends.batch import Batch
from packhorse.backends.ops import Rope
from packhorse.formats.numbers import Bytes, Floats
from packhorse.formats.pages import Slab
from packhorse.formats.specs import MatrixSpec, VectorSpec


class ReferenceOps:
    def __init__(self, program: Program, pool: Bytes, batch: Batch) -> None:
        self.weights, self.layout, self.ledger = program.weights, program.layout, program.ledger
        self.pool, self.batch = pool, batch

    def embed(self, table: MatrixSpec) -> Floats:
        return self.weights.matrices[table].take_rows(self.batch.tokens)

    def norm(self, x: Floats, gain: VectorSpec, epsilon: float) -> Floats:
        size: Floats = np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(epsilon))
        return x / size * self.weights.vectors[gain]

    def scale(self, x: Floats, factor: float) -> Floats:
        return x * np.float32(factor)

    def add(self, x: Floats, branch: Floats, factor: float = 1.0) -> Floats:
        return x + self.scale(branch, factor)

    def columns(self, x: Floats, start: int, stop: int) -> Floats:
        return x[:, start:stop]

    def linear(self, x: Floats, matrix: MatrixSpec, bias: VectorSpec | None = None) -> Floats:
        product = self.product(x, matrix, 0)
        return product if bias is None else product + self.weights.vectors[bias]

    def gated_linear(self, x: Floats, gate: MatrixSpec, up: MatrixSpec, expert: int = 0) -> Floats:
        opening = self.product(x, gate, expert)
        silu: Floats = opening * (1 + np.tanh(opening / 2)) / 2  # x * sigmoid(x), in a form that can't overflow
        return silu * self.product(x, up, expert)

    def product(self, x: Floats, matrix: MatrixSpec, expert: int) -> Floats:
        return x @ self.weights.matrices[matrix].values(expert).T

    def rotate(self, x: Floats, rope: Rope) -> Floats:
        angles = self.batch.positions.astype(np.float32)[:, None, None] * rope.frequencies
        first, second = np.split(x.reshape(len(x), -1, 2 * len(rope.frequencies)), 2, axis=-1)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).reshape(x.shape)

    def store(self, x: Floats, slab: Slab) -> None:
        for rows, table in self.batch.requests():
            indices, slots = np.divmod(self.batch.positions[rows], self.layout.page_size)
            self.layout.write(self.pool, slab, table[indices], slots, x[rows].reshape(-1, slab.heads, slab.width))
            if slab == self.layout.slabs[-1] and len(self.batch.stamps):
                self.ledger.stamp(table[indices], self.batch.stamps[rows])

    def attend(self, queries: Floats, keys: Slab, values: Slab, scale: float) -> Floats:
        grouped = queries.reshape(len(queries), keys.heads, -1, keys.width)
        mixed = np.empty((*grouped.shape[:-1], values.width), np.float32)
        for rows, table in self.batch.requests():
            indices, slots = np.divmod(np.arange(self.batch.positions[rows][-1] + 1), self.layout.page_size)
            k = self.layout.read(self.pool, keys, table[indices], slots).transpose(1, 2, 0)  # [head, width, token]
            v = self.layout.read(self.pool, values, table[indices], slots).swapaxes(0, 1)  # [head, token, width]
            for row in range(rows.start, rows.stop):
                seen = self.batch.positions[row] + 1
                mixed[row] = _softmax(grouped[row] @ k[..., :seen] * np.float32(scale)) @ v[:, :seen]
        return mixed.reshape(len(queries), -1)

    def route(self, logits: Floats, top: int) -> Floats:
        """The chosen experts' numbers, then their weights."""
        chosen = np.argsort(-logits, axis=-1, kind="stable")[:, :top]
        return np.hstack([chosen.astype(np.float32), _softmax(np.take_along_axis(logits, chosen, axis=-1))])

    def experts(self, x: Floats, routing: Floats, gate: MatrixSpec, up: MatrixSpec, down: MatrixSpec) -> Floats:
        chosen, weights = np.split(routing, 2, axis=-1)
        total = np.zeros((len(x), down.rows), np.float32)
        for expert in map(int, np.unique(chosen)):
            rows, ranks = np.nonzero(chosen == expert)
            hidden = self.gated_linear(x[rows], gate, up, expert)
            total[rows] += weights[rows, ranks, None] * self.product(hidden, down, expert)
        return total

    def select_rows(self, x: Floats) -> Floats:
        return x[self.batch.logit_rows]


def _softmax(x: Floats) -> Floats:
    shares: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    shares /= shares.sum(axis=-1, keepdims=True)
    return shares
