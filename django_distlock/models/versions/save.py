"""``GuardedModel``, whose ``save()`` and ``delete()`` refuse a stale copy of a row.

Every model with a version or a counter inherits from it. Its save is Django's own, with
one change: the UPDATE also requires the version that the instance read, and raises it.
If that finds no row, the save raises ``VersionConflict``. Django calls back into
``Save`` for each table and each statement, through ``compat/models.py``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from django.db import connections, router, transaction
from django.db.models import F, Field, Model, QuerySet

from django_distlock.compat import models as private
from django_distlock.compat.models import (
    BYPASSED,
    SAVE,
    Assignments,
    SteppedModel,
    Update,
    notes,
)
from django_distlock.compat.packages import is_from_history
from django_distlock.compat.querysets import where_equal
from django_distlock.db.transactions import writing
from django_distlock.db.undo import logs_with_writes
from django_distlock.db.waits import snapshot_conflicts
from django_distlock.forms import ADJUSTMENTS
from django_distlock.models.amounts import Amount, negate
from django_distlock.models.counters import journal
from django_distlock.models.counters.changes import Kind
from django_distlock.models.counters.column import CounterColumn, counters_of
from django_distlock.models.counters.writes import change_row
from django_distlock.models.fields import (
    ASSIGNED_VERSION,
    LATE_VERSION,
    counter_fields,
    version_field,
)
from django_distlock.models.rows import loaded
from django_distlock.models.rows.loaded import REVERTED, Expected, key_in
from django_distlock.models.rows.selection import read_locked
from django_distlock.models.versions import bulk

#: In ``notes()``: the fields that an instance of a child model was constructed with.
GIVEN = "distlock_given"
#: In ``notes()``: the database on which a running ``delete()`` has checked the row.
DELETING = "distlock_deleting"


class GuardedModel(SteppedModel):
    """The base of every model that has a version or a counter."""

    if not TYPE_CHECKING:  # Or users' type checkers find two mixins' Meta at odds.

        class Meta:
            abstract = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if counters := self._meta.distlock_counters:  # type: ignore[attr-defined]
            loaded.remember_counts(self, counters)
        if not args:
            for counter in counters.values():
                loaded.note_random_key(self, counter.model, kwargs)
        elif logs_with_writes:  # Django passes a loaded row by position.
            loaded.note_read(self)
        if kwargs and self._meta.parents:
            notes(self)[GIVEN] = list(kwargs)

    def save_base(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("raw"):
            super().save_base(*args, **kwargs)
            return
        save = Save(self, kwargs.get("using") or database_for(self))
        with bulk.saving(self):
            save.run(partial(super().save_base, *args, **kwargs))

    def delete(self, *args: Any, **kwargs: Any) -> tuple[int, dict[str, int]]:
        with deleting(self, *args, **kwargs):
            return super().delete(*args, **kwargs)

    def refresh_from_db(
        self,
        using: str | None = None,
        fields: Iterable[str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        names = None if fields is None else set(fields)
        version, before = version_field(type(self)), vars(self).copy()
        with _not_an_assignment(self):
            super().refresh_from_db(using, names, *args, **kwargs)
        counters = counter_fields(type(self))
        fresh = [field for field in counters if names is None or field.name in names]
        loaded.remember_counts(self, fresh)
        if version is None or version.attname not in vars(self):
            return
        now = vars(self)[version.attname]
        if names is not None and version.attname not in before:
            notes(self)[LATE_VERSION] = now
        elif names is not None and version.name not in names:
            # Reading one field afresh does not make the others current.
            version.set(self, before[version.attname])
        else:
            loaded.set_stored_version(self, version, now)
            loaded.note_read(self)

    def clean_fields(self, exclude: Collection[str] | None = None) -> None:
        with _not_an_assignment(self):
            super().clean_fields(exclude)


@contextmanager
def deleting(instance: Model, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Lock the row of a ``delete()`` with these arguments, or raise if it is stale."""
    version = version_field(type(instance))
    if version is None or instance.pk is None:
        yield
        return
    using = kwargs.get("using", next(iter(args), None))
    using = using if isinstance(using, str) else database_for(instance)
    if notes(instance).get(DELETING) == using:  # An override has called super().
        yield
        return
    loaded.check_rolled_back_read(instance, version, using)
    expected: Expected = {version: loaded.seen_version(instance, version)}
    row: QuerySet[Any] = QuerySet(version.model, using=using).filter(
        pk=key_in(version.model, instance), **{version.attname: expected[version]}
    )
    with transaction.atomic(using):
        with snapshot_conflicts(using, instance._meta.label, instance.pk):
            # It changes nothing, but locks the row on every database.
            current = row.update(**{version.attname: F(version.attname)})
        if current:
            notes(instance)[DELETING] = using
            try:
                yield
            finally:
                notes(instance).pop(DELETING, None)
            return
    raise loaded.diagnose(instance, using, expected)


@contextmanager
def _not_an_assignment(instance: Model) -> Iterator[None]:
    """Surround a method of Django's that assigns to every field."""
    assigned = notes(instance).get(ASSIGNED_VERSION, False)
    try:
        yield
    finally:
        notes(instance)[ASSIGNED_VERSION] = assigned


def database_for(instance: Model) -> str:
    return router.db_for_write(type(instance), instance=instance)


class _Stale(Exception):
    """Leaves Django's save, so that the conflict is explained outside of it."""

    def __init__(self, expected: Expected) -> None:
        self.expected = expected


class Save:
    """One call of ``save()``, which writes each of the model's tables in turn."""

    def __init__(self, instance: Model, using: str) -> None:
        self.instance, self.using = instance, using
        state = instance._state
        #: Whether the row may not exist yet. save(using=...) may be copying it.
        self.new = (
            state.adding
            or instance.pk is None
            or (using != state.db and using != database_for(instance))
        )
        #: Whether the instance's counts were read from the row that it saves.
        self.was_read = not self.new
        #: A revert replaces whatever version there is, but never a count.
        self.reverting = is_from_history(instance) and REVERTED not in notes(instance)
        self.version = version_field(type(instance))
        self.counters = counters_of(type(instance))
        #: How far Django has called back. A save that skips a hook is not checked.
        self.last_statement, self.wrote_a_table = "", False

    def run(self, save_base: Callable[[], None]) -> None:
        """Call Django's ``save_base``, which sends signals and writes the tables."""
        instance, using = self.instance, self.using
        parents = instance._meta.concrete_model._meta.parents  # type: ignore[union-attr]
        known = notes(instance)
        if self.version and not self.new:
            loaded.seen_version(instance, self.version)  # Raises if it was deferred.
            loaded.check_rolled_back_read(instance, self.version, using)
        outer, known[SAVE] = known.get(SAVE), self  # A receiver may save it again.
        adjusting = ADJUSTMENTS in known and any(known[ADJUSTMENTS].values())
        several_steps = parents or self.reverting or adjusting
        try:
            with self._transaction() if several_steps else nullcontext():
                log = loaded.restore_on_rollback(instance, using)
                if log and self.version:
                    log.note_write(self.version.model)
                if self.reverting:
                    self._read_guarded_fields()
                elif self.new and parents:
                    self._read_parents(parents)
                save_base()
        except _Stale as stale:
            if connections[using].in_atomic_block:
                # Django assumes the worst of any error, but nothing was written.
                transaction.set_rollback(False, using)
            raise loaded.diagnose(instance, using, stale.expected) from None
        finally:
            known[SAVE] = outer
        if not self.wrote_a_table:
            raise RuntimeError(BYPASSED.format("_save_table"))

    def __reduce__(self) -> Any:
        return type(None), ()  # A receiver may pickle the instance, to cache it.

    def _transaction(self) -> AbstractContextManager[None]:
        if self.new or self.reverting:  # It may read before it writes.
            return writing(self.using, self.instance._meta.label)
        return transaction.atomic(self.using)

    def _read_guarded_fields(self) -> None:
        """Give an instance from a history table its row's version and counts."""
        instance, model = self.instance, type(self.instance)
        names = [f.attname for f in (self.version, *self.counters) if f]
        rows: QuerySet[Any] = QuerySet(model, using=self.using)
        notes(instance)[REVERTED] = True  # Its later saves are checked as usual.
        for row in read_locked(rows, [instance.pk], names).values():
            vars(instance).update({name: row[name] for name in names})
            loaded.remember_counts(instance, self.counters)
            notes(instance)[ASSIGNED_VERSION], self.was_read = False, True

    def _read_parents(self, parents: dict[type[Model], Any]) -> None:
        """Fill in what ``Child(parent_ptr=parent)`` does not say of the parent's row.

        Django would overwrite it with defaults, the version and the counts included.
        """
        instance = self.instance
        if self.version and loaded.seen_version(instance, self.version):
            return
        for model, link in parents.items():
            if not (link and issubclass(model, SteppedModel)):
                continue
            parent = self._parent(model, link)
            if parent is None or parent._state.adding:
                continue
            for field in model._meta.concrete_fields:
                if field.generated or field.attname not in vars(parent):
                    continue
                if _is_unset(instance, field):
                    vars(instance)[field.attname] = vars(parent)[field.attname]
            notes(instance)[loaded.COUNTS] = notes(parent).get(loaded.COUNTS, {})
            self.was_read = True

    def _parent(self, model: type[Model], link: Any) -> Any:
        """Return the parent that the instance was given, as an object or by its key."""
        if (parent := link.get_cached_value(self.instance, None)) is not None:
            return parent
        if (key := getattr(self.instance, link.attname)) is None:
            return None
        rows: QuerySet[Any] = QuerySet(model, using=self.using).filter(pk=key)
        if not link.remote_field.hidden:
            # If it has this child already, the save would overwrite a row unseen.
            rows = rows.filter(**{f"{link.related_query_name()}__isnull": True})
        return rows.first()

    def write_table(
        self, table: Any, update_fields: Collection[str] | None, run: Callable[[], Any]
    ) -> Any:
        """Write one of the instance's tables, and note what its row now holds."""
        instance, self.last_statement = self.instance, ""
        counters = [
            field
            for field in self.counters
            if field.model is table
            and (update_fields is None or field.name in update_fields)
        ]
        loaded.fill_in_db_defaults(instance, counters)
        updated = run()
        if self.last_statement != (hook := "_do_update" if updated else "_do_insert"):
            raise RuntimeError(BYPASSED.format(hook))
        self.wrote_a_table = True
        if counters:
            loaded.remember_counts(instance, counters)
        if pending := dict(notes(instance).get(ADJUSTMENTS, ())):
            for field in counters:
                if amount := pending.pop(field.name, None):
                    adjust(instance, self.counters[field], amount, self.using)
            notes(instance)[ADJUSTMENTS] = pending
        if self.version and table is instance._meta.concrete_model:  # The last table.
            stored = getattr(instance, self.version.attname)
            loaded.set_stored_version(instance, self.version, stored)
            notes(instance)[bulk.WRITTEN_TO] = self.using
        return updated

    def update(self, rows: QuerySet[Any], values: Assignments, run: Update) -> Any:
        """Run one table's UPDATE, on condition that the row is as it was read."""
        instance, version = self.instance, self.version
        self.last_statement = "_do_update"
        counters = [field for field in self.counters if field in values]
        expected, unchanged = loaded.changed_counts(
            instance, counters, was_read=self.was_read
        )
        for field in unchanged:
            del values[field]
        if version and version.model is not rows.model:
            version = None  # It is in another of the instance's tables.
        if version:
            seen = loaded.seen_version(instance, version)
            expected, values[version] = {version: seen, **expected}, seen + 1
        matching = where_equal(rows, expected) if expected else rows
        if version and not (self.was_read or seen):
            matching = rows.none()  # A new object must not replace a stored row.
        edited = (self.counters[field] for field in counters if field in values)
        label = instance._meta.label
        with snapshot_conflicts(self.using, label, instance.pk):
            if watched := list(filter(journal.is_watched, edited)):
                with (
                    writing(self.using, label),
                    journal.recording(watched, self.using, [instance]),
                ):
                    updated = run(matching, values)
            else:
                updated = run(matching, values)
        if updated and version:
            version.set(instance, seen + 1)
        elif not updated and expected:
            key = key_in(rows.model, instance)
            # A new object with no row goes on to Django's INSERT.
            if not self.new or rows.filter(pk=key).exists():
                raise _Stale(expected)
        return updated

    def insert(self, table: Any, run: Callable[[], Any]) -> Any:
        """Run one table's INSERT, and give its counters a fresh start."""
        instance, self.last_statement = self.instance, "_do_insert"
        counters = [each for each in self.counters.values() if each.model is table]
        if not (counters and loaded.may_reuse_key(instance, table)):
            # The key is new, so only an opening value may need recording.
            counters = [each for each in counters if each.journal]
        if not counters:
            return run()
        with transaction.atomic(self.using, savepoint=False):
            inserted = run()
            for counter in counters:
                keys = loaded.keys_of(table, [instance])
                journal.record_inserts(counter, self.using, keys)
        return inserted


def adjust(instance: Model, counter: CounterColumn, amount: Amount, using: str) -> None:
    """Add or remove what an editor has typed into a form."""
    kind: Kind = "add" if amount > 0 else "take"
    size = amount if amount > 0 else negate(amount)
    change_row(instance, counter, kind, size, using=using, note="Adjusted")


def _is_unset(instance: Model, field: Field[Any, Any]) -> bool:
    """Return whether a new instance has this field's value only by default."""
    if {field.name, field.attname}.intersection(notes(instance).get(GIVEN, ())):
        return False
    unset = private.awaits_db_default(instance, field)
    return unset or getattr(instance, field.attname) == field.get_default()
