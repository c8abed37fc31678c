"""Follows each Django connection's transactions, so that locks can end with them.

Django has no hook for a rollback, a close or a failed commit, so ``compat`` adds them
to each connection, and one ``Transaction`` for each connection listens.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import atomic

from django_distlock.compat import connections as compat
from django_distlock.compat.hooks import Hook, installed
from django_distlock.conf import read_config
from django_distlock.db.fences import fence_for
from django_distlock.db.fences.sqlite import SQLiteFence
from django_distlock.db.undo import undo_log
from django_distlock.exceptions import LockTimeout
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import at_fork, notice_fork

#: Empty unless some thread is in a transaction: far quicker to ask than Django.
maybe_open: set[int] = set()
#: Called before a BEGIN, and before ``writing()`` takes SQLite's write lock.
before_begin: set[Callable[[Transaction], None]] = set()
before_locking_rows: set[Callable[[Transaction], None]] = set()

_all: weakref.WeakSet[Transaction] = weakref.WeakSet()


class Transaction:
    """Whichever transaction is current on one connection."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        notice_fork()  # Or it would later take this one for its parent's.
        self.connection = connection
        self.fence = fence_for(connection)
        #: Whether a statement of the caller's has run in it.
        self.used = False
        #: Whether the only such statement was SET TRANSACTION.
        self.only_configured = False
        #: Called once, with whether a commit is next. They raise only interrupts.
        self.before_end: list[Callable[[bool], None]] = []
        #: Called before the commit. If it raises, the transaction is rolled back.
        self.check_commit: Callable[[Transaction], None] | None = None
        #: Called once, last first, and before any ``on_commit`` callback.
        self.after_end: list[Callable[[], None]] = []
        #: For a backend to keep things in until the end.
        self.backend_state: dict[object, Any] = {}
        #: True while a lock is acquired in a transaction that has run nothing else.
        self.just_begun = False
        #: True in a forked child, for as long as the transaction is the parent's.
        self.inherited = False
        #: Whether the cursor hook has been there to see all of its statements.
        self.watched = False
        self._driver_connection = connection.connection
        self._undo = undo_log(connection)
        compat.ConnectionMixin(connection, self)
        weakref.finalize(self, maybe_open.discard, id(self))
        _all.add(self)
        if connection.connection is not None and not connection.autocommit:
            maybe_open.add(id(self))  # It began before we were needed.

    def is_open(self) -> bool:
        """Whether the application, not just a test case, is in a transaction."""
        return compat.in_own_transaction(self.connection) and not self.inherited

    def can_commit(self) -> bool:
        return self.is_open() and not compat.cannot_commit(self.connection)

    def in_autocommit(self) -> bool:
        connection = self.connection
        return bool(connection.autocommit and connection.connection is not None)

    def is_free(self) -> bool:
        """Return whether this thread could run SQL of its own on it, in autocommit."""
        is_ours = compat.is_of_this_thread(self.connection)
        if not (is_ours and self.in_autocommit()) or self.fence.is_writing:
            return False
        return self.fence.is_untouched()  # Not while a stream() is unfinished.

    def is_manual(self) -> bool:
        return compat.is_manual(self.connection)

    def is_untouched(self) -> bool:
        """Return whether nothing at all has run in it."""
        return not self.used and self.fence.is_untouched(watched=self.watched)

    def has_read_nothing(self) -> bool:
        return self.only_configured or self.is_untouched()

    def at_end(self, callback: Callable[[], None]) -> None:
        self.after_end.append(callback)
        if compat.in_test_case(self.connection):
            compat.after_atomic_block(self.connection, self._block_ended)

    def on_rollback(self, callback: Callable[[], None]) -> None:
        """Call back if what is written next is undone, in whatever way.

        The callback must not use the connection, which may be closed.
        """
        self._undo.current.callbacks.append(callback)

    # What the connection tells us

    def setting_autocommit(self, autocommit: bool) -> None:
        # Django sets autocommit as the first thing on a new connection.
        if self.connection.connection is not self._driver_connection:
            self._connected()
        elif not autocommit:
            for callback in before_begin:
                callback(self)

    def _connected(self) -> None:
        notice_fork()
        self._driver_connection = self.connection.connection
        self.inherited = False
        self.fence.connected()

    def autocommit_set(self) -> None:
        if self.connection.autocommit or self.connection.connection is None:
            maybe_open.discard(id(self))
            self.inherited = False
            self.ended(committed=True)
        elif id(self) not in maybe_open:
            maybe_open.add(id(self))
            self._reset()
            self.fence.began()

    def savepoint_made(self, sid: str) -> None:
        self._undo.created(sid)

    def savepoint_released(self, sid: str) -> None:
        self._undo.released(sid)

    def rolling_back_to(self, sid: str) -> None:
        self.fence.forget_checks()  # PostgreSQL frees the locks taken since.
        self._undo.rolled_back_to(sid)

    def ending(self, committing: bool) -> bool:
        """Return whether the commit has been sent, along with the fence's release."""
        if committing and self.check_commit:
            try:
                self.check_commit(self)
            except BaseException:
                # Or atomic() would go on to turn autocommit on, which commits.
                self.connection.rollback()
                raise
        while self.before_end:
            self.before_end.pop()(committing)
        return committing and self.fence.commit_and_release()

    def ended(self, committed: bool) -> None:
        self._reset()
        self._undo.ended(committed)
        self._let_go()

    def _reset(self) -> None:
        self.used = False
        self.only_configured = False
        self.check_commit = None
        self.watched = Hook.CURSORS in installed

    def _block_ended(self) -> None:
        if compat.only_in_test_case(self.connection):
            self._let_go()

    def _let_go(self) -> None:
        try:
            self.fence.release()
        finally:
            if callbacks := self.after_end:
                self.forget()
                _call_all(callbacks)

    def forget(self) -> None:
        self.before_end = []
        self.after_end = []
        self.backend_state = {}


def _call_all(callbacks: list[Callable[[], None]]) -> None:
    """Call them, last first, and go on even if one is interrupted."""
    try:
        while callbacks:
            callbacks.pop()()
    finally:
        if callbacks:
            _call_all(callbacks)


def transaction_of(connection: BaseDatabaseWrapper) -> Transaction:
    """Return a connection's ``Transaction``, and follow all connections from now on."""
    transaction: Transaction | None = getattr(connection, "distlock_transaction", None)
    if transaction is None:
        follow_connections()
        transaction = Transaction(connection)
        connection.distlock_transaction = transaction  # type: ignore[attr-defined]
    return transaction


def follow_connections() -> None:
    compat.hook_autocommit(transaction_of)


def open_transactions() -> list[Transaction]:
    """Return the transactions that the calling code is inside."""
    if not maybe_open:
        return []
    own = map(transaction_of, connections.all(initialized_only=True))
    return [transaction for transaction in own if transaction.is_open()]


@contextmanager
def writing(using: str, name: str, timeout: float | None = None) -> Iterator[None]:
    """``atomic()``, for a transaction that will read and then write.

    SQLite has no row locks, and cannot wait for its write lock once it has read.
    """
    with atomic(using):
        current = transaction_of(connections[using])
        fence = current.fence
        if isinstance(fence, SQLiteFence) and current.can_commit():
            for callback in before_locking_rows:
                callback(current)
            if timeout is None:
                timeout = read_config("default").timeout
            deadline = monotonic() + timeout
            while not fence.try_write_lock():  # Each try waits for a moment.
                if monotonic() >= deadline:
                    raise LockTimeout(
                        f"Another transaction still had {name} locked after"
                        f" {timeout:g} s.",
                        name=name,
                        timeout=timeout,
                    )
                time.sleep(0.001)
        yield


def _after_fork() -> None:
    for transaction in _all:
        # Its locks are the parent's to release.
        transaction.forget()
        transaction.fence.connected()
        transaction.fence.forget_checks()
        transaction.inherited = not transaction.connection.autocommit


at_fork(after_in_child=_after_fork)
