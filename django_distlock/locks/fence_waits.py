"""Waits for the fence's lock, on behalf of the guard.

The lock is normally free, since the store admits one holder at a time. It is busy if
the store has let two in, if a transaction outlasts its lock, if the caller has it on
another connection, and on SQLite while anyone writes. The wait tells these apart.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

from django.db import Error

from django_distlock.db.fences import Fence, FenceRecord
from django_distlock.db.fences.base import Recorded, Records
from django_distlock.db.transactions import Transaction, open_transactions
from django_distlock.exceptions import BackendUnavailable, LockTimeout
from django_distlock.locks import events
from django_distlock.locks.acquisition import Acquisition
from django_distlock.locks.deadlocks import Wait, deadlock_error, monitor
from django_distlock.locks.renewal import may_renew
from django_distlock.records import LockRecord
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import backoff

T = TypeVar("T")

#: Seconds that a block with a record waits for the fence's lock. Earlier holders had
#: finished when it wrote the record, so whoever keeps the lock is a later one.
OVERTAKEN_AFTER = 2.0
#: Seconds that a wait goes on after a write by another of its block's threads.
OWN_WRITE_GAP = 1.0
#: Seconds in which another holder could have come and gone without a trace. A block
#: whose first statement comes later asks the store whether it still has the lock.
LATE = 0.002


class Use(NamedTuple):
    """A block's use of one database: the block, and its record there."""

    block: Acquisition
    record: FenceRecord

    def overtaken(self, keys: Iterable[int]) -> None:
        """Mark the locks behind these keys as lost."""
        if self.block.active:  # A block that is ending erases its record by itself.
            for key in keys:
                claim = self.block.claims[self.record.names[key]]
                claim.lose("another holder has used the database since")

    def verify(self, found: Records) -> None:
        """Mark the locks as lost whose records are not among those found."""
        self.overtaken(key for key, _ in self.record.as_stored - found)

    def is_current(self) -> bool:
        """Make sure that a holder who is out of date does not evict its successor."""
        block = self.block
        if block.in_block and self.record.state is not Recorded.IMPOSSIBLE:
            acquired = max(claim.acquired for claim in block.claims.values())
            if monotonic() - acquired > LATE:
                with suppress(BackendUnavailable):
                    self.ask_store()
        return not block.lost

    def ask_store(self) -> None:
        """Have the block marked as lost if the store no longer has its locks."""
        if claims := [c for c in self.block.claims.values() if may_renew(c)]:
            self.block.runtime.backend.renew(claims)

    def waiters(self) -> list[LockRecord]:
        """Ask the store who waits for the block's names."""
        names = self.block.names
        records = []
        with suppress(BackendUnavailable):
            backend = self.block.runtime.backend
            records = (
                backend.records(names[0]) if len(names) == 1 else backend.records()
            )
        return [r for r in records if r.state == "waiting" and r.name in names]


@contextmanager
def as_writer(uses: list[Use], fence: Fence) -> Iterator[None]:
    """Tell the blocks' other threads who it is that has the fence's lock."""
    try:
        for use in uses:
            use.record.writers.add(fence)
        yield
    finally:
        for use in uses:
            use.record.writers.discard(fence)


class FenceWaiter:
    def __init__(self, transaction: Transaction) -> None:
        self.transaction = transaction
        self.fence = transaction.fence
        self.alias = transaction.connection.alias
        #: The id of a claim that was seen to wait for us with SQLite's write lock.
        self._suspect = ""
        #: The uses for which another of the caller's connections has the fence's lock.
        self.held_elsewhere: list[Use] = []

    def wait(
        self,
        uses: list[Use],
        attempt: Callable[[], T | None],
        deadline: float | None = None,
    ) -> T | None:
        """Repeat an attempt until it has a result.

        It polls, since a wait in the server that timed out would abort the transaction.
        It returns ``None`` if waiting has no point: the caller holds the fence through
        another connection, or has lost a lock.
        """
        result = attempt()
        if result is not None:
            return result
        if deadline is None:
            deadline = monotonic() + self._timeout(uses)
        block = uses[-1].block
        wait = Wait(block.claims[block.names[0]], block.options.backend)
        if not self.fence.by_name:
            # Any writer can have SQLite's lock, and may be waiting for our name.
            wait.database = self.alias
        try:
            monitor.add(wait)
            return self._repeat(uses, attempt, deadline, wait)
        finally:
            monitor.remove(wait)

    def _timeout(self, uses: list[Use]) -> float:
        has_records = all(use.record.state is Recorded.YES for use in uses)
        if self.fence.by_name and has_records:
            # Whoever has the lock is then a later holder, which _overtaken() soon
            # finds out, or else another thread of the block.
            return math.inf
        timeout = min(use.block.timeout for use in uses)
        if self.transaction.in_autocommit():
            return max(timeout, self.fence.least_wait())
        return timeout

    def _repeat(
        self,
        uses: list[Use],
        attempt: Callable[[], T | None],
        deadline: float,
        wait: Wait,
    ) -> T | None:
        started = monotonic()
        gaps = backoff(0.001, 0.05)
        result = None
        while result is None:
            if any(use.record.writers - {self.fence} for use in uses):
                # A write by another of the block's threads does not use up the timeout.
                started = monotonic()
                deadline = max(deadline, started + OWN_WRITE_GAP)
            self.held_elsewhere = self._find_held_elsewhere(uses)
            if self.held_elsewhere or self._overtaken(uses, started):
                return None
            if cycle := self._cycle(uses, wait):
                events.report_incident("deadlock", wait.alias, wait.claim)
                raise deadlock_error(cycle)
            if monotonic() >= deadline:
                events.report_incident("timeout", wait.alias, wait.claim)
                raise fence_timed_out(uses[-1].block, self.alias)
            time.sleep(min(next(gaps), max(0, deadline - monotonic())))
            result = attempt()
        return result

    def _cycle(self, uses: list[Use], wait: Wait) -> list[LockRecord]:
        """Return the deadlock that this wait is in, if it is sure of one.

        The monitor finds any. But if SQLite's writer waits for one of our names, every
        other writer is held up too, so that is looked for here and at once.
        """
        if wait.must_give_up:
            return wait.cycle
        if not wait.database:
            return []
        suspect = self._suspect
        self._suspect = ""
        for use in uses:
            for waiter in use.waiters():
                if waiter.write_lock == self.alias:
                    # A caller that gives up at once may be seen waiting, but not twice.
                    if waiter.id == suspect:
                        return [wait.record(), waiter]
                    self._suspect = waiter.id
        return []

    def _find_held_elsewhere(self, uses: list[Use]) -> list[Use]:
        """Return those that the caller has fenced by another alias or thread."""
        this_thread = {transaction.fence for transaction in open_transactions()}
        others = this_thread.union(*(use.record.fences for use in uses))
        for other in others - {self.fence}:
            has_write_lock = other in this_thread and other.has_write_lock()
            for use in uses:
                if has_write_lock or use.record.keys <= other.ever_held:
                    with suppress(Error):  # Our own transaction may have failed.
                        if self.fence.is_held_by(other, min(use.record.names)):
                            return [use] if self.fence.by_name else uses
        return []

    def _overtaken(self, uses: list[Use], started: float) -> bool:
        """Find out if it is a later holder that keeps the fence's lock."""
        if self.fence.by_name and monotonic() - started > OVERTAKEN_AFTER:
            recorded = [use for use in uses if use.record.state is Recorded.YES]
            for use in recorded:
                use.overtaken(use.record.names)
            if recorded:  # Lost, or else the block has ended under a task of its own.
                return True
        return any(use.block.lost for use in uses)


def fence_timed_out(block: Acquisition, alias: str) -> LockTimeout:
    name = block.names[0]
    timeout = block.timeout
    return LockTimeout(
        f"Lock {name!r} was still fenced after {timeout:g} s: an earlier"
        f" transaction on database {alias!r} is still open.",
        name=name,
        backend=block.options.backend,
        timeout=timeout,
    )
