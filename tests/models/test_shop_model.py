"""Random sequences of changes, against a model that is simple enough to trust."""

from dataclasses import dataclass
from itertools import count

import pytest
from django.db import transaction
from hypothesis import example, given
from hypothesis import strategies as st

from django_distlock import InsufficientFunds, KeyReused, ReservationEnded
from django_distlock.models import Reservation
from tests.app.counter_models import Purse
from tests.support.counters import audit, expire

LIMIT = 3
runs = count()


@dataclass
class Hold:
    row: int
    amount: int
    real: Reservation
    #: None while it is held.
    ending: object = None


class Model:
    """It has no expired amounts: those are back in their rows at once."""

    def __init__(self):
        self.purses = [
            Purse.objects.create(balance=5, credit_limit=LIMIT) for _ in "abc"
        ]
        self.balances, self.keys, self.holds = [5, 5, 5], {}, []
        self.prefix = next(runs)

    def change(self, call, kind, amounts, key):
        """Check a change's result, and return it if the change was made."""
        options = {"key": key and f"{self.prefix}:{key}"}
        if key in self.keys:
            if self.keys[key][0] == (kind, amounts):
                self.repeat(call, self.keys[key][1], **options)
                return None
            return refused(KeyReused, call, **options)
        if any(self.balances[row] + n < -LIMIT for row, n in amounts.items()):
            return refused(InsufficientFunds, call, **options)
        result = call(**options)
        for row, amount in amounts.items():
            self.balances[row] += amount
        if key:
            self.keys[key] = (kind, amounts), result
        return result

    def repeat(self, call, first, **options):
        if first is True:
            assert call(**options) is False
        elif any(h.real is first and isinstance(h.ending, str) for h in self.holds):
            refused(ReservationEnded, call, **options)
        else:
            assert call(**options) == first

    def deposit(self, row, n, key):
        self.change(lambda **o: self.purses[row].deposit(n, **o), "", {row: n}, key)

    def withdraw(self, row, n, key):
        self.change(lambda **o: self.purses[row].withdraw(n, **o), "", {row: -n}, key)

    def split(self, row, n, key):
        amounts = {row: -n - 1, (row + 1) % 3: n, (row + 2) % 3: 1}
        legs = {self.purses[row]: amount for row, amount in amounts.items()}
        self.change(lambda **o: Purse.transfer_many(legs, **o), "", amounts, key)

    def reserve(self, row, n, key):
        reserve = self.purses[row].reserve_funds
        if made := self.change(lambda **o: reserve(n, **o), "hold", {row: -n}, key):
            self.holds.append(Hold(row, n, made))

    def confirm(self, index, n, pay):
        for hold in self.holds[::-1][index : index + 1]:
            n, to = min(n, hold.amount), (hold.row + 1) % 3
            options = {"amount": n} if n < hold.amount else {}
            options |= {"to": self.purses[to]} if pay else {}
            if hold.ending not in (None, options):
                refused(ReservationEnded, hold.real.confirm, **options)
                continue
            assert hold.real.confirm(**options) is (hold.ending is None)
            if hold.ending is None:
                hold.ending = options
                self.balances[hold.row] += hold.amount - n
                self.balances[to] += n if pay else 0

    def cancel(self, index, n, key, ending="cancelled"):
        for hold in self.holds[::-1][index : index + 1]:
            if ending == "expired":
                expire(hold.real)
            elif isinstance(hold.ending, dict):
                refused(ReservationEnded, hold.real.cancel)
            else:
                assert hold.real.cancel() is (hold.ending is None)
            if hold.ending is None:
                hold.ending = ending
                self.balances[hold.row] += hold.amount

    def expire(self, index, n, key):
        self.cancel(index, n, key, "expired")

    def roll_back(self, row, n, key):
        with transaction.atomic():
            self.purses[row].deposit(n)
            for hold in self.holds:
                if hold.ending is None:
                    hold.real.cancel()
            Reservation.objects.sweep()
            transaction.set_rollback(True)


def refused(error, call, **options):
    with pytest.raises(error):
        call(**options)


MOVES = [
    "deposit",
    "withdraw",
    "split",
    "reserve",
    "reserve",
    "confirm",
    "cancel",
    "expire",
    "roll_back",
]
steps = st.tuples(
    st.sampled_from(MOVES),
    st.integers(0, 2),
    st.integers(1, 6),
    st.sampled_from([None, None, "a", "b"]),
)


def test_any_sequence_of_changes_agrees_with_the_model(database):
    @given(st.lists(steps, min_size=8, max_size=20))
    @example([("reserve", 0, 6, "a"), ("expire", 0, 1, None), ("split", 0, 6, None)])
    def check(sequence):
        model = Model()
        for move, *arguments in sequence:
            getattr(model, move)(*arguments)
        free = [purse.available_balance() - LIMIT for purse in model.purses]
        Reservation.objects.sweep()
        for purse in model.purses:
            purse.refresh_from_db()
        assert free == [purse.balance for purse in model.purses] == model.balances

    check()
    audit()
