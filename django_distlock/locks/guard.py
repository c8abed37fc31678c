"""Watches the SQL that runs inside blocks: fences it, and stops it after a loss.

Each connection has one ``Guard``, as an execute wrapper. ``db.fences`` explains the
fence and has its SQL. This module decides which statement needs which part of it,
and marks a lock as lost when its record has gone. ``Guard._guard()`` is the start.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from copy import copy
from functools import partial
from typing import Any
from weakref import ref

from django.core.exceptions import SynchronousOnlyOperation
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.compat.connections import add_execute_wrapper
from django_distlock.db import raw
from django_distlock.db.fences import FenceRecord
from django_distlock.db.fences.base import Holders, NoRecords, Recorded, Statement
from django_distlock.db.fences.postgresql import PostgreSQLFence
from django_distlock.db.fences.sqlite import ITERATING, Locked, SQLiteFence
from django_distlock.db.transactions import transaction_of
from django_distlock.exceptions import Deadlock, StaleSnapshot
from django_distlock.locks.events import open_blocks
from django_distlock.locks.fence_waits import FenceWaiter, Use
from django_distlock.locks.handle import Acquisition, unguarded
from django_distlock.utils.background import in_background
from django_distlock.utils.clock import monotonic


def active_blocks() -> list[Acquisition]:
    """Return the blocks around the running code, outermost first."""
    return [
        block
        for reference in open_blocks.get()
        if (block := reference()) and block.active
    ]


class Guard:
    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection
        self.transaction = transaction_of(connection)
        self.fence = self.transaction.fence
        self._wait = FenceWaiter(self.transaction).wait
        # A connection that someone has made on the side, as a backend does, must
        # not wait for the fence that the caller's own connection holds.
        self.uses_fence = connection in connections.all(initialized_only=True)

    def __call__(
        self,
        execute: Callable[..., Any],
        sql: Any,
        params: Any,
        many: bool,
        context: Any,
    ) -> Any:
        try:
            if open_blocks.get() and self._needs_guarding(blocks := active_blocks()):
                return self._guard(
                    blocks, Statement(execute, sql, params, many, context)
                )
            return execute(sql, params, many, context)
        finally:
            self.transaction.used = True

    def _needs_guarding(self, blocks: list[Acquisition]) -> bool:
        for block in blocks:
            if ref(block) not in self.fence.blocks or block.lost:
                return True
        return False

    def _guard(self, blocks: list[Acquisition], statement: Statement) -> Any:
        sql = statement.text
        if raw.is_control(sql):
            if raw.is_begin(sql):
                self.before_begin()  # It may be the caller's own, not atomic()'s.
                if isinstance(fence := self.fence, SQLiteFence):
                    return self._begin_on_sqlite(fence, self._uses(blocks), statement)
            return statement.run()
        uses = self._prepare(blocks, sql)
        return self._write(uses, statement) if uses else statement.run()

    @contextmanager
    def around(self, sql: Any) -> Iterator[None]:
        """Guard SQL that execute wrappers do not see, such as that of ``copy()``."""
        fence, uses = self.fence, []
        try:
            if self._needs_guarding(blocks := active_blocks()):
                uses = self._prepare(blocks, raw.text_of(sql, self.connection))
            if uses and isinstance(fence, PostgreSQLFence):
                with self._checked(uses), self._as_writer(uses):
                    yield
                    fence.commit_write()
                return
            if uses:  # A procedure or a script may commit, so only check before it.
                with self._checked(uses):
                    pass
            yield
        finally:
            self.transaction.used = True

    def _prepare(self, blocks: list[Acquisition], sql: str) -> list[Use]:
        """Fence and check the blocks. Return those that must lock around this SQL."""
        transaction = self.transaction
        # In a TestCase, or a transaction that must roll back, neither branch runs.
        if transaction.can_commit():
            self._fence_transaction(blocks)
        elif transaction.in_autocommit():
            uses, is_write = self._uses(blocks), self._may_write(sql)
            self._record(uses, for_read=not is_write)
            if is_write:
                _check(blocks)
                return [use for use in uses if not use.record.shared]
        if any(block.lost for block in blocks) and self._may_write(sql):
            _check(blocks)
        return []

    def _may_write(self, sql: str) -> bool:
        functions_can_write = not isinstance(self.fence, SQLiteFence)
        return raw.is_write(sql) or (functions_can_write and raw.calls_function(sql))

    def before_begin(self) -> None:
        """Write records first, so that they last though the transaction rolls back."""
        if open_blocks.get() and self.transaction.in_autocommit():
            self._record(self._uses(active_blocks()))

    def before_locking_rows(self) -> None:
        if open_blocks.get():
            self._fence_transaction(active_blocks())

    def enter(self, block: Acquisition, deadline: float, *, untouched: bool) -> None:
        """Fence the open transaction for a block that is about to begin."""
        self._fence_transaction([*active_blocks(), block], deadline, untouched)

    def _uses(self, blocks: list[Acquisition]) -> list[Use]:
        """Return the blocks that need the fence, each with its record."""
        uses = []
        covered: set[tuple[str, str]] = set()
        for block in blocks if self.uses_fence else ():
            names, prefix = block.names, block.runtime.backend.prefix
            if len(blocks) > 1:
                # An outer block's record serves an inner block of the same name.
                names = tuple(name for name in names if (prefix, name) not in covered)
                if not block.options.shared:
                    covered.update((prefix, name) for name in names)
            if not names or block in unguarded.get() or block.lost:
                continue
            if not (record := block.fences.get((self.fence.address, names))):
                record = block.fences[self.fence.address, names] = FenceRecord(
                    self.connection.alias,
                    {self.fence.key(prefix, name): name for name in names},
                    block.options.shared,
                    block.claims[names[0]].id,
                )
            uses.append(Use(block, record))
        return uses

    # In a transaction

    def _fence_transaction(
        self,
        blocks: list[Acquisition],
        deadline: float | None = None,
        untouched: bool | None = None,
    ) -> None:
        """Hold the fence until the transaction ends, and check or evict records."""
        fence, transaction, uses = self.fence, self.transaction, []
        manual = transaction.is_manual()
        for use in self._uses(blocks):
            block, record = use
            record.fences.add(fence)
            # A task cannot see, on entry, the transaction of the thread around it.
            if (manual or block.on_event_loop) and block.options.until_commit:
                block.keep_until_end_of(transaction)
            if record.keys <= fence.held:
                continue
            if record.state is Recorded.YES or use.is_current():
                uses.append(use)
        if uses:
            keys = sorted({key for use in uses for key in use.record.keys})
            fresh = transaction.is_untouched() if untouched is None else untouched
            try_lock = partial(fence.try_lock, keys, untouched=fresh)
            if (found := self._wait(uses, try_lock, deadline)) is None:
                return
            for block, record in uses:
                if fence.snapshot and not fresh and record.state is Recorded.NOT_YET:
                    raise _stale_snapshot(block)
            for use in uses:
                self._settle(use, found, manual=manual)
            fence.held.update(keys)
            fence.ever_held.update(keys)
        if not unguarded.get():
            fence.blocks.update(map(ref, blocks))

    def _settle(self, use: Use, found: Holders, *, manual: bool) -> None:
        """Act on the records that were read under the fence's lock."""
        record, fence = use.record, self.fence
        if record.state in (Recorded.YES, Recorded.IMPOSSIBLE):
            self._verify(use, found)
            return
        record.state = Recorded.NO_NEED
        if manual and fence.has_records and not record.shared:
            # With autocommit off, the block can commit and go on.
            with suppress(NoRecords):
                fence.store(record.names, record.holder)
                record.state, record.stored = Recorded.YES, monotonic()
                self.transaction.on_rollback(
                    lambda: setattr(record, "state", Recorded.NO_NEED)
                )
        elif found and (earlier := _of_others(record, found)):
            with suppress(NoRecords):
                fence.evict(earlier)

    def _verify(self, use: Use, found: Holders) -> None:
        """Mark a block as lost if another holder has come after it."""
        record = use.record
        stored = record.state is Recorded.YES and not record.is_old
        if stored and self.fence.has_records:
            own = {key for key in record.names if found.get(key) == record.holder}
            use.overtaken(record.names.keys() - own)
            return
        # With no record to go by, the store must know. We hold the fence's lock, so
        # a later holder that it has not heard of yet will wait for us.
        use.ask_store()

    # In autocommit

    def _record(self, uses: list[Use], *, for_read: bool = False) -> None:
        """Before a block's first statement, wait for earlier holders and evict them."""
        for use in uses:
            record = use.record
            done = record.state in (Recorded.YES, Recorded.IMPOSSIBLE) or (
                record.shared and record.state is Recorded.NO_NEED
            )
            if record.state is Recorded.POSTPONED:
                if for_read:
                    continue
                if record.deadlock:
                    # A copy, as a traceback would keep the block alive.
                    raise copy(record.deadlock)
                # While the query is open, SQLite itself refuses a stale write.
                if not self.fence.has_unfinished_query():
                    raise StaleSnapshot(ITERATING)
            if (not done or record.is_old) and use.is_current():
                keys = sorted(record.names)
                try:
                    self._record_one(use, keys, for_read=for_read)
                except NoRecords:
                    self._wait([use], partial(self.fence.try_read, keys))
                    record.state = Recorded.IMPOSSIBLE
                except Deadlock as error:
                    if not for_read:
                        raise
                    # SQLite's writer waits for us, and a block that only reads can end.
                    record.state, record.deadlock = Recorded.POSTPONED, copy(error)

    def _record_one(self, use: Use, keys: list[int], *, for_read: bool) -> None:
        fence, record = self.fence, use.record
        if record.shared and not self._wait([use], lambda: fence.try_read(keys)):
            record.state = Recorded.NO_NEED  # There is nobody to evict.
            return

        def try_store() -> Recorded | None:
            if fence.try_store(keys, record.holder):
                return Recorded.YES
            if isinstance(fence, SQLiteFence) and fence.has_unfinished_query():
                if for_read:  # It might wait for ever, and can read without a record.
                    return Recorded.POSTPONED
                fence.try_write_lock()  # It raises if waiting cannot help.
            return None

        if record.state is not Recorded.YES:  # Another thread may have been quicker.
            record.state = Recorded.PERHAPS
        if state := self._wait([use], try_store):
            record.state = state
        if state is Recorded.YES:
            record.stored = monotonic()
            if record.shared:  # Readers do not overtake each other.
                fence.erase(keys, record.holder)
                record.state = Recorded.NO_NEED

    def _write(self, uses: list[Use], statement: Statement) -> Any:
        """Run a write under the fence's lock, unless its block has been overtaken."""
        fence, sql = self.fence, statement.text
        changes_rows = raw.changes_rows(sql) or raw.calls_function(sql)
        if changes_rows and all(use.record.state is Recorded.YES for use in uses):
            wanted = {key: u.record.holder for u in uses for key in u.record.names}
            with self._as_writer(uses):
                ran, result = fence.try_checked_write(statement, wanted)
            if ran:
                return result
        with self._checked(uses) as locked:
            if locked and changes_rows:
                with self._as_writer(uses):
                    return fence.write(statement)
        return statement.run()

    @contextmanager
    def _checked(self, uses: list[Use]) -> Iterator[bool]:
        """Lock for one write, and raise if a block is lost. Yield whether it locked."""
        fence, keys = self.fence, sorted({k for u in uses for k in u.record.names})
        lease = min(use.block.runtime.backend.lease for use in uses)

        def try_begin() -> Holders | None:
            if (found := fence.try_begin_write(keys, lease)) is None:
                fence.end_write()
            return found

        try:
            found = self._wait(uses, try_begin)
            for use in uses:
                if found is not None:
                    self._verify(use, found)
                use.block.check()
            yield found is not None
        finally:
            fence.end_write()

    @contextmanager
    def _as_writer(self, uses: list[Use]) -> Iterator[None]:
        """Tell the blocks' other threads who it is that has the fence's lock."""
        try:
            for use in uses:
                use.record.writers.add(self.fence)
            yield
        finally:
            for use in uses:
                use.record.writers.discard(self.fence)

    def erase(self, record: FenceRecord) -> None:
        """Delete a block's record as it ends. One that is left is purged in a day."""
        transaction = self.transaction
        if transaction.can_commit() and record.keys <= self.fence.held:
            try:
                self.fence.erase(record.names, record.holder)
            except Error as error:
                # The error may have undone the caller's work, so the caller must know.
                if raw.sqlstate(error.__cause__) != raw.IN_FAILED_TRANSACTION:
                    raise
            return
        # The block's work is committed, and an error would tell its caller otherwise.
        with suppress(Error):
            if transaction.in_autocommit():
                self.fence.erase(record.names, record.holder)
            elif self.connection.connection is None or transaction.is_manual():
                # The caller need not connect again, nor commit again.
                with closing(connections.create_connection(record.alias)) as side:
                    side.set_autocommit(True)
                    transaction_of(side).fence.erase(record.names, record.holder)

    def _begin_on_sqlite(
        self, fence: SQLiteFence, uses: list[Use], statement: Statement
    ) -> Any:
        """With ``transaction_mode`` IMMEDIATE, BEGIN waits for the write lock."""

        def try_begin() -> tuple[Any] | None:
            with suppress(Locked), fence.briefly():
                return (statement.run(),)
            return None

        began = self._wait(uses, try_begin) if uses else None
        return began[0] if began else statement.run()


def guard_of(connection: BaseDatabaseWrapper) -> Guard:
    for wrapper in connection.execute_wrappers:
        if isinstance(wrapper, Guard):
            return wrapper
    guard = Guard(connection)
    guard.transaction.before_begin = guard.before_begin
    guard.transaction.before_locking_rows = guard.before_locking_rows
    add_execute_wrapper(connection, guard)
    return guard


def has_records(block: Acquisition) -> bool:
    return any(record.may_exist for record in block.fences.values())


def erase_records(block: Acquisition) -> None:
    for record in list(block.fences.values()):  # A task of the block may add one.
        if record.may_exist:
            try:
                _erase(record)
            except SynchronousOnlyOperation:  # A plain "with" in a coroutine.
                in_background(_erase, record).result()


def _erase(record: FenceRecord) -> None:
    guard_of(connections[record.alias]).erase(record)


def _of_others(record: FenceRecord, found: Holders) -> list[int]:
    """Return those of a block's keys under which another block has a record."""
    return [k for k in record.names if found.get(k, record.holder) != record.holder]


def _check(blocks: Sequence[Acquisition]) -> None:
    for block in blocks:
        if block not in unguarded.get():
            block.check()


def _stale_snapshot(block: Acquisition) -> StaleSnapshot:
    return StaleSnapshot(
        f"Lock {block.names[0]!r} was taken inside a transaction that keeps one"
        " snapshot (REPEATABLE READ or above), which would hide the last holder's"
        " work. Take the lock first, with atomic_lock() outside any transaction, or"
        " use READ COMMITTED.",
        name=block.names[0],
        backend=block.options.backend,
    )
