"""What has no peer: views, listings, outages, other ways to lock, round trips."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from io import StringIO

from django.core.management import call_command
from django.db import connection
from django.http import HttpRequest, HttpResponse
from django.test import RequestFactory
from django.test.utils import CaptureQueriesContext

from benchmarks.harness import Action, Result, alone, cost, entering, on
from benchmarks.once import in_one_loop
from benchmarks.uncontended import STORES
from django_distlock import BackendUnavailable, atomic_lock, held_locks, lock
from django_distlock.decorators import idempotent, lock_view
from django_distlock.locks import get_backend
from django_distlock.models.tables import StoredResponse
from django_distlock.operations.report import gather
from tests.support.proxy import Proxy
from tests.support.servers import eventually
from tests.support.sites import site

EVERY_STORE = (*STORES, "table-postgresql", "sqlite")


def _statements(action: Action) -> str:
    with CaptureQueriesContext(connection) as queries:
        action()
    return f"{len(queries)} statements"


def views() -> Iterator[Result]:
    """A request to an empty view, on PostgreSQL with locks on Redis"""

    def view(request: HttpRequest) -> HttpResponse:
        return HttpResponse("ok")

    async def async_view(request: HttpRequest) -> HttpResponse:
        return HttpResponse("ok")

    def request(key: object, body: bytes = b"{}") -> HttpRequest:
        headers = {"Idempotency-Key": str(key)}
        return RequestFactory().post("/", body, "application/json", headers=headers)

    def store_up_to(count: int) -> None:
        table = StoredResponse._meta.db_table
        with connection.cursor() as cursor:
            cursor.execute(
                f"INSERT INTO {table} SELECT md5(n::text), '', 9e18, 200, '[]', 'ok'"
                f" FROM generate_series(1, {count}) AS n ON CONFLICT DO NOTHING"
            )

    locked = lock_view("a")(view)
    guarded = idempotent(scope="all")(view)
    async_locked = lock_view("a")(async_view)
    async_guarded = idempotent(scope="all")(async_view)
    large = bytes(2_000_000)
    keys = itertools.count()
    actions: dict[str, Action] = {
        "no decorator": lambda: view(request(0)),
        "@lock_view": lambda: locked(request(0)),
        "@idempotent, first": lambda: guarded(request(next(keys))),
        "@idempotent, first, 2 MB": lambda: guarded(request(next(keys), large)),
    }
    with on("redis"):
        for title, action in actions.items():
            yield replace(alone(title, action), note=_statements(action))
        yield in_one_loop("async @lock_view", lambda: async_locked(request(0)))
        first = "async @idempotent, first"
        yield in_one_loop(first, lambda: async_guarded(request(next(keys))))
        StoredResponse.objects.all().delete()
        for count in 100, 1_000_000:
            store_up_to(count)
            replay = partial(guarded, request(0))
            title = f"@idempotent, replay among {count:,}"
            yield replace(alone(title, replay), note=_statements(replay))
        connection.cursor().execute(f"TRUNCATE {StoredResponse._meta.db_table}")


def listings() -> Iterator[Result]:
    """``distlock_status`` with 5,000 locks held"""
    for name in EVERY_STORE:
        with on(name):
            batches = [[f"{batch}:{n}" for n in range(1000)] for batch in range(5)]
            handles = [lock(*names).acquire() for names in batches]
            eventually(lambda: len(held_locks()) == 5000)
            yield alone(
                name, lambda: call_command("distlock_status", stdout=StringIO())
            )
            for held in handles:
                held.release()


def outages() -> Iterator[Result]:
    """How soon a frozen server is reported"""

    def refused() -> None:
        with suppress(BackendUnavailable), lock("a", timeout=2):
            raise AssertionError("The server answered.")

    def shown_as_down() -> None:
        if gather().backends[0].ok:
            raise AssertionError("The server answered.")

    for name in (*STORES, "table-postgresql"):
        with on(name) as store:
            lock("a").acquire().release()
            with store.server.frozen():
                for title, action in ("timeout=2", refused), ("status", shown_as_down):
                    yield Result(f"{name}, {title}", [cost(action)])


def modes() -> Iterator[Result]:
    """The other ways to lock, uncontended"""
    many = [f"n{n}" for n in range(1000)]

    def hundred(number: int) -> None:
        for _ in range(100):
            with lock(f"n{number}"):
                pass

    for name in EVERY_STORE:
        with on(name), ThreadPoolExecutor(8) as pool:
            ways: dict[str, Action] = {
                "one name": entering(lambda: lock("a")),
                "decorator": partial(lock("a:{pk}")(lambda pk: None), 7),
                "semaphore": entering(lambda: lock("a", limit=5)),
                "1,000 names": entering(lambda: lock(*many)),
                "800 locks on 8 threads": lambda: list(pool.map(hundred, range(8))),
            }
            if get_backend().supports_shared:
                ways["shared"] = entering(lambda: lock("a", shared=True))
            for title, action in ways.items():
                yield alone(f"{name}, {title}", action)


def round_trips() -> Iterator[Result]:
    """With 1 ms added to each round trip to the store"""
    many = [f"n{n}" for n in range(1000)]
    ways: dict[str, Action] = {
        "lock": entering(lambda: lock("a")),
        "1,000 names": entering(lambda: lock(*many)),
        "atomic_lock": entering(lambda: atomic_lock("a")),
    }
    for name in (*STORES, "table-postgresql"):
        with on(name) as store, ExitStack() as stack:
            servers = getattr(store, "servers", [store.server])
            proxies = [stack.enter_context(Proxy(server.port)) for server in servers]
            ports = [proxy.port for proxy in proxies]
            database, entry = store.database, store.entry()
            if hasattr(store, "settings_through"):
                entry |= store.settings_through(ports)
            else:
                database = database | {"PORT": ports[0]}
            stack.enter_context(site(database, {"default": entry}))
            for proxy in proxies:
                proxy.delay = 0.001
            for title, action in ways.items():
                result, before = alone(f"{name}, {title}", action), proxies[0].requests
                action()
                yield replace(result, note=f"{proxies[0].requests - before} sends")
