"""Stock and money: long checkouts of one product, and keyed, journalled transfers."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import uuid4

from django.db import connection, models, transaction
from django.db.models import F
from django.utils import timezone

from benchmarks.harness import Action, Result, compare, cost, crowd, in_turns
from django_distlock.models import BalanceMixin, JournalEntry, Reservation, StockMixin
from django_distlock.models.tables.counters import ReservedAmount, UsedKey
from tests.support.servers import MySQL, PostgreSQL, running
from tests.support.sites import migrate_once, site

BUYERS, WORK, SECONDS, PLENTY = 16, 0.010, 1.0, 10**9
CENT = Decimal("0.01")


class Product(StockMixin):
    pass


class Wallet(BalanceMixin):
    balance_journal = True


class PlainProduct(models.Model):
    stock: Any = models.PositiveBigIntegerField()


class PlainWallet(models.Model):
    balance: Any = models.DecimalField(max_digits=15, decimal_places=2)


class PlainEntry(models.Model):
    wallet: Any = models.ForeignKey(PlainWallet, models.CASCADE, db_index=False)
    amount: Any = models.DecimalField(max_digits=15, decimal_places=2)
    value: Any = models.DecimalField(max_digits=15, decimal_places=2)
    at: Any = models.DateTimeField(default=timezone.now)
    key: Any = models.CharField(max_length=255)

    class Meta:
        indexes = (models.Index(fields=["wallet", "id"]),)
        constraints = (models.UniqueConstraint("key", "wallet", name="entry_once"),)


@contextmanager
def shop_on(server: Any, syncing: bool = False) -> Iterator[str]:
    """Fill a database with a product and two wallets, and yield its description."""
    with site(running(server, *server.DURABLE if syncing else ()).database, {}):
        migrate_once()
        for model in Product, PlainProduct:
            model.objects.get_or_create(pk=1, defaults={"stock": PLENTY})
        for pk in 1, 2:
            for wallets in Wallet.objects, PlainWallet.objects:
                wallets.get_or_create(pk=pk, defaults={"balance": PLENTY})
        yield f"{connection.display_name}, syncing {'on' if syncing else 'off'}"


def reserve_and_confirm(work: float = WORK) -> None:
    reservation = Product(pk=1).reserve_stock()
    with transaction.atomic():
        reservation.confirm()
        time.sleep(work)


def select_for_update() -> None:
    with transaction.atomic():
        product = PlainProduct.objects.select_for_update().get(pk=1)
        product.stock -= 1
        product.save(update_fields=["stock"])
        time.sleep(WORK)


def transfer() -> None:
    Wallet.transfer_many({1: -CENT, 2: CENT}, key=uuid4().hex)


def transfer_with_the_orm() -> None:
    key = uuid4().hex
    with transaction.atomic():
        wallets = PlainWallet.objects.select_for_update().filter(pk__in=[1, 2])
        source, target = wallets.order_by("pk")
        if PlainEntry.objects.filter(key=key).exists() or source.balance < CENT:
            return
        entries = []
        for wallet, amount in (source, -CENT), (target, CENT):
            wallet.balance += amount
            wallet.save(update_fields=["balance"])
            entries.append(
                PlainEntry(wallet=wallet, amount=amount, value=wallet.balance, key=key)
            )
        PlainEntry.objects.bulk_create(entries)


def keep_buying(action: Action, start: float) -> tuple[int, float]:
    """Return how many sales were begun in time, and when the last one ended."""
    time.sleep(max(0, start - time.monotonic()))
    sales = 0
    while time.monotonic() < start + SECONDS:
        action()
        sales += 1
    return sales, time.monotonic() - start


def per_sale(run: Callable[..., list[Any]], action: Action) -> float:
    results = run(partial(keep_buying, action, time.monotonic() + 0.1))
    return float(max(took for _, took in results) / sum(sales for sales, _ in results))


def checkouts() -> Iterator[Result]:
    """Time for each sale of one product: 16 processes, 10 ms in each transaction"""
    for server in PostgreSQL, MySQL:
        for syncing in False, True:
            with shop_on(server, syncing) as title, crowd(BUYERS) as run:
                run(reserve_and_confirm)  # They connect, and import this module.
                ours, theirs = in_turns(
                    partial(per_sale, run, reserve_and_confirm),
                    partial(per_sale, run, select_for_update),
                    rounds=3,
                )
            yield Result(title, ours, "select_for_update", theirs)


def transfers() -> Iterator[Result]:
    """A transfer that has a key and a journal"""
    for server in PostgreSQL, MySQL:
        for syncing in False, True:
            with shop_on(server, syncing) as title:
                yield compare(title, transfer, "the ORM", transfer_with_the_orm)


def fill(schema: str, size: int) -> None:
    """Copy the app's tables into a schema, with so many rows. A tenth are held."""
    tables = [
        model._meta.db_table
        for model in (Reservation, ReservedAmount, JournalEntry, UsedKey)
    ]
    reservations, reserved, entries, keys = tables
    numbers = f"FROM generate_series(1, {size}) AS n"
    run_sql(
        f"CREATE SCHEMA {schema}",
        f"SET search_path = {schema}, public",
        *(f"CREATE TABLE {name} (LIKE public.{name} INCLUDING ALL)" for name in tables),
        f"INSERT INTO {reservations} (counter, key, note, state, reserved, outcome,"
        " currency, created, expires) SELECT 'benchmarks.product.stock', n, '',"
        " CASE n % 10 WHEN 0 THEN 'held' ELSE 'confirmed' END, '{\"1\": \"1\"}',"
        f" '', '', n, n {numbers}",
        f"INSERT INTO {reserved} (reservation_id, counter, object_id, amount, expires)"
        f" SELECT id, counter, 1, 1, expires FROM {reservations} WHERE state = 'held'",
        f"INSERT INTO {entries} (counter, object_id, amount, value, at, note) SELECT"
        f" 'benchmarks.wallet.balance', 1 + n % 2, 1, n, now(), '' {numbers}",
        f"INSERT INTO {keys} (id, fingerprint) SELECT md5(n::text), '' {numbers}"
        " ORDER BY 1",
        f"VACUUM ANALYZE {', '.join(tables)}",
    )


def run_sql(*statements: str) -> None:
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)


def cost_in(schema: str, action: Action) -> float:
    run_sql(f"SET search_path = {schema}, public")
    return cost(action)


def sale_from_a_backlog() -> None:
    with transaction.atomic():
        Product.objects.filter(pk=1).update(stock=F("stock") - F("stock"))
        Product(pk=1).take_stock()
        transaction.set_rollback(True)


def large_tables() -> Iterator[Result]:
    """PostgreSQL with a million reservations, entries and keys, against a thousand"""
    actions: dict[str, Action] = {
        "reserve and confirm": partial(reserve_and_confirm, 0),
        "keyed, journalled transfer": transfer,
        "a sale when a tenth have expired": sale_from_a_backlog,
    }
    for syncing in False, True:
        with shop_on(PostgreSQL, syncing) as title:
            fill("million", 10**6)
            fill("thousand", 10**3)
            run_sql("CHECKPOINT")
            for name, action in actions.items():
                million, thousand = in_turns(
                    partial(cost_in, "million", action),
                    partial(cost_in, "thousand", action),
                    rounds=11,
                )
                yield Result(name, million, "a thousand", thousand, title)
            run_sql("DROP SCHEMA million, thousand CASCADE")
