"""Adds columns and an index without rewriting a table, or keeping writers out of it."""

from typing import Any

from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

from django_distlock.models.tables.counters import ClockField, has_reservations


class AddColumn(migrations.AddField):
    def allow_migrate_model(self, connection_alias: Any, model: Any) -> bool:
        return has_reservations(connection_alias)

    def database_forwards(self, app_label: str, editor: Any, *states: Any) -> None:
        model = states[1].apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(editor.connection.alias, model):
            # SQLite's own editor would copy the table to add a column with a default.
            field = model._meta.get_field(self.name)
            BaseDatabaseSchemaEditor.add_field(editor, model, field)


class AddIndex(migrations.AddIndex):
    def allow_migrate_model(self, connection_alias: Any, model: Any) -> bool:
        return has_reservations(connection_alias)

    def database_forwards(self, app_label: str, editor: Any, *states: Any) -> None:
        model = states[1].apps.get_model(app_label, self.model_name)
        connection = editor.connection
        if not self.allow_migrate_model(connection.alias, model):
            return
        live = connection.vendor == "postgresql" and not connection.in_atomic_block
        if live and (
            editor.collect_sql or model.objects.using(connection.alias).exists()
        ):
            # A build that was interrupted leaves an index that cannot be used.
            editor.remove_index(model, self.index, concurrently=True)
            editor.add_index(model, self.index, concurrently=True)
        else:
            editor.add_index(model, self.index)


class Migration(migrations.Migration):
    atomic = False

    dependencies = [
        ("django_distlock", "0005_history"),
    ]

    operations = [
        # The slow step is first, so that it can be interrupted and run again.
        AddIndex(
            "journalentry",
            models.Index(fields=["key"], name="django_distlock_entry_key"),
        ),
        AddColumn(
            "journalentry",
            "kind",
            models.CharField(
                choices=[
                    ("open", "opening value"),
                    ("add", "added"),
                    ("take", "taken"),
                    ("transfer", "transferred"),
                    ("set", "set on hand"),
                    ("edit", "edited"),
                    ("reserve", "reserved"),
                    ("release", "given back"),
                    ("confirm", "confirmed"),
                    ("reconcile", "reconciled"),
                ],
                db_default="",
                max_length=10,
                verbose_name="kind",
            ),
        ),
        AddColumn(
            "journalentry",
            "reservation_id",
            models.BigIntegerField(null=True, verbose_name="reservation"),
        ),
        AddColumn("reservation", "ended", ClockField(null=True, verbose_name="ended")),
        AddColumn("usedkey", "used", ClockField(null=True)),
    ]
