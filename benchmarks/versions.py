"""What a version costs, against the same table without one and django-concurrency."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.db import transaction
from rest_framework import serializers

from benchmarks.harness import Action, Result, cost, in_turns, on
from benchmarks.models import PeerVersioned, Plain, Stocked, Versioned
from django_distlock.contrib.rest_framework import VersionedSerializerMixin

#: Given a model and a number of rows, it returns what to time.
Work = Callable[[Any, int], Action]

PLAIN = {"a plain model": Plain}
BOTH = PLAIN | {"django-concurrency": PeerVersioned}
ROUNDS = 11


def loading(model: Any, size: int) -> Action:
    return lambda: list(model.objects.all())


def creating(model: Any, size: int) -> Action:
    return lambda: model.objects.create(name="Tea")


def saving(model: Any, size: int) -> Action:
    row = model.objects.get()
    return lambda: row.save()


def saving_in_transaction(model: Any, size: int) -> Action:
    @transaction.atomic
    def edit() -> None:
        for row in model.objects.all():
            row.save()

    return edit


def bulk_creating(model: Any, size: int) -> Action:
    return lambda: model.objects.bulk_create(model(name="Tea") for _ in range(size))


def bulk_updating(model: Any, size: int) -> Action:
    rows = list(model.objects.all())
    return lambda: model.objects.bulk_update(rows, ["price"])


def serializer_for(model: Any) -> Any:
    bases: tuple[type, ...] = (serializers.ModelSerializer,)
    if model is not Plain:
        bases = (VersionedSerializerMixin, *bases)
    meta = type("Meta", (), {"model": model, "fields": "__all__"})
    return type("Serializer", bases, {"Meta": meta})


def listing(model: Any, size: int) -> Action:
    serializer = serializer_for(model)
    return lambda: serializer(model.objects.all(), many=True).data


def putting(model: Any, size: int) -> Action:
    serializer = serializer_for(model)

    def put() -> None:
        for row in model.objects.all():
            update = serializer(row, {"name": "Tea", "version": row.version})
            update.is_valid(raise_exception=True)
            update.save()

    return put


def saving_async(model: Any, size: int) -> Action:
    async def edit() -> None:
        async for row in model.objects.all():
            await row.asave()

    return lambda: asyncio.run(edit())


def bulk_updating_async(model: Any, size: int) -> Action:
    rows = list(model.objects.all())
    return lambda: asyncio.run(model.objects.abulk_update(rows, ["price"]))


def modifying_async(model: Any, size: int) -> Action:
    keys = list(model.objects.values_list("pk", flat=True))

    @sync_to_async
    @transaction.atomic
    def by_hand(pk: int) -> None:
        model.objects.select_for_update().get(pk=pk).save()

    async def edit() -> None:
        for pk in keys:
            if model is Plain:
                await by_hand(pk)
            else:
                await model.objects.amodify(id, pk=pk)

    return lambda: asyncio.run(edit())


def measure(
    title: str, work: Work, size: int, peers: dict[str, Any], ours: Any = Versioned
) -> Iterator[Result]:
    actions = []
    for model in ours, *peers.values():
        model.objects.all().delete()
        model.objects.bulk_create(model(name="Tea", version=1) for _ in range(size))
        actions.append(work(model, size))
        actions[-1]()
    timers = [partial(cost, action) for action in actions]
    mine, *others = in_turns(*timers, rounds=ROUNDS)
    for peer, theirs in zip(peers, others, strict=True):
        yield Result(title.format(size), mine, peer, theirs)


def versioned_rows() -> Iterator[Result]:
    """Versioned rows on PostgreSQL"""
    with on("postgresql"):
        for size in 100, 1000:
            yield from measure("Load {:,} rows", loading, size, BOTH)
        yield from measure("create()", creating, 0, BOTH)
        yield from measure("save()", saving, 1, BOTH)
        yield from measure("Save {} in atomic()", saving_in_transaction, 10, BOTH)
        for title, work, size in (
            ("Load {:,} rows with a stock", loading, 100),
            ("create() with a stock", creating, 0),
            ("save() with a stock", saving, 1),
        ):
            yield from measure(title, work, size, PLAIN, Stocked)


def versioned_batches() -> Iterator[Result]:
    """Many versioned rows on PostgreSQL, through each interface"""
    with on("postgresql"):
        for title, work, usual in (
            ("bulk_create() of {:,}", bulk_creating, 100),
            ("bulk_update() of {:,}", bulk_updating, 100),
            ("A serializer lists {:,}", listing, 100),
            ("A serializer updates {:,}", putting, 10),
            ("asave() of {:,}", saving_async, 10),
            ("abulk_update() of {:,}", bulk_updating_async, 100),
            ("amodify() of {:,}", modifying_async, 10),
        ):
            for size in usual, 10 * usual:
                yield from measure(title, work, size, PLAIN)
