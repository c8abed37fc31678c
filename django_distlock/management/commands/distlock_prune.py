"""``distlock_prune``: deletes ended reservations, and used keys, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from django.core.management import CommandParser
from django.db import connections, models, router
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Exists, OuterRef, Q, QuerySet

from django_distlock.compat.caches import fresh_reads
from django_distlock.db.transactions import writing
from django_distlock.management.base import LockCommand, seconds
from django_distlock.models.counters import (
    HELD,
    Reservation,
    counter_databases,
    ledger,
    records,
)
from django_distlock.models.counters.changes import key_id
from django_distlock.models.tables.counters import (
    RENAMED,
    ReservedAmount,
    UsedKey,
    has_reservations,
    to_datetime,
)

BATCH = 1000


class Command(LockCommand):
    help = "Delete reservations that ended long ago. The journal is kept."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--older-than", required=True, type=seconds, metavar="AGE", help="as 90d"
        )
        parser.add_argument(
            "--keys",
            action="store_true",
            help="also delete used keys, so that a repeat of their changes acts again",
        )
        parser.add_argument("--dry-run", action="store_true", help="only count")
        parser.add_argument(
            "--database",
            choices=tuple(connections),
            help="by default, each one to which a counter is written",
        )

    @fresh_reads()
    def handle(self, *args: Any, **options: Any) -> None:
        age = seconds(options["older_than"])
        dry_run = options["dry_run"]
        databases = (
            [options["database"]] if options["database"] else counter_databases()
        )
        reservations = 0
        keys = 0
        for using in filter(has_reservations, databases):
            cutoff = round(max(0, records.now(connections[using]) - age * 1_000_000))
            old = _old_reservations(using, cutoff)
            if not dry_run:
                ledger.sweep(using)
                # What the sweep could not give back must not be lost.
                shares = ReservedAmount.objects.filter(reservation=OuterRef("pk"))
                old = old.exclude(Exists(shares))
            reservations += _delete(old, dry_run)
            if options["keys"]:
                needed = _keys_of_reservations(old, cutoff)
                keys += _delete(_old_keys(using, cutoff), dry_run, but=needed)
        verb = "Would delete" if dry_run else "Deleted"
        self.stdout.write(f"{verb} {reservations} reservations and {keys} keys.")


def _old_reservations(using: str, cutoff: int) -> QuerySet[Reservation]:
    # One with no ``ended`` was never swept, or is older than that column.
    ended = Q(ended__lt=cutoff) | Q(ended=None, expires__lt=cutoff)
    if _dated_since(using, cutoff):
        ended |= Q(ended=None) & ~Q(state=HELD)
    old = Reservation.objects.using(using).filter(ended)
    # One that the project refers to stays, or its deletion might take an order along.
    for relation in Reservation._meta.get_fields(include_hidden=True):
        table: Any = relation.related_model
        if table in (None, ReservedAmount) or relation.on_delete is models.SET_NULL:  # type: ignore[union-attr]
            continue
        if router.allow_migrate_model(using, table):
            field = relation.remote_field.name  # type: ignore[union-attr]
            referring: QuerySet[Any] = QuerySet(table).filter(**{field: OuterRef("pk")})
            old = old.exclude(Exists(referring))
    return old


def _dated_since(using: str, cutoff: int) -> bool:
    """Return whether all records that have no date are older than the cutoff."""
    migrations = MigrationRecorder(connections[using]).migration_qs
    dating = migrations.filter(app="django_distlock", name="0006_carts")
    return dating.filter(applied__lt=to_datetime(cutoff)).exists()


def _old_keys(using: str, cutoff: int) -> QuerySet[UsedKey]:
    old = Q(used__lt=cutoff)
    if _dated_since(using, cutoff):
        old |= Q(used=None)
    return UsedKey.objects.using(using).filter(old).exclude(id__startswith=RENAMED)


def _keys_of_reservations(going: QuerySet[Reservation], cutoff: int) -> set[str]:
    """Return the old keys whose reservations stay, so that no repeat makes a second."""
    renames = UsedKey.objects.using(going.db).filter(id__startswith=RENAMED)
    former_names = dict(renames.values_list("id", "fingerprint"))
    # A key is dated a moment before its reservation.
    staying = Reservation.objects.using(going.db).filter(
        created__lt=cutoff + 60_000_000
    )
    staying = staying.exclude(key=None).exclude(Exists(going.filter(pk=OuterRef("pk"))))
    return {
        key_id(name, key)
        for counter, key in staying.values_list("counter", "key")
        for name in [counter, *former_names.get(RENAMED + counter, "").split()]
    }


def _delete(old: QuerySet[Any], dry_run: bool, but: Any = ()) -> int:
    deleted = 0
    for batch in _in_batches(old):
        pks = [pk for pk in batch if pk not in but]
        deleted += len(pks)
        if not dry_run:
            with writing(old.db, "the reservations"):
                QuerySet(old.model, using=old.db).filter(pk__in=pks).delete()
    return deleted


def _in_batches(rows: QuerySet[Any]) -> Iterator[list[Any]]:
    pks = rows.order_by("pk").values_list("pk", flat=True)
    batch = list(pks[:BATCH])
    while batch:
        yield batch
        batch = list(pks.filter(pk__gt=batch[-1])[:BATCH])
