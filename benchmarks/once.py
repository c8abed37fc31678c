"""Keyed tasks and scheduled jobs, on PostgreSQL with its own locks."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from decimal import Decimal
from functools import partial

from asgiref.sync import async_to_sync
from django.db import connection, transaction

from benchmarks.harness import Action, Result, alone, on
from django_distlock import exactly_once, no_overlap, once
from django_distlock.models.tables import StoredResponse
from tests.app.models import Tally
from tests.support.proxy import Proxy
from tests.support.sites import site

BATCH = 50


def work(key: int = 0) -> None:
    Tally.objects.filter(pk=1).update(value=key)


async def async_work() -> None:
    await Tally.objects.filter(pk=1).aupdate(value=0)


def in_one_loop(title: str, function: Callable[[], Awaitable[object]]) -> Result:
    """Time calls in batches, so that starting an event loop hardly counts."""

    async def batch() -> None:
        for _ in range(BATCH):
            await function()

    costs = alone(title, async_to_sync(batch)).ours
    return Result(title, [cost / BATCH for cost in costs])


def _due_by_cron() -> Action:
    """Return a call that is due each time, since it has a name of its own."""
    job = once("cron:{key}", cron="* * * * *")(work)
    keys = itertools.count()
    return lambda: job(next(keys))


def tasks() -> Iterator[Result]:
    """A task that makes one UPDATE, on PostgreSQL"""
    keyed = exactly_once("task:{key}")(work)
    listed = exactly_once("task:{key}")(lambda key, items: work(key))
    many = [{"id": number, "price": Decimal("1.50")} for number in range(1000)]
    keys = itertools.count(1)
    actions: dict[str, Action] = {
        "in atomic()": transaction.atomic(work),
        "@exactly_once, first": lambda: keyed(next(keys)),
        "@exactly_once, repeat": partial(keyed, 0),
        "@exactly_once, a list of 1,000": lambda: listed(next(keys), many),
        "@no_overlap": no_overlap("sync")(work),
        "@once, due": once("often", per=1e-6)(work),
        "@once, not due": once("seldom", per="1d")(work),
        "@once with cron, due": _due_by_cron(),
        "@once with cron, not due": once("yearly", cron="@yearly")(work),
    }
    with on("postgresql") as store:
        results = [alone(title, action) for title, action in actions.items()]
        with Proxy(store.server.port) as proxy:
            with site(
                store.database | {"PORT": proxy.port}, {"default": store.entry()}
            ):
                for result, action in zip(results, actions.values(), strict=True):
                    sends = min(_sends(proxy, action) for _ in range(5))
                    yield replace(result, note=f"{sends} round trips")
        for title, decorator in (
            ("async, with no decorator", lambda function: function),
            ("async @no_overlap", no_overlap("sync")),
            ("async @once, due", once("often", per=1e-6)),
            ("async @once, not due", once("seldom", per="1d")),
        ):
            yield in_one_loop(title, decorator(async_work))
        table = StoredResponse._meta.db_table
        with connection.cursor() as cursor:
            cursor.execute(f"TRUNCATE {table}")
            for count in 100, 1_000_000:
                cursor.execute(
                    f"INSERT INTO {table} (id, fingerprint, expires, status, headers)"
                    " SELECT md5(n::text), '', 9e18, 200, '[]'"
                    f" FROM generate_series(1, {count}) AS n ON CONFLICT DO NOTHING"
                )
                yield alone(f"@exactly_once, repeat among {count:,}", partial(keyed, 0))
            cursor.execute(f"TRUNCATE {table}")


def _sends(proxy: Proxy, action: Action) -> int:
    before = proxy.requests
    action()
    return int(proxy.requests - before)
