"""Ways to sell one unit. Each returns whether there was one to sell."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from functools import partial

from django.db import transaction

from django_distlock import InsufficientStock, atomic_lock
from shop.models import Order, Product

#: Seconds between looking at the stock and writing it, as pricing would take.
THINKING = 0.001
#: The share of payments that fail, after their unit was reserved.
DECLINED = 0.1

Way = Callable[[int], bool]


def with_no_lock(pk: int) -> bool:
    product = Product.objects.get(pk=pk)
    if not product.stock:
        return False
    time.sleep(THINKING)
    with transaction.atomic():
        Product.objects.filter(pk=pk).update(stock=product.stock - 1)
        Order.objects.create(product=product)
    return True


def with_atomic_lock(backend: str, pk: int) -> bool:
    with atomic_lock(f"product:{pk}", backend=backend):
        return with_no_lock(pk)


def with_modify(strategy: str, pk: int) -> bool:
    def sell(product: Product) -> None:
        if not product.stock:
            raise InsufficientStock
        time.sleep(THINKING)
        product.stock -= 1
        Order.objects.create(product=product)

    try:
        Product.objects.modify(sell, pk=pk, strategy=strategy)
    except InsufficientStock:
        return False
    return True


def with_take_stock(pk: int) -> bool:
    product = Product.objects.get(pk=pk)
    time.sleep(THINKING)
    try:
        with transaction.atomic():
            product.take_stock()
            Order.objects.create(product=product)
    except InsufficientStock:
        return False
    return True


def with_a_reservation(pk: int) -> bool:
    try:
        reservation = Product.objects.get(pk=pk).reserve_stock()
    except InsufficientStock:
        return False
    time.sleep(THINKING)
    if random.random() < DECLINED:
        reservation.cancel()  # The unit goes back, for whoever is next.
        return True
    with transaction.atomic():
        if reservation.confirm():
            Order.objects.create(product_id=pk, reservation=reservation)
    return True


def safe_ways(backend: str) -> dict[str, Way]:
    return {
        f"atomic_lock on {backend}": partial(with_atomic_lock, backend),
        "modify, pessimistic": partial(with_modify, "pessimistic"),
        "modify, optimistic": partial(with_modify, "optimistic"),
        f"modify, queued on {backend}": partial(with_modify, backend),
        "take_stock": with_take_stock,
        "reserve, pay, confirm": with_a_reservation,
    }
