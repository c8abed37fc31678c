"""Writes and reads the history: what went badly, by template, over the last week.

``recorder`` collects what is written here. The tables are always used on a background
thread, with a connection of its own, so never inside a caller's transaction.
"""

from __future__ import annotations

import functools
import json
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from itertools import chain
from typing import Any, TypeVar

from django.db import NotSupportedError, OperationalError, connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Case, F, QuerySet, TextField, Value, When
from django.db.models.functions import Greatest, Least
from django.db.utils import ConnectionHandler

from django_distlock.compat.caches import fresh_reads
from django_distlock.db.raw import NOW, in_memory, lock_file
from django_distlock.models.tables import ForcedRelease, HistoryRow
from django_distlock.operations.listing import CONNECT_TIMEOUT, Search, own_connection
from django_distlock.operations.totals import SUMS, Subject, Totals, admit, fits, harm
from django_distlock.records import Holder
from django_distlock.utils.background import in_background
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import digest
from django_distlock.utils.process import at_fork

T = TypeVar("T")

MINUTE = 60
HOUR = 60 * MINUTE
WEEK = 7 * 24 * HOUR
#: Each incident is counted in an interval of each length, which is kept for so long.
#: So a week's history is read from no more rows than that of a few hours.
KEPT = {MINUTE: 6 * HOUR, 30 * MINUTE: WEEK}
#: The most bars in a chart.
BARS = 60
#: How a SQLite database's lock file is opened.
SQLITE_OPTIONS = {
    "init_command": "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL",
    "transaction_mode": "IMMEDIATE",
}

# A fork waits for it, as a child cannot use a file that SQLite had open at that moment.
_sqlite_mutex = threading.RLock()


@dataclass(frozen=True)
class Released:
    """A forced release."""

    at: datetime
    backend: str
    name: str
    by: str
    holder: Holder


@dataclass
class Trouble:
    """What went badly with one template."""

    backend: str
    template: str
    totals: Totals = field(default_factory=Totals)
    #: The totals of successive parts of the period, by their number.
    bars: dict[int, Totals] = field(default_factory=lambda: defaultdict(Totals))

    def add(self, bar: int, totals: Totals) -> None:
        self.totals.add(totals)
        self.bars[bar].add(totals)


@dataclass
class History:
    #: The period, on the database's clock, and the seconds in each bar of a chart.
    start: float
    end: float
    bar_seconds: int
    #: The worst first, and how many more there are.
    troubles: list[Trouble] = field(default_factory=list)
    left_out: int = 0
    #: The latest first.
    releases: list[Released] = field(default_factory=list)

    def bar_at(self, moment: float) -> int:
        """Return the number of the bar in which a moment falls.

        Bars have fixed bounds, so that a chart keeps its shape as time passes.
        """
        return max(0, int(moment // self.bar_seconds - self.start // self.bar_seconds))

    def start_of_bar(self, number: int) -> datetime:
        return to_datetime((self.start // self.bar_seconds + number) * self.bar_seconds)


class HistoryTables:
    """The tables, through an open connection. ``open_history()`` makes one."""

    def __init__(self, alias: str) -> None:
        connection = connections[alias]
        if connection.vendor not in NOW:
            raise NotSupportedError("History needs PostgreSQL, MySQL or SQLite.")
        self.rows = HistoryRow.objects.using(alias)
        self.releases = ForcedRelease.objects.using(alias)
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT {NOW[connection.vendor]}")
            self.now: float = cursor.fetchone()[0] / 1e6
        #: Add it to a ``monotonic()`` time to get the database's.
        self.offset = self.now - monotonic()

    def add(self, incidents: Iterable[tuple[Subject, Totals]]) -> None:
        """Add each incident's totals, whose times are ``monotonic()``'s.

        Each statement commits by itself, so processes cannot deadlock here.
        """
        intervals: dict[tuple[int, int], dict[Subject, Totals]] = {}
        for subject, own in incidents:
            totals = replace(
                own, first=own.first + self.offset, last=own.last + self.offset
            )
            for step in KEPT:
                for part in totals.split(step):
                    start = int(part.first) // step * step
                    batch = intervals.setdefault((step, start), defaultdict(Totals))
                    batch[subject].add(part)
        for (step, start), batch in intervals.items():
            self._add_to_interval(step, start, batch)

    def _add_to_interval(
        self, step: int, start: int, batch: dict[Subject, Totals]
    ) -> None:
        interval = self.rows.filter(step=step, start=start)
        ids = {_subject(s): id_ for s, id_ in interval.values_list("subject", "id")}
        new = []
        changes: dict[str, Totals] = defaultdict(Totals)
        # The worst come first, so that it is they who get a row of their own.
        for wanted, totals in sorted(batch.items(), key=lambda item: -item[1].harm):
            if (subject := admit(wanted, ids)) not in ids:
                new.append(new_row(step, start, subject, totals.last))
                ids[subject] = new[-1].id
            changes[ids[subject]].add(totals)
        # They go in empty, as another process may be adding the same ones.
        self.rows.bulk_create(sorted(new, key=lambda r: r.id), ignore_conflicts=True)
        for id_, totals in changes.items():
            self.rows.filter(pk=id_).update(**self._increments(totals))
        if new:
            self.rows.filter(step=step, start__lt=self.now - KEPT[step] - step).delete()
            self._purge_releases()

    def _increments(self, totals: Totals) -> dict[str, Any]:
        values: dict[str, Any] = {n: F(n) + getattr(totals, n) for n in SUMS}
        values["longest"] = Greatest("longest", float(totals.longest))
        values["first"] = Least("first", totals.first)
        values["last"] = Greatest("last", totals.last)
        if holder := totals.holder:
            # In this order, as on MySQL an assignment sees those before it.
            text = Value(json.dumps(asdict(holder)))
            seconds = float(holder.blocked_for)
            worse = When(holder_seconds__lt=seconds, then=text)
            values["holder"] = Case(worse, default="holder", output_field=TextField())
            values["holder_seconds"] = Greatest("holder_seconds", seconds)
        return values

    def add_releases(self, backend: str, by: str, holders: Sequence[Holder]) -> None:
        facts = ({"backend": backend, "by": by, "holder": asdict(h)} for h in holders)
        self.releases.bulk_create(
            ForcedRelease(at=self.now, facts=json.dumps(each)) for each in facts
        )
        self._purge_releases()

    def _purge_releases(self) -> None:
        self.releases.filter(at__lt=self.now - WEEK).delete()

    def read(self, period: float, search: Search, limit: int | None) -> History:
        """Return the last ``period`` seconds of the worst that a search finds."""
        period = min(period, WEEK)
        step = next(step for step, kept in KEPT.items() if period <= kept)
        bar_seconds = step * max(1, math.ceil(period / step / BARS))
        history = History(self.now - period, self.now, bar_seconds)
        rows = self.rows.filter(
            step=step, start__gt=history.start - step, last__gte=history.start
        )
        harms = _harm_by_subject(rows)
        found = {subject for subject in harms if search.finds_template(*subject)}
        if search.text:
            found.update(_found_by_holder(rows, search))
        # A forced release counts as a failure of the template that its name fits.
        forced = []
        for row in self.releases.filter(at__gte=history.start).order_by("-at"):
            release = _read_release(row)
            subject = _subject_of(release, harms)
            harms[subject] = harms.get(subject, 0) + harm(0, 1, 0)
            by_name = search.finds(release.backend, release.name, [release.holder])
            if by_name or search.finds_template(*subject):
                history.releases.append(release)
                found.add(subject)
            totals = Totals(forced=1, first=row.at, last=row.at, holder=release.holder)
            forced.append((subject, totals))
        ranked = sorted(found & harms.keys(), key=lambda s: (-harms[s], s))
        # Only those that are listed are read in full.
        troubles = {subject: Trouble(*subject) for subject in ranked[:limit]}
        if limit is not None:
            rows = rows.filter(digest__in=[_digest(subject) for subject in troubles])
        for subject, totals in chain(_read_rows(rows), forced):
            if subject in troubles:
                troubles[subject].add(history.bar_at(totals.first), totals)
        history.troubles = list(troubles.values())
        history.left_out = len(ranked) - len(troubles)
        return history


def new_row(step: int, start: int, subject: Subject, at: float) -> HistoryRow:
    key = _digest(subject)
    return HistoryRow(
        id=f"{step}:{start}:{key}",
        step=step,
        start=start,
        digest=key,
        subject=json.dumps(subject),
        first=at,
        last=at,
    )


def _harm_by_subject(rows: QuerySet[HistoryRow]) -> dict[Subject, float]:
    # Summed here, since MySQL groups long text slowly, and without regard to case.
    harms: dict[str, float] = defaultdict(float)
    failures = F("timeouts") + F("losses") + F("deadlocks")
    for text, *counts in rows.values_list("subject", "waited", failures, "conflicts"):
        harms[text] += harm(*counts)
    # A row is empty for a moment after it is made.
    return {_subject(text): total for text, total in harms.items() if total}


def _found_by_holder(rows: QuerySet[HistoryRow], search: Search) -> Iterator[Subject]:
    for text, holder in rows.exclude(holder="").values_list("subject", "holder"):
        subject = _subject(text)
        if search.finds(*subject, [Holder(**json.loads(holder))]):
            yield subject


def _read_rows(rows: QuerySet[HistoryRow]) -> Iterator[tuple[Subject, Totals]]:
    for row in rows.values("subject", "holder", "longest", "first", "last", *SUMS):
        subject = _subject(row.pop("subject"))
        text = row.pop("holder")
        holder = Holder(**json.loads(text)) if text else None
        yield subject, Totals(**row, holder=holder)


def _read_release(row: ForcedRelease) -> Released:
    facts = json.loads(row.facts)
    holder = Holder(**facts["holder"])
    return Released(
        to_datetime(row.at), facts["backend"], holder.name, facts["by"], holder
    )


def _subject_of(release: Released, known: Collection[Subject]) -> Subject:
    """Find a name's template among the known ones, since stores keep only names."""
    if (release.backend, release.name) in known:
        return release.backend, release.name
    fitting = [
        template
        for backend, template in known
        if "{" in template
        and backend == release.backend
        and fits(release.name, template)
    ]
    return release.backend, max(fitting, key=len, default=release.name)


def _digest(subject: Subject) -> str:
    return digest(*subject, purpose=b"history").hex()


def _subject(text: str) -> Subject:
    backend, template = json.loads(text)
    return backend, template


def to_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


def history_database() -> str:
    return router.db_for_write(HistoryRow)


def ask_history(question: Callable[[HistoryTables], T]) -> Future[T]:
    """Use the tables on a background thread, which a silent server can hold up."""

    def ask() -> T:
        with own_connection(history_database()) as db, open_history(db) as tables:
            return question(tables)

    return in_background(ask)


@contextmanager
def open_history(database: BaseDatabaseWrapper) -> Iterator[HistoryTables]:
    """Connect to the history that belongs to a database."""
    with ExitStack() as stack:
        stack.enter_context(fresh_reads())
        if database.vendor == "sqlite":
            connection = stack.enter_context(_beside_sqlite(database))
            alias = connection.alias
        else:
            # With gevent, "threads" may share the database's own alias.
            connection = database
            alias = f"distlock-history-{id(database)}"
        connections[alias] = connection  # The ORM finds a connection only by its alias.
        stack.callback(connections.__delitem__, alias)
        if connection.vendor == "sqlite":
            _create_tables(connection)
        yield HistoryTables(alias)


@contextmanager
def _beside_sqlite(database: BaseDatabaseWrapper) -> Iterator[BaseDatabaseWrapper]:
    """Yield a connection to the lock file of a SQLite database.

    A write to the database itself would fail any transaction that has read and is
    about to write, with "database is locked".
    """
    with _sqlite_mutex:
        if in_memory(database):
            yield _memory_connection()
        else:
            path = lock_file(database.settings_dict["NAME"])
            with closing(_sqlite_connection(path)) as connection:
                yield connection


def _sqlite_connection(name: str) -> BaseDatabaseWrapper:
    entry = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": name,
        "OPTIONS": SQLITE_OPTIONS,
    }
    # A handler insists on a "default". Receivers must not take this for the real one.
    handler = ConnectionHandler({"default": {}, "distlock-history": entry})
    return handler.create_connection("distlock-history")


@functools.cache
def _memory_connection() -> BaseDatabaseWrapper:
    connection = _sqlite_connection(":memory:")
    connection.inc_thread_sharing()
    return connection


def _create_tables(connection: BaseDatabaseWrapper) -> None:
    """No migration reaches the lock file."""
    existing = connection.introspection.table_names()
    for model in HistoryRow, ForcedRelease:
        if model._meta.db_table not in existing:
            # Another process may be first. Any other failure shows at once.
            with suppress(OperationalError), connection.schema_editor() as editor:
                editor.create_model(model)


def _before_fork() -> None:
    _sqlite_mutex.acquire(timeout=CONNECT_TIMEOUT)


def _after_fork_in_parent() -> None:
    with suppress(RuntimeError):  # It was not to be had in time.
        _sqlite_mutex.release()


def _after_fork_in_child() -> None:
    global _sqlite_mutex
    _sqlite_mutex = threading.RLock()


at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
