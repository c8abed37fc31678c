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
from django_distlock.conf import read_config
from django_distlock.db.fences import fence_for
from django_distlock.db.fences.sqlite import SQLiteFence
from django_distlock.db.undo import undo_log
from django_distlock.exceptions import LockTimeout
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import at_fork, notice_fork

#: Empty unless some thread is in a transaction: far quicker to ask than Django.
maybe_open: set[int] = set()
_all: weakref.WeakSet[Transaction] = weakref.WeakSet()


class Transaction:
    """Whichever transaction is current on one connection."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        notice_fork()  # Or it would later take this one for its parent's.
        self.connection = connection
        self.fence = fence_for(connection)
        #: Whether a statement of the caller's has run in it.
        self.used = False
        #: The guard's, called before BEGIN and before ``writing()`` takes its lock.
        self.before_begin: Callable[[], None] = lambda: None
        self.before_locking_rows: Callable[[], None] = lambda: None
        #: Called once, with whether a commit is next. They raise only interrupts.
        self.before_end: list[Callable[[bool], None]] = []
        #: Called once, last first, and before any ``on_commit`` callback.
        self.after_end: list[Callable[[], None]] = []
        #: For a backend to keep things in until the end.
        self.backend_state: dict[object, Any] = {}
        #: True while a lock is acquired in a transaction that has run nothing else.
        self.just_begun = False
        #: In a forked child, the parent's connection, whose transaction is not ours.
        self.inherited: object = None
        self._undo = undo_log(connection)
        compat.around_transaction_end(connection, self._ending, self._ended)
        compat.around_set_autocommit(
            connection, lambda: self.before_begin(), self._autocommit_changed
        )
        compat.after_savepoint(connection, self._undo.created)
        compat.after_call(connection, "savepoint_commit", self._undo.released)
        compat.before_call(connection, "savepoint_rollback", self._rolling_back_to)
        weakref.finalize(self, maybe_open.discard, id(self))
        _all.add(self)

    def is_open(self) -> bool:
        """Whether the application, not just a test case, is in a transaction."""
        connection = self.connection
        return (
            compat.in_own_transaction(connection)
            and connection.connection is not self.inherited
        )

    def can_commit(self) -> bool:
        return self.is_open() and not compat.cannot_commit(self.connection)

    def in_autocommit(self) -> bool:
        connection = self.connection
        return bool(connection.autocommit and connection.connection is not None)

    def is_manual(self) -> bool:
        return compat.is_manual(self.connection)

    def is_untouched(self) -> bool:
        return not self.used and self.fence.is_untouched()

    def at_end(self, callback: Callable[[], None]) -> None:
        self.after_end.append(callback)
        if compat.in_test_case(self.connection):
            compat.after_atomic_block(self.connection, self._block_ended)

    def on_rollback(self, callback: Callable[[], None]) -> None:
        """Call back if what is written next is undone, in whatever way.

        The callback must not use the connection, which may be closed.
        """
        self._undo.current.callbacks.append(callback)

    def _rolling_back_to(self, sid: str | None) -> None:
        if sid is not None:  # None is what savepoint() gives where it has made none.
            self.fence.doubt()  # PostgreSQL frees the locks taken since.
            self._undo.rolled_back_to(sid)

    def _block_ended(self) -> None:
        if compat.only_in_test_case(self.connection):
            self._let_go()

    def connected(self) -> None:
        notice_fork()
        self.inherited = None  # This connection is new, whatever a fork has left.
        self.fence.connected()
        self._autocommit_changed()

    def _autocommit_changed(self) -> None:
        if self.connection.autocommit or self.connection.connection is None:
            maybe_open.discard(id(self))
            self._ended(committed=True)
        elif id(self) not in maybe_open:
            maybe_open.add(id(self))
            self.used = False
            self.fence.began()

    def _ending(self, committing: bool) -> bool:
        """Return whether the commit has been sent, along with the fence's release."""
        while self.before_end:
            self.before_end.pop()(committing)
        return committing and self.fence.commit_and_release()

    def _ended(self, committed: bool) -> None:
        self.used = False
        self._undo.ended(committed)
        self._let_go()

    def _let_go(self) -> None:
        try:
            self.fence.release()
        finally:
            if callbacks := self.after_end:
                self.forget()
                _call_all(callbacks)

    def forget(self) -> None:
        self.before_end, self.after_end, self.backend_state = [], [], {}


def _call_all(callbacks: list[Callable[[], None]]) -> None:
    """Call them, last first, and go on even if one is interrupted."""
    try:
        while callbacks:
            callbacks.pop()()
    finally:
        if callbacks:
            _call_all(callbacks)


def transaction_of(connection: BaseDatabaseWrapper) -> Transaction:
    if "distlock_transaction" not in vars(connection):
        vars(connection)["distlock_transaction"] = Transaction(connection)
    transaction: Transaction = vars(connection)["distlock_transaction"]
    return transaction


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
        if isinstance(fence := current.fence, SQLiteFence) and current.can_commit():
            current.before_locking_rows()
            timeout = read_config("default").timeout if timeout is None else timeout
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
        transaction.fence.doubt()
        transaction.inherited = transaction.connection.connection


at_fork(after_in_child=_after_fork)
