"""Carts, stocktakings, feeds, expiries and kills: alone against a model, and in crowds.

The model knows only what is on the shelves, and what each cart holds until when.
"""

import os
from collections import Counter
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random

import pytest
from django.db import connection, transaction

from django_distlock import ReservationEnded, testing
from django_distlock.exceptions import CounterReserved, Insufficient
from django_distlock.models import JournalEntry, Reservation
from django_distlock.models.counters import counters_of
from django_distlock.models.tables.counters import ReservedAmount
from tests.app.counter_models import Purse, Ware
from tests.support.counters import audit
from tests.support.locks import together

ROWS = range(3)
OPENING = 8


class Refused(Exception):
    pass


@dataclass
class Cart:
    lines: dict
    deadline: int
    state: str = "held"


@dataclass
class Model:
    on_hand: list = field(default_factory=lambda: [OPENING for _ in ROWS])
    #: By key, oldest first.
    carts: dict = field(default_factory=dict)
    minutes: int = 0

    def held(self, row):
        live = [cart for cart in self.carts.values() if cart.state == "held"]
        return sum(cart.lines.get(row, 0) for cart in live)

    def observe(self):
        rows = [(self.on_hand[row] - self.held(row), self.held(row)) for row in ROWS]
        return rows, {key: cart.lines for key, cart in self.carts.items()}

    def after(self, move, *arguments):
        """Return the model after a move, which may not promise more than there is."""
        result = deepcopy(self)
        getattr(result, move)(*arguments)
        if any(result.held(row) > result.on_hand[row] for row in ROWS):
            raise Refused
        return result

    def live(self, key):
        if self.carts[key].state != "held":
            raise Refused
        return self.carts[key]

    def reserve(self, key, lines):
        self.carts[key] = Cart(lines, self.minutes + 25)

    def change(self, key, totals):
        cart = self.live(key)
        cart.lines = {row: n for row, n in (cart.lines | totals).items() if n}

    def confirm(self, key, part):
        if self.carts[key].state == "confirmed":
            return
        cart = self.live(key)
        cart.state = "confirmed"
        for row, n in (part or cart.lines).items():
            self.on_hand[row] -= n

    def cancel(self, key):
        if self.carts[key].state == "confirmed":
            raise Refused
        self.carts[key].state = "ended"

    def take(self, key, row, n):
        self.on_hand[row] -= n

    def deliver(self, key, row, n):
        self.on_hand[row] += n

    def count(self, key, row, n):
        self.on_hand[row] = n

    def feed(self, key, counts):
        for row, n in counts.items():
            self.on_hand[row] = n
        for cart in reversed(self.carts.values()):
            short = {row for row in counts if self.held(row) > counts[row]}
            if cart.state == "held" and short & cart.lines.keys():
                cart.state = "ended"

    def assign(self, row, n):
        if n == self.on_hand[row] - self.held(row):
            return  # A save leaves out a counter that was not changed.
        if self.held(row):
            raise Refused
        self.on_hand[row] = n

    def sweep(self):
        pass

    def wait(self):
        self.minutes += 10
        for cart in self.carts.values():
            if cart.state == "held" and cart.deadline < self.minutes:
                cart.state = "ended"


class Shop:
    """The same moves on real rows. Each is safe to send again."""

    def __init__(self, model):
        self.model = model
        self.stock = model is Ware
        self.name = "stock" if self.stock else "balance"
        self.rows = [model.objects.create(**{self.name: OPENING}) for _ in ROWS]

    def call(self, row, for_stock, for_funds, *arguments, **options):
        method = getattr(self.rows[row], for_stock if self.stock else for_funds)
        return method(*arguments, **options)

    def by_row(self, amounts):
        return {self.rows[row]: n for row, n in amounts.items()}

    def observe(self):
        rows = [
            (
                self.call(row, "available_stock", "available_balance"),
                self.call(row, "reserved_stock", "reserved_funds"),
            )
            for row in ROWS
        ]
        places = {row.pk: place for place, row in enumerate(self.rows)}
        return rows, {
            cart.key: {places[pk]: n for pk, n in cart.amounts.items()}
            for cart in Reservation.objects.all()
        }

    def reserve(self, key, lines):
        if len(lines) > 1:
            Ware.reserve_stock_many(self.by_row(lines), key=key, ttl="25m")
            return
        ((row, n),) = lines.items()
        self.call(row, "reserve_stock", "reserve_funds", n, key=key, ttl="25m")

    def change(self, key, totals):
        Reservation.objects.get(key=key).change(self.by_row(totals))

    def confirm(self, key, part):
        Reservation.objects.get(key=key).confirm(part and self.by_row(part))

    def cancel(self, key):
        Reservation.objects.get(key=key).cancel()

    def take(self, key, row, n):
        self.call(row, "take_stock", "withdraw", n, key=key)

    def deliver(self, key, row, n):
        self.call(row, "add_stock", "deposit", n, key=key)

    def count(self, key, row, n):
        self.call(row, "set_stock", "set_balance", n, key=key)

    def feed(self, key, counts):
        counts = self.by_row(counts)
        self.call(0, "set_stock_many", "set_balance_many", counts, cancel=True)

    def assign(self, row, n):
        Reservation.objects.sweep()
        fresh = self.model.objects.get(pk=self.rows[row].pk)
        setattr(fresh, self.name, n)
        fresh.save()

    def sweep(self):
        Reservation.objects.sweep()

    def wait(self):
        pass


def choose(random, model, key, baskets):
    """Return a move and its arguments."""

    def amounts(least, most, rows):
        chosen = random.sample(ROWS, random.randint(1, rows))
        return {row: random.randint(least, most) for row in chosen}

    row = random.choice(ROWS)
    reserve = "reserve", key, amounts(1, 3, 3 if baskets else 1)
    moves = [
        *[reserve] * 3,
        ("take", key, row, random.randint(1, 4)),
        ("deliver", key, row, random.randint(1, 6)),
        ("count", key, row, random.randint(0, 9)),
        ("feed", key, amounts(0, 7, 3)),
        ("assign", row, random.randint(0, 9)),
        ("sweep",),
        *[("wait",)] * 2,
    ]
    if model.carts:
        key, cart = random.choice(list(model.carts.items())[-3:])
        moves += [("change", key, amounts(0, 4, 3))] * 4 + [("cancel", key)]
        if cart.lines and cart.state != "confirmed":
            part = {random.choice(list(cart.lines)): 1}
            moves += [("confirm", key, None), ("confirm", key, part)]
    return random.choice(moves)


def die_during(shop, minutes, move, arguments, writes):
    """End the process after so many statements that write, or else after the move."""
    counted = count(1)

    def count_down(execute, sql, *args):
        result = execute(sql, *args)
        if not sql.startswith("SELECT") and next(counted) == writes:
            os._exit(1)
        return result

    with testing.advance(minutes * 60), connection.execute_wrapper(count_down):
        with suppress(Insufficient, ReservationEnded, CounterReserved):
            getattr(shop, move)(*arguments)
    os._exit(1)


def assert_the_journal_explains(shop, model):
    Reservation.objects.sweep()
    keys = dict(Reservation.objects.values_list("pk", "key"))
    for place, row in enumerate(shop.rows):
        value = 0
        off = Counter()
        for entry in shop.call(place, "stock_entries", "balance_entries"):
            value += entry.amount
            assert entry.value == value >= 0
            assert entry.kind in JournalEntry.Kind.values
            assert bool(entry.reservation_id) == (entry.kind in ("reserve", "release"))
            off[keys.get(entry.reservation_id)] -= entry.amount
        row.refresh_from_db()
        assert value == getattr(row, shop.name)
        assert value == model.on_hand[place] - model.held(place)
        for key, cart in model.carts.items():
            holds = cart.lines.get(place, 0)
            allowed = {"held": [holds], "ended": [0], "confirmed": [0, 1, holds]}
            assert off[key] in allowed[cart.state]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("counted", [Ware, Purse])
def test_never_more_is_sold_than_was_on_hand(database, spawn, scale, request, counted):
    random = Random(f"{request.config.getoption('seed')} {database} {counted}")
    shop = Shop(counted)
    model = Model()
    seen = Counter()
    for step in range(scale(90, 1500)):
        move, *arguments = choose(random, model, f"step {step}", shop.stock)
        try:
            expected = model.after(move, *arguments)
        except Refused:
            expected = None
        seen[bool(expected)] += 1
        with testing.advance((expected or model).minutes * 60):
            if expected and expected.observe() != model.observe() and step % 6 == 0:
                writes = random.randint(1, 5)
                doomed = spawn(die_during, shop, model.minutes, move, arguments, writes)
                with pytest.raises(EOFError):
                    doomed.result()
                doomed.close()
                assert shop.observe() in (model.observe(), expected.observe())
                seen["killed"] += 1
            if expected:
                getattr(shop, move)(*arguments)
                model = expected
            else:
                with pytest.raises((Insufficient, ReservationEnded, CounterReserved)):
                    getattr(shop, move)(*arguments)
            assert shop.observe() == model.observe(), (step, move, arguments)
    with testing.advance(model.minutes * 60):
        assert_the_journal_explains(shop, model)
    assert len(seen) == 3


def shopper(seed, wares, edits):
    """Edit carts that other processes edit too, and now and then do anything else."""
    random = Random(seed)

    def some(least, most):
        return {
            pk: random.randint(least, most)
            for pk in random.sample(wares, random.randint(1, 4))
        }

    made = 0
    for _ in range(edits * 20):
        carts = list(Reservation.objects.filter(state="held").order_by("-pk")[:5])
        with suppress(Insufficient, ReservationEnded):
            if len(carts) < 5:
                Ware.reserve_stock_many(some(1, 2), ttl=random.choice(["50ms", "1m"]))
                continue
            cart = random.choice(carts)
            edit = partial(cart.change, some(0, 4) | {random.choice(wares): 1})
            others = [
                cart.cancel,
                transaction.atomic(cart.confirm),
                partial(cart.extend, "30ms"),
                partial(Ware.set_stock_many, some(6, 14), cancel=True),
                partial(Ware.set_stock_many, dict.fromkeys(wares, 14)),
                Ware(pk=random.choice(wares)).reserve_stock,
                Reservation.objects.sweep,
            ]
            made += random.choice([edit, transaction.atomic(edit)])()
            if random.random() < 0.4:
                random.choice(others)()
        if made == edits:
            break
    return made


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("store", "isolation"),
    [("postgresql", None), ("mysql", None), ("mysql", "repeatable read")],
    indirect=["store"],
)
def test_cart_edits_never_deadlock(store, database, spawn, scale, isolation):
    if isolation:
        store.configure({"OPTIONS": {"isolation_level": isolation}})
    wares = [Ware.objects.create(stock=14).pk for _ in range(6)]
    edits = scale(50, 2500)
    jobs = [partial(shopper, seed, wares, edits) for seed in range(4)]
    assert together(spawn, jobs, timeout=1700) == [edits] * 4

    with testing.advance("5s"):
        Reservation.objects.sweep()
    (counter,) = counters_of(Ware).values()
    shares = ReservedAmount.objects.values_list("reservation", "object_id", "amount")
    assert set(shares) == {
        (cart.pk, counter.pk.to_object_id(pk), amount)
        for cart in Reservation.objects.filter(state="held")
        for pk, amount in cart.amounts.items()
    }
    for ware in Ware.objects.all():
        assert ware.available_stock() + ware.reserved_stock() <= 14
    audit()
