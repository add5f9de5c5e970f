"""Rotary frequencies from a config."""

import math

import numpy as np

from packhorse.backends.ops import Rope
from packhorse.formats.numbers import Floats
from packhorse.models.config import Config


def read_rope(config: Config, width: int) -> Rope:
    # transformers 5 writes rope_parameters; earlier versions wrote rope_theta and rope_scaling.
    rope = config.section("rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters")
    for section in (config, rope):
        section.require("partial_rotary_factor", 1)
    if width % 2:
        raise config.error("head_dim", f"gives heads of {width} values, which cannot be rotated in pairs")
    theta = np.float32(rope.number("rope_theta", config.number("rope_theta", 10_000.0)))
    frequencies = (1 / theta ** (np.arange(0, width, 2, dtype=np.float32) / width)).astype(np.float32)

    kind_field = "rope_type" if "rope_type" in rope.fields else "type"
    match rope.text(kind_field, "default"):
        case "default":
            return Rope(frequencies)
        case "linear":
            return Rope(frequencies / np.float32(rope.number("factor")))
        case "llama3":
            return Rope(_stretch_low_frequencies(frequencies, rope))
        case _:
            raise rope.error(kind_field, "is not supported; default, linear and llama3 RoPE are")


def _stretch_low_frequencies(frequencies: Floats, rope: Config) -> Floats:
    """Those that turn few times in the original context are slowed by `factor`, with a ramp up to the rest."""
    turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
    kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
    return np.asarray(frequencies * (kept + (1 - kept) / rope.number("factor")), np.float32)
