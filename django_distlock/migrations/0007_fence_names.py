"""Gives each fence record a row of its own on PostgreSQL. The table has no model."""

from typing import Any

from django.db import migrations

# The table holds only the records of running blocks, so this takes no time.
ADD = """
    ALTER TABLE django_distlock_fence ADD COLUMN name bigint;
    CREATE INDEX django_distlock_fence_name ON django_distlock_fence (name, since)
"""
DROP = "ALTER TABLE django_distlock_fence DROP COLUMN name"


class RunOnPostgreSQL(migrations.RunSQL):
    """Ignores routers, as the fence protects whichever database a block uses."""

    def database_forwards(self, app_label: str, editor: Any, *states: Any) -> None:
        if editor.connection.vendor == "postgresql":
            editor.execute(self.sql)

    def database_backwards(self, app_label: str, editor: Any, *states: Any) -> None:
        if editor.connection.vendor == "postgresql":
            editor.execute(self.reverse_sql)


class Migration(migrations.Migration):
    dependencies = [("django_distlock", "0006_carts")]

    operations = [RunOnPostgreSQL(ADD, DROP)]
