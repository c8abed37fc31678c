"""Small moves for the tests of stock and money."""

from datetime import timedelta
from io import StringIO

from django.core.management import call_command
from django.db import connection
from django.utils import timezone

from django_distlock.models import Reservation
from django_distlock.models.fields import counter_fields
from tests.support.servers import eventually
from tests.support.stores.databases import sql

WAITERS = {
    "postgresql": "SELECT 1 FROM pg_locks WHERE NOT granted",
    "mysql": "SHOW GLOBAL STATUS WHERE Variable_name = 'Innodb_row_lock_current_waits'"
    " AND Value > 0",
}


def stored(*rows):
    """Return what the database has in each row's first counter."""
    return [
        type(row)
        .objects.values_list(counter_fields(type(row))[0].name)
        .get(pk=row.pk)[0]
        for row in rows
    ]


def expire(*reservations):
    past = timezone.now() - timedelta(seconds=1)
    Reservation.objects.filter(pk__in=[r.pk for r in reservations]).update(expires=past)


def state(reservation):
    return Reservation.objects.get(pk=reservation.pk).state


def await_row_waiter():
    """Return once some statement is waiting for a row."""
    eventually(lambda: sql(WAITERS[connection.vendor]))


def audit(*arguments):
    """Return what ``distlock_audit`` prints, or raise if it finds anything."""
    call_command("distlock_audit", *arguments, stdout=(out := StringIO()))
    return out.getvalue()


def numbers(count):
    """Return SQL for a table whose column ``n`` runs from 1 to ``count``."""
    if connection.vendor == "postgresql":
        return f"generate_series(1, {count}) AS n"
    # MySQL limits how deep a query recurses, so multiply two short lists.
    short = "s(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM s WHERE i < 999)"
    pairs = f"SELECT a.i * 1000 + b.i + 1 AS n FROM s a, s b WHERE a.i * 1000 < {count}"
    return f"(WITH RECURSIVE {short} {pairs}) numbers WHERE n <= {count}"
