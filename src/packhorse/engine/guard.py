"""The guard's part in a step: which jobs may not go on, and why."""

import logging
from collections.abc import Iterable, Mapping

import numpy as np

from packhorse.backends.batch import Batch, Chunk
from packhorse.cache.claims import Rule, Violation, find_violations
from packhorse.cache.pool import PagePool
from packhorse.engine.job import Job

logger = logging.getLogger(__name__)


class Guard:
    def __init__(self, pool: PagePool, *, enabled: bool) -> None:
        self._pool, self.enabled = pool, enabled
        self.violations = dict.fromkeys(map(str, Rule), 0)

    def stamp(self, plan: Mapping[Job, Chunk], batch: Batch) -> None:
        """Give each row the stamp that the store op will leave, and that its request expects from now on."""
        if self.enabled:
            claims = ((job.holding.claim, chunk.tokens) for job, chunk in plan.items())
            stamps = [stamp for claim, tokens in claims if claim for stamp in claim.add_tokens(tokens)]
            batch.stamps = np.array(stamps, np.uint64)

    def check(self, plan: Mapping[Job, Chunk], batch: Batch) -> dict[Job, Violation]:
        """Owned and Written, on the page tables that the kernels get."""
        if not self.enabled:
            return {}
        jobs = list(plan)
        claims = [job.holding.claim for job in jobs if job.holding.claim]
        found = find_violations(self._pool.ledger, batch.pages, batch.page_starts, claims)
        for violation in found.values():
            self._condemn(violation)
        return {jobs[index]: violation for index, violation in found.items()}

    def sweep(self, running: Iterable[Job]) -> dict[Job, Violation]:
        """Intact, for one more page. A damaged page that nobody holds is dropped, and aborts no request."""
        readers: dict[Job, Violation] = {}
        for page in self._pool.seals.sweep() if self._pool.seals else ():
            tag = self._pool.ledger.tag(page)
            violation = Violation(Rule.INTACT, page, tag, tag)
            logger.error("Dropped cache page %d (tag %d), whose bytes have changed since it was filled", page, tag)
            self._condemn(violation)
            readers |= {job: violation for job in running if page in job.holding.pages}
        return readers

    def fence(self, targets: Iterable[tuple[int, int]]) -> bool:
        """Fenced: whether a write from outside may go to these pages, each named with the tag it was granted."""
        ledger = self._pool.ledger
        for page, tag in targets:
            if not (0 <= page < len(ledger) and ledger.tag(page) == tag):
                logger.info("Dropped a late write to cache page %d, which no longer has tag %d", page, tag)
                self.violations[Rule.FENCED] += 1
                return False
        return True

    def _condemn(self, violation: Violation) -> None:
        self.violations[violation.rule] += 1
        self._pool.forget(violation.page)
