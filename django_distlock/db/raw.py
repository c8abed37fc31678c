"""Our own SQL: running it unseen by wrappers and query counts, and its common parts."""

from __future__ import annotations

from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from django.db.backends.base.base import BaseDatabaseWrapper

LOCK_NOT_AVAILABLE = "55P03"
DEADLOCK_DETECTED = "40P01"
IN_FAILED_TRANSACTION = "25P02"
VENDORS = ("postgresql", "mysql", "sqlite")
#: SQL for each server's clock, in microseconds since 1970.
NOW = {
    "postgresql": "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
    "sqlite": "CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER)",
}
ADVISORY_LOCKS = (
    "(SELECT classid::bigint << 32 | objid::bigint AS key, pid, granted FROM pg_locks"
    " WHERE locktype = 'advisory' AND objsubid = 1 AND database ="
    " (SELECT oid FROM pg_database WHERE datname = current_database())) AS locks"
)
#: Keeps Pgpool from sending a query to a standby.
ON_PRIMARY = "/*NO LOAD BALANCE*/"


def text_of(sql: Any, connection: BaseDatabaseWrapper) -> str:
    """Drivers also take SQL as bytes, or as psycopg's ``Composed``."""
    if isinstance(sql, bytes):
        return sql.decode(errors="replace")
    if hasattr(sql, "as_string"):
        return str(sql.as_string(connection.connection))
    return str(sql)


def in_pipeline(connection: BaseDatabaseWrapper) -> bool:
    """Return whether the caller has put psycopg 3 into pipeline mode."""
    libpq = getattr(connection.connection, "pgconn", None)
    return libpq is not None and bool(libpq.pipeline_status)


def run_raw(connection: BaseDatabaseWrapper, sql: str) -> Any:
    """Run one or more statements, and return the last one's first row."""
    with connection.wrap_database_errors:
        cursor = connection.connection.cursor()
        try:
            if connection.vendor != "postgresql":
                cursor.execute(sql)
            elif not hasattr(cursor, "pgresult"):  # psycopg2
                cursor.execute(ON_PRIMARY + sql)
            else:
                _run_on_psycopg3(connection, cursor, sql)
            return cursor.fetchone() if cursor.description else None
        finally:
            cursor.close()


def _run_on_psycopg3(connection: BaseDatabaseWrapper, cursor: Any, sql: str) -> None:
    if in_pipeline(connection):
        # A pipeline takes one statement at a time. The end of this inner one waits for
        # the results.
        with connection.connection.pipeline():
            for statement in filter(str.strip, sql.split(";")):
                cursor.execute(ON_PRIMARY + statement, prepare=False)
    else:
        cursor.execute(ON_PRIMARY + sql, prepare=False)  # Several cannot be prepared.
    while cursor.nextset():  # It starts at the first result.
        pass


def count_leading(conditions: list[str]) -> str:
    """Return SQL that tries conditions in order, and counts those before a false."""
    if len(conditions) == 1:
        return f"({conditions[0]})"  # The same, as a bool, and quicker to parse.
    cases = " ".join(f"WHEN NOT {test} THEN {n}" for n, test in enumerate(conditions))
    return f"CASE {cases} ELSE {len(conditions)} END"


def advisory(action: str, key: int, shared: bool = False) -> str:
    """Return a call of one of PostgreSQL's advisory lock functions."""
    return f"pg_{action}{'_shared' if shared else ''}({key})"


def mysql_name(key: int) -> str:
    return f"'distlock:{key % 2**64:016x}'"


def sqlstate(error: BaseException | None) -> str | None:
    """Return the code of a psycopg2 or psycopg 3 error."""
    return getattr(error, "pgcode", None) or getattr(error, "sqlstate", None)


def lock_file(database: object) -> str:
    """Return the path of the file that holds a SQLite database's locks."""
    name = str(database)
    if name.startswith("file:"):
        name = unquote(urlsplit(name).path)
    # Every path to the database must lead to the same locks.
    return f"{Path(name).resolve()}.locks"


def in_memory(connection: Any) -> bool:
    return connection.vendor == "sqlite" and bool(connection.is_in_memory_db())
