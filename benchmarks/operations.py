"""The dashboard, under the most that it has to show."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

from django.contrib.auth.models import User
from django.test import Client

from benchmarks.harness import Result, alone, on
from django_distlock import held_locks, lock
from django_distlock.models.tables import HistoryRow
from django_distlock.operations.history import KEPT, HistoryTables, ask_history, new_row
from django_distlock.operations.totals import MAX_NAMES, MAX_TEMPLATES
from django_distlock.records import Holder
from tests.support.servers import eventually

URL = "/admin/django_distlock/lock/"


def _fill(tables: HistoryTables) -> int:
    """Give every interval of the week as many templates as it can hold."""
    holder = Holder(
        "order:7", "web-1", 4242, "checkout", "/srv/shop/views.py:41", None, 1
    )
    rows: list[HistoryRow] = []
    for step, kept in KEPT.items():
        latest = int(time.time()) // step * step
        for start in range(latest - kept, latest + 1, step):
            for number in range(MAX_TEMPLATES):
                # Names that are formatted by hand differ in each interval.
                pk = start if number < MAX_NAMES else "{pk}"
                row = new_row(step, start, ("default", f"kind{number}:{pk}"), start)
                row.waits, row.waited, row.timeouts = 9, number + start % 7, number % 2
                row.holder, row.holder_seconds = json.dumps(asdict(holder)), 1
                rows.append(row)
    tables.rows.delete()
    return len(tables.rows.bulk_create(rows, batch_size=1000))


def _load(client: Client, period: str) -> None:
    if "kind99:{pk}" not in client.get(URL, {"history": period}).text:
        raise AssertionError("The history was not shown.")


def dashboard() -> Iterator[Result]:
    """The dashboard, with 5,000 locks held and a full week of history"""
    for name in "postgresql", "mysql", "sqlite":
        with on(name):
            rows = ask_history(_fill).result()
            client, staff = Client(), {"is_staff": True, "is_superuser": True}
            client.force_login(User.objects.get_or_create(staff, username="ops")[0])
            batches = [[f"{batch}:{n}" for n in range(1000)] for batch in range(5)]
            handles = [lock(*names).acquire() for names in batches]
            eventually(lambda: len(held_locks()) == 5000)
            for period in "1h", "7d":
                load = partial(_load, client, period)
                yield alone(f"{name}, last {period}", load, f"{rows:,} rows of history")
            for held in handles:
                held.release()
            ask_history(lambda tables: tables.rows.delete()).result()
