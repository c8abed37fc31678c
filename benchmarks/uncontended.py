"""One caller, taking and releasing."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import redis.asyncio
from django.db import transaction

from benchmarks import peers
from benchmarks.harness import (
    Action,
    Result,
    compare,
    cost,
    crowd,
    entering,
    in_turns,
    on,
)
from django_distlock import atomic_lock, lock
from tests.app.models import Tally

STORES = "redis", "redlock", "postgresql", "mysql", "zookeeper", "etcd"


def locks() -> Iterator[Result]:
    """Uncontended ``with lock(name)``"""
    numbers = itertools.count()
    for name in STORES:
        with on(name) as store:
            for peer, maker in peers.for_store(store):
                for title, next_name in (
                    ("one name", lambda: "a"),
                    ("new names", lambda: f"n{next(numbers)}"),
                ):
                    yield compare(
                        f"{name}, {title}",
                        _taking(lock, next_name),
                        peer,
                        _taking(maker(), next_name),
                    )


def _taking(make: peers.Make, name: Callable[[], str]) -> Callable[[], None]:
    def action() -> None:
        with make(name()):
            pass

    return action


def add_one(pk: int) -> None:
    tally = Tally.objects.get(pk=pk)
    tally.value += 1
    tally.save()


def transactions() -> Iterator[Result]:
    """``atomic_lock`` around a read and a write"""

    def work() -> None:
        add_one(pk)

    ours = entering(lambda: atomic_lock("a"), work)
    with on("redis") as store:
        pk, theirs = Tally.objects.create().pk, peers.django_redis(store.server.url)
        yield compare(
            "redis",
            ours,
            "django-redis around atomic()",
            entering(lambda: theirs("a"), entering(transaction.atomic, work)),
        )
    with on("postgresql"):
        for title, options in ("", {}), (", timeout", {"timeout": 20}):
            rival = entering(partial(peers.pglock(xact=True, **options), "a"), work)
            yield compare("postgresql", ours, f"django-pglock, xact{title}", rival)


def fences() -> Iterator[Result]:
    """A read and a write in autocommit, with the fence and without"""

    def work() -> None:
        add_one(pk)

    def with_no_fence() -> None:
        with lock("a").acquire():  # A handle is not fenced.
            work()

    for name, database in (
        ("redis", "postgresql"),
        ("redis+mysql", "mysql"),
        ("sqlite", "sqlite"),
    ):
        with on(name):
            pk = Tally.objects.create().pk
            fenced = entering(lambda: lock("a"), work)
            yield compare(database, fenced, "a handle", with_no_fence)


def asynchronous() -> Iterator[Result]:
    """``async with lock(name)`` on Redis"""

    async def take(make: peers.Make, name: str, times: int) -> None:
        for _ in range(times):
            async with make(name):
                pass

    def running(make: peers.Make, tasks: int, times: int) -> Callable[[], Any]:
        async def main() -> None:
            await asyncio.gather(*(take(make, f"n{n}", times) for n in range(tasks)))

        return lambda: loop.run_until_complete(main())

    loop = asyncio.new_event_loop()
    with on("redis") as store:
        client = redis.asyncio.Redis.from_url(store.server.url, max_connections=2000)
        for title, size in ("100 in a row", (1, 100)), ("1,000 tasks", (1000, 1)):
            theirs = running(lambda name: client.lock(name, timeout=15), *size)
            yield compare(title, running(lock, *size), "redis-py", theirs)
        loop.run_until_complete(client.aclose())
    loop.close()


def bystanders() -> Iterator[Result]:
    """A query outside any lock, in a process that has run a block"""

    def query() -> None:
        Tally.objects.get(pk=pk)

    def in_transaction() -> None:
        with transaction.atomic():
            query()

    def timing(process: Callable[..., list[Any]], action: Action) -> Callable[[], Any]:
        return lambda: process(partial(cost, action))[0]

    with on("sqlite"), crowd(1) as with_hooks, crowd(1) as without:
        pk = Tally.objects.create().pk
        with_hooks(entering(lambda: lock("a")))
        for title, action in ("A query", query), ("In atomic()", in_transaction):
            ours, theirs = in_turns(timing(with_hooks, action), timing(without, action))
            yield Result(title, ours, "before the first block", theirs)
