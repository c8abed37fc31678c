"""Stores what keyed work came to, for ``@exactly_once`` and ``@idempotent``.

A result is a row of ``StoredResponse``, written in the same transaction as the work.
Its primary key is the last defence against a second run: whatever the lock does,
only one of two transactions can commit it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from typing import Any

from django.db import IntegrityError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.models import QuerySet
from django.db.models.expressions import RawSQL
from django.dispatch import receiver

from django_distlock.compat.caches import fresh_reads
from django_distlock.compat.connections import add_execute_wrapper
from django_distlock.compat.cursors import unwrapped_sql
from django_distlock.db.raw import is_write, text_of
from django_distlock.db.transactions import transaction_of
from django_distlock.models.tables import Clock, StoredResponse
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import to_bytes

TABLE = StoredResponse._meta.db_table
#: ``expires`` of a result that is kept for good, and the ttl from which that is so.
NEVER = 2**63 - 1
LONGEST_TTL = 1e12
#: A purge follows this many results, or seconds, and removes more than were added.
PURGE_EVERY = 100
PURGE_SECONDS = 60
PURGE_BATCH = 500


class AlreadyStored(Exception):
    """Another call stored a result under the key since this one looked."""


def sha256(text: str) -> str:
    return hashlib.sha256(to_bytes(text)).hexdigest()


class Result:
    """The row of one key, which may not exist yet.

    Earlier releases made ids and owners in other ways, so a key has several of each.
    A new row gets the first owner, and the first id that is free.
    """

    def __init__(
        self, using: str, ids: list[str], owners: Sequence[str | None], ttl: float
    ) -> None:
        self.using = using
        self.ids = ids
        self.owners = owners
        self.ttl = ttl
        #: The id of the row that is to be written.
        self.id = ids[0]
        #: By id, the ``expires`` of each row that is in the way and no longer counts.
        self.expired: dict[str, int] = {}

    @property
    def table(self) -> QuerySet[StoredResponse]:
        return StoredResponse.objects.using(self.using)

    @property
    def row(self) -> QuerySet[StoredResponse]:
        return self.table.filter(pk=self.id)

    def find(self) -> StoredResponse | None:
        """Return the stored result, if there is one. Call this before ``add()``."""
        # Every call makes this query, which the ORM takes longer to build than to run.
        connection = connections[self.using]
        names = [field.attname for field in StoredResponse._meta.fields]
        with connection.cursor() as cursor:
            cursor.execute(
                f"SELECT {Clock.sql(connection)}, {', '.join(names)} FROM {TABLE}"
                f" WHERE id IN ({', '.join(['%s'] * len(self.ids))})",
                self.ids,
            )
            found = cursor.fetchall()
        live = {}
        for now, *values in found:
            row = StoredResponse.from_db(self.using, names, values)
            if row.expires > now:
                live[row.id] = row
            else:
                self.expired[row.id] = row.expires
        for id in self.ids:
            if id in live and live[id].owner in self.owners:
                return live[id]
        self.id = next(id for id in self.ids if id not in live)
        return None

    def add(self, *, savepoint: bool = False, **columns: Any) -> None:
        """Write the row, or raise ``AlreadyStored``.

        Without ``savepoint``, that error spoils the transaction that is open.
        """
        if self.id in self.expired:
            self.row.filter(expires=self.expired.pop(self.id)).delete()
        connection = connections[self.using]
        columns |= {"id": self.id, "owner": self.owners[0]}
        insert = (
            f"INSERT INTO {TABLE} (expires, {', '.join(columns)})"
            f" VALUES ({self._expiry()}{', %s' * len(columns)})"
        )
        undo = transaction.mark_for_rollback_on_error
        if savepoint and connection.in_atomic_block:
            undo = transaction.atomic
        try:
            with undo(self.using), connection.cursor() as cursor:
                cursor.execute(insert, list(columns.values()))
        except IntegrityError as error:
            raise AlreadyStored from error
        self._purge_if_due()

    def update(self, **columns: Any) -> bool:
        return bool(self.row.update(expires=RawSQL(self._expiry(), ()), **columns))

    def _expiry(self) -> str:
        # As a parameter, psycopg's server-side binding would cut the number to 32 bits.
        if self.ttl >= LONGEST_TTL:
            return str(NEVER)
        return f"{Clock.sql(connections[self.using])} + {round(self.ttl * 1e6)}"

    def _purge_if_due(self) -> None:
        last = _purges.get(self.using)
        if last and last.added < PURGE_EVERY:
            last.added += 1
            if monotonic() - last.at < min(self.ttl, PURGE_SECONDS):
                return
        _purges[self.using] = _Purge(monotonic())
        transaction.on_commit(self._purge, self.using, robust=True)

    @fresh_reads()
    def _purge(self) -> None:
        # The time comes first, as a database uses no index against its own clock.
        for now in self.table.annotate(now=Clock()).values_list("now", flat=True)[:1]:
            expired = self.table.filter(expires__lt=now)
            if keys := list(expired.values_list("pk", flat=True)[:PURGE_BATCH]):
                expired.filter(pk__in=keys).delete()


@dataclass
class _Purge:
    at: float
    #: The results that have been added since.
    added: int = 0


#: This process's last purge of each database.
_purges: dict[str, _Purge] = {}


class Writes:
    """Watches which databases the work writes to.

    Only writes to the result's own database commit or roll back along with it.
    ``before_other(alias)`` is called ahead of each write to another, and may raise.
    """

    def __init__(self, using: str, before_other: Callable[[str], None]) -> None:
        self.using = using
        self.before_other = before_other
        #: The databases in which a statement may have changed something.
        self.changed: set[str] = set()

    def note_change(self, connection: BaseDatabaseWrapper) -> None:
        if (alias := connection.alias) not in self.changed:
            self.changed.add(alias)
            if alias == self.using and (around := transaction_of(connection)).is_open():
                around.on_rollback(lambda: self.changed.discard(alias))

    @contextmanager
    def watching(self) -> Iterator[None]:
        for connection in connections.all(initialized_only=True):
            if connection.connection is not None:
                _watch_connection(connection)
        before = _watchers.set((*_watchers.get(), self))
        try:
            yield
        finally:
            _watchers.reset(before)


_watchers: ContextVar[tuple[Writes, ...]] = ContextVar("distlock_writes", default=())


def _before_sql(connection: BaseDatabaseWrapper, sql: Any) -> tuple[Writes, ...]:
    """Announce a write to another database. Return whom to tell of a change."""
    watchers = _watchers.get()
    if not watchers or not is_write(text_of(sql, connection)):
        return ()
    alias = connection.alias
    if alias not in connections or connections[alias] is not connection:
        return ()  # It is a lock store's own.
    # Keyed work that is nested in other keyed work answers for its own writes.
    if alias != watchers[-1].using:
        watchers[-1].before_other(alias)
    return watchers


@receiver(unwrapped_sql)
def _watch_unwrapped(connection: BaseDatabaseWrapper, sql: Any, **kwargs: Any) -> None:
    for watcher in _before_sql(connection, sql):
        watcher.note_change(connection)


def _watch_sql(
    execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any
) -> Any:
    connection = context["connection"]
    if not (watchers := _before_sql(connection, sql)):
        return execute(sql, params, many, context)
    cursor, changed = context["cursor"], True
    try:
        result = execute(sql, params, many, context)
        if str(sql).startswith(("UPDATE", "DELETE")):
            changed = _found_rows(cursor, connection)
        return result
    finally:
        if changed:
            for watcher in watchers:
                watcher.note_change(connection)


def _found_rows(cursor: Any, connection: BaseDatabaseWrapper) -> bool:
    if connection.vendor == "sqlite" and cursor.description:
        # With RETURNING, SQLite counts rows only as they are fetched.
        cursor.cursor = fetched = _FetchedCursor(cursor.cursor)
        return fetched.found
    return bool(cursor.rowcount)


class _FetchedCursor:
    """Stands in for a driver's cursor, whose rows it has fetched ahead."""

    def __init__(self, cursor: Any) -> None:
        self.cursor: Any = getattr(cursor, "cursor", cursor)  # Never one of these.
        rows = cursor.fetchall()
        self.found = bool(rows)
        self.rows: Iterator[Any] = iter(rows)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("execute"):
            self.rows = iter(self.cursor)  # The next statement's are fetched as usual.
        return getattr(self.cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return self.rows

    def fetchone(self) -> Any:
        return next(self.rows, None)

    def fetchmany(self, size: int = 1) -> list[Any]:
        return list(islice(self.rows, size))

    def fetchall(self) -> list[Any]:
        return list(self.rows)


def _watch_connection(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    # This comes after the fence's own wrapper, and so is outside it. Inside, it would
    # see a write with the fence's SELECT in front.
    add_execute_wrapper(connection, _watch_sql)


connection_created.connect(_watch_connection)
