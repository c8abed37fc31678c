"""Gathers everything that an operator is shown, by the command or the dashboard.

Stores and databases are all asked at once, on background threads, so that one that is
silent delays the report by about a second and hides nothing else.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from concurrent.futures import Future, TimeoutError
from dataclasses import dataclass, field
from datetime import datetime, timezone

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, router
from django.utils.translation import gettext as _

from django_distlock.compat.caches import fresh_reads
from django_distlock.conf import configured_backends
from django_distlock.exceptions import BackendUnavailable
from django_distlock.jobs.runners import is_alive
from django_distlock.jobs.schedule import SECOND, next_due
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
    Search,
    databases_with_blockers,
    find_blockers,
    missing_grant,
)
from django_distlock.records import LockRecord
from django_distlock.utils import describe_error
from django_distlock.utils.background import in_background
from django_distlock.utils.clock import monotonic

#: Seconds in which a store must answer at all, and then finish its listing.
ANSWER = 1.2
LISTING = 10.0
FAILURES = (BackendUnavailable, ImproperlyConfigured, OSError, TimeoutError, Error)
#: A job is overdue once it is late by this part of its interval, or by five minutes.
GRACE = 0.2
LONGEST_GRACE = 300 * SECOND
EVERYTHING = Search()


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


@dataclass(slots=True)
class JobStatus:
    name: str
    backend: str
    #: The period in seconds, if it has one.
    per: float | None
    #: Or else its cron expression and time zone.
    cron: str | None
    #: Its last run, unless it has had none.
    started: datetime | None
    seconds: float | None
    host: str
    pid: int
    #: "running", "succeeded", "failed" or "interrupted"; or empty.
    outcome: str
    #: When its next run should start, if it has a schedule.
    due: datetime | None = None
    overdue: bool = False

    @property
    def failed(self) -> bool:
        return self.outcome in {"failed", "interrupted"}


@dataclass
class Report:
    now: datetime
    backends: list[BackendStatus]
    #: All of them, whatever the search, with the most troubled first.
    locks: list[LockStatus]
    deadlocks: list[list[LockRecord]]
    blockers: list[Blocker] = field(default_factory=list)
    #: All of them too: the failed, then the overdue, then the latest.
    jobs: list[JobStatus] = field(default_factory=list)
    #: ``None`` unless it was asked for, and could be read.
    history: History | None = None
    #: What could not be found out, apart from backends.
    problems: list[str] = field(default_factory=list)

    def locks_found_by(self, search: Search) -> list[LockStatus]:
        return [s for s in self.locks if search.finds(s.backend, s.name, s.records)]

    def jobs_found_by(self, search: Search) -> list[JobStatus]:
        return [job for job in self.jobs if search.finds(job.backend, job.name, [job])]

    def note(self, what: str, error: BaseException) -> None:
        self.problems.append(f"{what}: {_describe(error)}")


def gather(
    backend: str | None = None,
    history: float | None = None,
    search: Search = EVERYTHING,
    limit: int | None = None,
) -> Report:
    """Report on one backend, or on all.

    ``history`` is the number of seconds to look back. Of the templates that ``search``
    finds there, the worst ``limit`` are listed.
    """
    aliases = configured_backends() if backend is None else [backend]
    deadline = monotonic() + ANSWER
    probes = [BackendProbe(alias) for alias in aliases]
    blockers = {a: in_background(find_blockers, a) for a in databases_with_blockers()}
    reading = None
    if history is not None:
        reading = ask_history(lambda tables: tables.read(history, search, limit))

    records = [record for probe in probes for record in probe.records(deadline)]
    now = datetime.now(timezone.utc)
    cycles = find_cycles(records)
    backends = [probe.status for probe in probes]
    report = Report(now, backends, _group(records, cycles, now), cycles)
    silent = _add_blockers(report, blockers, deadline)
    if router.db_for_write(Job) not in silent:
        try:
            with fresh_reads():  # An ORM cache does not notice the jobs' raw SQL.
                jobs = list(_jobs(report))
            report.jobs = sorted(
                jobs, key=lambda job: (not job.failed, not job.overdue)
            )
        except Error as error:
            report.note(_("Jobs"), error)
    if reading:
        timeout = 0 if history_database() in silent else LISTING
        try:
            report.history = reading.result(timeout)
        except Exception as error:  # noqa: BLE001 (the live locks must still be shown)
            report.note(_("History"), error)
    return report


def _add_blockers(
    report: Report, answers: dict[str, Future[list[Blocker]]], deadline: float
) -> set[str]:
    """Return the databases that did not answer."""
    silent = set()
    for alias, answer in answers.items():
        try:
            report.blockers += answer.result(max(0, deadline - monotonic()))
        except Exception as error:  # noqa: BLE001 (a TestCase may forbid the alias)
            report.note(_("Database “%s”") % alias, error)
            if not missing_grant(error):
                silent.add(alias)
    return silent


def _jobs(report: Report) -> Iterator[JobStatus]:
    """Yield each job that has run or has a schedule, the latest first."""
    listed = {status.alias for status in report.backends if status.ok}
    held = {(status.backend, status.name) for status in report.locks if status.holders}
    jobs = Job.objects.using(router.db_for_write(Job)).exclude(started=0, cron=None)
    now = jobs.values_list(Clock(), flat=True).first() or 0
    for job in jobs.order_by("-started", "pk"):
        status = _job_status(job, now)
        if (
            job.outcome == Job.RUNNING
            and job.backend in listed
            and (job.backend, status.name) not in held
            and now - job.started > SECOND  # Its lock has had time to show.
            and not is_alive(job)  # It may only have lost its lock.
        ):
            status.outcome = "interrupted"
        yield status


def _job_status(job: Job, now: int) -> JobStatus:
    status = JobStatus(
        name=json.loads(job.name),
        backend=job.backend,
        per=job.period / SECOND or None,
        cron=None if job.period else job.cron,
        started=to_datetime(job.started / SECOND) if job.started else None,
        seconds=job.finished and (job.finished - job.started) / SECOND,
        host=job.host,
        pid=job.pid,
        outcome=job.outcome,
    )
    if due := next_due(job):
        interval = job.period or due - job.anchor
        status.due = to_datetime(due / SECOND)
        status.overdue = now > due + min(GRACE * interval, LONGEST_GRACE)
    return status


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
        self.status.ok = True
        self.status.latency_ms = round(latency * 1000, 2)
        return records


def _describe(error: BaseException) -> str:
    if grant := missing_grant(error):
        return _("Waits for rows are not listed. To see them, %s.") % f"GRANT {grant}"
    return describe_error(error) or _("It did not answer in time.")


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
            status.held = max(status.held, record.seconds_held(now))
        else:
            status.waiters.append(record)
            status.waited = max(status.waited, record.seconds_waited(now))
    for status in locks.values():
        # Some stores list holders in an order that changes as they renew.
        status.holders.sort(key=lambda record: record.since)
    for cycle in cycles:
        for waiter in cycle:
            locks[waiter.backend, waiter.name].deadlocked = True
    return sorted(
        locks.values(), key=lambda s: (not s.deadlocked, -len(s.waiters), -s.held)
    )
