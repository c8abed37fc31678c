"""Lets the view decorators take their lock under ``ATOMIC_REQUESTS``.

Django opens that transaction outside every decorator, so authentication may have read
in it before the lock is taken. Under REPEATABLE READ it would then not see the last
holder's work, and on SQLite it would keep the holder from committing. A transaction
that has only read is therefore ended and begun again, which nobody can notice. One
that has done more is left alone.
"""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from django.core.signals import request_started
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import Atomic, get_connection

from django_distlock.compat.connections import must_roll_back
from django_distlock.compat.views import request_transactions
from django_distlock.db.statements import Statement
from django_distlock.db.transactions import Transaction, transaction_of
from django_distlock.exceptions import StaleSnapshot
from django_distlock.locks.hooks import watch_statements
from django_distlock.views.calls import ViewCall


def blocks_around(call: ViewCall) -> list[Atomic]:
    """Return the request's blocks that could be ended.

    That leaves out one with another block inside it, or with a lock that lives in it.
    """
    if call.mode.is_async:
        return []
    blocks = request_transactions(call.http)
    return [b for b in blocks if not _current(b).backend_state]


def may_end_further_in(call: ViewCall, blocks: Sequence[Atomic]) -> bool:
    """Return whether a decorator below this one may have to end a request's block."""
    atomic = getattr(call.function.func, "distlock_atomic", None)
    return atomic is not None and any(
        not atomic
        or "isolation_level" in _current(b).connection.settings_dict["OPTIONS"]
        for b in blocks
    )


def has_only_read(block: Atomic) -> bool:
    """Return whether a commit of the block would be the same as a rollback."""
    connection = get_connection(block.using)
    watch_statements(_watcher)
    changed = _watcher.may_have_changed(block, connection)
    return not (changed or connection.run_on_commit or must_roll_back(connection))


@contextmanager
def outside(blocks: Sequence[Atomic]) -> Iterator[None]:
    """Commit the blocks, and begin them again afterwards."""
    with ExitStack() as afterwards:
        for block in blocks:
            afterwards.callback(block.__enter__)
            block.__exit__(None, None, None)
        yield


async def up_to_date(
    call: ViewCall, blocks: Sequence[Atomic], steps: Callable[[], Awaitable[Any]]
) -> Any:
    """Take steps that begin with a lock, in transactions that can wait for it."""
    _restart([block for block in blocks if _holds_up_writers(block)])
    try:
        return await steps()
    except StaleSnapshot:
        if call.started or not _restart(blocks):
            raise
    return await steps()


def _holds_up_writers(block: Atomic) -> bool:
    current = _current(block)
    on_sqlite = current.connection.vendor == "sqlite"
    return on_sqlite and current.used and current.can_commit()


def _current(block: Atomic) -> Transaction:
    return transaction_of(get_connection(block.using))


def _restart(blocks: Sequence[Atomic]) -> bool:
    """Begin those blocks again that have only read. Return whether there were any."""
    if blocks := [block for block in blocks if has_only_read(block)]:
        with outside(blocks):
            pass
    return bool(blocks)


class _ChangeWatcher:
    """Knows the ``atomic()`` blocks in which SQL has left a change, lock or setting."""

    def __init__(self) -> None:
        self._changed: weakref.WeakSet[Atomic] = weakref.WeakSet()
        self._followed: weakref.WeakSet[BaseDatabaseWrapper] = weakref.WeakSet()

    def may_have_changed(self, block: Atomic, connection: BaseDatabaseWrapper) -> bool:
        if connection not in self._followed:
            self._followed.add(connection)
            current = transaction_of(connection)
            if current.used or not current.watched:  # SQL may have run unseen.
                self._changed.update(connection.atomic_blocks)
        return block in self._changed

    def before(self, statement: Statement) -> None:
        connection = statement.connection
        blocks = connection.atomic_blocks
        if not blocks:
            self._followed.add(connection)
            return
        is_known = self.may_have_changed(blocks[-1], connection)
        if not is_known and statement.traits.leaves_traces:
            self._changed.update(blocks)

    def after(self, statement: Statement) -> None:
        pass


_watcher = _ChangeWatcher()


def watch_requests() -> None:
    """From now on, note what each request's transactions do, if it has any."""
    request_started.connect(_watch_if_atomic)  # A test may change the setting.
    # A process imports its views during its first request, after that signal.
    _watch_if_atomic()


def _watch_if_atomic(**kwargs: Any) -> None:
    if any(database["ATOMIC_REQUESTS"] for database in connections.settings.values()):
        watch_statements(_watcher)
