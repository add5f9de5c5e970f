"""The step: plan, check, run, check, commit. No threads or sockets, so a test can drive it one step at a time."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from packhorse.backends.backend import Backend
from packhorse.backends.batch import Batch, Chunk
from packhorse.cache.guard import Rule, Violation, find_violations
from packhorse.engine.job import Job
from packhorse.engine.request import FinishReason, Output, PromptReport, Request
from packhorse.engine.sampler import Sampler, log_probabilities
from packhorse.engine.scheduler import Scheduler
from packhorse.engine.service import Stats
from packhorse.formats.numbers import Floats

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Progress:
    sampler: Sampler
    arrived: float
    started: float | None = None


class Engine:
    def __init__(self, backend: Backend, scheduler: Scheduler, clock: Callable[[], float] = time.monotonic) -> None:
        self.backend, self.scheduler, self._clock = backend, scheduler, clock
        self._progress: dict[str, _Progress] = {}
        self._violations = dict.fromkeys(map(str, Rule), 0)
        self._corrupted = 0

    @property
    def idle(self) -> bool:
        return not self._progress

    def add(self, request: Request) -> None:
        """The request must have passed `check_request`."""
        self._progress[request.id] = _Progress(Sampler(request), self._clock())
        self.scheduler.add(request)

    def remove(self, request_id: str) -> None:
        self._progress.pop(request_id, None)
        self.scheduler.remove(request_id)

    def reset_prefix_cache(self) -> None:
        for page in self.scheduler.pool.index.pages():
            self.scheduler.pool.forget(page)

    def step(self) -> list[Output]:
        plan = self.scheduler.plan()
        if not plan:
            return []
        batch = Batch.of(list(plan.values()))
        if aborted := self._enforce_guard(plan, batch):  # before any page is read or written
            return list(aborted.values())
        self._stamp(plan, batch)
        started = self._clock()
        logits = self.backend.run(batch)
        aborted = self._enforce_guard(plan, batch)  # what this step stored, before any token from it leaves
        outputs, row = list(aborted.values()), 0
        for job, chunk in plan.items():
            if job not in aborted and (output := self._commit(job, chunk, logits[row : row + chunk.logits], started)):
                outputs.append(output)
            row += chunk.logits
        return outputs

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_cache_usage=scheduler.pool.usage,
            preemptions=scheduler.preemptions,
            prefix_cache_queries=scheduler.prefix_queries,
            prefix_cache_hits=scheduler.prefix_hits,
            corrupted_requests=self._corrupted,
            guard_violations=dict(self._violations),
        )

    def _stamp(self, plan: dict[Job, Chunk], batch: Batch) -> None:
        """Give each row the stamp that the store op will leave, and that its request expects from now on."""
        if self.scheduler.policy.guarded:
            claims = ((job.holding.claim, chunk.tokens) for job, chunk in plan.items())
            stamps = [stamp for claim, tokens in claims if claim for stamp in claim.add_tokens(tokens)]
            batch.stamps = np.array(stamps, np.uint64)

    def _enforce_guard(self, plan: dict[Job, Chunk], batch: Batch) -> dict[Job, Output]:
        if not self.scheduler.policy.guarded:
            return {}
        jobs = list(plan)
        claims = [job.holding.claim for job in jobs if job.holding.claim]
        violations = find_violations(self.scheduler.pool.ledger, batch.pages, batch.page_starts, claims)
        return {jobs[index]: self._abort(jobs[index], violation) for index, violation in violations.items()}

    def _abort(self, job: Job, violation: Violation) -> Output:
        logger.error("Aborted request %s: %s", job.request.id, violation)
        self._violations[violation.rule] += 1
        self.scheduler.pool.forget(violation.page)
        return self._fail(job, f"A cache page broke the guard's {violation.rule} rule, so the request was aborted.")

    def _fail(self, job: Job, message: str) -> Output:
        job.holding.disown()
        self.remove(job.request.id)
        return Output(job.request.id, finish_reason="error", error=message)

    def _commit(self, job: Job, chunk: Chunk, logits: Floats, started: float) -> Output | None:
        if not np.isfinite(logits).all():
            logger.error("Request %s has logits that are not finite", job.request.id)
            self._corrupted += 1
            return self._fail(job, "The model's logits were not finite (NaN or infinity), so the request was aborted.")
        progress = self._progress[job.request.id]
        if progress.started is None:
            progress.started = started
        job.holding.cached += len(chunk.tokens)
        job.holding.publish(job.tokens)
        if job.scoring:
            _score_prompt(job, chunk, logits)
        if job.pending:
            return None
        report = None
        if job.generated == 0:
            scores = tuple(job.prompt_logprobs) if job.scoring else None
            queued, prefilled = progress.started - progress.arrived, self._clock() - progress.started
            report = PromptReport(job.prefix_hit or 0, scores, queued, prefilled)
        output = _next_token(job, progress.sampler, logits[-1], report)
        if output.finish_reason:
            self.remove(job.request.id)
        return output


def _score_prompt(job: Job, chunk: Chunk, logits: Floats) -> None:
    top = job.request.params.prompt_logprobs or 0
    following = job.tokens[chunk.start + 1 : chunk.start + 1 + len(logits)]
    # A job that was preempted goes over some positions again.
    job.prompt_logprobs[chunk.start : chunk.start + len(following)] = [
        log_probabilities(row, token, top) for row, token in zip(logits, following, strict=False)
    ]


def _next_token(job: Job, sampler: Sampler, logits: Floats, report: PromptReport | None) -> Output:
    params = job.request.params
    if params.max_tokens == 0:
        return Output(job.request.id, prompt=report, finish_reason="length")
    token = sampler.draw(logits)
    job.tokens.append(token)
    finish_reason: FinishReason | None = None
    if token in params.stop_token_ids:
        finish_reason = "stop"
    elif job.generated == params.max_tokens:
        finish_reason = "length"
    logprobs = None if params.logprobs is None else log_probabilities(logits, token, params.logprobs)
    return Output(job.request.id, token, logprobs, report, finish_reason)
