"""What an instance knows of its stored row, and the conflict when that is out of date.

It knows the version, and the value of each counter and exempt field as it was read.
``versions`` compares these with the row. After a rollback, what the instance knows must
be put back as well, so that is handled here too.
"""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID, uuid4

from django.core.exceptions import SynchronousOnlyOperation
from django.db import DatabaseError, connections
from django.db.models import DEFERRED, Field, Model

from django_distlock.compat.caches import fresh_reads
from django_distlock.compat.models import awaits_db_default, notes
from django_distlock.db.retries import report
from django_distlock.db.transactions import transaction_of, writing
from django_distlock.db.undo import Savepoint, UndoLog, logs_with_writes, undo_log
from django_distlock.exceptions import VersionConflict
from django_distlock.forms import ADJUSTMENTS
from django_distlock.models.fields import (
    ASSIGNED_VERSION,
    LATE_VERSION,
    VersionField,
    counter_fields,
    version_field,
)
from django_distlock.models.rows.locking import all_rows, for_update, read_locked

#: In ``notes()``: by column, each counter's value as it was read or last written.
COUNTS = "distlock_counts"
#: In ``notes()``: the same for the fields that are exempt from the version.
EXEMPT = "distlock_exempt"
#: In ``notes()``: true once an instance from a history table has been saved.
REVERTED = "distlock_reverted"
#: In ``notes()``: an ``_Uncommitted``, if the instance's version may yet be undone.
UNCOMMITTED = "distlock_uncommitted"
#: In ``notes()``: the random primary key that a new instance was given by default.
RANDOM_KEY = "distlock_random_key"
#: The notes that a rollback puts back.
RESTORED = {COUNTS, EXEMPT, ADJUSTMENTS, ASSIGNED_VERSION, REVERTED, UNCOMMITTED}

#: What JSON and array fields hold, and code may edit in place.
MUTABLE = {dict, list}
#: What other fields hold that nobody can edit in place.
IMMUTABLE = type(None), int, str, date, time, timedelta, float, Decimal, UUID

#: The values that a row must still have.
Expected = dict["Field[Any, Any]", Any]


def remember_counts(instance: Model, fields: Collection[Field[Any, Any]]) -> None:
    """Note that the instance's values of these counters are the stored ones."""
    if not fields:
        return
    known = notes(instance)
    # A new dict, since copies of the instance share the old one.
    counts = known[COUNTS] = dict(known.get(COUNTS, ()))
    values = instance.__dict__
    for field in fields:
        if field.attname in values:
            counts[field.attname] = values[field.attname]
        else:
            counts.pop(field.attname, None)


def remember_exempt(instance: Model, names: Collection[str] | None = None) -> None:
    """Note that these exempt fields, or else all of them, are as they are stored."""
    if not (exempt := instance._meta.distlock_exempt):  # type: ignore[attr-defined]
        return
    known = notes(instance)
    stored = known[EXEMPT] = dict(known.get(EXEMPT, ()))
    for name, column in exempt.items():
        if (names is None or name in names) and column in instance.__dict__:
            value = instance.__dict__[column]
            if isinstance(value, IMMUTABLE):
                stored[column] = value
            elif type(value) in MUTABLE:
                stored[column] = copy.deepcopy(value)
            else:  # An edit in place could not be seen, so it is always written.
                stored.pop(column, None)


def unchanged_exempt(instance: Model) -> list[str]:
    """Return the columns of the exempt fields that the instance has not edited."""
    stored = notes(instance).get(EXEMPT, {})
    values = instance.__dict__
    return [name for name in stored if name in values and values[name] == stored[name]]


def take_from_row(instance: Model, stored: dict[str, Any]) -> None:
    """Give an instance some values that have just been read from its row."""
    for column, value in stored.items():
        setattr(instance, column, value)
    counters = counter_fields(type(instance))
    remember_counts(instance, [field for field in counters if field.attname in stored])
    remember_exempt(instance, stored)


@fresh_reads()
def read_kept(model: Any, pk: Any, using: str, lock: bool = True) -> dict[str, Any]:
    """Return what a revert leaves alone: a row's version, counts and exempt fields."""
    names = [
        field.attname
        for field in model._meta.concrete_fields
        if field is version_field(model)
        or field in counter_fields(model)
        or field.attname in model._meta.distlock_exempt
    ]
    rows = all_rows(model, using)
    if not lock:
        return rows.filter(pk=pk).values(*names).first() or {}
    with writing(using, model._meta.label):
        found = next(iter(read_locked(rows, [pk], names).values()), None)
    return {name: found[name] for name in names if found}


def keep_from_row(instance: Model, using: str, *, lock: bool) -> bool:
    """Give ``read_kept()`` to an old record. Return whether its row still exists."""
    kept = read_kept(type(instance), instance.pk, using, lock)
    take_from_row(instance, kept)
    note_current(instance)
    return bool(kept)


def fill_in_db_defaults(instance: Model, fields: Iterable[Field[Any, Any]]) -> None:
    """Use a counter's constant ``db_default``, which MySQL would not tell us of."""
    for field in fields:
        constant = isinstance(field.db_default, int | Decimal)
        if constant and awaits_db_default(instance, field):
            setattr(instance, field.attname, field.db_default)


def changed_counts(
    instance: Model, fields: Iterable[Field[Any, Any]], *, was_read: bool = True
) -> tuple[Expected, list[Field[Any, Any]]]:
    """Sort counters into those that were edited and those that were not.

    Return the values that the row must still have for the edits to be stored, and the
    counters to leave out. One that was never read, or was given an expression, is in
    neither, and so is written unchecked.
    """
    expected = {}
    unchanged = []
    counts = notes(instance).get(COUNTS, {}) if was_read else {}
    for field in fields:
        value = getattr(instance, field.attname)
        if is_expression(value):
            continue
        value = field.to_python(value)
        read = field.attname in counts and not is_expression(counts[field.attname])
        if read and value == field.to_python(counts[field.attname]):
            unchanged.append(field)
        elif carries_version(instance, was_read):
            # The count is as old as the version that it came with. Sales leave the
            # version alone, so only the count itself can show that it is current.
            expected[field] = value
        elif read:
            expected[field] = field.to_python(counts[field.attname])
    return expected, unchanged


def carries_version(instance: Model, was_read: bool = True) -> bool:
    """Return whether the version came from elsewhere, such as a file or a request."""
    version = version_field(type(instance))
    assigned = not was_read or notes(instance).get(ASSIGNED_VERSION)
    return bool(version and assigned and instance.__dict__.get(version.attname))


def is_expression(value: object) -> bool:
    return hasattr(value, "resolve_expression")


def seen_version(instance: Model, field: Field[Any, Any]) -> int:
    """Return the version that goes with the instance's other values."""
    # A version that was fetched later says nothing of data that was read earlier.
    version = instance.__dict__.get(field.attname, DEFERRED)
    if version in (DEFERRED, notes(instance).get(LATE_VERSION, DEFERRED)):
        raise ValueError(
            f"This {instance._meta.label} was read without its {field.name}, so a"
            " conflict could not be told. Do not defer that field."
        )
    return int(version or 0)


def note_current(instance: Model) -> None:
    """Note that the instance's version has just come from its row."""
    known = notes(instance)
    for key in ASSIGNED_VERSION, LATE_VERSION, UNCOMMITTED:
        known.pop(key, None)


def _checkpoint(instance: Model, others: Iterable[str]) -> Callable[[], None]:
    """Return what puts back an instance's version and counters, if a write is undone.

    If the instance kept version 5 after a rollback, someone else's change would get
    that number, and the instance could overwrite it. If it kept a count that was
    rolled back, its next save would take that for an edit.
    """
    fields = version_field(type(instance)), *counter_fields(type(instance))
    names = [*(field.attname for field in fields if field), *others]
    values = {n: instance.__dict__[n] for n in names if n in instance.__dict__}
    known = {key: value for key, value in notes(instance).items() if key in RESTORED}
    adding = instance._state.adding
    reference = weakref.ref(instance)

    def restore() -> None:
        if (row := reference()) is not None:
            for name in names:
                row.__dict__.pop(name, None)  # It may have been deferred.
            row.__dict__.update(values)
            for key in RESTORED:
                notes(row).pop(key, None)
            notes(row).update(known)
            row._state.adding = adding

    return restore


class Write:
    """Keeps instances in step with a write to their rows, and with its rollback."""

    def __init__(self, using: str) -> None:
        self.using = using
        #: The undo log of the open transaction. Autocommit needs none.
        self.log: UndoLog | None = None
        connection = connections[using]
        if not (connection.autocommit or connection.get_autocommit()):  # It connects.
            transaction_of(connection)  # It tells the log of rollbacks.
            self.log = undo_log(connection)

    def will_change(self, instance: Model, others: Iterable[str] = ()) -> None:
        """Have a rollback restore its version, its counters and these attributes."""
        if self.log:
            restorers = self.log.current.restorers
            # Keyed by its state, since instances of one row are equal to each other.
            if instance._state not in restorers:
                restorers[instance._state] = _checkpoint(instance, others)

    def raises(self, version: VersionField) -> None:
        """Have later reads of the table's versions marked as uncommitted."""
        if self.log:
            self.log.note_write(version.model)

    def stored(self, instance: Model, version: VersionField) -> None:
        """Note that the instance has stored the version that it now has."""
        note_current(instance)
        self._mark(instance, version)

    def bumped(self, instances: Iterable[Model], version: VersionField) -> None:
        """Add one to each instance's version, as was done to its row's, unchecked."""
        for instance in {id(each): each for each in instances}.values():
            if version.attname in instance.__dict__:
                self.will_change(instance)
                version.set(instance, getattr(instance, version.attname) + 1)
                earlier = notes(instance).get(UNCOMMITTED)
                if not (earlier and earlier.may_be_undone()):
                    self._mark(instance, version)

    def _mark(self, instance: Model, version: VersionField) -> None:
        """Make copies of the instance stale if this write is rolled back."""
        if self.log:
            self.raises(version)
            row = type(instance), instance.pk, self.using
            notes(instance)[UNCOMMITTED] = _Uncommitted([self.log.current], row=row)


def restore_on_rollback(
    instance: Model, using: str, others: Iterable[str] = ()
) -> None:
    """Call it before changing what an instance knows of its row."""
    Write(using).will_change(instance, others)


@dataclass(eq=False, repr=False)
class _Uncommitted:
    """A version that was read or written in a transaction that may be rolled back.

    The number would then be given out again, and only the row's other values could
    tell the two apart. A read has those values. After a write, the instance may hold
    others than the database stored, so this has the ``row`` to read them from.
    """

    #: None in a pickle, which cannot follow the transaction.
    savepoints: list[Savepoint] | None
    values: dict[str, Any] | None = None
    row: tuple[type[Model], Any, str] | None = None

    def may_be_undone(self) -> bool:
        if self.savepoints is None:
            return True
        return any(savepoint.committed is False for savepoint in self.savepoints)

    def __deepcopy__(self, memo: object) -> _Uncommitted:
        return self

    def __reduce__(self) -> Any:
        if self.savepoints and all(each.committed for each in self.savepoints):
            return type(None), ()
        values = self.values
        if self.row and not self.may_be_undone():
            # With no values to compare, the copy's save is refused.
            with suppress(DatabaseError, SynchronousOnlyOperation):
                values = _read_values(*self.row)
        return _Uncommitted, (None, values)


def _versioned_values(instance: Model) -> dict[str, Any]:
    """Return those of an instance's values that change only with its version."""
    meta: Any = instance._meta
    values = {}
    for field in meta.concrete_fields:
        name = field.attname
        if field.generated or field in meta.distlock_counters:
            continue
        if name in instance.__dict__ and name not in meta.distlock_exempt:
            value = instance.__dict__[name]
            if type(value) in MUTABLE:
                value = copy.deepcopy(value)
            elif isinstance(value, memoryview):  # It could not be pickled.
                value = bytes(value)
            values[name] = value
    return values


@fresh_reads()
def _read_values(model: type[Model], pk: Any, using: str) -> dict[str, Any] | None:
    row = all_rows(model, using).filter(pk=pk).first()
    return None if row is None else _versioned_values(row)


def note_read(instance: Model) -> None:
    """Call it when an instance has read its version from the database."""
    logs = logs_with_writes.get(threading.get_ident())
    if logs and (version := version_field(type(instance))):
        # While it is being built, an instance does not know its database yet.
        current = [log.current for log in logs.values()]
        if writers := [each for each in current if version.model in each.tables]:
            values = _versioned_values(instance)
            notes(instance)[UNCOMMITTED] = _Uncommitted(writers, values)


def check_rolled_back(instance: Model, version: VersionField, using: str) -> None:
    """Raise a conflict if the instance's version is one that was rolled back."""
    seen: _Uncommitted | None = notes(instance).get(UNCOMMITTED)
    if seen is None or not seen.may_be_undone():
        return
    stored = _read_values(type(instance), instance.pk, using)
    if not (stored and seen.values and seen.values.items() <= stored.items()):
        expected: Expected = {version: seen_version(instance, version)}
        raise conflict(instance, using, expected, stored)


@fresh_reads()
def diagnose(instance: Model, using: str, expected: Expected) -> VersionConflict:
    """Return the conflict for a row that did not hold what was expected."""
    table = next(iter(expected)).model
    rows = all_rows(table, using)
    connection = connections[using]
    if connection.vendor == "mysql" and connection.in_atomic_block:
        rows = for_update(rows)  # A plain read could be answered from an old snapshot.
    row = rows.filter(pk=key_in(table, instance)).order_by()
    found = row.values(*(field.attname for field in expected))
    return conflict(instance, using, expected, next(iter(found), None))


def key_in(table: type[Model], instance: Model) -> Any:
    """Return the instance's primary key in one of its tables."""
    pk = table._meta.pk
    value = getattr(instance, pk.attname)
    if table._meta.is_composite_pk:
        return value
    return pk.to_python(value)


def keys_of(table: type[Model], objs: Iterable[Model]) -> set[Any]:
    """Return those of some objects' keys in one of their tables that are known."""
    name = table._meta.pk.attname
    known = (obj for obj in objs if not is_expression(getattr(obj, name)))
    return {key_in(table, obj) for obj in known} - {None}


def note_random_key(
    instance: Model, table: type[Model], given: Collection[str]
) -> None:
    """Call it for a new instance, with the names of the values that it was given."""
    pk = table._meta.pk
    if pk.default is uuid4 and "pk" not in given and pk.attname not in given:
        notes(instance)[RANDOM_KEY] = instance.__dict__.get(pk.attname)


def may_reuse_key(instance: Model, table: type[Model]) -> bool:
    """Return whether an instance about to be inserted may have a deleted row's key."""
    key = getattr(instance, table._meta.pk.attname)
    random_key = notes(instance).pop(RANDOM_KEY, None)  # It is new only this once.
    return not (key is None or is_expression(key) or key == random_key)


def conflict(
    instance: Model, using: str, expected: Expected, found: dict[str, Any] | None
) -> VersionConflict:
    """Return the error for a stale instance, and report it to the history."""
    differing = (f for f in expected if found and found[f.attname] != expected[f])
    field = next(differing, next(iter(expected)))
    label = instance._meta.label
    was = expected[field]
    now = None
    what = "has been deleted"
    if found is not None:
        now = found[field.attname]
        what = f"has changed: its {field.name} was {was} and is {now}"
        if was == now:
            what = "has changed: the change that was read was rolled back"
    message = f"Since it was read, {label} {instance.pk} {what}."
    is_count = field in counter_fields(type(instance))
    if is_count and carries_version(instance, not instance._state.adding):
        message += (
            f" A {field.name} that arrives with a version is compared, not stored."
            f" Leave out the {field.name} to keep it, or the version to replace it."
        )
    report("conflict", using, label, pk=instance.pk)
    return VersionConflict(
        message, model=label, pk=instance.pk, field=field.name, expected=was, found=now
    )
