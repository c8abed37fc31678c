"""Plain SQL: running it unseen by wrappers and query counts, and telling its kind."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from django.db.backends.base.base import BaseDatabaseWrapper

LOCK_NOT_AVAILABLE, DEADLOCK_DETECTED = "55P03", "40P01"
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


_LEAD = r"(?:\s|\(|/\*(?:(?!\*/).)*\*/|--[^\n]*\n)*"
_BEGIN = re.compile(rf"{_LEAD}BEGIN\b", re.I | re.S)
_CONTROL = re.compile(rf"{_LEAD}(?:BEGIN|COMMIT|ROLLBACK|RELEASE|SET)\b", re.I | re.S)
_READ = re.compile(
    rf"{_LEAD}(?:SELECT|SAVEPOINT|SHOW|PRAGMA|VALUES|"
    r"(?:WITH|EXPLAIN|COPY(?=.*\bTO\s+STDOUT\b))\b"
    r"(?!.*\b(?:INSERT|(?<!FOR )UPDATE|DELETE|MERGE)\b))",
    re.I | re.S,
)
_CHANGES_ROWS = re.compile(
    rf"{_LEAD}(?:INSERT|UPDATE|DELETE|MERGE|REPLACE|TRUNCATE|WITH|COPY)\b", re.I | re.S
)
# The servers' own functions that change no row. A holder that has lost its lock must
# still be able to call them, for instance to release another library's lock.
_BUILT_IN = (
    r"pg_\w+|pg_catalog\.\w+|set_config|current_setting|version|found_rows|row_count"
    r"|last_insert_id|(?:get|release|is_free|is_used)_lock|release_all_locks"
)
_CALL = re.compile(
    rf'{_LEAD}SELECT\s+(\*\s*FROM\s+)?(?!(?:{_BUILT_IN})\s*\()[\w."`]+\s*(?=\()',
    re.I | re.S,
)
_TOKEN = re.compile(r"'[^']*'|/\*.*?\*/|--[^\n]*|[()]|\bFROM\b", re.I | re.S)
_LATER_WRITE = re.compile(r";\s*(?:INSERT|UPDATE|DELETE|MERGE)\b", re.I)


def text_of(sql: Any, connection: BaseDatabaseWrapper) -> str:
    """Drivers also take SQL as bytes, or as psycopg's ``Composed``."""
    if isinstance(sql, bytes):
        return sql.decode(errors="replace")
    if hasattr(sql, "as_string"):
        return str(sql.as_string(connection.connection))
    return str(sql)


def is_begin(sql: str) -> bool:
    return bool(_BEGIN.match(sql))


def is_control(sql: str) -> bool:
    """Return whether a statement only steers a transaction, or changes a setting."""
    return bool(_CONTROL.match(sql)) and not _LATER_WRITE.search(sql)


def is_write(sql: str) -> bool:
    """Return False only for a statement that is known to change nothing."""
    harmless = _READ.match(sql) or _CONTROL.match(sql)
    return not harmless or bool(_LATER_WRITE.search(sql))


def changes_rows(sql: str) -> bool:
    """Return whether a write can run in a transaction, as VACUUM cannot."""
    return bool(_CHANGES_ROWS.match(sql))


def calls_function(sql: str) -> bool:
    """Return whether it is ``SELECT f()`` or ``SELECT * FROM f()``, which may write."""
    if not (call := _CALL.match(sql)):
        return False
    depth = 0
    for token in _TOKEN.finditer(sql, call.end()):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0 and token[0].upper() == "FROM":
            return False  # A query on a table, such as SELECT COUNT(*) FROM t.
    return True


def run_raw(connection: BaseDatabaseWrapper, sql: str) -> Any:
    """Run one or more statements, and return the last one's first row."""
    with connection.wrap_database_errors:
        cursor = connection.connection.cursor()
        try:
            if hasattr(cursor, "pgresult"):  # psycopg 3
                # Several statements cannot be prepared, and it starts at the first.
                cursor.execute(sql, prepare=False)
                while cursor.nextset():
                    pass
            else:
                cursor.execute(sql)
            return cursor.fetchone() if cursor.description else None
        finally:
            cursor.close()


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
