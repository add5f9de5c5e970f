"""What every architecture has in common."""

from abc import ABC, abstractmethod

from packhorse.backends.ops import Ops, T
from packhorse.formats.pages import Slab
from packhorse.formats.specs import Manifest
from packhorse.models.config import Config


class Model(ABC):
    """Building a model declares its weights in `manifest` and what it caches in `slabs`. It holds no numbers."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.vocab_size = config.size("vocab_size")
        self.hidden_size = config.size("hidden_size")
        self.max_positions = config.size("max_position_embeddings")
        self.manifest = Manifest()
        self.slabs: list[Slab] = []

    def cache(self, name: str, heads: int, width: int, *, token_minor: bool) -> Slab:
        """Declare slabs in the order in which `forward` stores to them."""
        self.slabs.append(Slab(name, heads, width, token_minor))
        return self.slabs[-1]

    @abstractmethod
    def forward(self, ops: Ops[T], /) -> T:
        """The logits of the selected rows."""
