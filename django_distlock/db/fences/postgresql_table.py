"""PostgreSQL's table of fence records: finding it, and the SQL that uses it.

While any old snapshot exists, the server keeps every version of a row, and a look-up
by key has to pass them all. So each record is a row of its own, and a name's record is
found from the newest end of an index. That is quick for as long as one is there, which
is a reason why ``eraser`` leaves the last record of a busy name in place.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.signals import post_migrate

from django_distlock.db.fences.base import (
    RECORD_LIFE,
    TABLE,
    Records,
    Route,
    holders_of,
    numbers,
)
from django_distlock.db.raw import NOW, in_pipeline, run_raw
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import number

PROBE = f"""
    SELECT ARRAY(
        SELECT quote_ident(nspname) FROM pg_class
        JOIN pg_namespace ON pg_namespace.oid = relnamespace
        JOIN pg_attribute ON attrelid = pg_class.oid AND attname = 'name'
        WHERE relname = '{TABLE}' AND NOT pg_is_in_recovery()
            AND has_schema_privilege(relnamespace, 'USAGE')
            AND has_table_privilege(pg_class.oid, 'SELECT')
    ),
    ARRAY(SELECT quote_ident(unnest(current_schemas(false)))),
    (SELECT reset_val FROM pg_settings WHERE name = 'search_path'),
    quote_ident(current_user), version(), current_setting('server_version_num')::int,
    current_setting('default_transaction_isolation'), pg_is_in_recovery()
"""
#: Seconds for which a standby is not asked whether it has been promoted.
STANDBY_FOR = 1.0
#: Pgpool sends this to a standby if it would send the caller's reads there.
WHICH_SERVER = "SELECT current_setting('in_hot_standby', true)"


@dataclass(frozen=True)
class RecordTable:
    #: Its name for SQL, or ``None`` if it cannot be read.
    name: str | None
    #: SQL that has the server end a killed client's statement, and so free its locks.
    watch_client: str
    #: Whether a statement in autocommit runs under READ COMMITTED.
    reads_committed: bool
    #: When, by ``monotonic()``, the server is to be asked again.
    expires: float

    @property
    def exists(self) -> bool:
        return self.name is not None

    def read(self, keys: Iterable[int], *, lock: bool = False) -> str:
        """Return an expression for the names' records, which ``parse()`` reads."""
        if not self.exists:
            return "'{}'::text[]"
        locking = " FOR SHARE" if lock else ""
        return self._of_last(keys, "concat(name, ' ', holder)", locking)

    def _of_last(self, keys: Iterable[int], column: str, locking: str = "") -> str:
        def last(key: object) -> str:
            return (
                f"SELECT {column} FROM {self.name} WHERE name = {key}"
                f" ORDER BY since DESC LIMIT 1{locking}"
            )

        keys = list(keys)
        if len(keys) == 1:  # The same, and quicker to plan.
            return f"ARRAY({last(keys[0])})"
        each = f"unnest('{{{numbers(keys)}}}'::bigint[])"
        return f"ARRAY(SELECT ({last('wanted')}) FROM {each} AS wanted)"

    def lock_own(self, records: Records) -> str:
        """Return an array of those that are still there, and keep them so.

        FOR SHARE reads a row as it is now, rather than as a snapshot shows it.
        """
        return (
            f"ARRAY(SELECT id FROM {self.name} WHERE id IN ({_ids(records)})"
            f" AND holder IN ({holders_of(records)}) FOR SHARE)"
        )

    def insert(self, keys: Iterable[int], holder: str) -> str:
        now = NOW["postgresql"]
        rows = [f"({row_id(key, holder)}, {key}, '{holder}', {now})" for key in keys]
        return (
            f"INSERT INTO {self.name} (id, name, holder, since) VALUES {','.join(rows)}"
        )

    def delete_last(self, keys: Iterable[int]) -> str:
        return f"DELETE FROM {self.name} WHERE id = ANY ({self._of_last(keys, 'id')})"

    def evict(self, records: Records) -> str:
        """The row stays, as nobody's, so that the next look-up still ends there."""
        wanted = self._unlocked(f"id IN ({_ids(records)})")
        return f"UPDATE {self.name} SET holder = '' WHERE {wanted}"

    def erase(self, records: Records) -> str:
        """Its result is the ids of the rows that were locked, and so are left."""
        wanted = f"id IN ({_ids(records)})"
        return (
            f"DELETE FROM {self.name} WHERE {self._unlocked(wanted)};"
            f" SELECT ARRAY(SELECT id FROM {self.name} WHERE {wanted})"
        )

    def purge(self) -> str:
        old = f"since < {NOW['postgresql']} - {RECORD_LIFE * 10**6}"
        return f"DELETE FROM {self.name} WHERE {self._unlocked(old)}"

    def _unlocked(self, condition: str) -> str:
        """Pass over a row that is locked, as its locker is taking it away too."""
        rows = f"SELECT id FROM {self.name} WHERE {condition} FOR UPDATE SKIP LOCKED"
        return f"id = ANY (ARRAY({rows}))"


def row_id(key: int, holder: str) -> int:
    return key ^ _digest(holder)


@functools.lru_cache(64)
def _digest(holder: str) -> int:
    return number("", holder, b"fence")


def _ids(records: Records) -> str:
    return numbers(row_id(key, holder) for key, holder in records)


def parse(found: list[str | None]) -> Records:
    records = set()
    for text in filter(None, found):
        key, _, holder = text.partition(" ")
        if holder:
            records.add((int(key), holder))
    return records


# A mistake about the table would abort the caller's transaction, so it is looked up
# first, and remembered once it has been found.
_found: dict[Route, RecordTable] = {}
post_migrate.connect(lambda **kwargs: _found.clear(), weak=False)


def find(connection: BaseDatabaseWrapper, route: Route) -> RecordTable:
    table = _found.get(route)
    if table and monotonic() < table.expires:
        return table
    answer = run_raw(connection, PROBE)
    schemas, current, configured, user, version, release, level, is_standby = answer
    name = _choose(schemas, _schemas_of(configured, user), current)
    expires = 0.0  # A missing table may be made at any moment.
    if name:
        expires = math.inf
    elif is_standby:
        expires = monotonic() + STANDBY_FOR
    watch_client = watch_client_sql(version, release)
    table = RecordTable(name, watch_client, level == "read committed", expires)
    _found[route] = table
    return table


def forget(route: Route) -> None:
    """Have the table looked up again, after an error that says that it has gone."""
    _found.pop(route, None)


def _choose(
    schemas: list[str], configured: list[str], current: list[str]
) -> str | None:
    """Choose among the schemas that have the table, as all of a project must alike.

    The search path that a connection starts with comes first, since tenants change the
    current one. If it has no such schema, the server chooses for each statement.
    """
    for schema in configured:
        if schema in schemas:
            return f"{schema}.{TABLE}"
    if not set(schemas).intersection(current):
        return None
    if len(schemas) == 1:
        return f"{schemas[0]}.{TABLE}"
    return TABLE


def _schemas_of(search_path: str, user: str) -> list[str]:
    """Split a search path, and spell each schema in both ways that SQL allows."""
    schemas = []
    for name in re.findall(r'"(?:[^"]|"")*"|[^,\s]+', search_path):
        if name.strip('"') == "$user":
            schemas.append(user)
        elif name.startswith('"'):
            schemas += [name, name[1:-1]]
        else:
            schemas += [name.lower(), f'"{name.lower()}"']
    return schemas


def watch_client_sql(version: str, release: int) -> str:
    """Return ``watch_client``, which is empty where the server would refuse it."""
    if release < 150000:
        can_watch = "linux" in version
    else:
        can_watch = not re.search("Visual C|msvc|mingw|windows", version)
    return "SET LOCAL client_connection_check_interval = 250;" if can_watch else ""


def refuse_load_balancing(connection: BaseDatabaseWrapper) -> bool:
    """Raise if a proxy sends this connection's reads to a standby.

    Return whether the answer holds for good. A transaction that has written is kept on
    the primary, and so proves nothing.
    """
    if in_pipeline(connection):
        return False
    driver: Any = connection.connection
    was_idle = driver.info.transaction_status == 0
    with connection.wrap_database_errors, closing(driver.cursor()) as cursor:
        cursor.execute(WHICH_SERVER)
        answer = cursor.fetchone()
    if answer == ("on",) and run_raw(connection, WHICH_SERVER) != answer:
        raise ImproperlyConfigured(
            f"A proxy sends the reads of database {connection.alias!r} to a standby,"
            " where a block would not see the last holder's work. In Pgpool, set"
            " load_balance_mode = off, or keep this database on the primary with"
            " database_redirect_preference_list."
        )
    if was_idle:
        return True
    (unwritten,) = run_raw(
        connection, "SELECT pg_current_xact_id_if_assigned() IS NULL"
    )
    return bool(unwritten)
