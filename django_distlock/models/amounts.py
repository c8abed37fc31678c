"""Counts and sums of money: read strictly, and added exactly."""

from __future__ import annotations

from decimal import Context, Decimal, InvalidOperation
from typing import Any

from django.db.models import DecimalField

Amount = int | Decimal

# Decimal's operators round to the thread's precision, 28 digits at best.
EXACT = Context(prec=1000)


def to_amount(value: object, field: Any) -> Amount:
    """Return a positive amount that a field can hold exactly."""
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
    if not number.is_finite() or number <= 0:
        raise ValueError(f"An amount must be more than zero, not {value!r}.")
    digits, places = (field.max_digits, field.decimal_places) if decimal else (19, 0)
    if number.adjusted() >= digits:
        raise ValueError(f"{value!r} is more than {field} can hold.")
    if number != (rounded := round_exactly(number, places)):
        raise ValueError(f"{value!r} is finer than the {places} places of {field}.")
    return rounded if decimal else int(number)


def round_exactly(number: Decimal, places: int) -> Decimal:
    return number.quantize(Decimal((0, (1,), -places)), context=EXACT)


def add(one: Amount, other: Amount) -> Amount:
    if isinstance(one, int) and isinstance(other, int):
        return one + other
    return EXACT.add(one, other)


def negate(amount: Amount) -> Amount:
    return -amount if isinstance(amount, int) else amount.copy_negate()
