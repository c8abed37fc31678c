"""Collects this process's incidents, and writes them to the history now and then.

The caller who had the incident may have just been handed a lock, so it only appends
to a queue. A background thread sums and writes the queue at once, and then every few
seconds for as long as more comes in. It is connected only while it writes, and ends
when there is nothing left to write.
"""

from __future__ import annotations

import contextvars
import threading
from collections import deque
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

from django.db import OperationalError

from django_distlock.backends.sql import instead_of_listings
from django_distlock.compat.testing import tests_are_running
from django_distlock.operations import address, replaced_databases
from django_distlock.operations.history import history_database, open_history
from django_distlock.operations.listing import own_connection
from django_distlock.operations.totals import Subject, Totals
from django_distlock.records import Holder
from django_distlock.utils import logger
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import identity

#: The shortest wait that counts, in seconds.
SHORTEST_WAIT = 0.1
#: Seconds between two writes. Trouble that has just begun is written more often.
INTERVAL, FIRST_INTERVAL = 5.0, 1.0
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
    """Queue what ``signals.incident`` has carried."""
    now = monotonic()
    totals = Totals(first=now, last=now, holder=holder)
    if seconds >= SHORTEST_WAIT:
        totals.waits = 0 if reported else 1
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
        #: What the thread has taken from the queue, and has yet to write.
        self._unwritten: deque[Incident] = deque(maxlen=MAX_QUEUED)
        #: It guards the start and the end of the thread.
        self._mutex = threading.RLock()
        self._thread: threading.Thread | None = None
        self._hurry = threading.Event()
        self._exiting = False
        # Unlike atexit, this also runs when a child of multiprocessing ends.
        Finalize(None, self._at_exit, exitpriority=0)

    def add(self, new: Incident) -> None:
        self.queue.append(new)
        if self._thread is None:
            self._start()

    def _start(self) -> None:
        with self._mutex:
            if self._thread is None and not self._exiting:
                self._hurry.clear()
                # With no context, the thread is inside none of the caller's locks.
                thread = threading.Thread(
                    target=contextvars.Context().run,
                    args=(self._run,),
                    name="distlock-history",
                    daemon=True,
                )
                thread.start()
                self._thread = thread

    def flush(self, timeout: float = EXIT_TIMEOUT) -> None:
        """Have the thread write what is left and end, and wait for that."""
        with self._mutex:
            thread = self._thread
            self._hurry.set()
        if thread:
            thread.join(timeout)

    def _at_exit(self) -> None:
        self._exiting = True  # Python may refuse to start a thread from now on.
        self.flush()

    def _run(self) -> None:
        with self._mutex:
            if self._thread is not threading.current_thread():
                return  # An interrupt has cut _start() short.
        young_until = monotonic() + INTERVAL
        while True:
            last_try = self._hurry.is_set()
            refused = not self._write()
            young = monotonic() < young_until
            if not last_try:
                self._hurry.wait(min(FIRST_INTERVAL, INTERVAL) if young else INTERVAL)
            if young and not self._hurry.is_set():
                continue
            with self._mutex:
                # add() appends and then looks for a thread, and we do the reverse. So
                # either it starts a new one, or this one goes on.
                self._thread = None
                finished = last_try if refused else not self.queue
                if finished:
                    return
                self._thread = threading.current_thread()

    def _write(self) -> bool:
        """Write the queue. If the server refuses to connect, keep it and say so."""
        unwritten = self._unwritten
        unwritten.extend(self.queue.popleft() for _ in range(len(self.queue)))
        if not unwritten:
            return True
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
            if isinstance(error, OperationalError) and unwritten:
                return False
        unwritten.clear()
        return True


_recorders: dict[int, Recorder] = {}


def current_recorder() -> Recorder:
    """Return this process's recorder. A forked child leaves its parent's alone."""
    pid = identity().pid
    return _recorders.get(pid) or _recorders.setdefault(pid, Recorder())
