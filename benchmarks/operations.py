"""The dashboard and ``distlock_status``, on a busy site and on one ten times that."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from io import StringIO

from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client

from benchmarks.harness import Result, alone, on
from django_distlock import held_locks, lock
from django_distlock.models.tables import HistoryRow, Job
from django_distlock.operations.history import KEPT, HistoryTables, ask_history, new_row
from django_distlock.operations.totals import MAX_TEMPLATES
from django_distlock.records import Holder
from tests.support.servers import eventually

URL = "/admin/django_distlock/lock/"
#: The locks held, the jobs, and the templates in each interval of the week. The history
#: has room for no more than the larger number.
BUSY = 500, 1000, MAX_TEMPLATES // 10
TEN_TIMES = 5000, 10_000, MAX_TEMPLATES


def _fill_history(templates: int, tables: HistoryTables) -> None:
    holder = Holder(
        "order:7", "web-1", 4242, "checkout", "/srv/shop/views.py:41", None, 1
    )
    rows: list[HistoryRow] = []
    for step, kept in KEPT.items():
        latest = int(time.time()) // step * step
        for start in range(latest - kept, latest + 1, step):
            for number in range(templates):
                # Names that are formatted by hand differ in each interval.
                pk = start if number < templates // 2 else "{pk}"
                row = new_row(step, start, ("default", f"kind{number}:{pk}"), start)
                row.waits = 9
                row.waited = number + start % 7
                row.timeouts = number % 2
                row.holder = json.dumps(asdict(holder))
                rows.append(row)
    tables.rows.delete()
    tables.rows.bulk_create(rows, batch_size=1000)


def _add_jobs(count: int) -> None:
    """Every other job has a cron expression, and some are overdue."""
    now = time.time_ns() // 1000
    jobs = []
    for number in range(count):
        started = now - number * 1_000_000
        job = Job(f"listed-{number}", json.dumps(f"sync:{number}"), "default", pid=1)
        job.started = job.anchor = job.finished = started
        job.outcome = Job.SUCCEEDED
        if number % 2:
            job.cron = "0 * * * * UTC"
        else:
            job.period = 3600 * 1_000_000
        jobs.append(job)
    Job.objects.bulk_create(jobs, batch_size=1000)


def _load(client: Client, **query: str) -> None:
    if "9:{pk}" not in client.get(URL, query).text:
        raise AssertionError("The history was not shown.")


def _status() -> None:
    call_command("distlock_status", history="1h", json=True, stdout=StringIO())


def _measure(store: str, locks: int, jobs: int, templates: int) -> Iterator[Result]:
    ask_history(partial(_fill_history, templates)).result()
    _add_jobs(jobs)
    client = Client()
    staff = {"is_staff": True, "is_superuser": True}
    client.force_login(User.objects.get_or_create(staff, username="ops")[0])
    batches = [[f"{batch}:{n}" for n in range(500)] for batch in range(locks // 500)]
    handles = [lock(*names).acquire() for names in batches]
    eventually(lambda: len(held_locks()) == locks)
    size = f"{locks:,} locks, {jobs:,} jobs, {templates} templates"
    yield alone(f"{store}, last 1h, {locks:,} locks", partial(_load, client), size)
    week = partial(_load, client, history="7d")
    yield alone(f"{store}, last 7d, {locks:,} locks", week, size)
    search = partial(_load, client, history="7d", q="checkout")
    yield alone(f"{store}, a search of 7d, {locks:,} locks", search, size)
    yield alone(f"{store}, distlock_status, {locks:,} locks", _status, size)
    for held in handles:
        held.release()
    ask_history(lambda tables: tables.rows.delete()).result()
    Job.objects.filter(pk__startswith="listed-").delete()


def dashboard() -> Iterator[Result]:
    """The dashboard and distlock_status, with many locks, jobs and incidents"""
    for store in "postgresql", "mysql", "sqlite":
        with on(store):
            yield from _measure(store, *BUSY)
    with on("postgresql"):
        yield from _measure("postgresql", *TEN_TIMES)
