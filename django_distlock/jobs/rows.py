"""Reads and writes a job's row, and tells whether the run in it is still alive.

``runs`` decides what to write. Each run describes its process in the row, as a
``Runner``. On the same machine, others look for that process in Linux's ``/proc``.
From elsewhere they ask PostgreSQL whether its connection is still open, which is so
even while the process is frozen.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.db.raw import run_raw
from django_distlock.models.tables import Clock, Job, Rerun
from django_distlock.utils.process import this_process

Columns = dict[str, Any]

JOBS, RERUNS = Job._meta.db_table, Rerun._meta.db_table
#: As the value of a column: the database's time.
CLOCK = Clock()
#: Has the server close the connection of a dead machine in a minute, and not in hours.
PROBE_CLIENT = (
    "SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10;"
    " SET tcp_keepalives_count = 3"
)

#: The runs that are going on in this process, by ``Runner.serial``.
_running: weakref.WeakValueDictionary[int, Runner] = weakref.WeakValueDictionary()
_serials = itertools.count()


@dataclass(frozen=True)
class Reading:
    """The answer of ``JobTable.read()``."""

    #: The database's time.
    now: int
    #: A row for each id. One that is not stored is blank.
    jobs: list[Job]
    #: Whether the first id has a ``Rerun``, if that was asked.
    rerun_requested: bool


class JobTable:
    """The statements that every run makes, each of them one round trip.

    They are plain SQL because the ORM cannot say whether an INSERT met a conflict
    without spoiling the transaction, and puts BEGIN and COMMIT around a DELETE.
    """

    def __init__(self, using: str) -> None:
        self.using = using

    @property
    def connection(self) -> BaseDatabaseWrapper:
        return connections[self.using]  # It differs from thread to thread.

    def read(self, *ids: str, with_reruns: bool = False) -> Reading:
        """Read some rows, the time, and perhaps whether a rerun has been asked for."""
        connection, names = self.connection, [f.attname for f in Job._meta.fields]
        now, _ = CLOCK.as_sql(None, connection)
        asked = (
            f"EXISTS (SELECT 1 FROM {RERUNS} WHERE job = %s)" if with_reruns else "0"
        )
        with connection.cursor() as cursor:
            # The join gives one row with the time, even if there is no such job.
            cursor.execute(
                f"SELECT {now}, {asked}, {', '.join(names)} FROM (SELECT 1) AS one"
                f" LEFT JOIN {JOBS} ON id IN ({', '.join(['%s'] * len(ids))})",
                [ids[0], *ids] if with_reruns else ids,
            )
            rows = cursor.fetchall()
        stored = {
            row[2]: Job.from_db(self.using, names, row[2:]) for row in rows if row[2]
        }
        jobs = [stored.get(id) or Job(id, started=0) for id in ids]
        return Reading(rows[0][0], jobs, bool(rows[0][1]))

    def replace(self, job: Job, columns: Columns, **expected: object) -> bool:
        """Write over a row that was read, unless another run has been there since."""
        if not job._state.adding:
            return self.update(job.id, {"started": job.started, **expected}, **columns)
        values, params = self._values(columns)
        row = f"{JOBS} (id, {', '.join(columns)}) VALUES (%s, {', '.join(values)})"
        if self.connection.vendor == "mysql":
            return self._write(f"INSERT IGNORE INTO {row}", job.id, *params)
        return self._write(f"INSERT INTO {row} ON CONFLICT DO NOTHING", job.id, *params)

    def update(self, id: str, expected: Columns, **columns: Any) -> bool:
        values, params = self._values(columns)
        changes = ", ".join(map("{} = {}".format, columns, values))
        conditions = "".join(f" AND {name} = %s" for name in expected)
        sql = f"UPDATE {JOBS} SET {changes} WHERE id = %s{conditions}"
        return self._write(sql, *params, id, *expected.values())

    def delete(self, id: str, started: int) -> None:
        self._write(f"DELETE FROM {JOBS} WHERE id = %s AND started = %s", id, started)

    def _values(self, columns: Columns) -> tuple[list[str], list[Any]]:
        """Return the SQL for each value, and the parameters that go with it."""
        now, _ = CLOCK.as_sql(None, self.connection)
        values = [now if value is CLOCK else "%s" for value in columns.values()]
        return values, [value for value in columns.values() if value is not CLOCK]

    def _write(self, sql: str, *params: Any) -> bool:
        with transaction.mark_for_rollback_on_error(self.using):
            with self.connection.cursor() as cursor:
                cursor.execute(sql, params)
                return bool(cursor.rowcount)


@dataclass(frozen=True)
class Runner:
    """``Job.runner``: how others can tell whether a run is alive."""

    #: The run that this describes. Release 0.1 starts runs and leaves it as it was.
    started: int
    machine: str | None
    pid: int
    birth: int | None
    #: Tells the run from others of its process.
    serial: int
    #: Seconds for which the run may leave a doubt unanswered, and still be alive.
    silence: float
    #: The run's connection, on PostgreSQL.
    session: int | None = None

    @classmethod
    def begin(
        cls, started: int, pid: int, silence: float, connection: BaseDatabaseWrapper
    ) -> Runner:
        """Describe a new run, whose work lasts no longer than process ``pid``."""
        machine, own = this_machine(), pid == this_process.pid
        born = (_own_birth(pid) if own else _birth(pid)) if machine else None
        session = _session_of(connection) if own else None
        runner = cls(started, machine, pid, born, next(_serials), silence, session)
        _running[runner.serial] = runner
        return runner

    def end(self) -> None:
        _running.pop(self.serial, None)

    @classmethod
    def of(cls, job: Job) -> Runner | None:
        runner = cls(**json.loads(job.runner)) if job.runner else None
        return runner if runner and runner.started == job.started else None

    def is_connected(self, connection: BaseDatabaseWrapper) -> bool:
        """Return whether the run's session on PostgreSQL is still open."""
        if not self.session or connection.vendor != "postgresql":
            return False
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT 1 FROM pg_stat_get_activity(%s)"
                " WHERE backend_start <= to_timestamp(%s)",
                [self.session, self.started / 1e6],
            )
            return cursor.fetchone() is not None


def is_alive(job: Job) -> bool | None:
    """Return whether a "running" job's process exists, or None if that is unknown."""
    runner, here = Runner.of(job), this_machine()
    local = runner.machine == here if runner else job.host == this_process.host
    if not (here and local):
        return None
    pid = runner.pid if runner else job.pid
    try:
        birth = _birth(pid)
    except OSError:
        return None
    if birth is None:
        return False
    if runner:
        ended_here = pid == this_process.pid and runner.serial not in _running
        return birth == runner.birth and not ended_here
    if pid == this_process.pid:
        return False
    # A process that is younger than the run has only been given the same pid.
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - birth / os.sysconf("SC_CLK_TCK")
    return age + 1 > time.time() - job.started / 1e6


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


@functools.lru_cache(maxsize=1)
def _own_birth(pid: int) -> int | None:
    """Return ``_birth()`` of this process, given its pid, which a fork changes."""
    return _birth(pid)


def _session_of(connection: BaseDatabaseWrapper) -> int | None:
    """Return the id of a connection that will end soon after its machine does."""
    # In a transaction, nobody else can see the run's record anyway.
    if connection.vendor != "postgresql" or not connection.get_autocommit():
        return None
    if vars(connection).get("distlock_probed") is not connection.connection:
        run_raw(connection, PROBE_CLIENT)
        vars(connection)["distlock_probed"] = connection.connection
    # A pooler makes up this number, so behind one no such session is ever found.
    return int(connection.connection.info.backend_pid)
