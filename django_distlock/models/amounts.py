"""Counts and sums of money: read strictly, and added exactly."""

from __future__ import annotations

from collections.abc import Iterable
from decimal import Context, Decimal, InvalidOperation
from functools import reduce
from typing import Any, Protocol

from django.db.models import DecimalField

Amount = int | Decimal

# Decimal's operators round to the thread's precision, 28 digits at best.
EXACT = Context(prec=1000)
#: SQLite keeps decimals as floats, which are exact to this many digits.
SQLITE_DIGITS = 15


class HasCurrency(Protocol):
    """The ``Money`` of django-money, which need not be installed."""

    amount: Decimal
    currency: Any


#: What callers may pass as an amount.
AmountLike = int | Decimal | str | HasCurrency


def to_amount(value: object, field: Any, *, signed: bool = False) -> Amount:
    """Return an amount that a field can hold exactly: positive, unless ``signed``."""
    if type(value) is int and 0 < value < 2**63:
        return value
    decimal = isinstance(field, DecimalField)
    if isinstance(value, bool) or not isinstance(value, int | Decimal | str):
        kinds = "a Decimal, an int or text" if decimal else "an int"
        raise TypeError(f"An amount must be {kinds}, not {value!r}.")
    try:
        number = Decimal(value)
    except InvalidOperation:
        raise ValueError(f"{value!r} is not an amount.") from None
    if not number.is_finite():
        raise ValueError(f"{value!r} is not an amount.")
    if number <= 0 and not signed:
        raise ValueError(f"An amount must be more than zero, not {value!r}.")
    digits, places = (field.max_digits, field.decimal_places) if decimal else (19, 0)
    if number and number.adjusted() >= digits:
        raise ValueError(f"{value!r} is more than {field} can hold.")
    if number != (rounded := round_exactly(number, places)):
        raise ValueError(f"{value!r} is finer than the {places} places of {field}.")
    return rounded if decimal else int(number)


def from_database(value: Any, field: Any, rounding: str | None = None) -> Amount:
    """Return a number from any database as an amount of a field. Null is zero."""
    decimal = isinstance(field, DecimalField)
    if type(value) is int and not decimal:
        return value
    number = Decimal(str(value or 0))
    rounded = round_exactly(number, field.decimal_places if decimal else 0, rounding)
    return rounded if decimal else int(rounded)


def round_exactly(number: Decimal, places: int, rounding: str | None = None) -> Decimal:
    return number.quantize(Decimal((0, (1,), -places)), rounding, EXACT)


def plainly(amount: Amount) -> str:
    """Return an amount as text, with no exponent and no trailing zeros."""
    return f"{Decimal(amount).normalize(EXACT):f}"


def add(one: Amount, other: Amount) -> Amount:
    if isinstance(one, int) and isinstance(other, int):
        return one + other
    return EXACT.add(one, other)


def subtract(one: Amount, other: Amount) -> Amount:
    if isinstance(one, int) and isinstance(other, int):
        return one - other
    return EXACT.subtract(one, other)


def negate(amount: Amount) -> Amount:
    return -amount if isinstance(amount, int) else EXACT.minus(amount)


def total(amounts: Iterable[Amount]) -> Amount:
    return reduce(add, [0, *amounts])
