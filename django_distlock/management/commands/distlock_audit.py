"""``distlock_audit``: checks that each row's journal adds up to its column."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from django.apps import apps
from django.core.management import CommandError, CommandParser
from django.db import connections, router
from django.db.models import F, QuerySet

from django_distlock.compat.caches import fresh_reads
from django_distlock.db.transactions import writing
from django_distlock.management.base import LockCommand
from django_distlock.models.amounts import Amount, from_database, subtract
from django_distlock.models.counters import all_counters, journal, records
from django_distlock.models.counters.changes import clean_note
from django_distlock.models.counters.column import CounterColumn, count_of
from django_distlock.models.counters.journal import Cause, Movement
from django_distlock.models.tables.counters import JournalEntry
from django_distlock.utils import printable

#: How many rows are compared in one statement, and locked together to be reconciled.
WINDOW = 5000


class Command(LockCommand):
    help = "List the rows whose journal entries do not add up, and then exit 1."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "models",
            nargs="*",
            metavar="app.Model",
            help="by default, every model that has a journal",
        )
        parser.add_argument(
            "--database",
            choices=tuple(connections),
            help="by default, where each model is written",
        )
        parser.add_argument(
            "--reconcile",
            metavar="NOTE",
            help="accept the columns, and add an entry with this note for each gap",
        )

    @fresh_reads()
    def handle(self, *args: Any, **options: Any) -> None:
        counters = _chosen(options["models"])
        note = options["reconcile"]
        if (alias := options["database"]) and not options["models"]:
            counters = [
                c for c in counters if router.allow_migrate_model(alias, c.model)
            ]
        wrong = 0
        for counter in counters:
            using = alias or router.db_for_write(counter.model)
            if note is not None:
                wrong += reconcile(counter, using, clean_note(note))
                continue
            for pk, value, entries in audit(counter, using):
                wrong += 1
                self.stdout.write(
                    f"{counter.model._meta.label} {printable(str(pk))}: its"
                    f" {counter.field.name} is {value}, but its entries add up to"
                    f" {entries} ({subtract(value, entries):+})."
                )
        if not counters:
            self.stdout.write("No model has a journal.")
        elif not wrong:
            self.stdout.write("Every journal adds up.")
        elif note is not None:
            self.stdout.write(f"Rows that were given an entry: {wrong}.")
        else:
            raise CommandError(f"Rows that do not add up: {wrong}.", returncode=1)


def _chosen(labels: list[str]) -> list[CounterColumn]:
    journalled = [counter for counter in all_counters() if counter.journal]
    chosen: list[CounterColumn] = []
    for label in labels:
        try:
            model = apps.get_model(label.strip())
        except (LookupError, ValueError):
            raise CommandError(f"There is no model {label!r}.", returncode=2) from None
        if not (own := [each for each in journalled if issubclass(model, each.model)]):
            raise CommandError(f"{model._meta.label} has no journal.", returncode=2)
        chosen += own
    return list(dict.fromkeys(chosen)) if labels else journalled


class Discrepancy(NamedTuple):
    """A row whose entries do not add up to its column."""

    pk: Any
    value: Amount
    entries: Amount


def audit(counter: CounterColumn, using: str) -> Iterator[Discrepancy]:
    """Compare columns with entries. One statement sees both, so sales can go on."""
    for rows in _windows(counter, using):
        yield from _discrepancies(counter, rows)


def reconcile(counter: CounterColumn, using: str, note: str) -> int:
    """Add an entry for each difference, and return how many there were."""
    connection = connections[using]
    cause = Cause("reconcile", note=note)
    added = 0
    for rows in _windows(counter, using):
        with writing(using, counter.model._meta.label):
            no_key = connection.features.has_select_for_no_key_update
            list(rows.select_for_update(no_key=no_key).values_list("pk"))
            if object_id := counter.pk.object_id_in_sql():
                named = rows.annotate(distlock_id=object_id)
                added += _insert_differences(counter, named, cause)
                continue
            # Only Python can spell this kind of primary key.
            corrections = [
                Movement(pk, subtract(value, entries), value, cause)
                for pk, value, entries in _discrepancies(counter, rows)
            ]
            journal.write_entries(counter, connection, corrections)
            added += len(corrections)
    return added


def _windows(counter: CounterColumn, using: str) -> Iterator[QuerySet[Any]]:
    """Yield all rows in ranges of keys, so that no statement is long or large."""
    everything = counter.rows(using).order_by("pk")
    rest = everything
    while ends := list(rest.values_list("pk", flat=True)[WINDOW - 1 : WINDOW]):
        yield rest.filter(pk__lte=ends[0])
        rest = everything.filter(pk__gt=ends[0])
    yield rest


def _with_sums(counter: CounterColumn, rows: QuerySet[Any]) -> QuerySet[Any]:
    return rows.annotate(
        distlock_value=count_of(counter.field),
        distlock_entries=counter.sum_for_outer_row(JournalEntry.objects.all()),
    )


def _discrepancies(counter: CounterColumn, rows: QuerySet[Any]) -> list[Discrepancy]:
    wrong = _with_sums(counter, rows).exclude(distlock_value=F("distlock_entries"))
    found = wrong.values_list("pk", "distlock_value", "distlock_entries")
    return [
        Discrepancy(pk, *(from_database(number, counter.field) for number in numbers))
        for pk, *numbers in found
    ]


def _insert_differences(
    counter: CounterColumn, rows: QuerySet[Any], cause: Cause
) -> int:
    connection = connections[rows.db]
    columns = "distlock_id", "distlock_value", "distlock_entries"
    sums = _with_sums(counter, rows).values(*columns)
    # A LIMIT keeps the database from working out each sum once for each mention.
    source, source_params = sums[: 2**31].query.get_compiler(rows.db).as_sql()
    difference = "distlock_value - distlock_entries"
    if counter.decimal:  # SQLite subtracts floats.
        difference = f"ROUND({difference}, {counter.places})"
    entry = {
        "counter": counter.label,
        "object_id": records.Computed("distlock_id"),
        "amount": records.Computed(difference),
        "value": records.Computed("distlock_value"),
        "at": journal.entry_time(connection),
        **cause._asdict(),
    }
    values, params = records.spell(entry.values())
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT {records.into(connection, JournalEntry, entry)}"
            f" SELECT {', '.join(values)} FROM ({source}) sums WHERE {difference} <> 0",
            [*params, *source_params],
        )
        return int(cursor.rowcount)
