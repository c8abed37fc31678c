"""A shop under every fault: no unit and no cent is made or lost, and the audit passes.

A buyer whose call fails sends it again with the same key, as a real one must. A buyer
who is killed leaves reservations behind, which expire.
"""

import time
from collections import Counter
from contextlib import suppress

import pytest
from django.db import Error, connection, transaction
from django.db.models import Sum

from django_distlock import (
    InsufficientFunds,
    InsufficientStock,
    LockError,
    ReservationEnded,
)
from django_distlock.management.commands.distlock_audit import audit
from django_distlock.models import Reservation
from django_distlock.models.counters import all_counters, writes
from django_distlock.models.tables.counters import ReservedAmount
from tests.app.counter_models import Purse, Ware
from tests.app.models import Entry
from tests.faults.nemesis import Nemesis, run_under_faults
from tests.faults.worker import Worker

#: The last ware is scarce, so that buyers must take back what has expired.
STOCK = {1: 10**6, 2: 10**6, 3: 4}
BUYERS, SELLER, PLATFORM, OPENING_BALANCE = (1, 2, 3), 4, 5, 10**6
PRICE, FEE, TTL = 10, 1, 0.5


def purse(number):
    return f"{number:032x}"


class ShopWorker(Worker):
    @classmethod
    def prepare(cls):
        for model in ReservedAmount, Reservation, Entry, Ware, Purse:
            model.objects.all().delete()
        for pk, stock in STOCK.items():
            Ware.objects.create(pk=pk, stock=stock)
        for number in *BUYERS, SELLER, PLATFORM:
            Purse.objects.create(pk=purse(number), balance=OPENING_BALANCE)

    def operate(self, id):
        event = {"id": id, "entered": time.monotonic(), "outcome": "unknown"}
        job = self.random.choice([self.buy, self.buy, self.tip, self.browse])
        self.record(event := event | {"kind": job.__name__})
        try:
            job(id, purse(self.random.choice(BUYERS)))
            event |= {"outcome": "ok", "commit": True, "trapped": job == self.buy}
        except (InsufficientFunds, InsufficientStock, ReservationEnded):
            event["outcome"] = "refused"
        self.record(event)

    def insist(self, call):
        """Repeat a call until its outcome is known."""
        for _ in range(3000):
            try:
                return call()
            except (Error, LockError):
                with suppress(Error):
                    connection.close()
                time.sleep(0.02)
        raise AssertionError("the database never came back")

    def buy(self, id, buyer):
        basket = self.random.choice([{1: 1}, {2: 1}, {2: 1, 1: 1}, {1: 1, 3: 1}])
        wallet = self.insist(lambda: Purse.objects.get(pk=buyer))
        goods = self.insist(lambda: Ware.reserve_stock_many(basket, ttl=TTL, key=id))
        funds = self.insist(lambda: wallet.reserve_funds(PRICE + 5, ttl=TTL, key=id))
        self.spring_trap()

        @transaction.atomic
        def pay():
            # The scarce ware always goes back, so that it never runs out for good.
            goods.confirm({1: 1} if 3 in basket else None)
            shares = {purse(SELLER): PRICE - FEE, purse(PLATFORM): FEE}
            funds.confirm(PRICE, to=shares)
            units = len(basket.keys() - {3})
            Entry.objects.get_or_create(id=id, kind=f"sold {units}")

        self.insist(pay)

    def tip(self, id, buyer):
        legs = {purse(PLATFORM): 1, buyer: -1}
        self.insist(lambda: Purse.transfer_many(legs, key=id))

    def browse(self, id, buyer):
        """Put the scarce ware in a cart, and perhaps never come back."""
        held = self.insist(lambda: Ware(pk=3).reserve_stock(ttl=TTL / 10, key=id))
        if self.random.random() < 0.5:
            self.insist(held.cancel)
        elif self.random.random() < 0.2:
            self.insist(Reservation.objects.sweep)

    @classmethod
    def violations(cls, events):
        for reservation in Reservation.objects.filter(state="held"):
            reservation.cancel()
        Reservation.objects.sweep()
        if left := ReservedAmount.objects.count():
            yield f"{left} amounts are reserved by nothing"
        for counter in all_counters():
            if counter.model in (Ware, Purse):
                yield from (f"audit: {row}" for row in audit(counter, "default"))
        orders = dict(Entry.objects.values_list("id", "kind"))
        sold = sum(int(kind.split()[1]) for kind in orders.values())
        units = Ware.objects.aggregate(n=Sum("stock"))["n"]
        if units + sold != sum(STOCK.values()):
            yield f"units: {sum(STOCK.values())} became {units} and {sold} sold"
        gains = {
            row.pk.int: row.balance - OPENING_BALANCE for row in Purse.objects.all()
        }
        if sum(gains.values()):
            yield f"money: {sum(gains.values())} came from nowhere"
        if gains[SELLER] != len(orders) * (PRICE - FEE):
            yield f"money: the seller got {gains[SELLER]} for {len(orders)} orders"
        tips = Counter(event["outcome"] for event in events if event["kind"] == "tip")
        received = gains[PLATFORM] - len(orders) * FEE
        if not tips["ok"] <= received <= tips.total():
            yield f"money: {received} was received of the tips {dict(tips)}"
        for event in events:
            known = event["kind"] == "buy" and event["outcome"] != "unknown"
            if known and (event["outcome"] == "ok") != (event["id"] in orders):
                yield f"the buyer was told otherwise: {event}"


@pytest.mark.timeout(1800)
@pytest.mark.stores("sqlite", "postgresql", "pgbouncer", "mysql")
def test_units_and_money_are_conserved_under_faults(store, spawn, request):
    run_under_faults(ShopWorker, request, faults=(2, 50), commits=(50, 10_000))


@pytest.mark.slow
@pytest.mark.stores("postgresql")
def test_the_checker_catches_keys_that_do_nothing(store, spawn, tmp_path):
    class Forgetful(ShopWorker):
        def run(self, seconds):
            writes._use_key = lambda change: True
            super().run(seconds)

        def tip(self, id, buyer):
            for _ in range(2):  # As after a reply that was lost.
                super().tip(id, buyer)

    nemesis = Nemesis(store, spawn, tmp_path, 1, Forgetful)
    found = nemesis.run(faults=1, commits=60, repertoire=[nemesis.cut])
    assert any("of the tips" in violation for violation in found)
