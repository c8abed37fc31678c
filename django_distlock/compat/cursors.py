"""The one hook that shows us each statement of a Django cursor.

It lies below the execute wrappers, so that they see the caller's SQL and nothing of
ours. It also covers the methods that pass wrappers by, such as ``callproc()``, and the
driver's own, such as ``copy()``.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from itertools import islice
from typing import Any, NamedTuple

from django.db.backends.utils import CursorWrapper
from django.db.models.sql.compiler import SQLAggregateCompiler, SQLCompiler

from django_distlock.compat.hooks import Hook, wrap

#: The methods that take SQL, each with the name of that first argument.
SQL_ARGUMENTS = {"copy": "statement", "copy_expert": "sql", "stream": "query"}
#: The other methods, each with SQL of the same kind. A script may do what a CALL may.
SIMILAR_SQL = {
    "callproc": "CALL",
    "copy_from": "COPY FROM STDIN",
    "copy_to": "COPY TO STDOUT",
    "executescript": "CALL",
}


class Call(NamedTuple):
    """One call of a cursor's method."""

    cursor: CursorWrapper
    method: str
    sql: Any
    params: Any
    #: Makes the call. For ``execute()``, it uses the SQL that it is given.
    proceed: Callable[[Any], Any]


Run = Callable[[Call], Any]
Around = Callable[[Call], AbstractContextManager[None]]


def hook_cursors(run: Run, around: Around) -> None:
    """Leave each call to ``run()``. Those that go on later are put in ``around()``."""
    for compiler in SQLCompiler, SQLAggregateCompiler:
        wrap(Hook.CURSORS, compiler, "as_sql", _noting_select)
    for method in "execute", "executemany":
        wrap(Hook.CURSORS, CursorWrapper, f"_{method}", partial(_execute, run, method))
    postgresql = sys.modules.get("django.db.backends.postgresql.base")
    for method in *SQL_ARGUMENTS, *SIMILAR_SQL:
        wrapper = partial(_other_method, run, around, method)
        wrap(Hook.CURSORS, CursorWrapper, method, wrapper)
        # This class has methods of its own for COPY, which do not call those above.
        if postgresql and method in vars(postgresql.CursorDebugWrapper):
            wrap(Hook.CURSORS, postgresql.CursorDebugWrapper, method, wrapper)


def _noting_select(as_sql: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(as_sql)
    def hooked(compiler: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = as_sql(compiler, *args, **kwargs)
        locks_rows = compiler.query.select_for_update
        compiler.connection.distlock_select = (compiled[0], locks_rows)
        return compiled

    return hooked


def orm_select_locks_rows(call: Call) -> bool | None:
    """Return ``None`` unless the SQL is a SELECT that the ORM has just compiled."""
    sql, locks_rows = getattr(call.cursor.db, "distlock_select", (None, None))
    return locks_rows if sql is call.sql else None


def _execute(run: Run, method: str, original: Callable[..., Any]) -> Any:
    @wraps(original)
    def hooked(cursor: CursorWrapper, sql: Any, params: Any, *context: Any) -> Any:
        def proceed(sql: Any) -> Any:
            return original(cursor, sql, params, *context)

        return run(Call(cursor, method, sql, params, proceed))

    return hooked


def _other_method(run: Run, around: Around, method: str, original: Any) -> Any:
    def hooked(cursor: CursorWrapper, *args: Any, **kwargs: Any) -> Any:
        def proceed(sql: Any) -> Any:
            if original:
                return original(cursor, *args, **kwargs)
            return getattr(cursor.cursor, method)(*args, **kwargs)

        sql = SIMILAR_SQL.get(method) or kwargs.get(SQL_ARGUMENTS[method]) or args[0]
        call = Call(cursor, method, sql, None, proceed)
        if method == "copy":
            return _as_block(around, call)
        if method == "stream":
            return _as_iterator(around, call)
        return run(call)

    if original:
        return wraps(original)(hooked)

    def bind(cursor: CursorWrapper) -> Any:
        # Code tells drivers apart by their methods, so this raises if there is none.
        getattr(cursor.cursor, method)
        return partial(hooked, cursor)

    return property(bind)


@contextmanager
def _as_block(around: Around, call: Call) -> Iterator[Any]:
    with around(call), call.proceed(call.sql) as entered:
        yield entered


def _as_iterator(around: Around, call: Call) -> Iterator[Any]:
    # Its reader may be slow or stop early, which must not undo the statement.
    with around(call):
        pass
    yield from call.proceed(call.sql)


class _Result(NamedTuple):
    description: Any
    rowcount: int
    lastrowid: Any
    rows: Iterator[Any]


class FetchedCursor:
    """Stands in for a driver's cursor, whose results it has fetched ahead.

    On MySQL and SQLite a statement has not finished until its rows have been read.
    """

    def __init__(self, wrapper: CursorWrapper) -> None:
        self._wrapper = wrapper
        self._cursor = wrapper.cursor
        self._results: deque[_Result] = deque()
        #: Whether any of the results has a row.
        self.has_rows = False
        with wrapper.db.wrap_database_errors:
            self._fetch()
            while hasattr(self._cursor, "nextset") and self._cursor.nextset():
                self._fetch()
        self.nextset()
        wrapper.cursor = self

    def _fetch(self) -> None:
        cursor = self._cursor
        description = cursor.description
        rows = cursor.fetchall()
        self.has_rows = self.has_rows or bool(rows)
        result = _Result(description, cursor.rowcount, cursor.lastrowid, iter(rows))
        self._results.append(result)

    def nextset(self) -> bool | None:
        if not self._results:
            self._rows: Iterator[Any] = iter(())
            return None
        result = self._results.popleft()
        self.description, self.rowcount, self.lastrowid, self._rows = result
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("execute") or name == "callproc":
            self._wrapper.cursor = self._cursor  # The next statement is as usual.
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return self._rows

    def __next__(self) -> Any:
        return next(self._rows)

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchmany(self, size: int | None = None) -> Any:
        return self._as_drivers(islice(self._rows, size or self._cursor.arraysize))

    def fetchall(self) -> Any:
        return self._as_drivers(self._rows)

    def _as_drivers(self, rows: Iterator[Any]) -> Any:
        """Return a tuple or a list, as the driver would: Django compares with it."""
        return type(self._wrapper.db.features.empty_fetchmany_value)(rows)
