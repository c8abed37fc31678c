"""What follows each change to a counter: its journal entry, and ``counter_changed``.

The mixins' methods know their amounts. For ``save()`` and the bulk methods, the rows
are read before and after the write, which also covers expressions and defaults.
The audit, which compares the entries with the columns, is here too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import F, Model
from django.utils import timezone

from django_distlock.db.transactions import writing
from django_distlock.models.amounts import Amount, add, from_database, subtract
from django_distlock.models.counters.column import CounterColumn, count_of, insert
from django_distlock.models.rows.loaded import keys_of
from django_distlock.models.tables.counters import (
    JournalEntry,
    ReservedAmount,
    has_reservations,
)
from django_distlock.signals import counter_changed
from django_distlock.utils import batches

ENTRY_COLUMNS = "counter", "object_id", "amount", "key", "note", "value", "at"
#: Added to ``counter`` in the records of a deleted row whose key is used again.
DELETED = " (deleted)"


class Movement(NamedTuple):
    """An amount that was added to one row, and the value that this left."""

    pk: Any
    amount: Amount
    value: Amount
    key: str | None = None
    note: str = ""


def write_entries(
    counter: CounterColumn,
    connection: BaseDatabaseWrapper,
    movements: Sequence[Movement],
) -> None:
    """Add to the journal, if there is one. The rows must be locked."""
    if counter.journal:
        now = connection.ops.adapt_datetimefield_value(timezone.now())
        name = counter.pk.to_object_id
        rows = [
            (counter.label, name(pk), amount, key, note, value, now)
            for pk, amount, value, key, note in movements
        ]
        insert(connection, JournalEntry, ENTRY_COLUMNS, rows)


def has_receivers(counter: CounterColumn) -> bool:
    listening = counter_changed.receivers  # Far quicker to ask, and usually empty.
    return bool(listening) and counter_changed.has_listeners(counter.model)


def announce(counter: CounterColumn, using: str, movements: Sequence[Movement]) -> None:
    """Send ``counter_changed`` once the changes are committed."""
    if movements and has_receivers(counter):
        # Where transactions are managed by hand, on_commit() needs an atomic block.
        manual = not transaction.get_autocommit(using)
        with transaction.atomic(using, savepoint=False) if manual else nullcontext():
            transaction.on_commit(partial(_send, counter, movements), using)


def _send(counter: CounterColumn, movements: Sequence[Movement]) -> None:
    for pk, amount, value, _key, _note in movements:
        # A receiver's error is logged. Raised, it would pass for a failed change.
        counter_changed.send_robust(
            counter.model, pk=pk, field=counter.field.name, amount=amount, value=value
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


def record_writes(
    counter: CounterColumn, using: str, pks: Iterable[Any], before: Mapping[Any, Amount]
) -> None:
    """Record what was written to some rows, given the values of those that existed."""
    after = lock_values(counter, using, pks)
    new = [pk for pk in after if pk not in before] if counter.journal else []
    before = dict(before)
    # One of them has entries if a rival has inserted it since ``before`` was read.
    for _id, object_id, amount in _records(JournalEntry, counter, using, new):
        pk = counter.pk.from_object_id(object_id)
        before[pk] = add(before.get(pk, 0), from_database(amount, counter.field))
    openings, edits = [], []
    for pk, value in after.items():
        if pk not in before:
            openings.append(Movement(pk, value, value, note="Opening value"))
        elif amount := subtract(value, before[pk]):
            edits.append(Movement(pk, amount, value, note="Edited"))
    moved = [opening for opening in openings if opening.amount] + edits
    write_entries(counter, connections[using], moved)
    announce(counter, using, edits)


def record_inserts(counter: CounterColumn, using: str, pks: set[Any]) -> None:
    """Call it in the transaction that has inserted some rows."""
    disown(counter, using, pks)
    if counter.journal:
        record_writes(counter, using, pks, {})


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
        found = _records(table, counter, using, pks)
        # The rows are read second, so a record that has none now is an old one.
        stored = lock_values(counter, using, pks) if found and unless_stored else {}
        keep = set(map(counter.pk.to_object_id, stored))
        for ids in batches([pk for pk, object_id, _ in found if object_id not in keep]):
            old = table.objects.using(using).filter(pk__in=ids)
            old.update(counter=counter.label + DELETED)


def _records(
    table: type[Model], counter: CounterColumn, using: str, pks: Iterable[Any]
) -> list[tuple[int, str, Any]]:
    """Return the ``id``, ``object_id`` and ``amount`` of some rows' records."""
    found = []
    for batch in batches(list(map(counter.pk.to_object_id, pks))):
        with connections[using].cursor() as cursor:
            cursor.execute(
                f"SELECT id, object_id, amount FROM {table._meta.db_table} WHERE"
                f" counter = %s AND object_id IN ({', '.join(['%s'] * len(batch))})",
                [counter.label, *batch],
            )
            found += cursor.fetchall()
    return found


class Discrepancy(NamedTuple):
    """A row whose entries do not add up to its column."""

    pk: Any
    value: Amount
    entries: Amount


def audit(
    counter: CounterColumn, using: str, pks: Sequence[Any] | None = None
) -> Iterator[Discrepancy]:
    """Compare columns with entries. One statement sees both, so sales can go on."""
    rows = (
        counter.rows(using) if pks is None else counter.rows(using).filter(pk__in=pks)
    )
    wrong = rows.annotate(
        distlock_value=count_of(counter.field),
        distlock_entries=counter.sum_for_outer_row(JournalEntry.objects.all()),
    ).exclude(distlock_value=F("distlock_entries"))
    found = wrong.order_by("pk").values_list("pk", "distlock_value", "distlock_entries")
    for pk, *numbers in found:
        yield Discrepancy(pk, *(from_database(n, counter.field) for n in numbers))


def reconcile(
    counter: CounterColumn, using: str, pks: Sequence[Any], note: str
) -> None:
    """Accept some rows' columns as they are, with an entry for each difference."""
    for batch in batches(pks):
        with writing(using, counter.model._meta.label):
            lock_values(counter, using, batch)
            corrections = [
                Movement(pk, subtract(value, entries), value, note=note)
                for pk, value, entries in audit(counter, using, batch)
            ]
            write_entries(counter, connections[using], corrections)
