"""What an instance knows of its stored row: the version, and each counter's value."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from django.db import connections
from django.db.models import Field, Model
from django.db.models.query_utils import DeferredAttribute

from django_distlock.db.private import notes
from django_distlock.db.transactions import transaction_of
from django_distlock.models.fields import version_field

#: The values that a row must still have.
Expected = dict["Field[Any, Any]", Any]


def remember_counts(instance: Model, fields: Iterable[Field[Any, Any]]) -> None:
    """Note that the instance's values of these counters are the stored ones."""
    # A new dict, since copies of the instance share the old one.
    counts = notes(instance)["counts"] = dict(notes(instance).get("counts", ()))
    for field in fields:
        value = vars(instance).get(field.attname)
        counts[field.attname] = None if _is_expression(value) else value


def changed_counts(
    instance: Model, fields: Iterable[Field[Any, Any]]
) -> tuple[Expected, list[Field[Any, Any]]]:
    """Return the counters that were changed, with their old values, and the rest.

    One that was never read, or that was given an expression, is in neither.
    """
    changed, unchanged = {}, []
    for field in fields:
        value = getattr(instance, field.attname)
        loaded = notes(instance).get("counts", {}).get(field.attname)
        if loaded is None or _is_expression(value):
            continue
        if field.to_python(value) == field.to_python(loaded):
            unchanged.append(field)
        else:
            changed[field] = loaded
    return changed, unchanged


def _is_expression(value: object) -> bool:
    return hasattr(value, "resolve_expression")


class CountAttribute(DeferredAttribute):
    def fetch_many(self, instances: Any) -> None:
        # Django 6.1 can load a deferred field without refresh_from_db().
        super().fetch_many(instances)
        for instance in instances:
            remember_counts(instance, [self.field])


def seen_version(instance: Model, field: Field[Any, Any]) -> int:
    # A version that was fetched later cannot vouch for data that was read earlier.
    version = vars(instance).get(field.attname, "deferred")
    if version in ("deferred", notes(instance).get("late_version", "deferred")):
        raise ValueError(
            f"This {instance._meta.label} was read without its {field.name}, so a"
            " conflict could not be told. Do not defer that field."
        )
    return int(version or 0)


class Checkpoint:
    """An instance's knowledge before a write, for when the write is undone.

    A version that was rolled back is given out again, to someone else's change.
    """

    def __init__(self, instance: Model) -> None:
        self._instance = weakref.ref(instance)
        self._notes = {
            "adding": instance._state.adding,
            "counts": notes(instance).get("counts", {}),
        }
        self._values = {}
        if version := version_field(type(instance)):
            self._values[version.attname] = getattr(instance, version.attname)

    def restore(self) -> None:
        if (instance := self._instance()) is not None:
            vars(instance).update(self._values)
            notes(instance).update(self._notes)

    def restore_on_rollback(self, using: str) -> None:
        transaction_of(connections[using]).on_rollback(self.restore)
