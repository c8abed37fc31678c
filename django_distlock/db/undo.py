"""Undoes changes to Python objects when a transaction or a savepoint rolls back.

The model layer uses it to keep an instance's version and counters in step with its
row. An object is noted once for each open savepoint, and forgotten when it is garbage
collected, so a long transaction does not grow memory. ``Transaction`` tells a
connection's log of each savepoint, and of the end.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

from django.db.backends.base.base import BaseDatabaseWrapper

#: By thread and database, the logs whose open transactions have raised a version.
#: Each row that is loaded looks here, which is far quicker than finding its connection.
logs_with_writes: dict[int, dict[str, UndoLog]] = {}


class Savepoint:
    """What has happened since a savepoint, or since the transaction began."""

    def __init__(self, sid: str | None = None, tables: Iterable[object] = ()) -> None:
        self.sid = sid
        #: For each changed object, what puts it back. It must not refer to the object.
        self.restorers: WeakKeyDictionary[object, Callable[[], None]]
        self.restorers = WeakKeyDictionary()
        #: What to call after a rollback, last first.
        self.callbacks: list[Callable[[], None]] = []
        #: The tables in which a version was raised, here or in an outer savepoint.
        self.tables = set(tables)
        self._committed: bool | None = None
        self._released_into: Savepoint | None = None

    @property
    def committed(self) -> bool | None:
        """Whether its writes were kept, or None while that is still open."""
        if self._released_into:
            return self._released_into.committed
        return self._committed

    def release_into(self, outer: Savepoint) -> None:
        for owner, restore in self.restorers.items():
            outer.restorers.setdefault(owner, restore)  # The older state wins.
        self.restorers.clear()
        outer.callbacks += self.callbacks
        outer.tables |= self.tables
        self._released_into = outer

    def commit(self) -> None:
        self._committed = True
        self.restorers.clear()
        self.callbacks.clear()

    def roll_back(self) -> None:
        self._committed = False
        while self.restorers:
            self.restorers.popitem()[1]()
        while self.callbacks:
            self.callbacks.pop()()


class UndoLog:
    """The open savepoints of one connection.

    It ignores them until something needs undoing, which in most transactions is never.
    A savepoint that it does not know is therefore older than all that it holds.
    """

    def __init__(self, alias: str) -> None:
        self._open: list[Savepoint] = []
        self._thread = threading.get_ident()
        self._alias = alias

    @property
    def current(self) -> Savepoint:
        if not self._open:
            self._open.append(Savepoint())
        return self._open[-1]

    def note_write(self, table: object) -> None:
        self.current.tables.add(table)
        logs_with_writes.setdefault(self._thread, {})[self._alias] = self

    def created(self, sid: str) -> None:
        if self._open:
            self._open.append(Savepoint(sid, self.current.tables))

    def released(self, sid: str | None) -> None:
        if sid is not None:  # None is what savepoint() gives where it has made none.
            position = max(self._position(sid), 1)
            while len(self._open) > position:
                self._open.pop().release_into(self.current)

    def rolled_back_to(self, sid: str) -> None:
        self._roll_back(self._position(sid))
        self.created(sid)  # A savepoint outlives a rollback to it.

    def ended(self, committed: bool) -> None:
        if not committed:
            self._roll_back(0)
        while self._open:
            self._open.pop().commit()
        if logs := logs_with_writes.get(self._thread):
            logs.pop(self._alias, None)
            if not logs:
                del logs_with_writes[self._thread]

    def _position(self, sid: str) -> int:
        found = (n for n, savepoint in enumerate(self._open) if savepoint.sid == sid)
        return next(found, 0)

    def _roll_back(self, position: int) -> None:
        while len(self._open) > position:
            self._open.pop().roll_back()


def undo_log(connection: BaseDatabaseWrapper) -> UndoLog:
    log: UndoLog | None = getattr(connection, "distlock_undo_log", None)
    if log is None:
        log = connection.distlock_undo_log = UndoLog(connection.alias)  # type: ignore[attr-defined]
    return log
