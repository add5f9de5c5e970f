"""What an operator chooses, and the arithmetic that resolves it against a model and a machine."""

import logging
from dataclasses import dataclass

from packhorse.errors import SettingsError
from packhorse.formats.numbers import ceil_div
from packhorse.formats.pages import STRIP_TOKENS, PageLayout
from packhorse.formats.sizes import format_size

logger = logging.getLogger(__name__)

DEFAULT_POOL_BYTES = 4 * 2**30


@dataclass(frozen=True, slots=True)
class Settings:
    """Fields are named after the flags of `packhorse serve`. None asks for a value that fits."""

    model: str
    weights: str = "auto"
    kv_cache_dtype: str = "fp8"
    kv_guard: str = "tags"
    backend: str = "auto"
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 128
    max_num_batched_tokens: int = 512
    max_num_queued_reqs: int = 1024
    max_num_queued_tokens: int = 2**21
    block_size: int = 16
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True

    def __post_init__(self) -> None:
        if self.block_size <= 0 or self.block_size % STRIP_TOKENS:
            raise SettingsError(f"--block-size must be a positive multiple of {STRIP_TOKENS}, not {self.block_size}.")


@dataclass(frozen=True, slots=True)
class PoolSize:
    pages: int
    max_model_len: int


def size_pool(settings: Settings, layout: PageLayout, max_positions: int, spare_memory: int) -> PoolSize:
    """The context that is advertised always fits the pool: that is why a request, run alone, always ends."""
    wanted = settings.max_model_len
    if wanted is not None and wanted > max_positions:
        raise SettingsError(f"--max-model-len {wanted} is more than the model's context; the most is {max_positions}.")
    budget = settings.kv_cache_memory_bytes
    if budget is None:
        budget = min(DEFAULT_POOL_BYTES, max(spare_memory // 2, layout.page_bytes))
    pages = budget // layout.page_bytes
    tokens = pages * layout.page_size
    if pages == 0:
        raise SettingsError(
            f"--kv-cache-memory-bytes {budget} holds no page; one page of {layout.page_size} tokens takes "
            f"{layout.page_bytes} bytes."
        )
    holds = f"{format_size(budget)} of {layout.format} cache holds {tokens} tokens"
    if wanted is not None and wanted > tokens:
        needed = ceil_div(wanted, layout.page_size) * layout.page_bytes
        raise SettingsError(
            f"--max-model-len {wanted} does not fit: {holds}. "
            f"Use --max-model-len {tokens}, or --kv-cache-memory-bytes {needed}."
        )
    if wanted is None and tokens < max_positions:
        logger.warning(
            "max_model_len shrinks from %d to %d, since %s. Raise --kv-cache-memory-bytes for more.",
            *(max_positions, tokens, holds),
        )
    if pages * layout.page_bytes > spare_memory:
        logger.warning(
            "The cache may grow to %s, but only %s of memory is spare. Lower --kv-cache-memory-bytes.",
            *(format_size(budget), format_size(max(spare_memory, 0))),
        )
    return PoolSize(pages, wanted or min(max_positions, tokens))
