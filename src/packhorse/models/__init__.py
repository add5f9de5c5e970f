"""One file an architecture: its tensors' names and its mathematics, over the ops."""

from collections.abc import Callable
from pathlib import Path

from packhorse.errors import CheckpointError
from packhorse.models.config import Config
from packhorse.models.granitemoe import GraniteMoe
from packhorse.models.llama import Llama
from packhorse.models.model import Model

ARCHITECTURES: dict[str, Callable[[Config], Model]] = {"granitemoe": GraniteMoe, "llama": Llama}


def define_model(folder: Path) -> Model:
    """From config.json alone; no weights are read."""
    config = Config.read(folder / "config.json")
    model_type = config.text("model_type")
    if model_type not in ARCHITECTURES:
        raise CheckpointError(
            f"{config.path} has the unknown architecture {model_type!r}. Packhorse runs {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model_type](config)
