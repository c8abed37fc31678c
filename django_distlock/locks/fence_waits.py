"""Waits for the fence's lock, on behalf of the guard.

The lock is normally free, since the store admits one holder at a time. It is busy if
the store has let two in, if a transaction outlasts its lock, if the caller has it on
another connection, and on SQLite while anyone writes. The wait tells these apart.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import NamedTuple, TypeVar

from django.db import Error

from django_distlock.db.fences import Fence, FenceRecord
from django_distlock.db.fences.base import Recorded
from django_distlock.db.transactions import Transaction, open_transactions
from django_distlock.exceptions import BackendUnavailable, LockTimeout
from django_distlock.locks import events
from django_distlock.locks.deadlocks import Wait, deadlock_error, monitor
from django_distlock.locks.handle import Acquisition
from django_distlock.locks.renewal import may_renew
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
    """A block, and its standing on one database."""

    block: Acquisition
    record: FenceRecord

    def overtaken(self, keys: Iterable[int]) -> None:
        """Mark the locks behind these keys as lost."""
        if self.block.active:  # A block that is ending erases its record by itself.
            for key in keys:
                claim = self.block.claims[self.record.names[key]]
                claim.lose("another holder has used the database since")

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


class FenceWaiter:
    def __init__(self, transaction: Transaction) -> None:
        self.transaction = transaction
        self.fence = transaction.fence
        self.alias = transaction.connection.alias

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
        if (result := attempt()) is not None:
            return result
        started, block = monotonic(), uses[-1].block
        timeout = min(use.block.timeout for use in uses)
        if self.transaction.in_autocommit():
            timeout = max(timeout, self.fence.least_wait())
        if self.fence.by_name and all(u.record.state is Recorded.YES for u in uses):
            timeout = math.inf  # It ends as overtaken, or behind its own threads.
        deadline = started + timeout if deadline is None else deadline
        wait = Wait(block.claims[block.names[0]], block.options.backend)
        with ExitStack() as stack:
            if not self.fence.by_name:
                # Any writer can have SQLite's lock, and may be waiting for our name.
                wait.database = self.alias
                stack.callback(monitor.remove, wait)
                monitor.add(wait)
            for gap in backoff(0.001, 0.05):
                if any(use.record.writers - {self.fence} for use in uses):
                    # Another of the block's threads has it, which is no time lost.
                    now = monotonic()
                    started, deadline = now, max(deadline, now + OWN_WRITE_GAP)
                if self._held_elsewhere(uses) or self._overtaken(uses, started):
                    break
                if wait.must_give_up:
                    waited = monotonic() - started
                    events.report_incident("deadlock", wait.alias, wait.claim, waited)
                    raise deadlock_error(wait.cycle)
                if monotonic() >= deadline:
                    raise fence_timed_out(block, self.alias)
                time.sleep(min(gap, max(0, deadline - monotonic())))
                if (result := attempt()) is not None:
                    break
        return result

    def _held_elsewhere(self, uses: list[Use]) -> bool:
        """Whether the caller has the fence through another alias, or another thread."""
        fence = self.fence
        this_thread = {transaction.fence for transaction in open_transactions()}
        for other in this_thread.union(*(use.record.fences for use in uses)) - {fence}:
            keys = [u.record.keys for u in uses if u.record.keys <= other.ever_held]
            if other.address == fence.address:
                if keys or (other in this_thread and other.has_write_lock()):
                    return True
            elif keys and self._is_one_database(other, min(keys[0])[0]):
                return True
        return False

    def _is_one_database(self, other: Fence, key: int) -> bool:
        """Recognize this database at another address, such as its pooler's."""
        if self.fence.by_name and type(other) is type(self.fence):
            with suppress(Error):  # The other's transaction may have failed.
                return bool(other.holders(key) & self.fence.holders(key))
        return False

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
    name, timeout = block.names[0], block.timeout
    return LockTimeout(
        f"Lock {name!r} was still fenced after {timeout:g} s: an earlier"
        f" transaction on database {alias!r} is still open.",
        name=name,
        backend=block.options.backend,
        timeout=timeout,
    )
