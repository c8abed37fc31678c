"""``atomic_lock``: a lock and a transaction, in the order that the store needs."""

from __future__ import annotations

from types import TracebackType
from typing import TYPE_CHECKING, NoReturn

from asgiref.sync import iscoroutinefunction
from django.db import DEFAULT_DB_ALIAS, OperationalError, connections, transaction

from django_distlock.db.fences.sqlite import Locked, SQLiteFence
from django_distlock.db.transactions import (
    Transaction,
    open_transactions,
    transaction_of,
)
from django_distlock.locks import events
from django_distlock.locks.acquisition import Acquisition, current_owner
from django_distlock.locks.api import BaseLock, F, Keywords
from django_distlock.locks.deadlocks import Wait, monitor
from django_distlock.locks.fence_records import erase_records
from django_distlock.locks.fence_waits import fence_timed_out
from django_distlock.locks.guard import Guard
from django_distlock.locks.handle import Held
from django_distlock.locks.waiting import Busy
from django_distlock.utils.clock import monotonic

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: Seconds for which ``atomic_lock`` waits for SQLite's write lock at a time: while it
#: has its names, and the least and the most while it does not.
WITH_NAMES = 0.002
WITHOUT_NAMES = (0.02, 0.25)
NO_ASYNC = (
    "atomic_lock cannot be used in async code, as Django has no async transactions."
    " Put the block in a sync function and call that with sync_to_async(), or use"
    ' "async with lock(...)", whose writes are fenced too.'
)


class atomic_lock(BaseLock):
    """A lock with a transaction inside it, so that the block commits all or nothing.

    ``LockLost`` from here always means that nothing was committed.
    """

    def __init__(
        self, *names: str, using: str = DEFAULT_DB_ALIAS, **options: Unpack[Keywords]
    ) -> None:
        super().__init__(*names, **options)
        if using not in connections.settings:
            raise ValueError(f"using={using!r} is not in DATABASES.")
        self.using = using
        self._atomic = transaction.atomic(using)

    def __enter__(self) -> Held:
        acquisition = self._new(current_owner())
        own = transaction_of(connections[self.using])
        if own.is_open():
            self._lock_then_begin(acquisition, own)
            return self._open(acquisition)
        if acquisition.runtime.backend.joins_transactions_on(self.using):
            self._begin_then_lock(acquisition, own)
        elif isinstance(own.fence, SQLiteFence):
            acquisition = self._lock_in_turns(acquisition, own, own.fence)
        else:
            self._lock_then_begin(acquisition, own)
        # Our own transaction keeps the lock even with until_commit=False.
        acquisition.keep_until_end_of(own)
        return self._open(acquisition)

    def _lock_then_begin(self, acquisition: Acquisition, own: Transaction) -> None:
        """The usual order, in which no transaction is open during the wait."""
        self._acquire_in(open_transactions(), acquisition)
        try:
            self._atomic.__enter__()
        except BaseException:
            acquisition.release()
            raise
        self._fence(acquisition, own)

    def _begin_then_lock(self, acquisition: Acquisition, own: Transaction) -> None:
        """For a store that keeps the lock in the transaction itself."""
        outer = open_transactions()
        try:
            self._atomic.__enter__()
        except OperationalError as error:
            raise acquisition.runtime.backend.unavailable(error) from error
        if own.is_open():
            outer.append(own)
        try:
            self._acquire_in(outer, acquisition)
        except BaseException as error:
            self._end(acquisition, error)
            raise
        if not self._options.until_commit:  # Otherwise _acquire_in() has fenced it.
            self._fence(acquisition, own)

    def _lock_in_turns(
        self, acquisition: Acquisition, own: Transaction, fence: SQLiteFence
    ) -> Acquisition:
        """Get the names and SQLite's write lock, and never wait for one with the other.

        Whoever has the write lock may be waiting for one of our names, and the reverse.
        """
        outer = open_transactions()
        own.connection.ensure_connection()
        Guard(own).before_begin()  # The blocks around this one have their own timeouts.
        while True:
            self._acquire_in(outer, acquisition)
            try:
                has_begun = self._try_begin(own, fence, WITH_NAMES)
            except BaseException:
                acquisition.release()
                raise
            if has_begun:
                break
            wait = Wait(acquisition.claims[self.names[0]], self._options.backend)
            acquisition.release()

            acquisition = self._again(acquisition)
            self._wait_to_begin(acquisition, own, fence, wait)
            try:
                self._acquire_in(outer, acquisition, only_if_free=True)
                break
            except BaseException as error:
                self._end(acquisition, error)
                if not isinstance(error, Busy):
                    raise
            acquisition = self._again(acquisition)
        self._fence(acquisition, own)
        return acquisition

    def _again(self, earlier: Acquisition) -> Acquisition:
        acquisition = self._new(earlier.owner)
        acquisition.asked = earlier.asked
        return acquisition

    def _wait_to_begin(
        self, acquisition: Acquisition, own: Transaction, fence: SQLiteFence, wait: Wait
    ) -> None:
        least, most = WITHOUT_NAMES
        while True:
            seconds = min(max(acquisition.deadline - monotonic(), least), most)
            if self._try_begin(own, fence, seconds):
                return
            monitor.report(wait)  # No queue shows it, so the history must.
            if monotonic() >= acquisition.deadline:
                events.report_incident("timeout", wait.alias, wait.claim)
                raise fence_timed_out(acquisition, self.using)

    def _try_begin(self, own: Transaction, fence: SQLiteFence, seconds: float) -> bool:
        """Begin the transaction with SQLite's write lock, or leave none open."""
        try:
            with fence.briefly(seconds):  # With transaction_mode IMMEDIATE, this waits.
                self._atomic.__enter__()
        except Locked:
            return False
        is_exclusive = self._options.limit == 1 and not self._options.shared
        has_begun = False
        try:
            needs_lock = is_exclusive and own.can_commit()
            has_begun = not needs_lock or fence.try_write_lock(seconds)
        finally:
            if not has_begun:
                self._atomic.__exit__(Locked, None, None)
        return has_begun

    def _fence(self, acquisition: Acquisition, own: Transaction) -> None:
        """Fence the transaction that has just begun, or end it."""
        try:
            if self._options.limit == 1 and own.can_commit():
                Guard(own).enter(acquisition, untouched=own.has_read_nothing())
            acquisition.check()
        except BaseException as error:
            self._end(acquisition, error)
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        acquisition = self._close(error)
        try:
            erase_records(acquisition)  # Usually only other databases have any.
            if error is None:
                acquisition.check()
        except BaseException as failure:
            self._end(acquisition, failure)
            raise
        self._end(acquisition, error)

    def _end(self, acquisition: Acquisition, error: BaseException | None) -> None:
        try:
            acquisition.release()  # The transaction keeps it until the commit.
        finally:
            self._atomic.__exit__(type(error) if error else None, error, None)

    def __aenter__(self) -> NoReturn:
        raise TypeError(NO_ASYNC)

    def __aexit__(self, *error: object) -> NoReturn:
        raise TypeError(NO_ASYNC)

    def __call__(self, function: F) -> F:
        if iscoroutinefunction(function):
            raise TypeError(NO_ASYNC)
        return self._decorate(function)
