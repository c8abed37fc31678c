"""What ``save()`` does for versions and counters, for many rows at once.

``LockingQuerySet`` wraps Django's ``update()``, ``bulk_update()`` and ``bulk_create()``
in the functions here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from django.db import IntegrityError, connections, transaction
from django.db.models import F, Field, Model, Q, QuerySet, Value

from django_distlock.compat.caches import fresh_reads
from django_distlock.compat.querysets import is_sliced, query_notes
from django_distlock.db.retries import snapshot_conflicts
from django_distlock.db.transactions import writing
from django_distlock.models.counters import counters_of, journal, ledger
from django_distlock.models.counters.column import CounterColumn, latest
from django_distlock.models.fields import (
    SeenVersion,
    VersionField,
    are_exempt,
    counter_fields,
    version_field,
)
from django_distlock.models.rows import loaded
from django_distlock.models.rows.loaded import key_in, keys_of
from django_distlock.models.rows.locking import (
    all_rows,
    for_update,
    in_key_order,
    read_locked,
)
from django_distlock.utils import batches


@dataclass
class SaveCall:
    """A call of an instance's ``save()`` that has begun and not ended."""

    instance: Model
    #: The database to which it has by now written the row.
    written_to: str | None = None
    #: Ends the transaction that undoes its other writes if the row is refused.
    end_transaction: Callable[[], None] | None = None


#: An ``update()`` from inside one of these counts as part of it.
save_calls: ContextVar[tuple[SaveCall, ...]] = ContextVar("distlock_saves", default=())

#: In ``query_notes()``: true if ``bulk_update()`` has checked the rows' counters.
CHECKED = "distlock_counters_checked"

#: How many keys one UPDATE names. PostgreSQL binds at most 65,535 parameters.
KEYS_PER_UPDATE = 20_000
#: How many rows one query looks up by their unique columns. SQLite limits its depth.
LOOKUPS_PER_QUERY = 200


@contextmanager
def editing(
    model: type[Model], using: str, writes: list[tuple[Any, dict[str, Any]]]
) -> Iterator[None]:
    """Guard and record the counters of objects, each with the values that it writes."""
    with ExitStack() as stack:
        for field, counter in counters_of(model).items():
            edited = [obj for obj, values in writes if field.name in values]
            assigned = [obj for obj, values in writes if _assigns(counter, values)]
            raised = [obj for obj, values in writes if _moves_floor(counter, values)]
            watched = bool(edited) and journal.is_watched(counter)
            if assigned or watched:
                stack.enter_context(writing(using, model._meta.label))
            if assigned:
                keys = keys_of(counter.model, assigned)
                journal.refuse_if_reserved(counter, using, keys)
            ledger.take_back_expired(counter, using, keys_of(counter.model, raised))
            if watched:
                stack.enter_context(journal.recording([counter], using, edited))
        yield


def _assigns(counter: CounterColumn, values: dict[str, Any]) -> bool:
    name = counter.field.name
    return name in values and journal.is_assignment(counter.field, values[name])


def _moves_floor(counter: CounterColumn, names: Collection[str]) -> bool:
    return any(name in names for name in counter.floor_fields)


def update(
    rows: QuerySet[Any], using: str, values: dict[str, Any], run: Callable[..., int]
) -> int:
    """Update some rows with ``run(rows, **values)``, unless reservations forbid it."""
    counters = [
        counter
        for counter in counters_of(rows.model).values()
        if _assigns(counter, values) or _moves_floor(counter, values)
    ]
    if not counters or CHECKED in query_notes(rows) or is_sliced(rows):
        return _update_versions(rows, using, values, run)
    with writing(using, rows.model._meta.label), fresh_reads():
        names = [counter.model._meta.pk.attname for counter in counters]
        found = list(latest(rows.using(using)).order_by().values_list(*names, "pk"))
        for place, counter in enumerate(counters):
            keys = {row[place] for row in found}
            if _assigns(counter, values):
                journal.refuse_if_reserved(counter, using, keys)
            else:
                journal.lock_values(counter, using, keys)
                ledger.take_back_expired(counter, using, keys)
        # A row that has come to match since then has not been checked, so leave it out.
        parts = [rows]
        if connections[using].features.has_select_for_update:
            checked = batches(list({row[-1] for row in found}), KEYS_PER_UPDATE)
            parts = [rows.filter(pk__in=batch) for batch in checked or [[]]]
        return sum(_update_versions(part, using, dict(values), run) for part in parts)


def _update_versions(
    rows: QuerySet[Any], using: str, values: dict[str, Any], run: Callable[..., int]
) -> int:
    """Update some rows with ``run(rows, **values)``, and raise their versions."""
    model = rows.model
    version = version_field(model)
    if version is None or are_exempt(model, values):
        return run(rows, **values)
    loaded.Write(using).raises(version)
    seen = values.get(version.name)
    if checking := isinstance(seen, SeenVersion):
        del values[version.name]
    values.setdefault(version.name, F(version.name) + 1)
    several_tables = version.model is not model._meta.concrete_model
    # The instances whose own save() or receivers are making this update.
    saved = {
        id(call.instance): call.instance
        for call in save_calls.get()
        if call.written_to == using and isinstance(call.instance, version.model)
    }
    if not (saved or several_tables or checking):
        return run(rows, **values)
    with writing(using, model._meta.label), ExitStack() as stack:
        # For two tables Django reads the matching keys, and then updates by key alone.
        # The lock keeps the filter true in between.
        if several_tables or checking:
            keys = rows.using(using).values("pk")
            matching = all_rows(model, using).filter(pk__in=keys)
            locking = for_update(in_key_order(matching))
            for found in locking.values(version.attname, "pk"):
                if checking and found[version.attname] != seen:
                    stale = matching.get(pk=found["pk"])
                    raise loaded.conflict(stale, using, {version: seen}, found)
        for instance in saved.values():
            stack.enter_context(_following(instance, version, using, values))
        return run(rows, **values)


@contextmanager
def _following(
    instance: Model, version: VersionField, using: str, names: Collection[str]
) -> Iterator[None]:
    """Keep an instance current through an update by its own save, or by a receiver."""
    table = all_rows(version.model, using)
    key = key_in(version.model, instance)

    def stored() -> Any:
        return read_locked(table, [key], [version.attname]).get(key, {})

    before = stored()
    yield
    was_current = before.get(version.attname) == instance.__dict__.get(version.attname)
    if was_current and stored() != before:
        loaded.restore_on_rollback(instance, using)
        own = {n for f in instance._meta.concrete_fields for n in (f.name, f.attname)}
        instance.refresh_from_db(using, [name for name in names if name in own])


def update_each(
    rows: QuerySet[Any], objs: list[Any], names: list[str], run: Callable[..., int]
) -> int:
    """Lock and check the rows of a ``bulk_update()``, and call ``run(objs, names)``."""
    model = rows.model
    using = rows.db
    version = None if are_exempt(model, names) else version_field(model)
    counters = [field for field in counter_fields(model) if field.name in names]
    query_notes(rows)[CHECKED] = True
    with writing(using, model._meta.label), _editing_each(model, using, objs, names):
        if version or counters:
            _check_each(rows, objs, version, counters)
        if version and set(names) == {version.name}:
            count = _raise_versions(version, using, keys_of(version.model, objs))
        else:  # Django goes on to call update(), which raises the versions.
            count = run(objs, [n for n in names if not version or n != version.name])
    write = loaded.Write(using)
    for obj in {id(obj): obj for obj in objs}.values():
        write.will_change(obj)
        loaded.remember_counts(obj, counters)
        loaded.remember_exempt(obj, names)
        # An object that was built by hand has not seen its row, and keeps its 0.
        if version and (getattr(obj, version.attname) or not obj._state.adding):
            version.set(obj, loaded.seen_version(obj, version) + 1)
            write.stored(obj, version)
    return count


def _editing_each(
    model: type[Model], using: str, objs: list[Any], names: list[str]
) -> AbstractContextManager[None]:
    """Return ``editing()`` for objects that all write the same fields."""
    affected = [
        counter
        for field, counter in counters_of(model).items()
        if field.name in names or _moves_floor(counter, names)
    ]
    if not affected:
        return nullcontext()
    for counter in affected:
        # All at once, since editing() locks only some, which could deadlock.
        with snapshot_conflicts(using, model._meta.label):
            journal.lock_values(counter, using, keys_of(counter.model, objs))
    counters = [each.field for each in affected if each.field.name in names]
    return editing(model, using, [(obj, _edits(obj, names, counters)) for obj in objs])


def _edits(obj: Model, names: list[str], counters: list[Any]) -> dict[str, Any]:
    """Return the names to write, less unedited counters, with the others' values."""
    values: dict[str, Any] = dict.fromkeys(names)
    _, unchanged = loaded.changed_counts(obj, counters, was_read=not obj._state.adding)
    for field in counters:
        values[field.name] = getattr(obj, field.attname)
    for field in unchanged:
        del values[field.name]
    return values


def _check_each(
    rows: QuerySet[Any],
    objs: Sequence[Model],
    version: VersionField | None,
    counters: list[Field[Any, Any]],
) -> None:
    """Lock the rows of some objects, and raise for the first object that is stale."""
    names = [field.attname for field in (version, *counters) if field]
    keys = [key_in(rows.model, obj) for obj in objs]
    with snapshot_conflicts(rows.db, rows.model._meta.label):
        stored = read_locked(rows, set(keys), names)
    for obj, key in zip(objs, keys, strict=True):
        found = stored.get(key)
        was_read = not obj._state.adding
        expected, unchanged = loaded.changed_counts(obj, counters, was_read=was_read)
        if version:
            loaded.check_rolled_back(obj, version, rows.db)
            seen = loaded.seen_version(obj, version)
            # Otherwise it was built by hand, as by set_<related>_order().
            if was_read or seen:
                expected = {version: seen, **expected}
        if any(not found or found[f.attname] != expected[f] for f in expected):
            raise loaded.conflict(obj, rows.db, expected, found)
        if unchanged and found:
            # The statement sets a column in every row, so give unedited ones their own.
            loaded.restore_on_rollback(obj, rows.db)
            loaded.take_from_row(obj, {f.attname: found[f.attname] for f in unchanged})


def create(
    rows: QuerySet[Any],
    objs: list[Any],
    options: dict[str, Any],
    run: Callable[..., object],
) -> None:
    """Call ``run(objs, **options)``, and keep versions and records true to it."""
    model = rows.model
    using = rows.db
    version = version_field(model)
    counters = counters_of(model)
    write = loaded.Write(using)
    for obj in objs:
        write.will_change(obj)
        loaded.fill_in_db_defaults(obj, counters)
    # These may have the keys of deleted rows, whose records they must not inherit.
    reusing = [obj for obj in objs if counters and loaded.may_reuse_key(obj, model)]
    journalled = [counter for counter in counters.values() if counter.journal]
    watched = list(filter(journal.is_watched, counters.values()))
    replacing = options["update_conflicts"] and (version or counters)
    if not (reusing or journalled or replacing):
        run(objs, **options)
    elif options["update_conflicts"] or options["ignore_conflicts"]:
        with writing(using, model._meta.label):
            # Afterwards, nothing would tell the new rows from those that were there.
            for counter in counters.values():
                keys = keys_of(model, reusing)
                journal.disown(counter, using, keys, unless_stored=True)
            if replacing:
                _upsert(all_rows(model, using), objs, options, run, watched)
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
        loaded.remember_exempt(obj)
        if version and not replacing:
            write.stored(obj, version)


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
    version = version_field(table.model)
    unique = options["unique_fields"]
    counters = counters_of(table.model)
    written = options["update_fields"] or ()
    assigned = [counters[field] for field in counters if field.name in written]
    raised = [each for each in counters.values() if _moves_floor(each, written)]
    guarded = watched or assigned or raised
    known = set()
    if guarded:
        known = _matching_keys(table, objs, unique)
    for counter in assigned:
        journal.refuse_if_reserved(counter, table.db, known)
    for counter in raised:
        ledger.take_back_expired(counter, table.db, known)
    before = {c: journal.lock_values(c, table.db, known) for c in watched}
    if version:
        _insert_at_version_zero(objs, version, options, run)
    else:
        run(objs, **options)
    if not (guarded or version):
        return
    keys = _matching_keys(table, objs, unique)
    for counter in assigned:  # A rival may have inserted and reserved one meanwhile.
        journal.refuse_if_reserved(counter, table.db, keys - known)
    for counter, values in before.items():
        journal.record_writes(counter, table.db, keys, values)
    if version is None:
        return
    _raise_versions(version, table.db, keys)
    stored = read_locked(table, keys, [version.attname])
    write = loaded.Write(table.db)
    for obj in {id(obj): obj for obj in objs}.values():
        new = stored.get(key_in(table.model, obj), {}).get(version.attname)
        # An object is current if its row is new, or had the version that it read.
        if new in (1, int(getattr(obj, version.attname) or 0) + 1):
            version.set(obj, new)
            write.stored(obj, version)


def _insert_at_version_zero(
    objs: list[Any],
    version: VersionField,
    options: dict[str, Any],
    run: Callable[..., object],
) -> None:
    """Run an upsert that leaves the versions of objects and of stored rows alone."""
    seen = [getattr(obj, version.attname) for obj in objs]
    names = [name for name in options["update_fields"] or () if name != version.name]
    try:
        for obj in objs:
            version.set(obj, Value(0))  # A plain 0 would be stored as 1.
        run(objs, **options | {"update_fields": names})
    finally:
        for obj, old in zip(objs, seen, strict=True):
            version.set(obj, old)


@fresh_reads()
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
    for batch in batches(by_several, LOOKUPS_PER_QUERY):
        conditions.append(Q(*batch, _connector="OR"))
    keys = table.values_list("pk", flat=True)
    return {key for condition in conditions for key in keys.filter(condition)}


def _raise_versions(version: VersionField, using: str, keys: Iterable[Any]) -> int:
    loaded.Write(using).raises(version)
    table = all_rows(version.model, using)
    plus_one = {version.name: F(version.name) + 1}
    return sum(table.filter(pk__in=b).update(**plus_one) for b in batches(sorted(keys)))


def bump(objs: Sequence[Model], version: VersionField, using: str) -> None:
    """Raise the versions of some rows, unchecked."""
    _raise_versions(version, using, keys_of(version.model, objs))
    loaded.Write(using).bumped(objs, version)
