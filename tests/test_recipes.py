"""The manual's recipes, as it prints them, with several callers at once."""

import hmac
import json
import random
import threading
from collections import Counter
from contextlib import suppress
from datetime import date, timedelta
from functools import partial
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection
from django.test import RequestFactory, override_settings

from django_distlock import InsufficientStock, ReservationEnded, lock, signals
from django_distlock.models import Reservation
from tests.support.locks import in_thread
from tests.test_docs import run_python

CALLERS = 4


def at_once(*jobs):
    barrier = threading.Barrier(len(jobs), timeout=60)

    def run(job):
        connection.ensure_connection()
        barrier.wait()
        return job()

    return [future.result(120) for future in [in_thread(run, job) for job in jobs]]


def repeated(job, *args):
    return at_once(*[partial(job, *args)] * CALLERS)


def expire():
    for held in Reservation.objects.filter(state="held"):
        with suppress(ReservationEnded):
            held.extend(timedelta(microseconds=1))


def levels(product):
    return product.available_stock(), product.reserved_stock()


def an_order(page, product, quantity):
    cart = page.Cart.objects.create()
    page.set_quantity(cart.pk, product.pk, quantity)
    return page.check_out(cart.pk)


def state(order):
    order.refresh_from_db()
    return order.state


def deliver(page, secret=b"secret", **event):
    body = json.dumps(event).encode()
    headers = {"Signature": hmac.new(secret, body, "sha256").hexdigest()}
    request = RequestFactory().post("/", body, "application/json", headers=headers)
    return page.payment_webhook(request).status_code


def race_tabs_of_one_cart(page):
    products = [page.Product.objects.create(stock=5) for _ in range(CALLERS)]
    cart = page.Cart.objects.create()
    for quantity in 2, 5, 1, 0, 3:
        at_once(
            *(partial(page.set_quantity, cart.pk, p.pk, quantity) for p in products)
        )
        assert {levels(product) for product in products} == {(5 - quantity, quantity)}
        if quantity == 5:
            expire()
    with pytest.raises(InsufficientStock):
        page.set_quantity(cart.pk, products[0].pk, 6)
    cart.refresh_from_db()
    assert cart.quantities == {str(product.pk): 3 for product in products}


def race_an_expired_cart_can_shrink(page):
    tea, pot = (page.Product.objects.create(stock=2) for _ in range(2))
    cart = page.Cart.objects.create()
    for product in tea, pot:
        page.set_quantity(cart.pk, product.pk, 2)
    expire()
    page.Product.take_stock_many({tea: 2, pot: 1})
    with pytest.raises(InsufficientStock):
        page.check_out(cart.pk)
    repeated(page.set_quantity, cart.pk, tea.pk, 0)
    repeated(page.set_quantity, cart.pk, pot.pk, 1)
    assert page.check_out(cart.pk).quantities == {str(pot.pk): 1}


def race_a_double_submit(page):
    tea = page.Product.objects.create(stock=9)
    cart = page.Cart.objects.create()
    repeated(page.set_quantity, cart.pk, tea.pk, 2)
    (order,) = set(repeated(page.check_out, cart.pk))
    repeated(page.payment_succeeded, order.pk)
    page.payment_failed(order.pk)
    assert (state(order), levels(tea)) == ("paid", (7, 0))
    stored = []
    repeated(page.complete, tea.reserve_stock(), lambda: stored.append(1))
    assert stored == [1]


def race_late_payments(page):
    tea = page.Product.objects.create(stock=3)
    first = an_order(page, tea, 2)
    expire()
    second = an_order(page, tea, 2)
    page.payment_failed(second.pk)
    reports = [partial(page.payment_succeeded, each.pk) for each in (first, second)]
    at_once(*reports * 2)
    assert {state(first), state(second)} == {"paid", "to refund"}
    tea.add_stock(9)
    at_once(*reports)  # What is to be refunded is not sold as well.
    assert levels(tea) == (10, 0)


def race_shoppers_expiries_and_feeds(page):
    products = [page.Product.objects.create(stock=6) for _ in range(2)]
    carts = [page.Cart.objects.create().pk for _ in range(CALLERS)]

    def shop(seed):
        dice = random.Random(seed)
        for _ in range(8):
            cart = dice.choice(carts)
            with suppress(InsufficientStock):
                for product in dice.sample(products, 2):
                    page.set_quantity(cart, product.pk, dice.randrange(4))
                if dice.random() < 0.4 and (order := page.check_out(cart)):
                    dice.choice([page.payment_succeeded, page.payment_failed])(order.pk)
            if dice.random() < 0.2:
                expire()

    feed = partial(page.apply_feed, "monday", {each.pk: 8 for each in products})
    feed()
    at_once(feed, *(partial(shop, seed) for seed in range(CALLERS)))
    expire()
    sold = Counter()
    for order in page.Order.objects.filter(cart__in=carts, state="paid"):
        sold.update(order.quantities)
    assert sold
    for product in products:
        assert levels(product) == (8 - sold[str(product.pk)], 0)


def race_a_feed_and_a_payment(page):
    tea = page.Product.objects.create(stock=10)
    older, newer = an_order(page, tea, 4), an_order(page, tea, 4)
    repeated(page.apply_feed, "tuesday", {tea.pk: 5})
    assert levels(tea) == (1, 4)
    at_once(*(partial(page.payment_succeeded, each.pk) for each in (older, newer)))
    page.apply_feed("tuesday", {tea.pk: 5})
    assert (state(older), state(newer), levels(tea)) == ("paid", "to refund", (1, 0))


@override_settings(WEBHOOK_SECRET="secret")
def race_webhooks(page):
    wallet = page.Wallet.objects.create()
    event = {"id": "e1", "type": "wallet.topped_up", "wallet": wallet.pk, "amount": "5"}
    assert deliver(page, b"forged", **event | {"amount": "900"}) == 403
    resent = [partial(deliver, page, **event, attempt=n) for n in range(CALLERS)]
    assert set(at_once(*resent)) == {204}
    assert (wallet.available_balance(), page.TopUp.objects.count()) == (5, 1)
    tea = page.Product.objects.create(stock=9)
    order = an_order(page, tea, 2)
    kinds = ["payment.failed", "payment.succeeded", "other"] * 2
    events = [partial(deliver, page, type=kind, order=order.pk) for kind in kinds]
    assert set(at_once(*events)) == {204}
    assert (state(order), levels(tea)) == ("paid", (7, 0))


def race_warehouses(page):
    tea = page.Product.objects.create()
    for stock in 3, 4:
        page.StockLevel.objects.create(product=tea, stock=stock)
    made = filter(None, repeated(page.reserve_anywhere, tea, 2))
    assert [sum(each.amounts.values()) for each in made] == [2, 2, 2]


def race_workers(page):
    jobs = [page.Job.objects.create().pk for _ in range(12)]
    handled = []

    def work():
        while page.work_on_one(lambda job: handled.append(job.pk)):
            pass

    repeated(work)
    assert sorted(handled) == jobs


def race_invoices_parcels_and_bookings(page):
    numbers = {invoice.number for invoice in repeated(page.issue_invoice, 2031)}
    assert numbers == {f"2031-0000{n + 1}" for n in range(CALLERS)}
    told = []
    repeated(page.ship, page.Parcel.objects.create().pk, told.append)
    assert len(told) == 1
    room = page.Room.objects.create()
    repeated(page.book, room.pk, date(2030, 5, 1), date(2030, 5, 4))
    assert room.booking_set.count() == 1


def race_deliveries(page):
    tea = page.Product.objects.create()
    assert set(repeated(page.receive_delivery, "d1", tea.pk, 3)) == {3}
    assert levels(tea) == (3, 0)


def race_syncs_of_one_customer(page):
    overlapping = []

    def call_again(**facts):
        signals.lock_acquired.disconnect(call_again)
        overlapping.extend(repeated(page.sync_customer, 3))

    signals.lock_acquired.connect(call_again)
    assert page.sync_customer(3) == "Synced 3."
    assert overlapping == [None] * CALLERS


def race_calls_to_a_partner(page):
    def try_a_sixth():
        assert lock("partner-api", limit=5).try_acquire() is None

    all_inside = threading.Barrier(5, lambda: in_thread(try_a_sixth).result(60), 60)
    at_once(*[partial(page.call_partner, all_inside.wait)] * 5)


def race_leaders(page):
    steps = []

    def step():
        steps.append(threading.get_ident())
        assert in_thread(lock("scheduler").try_acquire).result(60) is None

    repeated(page.lead, [step, step])
    assert len(set(steps)) == CALLERS
    assert steps[::2] == steps[1::2]


def run_races():
    app = apps.get_app_config("app")
    known = set(app.get_models())
    try:
        page = SimpleNamespace(**run_python("docs/recipes"))
        page.Product.objects.all().delete()  # Its id did not come from the sequence.
        for name, race in globals().items():
            if name.startswith("race_"):
                race(page)
    finally:  # Other tests use this database.
        with connection.schema_editor() as editor:
            for model in reversed(list(app.get_models())):
                if model not in known:
                    editor.delete_model(model)


@pytest.mark.slow
def test_the_recipes_hold_under_concurrency(database, spawn):
    spawn(run_races).result(300)
