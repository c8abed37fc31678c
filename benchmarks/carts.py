"""Carts, stocktakings and their upkeep, against what one would write with the ORM."""

from __future__ import annotations

import asyncio
import time
import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from io import StringIO
from itertools import cycle
from typing import Any

from asgiref.sync import sync_to_async
from django.core.management import call_command
from django.db import connection, connections, models, transaction
from django.db.models import F, Sum
from django.utils import timezone

from benchmarks.harness import Action, Result, compare, in_turns
from benchmarks.shop import PLENTY, PlainProduct, Product, Wallet, run_sql, shop_on
from django_distlock import testing
from django_distlock.models import JournalEntry, Reservation
from tests.support.counters import numbers
from tests.support.servers import MySQL, PostgreSQL

#: A usual number of rows in a cart, and ten times that.
SIZES = 3, 30
TTL = timedelta(minutes=15)


class PlainCart(models.Model):
    state: Any = models.CharField(max_length=10, default="held")
    expires: Any = models.DateTimeField(db_index=True)


class PlainLine(models.Model):
    cart: Any = models.ForeignKey(PlainCart, models.CASCADE)
    product: Any = models.ForeignKey(PlainProduct, models.CASCADE)
    quantity: Any = models.PositiveIntegerField()


def lock_products(pks: Any) -> list[PlainProduct]:
    products = PlainProduct.objects.select_for_update().filter(pk__in=list(pks))
    return list(products.order_by("pk"))


def store(rows: list[Any], field: str) -> None:
    """Write some rows in whichever way is quicker for their number."""
    if len(rows) == 1:
        rows[0].save(update_fields=[field])
    else:
        type(rows[0]).objects.bulk_update(rows, [field])


@transaction.atomic
def reserve_by_hand(wanted: Mapping[int, int]) -> PlainCart:
    products = lock_products(wanted)
    for product in products:
        product.stock -= wanted[product.pk]
    store(products, "stock")
    cart = PlainCart.objects.create(expires=timezone.now() + TTL)
    lines = [PlainLine(cart=cart, product_id=pk, quantity=wanted[pk]) for pk in wanted]
    PlainLine.objects.bulk_create(lines)
    return cart


def lock_cart(cart: PlainCart) -> PlainCart:
    held = PlainCart.objects.filter(state="held", expires__gt=timezone.now())
    return held.select_for_update().get(pk=cart.pk)


@transaction.atomic
def edit_by_hand(cart: PlainCart, totals: Mapping[int, int]) -> None:
    products = lock_products(totals)
    lines = PlainLine.objects.filter(cart=lock_cart(cart), product__in=list(totals))
    by_product = {line.product_id: line for line in lines}  # type: ignore[attr-defined]
    for product in products:
        line = by_product[product.pk]
        product.stock -= totals[product.pk] - line.quantity
        line.quantity = totals[product.pk]
    store(products, "stock")
    store(list(by_product.values()), "quantity")


@transaction.atomic
def confirm_by_hand(cart: PlainCart) -> None:
    cart = lock_cart(cart)
    cart.state = "confirmed"
    cart.save(update_fields=["state"])
    PlainLine.objects.filter(cart=cart).delete()


@transaction.atomic
def count_by_hand(on_hand: Mapping[int, int]) -> None:
    products = lock_products(on_hand)
    lines = PlainLine.objects.filter(product__in=list(on_hand))
    held = dict(lines.values_list("product").annotate(Sum("quantity")))
    for product in products:
        product.stock = on_hand[product.pk] - held.get(product.pk, 0)
    store(products, "stock")


@transaction.atomic
def sweep_by_hand() -> None:
    late = PlainCart.objects.filter(state="held", expires__lt=timezone.now() + TTL)
    lines = PlainLine.objects.filter(cart__in=late)
    lock_products(lines.values_list("product", flat=True).distinct())
    list(late.select_for_update().values_list("pk"))
    for pk, quantity in lines.values_list("product").annotate(Sum("quantity")):
        PlainProduct.objects.filter(pk=pk).update(stock=F("stock") + quantity)
    lines.delete()
    late.update(state="expired")


def stock_the_shelves() -> None:
    for pk in range(1, max(SIZES) + 1):
        for model in Product, PlainProduct:
            model.objects.get_or_create(pk=pk, defaults={"stock": PLENTY})


def basket(size: int, quantity: int = 1) -> dict[int, int]:
    return {pk: quantity + pk % 3 for pk in range(1, size + 1)}


def alternating(call: Callable[[Any], Any], size: int, least: int = 1) -> Action:
    """Return an action that never repeats the last one's numbers."""
    baskets = cycle([basket(size, least + 1), basket(size, least)])
    return lambda: call(next(baskets))


def carts() -> Iterator[Result]:
    """A cart's calls, against ``select_for_update`` on tables of carts and lines"""
    for server in PostgreSQL, MySQL:
        with shop_on(server):
            stock_the_shelves()
            for size in SIZES:
                yield from _cart_calls(size)


def _cart_calls(size: int) -> Iterator[Result]:
    def row(what: str, ours: Action, theirs: Action) -> Result:
        title = f"{connection.display_name}, {what}"
        return compare(title, ours, "by hand", theirs)

    wanted = basket(size)
    cart = Product.reserve_stock_many(wanted)
    plain_cart = reserve_by_hand(wanted)
    for edited in 1, size:
        yield row(
            f"change {edited} of {size} rows",
            alternating(cart.change, edited),
            alternating(partial(edit_by_hand, plain_cart), edited),
        )
    yield row(
        f"reserve and confirm {size} rows",
        lambda: Product.reserve_stock_many(wanted).confirm(),
        lambda: confirm_by_hand(reserve_by_hand(wanted)),
    )
    yield row(
        f"set {size} rows on hand",
        alternating(Product.set_stock_many, size, PLENTY),
        alternating(count_by_hand, size, PLENTY),
    )
    cart.confirm()
    confirm_by_hand(plain_cart)


def async_carts() -> Iterator[Result]:
    """The async twins on PostgreSQL, against ``sync_to_async()`` of the same by hand"""

    def awaiting(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: loop.run_until_complete(call(*args))

    async def buy() -> None:
        reservation = await Product(pk=1).areserve_stock()
        await reservation.aconfirm()

    async def buy_by_hand() -> None:
        cart = await sync_to_async(reserve_by_hand)(basket(1))
        await sync_to_async(confirm_by_hand)(cart)

    loop = asyncio.new_event_loop()
    with shop_on(PostgreSQL):
        stock_the_shelves()
        close = awaiting(sync_to_async(_forget_connection))
        close()  # The thread may still have one to another section's database.
        title = "reserve and confirm one row"
        yield compare(title, awaiting(buy), "by hand", awaiting(buy_by_hand))
        for size in SIZES:
            cart = Product.reserve_stock_many(basket(size))
            edit = sync_to_async(partial(edit_by_hand, reserve_by_hand(basket(size))))
            yield compare(
                f"change {size} rows",
                alternating(awaiting(cart.achange), size),
                "by hand",
                alternating(awaiting(edit), size),
            )
            yield compare(
                f"set {size} rows on hand",
                alternating(awaiting(Product.aset_stock_many), size, PLENTY),
                "by hand",
                alternating(awaiting(sync_to_async(count_by_hand)), size, PLENTY),
            )
        close()
    loop.close()


def _forget_connection() -> None:
    connections["default"].close()
    del connections["default"]


def timed(action: Action) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def sweep_of(count: int, reserve: Callable[[Any], Any], sweep: Action) -> float:
    for number in range(count):
        first = number % (max(SIZES) - 2) + 1
        reserve(dict.fromkeys(range(first, first + 3), 1))
    with testing.advance(TTL):
        return timed(sweep)


def audit_of(size: int) -> Iterator[Result]:
    """Give so many rows their opening entries, and then check them."""
    wallets = Wallet._meta.db_table
    entries = JournalEntry._meta.db_table
    run_sql(
        f"TRUNCATE {wallets}",
        f"TRUNCATE {entries}",
        f"INSERT INTO {wallets} (id, balance) SELECT n, n FROM {numbers(size)}",
    )
    title = f"{connection.display_name}, {size:,} rows"
    audit = partial(call_command, "distlock_audit", Wallet._meta.label)
    tracemalloc.start()
    took = timed(partial(audit, reconcile="Opening value", stdout=StringIO()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    note = f"{peak / 1e6:.1f} MB at most"
    yield Result(f"{title}, distlock_audit --reconcile", [took], note=note)
    yield Result(f"{title}, distlock_audit", [timed(partial(audit, stdout=StringIO()))])
    run_sql(f"TRUNCATE {wallets}", f"TRUNCATE {entries}")


def upkeep() -> Iterator[Result]:
    """A sweep of expired carts that have three rows each, and the audit"""
    for server in PostgreSQL, MySQL:
        with shop_on(server):
            stock_the_shelves()
            for count in 100, 1000:
                sweep = Reservation.objects.sweep
                ours, theirs = in_turns(
                    partial(sweep_of, count, Product.reserve_stock_many, sweep),
                    partial(sweep_of, count, reserve_by_hand, sweep_by_hand),
                    rounds=3,
                )
                title = f"{connection.display_name}, sweep {count:,} carts"
                yield Result(title, ours, "by hand", theirs)
            for size in 10**5, 10**6:
                yield from audit_of(size)
