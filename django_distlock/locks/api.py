"""``lock``: where a caller's code meets the core.

A lock object holds only its names and options, so threads and tasks can share one.
Each use of it makes an ``Acquisition``, ties that to the transactions around it, and
tells the guard that a block is open.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, cast

from asgiref.sync import iscoroutinefunction

from django_distlock.db.transactions import (
    Transaction,
    maybe_open,
    open_transactions,
)
from django_distlock.locks import hooks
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
from django_distlock.locks.fence_records import erase_records
from django_distlock.locks.guard import Guard
from django_distlock.locks.handle import Held, call_on_lost
from django_distlock.locks.waiting import Busy
from django_distlock.utils.clock import Duration

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

F = TypeVar("F", bound=Callable[..., Any])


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
        caller = sys._getframe().f_back or sys._getframe()
        self._made_at = (caller.f_code, caller.f_lineno)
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
        """Make a block's acquisition or, with no owner, a handle's."""
        if owner is not None and not hooks.this_thread.is_ready:
            hooks.install()
        site = self._site or calling_site()
        if not site:
            code, line = self._made_at
            site = f"{code.co_filename}:{line}"
        options = self._options
        acquisition = Acquisition(self.names, options, owner, site, self._templates)
        if options.on_lost:
            acquisition.on_lost = call_on_lost
        return acquisition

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
        acquisition = self._new(current_owner())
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
            if acquisition.fence_records:
                erase_records(acquisition)
        finally:
            acquisition.release()
        if kind is None:
            acquisition.check_at_exit()

    async def __aenter__(self) -> Held:
        acquisition = self._new(current_owner())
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
            if acquisition.fence_records:
                erase_records(acquisition)
        finally:
            await acquisition.arelease()
        if kind is None:
            acquisition.check_at_exit()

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
