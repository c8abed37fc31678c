"""What a call of ``lock()`` or ``atomic_lock()`` says, validated before any I/O.

That is its options, its names, and its site: the file and line that listings show.
A decorator's names are templates, whose ``{placeholders}`` each call's arguments fill.
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
import inspect
import math
import os
import re
import string
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime, timezone
from decimal import MAX_PREC, Context, Decimal
from functools import lru_cache
from typing import Any, Literal

import asgiref
import django
from django.db.models import Model
from django.utils.timezone import get_default_timezone

from django_distlock.utils.clock import Duration, to_period, to_timeout

MAX_NAMES = 1000
MAX_NAME_LENGTH = 1000
MAX_LIMIT = 1000
MAX_LABEL_LENGTH = 1000
_FORMATTER = string.Formatter()
_EXACT = Context(prec=MAX_PREC)


class Unset(enum.Enum):
    TIMEOUT = "the backend's TIMEOUT"


Timeout = Duration | Unset | None


class UnfitValue(ValueError):
    """The template is sound, but this call's values make no name of it."""


@dataclass(frozen=True, slots=True)
class Options:
    """How a lock is to be taken, whatever its names."""

    backend: str = "default"
    #: ``None`` stands for the backend's TIMEOUT.
    timeout: float | None = None
    shared: bool = False
    limit: int = 1
    until_commit: bool = True
    max_hold: float = math.inf
    on_lost: Callable[[Any], object] | None = None
    label: str = ""
    #: Whether a busy name is an expected answer, for which the caller does not wait.
    #: The caller still waits at the database's fence.
    at_once: bool = False
    #: Whether the store may keep the lock on the caller's own database connection.
    on_own_connection: bool = True


DEFAULT_OPTIONS = Options()


def lock_options(
    *,
    backend: str = "default",
    timeout: Timeout = Unset.TIMEOUT,
    shared: bool = False,
    limit: int = 1,
    until_commit: bool = True,
    max_hold: Duration | None = None,
    on_lost: Callable[[Any], object] | None = None,
    label: str = "",
) -> Options:
    if not (isinstance(shared, bool) and isinstance(until_commit, bool)):
        raise TypeError("shared and until_commit must be True or False.")
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a DISTLOCK alias, not {backend!r}.")
    if on_lost is not None and not callable(on_lost):
        raise TypeError(f"on_lost must be callable, not {on_lost!r}.")
    return Options(
        backend=backend,
        timeout=None if timeout is Unset.TIMEOUT else to_timeout(timeout),
        shared=shared,
        limit=_clean_limit(limit, shared),
        until_commit=until_commit,
        max_hold=math.inf if max_hold is None else to_period(max_hold, "max_hold"),
        on_lost=on_lost,
        label=_clean_label(label),
        # On the caller's connection a lock has no lease, so max_hold could not end it.
        on_own_connection=max_hold is None,
    )


def clean_names(names: Sequence[object]) -> tuple[str, ...]:
    """Return the names once each, in the one order that every caller locks in."""
    if len(names) == 1:
        return (clean_name(names[0]),)
    if not names:
        raise TypeError('Give the lock a name: lock("report:42").')
    cleaned = {clean_name(name) for name in names}
    if len(cleaned) > MAX_NAMES:
        raise ValueError(f"At most {MAX_NAMES} names a call, not {len(cleaned)}.")
    return tuple(sorted(cleaned))


def clean_name(name: object) -> str:
    if not isinstance(name, str):
        hint = ' Write @lock("name"), with a name.' if callable(name) else ""
        raise TypeError(f"A lock name must be a str, not {type(name).__name__}.{hint}")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise UnfitValue(
            f"A lock name must have 1 to {MAX_NAME_LENGTH} characters, not {len(name)}."
        )
    # A member of a str enum formats differently from one Python to the next.
    return str.__str__(name)


def _clean_limit(limit: object, shared: bool) -> int:
    if isinstance(limit, str) and limit.strip().isdecimal():
        limit = int(limit)
    if isinstance(limit, bool) or not isinstance(limit, int):
        raise TypeError(f"limit must be a whole number, not {limit!r}.")
    if not 1 <= limit <= MAX_LIMIT:
        raise ValueError(f"limit must be 1 to {MAX_LIMIT}, not {limit}.")
    if shared and limit != 1:
        raise ValueError("A lock is shared or has a limit, but not both.")
    return int(limit)


def _clean_label(label: object) -> str:
    text = "" if label is None else str(label)
    if len(text) > MAX_LABEL_LENGTH:
        raise ValueError(f"label can have at most {MAX_LABEL_LENGTH} characters.")
    return text


def canonical(value: object) -> object:
    """Return the one form that a value shares with all that are equal to it."""
    if isinstance(value, enum.Enum) and isinstance(value, str | int):
        return value.value
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.astimezone(timezone.utc)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Decimal) and value.is_finite():
        # A number that is too long for any name would take minutes to write out.
        if value == value.to_integral_value() and value.adjusted() < MAX_NAME_LENGTH:
            return int(value)
        return value.normalize(_EXACT)
    return value


def fill(template: str, values: Mapping[str, Any], *, as_given: bool = False) -> str:
    """Return a name, which is the same for values that are equal.

    With ``as_given``, each value keeps its own spelling, as in older stored results.
    """
    return clean_name(_fill(template, values, as_given))


def _fill(template: str, values: Mapping[str, Any], as_given: bool) -> str:
    name = ""
    for literal, field, spec, conversion in _parse(template):
        name += literal
        if field is None:
            continue
        value = _stable(_look_up(field, values), field, as_given)
        if conversion:
            value = _FORMATTER.convert_field(value, conversion)
        if spec and isinstance(value, datetime) and value.tzinfo and not as_given:
            # A spec such as %Y-%m-%d asks for the project's own calendar.
            value = value.astimezone(get_default_timezone())
        if spec:
            spec = _fill(spec, values, as_given)  # It may have placeholders too.
        name += format(value, spec or "")
    return name


@lru_cache(maxsize=1000)
def _parse(template: str) -> list[tuple[str, str | None, str | None, str | None]]:
    return list(_FORMATTER.parse(template))


def _look_up(field: str, values: Mapping[str, Any]) -> object:
    if field.isidentifier() and field in values:
        return values[field]
    try:
        return _FORMATTER.get_field(field, (), values)[0]
    except (AttributeError, LookupError) as error:
        message = f"Cannot fill {{{field}}} in a lock name: {error!r}."
        if isinstance(error, LookupError) and _variable(field) in values:
            raise UnfitValue(message) from error
        raise ValueError(message) from error


def _variable(field: str) -> str:
    return re.split(r"[.\[]", field)[0]


def _stable(value: object, field: str, as_given: bool) -> object:
    """Return a value whose text is the same in every process, or refuse it."""
    if isinstance(value, Model):
        value = value.pk  # Its str() changes when it is edited.
    if value is None:
        raise ValueError(
            f"{{{field}}} is None, so unrelated callers would share one lock."
        )
    if isinstance(value, tuple | list):
        return tuple(str(_stable(item, field, as_given)) for item in value)
    if not isinstance(value, int | float) and type(value).__str__ is object.__str__:
        raise TypeError(
            f"{{{field}}} is a {type(value).__name__}, which has no stable text."
            f" Name one of its attributes, such as {{{field}.id}}."
        )
    return value if as_given else canonical(value)


def placeholders(template: str) -> list[str]:
    """Return the variables that a template reads."""
    fields = [field for _, field, _, _ in _parse(template)]
    return [_variable(field) for field in fields if field is not None]


def filler(
    templates: Sequence[str], function: Callable[..., Any], *, as_given: bool = False
) -> Callable[..., dict[str, str]]:
    """Return a function from a call's arguments to ``{name: template}``."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(
            f"{function.__name__}() is a generator, and would run after the lock"
            " was released. Take the lock inside it."
        )
    signature = inspect.signature(function)
    parameters = signature.parameters
    rest = [name for name, p in parameters.items() if p.kind is p.VAR_KEYWORD]
    for template in templates:
        for variable in placeholders(template):
            if not variable.isidentifier() or not (rest or variable in parameters):
                raise ValueError(
                    f"{{{variable}}} in {template!r} is not one of the function's"
                    f" parameters, {list(parameters)}."
                )

    def names(*args: Any, **kwargs: Any) -> dict[str, str]:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = bound.arguments
        if rest:
            values = values[rest[0]] | values
        return {fill(t, values, as_given=as_given): t for t in templates}

    return names


def _within(file: str, *names: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.dirname(file), name) for name in names)


#: Files that only pass a call on, such as the one with a manager's methods.
_RELAYS = (
    *_within(os.path.dirname(__file__), ""),
    *_within(django.__file__, "db", "dispatch", "forms", "shortcuts.py", "utils"),
    *_within(contextlib.__file__, "contextlib.py", "functools.py"),
    *_within(asyncio.__file__, "tasks.py"),
)
#: Files that start threads and tasks. What called them has nothing to do with a lock.
_STARTERS = (
    *_within(asgiref.__file__, ""),
    *_within(asyncio.__file__, ""),
    *_within(contextlib.__file__, "concurrent", "threading.py"),
)
_site_of_task = ContextVar("distlock_site", default="")


def calling_site() -> str:
    """Return the caller's file and line for listings, or "" if it is not on the stack.

    It is not when a lock's own method was handed to a thread, task or greenlet.
    """
    frame = sys._getframe(1).f_back
    while frame and (role := _role_of(frame.f_code.co_filename)) != "starter":
        if role == "caller":
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return _site_of_task.get()


@lru_cache(maxsize=1000)
def _role_of(filename: str) -> Literal["caller", "relay", "starter"]:
    if filename.startswith(_RELAYS):
        return "relay"
    return "starter" if filename.startswith(_STARTERS) else "caller"


@contextlib.contextmanager
def site_for_threads() -> Iterator[None]:
    """Have locks that ``sync_to_async()`` takes for this task show the task's line."""
    before = _site_of_task.set(calling_site())
    try:
        yield
    finally:
        _site_of_task.reset(before)


def defining_site(function: Callable[..., Any]) -> str:
    """Return the file and line that listings show for a decorated function."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
