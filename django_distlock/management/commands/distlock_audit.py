"""``distlock_audit``: checks that each row's journal adds up to its column."""

from __future__ import annotations

from typing import Any

from django.apps import apps
from django.core.management import CommandError, CommandParser
from django.db import connections, router

from django_distlock.management.base import LockCommand
from django_distlock.models.amounts import subtract
from django_distlock.models.counters import journal
from django_distlock.models.counters.column import CounterColumn, all_counters
from django_distlock.utils.text import printable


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

    def handle(self, *args: Any, **options: Any) -> None:
        counters, note, wrong = _chosen(options["models"]), options["reconcile"], 0
        if (alias := options["database"]) and not options["models"]:
            counters = [
                c for c in counters if router.allow_migrate_model(alias, c.model)
            ]
        for counter in counters:
            using = alias or router.db_for_write(counter.model)
            found = list(journal.audit(counter, using))
            for pk, value, entries in found:
                self.stdout.write(
                    f"{counter.model._meta.label} {printable(str(pk))}: its"
                    f" {counter.field.name} is {value}, but its entries add up to"
                    f" {entries} ({subtract(value, entries):+})."
                )
            if note is not None:
                journal.reconcile(counter, using, [row.pk for row in found], note)
            wrong += len(found)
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
