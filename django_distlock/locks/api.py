"""``lock`` and ``atomic_lock``: where a caller's code meets the core.

A lock object holds only its names and options, so threads and tasks can share one.
Each use of it makes an ``Acquisition``, ties that to the transactions around it, and
tells the guard that a block is open.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, TypedDict, TypeVar, cast

from asgiref.sync import iscoroutinefunction
from django.db import DEFAULT_DB_ALIAS, OperationalError, connections, transaction

from django_distlock.db.fences.sqlite import Locked, SQLiteFence
from django_distlock.db.transactions import (
    Transaction,
    maybe_open,
    open_transactions,
    transaction_of,
)
from django_distlock.locks import events, hooks
from django_distlock.locks.acquisition import Acquisition, current_owner
from django_distlock.locks.arguments import (
    DEFAULT_OPTIONS,
    Timeout,
    calling_site,
    clean_names,
    defining_site,
    filler,
    lock_options,
)
from django_distlock.locks.blocks import OpenBlock, close_block, open_block
from django_distlock.locks.deadlocks import Wait, monitor
from django_distlock.locks.fence_records import erase_records
from django_distlock.locks.fence_waits import fence_timed_out
from django_distlock.locks.guard import Guard
from django_distlock.locks.handle import Held, call_on_lost
from django_distlock.locks.waiting import Busy
from django_distlock.utils.clock import Duration, monotonic

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

F = TypeVar("F", bound=Callable[..., Any])

#: Seconds for which ``atomic_lock`` waits for SQLite's write lock at a time: while it
#: has its names, and the least and the most while it does not.
WITH_NAMES = 0.002
WITHOUT_NAMES = (0.02, 0.25)
NO_ASYNC = (
    "atomic_lock cannot be used in async code, as Django has no async transactions."
    " Put the block in a sync function and call that with sync_to_async(), or use"
    ' "async with lock(...)", whose writes are fenced too.'
)


class Keywords(TypedDict, total=False):
    """A lock's options. ``lock_options()`` has their defaults."""

    backend: str
    timeout: Timeout
    shared: bool
    limit: int
    until_commit: bool
    max_hold: Duration | None
    on_lost: Callable[[Held], object] | None
    label: str


class BaseLock:
    """What ``lock`` and ``atomic_lock`` have in common."""

    def __init__(self, *names: str, **options: Unpack[Keywords]) -> None:
        self.names = clean_names(names)
        self._options = lock_options(**options) if options else DEFAULT_OPTIONS
        #: For a decorator: the template of each name, and the place that listings show.
        self._templates: Mapping[str, str] | None = None
        self._site = ""
        #: What they show if a method is spawned, and so has no caller.
        self._made_at = calling_site()
        #: The open blocks, of all threads and tasks that share this object.
        self._entered: list[tuple[Acquisition, OpenBlock, Held]] = []

    def filled(self, templates: Mapping[str, str], site: str) -> Self:
        """Return a copy for the names of one decorated call: ``{name: template}``."""
        other = copy.copy(self)
        other.names = clean_names(list(templates))
        other._entered = []
        other._templates = templates
        other._site = site
        return other

    def at_once(self) -> Self:
        """Return a copy that waits for the database's fence, but not for the name.

        On SQLite the fence is shared by all names, so it says nothing of this one.
        """
        return self._with(at_once=True, timeout=None)

    def on_side_connection(self) -> Self:
        """Return a copy whose lock is never kept on the caller's own connection."""
        return self._with(on_own_connection=False)

    def _with(self, **changes: Any) -> Self:
        other = copy.copy(self)
        other._options = replace(self._options, **changes)
        other._entered = []
        return other

    def _new(self, owner: object) -> Acquisition:
        site = self._site or calling_site() or self._made_at
        options = self._options
        acquisition = Acquisition(self.names, options, owner, site, self._templates)
        if options.on_lost:
            acquisition.on_lost = call_on_lost
        return acquisition

    def _new_block(self) -> Acquisition:
        if not hooks.this_thread.is_ready:
            hooks.install()
        return self._new(current_owner())

    def _acquire_in(
        self,
        transactions: list[Transaction],
        acquisition: Acquisition,
        *,
        only_if_free: bool = False,
    ) -> None:
        """Acquire inside the open transactions, and keep the lock until they end."""
        options = self._options
        write_lock = _sqlite_write_lock(transactions)
        if not options.until_commit or options.limit > 1:
            transactions = []
        # A store can keep the lock in a transaction, if no other has to keep it too.
        own = None
        if len(transactions) == 1 and options.on_own_connection:
            own = transactions[0]
        try:
            # Asked first, since the store may run SQL of its own in them.
            unread = []
            for outer in transactions:
                outer.just_begun = outer.is_untouched()
                if outer.just_begun or outer.only_configured:
                    unread.append(outer)
            acquisition.acquire(own, write_lock, only_if_free=only_if_free)
            for outer in transactions:
                if outer.fence.at_entry and outer.can_commit():
                    Guard(outer).enter(acquisition, untouched=outer in unread)
            acquisition.check()
            for outer in transactions:
                acquisition.keep_until_end_of(outer)
        except BaseException:
            acquisition.release()
            raise
        finally:
            for outer in transactions:
                outer.just_begun = False

    def _open(self, acquisition: Acquisition) -> Held:
        held = Held(acquisition)
        self._entered.append((acquisition, open_block(acquisition), held))
        return held

    def _close(self, error: BaseException | None) -> Acquisition:
        """Return the caller's innermost block, which is no longer open."""
        entered = self._entered.copy()  # Other threads may change it.
        if len(entered) > 1:
            owner = current_owner()
            entered = [each for each in entered if each[0].owner is owner] or entered
        self._entered.remove(entered[-1])
        acquisition, block, _ = entered[-1]
        close_block(acquisition, block, error)
        return acquisition

    def _decorate(self, function: F) -> F:
        names = filler(self.names, function)
        site = defining_site(function)

        def for_call(args: Any, kwargs: Any) -> Any:
            return self.filled(names(*args, **kwargs), site)

        @functools.wraps(function)
        def locked(*args: Any, **kwargs: Any) -> Any:
            with for_call(args, kwargs):
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def alocked(*args: Any, **kwargs: Any) -> Any:
            async with for_call(args, kwargs):
                return await function(*args, **kwargs)

        return cast(F, alocked if iscoroutinefunction(function) else locked)


def _sqlite_write_lock(transactions: list[Transaction]) -> str:
    """Return the alias of a database whose one write lock the caller has, if any."""
    for each in transactions:
        if each.fence.has_write_lock():
            return each.connection.alias
    return ""


class lock(BaseLock):
    """A lock on one or more names, across processes and hosts.

    Use it with ``with`` or ``async with``, as a decorator, or through
    ``acquire()``. The object holds no lock itself, so threads and tasks can share it.
    """

    def __enter__(self) -> Held:
        acquisition = self._new_block()
        if maybe_open:
            self._acquire_in(open_transactions(), acquisition)
        else:
            acquisition.acquire()
        return self._open(acquisition)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        acquisition = self._close(error)
        try:
            if acquisition.fences:
                erase_records(acquisition)
        finally:
            acquisition.release()
        if kind is None and not acquisition.runtime.inherited:
            acquisition.check()

    async def __aenter__(self) -> Held:
        acquisition = self._new_block()
        await acquisition.aacquire()
        return self._open(acquisition)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        acquisition = self._close(error)
        try:
            if acquisition.fences:
                erase_records(acquisition)
        finally:
            await acquisition.arelease()
        if kind is None and not acquisition.runtime.inherited:
            acquisition.check()

    def __call__(self, function: F) -> F:
        """Run a function under the lock, filling ``{names}`` from its arguments."""
        return self._decorate(function)

    def acquire(self) -> Held:
        """Wait for the lock, and return a handle that must be released."""
        acquisition = self._new(None)
        acquisition.acquire()
        return Held(acquisition)

    def try_acquire(self) -> Held | None:
        """Return a handle if the lock is free right now, else ``None``."""
        acquisition = self._new(None)
        with suppress(Busy):
            acquisition.acquire(only_if_free=True)
            return Held(acquisition)
        return None

    async def aacquire(self) -> Held:
        acquisition = self._new(None)
        await acquisition.aacquire()
        return Held(acquisition)

    async def atry_acquire(self) -> Held | None:
        acquisition = self._new(None)
        with suppress(Busy):
            await acquisition.aacquire(only_if_free=True)
            return Held(acquisition)
        return None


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
        acquisition = self._new_block()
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
