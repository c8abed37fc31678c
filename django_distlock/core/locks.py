"""``lock`` and ``atomic_lock``."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction
from django.db import DEFAULT_DB_ALIAS, OperationalError, connections, transaction

from django_distlock.core import guard
from django_distlock.core.acquisition import Busy
from django_distlock.core.held import Held
from django_distlock.core.names import filler
from django_distlock.core.options import Keywords, Options, current_owner, defining_site
from django_distlock.core.registry import get_backend
from django_distlock.db.fences import Began
from django_distlock.db.transactions import (
    Transaction,
    maybe_open,
    open_transactions,
    transaction_of,
)
from django_distlock.exceptions import LockTimeout

if TYPE_CHECKING:
    from typing_extensions import Unpack

SQLITE_TURN = 0.25

_Block = TypeVar("_Block", bound="Block")
F = TypeVar("F", bound=Callable[..., Any])


def _innermost(blocks: list[Held], owner: object) -> Held:
    return next((held for held in blocks if held.owner is owner), blocks[0])


class Block(Options):
    """What ``lock`` and ``atomic_lock`` have in common."""

    def _take(self, held: Held, opened: Transaction | None = None) -> None:
        """Acquire inside whatever transactions are open, and tie the lock to them."""
        around = open_transactions() if self.until_commit and self.limit == 1 else []
        alone = around[0] if len(around) == 1 else None
        held.take(alone if self.max_hold == math.inf else None)
        try:
            for outer in around:
                if outer.can_commit() and outer.fence.at_entry and not held.reentered:
                    began: Began = "just now" if outer is opened else "before"
                    guard.fence(
                        outer, [held], held.fence_deadline(held.asked), began=began
                    )
            held.check()
            for outer in around:
                held.pin(outer)
        except BaseException:
            held.release()
            raise

    def _open(self, held: Held) -> Held:
        if self.limit == 1:
            guard.enter(held)
        self._entered.append(held)
        return held

    def _close(self) -> Held:
        """Return the caller's innermost block, having taken it off the books."""
        entered = self._entered[::-1]
        held = entered[0]
        if len(entered) > 1:
            held = _innermost(entered, current_owner())
        self._entered.remove(held)
        guard.leave(held)
        return held

    def at_once(self: _Block) -> _Block:
        """Do not wait for the name, but do wait for the database's fence.

        On SQLite the fence is shared by all names, so it says nothing of this one.
        """
        self.timeout = 0
        self.fence_timeout = get_backend(self.backend).config.timeout
        return self

    def _decorate(self, function: F) -> F:
        names, site = filler(self.names, function), defining_site(function)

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


class lock(Block):
    """A lock on one or more names, across processes and hosts.

    Use it with ``with`` or ``async with``, as a decorator, or through
    ``acquire()``. The object holds no lock itself, so threads and tasks can share it.
    """

    def __enter__(self) -> Held:
        held = Held(self, current_owner(), self.timeout)
        if maybe_open:
            self._take(held)
        else:
            held.take()
        return self._open(held)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close().__exit__(kind, error, traceback)

    async def __aenter__(self) -> Held:
        held = Held(self, current_owner(), self.timeout)
        await held.atake()
        return self._open(held)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._close().__aexit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        """Run a function under the lock, filling ``{names}`` from its arguments."""
        return self._decorate(function)

    def acquire(self) -> Held:
        """Wait for the lock, and return a handle that must be released."""
        held = Held(self, None, self.timeout)
        held.take()
        return held

    def try_acquire(self) -> Held | None:
        """Return a handle if the lock is free right now, else ``None``."""
        held = Held(self, None, 0)
        try:
            held.take(quietly=True)
        except Busy:
            return None
        return held

    async def aacquire(self) -> Held:
        held = Held(self, None, self.timeout)
        await held.atake()
        return held

    async def atry_acquire(self) -> Held | None:
        held = Held(self, None, 0)
        try:
            await held.atake(quietly=True)
        except Busy:
            return None
        return held


class atomic_lock(Block):
    """A lock with a transaction inside it: the safe way to change data.

    ``LockLost`` from here always means that nothing was committed.
    """

    def __init__(
        self, *names: str, using: str = DEFAULT_DB_ALIAS, **options: Unpack[Keywords]
    ) -> None:
        super().__init__(*names, **options)
        if using not in connections:
            raise ValueError(f"using={using!r} is not in DATABASES.")
        self.using = using
        self._atomic: AbstractContextManager[None] = transaction.atomic(using)

    def __enter__(self) -> Held:
        own = transaction_of(connections[self.using])
        held = Held(self, current_owner(), self.timeout)
        if own.connection.vendor != "sqlite" or own.is_open():
            return self._begin(held, own, held.fence_deadline(held.asked))
        # Whoever has SQLite's one write lock may be waiting for our name, so wait
        # for it in short turns, and let go of the name between them.
        last = held.fence_deadline(held.asked)
        while True:
            try:
                return self._begin(held, own, last, turn=SQLITE_TURN)
            except LockTimeout:
                if monotonic() >= last or not held.was_granted:
                    raise
            deadline, held = held.deadline, Held(self, held.owner, self.timeout)
            held.deadline = deadline

    def _begin(
        self, held: Held, own: Transaction, deadline: float, turn: float = math.inf
    ) -> Held:
        outermost = not own.is_open()
        # A store that can ride on the transaction needs it begun first.
        riding = outermost and held.store.backend.joins_transactions_on(self.using)
        if not riding:
            self._take(held)
            deadline = min(deadline, monotonic() + turn)
        try:
            with own.fence.beginning(held.names[0], deadline):
                self._atomic.__enter__()
        except BaseException as error:
            held.release()
            if riding and isinstance(error, OperationalError):
                raise held.store.backend.unavailable(error) from error
            raise
        try:
            if riding:
                own.pristine = True
                self._take(held, opened=own)
            if self.limit == 1 and own.can_commit():
                guard.fence(
                    own, [held], deadline, began="just now" if outermost else "inside"
                )
            held.check()
            if outermost:
                held.pin(own)  # So that it is let go before on_commit callbacks run.
            return self._open(held)
        except BaseException as error:
            self._end(held, error)
            raise
        finally:
            own.pristine = False

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        held = self._close()
        try:
            if error is None:
                held.check()
        except BaseException as loss:
            self._end(held, loss)
            raise
        self._end(held, error)

    def _end(self, held: Held, error: BaseException | None) -> None:
        try:
            held.release()  # Where a commit follows, its pin keeps the lock until then.
        finally:
            self._atomic.__exit__(
                type(error) if error is not None else None, error, None
            )

    def __call__(self, function: F) -> F:
        if iscoroutinefunction(function):
            raise TypeError(
                "atomic_lock cannot wrap an async function, as Django has no async"
                " transactions. Wrap a sync one, and call it with sync_to_async()."
            )
        return self._decorate(function)
