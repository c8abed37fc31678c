"""Fences the SQL that runs inside blocks, and stops its writes after a loss.

``db.fences`` explains the fence and has its SQL. This module decides which statement
needs which part of it. Start at ``Guard.run()``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn
from weakref import ref

from django_distlock.db.classify import Kind
from django_distlock.db.fences.base import Ran, Recorded, Records
from django_distlock.db.fences.sqlite import Locked, SQLiteFence
from django_distlock.db.statements import Statement
from django_distlock.db.transactions import Transaction
from django_distlock.exceptions import StaleSnapshot
from django_distlock.locks.acquisition import Acquisition
from django_distlock.locks.blocks import (
    active_blocks,
    check_may_write,
    left_behind,
    note_statement,
    unguarded,
)
from django_distlock.locks.fence_records import RecordKeeper, erase_records
from django_distlock.locks.fence_waits import FenceWaiter, Use, as_writer


class Guard:
    """Fences one connection's statements for the blocks around the running code."""

    def __init__(self, transaction: Transaction) -> None:
        self.transaction = transaction
        self.fence = transaction.fence
        self.blocks = active_blocks()
        #: Whether it has relied on a lock that another of the caller's connections has.
        self._has_borrowed = False

    @property
    def _records(self) -> RecordKeeper:
        return RecordKeeper(self.transaction)

    def _lock(
        self,
        uses: list[Use],
        try_lock: Callable[[list[Use]], Records | None],
        deadline: float | None = None,
    ) -> tuple[list[Use], Records]:
        """Wait for the fence's lock. Return the uses that got it, and their records."""
        while uses:
            waiter = FenceWaiter(self.transaction)
            found = waiter.wait(uses, partial(try_lock, uses), deadline)
            if found is not None:
                return uses, found
            if not waiter.held_elsewhere:
                break  # A block is lost.
            self._has_borrowed = True
            uses = [use for use in uses if use not in waiter.held_elsewhere]
        return [], set()

    def run(self, statement: Statement) -> Any:
        """Run one of the caller's statements, or raise ``LockLost``."""
        if self._is_covered(statement):
            return statement.run()
        kind = statement.traits.kind
        if kind is Kind.CONTROL:
            return self.fence.run(statement)
        if kind is Kind.BEGIN:
            return self._begin(statement)
        if not self.transaction.in_autocommit():
            self._prepare_transaction(statement)
            return statement.run()

        records = self._records
        uses = records.uses(self.blocks)
        # With several blocks, each must be checked before the statement may run.
        along = statement if len(self.blocks) == 1 else None
        if ran := records.store(uses, along):
            return ran.result
        if writers := self._writers(uses, statement):
            return self._write(writers, statement)
        return self.fence.run(statement)

    @contextmanager
    def around(self, statement: Statement) -> Iterator[None]:
        """The same for a call that goes on while the caller's code runs, as a COPY."""
        writers = []
        if self._is_covered(statement):
            pass
        elif self.transaction.in_autocommit():
            uses = self._records.uses(self.blocks)
            self._records.store(uses)
            writers = self._writers(uses, statement)
        else:
            self._prepare_transaction(statement)
        if not writers:
            yield
            return
        with self._checked(writers, statement):
            yield
            self.fence.commit_write()

    def _is_covered(self, statement: Statement) -> bool:
        """Return whether the connection already has the fence for all of the blocks."""
        note_statement()
        error = left_behind()
        if error and statement.may_write():
            raise error
        if self.fence.is_writing:
            return True  # The iterator that feeds a write is running SQL of its own.
        for block in self.blocks:
            if ref(block) not in self.fence.blocks or block.lost:
                return False
        return True

    # In a transaction

    def before_begin(self) -> None:
        """Store records first, so that they last though the transaction rolls back."""
        if self.blocks and self.transaction.in_autocommit():
            self._records.store(self._records.uses(self.blocks))

    def _begin(self, statement: Statement) -> Any:
        self.before_begin()
        fence = self.fence
        uses = self._records.uses(self.blocks)
        if not (uses and isinstance(fence, SQLiteFence)):
            return fence.run(statement)

        def try_begin() -> Ran | None:
            # With transaction_mode IMMEDIATE, BEGIN waits for the write lock.
            with suppress(Locked), fence.briefly():
                return Ran(statement.run())
            return None

        ran = FenceWaiter(self.transaction).wait(uses, try_begin)
        return ran.result if ran else statement.run()

    def enter(self, block: Acquisition, *, untouched: bool) -> None:
        """Fence the open transaction for a block that is about to begin."""
        self.blocks.append(block)
        self.fence_transaction(block.deadline, untouched)

    def _prepare_transaction(self, statement: Statement) -> None:
        if self.transaction.can_commit():  # A TestCase's cannot, and needs no fence.
            self.fence_transaction()
        is_lost = any(block.lost for block in self.blocks)
        if (is_lost or left_behind()) and statement.may_write():
            check_may_write(self.blocks)
        if self._has_borrowed and statement.may_write():
            self.transaction.check_commit = _fence_again

    def fence_transaction(
        self, deadline: float | None = None, untouched: bool | None = None
    ) -> None:
        """Hold the fence until the transaction ends, and check or evict records."""

        def try_lock(uses: list[Use]) -> Records | None:
            keys = sorted({key for use in uses for key in use.record.keys})
            return self.fence.try_lock(keys, untouched=is_untouched)

        records = self._records
        wanted = [use for use in records.uses(self.blocks) if self._needs_lock(use)]
        is_untouched = bool(untouched)
        if wanted and untouched is None:
            is_untouched = self.transaction.has_read_nothing()
        locked, found = self._lock(wanted, try_lock, deadline)
        for block, record in locked:
            is_new = record.state is Recorded.NOT_YET
            if is_new and self.fence.snapshot and not is_untouched:
                self._refuse_old_snapshot(block)
            self.fence.check_snapshot(record)
        for use in locked:
            records.settle(use, found)
            self.fence.held.update(use.record.keys)
            self.fence.ever_held.update(use.record.keys)
        if len(locked) == len(wanted) and not unguarded.get():
            self.fence.blocks.update(map(ref, self.blocks))

    def _needs_lock(self, use: Use) -> bool:
        """Tie a block to the transaction. Return whether it still needs the lock."""
        block, record = use
        record.fences.add(self.fence)
        # A task cannot see, on entry, the transaction of the thread around it.
        came_unseen = self.transaction.is_manual() or block.on_event_loop
        if came_unseen and block.options.until_commit:
            block.keep_until_end_of(self.transaction)
        if record.keys <= self.fence.held:
            return False
        return record.state is Recorded.YES or use.is_current()

    def _refuse_old_snapshot(self, block: Acquisition) -> NoReturn:
        error = StaleSnapshot(
            f"Lock {block.names[0]!r} was taken inside a transaction that keeps one"
            " snapshot (REPEATABLE READ or above), which would hide the last holder's"
            " work. Take the lock first, with atomic_lock() outside any transaction, or"
            " use READ COMMITTED.",
            name=block.names[0],
            backend=block.options.backend,
        )
        connection: Any = self.transaction.connection
        if (
            connection.vendor == "postgresql"
        ):  # Packages that retry look for this cause.
            raise error from connection.Database.errors.SerializationFailure()
        raise error

    # In autocommit

    def _writers(self, uses: list[Use], statement: Statement) -> list[Use]:
        """Return the blocks whose lock a statement needs, after checking them all."""
        if not statement.may_write():
            return []
        check_may_write(self.blocks)
        return [use for use in uses if not use.record.shared]

    def _write(self, uses: list[Use], statement: Statement) -> Any:
        """Run a write under the fence's lock, unless its block has been overtaken."""
        if all(use.record.state is Recorded.YES for use in uses):
            wanted = {each for use in uses for each in use.record.as_stored}
            with as_writer(uses, self.fence):
                if ran := self.fence.try_checked_write(wanted, statement):
                    return ran.result
        with self._checked(uses, statement) as locked:
            if locked:
                return self.fence.write(statement)
        return self.fence.run(statement)

    @contextmanager
    def _checked(self, uses: list[Use], statement: Statement) -> Iterator[bool]:
        """Lock for one write, and raise if a block is lost. Yield whether it locked."""
        fence = self.fence
        limit: float | None = min(use.block.runtime.backend.lease for use in uses)
        call = statement.call
        if call.method == "executemany" and not isinstance(call.params, Sequence):
            limit = None  # A slow iterator cannot be told from a frozen process.

        def try_begin(uses: list[Use]) -> Records | None:
            keys = sorted({key for use in uses for key in use.record.names})
            found = fence.try_begin_write(keys, limit)
            if found is None:
                fence.end_write()
            return found

        try:
            locked, found = self._lock(uses, try_begin)
            for use in locked:
                self._records.verify(use, found)
                fence.check_snapshot(use.record)
            with as_writer(uses, fence):
                # In this order, a block that ends now either stops us or sees us.
                check_may_write(self.blocks)
                fence.is_writing = True
                yield bool(locked)
        finally:
            fence.is_writing = False
            fence.end_write()
            for block, _ in uses:
                if not block.in_block:
                    erase_records(block)


def _fence_again(transaction: Transaction) -> None:
    """Check before a commit, as the connection that had the lock may have let go."""
    guard = Guard(transaction)
    guard.fence_transaction()
    check_may_write(guard.blocks)
