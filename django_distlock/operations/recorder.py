"""Collects this process's incidents, and writes them to the history now and then.

The caller who had the incident may have just been handed a lock, so it only appends
to a queue. A background thread sums and writes the queue at once, and then every few
seconds for as long as more comes in. It is connected only while it writes.
"""

from __future__ import annotations

import contextvars
import threading
from collections import deque
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, TypeVar

from django.db import OperationalError

from django_distlock.backends.sql import instead_of_listings
from django_distlock.compat.testing import tests_are_running
from django_distlock.operations import address, replaced_databases
from django_distlock.operations.history import history_database, open_history
from django_distlock.operations.listing import own_connection
from django_distlock.operations.totals import Subject, Totals
from django_distlock.records import Holder
from django_distlock.utils import logger
from django_distlock.utils.background import UpkeepThread
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import identity, is_uwsgi_master

T = TypeVar("T")

#: The shortest wait that counts, in seconds.
SHORTEST_WAIT = 0.1
#: Seconds between the thread's rounds.
TICK = 0.05
#: The least and the most seconds between two writes. Trouble that has just begun is
#: written most often.
FIRST_INTERVAL = 1.0
INTERVAL = 5.0
#: Seconds by which the last write may delay the process's exit.
EXIT_TIMEOUT = 2.0
#: The most incidents that wait to be written. Beyond that, the oldest are dropped.
MAX_QUEUED = 20_000
#: The field of ``Totals`` that counts each kind of incident.
COUNTERS = {
    "timeout": "timeouts",
    "loss": "losses",
    "deadlock": "deadlocks",
    "row_wait": "row_waits",
    "conflict": "conflicts",
}


class Incident(NamedTuple):
    subject: Subject
    totals: Totals
    #: The test runner's databases, or None if it did not happen in a test.
    test_databases: set[tuple[str, ...]] | None

    def belongs_in(self, database: tuple[str, ...]) -> bool:
        """What happened in a test goes to the test's database, or nowhere."""
        return self.test_databases is None or database in self.test_databases


def record(
    kind: str,
    name: str,
    template: str,
    backend: str,
    seconds: float = 0,
    reported: float = 0,
    holder: Holder | None = None,
    **kwargs: Any,
) -> None:
    """Queue what ``signals.incident`` has carried.

    A long wait is sent several times. ``reported`` is how much of it was sent before.
    """
    now = monotonic()
    totals = Totals(first=now, last=now, holder=holder)
    if seconds >= SHORTEST_WAIT:
        totals.waits = int(not reported)
        totals.waited = seconds - reported
        totals.longest = seconds
        totals.first = now - totals.waited
    elif kind in {"wait", "row_wait"}:
        return
    if kind in COUNTERS:
        setattr(totals, COUNTERS[kind], 1)
    in_test = replaced_databases() if tests_are_running() else None
    current_recorder().add(Incident((backend, template or name), totals, in_test))


class Recorder:
    """One process's queue of incidents, and the thread that writes it."""

    def __init__(self) -> None:
        self.queue: deque[Incident] = deque(maxlen=MAX_QUEUED)
        self.thread = UpkeepThread("distlock-history", TICK, self._tick)
        #: What the thread has taken from the queue, and has yet to write.
        self._unwritten: deque[Incident] = deque(maxlen=MAX_QUEUED)
        #: One for each caller of ``flush()`` that is waiting.
        self._flushes: deque[threading.Event] = deque()
        self._next_write = 0.0
        self._interval = FIRST_INTERVAL
        # Unlike atexit, this also runs when a child of multiprocessing ends.
        self._last_flush = Finalize(None, self.flush, exitpriority=0)

    def add(self, new: Incident) -> None:
        self.queue.append(new)
        with suppress(RuntimeError):  # Python starts no thread as it shuts down.
            self.thread.start()
        if is_uwsgi_master():  # No thread may be left there.
            _recorders.clear()
            self._last_flush()
            self.thread.stop(EXIT_TIMEOUT)

    def flush(self, timeout: float = EXIT_TIMEOUT) -> None:
        """Have the thread write what is left, and wait for that."""
        self.thread.used = True
        if self.thread.running:
            written = threading.Event()
            self._flushes.append(written)
            written.wait(timeout)

    def _tick(self) -> bool:
        flushes = _take_all(self._flushes)
        if flushes or monotonic() >= self._next_write:
            self._unwritten.extend(_take_all(self.queue))
            if self._unwritten:
                # With no context, the write is inside none of a caller's locks.
                contextvars.Context().run(self._write)
                self._next_write = monotonic() + self._interval
                self._interval = min(1.5 * self._interval, INTERVAL)
            else:
                self._interval = FIRST_INTERVAL
        for written in flushes:
            written.set()
        return bool(self.queue or self._unwritten)

    def _write(self) -> None:
        """Write what was taken from the queue, or keep it if the server is down."""
        unwritten = self._unwritten
        try:
            alias = history_database()
            with instead_of_listings(alias), own_connection(alias) as database:
                here = address(alias, database.settings_dict)
                batch = [(i.subject, i.totals) for i in unwritten if i.belongs_in(here)]
                if batch:
                    with open_history(database) as tables:
                        unwritten.clear()  # From here, a retry could count them twice.
                        tables.add(batch)
        except Exception as error:  # noqa: BLE001 (history must never be in the way)
            logger.debug("History was not written: %s", error)
            if isinstance(error, OperationalError):
                return
        unwritten.clear()


def _take_all(queue: deque[T]) -> list[T]:
    """Empty a queue, and lose nothing that another thread is adding."""
    return [queue.popleft() for _ in range(len(queue))]


_recorders: dict[int, Recorder] = {}


def current_recorder() -> Recorder:
    """Return this process's recorder. A forked child leaves its parent's alone."""
    pid = identity().pid
    return _recorders.get(pid) or _recorders.setdefault(pid, Recorder())
