"""A cart that can be edited. One reservation holds all of it, and follows each edit."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from django.conf import settings

from django_distlock import InsufficientStock, ReservationEnded
from shop.models import Cart, Line, Product, Wallet


def locked_cart(wallet: Wallet) -> Any:
    """Return a block in which the shopper's other tabs wait for her cart."""
    Cart.objects.get_or_create(wallet=wallet)
    return Cart.objects.locked(wallet=wallet)


def add(wallet: Wallet, product: Product, quantity: int) -> None:
    with locked_cart(wallet) as cart:
        _edit(cart, product, _quantities(cart).get(product.pk, 0) + quantity)


def set_quantity(wallet: Wallet, product: Product, quantity: int) -> None:
    """Zero takes the product out."""
    with locked_cart(wallet) as cart:
        _edit(cart, product, quantity)


def _edit(cart: Any, product: Product, quantity: int) -> None:
    before = _quantities(cart)
    try:
        reserve(cart, before | {product.pk: quantity}, settings.CART_TTL)
    except InsufficientStock:
        # She may always want less, though her expired cart cannot be filled again yet.
        if quantity > before.get(product.pk, 0):
            raise
    if quantity:
        cart.lines.update_or_create(product=product, defaults={"quantity": quantity})
    else:
        cart.lines.filter(product=product).delete()


def reserve(cart: Any, quantities: dict[int, int], ttl: str | None) -> None:
    """Hold these totals for a locked cart, or raise ``InsufficientStock``."""
    wanted = {pk: quantity for pk, quantity in quantities.items() if quantity}
    if cart.reservation:
        with suppress(ReservationEnded):
            # Whatever else it holds has left the cart, as a deleted product has.
            totals = dict.fromkeys(cart.reservation.amounts, 0) | wanted
            cart.reservation.change(totals, ttl=ttl)
            return
    if wanted:
        cart.reservation = Product.reserve_stock_many(wanted, ttl=ttl, note=str(cart))
        cart.save()


def _quantities(cart: Any) -> dict[int, int]:
    return dict(cart.lines.values_list("product", "quantity"))


def summary(lines: Iterable[Line]) -> str:
    """Return text that changes whenever the goods or their prices do."""
    return " ".join(f"{line.product.pk}:{line.quantity}:{line.total}" for line in lines)
