"""Decides which tokens run in the next step. Integers only."""

from collections import OrderedDict
from dataclasses import dataclass

from packhorse.backends.batch import Chunk
from packhorse.cache.holding import Holding
from packhorse.cache.pool import PagePool
from packhorse.engine.job import Job
from packhorse.engine.request import Request


@dataclass(frozen=True, slots=True)
class Policy:
    page_size: int
    max_running: int
    max_rows: int
    max_logit_rows: int
    prefix_caching: bool = True
    guarded: bool = True


class Scheduler:
    """First come, first served. When the pool is full the newest running job waits again, so the oldest always ends."""

    def __init__(self, pool: PagePool, policy: Policy) -> None:
        self.pool, self.policy = pool, policy
        self.waiting: OrderedDict[str, Job] = OrderedDict()
        self.running: dict[str, Job] = {}  # oldest first
        self.preemptions = self.prefix_queries = self.prefix_hits = 0

    def add(self, request: Request) -> Job:
        policy = self.policy
        holding = Holding(
            self.pool, policy.page_size, request.cache_salt, guarded=policy.guarded, shares=policy.prefix_caching
        )
        self.waiting[request.id] = Job(request, holding, list(request.prompt))
        return self.waiting[request.id]

    def remove(self, request_id: str) -> None:
        if job := self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            job.holding.release()

    def plan(self) -> dict[Job, Chunk]:
        """Planning again, without running the plan, is harmless."""
        self._make_room()
        plan = _Plan(self.policy)
        for job in sorted(self.running.values(), key=lambda job: job.pending > 1):  # a prompt never starves a stream
            plan.add(job)
        while self.waiting and len(self.running) < self.policy.max_running and plan.has_room():
            job = next(iter(self.waiting.values()))
            if not self._admit(job, plan):
                break
            plan.add(job)
        return plan.chunks

    def _make_room(self) -> None:
        for job in list(self.running.values()):
            while job.request.id in self.running and not job.holding.grow(len(job.tokens)):
                self._preempt(next(reversed(self.running.values())))

    def _preempt(self, job: Job) -> None:
        """Its full pages stay in the prefix index until they are needed, so it may not have to redo them all."""
        self.remove(job.request.id)
        self.waiting[job.request.id] = job
        self.waiting.move_to_end(job.request.id, last=False)
        self.preemptions += 1

    def _admit(self, job: Job, plan: "_Plan") -> bool:
        prefix = job.holding.find_prefix(job.tokens, job.reusable)
        # If this step fills the next page for another job, as with `n` choices, waiting one step saves the work.
        if plan.fills(len(prefix), job.holding.key(job.tokens, len(prefix), job.reusable)):
            return False
        if not job.holding.admit(job.tokens, prefix):
            return False
        self.running[job.request.id] = self.waiting.pop(job.request.id)
        if job.prefix_hit is None:
            job.prefix_hit = job.holding.cached
            self.prefix_queries += len(job.tokens)
            self.prefix_hits += job.prefix_hit
        return True


class _Plan:
    def __init__(self, policy: Policy) -> None:
        self.chunks: dict[Job, Chunk] = {}
        self._page_size = policy.page_size
        self._rows, self._logit_rows = policy.max_rows, policy.max_logit_rows

    def has_room(self) -> bool:
        return self._rows > 0 and self._logit_rows > 0

    def add(self, job: Job) -> None:
        if not self.has_room():
            return
        count = min(job.pending, self._rows, self._logit_rows if job.scoring else self._rows)
        logits = count if job.scoring else int(count == job.pending)
        start = job.holding.cached
        self.chunks[job] = Chunk(job.tokens[start : start + count], start, job.holding.pages, logits)
        self._rows -= count
        self._logit_rows -= logits

    def fills(self, index: int, key: bytes | None) -> bool:
        """Whether some chunk completes page `index` of its job, with the content that has this key."""
        return key is not None and any(
            chunk.start < (index + 1) * self._page_size
            and job.holding.key(job.tokens, index, chunk.start + len(chunk.tokens)) == key
            for job, chunk in self.chunks.items()
        )
