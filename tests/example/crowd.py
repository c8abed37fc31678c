"""Shoppers with two tabs each use the shop at once. Run it in the shop's ``shell``."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.db.models import Sum
from django.test import override_settings

from django_distlock import ReservationEnded
from django_distlock.models import Reservation
from shop import bank, cart, checkout
from shop.models import Charge, Line, Order, Payment, Product, Wallet
from shop.views import REFUSALS

STOCK = 60
MONEY = 1000
SHOPPERS = 3


def step(dice, wallet, products):
    for product in dice.sample(products, 2):
        cart.add(wallet, product, dice.randrange(1, 3))
    seen = cart.summary(Line.objects.filter(cart__wallet=wallet))
    action = dice.choice(["wallet", "now", "now", "remove", "cancel", *bank.CARDS])
    if action == "wallet":
        checkout.pay_from_wallet(wallet, seen)
    elif action == "now":
        checkout.buy_now(wallet, product, 1, product.price)
    elif action == "remove":
        cart.set_quantity(wallet, product, 0)
    elif action == "cancel":  # As staff may, during a payment.
        for reservation in Reservation.objects.filter(state="held")[:1]:
            with suppress(ReservationEnded):
                reservation.cancel()
    else:
        checkout.pay_by_card(wallet, seen, action)
    ask_about(Payment.objects.filter(wallet=wallet))


def ask_about(payments):
    for payment in payments.filter(state="pending"):
        checkout.hear_from_the_bank(payment, bank.outcome(payment.reference))


def shop(seed, steps):
    dice = random.Random(seed)
    try:
        wallet = Wallet.objects.get(owner__username=f"shopper {seed % SHOPPERS}")
        products = list(Product.objects.order_by("pk"))
        for _ in range(steps):
            with suppress(*REFUSALS):
                step(dice, wallet, products)
    finally:
        connection.close()


@override_settings(BANK_DELAY=0)
def run(steps):
    for number in range(SHOPPERS):
        Wallet.of(User.objects.create(username=f"shopper {number}"), balance=MONEY)
        Product.objects.create(name=number, stock=STOCK * steps)
    tabs = 2 * SHOPPERS
    with ThreadPoolExecutor(tabs) as pool:
        list(pool.map(shop, range(tabs), [steps] * tabs))
    ask_about(Payment.objects.all())

    paid = Payment.objects.filter(state="paid")
    assert paid
    for product in Product.objects.all():
        orders = Order.objects.filter(product=product, payment__in=paid)
        sold = sum(order.quantity for order in orders)
        on_hand = product.available_stock() + product.reserved_stock()
        assert on_hand + sold == STOCK * steps
    earned = Wallet.of_the("seller").balance + Wallet.of_the("platform").balance
    assert earned == sum(payment.total for payment in paid)
    assert Wallet.objects.aggregate(n=Sum("balance"))["n"] == SHOPPERS * MONEY
    charged = {charge.reference for charge in Charge.objects.filter(outcome="paid")}
    assert charged == {payment.reference for payment in paid if payment.by_card}
    call_command("distlock_audit")
