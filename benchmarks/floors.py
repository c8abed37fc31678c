"""The best ratio that we could reach: the same requests, with none of our code.

The requests are recorded from one real call, so they stay true as the code changes.
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import cycle
from typing import Any
from unittest import mock

from django.db import connection, connections, transaction

from benchmarks import peers
from benchmarks.harness import Action, Result, compare, entering, on
from benchmarks.uncontended import add_one
from django_distlock import atomic_lock, lock
from django_distlock.backends.redis.connection import RedisConnection
from django_distlock.db import raw
from django_distlock.db.connections import MySQLConnection
from django_distlock.db.fences import postgresql
from django_distlock.db.fences.eraser import eraser
from tests.app.models import Tally


def _requests_of(action: Action, owner: object, name: str, real: Any) -> list[Any]:
    """Return what an action passes to a function, as its second argument."""
    action()
    with mock.patch.object(owner, name, autospec=True, side_effect=real) as spy:
        action()
    return [call.args[1] for call in spy.call_args_list]


def _fence_sql(action: Action) -> list[str]:
    return _requests_of(action, postgresql, "run_raw", raw.run_raw)


def _sending(cursor: Any, *statements: str) -> Action:
    def action() -> None:
        for sql in statements:
            cursor.execute(sql)

    return action


def _then(*actions: Action) -> Action:
    def action() -> None:
        for each in actions:
            each()

    return action


def _handle(body: Action) -> Action:
    return entering(lambda: lock("a").acquire(), body)  # A handle is not fenced.


def floors() -> Iterator[Result]:
    """Our requests alone, sent straight to the driver"""
    yield from _free_locks()
    yield from _transactions()


def _free_locks() -> Iterator[Result]:
    ours = entering(lambda: lock("a"))
    with (
        on("redis") as store,
        socket.create_connection(("127.0.0.1", store.server.port)) as redis,
    ):
        commands = _requests_of(ours, RedisConnection, "ask", RedisConnection.ask)

        def on_a_socket() -> None:
            for (command,) in commands:
                redis.sendall(command)
                redis.recv(100)

        make = peers.django_redis(store.server.url)
        theirs = entering(lambda: make("a"))
        yield compare("redis, lock", on_a_socket, "django-redis", theirs)
    with on("mysql"), closing(connections.create_connection("default")) as side:
        sql = _requests_of(ours, MySQLConnection, "send", MySQLConnection.send)
        side.ensure_connection()
        bare = _sending(side.connection.cursor(), *sql)
        theirs = entering(lambda: peers.django_mysql()("a"))
        yield compare("mysql, lock", bare, "django-mysql", theirs)
    with on("etcd") as store, ThreadPoolExecutor(1) as thread:
        # This is all of our code, less the hop from the main thread to another.
        make = peers.etcd3(store.settings()["LOCATION"])
        title, theirs = "etcd, lock off the main thread", entering(lambda: make("a"))
        yield thread.submit(compare, title, ours, "etcd3", theirs).result()


def _transactions() -> Iterator[Result]:
    atomic: Callable[[Action], Action] = partial(entering, transaction.atomic)
    with on("postgresql"):
        work = partial(add_one, Tally.objects.create().pk)
        sql = _fence_sql(entering(lambda: atomic_lock("a"), work))
        bare = atomic(_then(_sending(connection.connection.cursor(), *sql), work))
        for title, options in ("", {}), (", timeout", {"timeout": 20}):
            theirs = entering(partial(peers.pglock(xact=True, **options), "a"), work)
            peer = f"django-pglock, xact{title}"
            yield compare("postgresql, atomic_lock", bare, peer, theirs)
    with on("redis") as store:
        peer = "django-redis around atomic()"
        make = peers.django_redis(store.server.url)
        theirs = entering(lambda: make("a"), atomic(work))
        sql = _fence_sql(entering(lambda: atomic_lock("a"), work))
        send = partial(_sending, connection.connection.cursor())
        bare = _handle(atomic(_then(send(*sql), work)))
        yield compare("redis, atomic_lock", bare, peer, theirs)
        yield _block(work)


def _block(work: Action) -> Result:
    def in_front(execute: Any, sql: str, *args: Any) -> Any:
        return execute(next(own_sql) + sql, *args)

    def with_our_sql() -> None:
        with connection.execute_wrapper(in_front):
            work()

    fence = postgresql.PostgreSQLFence
    ours = entering(lambda: lock("a"), work)
    own_sql = cycle(_requests_of(ours, fence, "_run_after", fence._run_after))
    eraser.flush()
    title = "postgresql, a read and a write in a block"
    return compare(title, _handle(with_our_sql), "a handle", _handle(work))
