"""The clock, and lengths of time as people write them."""

import functools
import math
import re
import time
from datetime import timedelta
from decimal import Decimal

from django.utils.dateparse import parse_duration

Duration = float | timedelta | str

# freezegun replaces every module's reference to the function itself. A frozen clock
# would make waits endless, and one that is moved on would lose every lock.
monotonic = functools.partial(time.monotonic)  # noqa: TID251


def to_seconds(value: object, what: str) -> float:
    """Read a number, a ``timedelta``, or text such as ``"2.5"`` or ``"1h30m"``."""
    if isinstance(value, str):
        try:
            value = _parse(value, what)
        except OverflowError:
            raise ValueError(f"{what} is too long a time: {value!r}.") from None
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise TypeError(f"{what} must be seconds or a timedelta, not {value!r}.")
    if math.isnan(value) or value < 0:
        raise ValueError(f"{what} must be zero or more seconds, not {value!r}.")
    return float(value)


def to_period(value: object, what: str) -> float:
    """Like ``to_seconds``, for a length that can be neither zero nor endless."""
    seconds = to_seconds(value, what)
    if not 0 < seconds < math.inf:
        raise ValueError(f"{what} must be finite and more than zero, not {value!r}.")
    return seconds


def to_timeout(value: object, what: str = "timeout") -> float:
    """Like ``to_seconds``, where ``None`` is a wait without end."""
    return math.inf if value is None else to_seconds(value, what)


def _parse(text: str, what: str) -> timedelta:
    # Django writes a day as "1 00:00:00", and Python as "1 day, 0:00:00".
    if ":" in text and (duration := parse_duration(text.strip())) is not None:
        return duration
    # A space between digits stays, so that "1 30" is refused and not read as 130.
    compact = re.sub(r"(?<![\d\s])\s+|\s+(?![\d\s])", "", text.strip().upper())
    if re.fullmatch(r"\d+MS", compact):
        return timedelta(milliseconds=int(compact[:-2]))
    # "1D2H" is ISO 8601 but for its "P" and "T".
    iso = re.sub(r"^([\d.]+D)?", r"P\1T", compact).removesuffix("T")
    # Django takes a comma for a decimal point, and so "1,000" for one second.
    if compact and not re.search(r" |,\d{3}", compact):
        for spelling in (compact, iso):
            if (duration := parse_duration(spelling)) is not None:
                return duration
    raise ValueError(f"{what} must be like 30, 90s, 15m, 1h30m or 2d, not {text!r}.")
