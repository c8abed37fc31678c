"""Gathers everything that an operator is shown, by the command or the dashboard.

Stores and databases are all asked at once, on background threads, so that one that is
silent delays the report by about a second and hides nothing else.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import islice

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, router

from django_distlock.conf import configured_backends, read_config
from django_distlock.exceptions import BackendUnavailable
from django_distlock.jobs.rows import is_alive
from django_distlock.locks import find_cycles, get_backend, list_records
from django_distlock.models.tables import Clock, Job
from django_distlock.operations.history import (
    History,
    ask_history,
    history_database,
    to_datetime,
)
from django_distlock.operations.listing import (
    Blocker,
    databases_with_blockers,
    find_blockers,
    matches,
    missing_privilege,
    seconds_held,
    seconds_waited,
)
from django_distlock.records import LockRecord
from django_distlock.utils.background import in_background
from django_distlock.utils.clock import monotonic
from django_distlock.utils.text import describe_error

#: Seconds in which a store must answer at all, and then finish its listing.
ANSWER, LISTING = 1.2, 10.0
FAILURES = (BackendUnavailable, ImproperlyConfigured, OSError, TimeoutError, Error)
MAX_JOBS = 200


@dataclass
class BackendStatus:
    alias: str
    kind: str = ""
    location: str = ""
    ok: bool = False
    latency_ms: float | None = None
    error: str = ""


@dataclass
class LockStatus:
    backend: str
    name: str
    holders: list[LockRecord] = field(default_factory=list)
    waiters: list[LockRecord] = field(default_factory=list)
    #: The longest that a holder has had it, and that a waiter has waited, in seconds.
    held: float = 0
    waited: float = 0
    deadlocked: bool = False

    @property
    def records(self) -> list[LockRecord]:
        return self.holders + self.waiters


@dataclass(frozen=True)
class JobStatus:
    name: str
    backend: str
    #: The period in seconds, if it has one.
    per: float | None
    #: Or else its cron expression and time zone.
    cron: str | None
    started: datetime
    seconds: float | None
    host: str
    pid: int
    #: "running", "succeeded", "failed" or "interrupted".
    outcome: str


@dataclass(frozen=True)
class HistoryQuery:
    #: In seconds, back from now.
    period: float
    #: Takes a backend's alias, and a template or a name.
    wanted: Callable[[str, str], bool]
    #: The most templates to list.
    limit: int | None = None


@dataclass
class Report:
    now: datetime
    backends: list[BackendStatus]
    #: The most troubled first.
    locks: list[LockStatus]
    deadlocks: list[list[LockRecord]]
    blockers: list[Blocker] = field(default_factory=list)
    jobs: list[JobStatus] = field(default_factory=list)
    #: ``None`` unless it was asked for, and could be read.
    history: History | None = None
    #: What could not be found out, apart from backends.
    problems: list[str] = field(default_factory=list)


def gather(
    backend: str | None = None,
    pattern: str | None = None,
    older_than: float = 0,
    history: HistoryQuery | None = None,
) -> Report:
    """Report on one backend or all, and on the names that match a glob or all."""
    aliases = configured_backends() if backend is None else [read_config(backend).alias]
    deadline = monotonic() + ANSWER
    probes = [BackendProbe(alias) for alias in aliases]
    searches = {a: in_background(find_blockers, a) for a in databases_with_blockers()}
    reading = history and ask_history(
        lambda tables: tables.read(history.period, history.wanted, history.limit)
    )
    records = [record for probe in probes for record in probe.records(deadline)]
    now, cycles = datetime.now(timezone.utc), find_cycles(records)
    locks = [
        status
        for status in _group(records, cycles, now)
        if matches(status.name, pattern) and status.held >= older_than
    ]
    report = Report(now, [probe.status for probe in probes], locks, cycles)
    silent = _add_blockers(report, searches, deadline)
    if router.db_for_write(Job) not in silent:
        _add_jobs(report, records, backend, pattern)
    if reading:
        timeout = 0 if history_database() in silent else LISTING
        try:
            report.history = reading.result(timeout)
        except Exception as error:  # noqa: BLE001 (the live locks must still be shown)
            report.problems.append(f"History: {_describe(error)}")
    return report


def _add_blockers(
    report: Report, searches: dict[str, Future[list[Blocker]]], deadline: float
) -> set[str]:
    """Return the databases that did not answer."""
    silent = set()
    for alias, search in searches.items():
        try:
            report.blockers += search.result(max(0, deadline - monotonic()))
        except Exception as error:  # noqa: BLE001 (a TestCase may forbid the alias)
            if not (advice := missing_privilege(error)):
                silent.add(alias)
            report.problems.append(f"Database {alias!r}: {advice or _describe(error)}")
    return silent


def _add_jobs(
    report: Report, records: list[LockRecord], backend: str | None, pattern: str | None
) -> None:
    listed = {status.alias for status in report.backends if status.ok}
    held = {(r.backend, r.name) for r in records if r.state == "held"}
    try:
        jobs = _latest_jobs(backend, pattern)
    except Error as error:
        report.problems.append(f"Jobs: {_describe(error)}")
        return
    for job in jobs:
        name = json.loads(job.name)
        died = (
            job.outcome == Job.RUNNING
            and job.backend in listed
            and (job.backend, name) not in held
            and vars(job)["now"] - job.started > 1e6  # Its lock has had time to show.
            and not is_alive(job)  # It may only have lost its lock.
        )
        status = JobStatus(
            name=name,
            backend=job.backend,
            per=job.period / 1e6 or None,
            cron=None if job.period else job.cron,
            started=to_datetime(job.started / 1e6),
            seconds=job.finished and (job.finished - job.started) / 1e6,
            host=job.host,
            pid=job.pid,
            outcome="interrupted" if died else job.outcome,
        )
        report.jobs.append(status)


def _latest_jobs(backend: str | None, pattern: str | None) -> list[Job]:
    """Return the rows of the latest runs, each with the database's time as ``now``."""
    jobs = Job.objects.using(router.db_for_write(Job))
    jobs = jobs.exclude(started=0).order_by("-started")
    if backend is not None:
        jobs = jobs.filter(backend=backend)
    if pattern is not None:
        names = jobs.values_list("pk", "name")
        found = (pk for pk, name in names if matches(json.loads(name), pattern))
        jobs = jobs.filter(pk__in=list(islice(found, MAX_JOBS)))
    return list(jobs.annotate(now=Clock())[:MAX_JOBS])


class BackendProbe:
    """Pings a backend and lists its locks, both in the background."""

    def __init__(self, alias: str) -> None:
        self.status = BackendStatus(alias)
        self._ping: Future[float] = Future()
        try:
            backend = get_backend(alias)
        except ImproperlyConfigured as error:
            self._ping.set_exception(error)
            return
        self.status.kind = type(backend).__name__
        self.status.location = backend.location

        def time_a_ping() -> float:
            backend.ping()  # The first may have to connect.
            sent = monotonic()
            backend.ping()
            return monotonic() - sent

        self._ping = in_background(time_a_ping)
        self._listing = in_background(list_records, alias)

    def records(self, deadline: float) -> list[LockRecord]:
        try:
            latency = self._ping.result(max(0, deadline - monotonic()))
            records: list[LockRecord] = self._listing.result(LISTING)
        except FAILURES as error:
            self.status.error = _describe(error)
            return []
        self.status.ok, self.status.latency_ms = True, round(latency * 1000, 2)
        return records


def _describe(error: BaseException) -> str:
    return describe_error(error) or "It did not answer in time."


def _group(
    records: list[LockRecord], cycles: list[list[LockRecord]], now: datetime
) -> list[LockStatus]:
    locks: dict[tuple[str, str], LockStatus] = {}
    for record in records:
        if (key := (record.backend, record.name)) not in locks:
            locks[key] = LockStatus(*key)
        status = locks[key]
        if record.state == "held":
            status.holders.append(record)
            status.held = max(status.held, seconds_held(record, now))
        else:
            status.waiters.append(record)
            status.waited = max(status.waited, seconds_waited(record, now))
    for status in locks.values():
        # Some stores list holders in an order that changes as they renew.
        status.holders.sort(key=lambda record: record.since)
    for cycle in cycles:
        for waiter in cycle:
            locks[waiter.backend, waiter.name].deadlocked = True
    return sorted(
        locks.values(), key=lambda s: (not s.deadlocked, -len(s.waiters), -s.held)
    )
