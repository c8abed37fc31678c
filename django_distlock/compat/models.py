"""Every use of the private parts of Django's models, fields, managers and forms.

``compat/querysets.py`` has those of its querysets.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django import forms
from django.core.exceptions import ValidationError
from django.db import connections
from django.db.backends.utils import truncate_name
from django.db.models import (
    BigIntegerField,
    CheckConstraint,
    Field,
    Manager,
    Model,
    Q,
    QuerySet,
)
from django.db.models.expressions import DatabaseDefault
from django.db.models.options import Options
from django.db.models.query_utils import DeferredAttribute
from django.utils.functional import cached_property

from django_distlock.compat import hooks

T = TypeVar("T")
#: A field, and the value that an UPDATE gives it.
Assignments = dict["Field[Any, Any]", Any]
#: Runs an UPDATE on some rows, and returns a true value if it found one.
Update = Callable[["QuerySet[Any]", Assignments], Any]

#: In ``notes()``, the ``SaveSteps`` of the save that is under way.
SAVE = "distlock_save"

BYPASSED = (
    "This version of Django saves without calling Model.{}(), so django-distlock"
    " cannot check versions and counters. Upgrade django-distlock."
)


def notes(instance: Model) -> dict[str, Any]:
    """Return a place for facts about an instance, which is copied along with it."""
    return instance._state.__dict__


class SaveSteps(Protocol):
    """Sees each step of one ``save()``, and returns what ``run`` did."""

    def wrote_table(self, table: Any, updated: object) -> None:
        """It follows ``update()``, ``insert()`` or both."""

    def update(self, rows: QuerySet[Any], values: Assignments, run: Update) -> Any:
        """Call ``run`` with the rows and the values that the UPDATE should have."""

    def insert(self, table: Any, run: Callable[[], Any]) -> Any:
        """Call ``run``, after which the instance has its primary key."""


class SteppedModel(Model):
    """Hands each step of a save to the ``SaveSteps`` in the instance's notes.

    There are none while a fixture is loaded, which is stored as it is.
    """

    if not TYPE_CHECKING:

        class Meta:
            abstract = True

    def _save_table(
        self, raw: bool = False, cls: Any = None, *rest: Any, **more: Any
    ) -> Any:
        steps: SaveSteps | None = notes(self).get(SAVE)
        if not (steps or raw):
            raise RuntimeError(BYPASSED.format("save_base"))
        updated = super()._save_table(raw, cls, *rest, **more)  # type: ignore[misc]
        if steps:
            steps.wrote_table(cls, updated)
        return updated

    # Django 6.0 added an argument at the end, and answers rows instead of a bool.
    def _do_update(
        self,
        base_qs: Any,
        using: Any,
        pk_val: Any,
        values: Any,
        *rest: Any,
        **more: Any,
    ) -> Any:
        do_update = super()._do_update

        def run(rows: QuerySet[Any], assignments: Assignments) -> Any:
            changes = [(field, None, value) for field, value in assignments.items()]
            return do_update(rows, using, pk_val, changes, *rest, **more)

        steps: SaveSteps | None = notes(self).get(SAVE)
        assignments = {field: value for field, _, value in values}
        if steps is None:
            return run(base_qs, assignments)
        return steps.update(base_qs, assignments, run)

    def _do_insert(
        self, manager: Any, using: Any, fields: Any, returning_fields: Any, raw: bool
    ) -> Any:
        do_insert = super()._do_insert  # type: ignore[misc]

        def run() -> Any:
            rows = do_insert(manager, using, fields, returning_fields, raw)
            for row in rows or ():
                for field, value in zip(returning_fields, row, strict=False):
                    if field.primary_key:  # Django would set it only after we return.
                        setattr(self, field.attname, value)
            return rows

        steps: SaveSteps | None = notes(self).get(SAVE)
        if steps is None:
            return run()
        return steps.insert(manager.model, run)


_combined: dict[tuple[type, ...], type] = {}
_wrappers: dict[object, tuple[object, ...]] = {}


def combine(*bases: type, named_after: type) -> type:
    """Return the one class that has these bases. Its instances can be pickled."""
    if bases in _combined:
        return _combined[bases]

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not _combined[bases]:  # A subclass has a name of its own.
            return object.__reduce_ex__(self, protocol)
        # Pickle finds a class by its name, which here belongs to another.
        state = self.__getstate__() if hasattr(self, "__getstate__") else self.__dict__
        return _new_combined, (bases, named_after), state

    attributes = {"__module__": named_after.__module__, "__reduce_ex__": reduce}
    return _combined.setdefault(bases, type(named_after.__name__, bases, attributes))


def _new_combined(bases: tuple[type, ...], named_after: type) -> object:
    return object.__new__(combine(*bases, named_after=named_after))


def copy_as(kind: type[T], original: object) -> T:
    """Return an object of a subclass that has the attributes of another object."""
    new = object.__new__(kind)
    new.__dict__.update(original.__dict__)
    return new


def add_base(model: type[Model], base: type[Model]) -> None:
    """Make a model inherit from an abstract one, after its other model bases."""
    bases = model.__bases__
    end = max(n for n, other in enumerate(bases) if issubclass(other, Model)) + 1
    before = (other for other in bases[:end] if other is not Model)
    model.__bases__ = (*before, base, *bases[end:])


def wrap(cls: Any, name: str, around: Callable[..., Any]) -> None:
    """Surround a method that a class has or inherits, which no base class could do.

    ``around`` is called with the object, the bound method and the arguments.
    """
    method = getattr(cls, name)
    applied = _wrappers.get(method, ())
    if around in applied:
        return
    is_own = name in vars(cls)

    @wraps(method)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_own:
            return around(self, partial(method, self), *args, **kwargs)
        # A subclass may have put other classes before the one that has the method.
        return around(self, getattr(super(cls, self), name), *args, **kwargs)

    if iscoroutinefunction(method):
        markcoroutinefunction(wrapper)
    _wrappers[wrapper] = (*applied, around)
    setattr(cls, name, wrapper)


def atomic_depth(using: str) -> int:
    return len(connections[using].atomic_blocks)


def is_registered(model: type[Model]) -> bool:
    """Return whether Django has finished building a model class."""
    meta: Any = model._meta
    return meta.apps.all_models[meta.app_label].get(meta.model_name) is model


def is_historical(model: type[Model]) -> bool:
    """Return whether a migration has built this model class."""
    return model.__module__ == "__fake__"


class _ExtendedOptions(Options):  # type: ignore[type-arg]
    extend_manager: Callable[[Manager[Any]], Manager[Any]]

    @cached_property
    def managers(self) -> Any:
        # These are the model's own copies, made anew when Django clears its caches.
        managers = vars(Options)["managers"].func(self)
        return type(managers)(map(self.extend_manager, managers))


def extend_managers(model: type[Model], extend: Callable[[Any], Manager[Any]]) -> None:
    """Pass a model's managers through ``extend``, but not those of its bases."""
    meta: Any = model._meta
    if not isinstance(meta, _ExtendedOptions):
        own = type(meta)
        bases = (_ExtendedOptions,) if own is Options else (_ExtendedOptions, own)
        meta.__class__ = combine(*bases, named_after=own)
    meta.extend_manager = extend
    meta._expire_cache()
    hooks.installed.add(hooks.Hook.GUARDED_MODELS)


def same_arguments(one: Any, other: Any) -> bool:
    """Return whether two managers were constructed alike."""
    return bool(one._constructor_args == other._constructor_args)


def has_bulk_add(manager: type) -> bool:
    """Return whether Django made this class for a reverse or a generic foreign key."""
    add = manager.__module__.startswith("django.") and vars(manager).get("add")
    return bool(add and "bulk" in inspect.signature(add).parameters)


def hook_forms(
    field: Any,
    adapt: Callable[[Any], Any],
    check: Callable[[Model, str, Any], None],
) -> None:
    """Pass a model field's form field through ``adapt``, and ``check`` its data."""
    usual = type(field)

    def formfield(**kwargs: Any) -> Any:
        return adapt(usual.formfield(field, **kwargs))

    def save_form_data(instance: Model, data: Any) -> None:
        check(instance, field.name, data)
        usual.save_form_data(field, instance, data)

    field.formfield = formfield
    field.save_form_data = save_form_data


def after_batch_load(field: Any, callback: Callable[[Model], None]) -> None:
    """Call back when Django 6.1 loads a deferred field with no ``refresh_from_db``."""

    class Attribute(DeferredAttribute):
        def fetch_many(self, instances: Any) -> None:
            super().fetch_many(instances)
            for instance in instances:
                callback(instance)

    # A descriptor that the field has brought, as django-money's does, must stay.
    if type(vars(field.model).get(field.attname)) is DeferredAttribute:
        setattr(field.model, field.attname, Attribute(field))


def awaits_db_default(instance: Model, field: Any) -> bool:
    return isinstance(getattr(instance, field.attname), DatabaseDefault)


def add_constraint(model: type[Model], name: str, condition: Q) -> None:
    """Add a check that migrations see, whatever ``Meta`` the model declares."""
    meta = model._meta
    constraint = CheckConstraint(condition=condition, name=truncate_name(name, 60))
    meta.constraints = [*meta.constraints, constraint]
    meta.original_attrs["constraints"] = meta.constraints


def allow_negative(field: Any) -> None:
    """Make a model's copy of an inherited ``PositiveBigIntegerField`` signed.

    By the time a model's attributes can be read, its fields cannot be replaced.
    """
    field.__class__ = BigIntegerField
    vars(field).pop("validators", None)  # They are cached, and have the old range.


def replace_data(bound: forms.BoundField, data: Any, clean_again: bool = True) -> None:
    """While a form is being cleaned, have one field act as if it was sent ``data``."""
    form = bound.form
    name = bound.name
    bound.field.widget.value_from_datadict = lambda *sent: data
    bound.field.show_hidden_initial = False  # That input holds the old value.
    vars(form).pop("changed_data", None)
    if not (clean_again and (name in form.cleaned_data or name in form.errors)):
        return
    form.errors.pop(name, None)
    try:
        form.cleaned_data[name] = bound.field.clean(data)
        if clean_field := getattr(form, f"clean_{name}", None):
            form.cleaned_data[name] = clean_field()
    except ValidationError as error:
        form.add_error(name, error)


def drop_initial_forms(formset: Any, unwanted: Collection[int]) -> None:
    """Take some forms out of what a formset was sent, and renumber the others."""
    total = formset.total_form_count()
    initial = formset.initial_form_count()
    kept = (old for old in range(total) if old not in unwanted)
    numbers = {str(old): new for new, old in enumerate(kept)}
    pattern = re.compile(rf"((?:initial-)?{re.escape(formset.prefix)}-)(\d+)(-.*)")

    def renumbered(sent: Any) -> Any:
        if not sent:
            return sent
        result = sent.copy()
        matches = [match for name in sent if (match := pattern.fullmatch(name))]
        for match in matches:
            del result[match[0]]
        for match in matches:
            if match[2] in numbers:
                name = f"{match[1]}{numbers[match[2]]}{match[3]}"
                result.setlist(name, sent.getlist(match[0]))
        return result

    formset.data = renumbered(formset.data)
    formset.files = renumbered(formset.files)
    formset.data[formset.add_prefix("TOTAL_FORMS")] = str(total - len(unwanted))
    formset.data[formset.add_prefix("INITIAL_FORMS")] = str(initial - len(unwanted))
    del formset.management_form
