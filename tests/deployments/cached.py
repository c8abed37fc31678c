"""What a worker is asked to do beside an ORM cache. Each returns what it has found."""

import asyncio
import json
from io import StringIO

from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import F, Sum
from django.http import HttpResponse
from django.test import RequestFactory

from django_distlock import (
    atomic_lock,
    exactly_once,
    lock,
    no_overlap,
    once,
    retry_on_conflict,
)
from django_distlock.compat.caches import fresh_reads
from django_distlock.decorators import idempotent, lock_view
from django_distlock.models import Reservation
from tests.app.counter_models import Purse, Ware
from tests.app.models import Item


def behind_the_cache(sql):
    """Change rows as another process does in the moment before it tells the cache."""
    connection.ensure_connection()
    connection.connection.cursor().execute(sql)


def rows(item):
    return Item.objects.filter(pk=item.pk)


def plain(item):
    return rows(item).get().stock


def in_a_block(item):
    with lock("a"):
        return plain(item)


def in_a_transaction(item):
    with atomic_lock("a"):
        return plain(item)


def inside_atomic(item):
    with transaction.atomic(), lock("a"):
        return plain(item)


@lock("a")
def aggregated(item):
    return rows(item).aggregate(total=Sum("stock"))["total"]


@lock("a")
def refreshed(item):
    item.refresh_from_db()
    return item.stock


@async_to_sync
async def in_a_task(item):
    async with lock("a"):
        return (await rows(item).aget()).stock


@async_to_sync
async def on_another_thread(item):
    def read():
        try:
            return plain(item)
        finally:
            connection.close()

    async with lock("a"):
        return await asyncio.to_thread(read)


def in_a_locked_view(item):
    view = lock_view("a")(lambda request: HttpResponse(str(plain(item))))
    return int(view(RequestFactory().post("/")).content)


@no_overlap("a")
def in_a_job(item):
    return plain(item)


def annotated(strategy):
    def read(item):
        with rows(item).annotate(copy=F("stock")).locked(strategy=strategy) as row:
            return min(row.copy, row.stock, plain(item))

    return read


def modified(strategy):
    def read(item):
        seen = []
        rows(item).modify(lambda row: seen.append(row.stock), strategy=strategy)
        return seen[0]

    return read


STRATEGIES = "pessimistic", "optimistic", "default"
READS = {
    "before any block": plain,
    "in a block": in_a_block,
    "in atomic_lock": in_a_transaction,
    "in a block inside atomic()": inside_atomic,
    "aggregate() in a block": aggregated,
    "refresh_from_db() in a block": refreshed,
    "in an async block": in_a_task,
    "in to_thread()": on_another_thread,
    "in a locked view": in_a_locked_view,
    "in a job": in_a_job,
    **{f"locked(), {each}": annotated(each) for each in STRATEGIES},
    **{f"modify(), {each}": modified(each) for each in STRATEGIES},
    "available_stock()": Item.available_stock,
    "aavailable_stock()": async_to_sync(Item.aavailable_stock),
    "after the blocks": plain,
}


def stale_reads():
    """Return the reads that miss a change which the cache has not heard of."""
    stale = []
    for name, read in READS.items():
        item = Item.objects.create(stock=1)
        assert read(item) == plain(item) == 1
        behind_the_cache(f"UPDATE app_item SET stock = 2 WHERE id = {item.pk}")
        if read(item) != 2:
            stale.append(name)
    return stale


def retried_save():
    """From the cache's row, every try would be in conflict."""

    @retry_on_conflict
    def raise_price():
        row = rows(item).get()
        row.price += 1
        row.save()

    item = Item.objects.create()
    plain(item)
    behind_the_cache(
        f"UPDATE app_item SET price = 10, version = version + 1 WHERE id = {item.pk}"
    )
    raise_price()
    with lock("a"):
        return rows(item).get().price


def counted():
    ware = Ware.objects.create(stock=10)
    purse = Purse.objects.create(balance=10)
    found = []

    def look():
        found.append([ware.available_stock(), ware.reserved_stock()])
        found[-1].append(int(purse.available_balance()))

    look()
    reservation = ware.reserve_stock(3, key="cart")
    funds = purse.reserve_funds(4)
    look()
    reservation.change(5)
    look()
    assert [reservation.confirm(), reservation.confirm()] == [True, False]
    assert [funds.cancel(), funds.cancel()] == [True, False]
    assert [ware.take_stock(key="sale") for _ in range(3)] == [True, False, False]
    look()
    return found


def repeated():
    """Call what must run once three times, and return what has run."""
    runs = []

    @exactly_once("task")
    def task():
        runs.append("task")

    @once("daily", per="1000d")
    def daily():
        runs.append("daily")

    @idempotent
    def view(request):
        runs.append("view")
        return HttpResponse()

    for _ in range(3):
        task()
        daily()
        request = RequestFactory().post("/", headers={"Idempotency-Key": "k"})
        request.user = User(pk=1)
        view(request)
    return runs


def listed_states():
    """Return a job's outcome as operators see it, during a run and after it."""

    def state():
        out = StringIO()
        call_command("distlock_status", "--json", stdout=out)
        jobs = json.loads(out.getvalue())["jobs"]
        return next(job["outcome"] for job in jobs if job["name"] == "listed")

    @once("listed", per="1000d")
    def job():
        return state()

    return [job(), state()]


def stale_after_counting():
    """Return what a page, outside any block, shows as it was before a change."""
    ware = Ware.objects.create(stock=10)
    pages = {
        "the row": lambda: Ware.objects.get(pk=ware.pk).stock,
        "reservations": lambda: [each.amounts for each in ware.stock_reservations()],
        "states": lambda: list(Reservation.objects.values_list("state", flat=True)),
        "entries": lambda: ware.stock_entries().count(),
    }
    stale = set()

    def change(method, *args):
        for page in pages.values():
            page()
        result = method(*args)
        for name, page in pages.items():
            with fresh_reads():
                truth = page()
            if page() != truth:
                stale.add(name)
        return result

    change(ware.take_stock)
    reservation = change(ware.reserve_stock, 2)
    change(reservation.change, 3)
    change(reservation.cancel)
    change(change(ware.reserve_stock, 2).confirm)
    change(ware.set_stock, 20)
    return sorted(stale)
