"""Hooks the cursor methods that run SQL without calling Django's execute wrappers.

Most are the driver's own, such as ``copy()``, which Django's cursor passes straight on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.dispatch import Signal

#: Given a connection and SQL, it returns what must surround that SQL.
Around = Callable[[BaseDatabaseWrapper, Any], AbstractContextManager[None]]

#: The methods that take SQL, each with the name of that first argument.
SQL_ARGUMENTS = {"copy": "statement", "copy_expert": "sql", "stream": "query"}
#: The other methods, each with SQL of the same kind. A script may do what a CALL may.
SIMILAR_SQL = {
    "callproc": "CALL",
    "copy_from": "COPY FROM STDIN",
    "copy_to": "COPY TO STDOUT",
    "executescript": "CALL",
}

#: Sent before each of these calls, with ``connection`` and ``sql``.
unwrapped_sql = Signal()

_originals: dict[type, dict[str, Any]] = {}
_hooked: set[type] = set()


def around_unwrapped_methods(connection: BaseDatabaseWrapper, around: Around) -> None:
    """Hook the cursors' classes, once. Hooking each cursor would slow every query."""
    classes = {CursorWrapper}
    if connection.vendor == "postgresql":
        from django.db.backends.postgresql.base import CursorDebugWrapper

        classes.add(CursorDebugWrapper)  # It has methods of its own for COPY.
    for cls in classes - _hooked:
        # If two threads get here at once, both hook the methods that Django wrote.
        original = _originals.setdefault(cls, vars(cls).copy())
        for name in *SQL_ARGUMENTS, *SIMILAR_SQL:
            if name in original:
                setattr(cls, name, _hook(name, original[name], around))
            elif cls is CursorWrapper:
                setattr(cls, name, _DriverMethod(name, around))
        _hooked.add(cls)


def _hook(name: str, method: Callable[..., Any], around: Around) -> Any:
    lazy: dict[str, Callable[..., Any]] = {"copy": _as_block, "stream": _as_iterator}
    run: Callable[..., Any] = lazy.get(name, _as_call)

    @wraps(method)
    def hooked(cursor: CursorWrapper, *args: Any, **kwargs: Any) -> Any:
        sql = SIMILAR_SQL.get(name) or kwargs.get(SQL_ARGUMENTS[name]) or args[0]
        connection: BaseDatabaseWrapper = cursor.db
        unwrapped_sql.send(None, connection=connection, sql=sql)
        return run(around(connection, sql), partial(method, cursor, *args, **kwargs))

    return hooked


class _DriverMethod:
    """Exists only if the driver has it, since code tells drivers apart that way."""

    def __init__(self, name: str, around: Around) -> None:
        def method(cursor: CursorWrapper, *args: Any, **kwargs: Any) -> Any:
            return getattr(cursor.cursor, name)(*args, **kwargs)

        self._name, self._hooked = name, _hook(name, method, around)

    def __get__(self, cursor: CursorWrapper | None, owner: type) -> Any:
        if cursor is None or not hasattr(cursor.cursor, self._name):
            raise AttributeError(self._name)
        return partial(self._hooked, cursor)


def _as_call(around: AbstractContextManager[None], call: Callable[[], Any]) -> Any:
    with around:
        return call()


@contextmanager
def _as_block(
    around: AbstractContextManager[None], call: Callable[[], Any]
) -> Iterator[Any]:
    with around, call() as entered:
        yield entered


def _as_iterator(
    around: AbstractContextManager[None], call: Callable[[], Any]
) -> Iterator[Any]:
    # Its reader may be slow or stop early, which must not undo the statement.
    with around:
        pass
    yield from call()
