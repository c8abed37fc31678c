"""The checks of ``save()``, for many rows at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.db.models import Field, Model, QuerySet

from django_distlock.batches import batches
from django_distlock.db.waits import writing
from django_distlock.models.fields import counter_fields, version_field
from django_distlock.models.memory import (
    Checkpoint,
    Expected,
    changed_counts,
    remember_counts,
    seen_version,
)
from django_distlock.models.saving import conflict
from django_distlock.models.strategies import for_update


@contextmanager
def checked(
    rows: QuerySet[Any], objs: Sequence[Model], names: list[str]
) -> Iterator[list[str]]:
    """Lock and check the rows of ``objs``, and yield the fields to write."""
    version = version_field(rows.model)
    counters = [field for field in counter_fields(rows.model) if field.name in names]
    guarded: list[Field[Any, Any]] = [version, *counters] if version else counters
    before = [{f.attname: getattr(obj, f.attname) for f in guarded} for obj in objs]
    try:
        with writing(rows.db, rows.model._meta.label):
            stored = _lock(rows, objs, guarded) if guarded else {}
            writes = []
            for obj in objs if guarded else ():
                found = stored.get(_key(obj))
                changed, unchanged = changed_counts(obj, counters)
                expected: Expected = (
                    {version: seen_version(obj, version)} if version else {}
                )
                expected |= changed
                if expected and (
                    found is None
                    or any(found[f.attname] != expected[f] for f in expected)
                ):
                    raise conflict(obj, expected, found)
                # One statement writes a column for all rows, so write what is there.
                values = {f.attname: found[f.attname] for f in unchanged if found}
                if version:
                    values[version.attname] = expected[version] + 1
                writes.append((obj, values))
            for obj, values in writes:
                Checkpoint(obj).restore_on_rollback(rows.db)
                vars(obj).update(values)
            yield list({*names, version.name} if version else names)
    except BaseException:
        for obj, values in zip(objs, before, strict=True):
            vars(obj).update(values)
        raise
    for obj in objs:
        remember_counts(obj, counters)


def _key(obj: Model) -> Any:
    return obj.pk if obj._meta.is_composite_pk else obj._meta.pk.to_python(obj.pk)


def _lock(
    rows: QuerySet[Any], objs: Sequence[Model], fields: list[Field[Any, Any]]
) -> dict[Any, dict[str, Any]]:
    keys = sorted({_key(obj) for obj in objs})
    order = [field.attname for field in rows.model._meta.pk_fields]
    locking = for_update(rows.order_by(*order)).values(
        "pk", *(f.attname for f in fields)
    )
    return {
        row["pk"]: row
        for batch in batches(keys)
        for row in locking.filter(pk__in=batch)
    }
