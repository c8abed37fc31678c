"""What the backends that live in a Django database share.

``LockDatabase`` runs their short transactions, and knows how full the server is.
``WaitQueues`` lines up this process's waiters, so that only the first for each name
talks to the database.
"""

from __future__ import annotations

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import Claim
from django_distlock.compat.drivers import start_thread
from django_distlock.conf import BackendConfig
from django_distlock.db.connections import (
    DRIVERS,
    Rows,
    ServerConnection,
    SideConnection,
    driver_name,
    open_connection,
)
from django_distlock.db.raw import NOW, VENDORS
from django_distlock.exceptions import ClientMissing
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import digest
from django_distlock.utils.pool import Pool

COUNTERS = "django_distlock_counter"
#: Once this share of a server's connections is in use, we keep none that is idle.
NEARLY_FULL = 0.8
#: Seconds for which a measurement of that share is trusted.
LOAD_INTERVAL = 1.0
#: Seconds for which the last connection is kept once locks are no longer asked for.
LINGER = 45.0
#: Seconds for which ``instead_of_listings()`` may hold transactions back.
LONGEST_REPLACEMENT = 0.2
#: PostgreSQL's and MySQL's codes for a table that does not exist.
NO_TABLE = {"42P01", 1146}


def database_of(config: BackendConfig) -> BaseDatabaseWrapper:
    """Return an unconnected wrapper for the database that LOCATION names."""
    alias = config.location or DEFAULT_DB_ALIAS
    if not isinstance(alias, str) or alias not in connections:
        # LOCATION is not repeated: it may be a URL with a password in it.
        raise config.error(
            f"LOCATION must be one of the DATABASES aliases {list(connections)}."
            " For another store, set BACKEND too."
        )
    try:
        wrapper: BaseDatabaseWrapper = connections.create_connection(alias)
    except ImproperlyConfigured as error:
        raise ClientMissing(
            f"DISTLOCK[{config.alias!r}]: {error} The drivers come with"
            ' pip install "django-distlock[postgresql]" or "django-distlock[mysql]".'
        ) from error
    if wrapper.vendor not in VENDORS:
        raise config.error(
            f"database {alias!r} is not PostgreSQL, MySQL or SQLite."
            " Set LOCATION to one that is, or BACKEND to another store."
        )
    if wrapper.vendor != "sqlite" and driver_name(wrapper) not in DRIVERS:
        raise config.error(
            f"database {alias!r} uses the driver {driver_name(wrapper)}. Locks need"
            " psycopg, psycopg2, mysqlclient or PyMySQL."
        )
    return wrapper


def quoted(texts: Iterable[str]) -> str:
    """Return a SQL list of ids or digests, which hold only hex digits and dashes."""
    return ", ".join(f"'{text}'" for text in texts)


class LockDatabase:
    """The database that a backend's LOCATION names, reached by side connections."""

    def __init__(
        self, backend: BaseBackend[Any], *, options: Sequence[str], pool_size: int
    ) -> None:
        """Check the settings, and tell ``backend`` where it lives."""
        config = backend.config
        if unknown := sorted(config.options.keys() - set(options)):
            raise config.error(
                f"unknown OPTIONS {unknown}. Connection options belong in DATABASES."
            )
        self.backend = backend
        self.wrapper = database_of(config)
        self.vendor = self.wrapper.vendor
        backend.database = self.wrapper.alias
        backend.database_name = self.wrapper.settings_dict["NAME"]
        backend.location = f"{self.vendor} database {backend.database!r}"
        #: The server's own name for the database, once we have connected to MySQL.
        self.name: str | None = None
        #: SQL for the server's clock in microseconds, for a lease from now, and for
        #: whether a row's lease has run out.
        self.now = NOW[self.vendor]
        self.expiry = f"{self.now} + {round(config.lease * 1e6)}"
        self.has_expired = f"expires < {self.now}"
        #: Tells this KEY_PREFIX's rows from others' in the same table.
        self.scope = digest(config.key_prefix, "", b"scope").hex()
        self.pool: Pool[SideConnection] = Pool(self._connect_in_turn, pool_size)
        #: The share of the server's connections that are in use.
        self.load = 0.0
        self._measured = -math.inf
        #: Until when ``instead_of_listings()`` keeps the pool from connecting.
        self.replaced_until = 0.0
        #: One item for each ``keep_connection()`` block that is running.
        self._kept_by: set[object] = set()
        self._linger: threading.Timer | None = None
        _databases[id(self)] = self

    def connect(self, io_timeout: float) -> ServerConnection:
        connection = open_connection(self.wrapper, io_timeout)
        self.name = connection.database
        self._measured = -math.inf  # This connection has added to the load.
        try:
            self.refresh_load(connection, io_timeout)
        except BaseException:
            connection.close()
            raise
        return connection

    def _connect_in_turn(self, io_timeout: float) -> ServerConnection:
        while monotonic() < self.replaced_until:
            time.sleep(0.002)
        return self.connect(io_timeout)

    def refresh_load(self, connection: SideConnection, io_timeout: float) -> None:
        """Ask how full the server is, unless that was asked a moment ago."""
        if monotonic() - self._measured > LOAD_INTERVAL:
            self.load = connection.measure_load(io_timeout)
            self._measured = monotonic()

    def is_nearly_full(self) -> bool:
        return self.load > NEARLY_FULL

    def transact(self, *statements: str, io_timeout: float | None = None) -> Rows:
        """Run one transaction; see ``SideConnection.transact()``."""
        try:
            rows = self.pool.use(
                self._transact, statements, io_timeout or self.backend.io_timeout
            )
        except OSError as error:
            raise self.failure(error) from error
        self._close_idle_if_full()
        return rows

    def _close_idle_if_full(self) -> None:
        """If the server is nearly full, close the connections that nobody is using."""
        if self.is_nearly_full() and not self._kept_by:
            self.pool.close_idle()

    @contextmanager
    def keep_connection(self) -> Iterator[None]:
        """Keep the connection between several transactions, even on a full server."""
        ticket = object()
        try:
            self._kept_by.add(ticket)
            yield
        finally:
            self._kept_by.discard(ticket)
            self._close_idle_if_full()

    def _transact(
        self, connection: SideConnection, statements: Sequence[str], io_timeout: float
    ) -> Rows:
        self.refresh_load(connection, io_timeout)
        return connection.transact(statements, io_timeout)

    def failure(self, error: OSError) -> Exception:
        """Return the error that users get for a side connection's."""
        if getattr(error, "code", None) not in NO_TABLE:
            return self.backend.unavailable(error)
        return self.backend.config.error(
            "the app's tables are missing. Run:"
            f" python manage.py migrate django_distlock --database {self.wrapper.alias}"
        )

    def count_up(self, counters: list[int]) -> str:
        """Return SQL that locks counter rows in order, and raises their values.

        Never falling behind the clock keeps them rising if the table is emptied.
        """
        rows = ", ".join(f"({n}, {self.now})" for n in sorted(set(counters)))
        greatest = "MAX" if self.vendor == "sqlite" else "GREATEST"
        higher = f"{greatest}({COUNTERS}.value + 1, {self.now})"
        insert = f"INSERT INTO {COUNTERS} (id, value) VALUES {rows}"
        return self.upsert(insert, f"value = {higher}")

    def upsert(self, insert: str, assignment: str) -> str:
        """Have an INSERT make an assignment instead, in a row whose id exists."""
        if self.vendor == "mysql":
            return f"{insert} ON DUPLICATE KEY UPDATE {assignment}"
        return f"{insert} ON CONFLICT (id) DO UPDATE SET {assignment}"

    def close_later(self, close_idle: Callable[[], None]) -> None:
        """Call back in a while, so that a quiet site need not reconnect often."""

        def fire() -> None:
            self._linger = None
            close_idle()

        if self._linger is None:
            timer = threading.Timer(LINGER, fire)
            timer.name = "distlock-linger"
            timer.daemon = True
            start_thread(timer)
            self._linger = timer

    def close(self) -> None:
        if timer := self._linger:
            timer.cancel()
            # uWSGI's master must be left with no thread. It may not have started yet.
            with suppress(RuntimeError):
                timer.join(1)
        self._linger = None
        self.pool.close_idle()


_databases: WeakValueDictionary[int, LockDatabase] = WeakValueDictionary()


@contextmanager
def instead_of_listings(alias: str) -> Iterator[None]:
    """Make room for a short-lived connection, so that the process has no more in all.

    The backends on that database close their pooled connections, and hold back their
    transactions until the block ends, though only for a moment.
    """
    found = [ref() for ref in _databases.valuerefs()]
    databases = [db for db in found if db and db.wrapper.alias == alias]
    databases = [db for db in databases if db.vendor != "sqlite"]
    try:
        for db in databases:
            db.pool.suspend()
            db.replaced_until = monotonic() + LONGEST_REPLACEMENT
            db.pool.resume()
        yield
    finally:
        for db in databases:
            db.replaced_until = 0.0


class WaitQueues:
    """This process's waiters for each name, in order of arrival."""

    def __init__(self) -> None:
        #: By name, and then by claim id. Others may read it, but not change it.
        self.waiters: dict[str, OrderedDict[str, Claim[Any]]] = {}
        # Re-entrant, as the collector may close a waiter's generator at any point.
        self._mutex = threading.RLock()
        self._last_woken = 0.0

    def join(self, claim: Claim[Any]) -> None:
        """Stand in the name's queue. Call it inside the ``try`` that leaves."""
        with self._mutex:
            if claim.name in self.waiters:
                self.waiters[claim.name][claim.id] = claim
            else:  # Never empty, or a finalizer's leave() could drop it.
                self.waiters[claim.name] = OrderedDict({claim.id: claim})

    def leave(self, claim: Claim[Any]) -> None:
        """Leave the name's queue, and wake whoever is first in it."""
        self._remove(claim)
        self.wake_first(claim.name)

    def _remove(self, claim: Claim[Any]) -> None:
        with self._mutex:
            if queue := self.waiters.get(claim.name):
                queue.pop(claim.id, None)
            if not queue:
                self.waiters.pop(claim.name, None)

    def first(self, name: str) -> Claim[Any] | None:
        with self._mutex:
            while queue := self.waiters.get(name):
                claim = next(iter(queue.values()))
                if not claim.closed:
                    return claim
                self._remove(claim)  # An interrupt kept it from leaving by itself.
        return None

    def wake_first(self, name: str) -> None:
        if claim := self.first(name):
            claim.wake()

    def wake_stranded(self) -> None:
        """Once a second, wake each name's first waiter.

        An interrupt can keep the one before it from doing so as it leaves.
        """
        if monotonic() - self._last_woken > 1:
            self._last_woken = monotonic()
            for name in self.waiters.copy():
                self.wake_first(name)
