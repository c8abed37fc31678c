"""What follows each change to a counter: its journal entry, and ``counter_changed``.

The mixins' methods know their amounts. For ``save()`` and the bulk methods, the rows
are read before and after the write, which also covers expressions and defaults.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Case, F, Model, QuerySet

from django_distlock.compat.caches import fresh_reads
from django_distlock.exceptions import CounterReserved
from django_distlock.models.amounts import Amount, add, from_database, subtract, total
from django_distlock.models.counters import records
from django_distlock.models.counters.column import CounterColumn, latest
from django_distlock.models.rows.loaded import keys_of
from django_distlock.models.tables.counters import (
    DELETED,
    JournalEntry,
    ReservedAmount,
    has_reservations,
    to_datetime,
)
from django_distlock.signals import counter_changed
from django_distlock.utils import batches

_editor: ContextVar[str] = ContextVar("distlock_editor", default="")


class Cause(NamedTuple):
    """What an entry says of why it was made."""

    kind: str
    key: str | None = None
    note: str = ""
    reservation_id: Any = None


class Movement(NamedTuple):
    """An amount that was added to one row, and the value that this left."""

    pk: Any
    amount: Amount
    value: Any
    cause: Cause

    def columns(self, counter: CounterColumn, at: Any) -> dict[str, Any]:
        return {
            "counter": counter.label,
            "object_id": counter.pk.to_object_id(self.pk),
            "amount": self.amount,
            "value": self.value,
            "at": at,
            **self.cause._asdict(),
        }


def entry_time(connection: BaseDatabaseWrapper, now: int | None = None) -> Any:
    """Return a reading of ``Clock``, or a new one, as a parameter for ``at``."""
    moment = to_datetime(now or records.now(connection))
    return connection.ops.adapt_datetimefield_value(moment)


def write_entries(
    counter: CounterColumn,
    connection: BaseDatabaseWrapper,
    movements: Sequence[Movement],
    now: int | None = None,
) -> None:
    """Add to the journal, if there is one. The rows must be locked."""
    if counter.journal and movements:
        at = entry_time(connection, now)
        entries = [movement.columns(counter, at) for movement in movements]
        records.insert(connection, JournalEntry, entries)


def has_receivers(counter: CounterColumn) -> bool:
    listening = counter_changed.receivers  # Far quicker to ask, and usually empty.
    return bool(listening) and counter_changed.has_listeners(counter.model)


def announce(counter: CounterColumn, using: str, movements: Sequence[Movement]) -> None:
    """Send ``counter_changed`` once the changes are committed."""
    if movements and has_receivers(counter):
        records.after_commit(using, partial(_send, counter, movements))


def _send(counter: CounterColumn, movements: Sequence[Movement]) -> None:
    for pk, amount, value, _cause in movements:
        # A receiver's error is logged. Raised, it would pass for a failed change.
        counter_changed.send_robust(
            counter.model, pk=pk, field=counter.field.name, amount=amount, value=value
        )


@contextmanager
def edited_by(name: str) -> Iterator[None]:
    """Name someone in the notes of the entries that the block's saves make."""
    token = _editor.set(name)
    try:
        yield
    finally:
        _editor.reset(token)


def signed(note: str) -> str:
    if editor := _editor.get():
        return f"{note} by {editor}"
    return note


def is_assignment(field: Any, value: Any) -> bool:
    """Return False for a value such as ``F("stock") + 1``, which is relative."""
    if isinstance(value, F):
        return value not in (F(field.name), F(field.attname))
    if isinstance(value, Case):
        results = [*(when.result for when in value.cases), value.default]
        return any(is_assignment(field, result) for result in results)
    parts: list[Any] = getattr(value, "get_source_expressions", list)()
    return all(is_assignment(field, part) for part in parts)


@fresh_reads()
def refuse_if_reserved(counter: CounterColumn, using: str, pks: Iterable[Any]) -> None:
    """Lock rows that are to be assigned a number. It needs a transaction."""
    if not has_reservations(using):
        return
    values = lock_values(counter, using, pks)
    for shares in counter.records(ReservedAmount.objects.using(using), values):
        amounts = shares.values_list("object_id", "amount")
        # The plain read is first, since locking a share could deadlock with its sale.
        if found := amounts or latest(amounts):
            first = found[0][0]
            held = total(amount for object_id, amount in found if object_id == first)
            pk = counter.pk.from_object_id(first)
            raise _reserved(counter, pk, values[pk], from_database(held, counter.field))


def _reserved(
    counter: CounterColumn, pk: Any, value: Amount, held: Amount
) -> CounterReserved:
    label = counter.model._meta.label
    cures = "set_balance() for the total, or deposit() and withdraw()"
    if getattr(counter.model, "_stock", None) is counter:
        cures = "set_stock() for what is on hand, or add_stock() and take_stock()"
    return CounterReserved(
        f"Reservations have taken {held} off the {counter.field.name} of {label} {pk},"
        f" and a number that is assigned cannot say whether it includes that. Use"
        f" {cures}.",
        model=label,
        pk=pk,
        field=counter.field.name,
        expected=value,
        found=value,
        reserved=held,
    )


def is_watched(counter: CounterColumn) -> bool:
    """Return whether an edit must be recorded, which costs it two more reads."""
    return counter.journal or has_receivers(counter)


def lock_values(
    counter: CounterColumn, using: str, pks: Iterable[Any]
) -> dict[Any, Amount]:
    """Lock those of some rows that exist, and return their values."""
    return {
        pk: row.value
        for batch in batches(sorted(pks))
        for pk, row in counter.read(connections[using], batch, lock=True).items()
    }


@contextmanager
def recording(
    counters: Iterable[CounterColumn], using: str, objs: Sequence[Model]
) -> Iterator[None]:
    """Record what the block writes to these objects' rows. It needs a transaction."""
    before = {c: lock_values(c, using, keys_of(c.model, objs)) for c in counters}
    yield
    for counter, values in before.items():
        record_writes(counter, using, keys_of(counter.model, objs), values)


@fresh_reads()
def record_writes(
    counter: CounterColumn, using: str, pks: Iterable[Any], before: Mapping[Any, Amount]
) -> None:
    """Record what was written to some rows, given the values of those that existed."""
    after = lock_values(counter, using, pks)
    new = [pk for pk in after if pk not in before] if counter.journal else []
    before = dict(before)
    # One of them has entries if a rival has inserted it since ``before`` was read.
    for entries in counter.records(JournalEntry.objects.using(using), new):
        for object_id, amount in entries.values_list("object_id", "amount"):
            pk = counter.pk.from_object_id(object_id)
            before[pk] = add(before.get(pk, 0), from_database(amount, counter.field))
    opened = Cause("open", note=signed("Opening value"))
    edited = Cause("edit", note=signed("Edited"))
    openings = []
    edits = []
    for pk, value in after.items():
        if pk not in before:
            openings.append(Movement(pk, value, value, opened))
        elif amount := subtract(value, before[pk]):
            edits.append(Movement(pk, amount, value, edited))
    moved = [opening for opening in openings if opening.amount] + edits
    write_entries(counter, connections[using], moved)
    announce(counter, using, edits)


def record_inserts(counter: CounterColumn, using: str, pks: set[Any]) -> None:
    """Call it in the transaction that has inserted some rows."""
    disown(counter, using, pks)
    if counter.journal:
        record_writes(counter, using, pks, {})


@fresh_reads()
def disown(
    counter: CounterColumn, using: str, pks: set[Any], *, unless_stored: bool = False
) -> None:
    """Keep new rows from inheriting the records of deleted ones that had their keys.

    With ``unless_stored``, the rows are yet to be inserted, and some may exist already.
    """
    if not (pks and (counter.journal or has_reservations(using))):
        return
    tables: list[Any] = [ReservedAmount]
    if counter.journal:
        tables.append(JournalEntry)
        if unless_stored:  # So as not to read all the entries of those that exist.
            pks = pks - lock_values(counter, using, pks).keys()
    for table in tables:
        everything: QuerySet[Any] = QuerySet(table, using=using)
        found = [
            record
            for batch in counter.records(everything, pks)
            for record in batch.values_list("pk", "object_id")
        ]
        # The rows are read second, so a record that has none now is an old one.
        stored = lock_values(counter, using, pks) if found and unless_stored else {}
        keep = set(map(counter.pk.to_object_id, stored))
        old = [pk for pk, object_id in found if object_id not in keep]
        records.update(connections[using], table, old, counter=counter.label + DELETED)
