"""The workloads on which Packhorse and llama.cpp are compared."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """Prefill is timed up to the first new token, and decode from that token on."""

    name: str
    streams: int
    prompt_tokens: int
    new_tokens: int

    @property
    def is_prefill(self) -> bool:
        return self.new_tokens == 1


CASES = [
    Case("Prefill, 512 tokens", streams=1, prompt_tokens=512, new_tokens=1),
    Case("Decode, 1 stream", streams=1, prompt_tokens=128, new_tokens=64),
    Case("Decode, 16 streams", streams=16, prompt_tokens=128, new_tokens=64),
]
