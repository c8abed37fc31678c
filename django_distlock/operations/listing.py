"""Lists who holds and who waits: for locks in the stores, and for rows in databases.

The package exports ``held_locks()``, so this module must not import a model.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.conf import configured_backends
from django_distlock.locks import list_records
from django_distlock.operations.totals import fits
from django_distlock.records import LockRecord

CONNECT_TIMEOUT = 5

# The text of statements is left out of these queries, as it holds users' data.
# Any role may read pg_locks, but pg_stat_activity hides what other roles are doing.
POSTGRESQL_ROW_WAITS = """
    SELECT waiter.pid, blocker.pid,
        COALESCE((
            SELECT relname FROM pg_locks JOIN pg_class ON pg_class.oid = relation
            WHERE pid = waiter.pid AND relkind <> 'i'
            ORDER BY granted, locktype <> 'tuple', mode <> 'RowExclusiveLock'
            LIMIT 1
        ), ''),
        COALESCE(extract(epoch FROM clock_timestamp() - wanted.waitstart), 0),
        extract(epoch FROM clock_timestamp() - blocker.xact_start),
        concat_ws(
            ' ',
            COALESCE(blocker.state, 'role ' || blocker.usename),
            'from ' || host(blocker.client_addr)
        )
    FROM pg_locks AS wanted
    JOIN pg_stat_activity AS waiter ON waiter.pid = wanted.pid
    JOIN pg_stat_activity AS blocker ON blocker.pid = ANY (pg_blocking_pids(wanted.pid))
    WHERE NOT wanted.granted AND wanted.locktype <> 'advisory'
        AND waiter.datname = current_database()
"""
INNODB_ROW_WAITS = """
    SELECT DISTINCT waiter.trx_mysql_thread_id, blocker.trx_mysql_thread_id, waits.name,
        TIMESTAMPDIFF(SECOND, waiter.trx_wait_started, NOW()),
        TIMESTAMPDIFF(SECOND, blocker.trx_started, NOW()),
        IF(blocker.trx_query IS NULL, 'idle in transaction', 'active')
    FROM ({waits}) AS waits
    JOIN information_schema.innodb_trx AS waiter ON waiter.trx_id = waits.waiting
    JOIN information_schema.innodb_trx AS blocker ON blocker.trx_id = waits.blocking
    WHERE waiter.trx_wait_started IS NOT NULL
"""
MARIADB_WAITS = """
    SELECT requesting_trx_id AS waiting, blocking_trx_id AS blocking, lock_table AS name
    FROM information_schema.innodb_lock_waits
    JOIN information_schema.innodb_locks ON lock_id = requested_lock_id
"""
MYSQL_WAITS = """
    SELECT requesting_engine_transaction_id AS waiting,
        blocking_engine_transaction_id AS blocking,
        CONCAT(object_schema, '.', object_name) AS name
    FROM performance_schema.data_lock_waits
    JOIN performance_schema.data_locks ON engine_lock_id = requesting_engine_lock_id
"""
#: What to grant, by MySQL's code for the refusal.
MYSQL_GRANTS = {1227: "PROCESS ON *.*", 1142: "SELECT ON performance_schema.*"}


@dataclass(frozen=True)
class Search:
    """What an operator asks to see, of locks, jobs and the history alike."""

    backend: str | None = None
    #: A glob for names, or else the very name, which may well contain ``[`` or ``*``.
    pattern: str | None = None
    #: Part of a name, or of a holder's host, pid, label or site; or a glob for one.
    text: str = ""

    def finds(self, backend: str, name: str, holders: Iterable[object] = ()) -> bool:
        if self.backend not in (None, backend):
            return False
        if self.pattern not in (None, name) and not fnmatchcase(name, self.pattern):
            return False
        if not self.text or self._is_in(name):
            return True
        return any(
            self._is_in(str(getattr(holder, detail, "")))
            for holder in holders
            for detail in ("name", "host", "pid", "label", "site")
        )

    def finds_template(self, backend: str, template: str) -> bool:
        """Also find a template, such as ``order:{pk}``, by one of its names."""
        if self.finds(backend, template):
            return True
        if self.backend not in (None, backend):
            return False
        # A group such as order:* stands for names too, and a model for its rows.
        forms = re.sub(r"\*$", "{}", template), template + ":{}"
        if self.pattern is not None:
            return any(fits(self.pattern, form) for form in forms)
        return any(self._could_be_in(form.casefold()) for form in forms)

    def _could_be_in(self, template: str) -> bool:
        text = self.text.casefold()
        # The text may be only part of a name: a word, and the value that follows it.
        words = re.findall(r"\b(\w+[^\w{}]*)\{", template)
        return fits(text, template) or text.startswith(tuple(words))

    def _is_in(self, value: str) -> bool:
        text = self.text.casefold()
        return text in value.casefold() or fnmatchcase(value.casefold(), text)


def held_locks(
    backend: str | None = None, pattern: str | None = None
) -> list[LockRecord]:
    """Return one record per holder or waiter, each name's in queue order."""
    aliases = configured_backends() if backend is None else [backend]
    search = Search(pattern=pattern)
    records = [
        record
        for alias in aliases
        for record in list_records(alias)
        if search.finds(alias, record.name)
    ]
    return sorted(records, key=lambda record: (record.backend, record.name))


@contextmanager
def own_connection(alias: str) -> Iterator[BaseDatabaseWrapper]:
    """Yield a new connection, outside the caller's transaction and any pool.

    Use it on a background thread, so that a silent server cannot hold the caller up.
    """
    connection = connections.create_connection(alias)
    options = dict(connection.settings_dict["OPTIONS"])
    if connection.vendor in {"postgresql", "mysql"}:
        options.pop("pool", None)
        options.setdefault("connect_timeout", CONNECT_TIMEOUT)
    # A copy, as the original is shared with all of the alias's connections.
    connection.settings_dict = connection.settings_dict | {
        "OPTIONS": options,
        "AUTOCOMMIT": True,
    }
    with closing(connection):
        yield connection


@dataclass(frozen=True)
class Blocker:
    """One connection that waits for a row, and one that is in its way."""

    database: str
    #: The server's numbers for the two connections.
    waiting: int
    blocking: int
    table: str
    waited: float
    #: The age of the blocking transaction in seconds, unless the server hides it.
    transaction_age: float | None
    state: str


def databases_with_blockers() -> list[str]:
    return [a for a in connections if connections[a].vendor in {"postgresql", "mysql"}]


def find_blockers(alias: str) -> list[Blocker]:
    """List the waits for rows, the longest first."""
    with own_connection(alias) as connection, connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            # Connections belong to the role that logged in, not to an assumed one.
            connection.set_autocommit(False)
            cursor.execute("SET LOCAL ROLE NONE")
            cursor.execute(POSTGRESQL_ROW_WAITS)
            rows = cursor.fetchall()
            connection.rollback()  # A pooler discards a connection that is left open.
        else:
            mariadb = getattr(connection, "mysql_is_mariadb", False)
            waits = MARIADB_WAITS if mariadb else MYSQL_WAITS
            # InnoDB gives its times in the server's own zone.
            cursor.execute("SET time_zone = 'SYSTEM'")
            cursor.execute(INNODB_ROW_WAITS.format(waits=waits))
            rows = cursor.fetchall()
    blockers = [
        Blocker(alias, waiter, holder, table, float(waited), _number(age), state)
        for waiter, holder, table, waited, age, state in rows
    ]
    return sorted(blockers, key=lambda blocker: -blocker.waited)


def missing_grant(error: BaseException) -> str | None:
    """Say what to grant, if that is why ``find_blockers()`` failed."""
    if isinstance(error, Error) and error.args:
        return MYSQL_GRANTS.get(error.args[0])
    return None


def _number(value: Any) -> float | None:
    return None if value is None else float(value)
