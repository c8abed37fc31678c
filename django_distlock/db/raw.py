"""SQL on the caller's own connection, unseen by wrappers and query counts."""

from __future__ import annotations

from contextlib import closing
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

LOCK_NOT_AVAILABLE, DEADLOCK_DETECTED = "55P03", "40P01"
ADVISORY_LOCKS = (
    "(SELECT classid::bigint << 32 | objid::bigint AS key, pid, granted FROM pg_locks"
    " WHERE locktype = 'advisory' AND objsubid = 1 AND database ="
    " (SELECT oid FROM pg_database WHERE datname = current_database())) AS locks"
)


def run_raw(connection: BaseDatabaseWrapper, sql: str) -> Any:
    """Run one or more statements, and return the last one's first row."""
    with (
        connection.wrap_database_errors,
        closing(connection.connection.cursor()) as cursor,
    ):
        cursor.execute(sql)
        # psycopg 3 starts at the first result; psycopg2 keeps only the last.
        while hasattr(cursor, "pgresult") and cursor.nextset():
            pass
        return cursor.fetchone() if cursor.description else None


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
