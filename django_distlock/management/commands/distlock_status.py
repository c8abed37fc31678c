"""Prints the operator's report, as tables or as JSON."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields
from datetime import datetime
from typing import Any

from django.core.management import CommandError, CommandParser
from django.db import close_old_connections

from django_distlock.conf import read_config
from django_distlock.management.base import LockCommand, seconds
from django_distlock.operations import history_is_on
from django_distlock.operations.history import History, Trouble, to_datetime
from django_distlock.operations.listing import Search
from django_distlock.operations.report import JobStatus, Report, gather
from django_distlock.records import LockRecord
from django_distlock.utils import age, brief, printable

TROUBLE = 1
WATCH_INTERVAL = 1.0
CLEAR_SCREEN = "\x1b[H\x1b[2J"
#: A longer cell pushes its own row aside, instead of widening the column.
WIDEST = 48
#: The most templates in the table of the history. The JSON has them all.
MAX_TEMPLATES = 50
FAILURES = "timeouts", "losses", "deadlocks", "conflicts", "forced"
#: Fields that the JSON leaves out.
INTERNAL = {"write_lock"}

#: A function that colours a line, and the line's cells by their headings.
Row = tuple[Callable[[str], str], dict[str, object]]


class Command(LockCommand):
    help = (
        "Show who holds and who waits for which lock. Exits with 2 if a backend is"
        " down; with --older-than, also with 1 if it finds a lock or a deadlock."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        add("pattern", nargs="?", help="only names that match this glob")
        add("--backend", help="only this DISTLOCK alias")
        add("--json", action="store_true", help="print one JSON object")
        add("--watch", action="store_true", help="repeat each second, until Ctrl-C")
        add(
            "--older-than",
            type=seconds,
            metavar="TIME",
            help="only locks that have been held for this long, such as 5m",
        )
        add(
            "--history",
            type=seconds,
            metavar="TIME",
            help="also show what went badly in this last while, such as 1h or 7d",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        for option in "older_than", "history":
            # call_command() does not parse what it is given as a keyword.
            if options[option] is not None:
                options[option] = seconds(options[option])
        if options["watch"]:
            with suppress(KeyboardInterrupt):
                while True:
                    self._show(options)
                    time.sleep(WATCH_INTERVAL)
                    close_old_connections()  # The database may have restarted.
            return
        report = self._show(options)
        if down := [status.alias for status in report.backends if not status.ok]:
            raise CommandError(f"Not answering: {down}.", returncode=self.unavailable)
        if options["history"] is not None and report.history is None:
            problem = "The history could not be read."
            raise CommandError(problem, returncode=self.unavailable)
        if options["older_than"] is not None and (report.locks or report.deadlocks):
            found = f"Old locks: {len(report.locks)}."
            found += f" Deadlocks: {len(report.deadlocks)}."
            raise CommandError(found, returncode=TROUBLE)

    def _show(self, options: dict[str, Any]) -> Report:
        search = Search(options["backend"], options["pattern"])
        if search.backend is not None:
            read_config(search.backend)  # It refuses an alias that does not exist.
        limit = None if options["json"] else MAX_TEMPLATES
        report = gather(search.backend, options["history"], search, limit)
        least = options["older_than"] or 0
        report.locks = [s for s in report.locks_found_by(search) if s.held >= least]
        report.jobs = report.jobs_found_by(search)
        if options["history"] is not None and not history_is_on():
            report.problems.append("History: DISTLOCK_HISTORY is off.")
        if options["json"]:
            text = json.dumps(_as_json(report), default=_plain)
        else:
            clear = CLEAR_SCREEN if options["watch"] and self.stdout.isatty() else ""
            text = clear + "\n".join(self._lines(report)).lstrip("\n")
        self.stdout.write(text)
        self.stdout.flush()
        return report

    def _lines(self, report: Report) -> Iterator[str]:
        yield from self._table(self._backends(report))
        for cycle in report.deadlocks:
            yield self.style.ERROR("\nDeadlock: each waits for a lock of the next")
            for claim in cycle:
                wanted = f"{claim.name!r} on {claim.backend!r}"
                yield printable(f"  {claim.who} waits for {wanted}")
        yield from self._table(self._claims(report))
        if not report.locks:
            if all(backend.ok for backend in report.backends):
                yield "\nNo locks."
            else:
                yield "\nNo locks on a backend that answers."
        yield from self._table(self._blockers(report))
        yield from self._table(self._jobs(report))
        if report.history:
            yield from self._history(report.history)
        for problem in report.problems:
            yield self.style.WARNING(f"\n{printable(problem)}")

    def _backends(self, report: Report) -> Iterator[Row]:
        for backend in report.backends:
            cells: dict[str, object] = {
                "backend": backend.alias,
                "kind": backend.kind,
                "location": backend.location,
            }
            if backend.ok:
                yield str, cells | {"answers": f"in {backend.latency_ms} ms"}
            else:
                yield self.style.ERROR, cells | {"answers": f"no: {backend.error}"}

    def _claims(self, report: Report) -> Iterator[Row]:
        for status in report.locks:
            colour = self.style.WARNING if status.waiters else self.style.SUCCESS
            if status.deadlocked:
                colour = self.style.ERROR
            for holder in status.holders:
                yield colour, _claim_cells(holder, "held", report.now)
            for place, waiter in enumerate(status.waiters, 1):
                yield str, _claim_cells(waiter, f"waiting #{place}", report.now)

    def _blockers(self, report: Report) -> Iterator[Row]:
        for row in report.blockers:
            known = row.transaction_age
            cells = {
                "database": row.database,
                "table": row.table,
                "connection": row.waiting,
                "waited": brief(row.waited),
                "blocked by": row.blocking,
                "open for": "?" if known is None else brief(known),
                "which is": row.state,
            }
            yield self.style.WARNING, cells

    def _jobs(self, report: Report) -> Iterator[Row]:
        for job in report.jobs:
            cells: dict[str, object] = {
                "job": job.name,
                "per": brief(job.per) if job.per else job.cron or "",
                "started": f"{age(job.started, report.now)} ago" if job.started else "",
                "host": job.host,
                "outcome": job.outcome or "not run yet",
                "next": _next_run(job, report.now),
            }
            yield self.style.ERROR if job.failed or job.overdue else str, cells

    def _history(self, history: History) -> Iterator[str]:
        period = brief(round(history.end - history.start, 3))
        if not history.troubles:
            yield f"\nNothing went badly in the last {period}."
            return
        yield f"\nWhat went badly in the last {period}, the worst first:"
        yield from self._table(self._troubles(history))
        if history.left_out:
            yield f"and {history.left_out} more, which --json lists."
        yield from self._table(self._releases(history))

    def _troubles(self, history: History) -> Iterator[Row]:
        for trouble in history.troubles:
            totals = trouble.totals
            cells = {
                "template": trouble.template,
                "backend": trouble.backend,
                "waits": totals.waits,
                "waited": brief(totals.waited),
                "longest": brief(totals.longest),
                **{count: getattr(totals, count) for count in FAILURES},
                "first": f"{brief(history.end - totals.first)} ago",
                "last": f"{brief(history.end - totals.last)} ago",
                "worst holder": totals.holder or "",
            }
            yield self.style.ERROR if totals.failures else str, cells

    def _releases(self, history: History) -> Iterator[Row]:
        for release in history.releases:
            cells = {
                "released": release.name,
                "backend": release.backend,
                "when": f"{age(release.at, to_datetime(history.end))} ago",
                "by": release.by,
                "held": brief(release.holder.seconds),
                "from": release.holder,
            }
            yield str, cells

    def _table(self, source: Iterator[Row]) -> Iterator[str]:
        if not (rows := list(source)):
            return
        headings = [heading.upper() for heading in rows[0][1]]
        lines = [headings, *(list(map(printable, row.values())) for _, row in rows)]
        colours = [self.style.MIGRATE_HEADING, *(colour for colour, _ in rows)]
        widths = [
            min(WIDEST, max(map(len, column))) for column in zip(*lines, strict=True)
        ]
        yield ""
        for colour, line in zip(colours, lines, strict=True):
            yield colour("  ".join(map(str.ljust, line, widths)).rstrip())


def _claim_cells(claim: LockRecord, state: str, now: datetime) -> dict[str, object]:
    return {
        "lock": claim.name,
        "backend": claim.backend,
        "mode": claim.mode,
        "state": state,
        "held": brief(claim.seconds_held(now)) if claim.held_since else "",
        "waited": brief(claim.seconds_waited(now)),
        "host": claim.host,
        "pid": claim.pid,
        "label": claim.label,
        "site": claim.site,
    }


def _next_run(job: JobStatus, now: datetime) -> str:
    if job.due is None:
        return ""
    if job.overdue:
        return f"overdue by {age(job.due, now)}"
    return f"in {age(now, job.due)}" if job.due > now else "due"


def _as_json(report: Report) -> dict[str, object]:
    data = _fields(report)
    data["locks"] = [record for status in report.locks for record in status.records]
    del data["history"]
    if history := report.history:
        data["history"] = [_trouble_as_json(trouble) for trouble in history.troubles]
        data["releases"] = history.releases
    return data


def _trouble_as_json(trouble: Trouble) -> dict[str, object]:
    return {
        "template": trouble.template,
        "backend": trouble.backend,
        **_fields(trouble.totals),
        "first": to_datetime(trouble.totals.first),
        "last": to_datetime(trouble.totals.last),
    }


def _fields(instance: Any) -> dict[str, object]:
    names = (field.name for field in fields(instance) if field.name not in INTERNAL)
    return {name: getattr(instance, name) for name in names}


def _plain(value: object) -> object:
    return value.isoformat() if isinstance(value, datetime) else _fields(value)
