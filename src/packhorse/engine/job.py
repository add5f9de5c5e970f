"""A request inside the engine."""

from dataclasses import dataclass, field

from packhorse.cache.holding import Holding
from packhorse.engine.request import Logprobs, Request


@dataclass(slots=True, eq=False)
class Job:
    """Some tokens are known, and some of those are cached. Prefill, decode and recovery all close that gap."""

    request: Request
    holding: Holding
    tokens: list[int]
    """The prompt, then what has been generated."""
    prefix_hit: int | None = None
    """Tokens found in the prefix cache at first admission."""
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.holding.cached

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def scoring(self) -> bool:
        """Whether every prompt token needs logits, not just the last."""
        return self.request.params.prompt_logprobs is not None and self.generated == 0

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache: none whose logits are still needed."""
        return len(self.prompt_logprobs) if self.scoring else len(self.tokens) - 1
