"""What ``db.connections`` needs from Django and the drivers that they do not offer.

A side connection is opened by the project's own database backend, so that it gets
the same host, credentials and session settings as any other. It must also be able to
send a statement now and read the answer later, which psycopg2 and PyMySQL have to be
talked into.
"""

from __future__ import annotations

import _thread
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

COM_QUERY = 3


def start_thread(thread: threading.Thread) -> None:
    """Like ``thread.start()``, whose wait an interrupt can leave with a mutex held."""
    _thread.start_new_thread(thread.start, ())


def connect(
    template: BaseDatabaseWrapper, options: dict[str, Any], seconds: float
) -> Any:
    """Return a new connection of the driver's, or raise its error or ``TimeoutError``.

    Django opens it on a thread of its own, since its ``connect()`` has no overall
    timeout and refuses to run in an event loop. There, the SQL of receivers is also
    outside the caller's lock blocks.
    """
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
    abandoned = False

    def run() -> None:
        try:
            outcomes.put(_connect(template, options))
        except Exception as error:  # noqa: BLE001 (the caller raises it)
            outcomes.put(error)
        if abandoned:
            discard()

    def discard() -> None:
        with suppress(queue.Empty):
            if not isinstance(late := outcomes.get_nowait(), Exception):
                late.close()

    try:
        start_thread(threading.Thread(target=run, name="distlock-connect", daemon=True))
        outcome = outcomes.get(timeout=min(seconds, threading.TIMEOUT_MAX))
    except BaseException as error:
        abandoned = True
        discard()
        if isinstance(error, queue.Empty):
            raise TimeoutError("no answer in time") from None
        raise
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _connect(template: BaseDatabaseWrapper, options: dict[str, Any]) -> Any:
    before = connections.all(initialized_only=True)
    settings = template.settings_dict | {"OPTIONS": options, "AUTOCOMMIT": True}
    wrapper: Any = type(template)(settings, template.alias)
    # pytest-django replaces this method to refuse tests that asked for no database.
    # Such tests may still take locks.
    wrapper.ensure_connection = lambda: None
    try:
        wrapper.connect()
    except Exception:
        if wrapper.connection is not None:
            wrapper.connection.close()
        raise
    finally:
        # A connection_created receiver may have opened this thread's own.
        for other in connections.all(initialized_only=True):
            if other not in before:
                other.close()
    return wrapper.connection


def psycopg2_factory(
    extensions: Any, finish: Callable[[Any], None]
) -> Callable[[str], Any]:
    """Return a ``connection_factory`` whose connections are asynchronous.

    ``extensions`` is psycopg2's module of that name. ``finish(connection)`` waits for
    whatever the connection is doing.
    """

    def factory(dsn: str) -> Any:
        params = extensions.parse_dsn(dsn)
        if "," in params.get("host", "") or "service" in params:
            # Only libpq's blocking connect moves on from a host that is silent.
            with closing(extensions.connection(dsn)) as probe:
                found = {"host": probe.info.host, "port": probe.info.port}
            dsn = extensions.make_dsn(dsn, hostaddr="", **found)
        connection = _psycopg2_connection_class(extensions)(dsn, async_=True)
        connection.finish = finish
        try:
            finish(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    return factory


@functools.cache
def _psycopg2_connection_class(extensions: Any) -> Any:
    class BlockingCursor(extensions.cursor):  # type: ignore[misc]
        def execute(self, *args: Any, **kwargs: Any) -> None:
            super().execute(*args, **kwargs)
            connection: Any = self.connection
            connection.finish(connection)

    class AsyncConnection(extensions.connection):  # type: ignore[misc]
        """To Django and to its receivers, an ordinary connection in autocommit."""

        autocommit = True

        def cursor(self, *args: Any, **kwargs: Any) -> Any:
            return BlockingCursor(self)

        def commit(self) -> None:
            pass

        def rollback(self) -> None:
            pass

    return AsyncConnection


class PyMySQLAdapter:
    """Gives a PyMySQL connection the part of mysqlclient's interface that we use."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.affected_rows = connection.affected_rows
        self.read_query_result = connection.next_result
        self.close = connection.close

    def fileno(self) -> int:
        return int(self._connection._sock.fileno())

    def send_query(self, sql: str) -> None:
        self._connection._execute_command(COM_QUERY, sql)

    def store_result(self) -> PyMySQLAdapter | None:
        return self if self._connection._result.description else None

    def fetch_row(self, count: int) -> Sequence[Sequence[Any]]:
        return tuple(self._connection._result.rows)

    def next_result(self) -> int:
        if not self._connection._result.has_next:
            return -1
        self._connection.next_result()
        return 0
