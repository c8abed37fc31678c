"""Small helpers that every layer uses. None of them knows what a lock is."""

import logging
from collections.abc import Sequence
from datetime import datetime
from typing import TypeVar

from django.db import Error

T = TypeVar("T")

logger = logging.getLogger("django_distlock")


def batches(items: Sequence[T], size: int = 1000) -> list[Sequence[T]]:
    """Like ``itertools.batched()``, which Python has only from 3.12 on."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def printable(text: object) -> str:
    """Spell out whatever a terminal or a browser would act on rather than show."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe_error(error: BaseException) -> str:
    """Return an error's message on one line, with a hint if our table is missing."""
    text = str(error)
    first_line = text.partition("\n")[0]
    if isinstance(error, Error) and "django_distlock_" in first_line:
        return f"{first_line.rstrip('.')}. Has migrate been run?"
    return " ".join(text.split())


def age(moment: datetime, now: datetime) -> str:
    return brief((now - moment).total_seconds())


def brief(seconds: float) -> str:
    """Return a length of time in its two largest units."""
    if seconds < 60:
        return f"{max(seconds, 0):.1f}s"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (seconds, "s")]
    while not parts[0][0]:
        del parts[0]
    return "".join(f"{count}{unit}" for count, unit in parts[:2] if count)
