"""Collects this process's incidents, and writes them to the history now and then.

The caller who had the incident may have just been handed a lock, so it only appends
to a queue. A background thread sums and writes the queue at once, and then every few
seconds for as long as more comes in. It is connected only while it writes, and ends
when there is nothing left to write.
"""

from __future__ import annotations

import contextvars
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.util import Finalize
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import OperationalError, connections

from django_distlock.backends.sql import instead_of_listings
from django_distlock.compat.testing import tests_are_running
from django_distlock.operations.history import history_database, open_history
from django_distlock.operations.listing import own_connection
from django_distlock.operations.totals import Holder, Subject, Totals, admit
from django_distlock.records import LockRecord
from django_distlock.signals import incident
from django_distlock.utils import logger
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import this_process

#: Seconds: the shortest wait that counts, the gap between two writes, and how long the
#: last write may delay the process's exit.
SHORTEST_WAIT, INTERVAL, EXIT_TIMEOUT = 0.1, 5.0, 2.0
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
SWITCH = {"true": True, "1": True, "yes": True, "on": True} | dict.fromkeys(
    ("false", "0", "no", "off"), False
)

#: A database's alias, name, host and port.
Address = tuple[str, ...]

#: The databases as they were before any test runner replaced them.
_configured: set[Address] = set()


def install() -> None:
    """Start listening. It opens no connection, and starts no thread."""
    _configured.update(_addresses())
    _follow_setting()
    setting_changed.connect(_follow_setting)


def _follow_setting(setting: str = "DISTLOCK_HISTORY", **kwargs: Any) -> None:
    if setting != "DISTLOCK_HISTORY":
        return
    if history_is_on():
        incident.connect(_record)
    else:
        incident.disconnect(_record)


def history_is_on() -> bool:
    value = getattr(settings, "DISTLOCK_HISTORY", True)
    if (on := SWITCH.get(str(value).strip().lower())) is None:
        raise ImproperlyConfigured(
            f"DISTLOCK_HISTORY must be True or False, not {value!r}."
        )
    return on


def _address(alias: str, entry: Mapping[str, Any]) -> Address:
    return alias, *(str(entry.get(key)) for key in ("NAME", "HOST", "PORT"))


def _addresses() -> set[Address]:
    return {_address(*item) for item in list(connections.settings.items())}


@dataclass(slots=True)
class Incident:
    """What ``signals.incident`` carried, and when."""

    kind: str
    subject: Subject
    seconds: float
    holders: Sequence[LockRecord]
    at: float
    #: The test runner's databases, or None if it did not happen in a test.
    test_databases: set[Address] | None

    def belongs_in(self, database: Address) -> bool:
        """What happened in a test goes to the test's database, or nowhere."""
        return self.test_databases is None or database in self.test_databases

    def totals(self) -> Totals:
        totals = Totals(first=self.at, last=self.at)
        if self.seconds >= SHORTEST_WAIT and self.kind not in {"loss", "conflict"}:
            totals.waits, totals.waited, totals.longest = 1, self.seconds, self.seconds
        if self.kind in COUNTERS:
            setattr(totals, COUNTERS[self.kind], 1)
        if self.holders:
            oldest = min(self.holders, key=lambda h: h.held_since or h.since)
            totals.holder = Holder.of(oldest, self.seconds)
        return totals


def _record(
    kind: str,
    name: str,
    template: str,
    backend: str,
    seconds: float = 0,
    holders: Sequence[LockRecord] = (),
    **kwargs: Any,
) -> None:
    if seconds < SHORTEST_WAIT and kind in {"wait", "row_wait"}:
        return
    subject = backend, template or name
    tests = _addresses() - _configured if tests_are_running() else None
    new = Incident(kind, subject, seconds, holders, monotonic(), tests)
    current_recorder().add(new)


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
        while True:
            last_try = self._hurry.is_set()
            refused = not self._write()
            if not last_try:
                self._hurry.wait(INTERVAL)
            with self._mutex:
                # add() appends and then looks for a thread, and we do the reverse. So
                # either it starts a new one, or this one goes on.
                thread, self._thread = self._thread, None
                finished = last_try if refused else not self.queue
                if finished:
                    return
                self._thread = thread

    def _write(self) -> bool:
        """Write the queue. If the server refuses to connect, keep it and say so."""
        unwritten = self._unwritten
        unwritten.extend(self.queue.popleft() for _ in range(len(self.queue)))
        if not unwritten:
            return True
        try:
            alias = history_database()
            with instead_of_listings(alias), own_connection(alias) as database:
                if batch := _sum(unwritten, _address(alias, database.settings_dict)):
                    with open_history(database) as tables:
                        unwritten.clear()  # From here, a retry could count them twice.
                        tables.add(batch)
        except Exception as error:  # noqa: BLE001 (history must never be in the way)
            logger.debug("History was not written: %s", error)
            if isinstance(error, OperationalError) and unwritten:
                return False
        unwritten.clear()
        return True


def _sum(incidents: Iterable[Incident], database: Address) -> dict[Subject, Totals]:
    batch: dict[Subject, Totals] = defaultdict(Totals)
    for each in incidents:
        if each.belongs_in(database):
            batch[admit(each.subject, batch)].add(each.totals())
    return batch


_recorders: dict[int, Recorder] = {}


def current_recorder() -> Recorder:
    """Return this process's recorder. A forked child leaves its parent's alone."""
    pid = this_process.pid
    return _recorders.get(pid) or _recorders.setdefault(pid, Recorder())
