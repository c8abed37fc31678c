"""Prints the operator's report, as tables or as JSON."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Any

from django.core.management import CommandError, CommandParser
from django.db import close_old_connections

from django_distlock.management.base import LockCommand, seconds
from django_distlock.operations.history import History, Trouble, to_datetime
from django_distlock.operations.listing import matches, seconds_held, seconds_waited
from django_distlock.operations.recorder import history_is_on
from django_distlock.operations.report import HistoryQuery, Report, gather
from django_distlock.operations.totals import fits
from django_distlock.utils.text import age, brief, printable

TROUBLE = 1
WATCH_INTERVAL = 1.0
CLEAR_SCREEN = "\x1b[H\x1b[2J"
#: A longer cell pushes its own row aside, instead of widening the column.
WIDEST = 48
#: The most templates in the table of the history. The JSON has them all.
MAX_TEMPLATES = 50
#: Fields that the JSON leaves out.
INTERNAL = {"write_lock"}

#: A function that colours a line, and the line's cells.
Row = tuple[Callable[[str], str], Sequence[object]]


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
            old, cycles = len(report.locks), len(report.deadlocks)
            found = f"Old locks: {old}. Deadlocks: {cycles}."
            raise CommandError(found, returncode=TROUBLE)

    def _show(self, options: dict[str, Any]) -> Report:
        backend, pattern, query = options["backend"], options["pattern"], None

        def wanted(alias: str, template: str) -> bool:
            found = matches(template, pattern) or fits(pattern, template)
            return found and backend in (None, alias)

        if options["history"] is not None:
            limit = None if options["json"] else MAX_TEMPLATES
            query = HistoryQuery(options["history"], wanted, limit)
        report = gather(backend, pattern, options["older_than"] or 0, query)
        if query and not history_is_on():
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
        yield from self._table("BACKEND KIND LOCATION ANSWERS", self._backends(report))
        for cycle in report.deadlocks:
            yield self.style.ERROR("\nDeadlock: each waits for a lock of the next")
            for claim in cycle:
                wanted = f"{claim.name!r} on {claim.backend!r}"
                yield printable(f"  {claim.who} waits for {wanted}")
        yield from self._table(
            "LOCK BACKEND MODE STATE HELD WAITED HOST PID LABEL SITE",
            self._claims(report),
        )
        if not report.locks:
            all_answer = all(backend.ok for backend in report.backends)
            yield (
                "\nNo locks." if all_answer else "\nNo locks on a backend that answers."
            )
        yield from self._table(
            "DATABASE TABLE CONNECTION WAITED BLOCKED_BY OPEN_FOR WHICH_IS",
            self._blockers(report),
        )
        yield from self._table("JOB PER STARTED HOST OUTCOME", self._jobs(report))
        if report.history:
            yield from self._history(report.history)
        for problem in report.problems:
            yield self.style.WARNING(f"\n{printable(problem)}")

    def _backends(self, report: Report) -> Iterator[Row]:
        for backend in report.backends:
            good, bad = f"in {backend.latency_ms} ms", f"no: {backend.error}"
            colour = str if backend.ok else self.style.ERROR
            answer = good if backend.ok else bad
            yield colour, [backend.alias, backend.kind, backend.location, answer]

    def _claims(self, report: Report) -> Iterator[Row]:
        for status in report.locks:
            colour = self.style.WARNING if status.waiters else self.style.SUCCESS
            if status.deadlocked:
                colour = self.style.ERROR
            for place, claim in enumerate(status.records, 1 - len(status.holders)):
                state = "held" if place < 1 else f"waiting #{place}"
                held = brief(seconds_held(claim, report.now)) if place < 1 else ""
                times = held, brief(seconds_waited(claim, report.now))
                what = claim.name, claim.backend, claim.mode, state
                who = claim.host, claim.pid, claim.label, claim.site
                yield colour if place < 1 else str, [*what, *times, *who]

    def _blockers(self, report: Report) -> Iterator[Row]:
        for row in report.blockers:
            open_for = (
                "?" if row.transaction_age is None else brief(row.transaction_age)
            )
            waiter = row.database, row.table, row.waiting, brief(row.waited)
            yield self.style.WARNING, [*waiter, row.blocking, open_for, row.state]

    def _jobs(self, report: Report) -> Iterator[Row]:
        for job in report.jobs:
            well = job.outcome in {"running", "succeeded"}
            colour = str if well else self.style.ERROR
            per = brief(job.per) if job.per else job.cron or ""
            ago = age(job.started, report.now)
            yield colour, [job.name, per, f"{ago} ago", job.host, job.outcome]

    def _history(self, history: History) -> Iterator[str]:
        period = brief(round(history.end - history.start, 3))
        if not history.troubles:
            yield f"\nNothing went badly in the last {period}."
            return
        yield f"\nWhat went badly in the last {period}, the worst first:"
        yield from self._table(
            "TEMPLATE BACKEND WAITS WAITED LONGEST TIMEOUTS LOSSES DEADLOCKS CONFLICTS"
            " FORCED FIRST LAST WORST_HOLDER",
            self._troubles(history),
        )
        if history.left_out:
            yield f"and {history.left_out} more, which --json lists."
        yield from self._table(
            "RELEASED BACKEND WHEN BY HELD FROM", self._releases(history)
        )

    def _troubles(self, history: History) -> Iterator[Row]:
        for trouble in history.troubles:
            t, who = trouble.totals, trouble.totals.holder or ""
            waits = t.waits, brief(t.waited), brief(t.longest)
            failures = t.timeouts, t.losses, t.deadlocks, t.conflicts, t.forced
            times = (f"{brief(history.end - at)} ago" for at in (t.first, t.last))
            cells = [trouble.template, trouble.backend, *waits, *failures, *times, who]
            yield self.style.ERROR if t.failures else str, cells

    def _releases(self, history: History) -> Iterator[Row]:
        for row in history.releases:
            when = f"{age(row.at, to_datetime(history.end))} ago"
            held = brief(row.holder.seconds)
            yield str, [row.name, row.backend, when, row.by, held, row.holder]

    def _table(self, heading: str, source: Iterator[Row]) -> Iterator[str]:
        if not (rows := list(source)):
            return
        titles = [title.replace("_", " ") for title in heading.split()]
        colours = [self.style.MIGRATE_HEADING, *(colour for colour, _ in rows)]
        cells = [titles, *([printable(cell) for cell in row] for _, row in rows)]
        widths = [
            min(WIDEST, max(map(len, column))) for column in zip(*cells, strict=True)
        ]
        yield ""
        for colour, line in zip(colours, cells, strict=True):
            yield colour("  ".join(map(str.ljust, line, widths)).rstrip())


def _as_json(report: Report) -> dict[str, object]:
    data = dict(vars(report))
    data["locks"] = [record for status in report.locks for record in status.records]
    if history := data.pop("history"):
        data["history"] = [_trouble_as_json(trouble) for trouble in history.troubles]
        data["releases"] = history.releases
    return data


def _trouble_as_json(trouble: Trouble) -> dict[str, object]:
    totals = trouble.totals
    return {
        "template": trouble.template,
        "backend": trouble.backend,
        **vars(totals),
        "first": to_datetime(totals.first),
        "last": to_datetime(totals.last),
    }


def _plain(value: object) -> object:
    if is_dataclass(value):
        names = (field.name for field in fields(value) if field.name not in INTERNAL)
        return {name: getattr(value, name) for name in names}
    assert isinstance(value, datetime)
    return value.isoformat()
