"""Keeps each block's fence record: stores it, checks it, and has it erased.

A block has a ``FenceRecord`` for each database that it has used. ``db.fences`` explains
what a record is for, and has the SQL.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

from django.db import connections

from django_distlock.db.fences import Fence, FenceRecord, fence_for
from django_distlock.db.fences.base import NoRecords, Ran, Recorded, Records, Route
from django_distlock.db.fences.eraser import eraser
from django_distlock.db.statements import Statement
from django_distlock.db.transactions import Transaction, transaction_of
from django_distlock.locks.acquisition import Acquisition
from django_distlock.locks.blocks import unguarded
from django_distlock.locks.fence_waits import FenceWaiter, Use, as_writer
from django_distlock.utils.clock import monotonic

T = TypeVar("T")


class RecordKeeper:
    """Stores and checks blocks' records on one connection."""

    def __init__(self, transaction: Transaction) -> None:
        self.transaction = transaction
        self.fence = transaction.fence

    def _wait(self, use: Use, attempt: Callable[[], T | None]) -> T | None:
        return FenceWaiter(self.transaction).wait([use], attempt)

    def uses(self, blocks: list[Acquisition]) -> list[Use]:
        """Return the blocks that need the fence, each with its record."""
        uses = []
        covered: set[tuple[str, str]] = set()
        for block in blocks:
            names = block.names
            prefix = block.runtime.backend.prefix
            if len(blocks) > 1:
                # An outer block's record serves an inner block of the same name.
                names = tuple(name for name in names if (prefix, name) not in covered)
                if not block.options.shared:
                    covered.update((prefix, name) for name in names)
            if names and not block.lost and block not in unguarded.get():
                uses.append(Use(block, self._record_of(block, names)))
        return uses

    def _record_of(self, block: Acquisition, names: tuple[str, ...]) -> FenceRecord:
        route = self.fence.route
        if record := block.fence_records.get((route, names)):
            return record
        prefix = block.runtime.backend.prefix
        by_key = {self.fence.key(prefix, name): name for name in names}
        holder = f"{block.claims[names[0]].id}-{block.serial:x}"
        record = FenceRecord(route, by_key, block.options.shared, holder)
        return block.fence_records.setdefault((route, names), record)

    # In autocommit

    def store(self, uses: list[Use], statement: Statement | None = None) -> Ran | None:
        """Before a block's first statement, wait for earlier holders and evict them.

        The statement may go along with a record. Its result is then returned.
        """
        due = [use for use in uses if _needs_storing(use.record) and use.is_current()]
        for use in due:
            try:
                if self._is_stored_elsewhere(use):
                    continue
                if statement and (ran := self._store_with(use, statement)):
                    return ran
                self._store(use)
            except NoRecords:
                keys = sorted(use.record.names)
                self._wait(use, partial(self.fence.try_read, keys))
                use.record.state = Recorded.IMPOSSIBLE
        return None

    def _store_with(self, use: Use, statement: Statement) -> Ran | None:
        record = use.record
        if record.shared:
            return None
        with self._sending(use) as may_send, as_writer([use], self.fence):
            ran = self.fence.try_store_with(record, statement) if may_send else None
            if ran:
                record.state = Recorded.YES
            return ran

    def _store(self, use: Use) -> None:
        record = use.record
        keys = sorted(record.names)
        if record.shared and not self._wait(use, partial(self.fence.try_read, keys)):
            record.state = Recorded.NO_NEED  # There is nobody to evict.
            return

        def try_store() -> bool | None:
            with self._sending(use) as may_send:
                if not may_send:
                    return False
                return self.fence.try_store(record) or None

        if not self._wait(use, try_store):
            return
        record.state = Recorded.YES
        if record.shared:  # Readers do not overtake each other.
            self.fence.erase(record.as_stored)
            record.state = Recorded.NO_NEED

    @contextmanager
    def _sending(self, use: Use) -> Iterator[bool]:
        """Yield False if the block has ended: its successor's record may be there."""
        block, record = use
        if record.state is not Recorded.YES:  # Another thread may have been quicker.
            record.state = Recorded.PERHAPS
        record.sender = self.fence
        try:
            yield block.active
        finally:
            record.sent = monotonic()
            if not block.in_block:  # It has ended meanwhile, and erased too soon.
                erase_records(block)

    def _is_stored_elsewhere(self, use: Use, found: Records | None = None) -> bool:
        """Find out if the block has already used this database by another route.

        To store the record a second time would evict a holder that has overtaken it.
        """
        block, record = use
        if len(block.fence_records) == 1 or not self.fence.takes_records():
            return False
        others = [
            other
            for other in list(block.fence_records.values())
            if other.state is Recorded.YES
            and other.route != record.route
            and other.holder == record.holder
        ]
        if not others:
            return False
        if found is None:
            found = self.fence.read(record.names)
        if record.as_stored <= found:
            record.state = Recorded.YES
            record.sent = others[0].sent
            return True
        # It is another database, or else the record has gone from both routes.
        for other in others:
            if not any(other.keys <= fence.ever_held for fence in other.fences.copy()):
                with _fence_on(other.route) as fence:
                    Use(block, other).verify(fence.read(other.names))
        return block.lost

    # In a transaction

    def settle(self, use: Use, found: Records) -> None:
        """Act on the records that a transaction has read under the fence's lock."""
        record = use.record
        if record.state in (Recorded.YES, Recorded.IMPOSSIBLE):
            self.verify(use, found)
            return
        if self._is_stored_elsewhere(use, found):
            return
        record.state = Recorded.NO_NEED
        earlier = {each for each in found if each[0] in record.names} - record.as_stored
        with suppress(NoRecords):
            if earlier:
                self.fence.evict(earlier)
            if self.transaction.is_manual() and not record.shared:
                self._store_in_transaction(record, found)

    def _store_in_transaction(self, record: FenceRecord, found: Records) -> None:
        """With autocommit off, the block can commit and go on."""

        def undo() -> None:
            record.state = Recorded.NO_NEED

        if not self.fence.has_records:
            return
        missing = [key for key, _ in record.as_stored - found]
        if missing:
            self.fence.store(missing, record.holder)
        record.state = Recorded.YES
        record.sender = self.fence
        record.sent = monotonic()
        self.transaction.on_rollback(undo)

    def verify(self, use: Use, found: Records) -> None:
        """Mark a block as lost, under the fence's lock, if another came after it."""
        record = use.record
        is_stored = record.state is Recorded.YES and not record.is_old
        if is_stored and self.fence.has_records:
            use.verify(found)
        else:
            # With no record to go by, the store must know. A later holder that it has
            # not heard of yet will wait for the lock that we hold.
            use.ask_store()


def _needs_storing(record: FenceRecord) -> bool:
    if record.state is Recorded.YES:
        return record.is_old
    if record.state is Recorded.NO_NEED:
        return not record.shared
    return record.state is not Recorded.IMPOSSIBLE


@contextmanager
def _fence_on(route: Route) -> Iterator[Fence]:
    """Yield the fence of a connection that is in autocommit, and this thread's."""
    if route.alias in connections:
        transaction = transaction_of(connections[route.alias])
        if transaction.fence.route == route and transaction.in_autocommit():
            yield transaction.fence
            return
    with closing(route.connect()) as connection:
        yield fence_for(connection)


def erase_records(block: Acquisition) -> None:
    """Have the records of a block that has ended deleted."""
    if block.runtime.inherited:
        return
    for record in list(
        block.fence_records.values()
    ):  # A thread of the block may add one.
        if record.sender is None or record.state is Recorded.IMPOSSIBLE:
            continue
        if record.writers and not record.sender.by_name:
            # On SQLite only the record has the next holder wait for a write that is
            # under way. Its thread erases the record afterwards.
            continue
        transaction = transaction_of(record.sender.connection)
        erase = partial(eraser.erase, record, record.sender)
        if transaction.is_open():  # Until it commits, nobody else can see the record.
            transaction.at_end(partial(erase, is_free=False))
        else:
            erase(is_free=transaction.is_free())
