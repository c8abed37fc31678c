"""Sets up each model that has a version or a counter, once Django has built its class.

The model keeps its own fields and managers, which are changed in place: other classes
would mean a migration for every model that already has the column, and would hide what
other packages have added.
"""

from __future__ import annotations

from typing import Any, cast

from django.core.exceptions import ImproperlyConfigured
from django.core.validators import MinValueValidator
from django.db import models
from django.db.models import F, Model, Q, Value
from django.db.models.expressions import Combinable
from django.db.models.functions import Greatest, Round

from django_distlock.compat import models as private
from django_distlock.compat import packages
from django_distlock.exceptions import InsufficientFunds, InsufficientStock
from django_distlock.models.amounts import Amount, to_amount
from django_distlock.models.counters import counters_of
from django_distlock.models.counters.column import (
    NUMERIC,
    CounterColumn,
    Floor,
    at_least,
    count_of,
    is_unsigned,
)
from django_distlock.models.counters.edits import adapt_forms
from django_distlock.models.fields import (
    WatchedVersionAttribute,
    find_version,
    version_field,
)
from django_distlock.models.mixins import BalanceMixin, StockMixin, VersionedMixin
from django_distlock.models.querysets import LockingManager, LockingQuerySet
from django_distlock.models.rows import loaded
from django_distlock.models.versions.packages import adapt_manager, adapt_model
from django_distlock.models.versions.save import GuardedModel, deleting, saving

COUNTER_MIXINS = (
    (StockMixin, "stock", InsufficientStock),
    (BalanceMixin, "balance", InsufficientFunds),
)


def set_up(model: Any) -> None:
    """Set up a new model, or a finished one that has just been given a version."""
    counters = counters_of(model) or _add_counters(model)
    _guard(model, counters)
    if issubclass(model, VersionedMixin):
        _add_objects(model)
    for child in model.__subclasses__():
        set_up(child)


def _add_counters(model: Any) -> dict[Any, CounterColumn]:
    counters = {}
    for mixin, word, error in COUNTER_MIXINS:
        if issubclass(model, mixin):
            counter = _counter_for(model, word, error)
            counters[counter.field] = counter
            setattr(model, f"_{word}", counter)
    return counters


def _guard(model: Any, counters: dict[Any, CounterColumn]) -> None:
    """Protect a model's version and counters, in its saves and in its managers."""
    meta = model._meta
    meta.distlock_version = find_version(model)
    meta.distlock_counters = counters
    meta.distlock_exempt = _exempt_columns(model)
    if not issubclass(model, GuardedModel):  # It declares a VersionField of its own.
        private.add_base(model, GuardedModel)
    if not private.is_historical(model):  # A data migration's update() stays plain.
        private.extend_managers(model, _with_locking)
    if counters and (version := version_field(model)):
        setattr(model, version.attname, WatchedVersionAttribute(version))
    # A model's own save() may write other rows, and its own delete() may do things that
    # cannot be undone, or never call ours.
    if model.save is not Model.save:
        private.wrap(model, "save", saving)
    if model.delete is not GuardedModel.delete:
        private.wrap(model, "delete", deleting)
    adapt_model(model)


def _exempt_columns(model: Any) -> dict[str, str]:
    """Return each exempt field's attribute by its names, as "user" and "user_id"."""
    meta = model._meta
    fields = {name: f for f in meta.concrete_fields for name in (f.name, f.attname)}
    own = getattr(model, "version_exempt", ())
    if isinstance(own, str):
        own = [own]
    guarded = meta.distlock_version, *meta.distlock_counters, *meta.pk_fields
    for name in own:
        if name not in fields or fields[name] in guarded:
            raise ImproperlyConfigured(
                f"{meta.label}.version_exempt has {name!r}. It can name the model's"
                " columns, other than its key, its version and its counters."
            )
    exempt = {}
    for name in [*own, *packages.bookkeeping_fields(model)]:
        if field := fields.get(name):
            exempt[field.name] = exempt[field.attname] = field.attname
        else:  # django-mptt adds its columns later.
            exempt[name] = name
    return exempt


class _ExtendedManager:
    """Goes before another manager class, and makes its querysets locking ones."""

    def get_queryset(self, *args: Any, **kwargs: Any) -> Any:
        rows = super().get_queryset(*args, **kwargs)  # type: ignore[misc]
        if isinstance(rows, LockingQuerySet):
            return rows
        own = type(rows)
        locking: type = LockingQuerySet
        if own is not models.QuerySet:
            # Its own class comes first, so that its own methods win.
            locking = private.combine(own, LockingQuerySet, named_after=own)
        return packages.rebind_money_methods(private.copy_as(locking, rows))

    def __eq__(self, other: object) -> bool:
        # Migrations compare it with the manager that was declared.
        classes = type(self).__mro__
        declared = classes[classes.index(_ExtendedManager) + 1]
        return isinstance(other, declared) and private.same_arguments(self, other)

    __hash__ = object.__hash__


def _with_locking(manager: models.Manager[Any]) -> models.Manager[Any]:
    """Return a copy of a manager that also has the methods of ``LockingManager``."""
    own = type(manager)
    if own is LockingManager or isinstance(manager, _ExtendedManager):
        return manager
    if own is models.Manager:
        return private.copy_as(LockingManager, manager)
    bases: list[type] = [_ExtendedManager, own]
    if own.__module__ == models.Manager.__module__:
        # from_queryset() made it, and mypy's plugin finds those by their first base.
        bases[0] = private.combine(_ExtendedManager, named_after=own.__bases__[0])
    if not isinstance(manager, LockingManager):
        bases.append(LockingManager)
    extended = private.combine(*bases, named_after=own)
    adapt_manager(extended)
    return private.copy_as(extended, manager)


def _add_objects(model: Any) -> None:
    """Give ``objects`` to a versioned model whose managers all have other names."""
    # Not hasattr(), which would have Django copy the managers before other packages'
    # receivers have changed them.
    if any("objects" in vars(base) for base in model.__mro__):
        return
    # Find the default manager as Django does, or the new one would displace it.
    meta = model._meta
    name = meta.default_manager_name
    if not (name or meta.local_managers):
        parent = next(base for base in model.__mro__[1:] if hasattr(base, "_meta"))
        name = parent._meta.default_manager_name
    meta.default_manager_name = name or meta.managers[0].name
    model.add_to_class("objects", LockingManager())


def _counter_for(model: Any, word: str, error: Any) -> CounterColumn:
    """Set up a model's counter, or return the one that it inherits."""
    field = model._meta.get_field(getattr(model, f"{word}_field"))
    settings = f"{word}_floor", f"{word}_journal"
    floor = getattr(model, f"{word}_floor")
    journalled = getattr(model, f"{word}_journal")
    if field.model is not model:
        if (counter := counters_of(field.model).get(field)) is None:
            raise ImproperlyConfigured(f"Put the mixin on the model that has {field}.")
        for setting in settings:
            if getattr(model, setting) != getattr(field.model, setting):
                raise ImproperlyConfigured(
                    f"Set {setting} on the model that has {field}."
                )
        return counter
    if not isinstance(journalled, bool):
        raise ImproperlyConfigured(f"{model._meta.label}.{settings[1]} must be a bool.")
    usual_stock: Any = StockMixin._meta.get_field("stock")
    if floor != 0 and field.creation_counter == usual_stock.creation_counter:
        private.allow_negative(field)
    floor = _add_floor(field, floor, settings[0])
    adapt_forms(field)
    private.after_batch_load(field, lambda row: loaded.remember_counts(row, [field]))
    return CounterColumn(field, error, floor, journalled)


def _add_floor(field: Any, floor: Any, setting: str) -> Floor:
    """Give a field its constraint, and return the floor as the counter is to use it.

    ``setting`` names the attribute that the floor came from, for error messages.
    """
    if not isinstance(field, NUMERIC):
        raise ImproperlyConfigured(f"{field} must be an integer or decimal field.")
    try:
        if hasattr(floor, "resolve_expression"):
            return _add_computed_floor(field, floor)
        return _add_fixed_floor(field, floor)
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(
            f"{field.model._meta.label}.{setting} must be a number, an expression on"
            f" the row's own columns, or None. {error}"
        ) from None


def _add_fixed_floor(field: Any, given: object) -> Amount | None:
    floor = None if given is None else to_amount(given, field, signed=True)
    if is_unsigned(field) and (floor is None or floor < 0):
        raise ValueError(f"A {field.get_internal_type()} cannot go below zero.")
    if floor == 0:
        floor = 0  # Not Decimal("0.00"), which migrations would spell otherwise.
    if floor is not None and (floor or not is_unsigned(field)):  # That has a check.
        _add_check(field, floor)
        field.validators = [_FloorValidator(floor), *field.validators]
    return floor


def _add_computed_floor(field: Any, given: Any) -> Combinable:
    own = {f.name: f for f in field.model._meta.local_concrete_fields if f is not field}
    parts = list(given.flatten()) if hasattr(given, "flatten") else [given]
    counts = {}
    for part in parts:
        if isinstance(part, F):
            if (name := cast(Any, part).name) not in own:
                raise ValueError(f"{name!r} is not another column of its table.")
            counts[part] = count_of(own[name])
        elif getattr(part, "subquery", False) or isinstance(part, models.Aggregate):
            raise ValueError("It cannot read other rows.")
        elif isinstance(part, Value) and isinstance(part.value, float):
            raise ValueError(f"Write {part.value} as a Decimal.")
    if isinstance(given, Q):
        raise ValueError("A condition belongs in a change's where=.")
    floor: Combinable = given.replace_expressions(counts)
    plain = any(given in (column, -column) for column in counts)
    if isinstance(field, models.DecimalField) and not plain:
        # SQLite computes in floats, where 0.1 + 0.2 is more than 0.3.
        floor = Round(floor, field.decimal_places + 4)
    _add_check(field, floor)
    if is_unsigned(field):
        return Greatest(floor, Value(0), output_field=models.BigIntegerField())
    return floor


def _add_check(field: Any, floor: Any) -> None:
    name = f"{field.model._meta.db_table}_{field.column}_gte"
    name += "_0" if floor == 0 else "_floor"
    private.add_constraint(field.model, name, at_least(field, floor))


class _FloorValidator(MinValueValidator):
    def clean(self, value: Any) -> Any:
        return getattr(value, "amount", value)  # It may be django-money's Money.
