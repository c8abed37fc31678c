"""Models: one hot PostgreSQL row, and many rows at once."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from concurrency.exceptions import RecordModifiedError
from django.db import transaction
from django.db.models import F

from benchmarks.harness import Action, Result, alone, crowd, entering, in_turns, on
from benchmarks.models import PeerItem
from tests.app.models import Item

WORKERS, SECONDS, PLENTY = 8, 1.0, 10**9


def take_stock() -> None:
    Item(pk=1).take_stock()


def update_with_f() -> None:
    PeerItem.objects.filter(pk=1, stock__gte=1).update(stock=F("stock") - 1)


def select_for_update() -> None:
    with transaction.atomic():
        row = PeerItem.objects.select_for_update().get(pk=1)
        PeerItem.objects.filter(pk=1).update(stock=row.stock - 1)


def sell(row: Any) -> None:
    row.stock -= 1


def modify() -> None:
    Item.objects.modify(sell, pk=1, strategy="optimistic")


def concurrency_with_retry() -> None:
    for _ in range(10_000):
        sell(row := PeerItem.objects.get(pk=1))
        try:
            return row.save()
        except RecordModifiedError:
            continue
    raise TimeoutError


def keep_selling(action: Action, start: float) -> int:
    time.sleep(max(0, start - time.monotonic()))
    sales = 0
    while time.monotonic() < start + SECONDS:
        action()
        sales += 1
    return sales


def hot_row() -> Iterator[Result]:
    """Time for each sale of one PostgreSQL row, with eight processes"""

    def per_sale(action: Action) -> float:
        return SECONDS / int(
            sum(run(partial(keep_selling, action, time.monotonic() + 0.1)))
        )

    with on("postgresql"), crowd(WORKERS) as run:
        for model in Item, PeerItem:
            model.objects.all().delete()
            model.objects.create(pk=1, stock=PLENTY)
        for ours, peer, theirs in (
            (take_stock, "select_for_update", select_for_update),
            (take_stock, "update(F())", update_with_f),
            (modify, "django-concurrency, retried", concurrency_with_retry),
        ):
            mine, other = in_turns(
                partial(per_sale, ours), partial(per_sale, theirs), rounds=5
            )
            title = "optimistic modify" if ours is modify else "take_stock"
            yield Result(title, mine, peer, other)


def interfaces() -> Iterator[Result]:
    """Models on PostgreSQL, with locks on Redis"""
    with on("redis"):
        Item.objects.all().delete()
        Item.objects.bulk_create(Item(pk=n, stock=PLENTY) for n in range(1, 10_001))
        for strategy in "pessimistic", "optimistic", "default":
            one = partial(Item.objects.locked, pk=1, strategy=strategy)
            yield alone(f"locked(), {strategy}", entering(one))
        yield alone("locked_all(), 10,000 rows", entering(Item.objects.locked_all))
        for size in 10, 1000, 10_000:
            basket = dict.fromkeys(range(1, size + 1), 1)
            yield alone(
                f"take_stock_many(), {size:,}", partial(Item.take_stock_many, basket)
            )
        Item.objects.all().delete()
