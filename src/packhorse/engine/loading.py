"""From settings and a model's files to an engine that is ready to step."""

import logging
import os
from dataclasses import asdict

from packhorse.backends.backend import Backend, Program
from packhorse.backends.cpu import CpuBackend, instruction_sets
from packhorse.backends.reference import ReferenceBackend
from packhorse.cache.ledger import Ledger
from packhorse.cache.pool import PagePool
from packhorse.engine.admission import Admission
from packhorse.engine.engine import Engine
from packhorse.engine.local import LocalService
from packhorse.engine.machine import usable_cores, usable_memory
from packhorse.engine.scheduler import Policy, Scheduler
from packhorse.engine.service import ServiceInfo
from packhorse.engine.settings import Settings, size_pool
from packhorse.errors import SettingsError
from packhorse.formats.pages import PageLayout
from packhorse.formats.sizes import format_size
from packhorse.formats.source import ModelSource
from packhorse.formats.weight_cache import WeightCache
from packhorse.models import define_model

logger = logging.getLogger(__name__)

_MIN_LOGIT_ROWS = 64  # so that scoring a prompt is not slow when few requests may run


def load_service(settings: Settings, source: ModelSource) -> LocalService:
    engine, info = load_engine(settings, source)
    max_requests = settings.max_num_seqs + settings.max_num_queued_reqs
    return LocalService(engine, info, Admission(info, max_requests, settings.max_num_queued_tokens))


def load_engine(settings: Settings, source: ModelSource) -> tuple[Engine, ServiceInfo]:
    """All that can be refused is refused before the slow part, which is converting the weights."""
    precision = "int4" if settings.weights == "auto" else settings.weights
    instruction_set = None if settings.backend == "reference" else _choose_instruction_set()
    threads = settings.threads or usable_cores()
    model = define_model(source.folder)
    stored = WeightCache(source.checkpoint(), model.manifest, precision)
    layout = PageLayout(model.slabs, settings.kv_cache_dtype, settings.block_size)
    size = size_pool(settings, layout, model.max_positions, usable_memory() - stored.size)
    weights = stored.load(threads)

    rows = settings.max_num_batched_tokens
    policy = Policy(
        page_size=layout.page_size,
        max_running=min(settings.max_num_seqs, rows),
        max_rows=rows,
        max_logit_rows=min(max(settings.max_num_seqs, _MIN_LOGIT_ROWS), rows),
        prefix_caching=settings.enable_prefix_caching,
        guarded=settings.kv_guard != "off",
    )
    pool_bytes, pool_tokens = size.pages * layout.page_bytes, size.pages * layout.page_size
    try:
        program = Program(model.forward, weights, layout, Ledger(size.pages), policy.max_rows, policy.max_logit_rows)
        backend: Backend = (
            CpuBackend(program, threads, instruction_set) if instruction_set else ReferenceBackend(program)
        )
    except (MemoryError, OSError) as error:
        raise SettingsError(
            f"Cannot reserve {format_size(pool_bytes)} for the cache and buffers for {rows} tokens. "
            "Lower --kv-cache-memory-bytes or --max-num-batched-tokens."
        ) from error

    resolved = asdict(settings) | {
        "weights": precision,
        "weights_bytes": weights.nbytes,
        "backend": "cpu" if instruction_set else "reference",
        "instruction_set": instruction_set,
        "threads": threads,
        "max_model_len": size.max_model_len,
        "max_num_seqs": policy.max_running,
        "kv_cache_memory_bytes": pool_bytes,
    }
    logger.info(
        "Weights: %s in %s. Cache: %d tokens in %s of %s, guard %s. Kernels: %s, %d threads",
        *(format_size(weights.nbytes), precision, pool_tokens, format_size(pool_bytes), layout.format),
        *(settings.kv_guard, instruction_set or "reference", threads),
    )
    engine = Engine(backend, Scheduler(PagePool(program.ledger), policy))
    return engine, ServiceInfo(model.vocab_size, size.max_model_len, pool_tokens, resolved)


def _choose_instruction_set() -> str:
    supported = instruction_sets()
    chosen = os.environ.get("PACKHORSE_CPU_KERNELS") or supported[0]
    if chosen not in supported:
        raise SettingsError(f"PACKHORSE_CPU_KERNELS is {chosen!r}; this processor runs {', '.join(supported)}.")
    return chosen
