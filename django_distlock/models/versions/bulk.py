"""What ``save()`` does for versions and counters, for many rows at once.

``LockingQuerySet`` wraps Django's ``update()``, ``bulk_update()`` and ``bulk_create()``
in the functions here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

from django.db import IntegrityError, connections, transaction
from django.db.models import F, Field, Model, Q, QuerySet, Value

from django_distlock.compat.models import notes
from django_distlock.db.transactions import writing
from django_distlock.db.waits import snapshot_conflicts
from django_distlock.models.counters import journal
from django_distlock.models.counters.column import CounterColumn, counters_of
from django_distlock.models.fields import (
    SeenVersion,
    VersionField,
    counter_fields,
    version_field,
)
from django_distlock.models.rows import loaded
from django_distlock.models.rows.loaded import Expected, key_in, keys_of
from django_distlock.models.rows.selection import for_update, in_key_order, read_locked
from django_distlock.utils import batches

#: The instances whose ``save()`` has begun and not ended.
_saving: ContextVar[tuple[Model, ...]] = ContextVar("distlock_saving", default=())
#: In ``notes()``: the database to which that save has by now written the row.
WRITTEN_TO = "distlock_written_to"

#: How many rows one query looks up by their unique columns. SQLite limits its depth.
LOOKUPS_PER_QUERY = 200


def _table(model: type[Model], using: str) -> QuerySet[Any]:
    """Return all rows of a model, whatever its managers would hide or add."""
    return QuerySet(model, using=using)


@contextmanager
def saving(instance: Model, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Surround a save, so that an ``update()`` from inside it counts as part of it."""
    others = _saving.get()
    if any(other is instance for other in others):
        yield
        return
    notes(instance).pop(WRITTEN_TO, None)
    _saving.set((*others, instance))
    try:
        yield
    finally:
        _saving.set(others)


def update(
    rows: QuerySet[Any], using: str, values: dict[str, Any], run: Callable[..., int]
) -> int:
    """Update some versioned rows with ``run(**values)``, and raise their versions."""
    model, version = rows.model, version_field(rows.model)
    assert version is not None
    loaded.note_version_write(version, using)
    seen = values.get(version.name)
    if checking := isinstance(seen, SeenVersion):
        del values[version.name]
    values.setdefault(version.name, F(version.name) + 1)
    several_tables = version.model is not model._meta.concrete_model
    # The instances whose own save() or receivers are making this update.
    saved = [
        instance
        for instance in _saving.get()
        if isinstance(instance, version.model)
        and notes(instance).get(WRITTEN_TO) == using
    ]
    if not (saved or several_tables or checking):
        return run(**values)
    with writing(using, model._meta.label), ExitStack() as stack:
        # For two tables Django reads the matching keys, and then updates by key alone.
        # The lock keeps the filter true in between.
        if several_tables or checking:
            matching = _table(model, using).filter(
                pk__in=rows.using(using).values("pk")
            )
            locking = for_update(in_key_order(matching))
            for found in locking.values(version.attname, "pk"):
                if checking and found[version.attname] != seen:
                    stale = matching.get(pk=found["pk"])
                    raise loaded.conflict(stale, using, {version: seen}, found)
        for instance in saved:
            stack.enter_context(_following(instance, using, values))
        return run(**values)


@contextmanager
def _following(instance: Model, using: str, names: Collection[str]) -> Iterator[None]:
    """Keep an instance current through an update by its own save, or by a receiver."""
    version = version_field(type(instance))
    assert version is not None
    table, key = _table(version.model, using), key_in(version.model, instance)

    def stored() -> Any:
        return read_locked(table, [key], [version.attname]).get(key, {})

    before = stored()
    yield
    was_current = before.get(version.attname) == vars(instance).get(version.attname)
    if was_current and stored() != before:
        loaded.restore_on_rollback(instance, using)
        own = {n for f in instance._meta.concrete_fields for n in (f.name, f.attname)}
        instance.refresh_from_db(using, [name for name in names if name in own])


@contextmanager
def checked(
    rows: QuerySet[Any], objs: Sequence[Model], names: list[str]
) -> Iterator[list[str]]:
    """Lock and check the rows of a ``bulk_update()``, and yield the fields to write."""
    version = version_field(rows.model)
    counters = [field for field in counter_fields(rows.model) if field.name in names]
    with writing(rows.db, rows.model._meta.label):
        writes = _plan(rows, objs, version, counters) if version or counters else []
        for obj, values in writes:
            loaded.restore_on_rollback(obj, rows.db)
            vars(obj).update(values)
        # Objects built by hand hold F() for now, and get their 0 back afterwards.
        unread = [
            obj
            for obj, values in writes
            if any(map(loaded.is_expression, values.values()))
        ]
        written = (counters_of(rows.model)[field] for field in counters)
        with journal.recording(filter(journal.is_watched, written), rows.db, objs):
            yield list({*names, version.name} if version else names)
    for obj in objs:
        loaded.remember_counts(obj, counters)
    if version:
        for obj in unread:
            version.set(obj, 0)
        for obj in objs:
            loaded.set_stored_version(obj, version, getattr(obj, version.attname))


def _plan(
    rows: QuerySet[Any],
    objs: Sequence[Model],
    version: VersionField | None,
    counters: list[Field[Any, Any]],
) -> list[tuple[Model, dict[str, Any]]]:
    """Return what each object has to write, or raise for the first that is stale."""
    names = [field.attname for field in (version, *counters) if field]
    keys = {key_in(rows.model, obj) for obj in objs}
    with snapshot_conflicts(rows.db, rows.model._meta.label):
        stored = read_locked(rows, keys, names)
    writes = []
    for obj in objs:
        found, was_read = stored.get(key_in(rows.model, obj)), not obj._state.adding
        expected: Expected = {}
        values: dict[str, Any] = {}
        if version:
            loaded.check_rolled_back_read(obj, version, rows.db)
            seen = loaded.seen_version(obj, version)
            if was_read or seen:
                expected[version], values[version.attname] = seen, seen + 1
            else:
                # Built by hand, as set_<related>_order() does: it is an update().
                values[version.attname] = F(version.name) + 1
        changed, unchanged = loaded.changed_counts(obj, counters, was_read=was_read)
        expected |= changed
        if any(not found or found[f.attname] != expected[f] for f in expected):
            raise loaded.conflict(obj, rows.db, expected, found)
        # The statement sets a column in every row, so give unedited ones their own.
        values |= {field.attname: found[field.attname] for field in unchanged if found}
        writes.append((obj, values))
    return writes


def create(
    rows: QuerySet[Any],
    objs: list[Any],
    options: dict[str, Any],
    run: Callable[..., object],
) -> None:
    """Call ``run(objs, **options)``, and keep versions and records true to it."""
    model, using = rows.model, rows.db
    version, counters = version_field(model), counters_of(model)
    for obj in objs:
        loaded.restore_on_rollback(obj, using)
        loaded.fill_in_db_defaults(obj, counters)
    if version:
        loaded.note_version_write(version, using)
    # These may have the keys of deleted rows, whose records they must not inherit.
    reusing = [obj for obj in objs if counters and loaded.may_reuse_key(obj, model)]
    journalled = [counter for counter in counters.values() if counter.journal]
    watched = list(filter(journal.is_watched, counters.values()))
    replacing = options["update_conflicts"] and (version or watched)
    if not (reusing or journalled or replacing):
        run(objs, **options)
    elif options["update_conflicts"] or options["ignore_conflicts"]:
        with writing(using, model._meta.label):
            # Afterwards, nothing would tell the new rows from those that were there.
            for counter in counters.values():
                keys = keys_of(model, reusing)
                journal.disown(counter, using, keys, unless_stored=True)
            if replacing:
                _upsert(_table(model, using), objs, options, run, watched)
            else:
                with journal.recording(journalled, using, objs):
                    _insert(objs, using, options, run, need_keys=bool(journalled))
    else:
        with writing(using, model._meta.label):
            _insert(objs, using, options, run, need_keys=bool(journalled))
            for counter in counters.values():
                new = objs if counter.journal else reusing
                journal.record_inserts(counter, using, keys_of(model, new))
    for obj in objs:
        loaded.remember_counts(obj, counters)


def _insert(
    objs: list[Any],
    using: str,
    options: dict[str, Any],
    run: Callable[..., object],
    need_keys: bool,
) -> None:
    """Insert objects. With ``need_keys``, each new one has its key afterwards."""
    connection = connections[using]
    returns_keys = connection.features.can_return_rows_from_bulk_insert
    if not need_keys or (returns_keys and not options["ignore_conflicts"]):
        run(objs, **options)
        return
    # The database would not say which rows it made, so insert those one by one.
    keyless = [obj for obj in objs if obj.pk is None]
    run([obj for obj in objs if obj.pk is not None], **options)
    for obj in keyless:
        try:
            with transaction.atomic(using):
                run([obj])
                if obj.pk is None:
                    with connection.cursor() as cursor:
                        cursor.execute("SELECT LAST_INSERT_ID()")
                        obj.pk = cursor.fetchone()[0]
        except IntegrityError:
            if not options["ignore_conflicts"]:
                raise


def _upsert(
    table: QuerySet[Any],
    objs: list[Any],
    options: dict[str, Any],
    run: Callable[..., object],
    watched: list[CounterColumn],
) -> None:
    """Insert rows at version 0, and then raise every row, whether new or replaced."""
    version, unique = version_field(table.model), options["unique_fields"]
    keys = _matching_keys(table, objs, unique) if watched else set()
    before = {c: journal.lock_values(c, table.db, keys) for c in watched}
    seen = []
    if version is None:
        run(objs, **options)
    else:
        seen = [int(getattr(obj, version.attname) or 0) for obj in objs]
        names = [n for n in options["update_fields"] or () if n != version.name]
        try:
            for obj in objs:
                version.set(obj, Value(0))  # A plain 0 would be stored as 1.
            run(objs, **options | {"update_fields": names})
        finally:
            for obj, old in zip(objs, seen, strict=True):
                version.set(obj, old)
    keys = _matching_keys(table, objs, unique) if watched or version else set()
    for counter, values in before.items():
        journal.record_writes(counter, table.db, keys, values)
    if version is None:
        return
    _raise_versions(table, keys, version)
    stored = read_locked(table, keys, [version.attname])
    for obj, old in zip(objs, seen, strict=True):
        new = stored.get(key_in(table.model, obj), {}).get(version.attname)
        # An object is current if its row is new, or had the version that it read.
        if new in (1, old + 1):
            loaded.set_stored_version(obj, version, new)


def _matching_keys(
    table: QuerySet[Any], objs: list[Any], unique_fields: Collection[str] | None
) -> set[Any]:
    """Return the keys of the rows that have the unique values of these objects."""
    meta = table.model._meta
    groups: list[Collection[str]] = [unique_fields or ["pk"]]
    if not unique_fields:  # MySQL replaces a row that clashes in any unique index.
        groups += [[field.name] for field in meta.concrete_fields if field.unique]
        groups += meta.unique_together
        groups += [constraint.fields for constraint in meta.total_unique_constraints]
    by_column: dict[str, list[Any]] = defaultdict(list)
    by_several: list[Q] = []
    for obj in objs:
        candidates = ({n: obj.serializable_value(n) for n in group} for group in groups)
        whole = [values for values in candidates if None not in values.values()]
        # NULL clashes with nothing, so such an object has a new row of its own.
        for values in whole or [{"pk": obj.pk}]:
            if len(values) > 1:
                by_several.append(Q(**values))
            else:
                name, value = values.popitem()
                by_column[name].append(value)
    conditions = [
        Q(**{f"{name}__in": batch})
        for name, column in by_column.items()
        for batch in batches(column)
    ]
    for start in range(0, len(by_several), LOOKUPS_PER_QUERY):
        conditions += [
            Q(*by_several[start : start + LOOKUPS_PER_QUERY], _connector="OR")
        ]
    keys = table.values_list("pk", flat=True)
    return {key for condition in conditions for key in keys.filter(condition)}


def _raise_versions(
    table: QuerySet[Any], keys: Iterable[Any], version: VersionField
) -> None:
    loaded.note_version_write(version, table.db)
    for batch in batches(sorted(keys)):
        table.filter(pk__in=batch).update(**{version.name: F(version.name) + 1})


def bump(objs: Sequence[Model], version: VersionField, using: str) -> None:
    """Raise the versions of some rows, unchecked."""
    _raise_versions(_table(version.model, using), keys_of(version.model, objs), version)
    follow_bump(objs, version, using)


def follow_bump(objs: Sequence[Model], version: VersionField, using: str) -> None:
    """Add one to each object's version, as was done to its row's."""
    for obj in {id(obj): obj for obj in objs}.values():
        if version.attname in vars(obj):
            loaded.restore_on_rollback(obj, using)
            version.set(obj, vars(obj)[version.attname] + 1)
