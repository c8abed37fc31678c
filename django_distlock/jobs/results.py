"""Stores what keyed work came to, for ``@exactly_once`` and ``@idempotent``.

A result is a row of ``StoredResponse``, written in the same transaction as the work.
Its primary key is the last defence against a second run: whatever the lock does,
only one of two transactions can commit it.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.compat.caches import fresh_reads
from django_distlock.db.statements import Statement
from django_distlock.db.transactions import transaction_of
from django_distlock.jobs.table import FromNow, Table
from django_distlock.locks.hooks import watch_statements
from django_distlock.models.tables import StoredResponse
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import to_bytes

#: ``expires`` of a result that is kept for good, and the ttl from which that is so.
NEVER = 2**63 - 1
LONGEST_TTL = 1e12
#: A purge follows this many results, or seconds, and removes more than were added.
PURGE_EVERY = 100
PURGE_SECONDS = 60
PURGE_BATCH = 500
#: libpq's status of a transaction in which a statement has failed.
IN_ERROR = 3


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
        self.table = Table(StoredResponse, using)
        self.ids = ids
        self.owners = owners
        self.ttl = ttl
        self.expires = FromNow(round(ttl * 1e6)) if ttl < LONGEST_TTL else NEVER
        #: The id of the row that is to be written.
        self.id = ids[0]
        #: By id, the ``expires`` of each row that is in the way and no longer counts.
        self.expired: dict[str, int] = {}
        self.inserted_at = -math.inf

    def find(self) -> StoredResponse | None:
        """Return the stored result, if there is one. Call this before ``add()``."""
        found = self.table.read(self.ids)
        free = []
        for id in self.ids:
            row = found.rows.get(id)
            if row and row.expires <= found.now:
                self.expired[id] = row.expires
                row = None
            if row is None:
                free.append(id)
            elif row.owner in self.owners:
                return row
        self.id = free[0]
        return None

    def add(self, **columns: Any) -> None:
        if self.id in self.expired:
            self.table.delete(id=self.id, expires=self.expired.pop(self.id))
        if not self.insert(**columns):
            raise AlreadyStored

    def insert(self, **columns: Any) -> bool:
        """Return False if the id has a row, even one that has expired."""
        columns |= {"owner": self.owners[0], "expires": self.expires}
        if inserted := self.table.insert(self.id, columns):
            self.inserted_at = monotonic()
            self._purge_if_due()
        return inserted

    def is_ready_to_commit(self) -> bool:
        """Return False if the work since ``insert()`` calls for an ``update()``.

        That renews a ttl which the work has eaten into. And in a broken transaction it
        raises, where the commit would roll back in silence.
        """
        connection = self.table.connection
        is_broken = transaction.get_rollback(self.using)
        if connection.vendor == "postgresql":  # Django is not told of raw SQL's errors.
            is_broken |= connection.connection.info.transaction_status == IN_ERROR
        return not is_broken and monotonic() - self.inserted_at < self.ttl / 1000

    def update(self, **columns: Any) -> bool:
        return self.table.update(columns | {"expires": self.expires}, id=self.id)

    def _purge_if_due(self) -> None:
        last_purge, added = _purges.get(self.using, (-math.inf, 0))
        is_recent = monotonic() - last_purge < min(self.ttl, PURGE_SECONDS)
        if is_recent and added < PURGE_EVERY:
            _purges[self.using] = last_purge, added + 1
        else:
            _purges[self.using] = monotonic(), 0
            transaction.on_commit(self._purge, self.using, robust=True)

    @fresh_reads()
    def _purge(self) -> None:
        # The time comes first, as a database uses no index against its own clock.
        now = self.table.read([""]).now
        expired = StoredResponse.objects.using(self.using).filter(expires__lt=now)
        if ids := list(expired.values_list("pk", flat=True)[:PURGE_BATCH]):
            expired.filter(pk__in=ids).delete()


#: For each database: when this process last purged it, and the results added since.
_purges: dict[str, tuple[float, int]] = {}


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
        watch_statements(_watcher)
        before = _keyed_work.set((*_keyed_work.get(), self))
        try:
            yield
        finally:
            _keyed_work.reset(before)


class _WriteWatcher:
    """Tells the keyed work around the running code of each statement that may write."""

    def before(self, statement: Statement) -> None:
        if self._is_keyed_write(statement):
            # Keyed work that is nested in other keyed work answers for its own writes.
            innermost = _keyed_work.get()[-1]
            if statement.connection.alias != innermost.using:
                innermost.before_other(statement.connection.alias)

    def after(self, statement: Statement) -> None:
        if self._is_keyed_write(statement) and statement.may_have_written():
            for writes in _keyed_work.get():
                writes.note_change(statement.connection)

    def _is_keyed_write(self, statement: Statement) -> bool:
        if not _keyed_work.get():
            return False
        # A lock store has connections of its own.
        is_projects = statement.connection in connections.all(initialized_only=True)
        return is_projects and statement.may_write()


_keyed_work: ContextVar[tuple[Writes, ...]] = ContextVar("distlock_writes", default=())
_watcher = _WriteWatcher()
