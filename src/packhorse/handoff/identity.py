"""The handshake: what two workers must have in common for one's pages to mean anything to the other."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from packhorse.backends.ops import Ops, Rope
from packhorse.engine.loading import Blueprint
from packhorse.formats.json_file import read_json_object
from packhorse.formats.specs import MatrixSpec, VectorSpec

_SAMPLE_VALUES = 64
_ROUNDING = 2**-7  # twice what storing a value in BF16 can change it by


@dataclass(frozen=True, slots=True)
class Identity:
    """Precision is left out on purpose, of the weights and of the cache."""

    structure: str
    rope: str
    tokenizer: str
    page_size: int
    samples: dict[str, list[float]]
    """The first values of each tensor that is not quantized. Two quantizers may round the others far apart."""

    @classmethod
    def of(cls, blueprint: Blueprint) -> "Identity":
        trace, checkpoint, manifest = _Trace(), blueprint.checkpoint, blueprint.model.manifest
        blueprint.model.forward(cast(Ops[None], trace))
        names = {spec.experts[0][0].tensor for spec in manifest.matrices} | {v.parts[0][0] for v in manifest.vectors}
        names = {name for name in names if not checkpoint.is_quantized(name)}
        return cls(
            structure=_digest(trace.calls),
            rope=_digest(trace.frequencies),
            tokenizer=_digest(_vocabulary(checkpoint.folder)),
            page_size=blueprint.layout.page_size,
            samples={name: checkpoint.read_rows(name, 0, 1)[0, :_SAMPLE_VALUES].tolist() for name in sorted(names)},
        )

    def difference(self, other: "Identity") -> str | None:
        """The first field that keeps the two apart."""
        if self.structure != other.structure:
            return "base model (config.json gives another architecture, size or constant)"
        for name in (name for name in self.samples if name in other.samples):
            mine, theirs = np.array(self.samples[name]), np.array(other.samples[name])
            if not np.allclose(mine, theirs, rtol=_ROUNDING, atol=1e-7, equal_nan=True):
                return f"base model (the values of {name})"
        if self.rope != other.rope:
            return "RoPE (rope_theta or its scaling)"
        if self.tokenizer != other.tokenizer:
            return "tokenizer (its vocabulary)"
        if self.page_size != other.page_size:
            return f"page size ({self.page_size} and {other.page_size} tokens)"
        return None


class _Trace:
    """Stands in for the ops and notes each call. Configs that are spelled differently but compute the same agree."""

    def __init__(self) -> None:
        self.calls: list[Any] = []
        self.frequencies: list[list[float]] = []

    def __getattr__(self, op: str) -> Callable[..., None]:
        return lambda *args, **kwargs: self.calls.append([op, *map(self._describe, [*args, *kwargs.values()])])

    def _describe(self, operand: object) -> object:
        match operand:
            case Rope():
                self.frequencies.append(operand.frequencies.tolist())
                return "rope"
            case MatrixSpec():
                return len(operand.experts), operand.rows, operand.columns
            case VectorSpec():
                return [length for _, length in operand.parts]
            case _:
                return repr(operand)


def _vocabulary(folder: Path) -> object:
    if (ranks := folder / "tiktoken.model").exists():
        named = read_json_object(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
        return [ranks.read_text(encoding="latin-1").split(), {slot: token["content"] for slot, token in named.items()}]
    tokenizer = read_json_object(folder / "tokenizer.json")
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
    vocabulary = tokenizer.get("model", {}).get("vocab", {})
    return vocabulary | added if isinstance(vocabulary, dict) else [vocabulary, added]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
