"""Tells whether the run that a job's row records is still alive.

Each run describes its process in the row, as a ``Runner``. On the same machine, others
look for that process in Linux's ``/proc``. From elsewhere they ask PostgreSQL whether
its connection is still open, which is so even while the process is frozen.
"""

from __future__ import annotations

import functools
import json
import os
import secrets
import threading
import weakref
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.db.raw import run_raw
from django_distlock.jobs.tenants import on_another_connection
from django_distlock.models.tables import Job
from django_distlock.utils.process import identity

#: Has the server close the connection of a dead machine in a minute, and not in hours.
PROBE_CLIENT = (
    "SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10;"
    " SET tcp_keepalives_count = 3; SELECT pg_backend_pid()"
)
#: Seconds in which a pooler with a connection to spare will have answered.
POOLER_TIMEOUT = 1

#: The runs that are going on in this process, by ``Runner.token``.
_running: weakref.WeakValueDictionary[int, Runner] = weakref.WeakValueDictionary()
#: For each connection: the driver's that was last probed, and the server's pid for it.
_probed: weakref.WeakKeyDictionary[BaseDatabaseWrapper, tuple[object, int]]
_probed = weakref.WeakKeyDictionary()


@dataclass
class Runner:
    """``Job.runner``: how others can tell whether a run is alive."""

    machine: str | None
    pid: int
    birth: int | None
    #: Seconds for which the run may leave a doubt unanswered, and still be alive.
    silence: float
    #: On PostgreSQL, the server's pid for the run's connection.
    session: int | None = None
    #: Whether it goes through a pooler, and has an advisory lock on ``token`` instead.
    pooled: bool = False
    #: Tells the run from all others.
    token: int = 0

    def __post_init__(self) -> None:
        self.recorded = threading.Event()
        self.ended = threading.Event()

    @classmethod
    def begin(cls, pid: int, silence: float, connection: BaseDatabaseWrapper) -> Runner:
        """Describe a new run, whose work lasts no longer than process ``pid``."""
        runner = cls(this_machine(), pid, None, silence, token=secrets.randbits(63))
        if runner.machine:
            runner.birth = _birth(pid)
        own = pid == identity().pid
        # In a transaction, nobody else can see the run's record anyway.
        if own and connection.vendor == "postgresql" and connection.get_autocommit():
            session = _server_pid(connection)
            if session == connection.connection.info.backend_pid:
                runner.session = session
            else:  # A pooler makes up the number that it gives to its client.
                runner.pooled = True
                runner._hold_lock_through_pooler(connection.alias)
        _running[runner.token] = runner
        return runner

    def _hold_lock_through_pooler(self, using: str) -> None:
        """Behind a pooler, the server sees a client only while it is in a transaction.

        That must not take the pooler's last connection, so the transaction ends at once
        unless the run's record then gets through on another.
        """
        locked = threading.Event()
        # The thread has no reference to the runner, so that a dropped one ends it.
        recorded = self.recorded
        ended = self.ended
        weakref.finalize(self, ended.set)
        begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            " SET LOCAL idle_in_transaction_session_timeout = 0;"
            f" SELECT pg_advisory_xact_lock({self.token})"
        )

        def hold() -> None:
            connections[using].ensure_connection()
            run_raw(connections[using], begin)
            in_time = not recorded.is_set()
            locked.set()
            if in_time and recorded.wait(POOLER_TIMEOUT):
                ended.wait()
            run_raw(connections[using], "ROLLBACK")

        on_another_connection(using)(hold)
        locked.wait(POOLER_TIMEOUT)

    def end(self) -> None:
        _running.pop(self.token, None)
        self.ended.set()

    @functools.cached_property
    def text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of(cls, job: Job) -> Runner | None:
        """Return None for a row of release 0.1. Release 0.2 stored other fields too."""
        stored = json.loads(job.runner or "{}")
        known = {f.name: stored[f.name] for f in fields(cls) if f.name in stored}
        return cls(**known) if known else None

    def is_connected(self, started: int, connection: BaseDatabaseWrapper) -> bool:
        """Return whether the run's connection to PostgreSQL is still open."""
        if connection.vendor != "postgresql" or not (self.session or self.pooled):
            return False
        with transaction.atomic(connection.alias), connection.cursor() as cursor:
            if self.pooled:
                cursor.execute(f"SELECT NOT pg_try_advisory_xact_lock({self.token:d})")
            else:
                # The start tells a session from a later one with the same pid. It is
                # hidden from an assumed role. If it is hidden even from the role that
                # logged in, the session is taken to be the run's.
                cursor.execute("SET LOCAL ROLE NONE")
                cursor.execute(
                    "SELECT bool_or(coalesce(backend_start <= to_timestamp(%s), TRUE))"
                    f" FROM pg_stat_get_activity({self.session:d})",
                    [started / 1e6],
                )
            (connected,) = cursor.fetchone()
            transaction.set_rollback(True, connection.alias)  # It restores the role.
        return bool(connected)


def is_alive(job: Job) -> bool | None:
    """Return whether a "running" job's process exists, or None if that is unknown."""
    runner = Runner.of(job)
    if not (runner and runner.machine and runner.machine == this_machine()):
        return None
    try:
        birth = _birth(runner.pid)
    except OSError:
        return None
    ended_here = runner.pid == identity().pid and runner.token not in _running
    return birth is not None and birth == runner.birth and not ended_here


@functools.cache
def this_machine() -> str | None:
    """Return a name that only processes which can see each other's pids share."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{os.uname().nodename} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _birth(pid: int) -> int | None:
    """Return the clock tick at which a live process began, or None if it has ended.

    With the pid it names one process, though pids are used again. It raises
    ``OSError`` for a process that is hidden from this user.
    """
    try:
        status = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return None
        raise
    state, *fields = status.rpartition(b")")[2].split()
    return None if state in (b"Z", b"X") else int(fields[18])


def _server_pid(connection: BaseDatabaseWrapper) -> int:
    probed, pid = _probed.get(connection, (None, 0))
    if probed is not connection.connection:
        (pid,) = run_raw(connection, PROBE_CLIENT)
        _probed[connection] = connection.connection, pid
    return pid
