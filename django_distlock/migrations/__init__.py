"""Keeps the records of stock and balances true through anyone's migrations.

``migrate`` imports this package before it sends its signals, and nothing else needs
these receivers.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from django.core.management import CommandError
from django.db import connections, migrations, router
from django.db.models import QuerySet
from django.db.models.signals import post_migrate, pre_migrate
from django.dispatch import receiver

from django_distlock.models.counters import Reservation, all_counters, records
from django_distlock.models.counters.column import NUMERIC
from django_distlock.models.tables.counters import (
    DELETED,
    RENAMED,
    JournalEntry,
    ReservedAmount,
    UsedKey,
    has_reservations,
)

APP = "django_distlock"
RENAMES = migrations.RenameModel, migrations.RenameField


@receiver(post_migrate)
def create_missing_tables(app_config: Any, using: str, **kwargs: Any) -> None:
    """Give the tables to a database that gets its first counter after our migration."""
    if app_config.label != APP or has_reservations(using):
        return
    names = "UsedKey", "JournalEntry", "Reservation", "ReservedAmount"
    try:
        tables = [kwargs["apps"].get_model(APP, name) for name in names]
    except LookupError:  # That migration is yet to run.
        return
    if any(router.allow_migrate_model(using, each.model) for each in all_counters()):
        with connections[using].schema_editor() as editor:
            for table in tables:
                editor.create_model(table)


@receiver(pre_migrate)
def keep_what_is_held(app_config: Any, using: str, **kwargs: Any) -> None:
    """Refuse to drop the tables while they know of amounts that are off their rows."""
    plan = kwargs.get("plan") or ()
    undone = [m.name for m, backwards in plan if backwards and m.app_label == APP]
    if app_config.label != APP or "0004_reservations" not in undone:
        return
    if not _has_tables(using):
        return
    if any(name.endswith("_carts") for name in undone):  # A sweep needs its columns.
        Reservation.objects.using(using).sweep()
    held = ReservedAmount.objects.using(using).values("reservation").distinct().count()
    if held:
        raise CommandError(
            f"{held} reservations still hold stock or funds, which would be lost with"
            " their tables. While the models have their mixins, confirm() or cancel()"
            " each of Reservation.objects.filter(state='held'), and migrate again."
        )


@receiver(pre_migrate)
def follow_renames(app_config: Any, **kwargs: Any) -> None:
    """Put a step after each rename, as ``django.contrib.contenttypes`` does."""
    if app_config.label != APP:
        return
    for migration, _backwards in kwargs.get("plan") or ():
        operations = []
        for operation in migration.operations:
            operations.append(operation)
            parts = getattr(operation, "state_operations", [operation])
            if renames := [part for part in parts if isinstance(part, RENAMES)]:
                step = partial(_rename, migration.app_label, renames)
                operations.append(migrations.RunPython(step, partial(step, back=True)))
        migration.operations = operations


def _rename(
    app: str, renames: list[Any], apps: Any, editor: Any, back: bool = False
) -> None:
    using = editor.connection.alias
    if not _has_tables(using):
        return
    labels = list(_labels(app, renames, apps))
    if back:
        labels = [(new, old) for old, new in reversed(labels)]
    for old, new in labels:
        # These name only columns that the tables have always had.
        for table in Reservation, ReservedAmount, JournalEntry:
            rows: QuerySet[Any] = QuerySet(table, using=using)
            for suffix in "", DELETED:
                rows.filter(counter=old + suffix).update(counter=new + suffix)
        _carry_keys(using, old, new)


def _labels(app: str, renames: list[Any], apps: Any) -> Iterator[tuple[str, str]]:
    """Yield the old and new names of whatever could be a counter, in order."""
    renamed = [r.old_name for r in renames if isinstance(r, migrations.RenameField)]
    for rename in renames:
        if isinstance(rename, migrations.RenameField):
            model = f"{app}.{rename.model_name_lower}"
            yield f"{model}.{rename.old_name}", f"{model}.{rename.new_name}"
            continue
        old = f"{app}.{rename.old_name_lower}"
        new = f"{app}.{rename.new_name_lower}"
        fields = apps.get_model(new)._meta.local_concrete_fields
        numbers = [
            f.name for f in fields if isinstance(f, NUMERIC) and not f.primary_key
        ]
        for name in numbers + renamed:
            yield f"{old}.{name}", f"{new}.{name}"


def _carry_keys(using: str, old: str, new: str) -> None:
    """Note a counter's former names, under which ``writes.py`` also looks for a key."""
    keys = UsedKey.objects.using(using)
    if not keys.exists():
        return
    earlier = keys.filter(id__in=[RENAMED + old, RENAMED + new])
    names = {old, *" ".join(earlier.values_list("fingerprint", flat=True)).split()}
    earlier.only("id").delete()
    row = {"id": RENAMED + new, "fingerprint": " ".join(sorted(names - {new}))}
    records.insert(connections[using], UsedKey, [row])


def _has_tables(using: str) -> bool:
    tables = connections[using].introspection.table_names()
    return ReservedAmount._meta.db_table in tables
