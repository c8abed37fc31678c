"""What an instance knows of its stored row, and the conflict when that is out of date.

It knows the version, and each counter's value as it was read. ``saving`` and ``bulk``
compare these with the row. After a rollback, what the instance knows must be put back
as well, so that is handled here too.
"""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import Any
from uuid import uuid4

from django.db import connections
from django.db.models import Field, Model, QuerySet

from django_distlock.compat.models import awaits_db_default, notes
from django_distlock.db.undo import Savepoint, UndoLog, logs_with_writes, undo_log
from django_distlock.db.waits import report
from django_distlock.exceptions import VersionConflict
from django_distlock.forms import ADJUSTMENTS
from django_distlock.models.fields import (
    ASSIGNED_VERSION,
    LATE_VERSION,
    VersionField,
    counter_fields,
    version_field,
)
from django_distlock.models.rows.selection import for_update

#: In ``notes()``: by column, each counter's value as it was read or last written.
COUNTS = "distlock_counts"
#: In ``notes()``: true once an instance from a history table has been saved.
REVERTED = "distlock_reverted"
#: In ``notes()``: an ``_UncommittedRead``, if the version that was read may be undone.
UNCOMMITTED_READ = "distlock_uncommitted_read"
#: In ``notes()``: the random primary key that a new instance was given by default.
RANDOM_KEY = "distlock_random_key"

#: What JSON and array fields hold, and code may edit in place.
MUTABLE = {dict, list}

#: The values that a row must still have.
Expected = dict["Field[Any, Any]", Any]


def remember_counts(instance: Model, fields: Iterable[Field[Any, Any]]) -> None:
    """Note that the instance's values of these counters are the stored ones."""
    # A new dict, since copies of the instance share the old one.
    known, values = notes(instance), vars(instance)
    counts = known[COUNTS] = known[COUNTS].copy() if COUNTS in known else {}
    for field in fields:
        name = field.attname
        if name in values:
            counts[name] = values[name]
        else:
            counts.pop(name, None)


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
    expected, unchanged = {}, []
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
    return bool(version and assigned and vars(instance).get(version.attname))


def is_expression(value: object) -> bool:
    return hasattr(value, "resolve_expression")


def seen_version(instance: Model, field: Field[Any, Any]) -> int:
    """Return the version that goes with the instance's other values."""
    # A version that was fetched later says nothing of data that was read earlier.
    version = vars(instance).get(field.attname, "deferred")
    if version in ("deferred", notes(instance).get(LATE_VERSION, "deferred")):
        raise ValueError(
            f"This {instance._meta.label} was read without its {field.name}, so a"
            " conflict could not be told. Do not defer that field."
        )
    return int(version or 0)


def set_stored_version(instance: Model, field: VersionField, version: int) -> None:
    """Note that the instance now matches this version of its row."""
    field.set(instance, version)
    known = notes(instance)
    for key in ASSIGNED_VERSION, LATE_VERSION, UNCOMMITTED_READ:
        known.pop(key, None)


class _Checkpoint:
    """An instance's version and counters before a write, for when it is undone.

    If the instance kept version 5 after a rollback, someone else's change would get
    that number, and the instance could overwrite it. If it kept a count that was
    rolled back, its next save would take that for an edit.
    """

    NOTES = COUNTS, ADJUSTMENTS, ASSIGNED_VERSION, REVERTED, UNCOMMITTED_READ

    def __init__(self, instance: Model, others: Iterable[str]) -> None:
        model, values, known = type(instance), vars(instance), notes(instance)
        self._instance = weakref.ref(instance)
        self._adding = instance._state.adding
        self._notes = {key: known[key] for key in self.NOTES if key in known}
        fields = version_field(model), *counter_fields(model)
        self._names = [*(field.attname for field in fields if field), *others]
        self._values = {name: values[name] for name in self._names if name in values}

    def restore(self) -> None:
        if (instance := self._instance()) is not None:
            for name in self._names:
                vars(instance).pop(name, None)  # It may have been deferred.
            vars(instance).update(self._values)
            for key in self.NOTES:
                notes(instance).pop(key, None)
            notes(instance).update(self._notes)
            instance._state.adding = self._adding


def restore_on_rollback(
    instance: Model, using: str, others: Iterable[str] = ()
) -> UndoLog | None:
    """Call it before changing what an instance knows of its row.

    ``others`` names attributes to put back besides its version and its counters.
    Return the open transaction's log, or None in autocommit.
    """
    connection = connections[using]
    if connection.autocommit or connection.get_autocommit():  # That one connects.
        return None
    log = undo_log(connection)
    # Keyed by its state, since instances of one row are equal to each other.
    if instance._state not in log.current.restorers:
        log.current.restorers[instance._state] = _Checkpoint(instance, others).restore
    return log


def note_version_write(version: VersionField, using: str) -> None:
    """Call it before raising versions, so that later reads of them are marked."""
    if not (connection := connections[using]).get_autocommit():
        undo_log(connection).note_write(version.model)


class _UncommittedRead:
    """A row as it was read by a transaction that had raised versions in its table.

    If that is rolled back, the version that was read may be given out again, and
    only the other values can tell the two apart.
    """

    def __init__(self, instance: Model, savepoints: list[Savepoint]) -> None:
        self.savepoints = savepoints
        self.values = values = vars(instance).copy()
        del values["_state"]  # It is where this object is kept.
        if not MUTABLE.isdisjoint(map(type, values.values())):
            for field in instance._meta.concrete_fields:
                if type(value := values.get(field.attname)) in MUTABLE:
                    values[field.attname] = copy.deepcopy(value)

    def __reduce__(self) -> Any:
        return type(None), ()  # A pickle cannot follow the transaction.


def note_read(instance: Model) -> None:
    """Call it when an instance has read its version from the database."""
    logs = logs_with_writes.get(threading.get_ident())
    if logs and (version := version_field(type(instance))):
        # While it is being built, an instance does not know its database yet.
        current = [log.current for log in logs.values()]
        if writers := [each for each in current if version.model in each.tables]:
            notes(instance)[UNCOMMITTED_READ] = _UncommittedRead(instance, writers)


def check_rolled_back_read(instance: Model, version: VersionField, using: str) -> None:
    """Raise a conflict if the instance read a change that was then rolled back."""
    read: _UncommittedRead | None = notes(instance).get(UNCOMMITTED_READ)
    if read is None or not any(each.rolled_back for each in read.savepoints):
        return
    counters = counter_fields(type(instance))  # These change without the version.
    values = {
        field.attname: read.values[field.attname]
        for field in instance._meta.concrete_fields
        if field.attname in read.values and not (field.generated or field in counters)
    }
    rows: QuerySet[Any] = QuerySet(type(instance), using=using)
    row = rows.filter(pk=instance.pk).only(*values).first()
    stored = {} if row is None else {name: vars(row)[name] for name in values}
    if stored != values:
        expected: Expected = {version: seen_version(instance, version)}
        raise conflict(instance, using, expected, stored or None)


def diagnose(instance: Model, using: str, expected: Expected) -> VersionConflict:
    """Return the conflict for a row that did not hold what was expected."""
    table = next(iter(expected)).model
    rows: QuerySet[Any] = QuerySet(table, using=using)
    connection = connections[using]
    if connection.vendor == "mysql" and connection.in_atomic_block:
        rows = for_update(rows)  # A plain read could be answered from an old snapshot.
    row = rows.filter(pk=key_in(table, instance)).order_by()
    found = next(iter(row.values(*(field.attname for field in expected))), None)
    return conflict(instance, using, expected, found)


def key_in(table: type[Model], instance: Model) -> Any:
    """Return the instance's primary key in one of its tables."""
    pk = table._meta.pk
    value = getattr(instance, pk.attname)
    return value if table._meta.is_composite_pk else pk.to_python(value)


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
        notes(instance)[RANDOM_KEY] = vars(instance).get(pk.attname)


def may_reuse_key(instance: Model, table: type[Model]) -> bool:
    """Return whether an instance about to be inserted may have a deleted row's key."""
    key = getattr(instance, table._meta.pk.attname)
    random_key = notes(instance).pop(RANDOM_KEY, None)  # It is new only this once.
    return not (key is None or is_expression(key) or key == random_key)


def conflict(
    instance: Model,
    using: str,
    expected: Expected,
    found: dict[str, Any] | None,
) -> VersionConflict:
    """Return the error for a stale instance, and report it to the history."""
    differing = (f for f in expected if found and found[f.attname] != expected[f])
    field = next(differing, next(iter(expected)))
    label, was = instance._meta.label, expected[field]
    now = None if found is None else found[field.attname]
    if found is None:
        what = "has been deleted"
    elif was == now:
        what = "has changed: the change that was read was rolled back"
    else:
        what = f"has changed: its {field.name} was {was} and is {now}"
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
