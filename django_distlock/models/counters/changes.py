"""A change: amounts that are added to some rows of one counter, all or none.

It may have a condition (``where``), a key that makes a repeat harmless, a note for the
journal, and a deadline, which makes it a reservation. This module reads a caller's
arguments into a ``Change``, and refuses bad ones before anything is written.
``writes.py`` makes the change.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID

from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, Q
from django.utils.functional import Promise

from django_distlock.compat.querysets import compile_on_own_table
from django_distlock.exceptions import ReservationEnded, Shortage
from django_distlock.models.amounts import Amount, negate, plainly, total
from django_distlock.models.counters import HELD, Reservation
from django_distlock.models.counters.column import SQL, CounterColumn, database_of
from django_distlock.models.counters.ledger import MAX_NAMED
from django_distlock.models.rows.loaded import restore_on_rollback
from django_distlock.models.tables.counters import MAX_TEXT, to_datetime
from django_distlock.utils.clock import Duration, to_period
from django_distlock.utils.keys import digest

Kind = Literal["add", "take", "transfer", "reserve", "set"]

#: A century, in seconds. A ``datetime`` cannot be much further off.
LONGEST_TTL = 100 * 366 * 86400
#: The attributes of a reservation that a rollback puts back.
CHANGING = "id", "state", "reserved", "outcome", "expires", "ended"
TIMES = "created", "expires", "ended"


class ChangeOptions(TypedDict, total=False):
    """What every change takes."""

    #: What must hold for every row at the moment of the change.
    where: Q | None
    #: Makes a repeat of the change do nothing.
    key: str | int | UUID | None
    #: For the journal.
    note: str
    #: The database, if it is not the one that routers choose.
    using: str | None


class ReserveOptions(ChangeOptions, total=False):
    #: How long it holds: 15 minutes by default, and for good with ``None``.
    ttl: Duration | None


class SetOptions(ChangeOptions, total=False):
    #: Whether to cancel the newest reservations, if not all of them fit.
    cancel: bool


class Outcome(NamedTuple):
    #: Each row's value afterwards.
    values: Mapping[Any, Amount]
    reservation: Any = None
    #: False for a repeat.
    acted: bool = True


@dataclass
class Change:
    counter: CounterColumn
    #: The class that was asked, which may be a child or a proxy of the counter's.
    model: type[Model]
    connection: BaseDatabaseWrapper
    kind: Kind
    #: What to add to each row, by primary key. What is taken is negative.
    #: For "set", what each row is to have on hand.
    amounts: Mapping[Any, Amount]
    #: What all rows must hold, if the caller's amounts said.
    currency: str | None = None
    where: Q | None = None
    key: str | None = None
    note: str = ""
    #: For a reservation, what ``clean_ttl()`` returns.
    ttl: int | None = None
    #: For "set", whether to cancel reservations that do not fit.
    cancel: bool = False

    @property
    def using(self) -> str:
        return self.connection.alias

    @property
    def reserve(self) -> bool:
        return self.kind == "reserve"

    @cached_property
    def own_test(self) -> SQL | None:
        """The SQL of ``where``, if that reads only the row itself.

        In an UPDATE, a join or a subquery would see what was there before a wait.
        """
        if not self.where or self.model._meta.concrete_model is not self.counter.model:
            return None
        return compile_on_own_table(self.model, self.where, self.connection)

    def where_reads_counter(self) -> bool:
        """Return whether ``where`` may depend on what has expired."""
        if not self.where:
            return False
        if self.own_test is None:
            return True
        generated = [f for f in self.model._meta.concrete_fields if f.generated]
        fields = self.counter.field, *generated
        return any(str(field.column) in self.own_test[0] for field in fields)

    @cached_property
    def key_record(self) -> tuple[str, str]:
        """The ``id`` and the ``fingerprint`` of this change's ``UsedKey``."""
        return self.key_record_under(self.counter.label)

    def key_record_under(self, label: str) -> tuple[str, str]:
        """Return it for any name of the counter. This is stored: never change it."""
        kind = self.kind if self.kind in ("reserve", "set") else "change"
        what = f"{kind} {to_json(self.counter, self.amounts)}"
        field = label.rpartition(".")[2]
        return key_id(label, self.key or ""), digest(field, what, b"amounts").hex()

    def insufficient(self, shortages: list[Shortage]) -> Exception:
        label = self.model._meta.label
        facts = "; ".join(
            f"{label} {each.pk} has {each.available} of the {each.requested} asked for,"
            f" {each.short_by} short"
            for each in shortages[:MAX_NAMED]
        )
        return self.counter.error(f"{facts}.", model=label, shortages=shortages)

    @property
    def adds_to_one_row(self) -> bool:
        return len(self.amounts) == 1 and self.kind != "set"

    def taken(self) -> dict[Any, Amount]:
        return {pk: negate(amount) for pk, amount in self.amounts.items()}

    def reservation_columns(self) -> dict[str, Any]:
        """Return those columns of a new reservation that the caller decides."""
        return {
            "counter": self.counter.label,
            "key": self.key,
            "note": self.note,
            "state": HELD,
            "reserved": to_json(self.counter, self.taken()),
            "outcome": "",
        }

    def new_reservation(self, columns: dict[str, Any]) -> Reservation:
        """Return the instance for a reservation that has just been inserted."""
        # It has no id until remember() has noted that. After a rollback, SQLite gives
        # the same id to someone else's reservation.
        values = _with_datetimes(columns) | {"id": None, "ended": None}
        names = [field.attname for field in Reservation._meta.concrete_fields]
        made = Reservation.from_db(self.using, names, [values[name] for name in names])
        remember(made, {"id": columns["id"]})
        return made


def remember(reservation: Reservation, columns: dict[str, Any]) -> None:
    """Give an instance what is now stored, until a rollback."""
    restore_on_rollback(reservation, reservation.database, CHANGING)
    for name, value in _with_datetimes(columns).items():
        setattr(reservation, name, value)


def _with_datetimes(columns: dict[str, Any]) -> dict[str, Any]:
    return columns | {n: to_datetime(columns[n]) for n in TIMES if n in columns}


def already_ended(reservation: Reservation, attempt: str) -> ReservationEnded:
    return ReservationEnded(
        f"{reservation} is already {reservation.state}, so it cannot be {attempt}.",
        pk=reservation.pk,
        key=reservation.key,
        state=reservation.state,
    )


def key_id(counter: str, key: str) -> str:
    """Return the ``id`` of a ``UsedKey``. A model's counters share their keys."""
    return digest(counter.rpartition(".")[0], key, b"key").hex()


def read_change(
    model: type[Model],
    counter: CounterColumn,
    kind: Kind,
    given: Sequence[tuple[Any, Any]],
    *,
    using: str | None = None,
    ttl: Duration | None = None,
    where: Q | None = None,
    key: object = None,
    note: str = "",
    cancel: bool = False,
) -> Change:
    """Read pairs of a row and an amount, and a caller's options."""
    amounts, currency = counter.parse_many(given, signed=kind in ("transfer", "set"))
    if kind == "set" and len(amounts) < len(given):
        raise ValueError("A row is named twice.")
    if not isinstance(cancel, bool):
        raise TypeError(f"cancel must be True or False, not {cancel!r}.")
    if kind in ("take", "reserve"):
        amounts = {pk: negate(amount) for pk, amount in amounts.items()}
    if kind == "transfer" and (excess := total(amounts.values())):
        raise ValueError(f"A transfer must add up to zero, and not to {excess}.")
    if kind in ("reserve", "transfer") and not any(amounts.values()):
        raise ValueError(f"There is nothing to {kind}.")
    rows = (row for row, _amount in given)
    using = using or database_of(rows) or router.db_for_write(model)
    connection = connections[using]
    if kind == "set":
        lowest = min(amounts.values(), default=0)
        if lowest < min(0, counter.sql(connection).least):
            raise ValueError(f"The {counter.field.name} cannot be set to {lowest}.")
    return Change(
        counter,
        model,
        connection,
        kind,
        amounts,
        currency,
        clean_where(where),
        _clean_key(key),
        clean_note(note),
        clean_ttl(ttl),
        cancel,
    )


def _clean_key(key: object) -> str | None:
    if key is None:
        return None
    if isinstance(key, bool) or not isinstance(key, str | int | UUID):
        raise TypeError(f"A key must be text, an int or a UUID, not {key!r}.")
    if not 0 < len(text := str(key)) <= MAX_TEXT or text.isspace():
        raise ValueError(f"A key must have 1 to {MAX_TEXT} characters, not all blank.")
    return _storable(text, "key")


def clean_note(note: object) -> str:
    if not isinstance(note, str | Promise | None):
        raise TypeError(f"A note must be text, not {note!r}.")
    return _storable(str(note), "note") if note else ""


def _storable(text: str, what: str) -> str:
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise ValueError(f"A {what} cannot have a NUL or a lone surrogate in it.")
    return text


def clean_where(where: Any) -> Q | None:
    if where is not None and getattr(where, "conditional", False) is not True:
        raise TypeError(f"where must be a Q object, not {where!r}.")
    return None if where is None else Q(where)


def clean_ttl(ttl: object) -> int | None:
    """Return a reservation's life in microseconds, or ``None`` if it has no end."""
    if ttl is None:
        return None
    seconds = _parse_ttl(ttl) if isinstance(ttl, str) else to_period(ttl, "ttl")
    if seconds > LONGEST_TTL:
        raise ValueError(f"ttl={ttl!r} is over a century. Pass None for no deadline.")
    return round(seconds * 1_000_000)


@lru_cache(maxsize=100)  # Parsing it would be a tenth of a reservation's cost.
def _parse_ttl(text: str) -> float:
    return to_period(text, "ttl")


def to_json(counter: CounterColumn, amounts: Mapping[Any, Amount]) -> str:
    """Return rows and amounts as text that is the same however they were spelled."""
    spelled = {counter.pk.to_object_id(pk): plainly(n) for pk, n in amounts.items()}
    return json.dumps(spelled, sort_keys=True)
