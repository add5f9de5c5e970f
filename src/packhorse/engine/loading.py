"""From settings and a model's files to an engine that is ready to step."""

import logging
import os
from dataclasses import asdict, replace

from xxhash import xxh3_64_intdigest

from packhorse.backends.backend import Backend, Program
from packhorse.backends.cpu import CpuBackend, instruction_sets
from packhorse.backends.reference import ReferenceBackend
from packhorse.cache.ledger import Ledger
from packhorse.cache.pool import PagePool
from packhorse.cache.seals import Seals
from packhorse.engine.admission import Admission
from packhorse.engine.engine import Engine
from packhorse.engine.local import LocalService
from packhorse.engine.machine import usable_cores, usable_memory
from packhorse.engine.scheduler import Policy, Scheduler
from packhorse.engine.service import ServiceInfo
from packhorse.engine.settings import PoolSize, Settings, fit_context, size_pool
from packhorse.errors import SettingsError
from packhorse.formats.cache_scales import read_cache_scales
from packhorse.formats.pages import PageLayout
from packhorse.formats.sizes import format_size
from packhorse.formats.source import ModelSource
from packhorse.formats.weight_cache import WeightCache
from packhorse.models import define_model

logger = logging.getLogger(__name__)

_MIN_LOGIT_ROWS = 64  # so that scoring a prompt is not slow when few requests may run


class Blueprint:
    """All that is known of an engine, and can be refused, before the slow part: converting its weights."""

    def __init__(self, settings: Settings, source: ModelSource) -> None:
        self.instruction_set = None if settings.backend == "reference" else _choose_instruction_set()
        self.model = define_model(source.folder)
        self.checkpoint = source.checkpoint()
        self.weights = WeightCache(self.checkpoint, self.model.manifest, settings.weights)
        self.settings = replace(
            settings,
            weights=self.weights.precision,
            backend="cpu" if self.instruction_set else "reference",
            max_num_seqs=min(settings.max_num_seqs, settings.max_num_batched_tokens),
        )
        self.threads = settings.threads or usable_cores()
        scales = read_cache_scales(self.checkpoint, self.model.slabs) if settings.kv_cache_dtype == "fp8" else {}
        self.layout = PageLayout(self.model.slabs, settings.kv_cache_dtype, settings.block_size, scales)

    def describe(self, pool: PoolSize, max_model_len: int) -> ServiceInfo:
        resolved = asdict(self.settings) | {
            "disaggregate": False,
            "weights_bytes": self.weights.size,
            "weight_formats": self.weights.bytes_by_format(),
            "instruction_set": self.instruction_set,
            "threads": self.threads,
            "max_model_len": max_model_len,
            "kv_cache_memory_bytes": pool.nbytes,
        }
        return ServiceInfo(self.model.vocab_size, max_model_len, pool.tokens, resolved)

    def build(self, pool: PoolSize, *, prefills: bool = True) -> Engine:
        settings, rows = self.settings, self.settings.max_num_batched_tokens
        policy = Policy(
            page_size=settings.block_size,
            max_running=settings.max_num_seqs,
            max_rows=rows,
            max_logit_rows=min(max(settings.max_num_seqs, _MIN_LOGIT_ROWS), rows),
            prefix_caching=settings.enable_prefix_caching,
            guarded=settings.kv_guard != "off",
            prefills=prefills,
        )
        if skipped := self.model.skipped_parts(self.checkpoint.tensors):
            logger.info("Skipping %s", ", ".join(skipped))
        weights = self.weights.load(self.threads)
        try:
            ledger = Ledger(pool.pages)
            backend = self._backend(
                Program(self.model.forward, weights, self.layout, ledger, rows, policy.max_logit_rows)
            )
        except (MemoryError, OSError) as error:
            raise SettingsError(
                f"Cannot reserve {format_size(pool.nbytes)} for the cache and buffers for {rows} tokens. "
                f"Lower {pool.flag} or --max-num-batched-tokens."
            ) from error
        formats = ", ".join(f"{format_size(size)} in {name}" for name, size in self.weights.bytes_by_format().items())
        cache = self.layout.format
        if cache == "fp8":
            cache += " (scales from the checkpoint)" if self.layout.scales else " (scale 1: the checkpoint has none)"
        logger.info(
            "Weights: %s (%s). Cache: %d tokens in %s of %s, guard %s. Kernels: %s. Threads: %d",
            *(format_size(weights.nbytes), formats, pool.tokens, format_size(pool.nbytes)),
            *(cache, settings.kv_guard, self.instruction_set or "reference", self.threads),
        )
        seals = (
            Seals(ledger, lambda page: xxh3_64_intdigest(backend.pool[page])) if settings.kv_guard == "full" else None
        )
        return Engine(backend, Scheduler(PagePool(ledger, seals), policy))

    def _backend(self, program: Program) -> Backend:
        if self.instruction_set is None:
            return ReferenceBackend(program)
        return CpuBackend(program, self.threads, self.instruction_set)


def load_engine(settings: Settings, source: ModelSource) -> tuple[Engine, ServiceInfo]:
    blueprint = Blueprint(settings, source)
    pool = size_pool(settings.kv_cache_memory_bytes, blueprint.layout, usable_memory() - blueprint.weights.size)
    max_model_len = fit_context(settings.max_model_len, blueprint.model.max_positions, pool)
    return blueprint.build(pool), blueprint.describe(pool, max_model_len)


def load_service(settings: Settings, source: ModelSource) -> LocalService:
    engine, info = load_engine(settings, source)
    return LocalService(engine, info, Admission(info, settings))


def _choose_instruction_set() -> str:
    supported = instruction_sets()
    chosen = os.environ.get("PACKHORSE_CPU_KERNELS") or supported[0]
    if chosen not in supported:
        raise SettingsError(f"PACKHORSE_CPU_KERNELS is {chosen!r}; this processor runs {', '.join(supported)}.")
    return chosen
