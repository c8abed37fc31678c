"""``GuardedModel``, whose ``save()`` and ``delete()`` refuse a stale copy of a row.

Every model with a version or a counter inherits from it. Its save is Django's own, with
one change: the UPDATE also requires the version that the instance read, and raises it.
If that finds no row, the save raises ``VersionConflict``. Django calls back into
``Save`` for each table and each statement, through ``compat/models.py``.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from django.db import connections, router, transaction
from django.db.models import Exists, F, Field, Model, QuerySet
from django.db.models.signals import pre_save

from django_distlock.compat import models as private
from django_distlock.compat.caches import fresh_reads
from django_distlock.compat.models import (
    BYPASSED,
    SAVE,
    Assignments,
    SteppedModel,
    Update,
    notes,
)
from django_distlock.compat.packages import is_from_history
from django_distlock.compat.querysets import require_version
from django_distlock.db.retries import snapshot_conflicts
from django_distlock.db.transactions import writing
from django_distlock.db.undo import logs_with_writes
from django_distlock.exceptions import CounterReserved
from django_distlock.forms import ADJUSTMENTS
from django_distlock.models.counters import counters_of, journal
from django_distlock.models.counters.column import reads_from_snapshot
from django_distlock.models.fields import (
    ASSIGNED_VERSION,
    LATE_VERSION,
    are_exempt,
    counter_fields,
    version_field,
)
from django_distlock.models.rows import loaded
from django_distlock.models.rows.loaded import REVERTED, Expected, key_in
from django_distlock.models.rows.locking import all_rows
from django_distlock.models.tables.counters import ReservedAmount, has_reservations
from django_distlock.models.versions.bulk import SaveCall, editing, save_calls

R = TypeVar("R")

#: In ``notes()``: the fields that an instance of a child model was constructed with.
GIVEN = "distlock_given"
#: In ``notes()``: the database on which a running ``delete()`` has checked the row.
DELETING = "distlock_deleting"


class GuardedModel(SteppedModel):
    """The base of every model that has a version or a counter."""

    #: Fields that are bookkeeping. Writing only these leaves the version alone.
    version_exempt: ClassVar[Collection[str]] = ()

    if not TYPE_CHECKING:  # Or users' type checkers find two mixins' Meta at odds.

        class Meta:
            abstract = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        meta: Any = self._meta
        if meta.distlock_counters:
            loaded.remember_counts(self, meta.distlock_counters)
        if meta.distlock_exempt:
            loaded.remember_exempt(self)
        if not args:
            for field in meta.distlock_counters:
                loaded.note_random_key(self, field.model, kwargs)
        elif logs_with_writes:  # Django passes a loaded row by position.
            loaded.note_read(self)
        if kwargs and meta.parents:
            notes(self)[GIVEN] = list(kwargs)

    def save_base(self, *args: Any, **kwargs: Any) -> None:
        save_base = partial(super().save_base, *args, **kwargs)
        if kwargs.get("raw"):
            save_base()
            return
        using = kwargs.get("using") or database_for(self)
        save = Save(self, using, kwargs.get("update_fields"))
        undo_on = None
        if pre_save.has_listeners(type(self)) and _may_be_refused(self, kwargs):
            undo_on = using
        _call_save(self, partial(save.run, save_base), undo_on)

    def delete(self, *args: Any, **kwargs: Any) -> tuple[int, dict[str, int]]:
        return deleting(self, super().delete, *args, **kwargs)

    def refresh_from_db(
        self,
        using: str | None = None,
        fields: Iterable[str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        names = None if fields is None else set(fields)
        version = version_field(type(self))
        before = self.__dict__.copy()
        with _not_an_assignment(self):
            super().refresh_from_db(using, names, *args, **kwargs)
        counters = counter_fields(type(self))
        fresh = [field for field in counters if names is None or field.name in names]
        loaded.remember_counts(self, fresh)
        loaded.remember_exempt(self, names)
        if version is None or version.attname not in self.__dict__:
            return
        if names is not None and version.attname not in before:
            notes(self)[LATE_VERSION] = getattr(self, version.attname)
        elif names is not None and version.name not in names:
            # Reading one field afresh does not make the others current.
            version.set(self, before[version.attname])
        else:
            loaded.note_current(self)
            loaded.note_read(self)

    def clean_fields(self, exclude: Collection[str] | None = None) -> None:
        with _not_an_assignment(self):
            super().clean_fields(exclude)


def saving(instance: Model, save: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Call a model's own ``save()``, which may write other rows first."""
    undo_on = None
    if _may_be_refused(instance, kwargs):
        undo_on = kwargs.get("using") or database_for(instance)
    return _call_save(instance, partial(save, *args, **kwargs), undo_on)


def _may_be_refused(instance: Model, options: dict[str, Any]) -> bool:
    if instance._meta.parents and options.get("force_insert"):
        return True  # It may add a child to a parent that is stale.
    return instance.pk is not None and not options.get("force_insert")


def _call_save(instance: Model, save: Callable[[], R], undo_on: str | None) -> R:
    """Call ``save``. If it is refused, undo its writes to the database ``undo_on``."""
    call = SaveCall(instance)
    outer = save_calls.get()
    token = save_calls.set((*outer, call))
    try:
        undoing = [each for each in outer if each.end_transaction]
        if not undo_on or any(each.instance is instance for each in undoing):
            return save()
        with ExitStack() as stack:
            stack.enter_context(writing(undo_on, instance._meta.label))
            depth = private.atomic_depth(undo_on)

            def end_transaction() -> None:
                # A receiver of post_save may start a task that must see the row.
                if private.atomic_depth(undo_on) == depth:
                    stack.close()

            call.end_transaction = end_transaction
            return save()
    finally:
        save_calls.reset(token)


def deleting(
    instance: Model, delete: Callable[..., R], /, *args: Any, **kwargs: Any
) -> R:
    """Lock an instance's row and call ``delete``, or raise if the instance is stale."""
    version = version_field(type(instance))
    using = kwargs.get("using", next(iter(args), None))
    if not isinstance(using, str):
        using = database_for(instance)
    checked = notes(instance).get(DELETING) == using  # An override has called super().
    if checked or version is None or instance.pk is None:
        return delete(*args, **kwargs)
    loaded.check_rolled_back(instance, version, using)
    expected: Expected = {version: loaded.seen_version(instance, version)}
    row = all_rows(version.model, using).filter(
        pk=key_in(version.model, instance), **{version.attname: expected[version]}
    )
    with transaction.atomic(using):
        with snapshot_conflicts(using, instance._meta.label, instance.pk):
            # It changes nothing, but locks the row on every database.
            current = row.update(**{version.attname: F(version.attname)})
        if current:
            notes(instance)[DELETING] = using
            try:
                return delete(*args, **kwargs)
            finally:
                notes(instance).pop(DELETING, None)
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

    def __init__(
        self, instance: Model, using: str, update_fields: Collection[str] | None = None
    ) -> None:
        self.instance = instance
        self.using = using
        self.update_fields = update_fields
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
        #: The version to check and raise. A save of exempt fields alone has none.
        self.version = version_field(type(instance))
        if update_fields and are_exempt(type(instance), update_fields):
            self.version = None
        self.counters = counters_of(type(instance))
        #: How far Django has called back. A save that skips a hook is not checked.
        self.last_statement = ""
        self.wrote_the_row = False

    def run(self, save_base: Callable[[], None]) -> None:
        """Call Django's ``save_base``, which sends signals and writes the tables."""
        instance = self.instance
        using = self.using
        parents = instance._meta.concrete_model._meta.parents  # type: ignore[union-attr]
        known = notes(instance)
        if self.version and not self.new:
            loaded.seen_version(instance, self.version)  # Raises if it was deferred.
            loaded.check_rolled_back(instance, self.version, using)
        outer = known.get(SAVE)  # A receiver may save it again.
        known[SAVE] = self
        try:
            with self._transaction(parents):
                self._prepare(parents)
                save_base()
        except (_Stale, CounterReserved) as refusal:
            if connections[using].in_atomic_block:
                # Django assumes the worst of any error, but nothing was written.
                transaction.set_rollback(False, using)
            if isinstance(refusal, CounterReserved):
                raise
            raise loaded.diagnose(instance, using, refusal.expected) from None
        finally:
            known[SAVE] = outer
        if not self.wrote_the_row:
            raise RuntimeError(BYPASSED.format("_save_table"))

    def __reduce__(self) -> Any:
        return type(None), ()  # A receiver may pickle the instance, to cache it.

    def _transaction(self, parents: dict[Any, Any]) -> AbstractContextManager[None]:
        adjusting = any(notes(self.instance).get(ADJUSTMENTS, {}).values())
        if not (parents or adjusting or self.reverting):
            return nullcontext()
        if self.new or self.reverting:  # It may read before it writes.
            return writing(self.using, self.instance._meta.label)
        return transaction.atomic(self.using)

    def _prepare(self, parents: dict[Any, Any]) -> None:
        instance = self.instance
        self.write = loaded.Write(self.using)
        self.write.will_change(instance)
        if self.reverting:
            notes(instance)[REVERTED] = True  # Its later saves are checked as usual.
            self.was_read = loaded.keep_from_row(instance, self.using, lock=True)
        elif self.new and parents:
            self._read_parents(parents)
        if self.new and self.counters:
            loaded.fill_in_db_defaults(instance, self.counters)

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
                if field.generated or field.attname not in parent.__dict__:
                    continue
                if _is_unset(instance, field):
                    instance.__dict__[field.attname] = parent.__dict__[field.attname]
            notes(instance)[loaded.COUNTS] = notes(parent).get(loaded.COUNTS, {})
            self.was_read = True

    @fresh_reads()
    def _parent(self, model: type[Model], link: Any) -> Any:
        """Return the parent that the instance was given, as an object or by its key."""
        if (parent := link.get_cached_value(self.instance, None)) is not None:
            return parent
        if (key := getattr(self.instance, link.attname)) is None:
            return None
        rows = all_rows(model, self.using).filter(pk=key)
        if not link.remote_field.hidden:
            # If it has this child already, the save would overwrite a row unseen.
            rows = rows.filter(**{f"{link.related_query_name()}__isnull": True})
        return rows.first()

    def wrote_table(self, table: Any, updated: object) -> None:
        """Once all of the instance's tables are written, note what its row holds."""
        instance = self.instance
        statement = "_do_update" if updated else "_do_insert"
        if self.last_statement != statement:
            raise RuntimeError(BYPASSED.format(statement))
        self.last_statement = ""
        if table is not instance._meta.concrete_model:
            return
        self.wrote_the_row = True
        if self.counters:
            self._wrote_counters()
        loaded.remember_exempt(instance, self.update_fields)
        if self.version:
            self.write.stored(instance, self.version)
        for call in save_calls.get():
            if call.instance is instance:
                call.written_to = self.using
                if end_transaction := call.end_transaction:
                    call.end_transaction = None
                    end_transaction()

    def _wrote_counters(self) -> None:
        """Remember the counts, and make the changes that a form has planned."""
        instance = self.instance
        names = self.update_fields
        written = [f for f in self.counters if names is None or f.name in names]
        loaded.remember_counts(instance, written)
        if pending := dict(notes(instance).get(ADJUSTMENTS, ())):
            for field in written:
                if edit := pending.pop(field.name, None):
                    edit.apply(instance, self.using)
            notes(instance)[ADJUSTMENTS] = pending

    def update(self, rows: QuerySet[Any], values: Assignments, run: Update) -> Any:
        """Run one table's UPDATE, on condition that the row is as it was read."""
        instance = self.instance
        version = self.version
        self.last_statement = "_do_update"
        if loaded.EXEMPT in notes(instance):
            self._leave_out_exempt(values)
        expected: Expected = {}
        if version and version.model is not rows.model:
            version = None  # It is in another of the instance's tables.
        if version:
            seen = expected[version] = loaded.seen_version(instance, version)
            values[version] = seen + 1
            require_version(rows, version, seen)
            if not (self.was_read or seen):
                rows = rows.none()  # A new object must not replace a stored row.
        with snapshot_conflicts(self.using, instance._meta.label, instance.pk):
            if self.counters:
                updated = self._update_counters(rows, values, run, expected)
            else:
                updated = run(rows, values)
        if updated and version:
            version.set(instance, seen + 1)
        # A new object with no row goes on to Django's INSERT.
        if expected and not updated and (not self.new or self._is_stored(rows.model)):
            raise _Stale(expected)
        return updated

    def _leave_out_exempt(self, values: Assignments) -> None:
        """Leave out the unedited exempt fields, unless the caller has named them."""
        if not (self.version and self.was_read):
            return
        # Django names every loaded field, the version too, if some are deferred.
        if self.update_fields and self.version.name not in self.update_fields:
            return
        unchanged = loaded.unchanged_exempt(self.instance)
        for field in [field for field in values if field.attname in unchanged]:
            del values[field]

    def _update_counters(
        self, rows: QuerySet[Any], values: Assignments, run: Update, expected: Expected
    ) -> Any:
        """Leave out unedited counts, and add the others' old ones to ``expected``."""
        instance = self.instance
        counters = [field for field in self.counters if field in values]
        counts, unchanged = loaded.changed_counts(
            instance, counters, was_read=self.was_read
        )
        for field in unchanged:
            del values[field]
        if counts:
            expected |= counts
            rows = rows.filter(**{field.attname: counts[field] for field in counts})
        if not any(f in values or c.floor_varies for f, c in self.counters.items()):
            return run(rows, values)
        if (shares := self._shares_in_the_way(values, counts)) is not None:
            # A reservation that this cannot see yet has also changed the count.
            updated = run(rows.filter(~Exists(shares)), values)
            with fresh_reads():
                if updated or not shares.exists():
                    return updated
        written = {field.name: value for field, value in values.items()}
        with editing(type(instance), self.using, [(instance, written)]):
            return run(rows, values)

    def _shares_in_the_way(
        self, values: Assignments, counts: Expected
    ) -> QuerySet[Any] | None:
        """Return the row's reserved amounts, if they are all that an edit must mind.

        The UPDATE can then check for them by itself, with no transaction around it.
        """
        counter, *others = self.counters.values()
        if others or counter.field not in counts or counter.field not in values:
            return None
        if counter.floor_varies or journal.is_watched(counter):
            return None
        if reads_from_snapshot(connections[self.using]):
            return None  # There the subquery would lock them.
        if not has_reservations(self.using):
            return None
        keys = loaded.keys_of(counter.model, [self.instance])
        (shares,) = counter.records(ReservedAmount.objects.using(self.using), keys)
        return shares

    @fresh_reads()
    def _is_stored(self, table: type[Model]) -> bool:
        rows = table._base_manager.using(self.using)
        return rows.filter(pk=key_in(table, self.instance)).exists()

    def insert(self, table: Any, run: Callable[[], Any]) -> Any:
        """Run one table's INSERT, and give its counters a fresh start."""
        instance = self.instance
        self.last_statement = "_do_insert"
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


def _is_unset(instance: Model, field: Field[Any, Any]) -> bool:
    """Return whether a new instance has this field's value only by default."""
    if {field.name, field.attname}.intersection(notes(instance).get(GIVEN, ())):
        return False
    unset = private.awaits_db_default(instance, field)
    return unset or getattr(instance, field.attname) == field.get_default()
