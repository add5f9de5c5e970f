"""What one worker is told to be."""

from dataclasses import dataclass
from enum import StrEnum

from packhorse.engine.settings import POOL_FLAG, Settings


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


@dataclass(frozen=True, slots=True)
class WorkerOrders:
    name: str
    role: Role
    settings: Settings
    """Fully resolved, with a folder for the model, so that a worker's successor is just like it."""
    cpus: tuple[int, ...]
    """Those that it is pinned to; none where the system can't pin."""
    transfer_dtype: str
    """The decode pool's, which pages are converted to before they are sent."""
    lease_seconds: float


POOL_FLAGS = {Role.PREFILL: "--prefill-kv-cache-memory-bytes", Role.DECODE: POOL_FLAG}
