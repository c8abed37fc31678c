"""Reserve, pay, confirm. No row is locked while the bank is thinking."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Q

from django_distlock import InsufficientStock, ReservationEnded
from django_distlock.models import Reservation
from shop import bank
from shop.cart import locked_cart, reserve, summary
from shop.models import Line, Order, Payment, Product, Wallet

State = Payment.State


class CartChanged(Exception):
    """The cart is no longer what the shopper was looking at."""


@transaction.atomic
def pay_from_wallet(wallet: Wallet, seen: str) -> Payment:
    """Nothing here is slow, so it is one transaction, which a refusal undoes."""
    payment = _check_out(wallet, seen, by_card=False)
    _settle(payment, State.PAID)
    return payment


def pay_by_card(wallet: Wallet, seen: str, card: str) -> Payment:
    payment = _check_out(wallet, seen, by_card=True)
    # With no answer, the card may have been charged. So the payment stays pending.
    with suppress(TimeoutError):
        hear_from_the_bank(payment, bank.charge(card, payment.reference))
    return payment


def buy_now(wallet: Wallet, product: Product, quantity: int, price: Decimal) -> Order:
    """Pay from the wallet, past the cart, if the price is still what the buyer saw."""
    # On MySQL a new payment takes a shared lock on its wallet, so two purchases by one
    # shopper would deadlock. Her cart's lock has them take turns.
    with locked_cart(wallet) as cart:
        as_seen = Q(price=price)
        reservation = product.reserve_stock(quantity, where=as_seen, note=str(cart))
        product.price = price
        line = Line(product=product, quantity=quantity)
        payment = _new_payment(wallet, [line], reservation, by_card=False)
        _settle(payment, State.PAID)
    order: Order = Order.objects.get(payment=payment)
    return order


def _check_out(wallet: Wallet, seen: str, by_card: bool) -> Payment:
    """Move the cart into a payment, if it is as the shopper saw it."""
    with locked_cart(wallet) as cart:
        lines = list(cart.lines.select_related("product"))
        if not lines or summary(lines) != seen:
            raise CartChanged
        # If the goods are gone, this raises before any money moves. Otherwise they
        # now wait for as long as it takes to learn the outcome.
        reserve(cart, {line.product.pk: line.quantity for line in lines}, ttl=None)
        payment = _new_payment(wallet, lines, cart.reservation, by_card)
        cart.lines.all().delete()
        cart.reservation = None
        cart.save()
    return payment


def _new_payment(
    wallet: Wallet, lines: Collection[Line], reservation: Reservation, by_card: bool
) -> Payment:
    total = sum(line.total for line in lines)
    payment = Payment.objects.create(wallet=wallet, total=total, by_card=by_card)
    Order.objects.bulk_create(
        Order(
            payment=payment,
            wallet=wallet,
            product=line.product,
            name=line.product.name,
            price=line.product.price,
            quantity=line.quantity,
            reservation=reservation,
        )
        for line in lines
    )
    return payment


def hear_from_the_bank(payment: Payment, outcome: str) -> None:
    """Only the first call counts, so anyone who knows the outcome may make it."""
    try:
        _settle(payment, outcome)
    except ReservationEnded:  # Staff have cancelled it, or a stocktaking has.
        bank.refund(payment.reference)
        _settle(payment, State.REFUNDED)


@transaction.atomic
def _settle(payment: Any, outcome: str) -> None:
    pending = Payment.objects.filter(pk=payment.pk, state=State.PENDING)
    if outcome != State.PENDING and pending.update(state=outcome):
        if outcome == State.PAID:
            _sell(payment)
        elif outcome != State.REFUNDED:  # Those goods are gone.
            _give_back(payment)
    payment.refresh_from_db()


def _reservations(payment: Any) -> set[Reservation]:
    orders = payment.orders.select_related("reservation")
    return {order.reservation for order in orders}


def _sell(payment: Any) -> None:
    for reservation in _reservations(payment):
        if reservation is None:
            raise ReservationEnded("It has ended, and been pruned since.")
        reservation.confirm(note=str(payment))
    if not payment.total:
        return
    payer = payment.wallet
    if payment.by_card:  # The bank's overdraft is what it owes the shop.
        payer = Wallet.of_the("bank", credit_limit=10**12)
    shares = {
        payer: -payment.total,
        Wallet.of_the("seller"): payment.total - payment.fee,
        Wallet.of_the("platform"): payment.fee,
    }
    Wallet.transfer_many(shares, key=payment.reference, note=str(payment))


def _give_back(payment: Any) -> None:
    """Put the goods back into the cart for another try, unless she has a new cart."""
    with locked_cart(payment.wallet) as cart:
        for reservation in filter(None, _reservations(payment)):
            if cart.lines.exists():
                reservation.cancel()
                continue
            orders = payment.orders.filter(reservation=reservation)
            orders = orders.exclude(product=None)
            wanted = dict(orders.values_list("product", "quantity"))
            cart.reservation = reservation
            with suppress(InsufficientStock):  # Staff may have cancelled it meanwhile.
                reserve(cart, wanted, settings.CART_TTL)
            for pk, quantity in wanted.items():
                cart.lines.create(product_id=pk, quantity=quantity)
            cart.save()
