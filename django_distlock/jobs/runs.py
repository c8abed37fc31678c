"""Records each run of a job in its row, and keeps two runs from overlapping.

The lock alone cannot, because a run goes on after its lock is lost. So a caller
that gets the lock, and finds the row still "running", does not start until it knows
that the other run has stopped:

* On the same machine, it looks whether the process exists.
* Otherwise it sets ``doubted`` in the row, and waits. A live run notices within a
  lease that its lock is gone, and from then on keeps clearing that column. A run
  that leaves it set for its whole ``silence`` is taken to be dead, unless its
  connection to PostgreSQL is still open.
"""

from __future__ import annotations

import enum
import json
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress

from django.db import Error, router, transaction

from django_distlock.db.transactions import transaction_of
from django_distlock.exceptions import LockError, StaleSnapshot
from django_distlock.jobs.modes import Mode
from django_distlock.jobs.rows import (
    CLOCK,
    Columns,
    JobTable,
    Reading,
    Runner,
    is_alive,
)
from django_distlock.jobs.schedule import SECOND, Schedule
from django_distlock.jobs.tenants import (
    current_tenant,
    for_tenant,
    may_have_tenants,
    on_another_connection,
)
from django_distlock.locks import Held, get_backend, lock
from django_distlock.models.tables import Job, Rerun
from django_distlock.utils import logger
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import digest
from django_distlock.utils.process import this_process

#: Seconds that the end of a transaction waits for a run to be recorded again.
IO_TIMEOUT = 10
#: In the environment of a program under ``distlock_run``: the key of its job.
ENCLOSING_JOB = "DISTLOCK_JOB"
STALE_ROW = (
    "Another caller has just started job {!r}, and this transaction keeps a snapshot"
    " (REPEATABLE READ or above) that cannot show it. Call the job outside of it."
)


class Start(enum.Enum):
    """What came of an attempt to start a run."""

    STARTED = "It has started."
    NOT_DUE = "It has already run in this period."
    STILL_RUNNING = "An earlier run has lost its lock, but is still going."
    UNSURE = "It is not yet known whether an earlier run has stopped."


class Run:
    """One caller's run of a scheduled job."""

    def __init__(
        self, name: str, backend: str, schedule: Schedule, retry_failed: bool = False
    ) -> None:
        self.name = name
        self.backend = backend
        self.schedule = schedule
        self.retry_failed = retry_failed
        self.tenant = current_tenant()
        self.lock_name = for_tenant(name, self.tenant)
        #: The names to try in turn. Holding one of them is enough.
        self.lock_names = [self.lock_name]
        if not self.tenant and may_have_tenants():
            # Tenants may hold the plain name, and must not cost this caller its run.
            self.lock_names.append(f"/{name}")
        store = get_backend(backend)
        self.prefix = store.prefix
        #: The ids that the job's row may have: see ``_choose_row()``.
        self.first_id = digest(self.prefix, name, b"job").hex()
        self.own_id = self._tenants_id(b"tenant job")
        #: The process that lives for as long as the work does.
        self.pid = this_process.pid
        #: One lease to notice that the lock is lost, and one to spare.
        self.silence = 2 * store.lease
        self.poll_interval = min(store.lease / 10, 0.5)
        self.table = JobTable(router.db_for_write(Job))
        self.in_background = on_another_connection(self.table.using)
        #: The id of the row that has been chosen.
        self.id = self.first_id
        #: Set from the start of the run until its end.
        self.runner: Runner | None = None
        #: Whether this caller has seen ``doubted`` set, and waits for the answer.
        self.has_doubted = False
        #: A tenant's hold on the plain name: see ``_exclude_old_processes()``.
        self.plain_lock: Held | None = None
        self.plain_lock_was_busy = False

    @property
    def environment(self) -> dict[str, str]:
        """What tells a program that it runs under this job's lock."""
        return {ENCLOSING_JOB: digest(self.prefix, self.lock_name, b"job").hex()}

    async def begin(self, mode: Mode, held: Held, timeout: float = 0) -> Start:
        """Start if a run is due. Wait ``timeout`` for one that is known to be alive.

        Call ``end()`` afterwards in any case, even if this was interrupted.
        """
        deadline = monotonic() + timeout
        self.has_doubted = False
        while True:
            held.check()
            # These writes are conditional, so they need no fence. With one, they would
            # wait for the transaction of a run that is still going.
            with held.unguarded():
                start = await mode.call(self._try_to_start, held)
            waiting = start is Start.STILL_RUNNING and monotonic() < deadline
            if start is not Start.UNSURE and not waiting:
                return start
            await mode.sleep(self.poll_interval)

    def end(self, held: Held, succeeded: bool) -> None:
        """Record the outcome. No error takes the place of the job's own."""
        try:
            if runner := self.runner:
                self.runner = None
                runner.end()
                self._record_end(held, runner.started, succeeded)
        finally:
            if self.plain_lock:
                self.plain_lock.release()

    def _record_end(self, held: Held, started: int, succeeded: bool) -> None:
        outcome = Job.SUCCEEDED if succeeded and not held.lost else Job.FAILED
        connection, recorded = self.table.connection, False
        try:
            with held.unguarded():
                try:
                    self._write_end(started, outcome)
                except Error:
                    idle = connection.connection and not connection.in_atomic_block
                    if not idle or connection.is_usable():
                        raise
                    connection.close()  # A long job may outlast its connection.
                    self._write_end(started, outcome)
                recorded = True
        except (Error, LockError) as error:
            logger.warning(
                "The end of job %r is not yet recorded: %r", self.name, error
            )
        finally:
            # Until it is recorded, others take the run to be alive.
            if not recorded and not connection.in_atomic_block:
                self._repeat(lambda: self._write_end(started, outcome), lambda: False)

    def on_lost(self, held: Held) -> None:
        """Answer other callers' doubts, from now until the run ends."""

        def answer() -> None:
            if runner := self.runner:
                row = Job.objects.using(self.table.using).filter(pk=self.id)
                row.filter(started=runner.started, doubted__gt=0).update(doubted=None)

        self._repeat(answer, lambda: bool(self.runner))

    def _try_to_start(self, held: Held) -> Start:
        found = self._read()
        job, now = self._choose_row(found.jobs), found.now
        self.id = job.id
        columns = self.schedule.advance(job, now)
        if columns is None and not (self.retry_failed and job.outcome != Job.SUCCEEDED):
            return Start.NOT_DUE
        if obstacle := self._exclude_old_processes(job, held):
            return obstacle
        if job.outcome == Job.RUNNING and (obstacle := self._check_on(job, now)):
            return obstacle
        started = now + 1 if now == job.started else now
        connection = self.table.connection
        self.runner = Runner.begin(started, self.pid, self.silence, connection)
        held.check()  # Until now, on_lost() would have found no run to answer for.
        record = {
            "name": json.dumps(self.lock_name),
            "tenant": self.tenant,
            "backend": self.backend,
            "anchor": job.anchor,
            "period": job.period,
            "started": started,
            "finished": None,
            "outcome": Job.RUNNING,
            "host": this_process.host,
            "pid": this_process.pid,
            "runner": json.dumps(vars(self.runner)),
            "doubted": None,
        } | (columns or {})
        # Conditional, so that even two who both think they hold the lock run once.
        if not self.table.replace(job, record, outcome=job.outcome):
            self.runner = None
            around = transaction_of(connection)
            if around.is_open() and around.fence.snapshot:
                raise StaleSnapshot(STALE_ROW.format(self.name), name=self.name)
            return Start.UNSURE
        self._started(job, record, found.rerun_requested)
        if self.plain_lock_was_busy and not self.tenant:
            self.on_lost(held)  # A caller that gets the plain name will have doubts.
        return Start.STARTED

    def _read(self) -> Reading:
        return self.table.read(self.first_id, self.own_id)

    def _choose_row(self, jobs: list[Job]) -> Job:
        """Return this tenant's row.

        The first tenant to run takes the row that the name has with no tenants. So a
        job that only one tenant runs keeps the schedule that release 0.1 knows.
        """
        first, own = jobs[0], jobs[-1]
        if first.tenant in (None, self.tenant):
            return first
        # Release 0.1 does not say whose run it was, so that one counts for all.
        if not Runner.of(first) and first.anchor > own.anchor:
            own.anchor, own.period = first.anchor, first.period
        return own

    def _exclude_old_processes(self, job: Job, held: Held) -> Start | None:
        """Take the plain name too, which is what release 0.1 locks for every tenant.

        Tenants hold it shared. If it is busy, the rows tell whether that matters: it
        may only be held by a new process that works for no tenant.
        """
        if self.name in held.names or self.plain_lock:
            return None
        shared = get_backend(self.backend).supports_shared
        plain = lock(self.name, backend=self.backend, shared=shared)
        self.plain_lock = plain.try_acquire()
        if self.plain_lock:
            return None
        if not self.plain_lock_was_busy:
            self.plain_lock_was_busy = True
            return Start.UNSURE  # Give the holder time to record its run.
        (first,) = self.table.read(self.first_id).jobs
        by_old = first.outcome == Job.RUNNING and not Runner.of(first)
        by_own = not self.tenant and job.outcome == Job.RUNNING
        return Start.STILL_RUNNING if by_old or by_own else None

    def _check_on(self, job: Job, now: int) -> Start | None:
        """Return None if the run that is recorded as running has stopped."""
        alive = is_alive(job)
        if alive is not None:
            return Start.STILL_RUNNING if alive else None
        if job.doubted is None or job.doubted > now:  # Or the clock has gone back.
            if self.has_doubted:  # The run has answered.
                self.has_doubted = False
                return Start.STILL_RUNNING
            self.has_doubted = True
            self.table.update(job.id, {"started": job.started}, doubted=now)
            return Start.UNSURE
        self.has_doubted = True
        runner = Runner.of(job)
        if now - job.doubted < (runner.silence if runner else self.silence) * SECOND:
            return Start.UNSURE
        frozen = runner and runner.is_connected(self.table.connection)
        return Start.STILL_RUNNING if frozen else None

    def _tenants_id(self, purpose: bytes) -> str:
        return digest(self.prefix, json.dumps([self.tenant, self.name]), purpose).hex()

    def _started(self, previous: Job, record: Columns, rerun_requested: bool) -> None:
        """Record the run again if the caller's transaction rolls its record back."""

        def write_again() -> None:
            failure = {"finished": CLOCK, "outcome": Job.FAILED}
            self.table.replace(previous, record | failure)

        def after_rollback() -> None:
            try:
                self.in_background(write_again).result(IO_TIMEOUT)
            except (Error, futures.TimeoutError) as error:
                logger.warning("A run of job %r was not recorded: %r", self.name, error)

        if (around := transaction_of(self.table.connection)).can_commit():
            # The newest callback runs first, and so while the lock is still held.
            around.on_rollback(lambda: around.at_end(after_rollback))

    def _write_end(self, started: int, outcome: str) -> None:
        self.table.update(
            self.id, {"started": started}, finished=CLOCK, outcome=outcome
        )

    def _repeat(self, write: Callable[[], None], again: Callable[[], bool]) -> None:
        """Write in the background until it has worked, and ``again()`` is false."""

        def repeat() -> None:
            while True:
                try:
                    write()
                    if not again():
                        return
                except Error:
                    with suppress(Error):
                        self.table.connection.close()
                time.sleep(self.poll_interval)

        self.in_background(repeat)


class UnscheduledRun(Run):
    """A run of a ``@no_overlap`` function.

    Such names are many, as in one for each customer, so the row goes with the run.
    """

    def __init__(self, name: str, backend: str) -> None:
        super().__init__(name, backend, Schedule())
        self.id = self._tenants_id(b"no overlap")
        self.lock_names = [self.lock_name]
        self.requests = Rerun.objects.using(self.table.using)

    def request_rerun(self) -> None:
        self.requests.create(job=self.id)

    def rerun_is_due(self) -> bool:
        """Return whether a request is open, with no run left that will see it."""
        found = self._read()
        return found.rerun_requested and found.jobs[0].outcome != Job.RUNNING

    def put_off(self, callback: Callable[[], object]) -> bool:
        """Leave a callback for after the commit, if the caller is in a transaction."""
        if inside := transaction_of(self.table.connection).can_commit():
            transaction.on_commit(callback, self.table.using)
        return inside

    def _read(self) -> Reading:
        return self.table.read(self.id, with_reruns=True)

    def _exclude_old_processes(self, job: Job, held: Held) -> None:
        """Release 0.1 has no such runs."""

    def _started(self, previous: Job, record: Columns, rerun_requested: bool) -> None:
        if rerun_requested:
            self.requests.filter(job=self.id).delete()  # This run follows them all.

    def _write_end(self, started: int, outcome: str) -> None:
        self.table.delete(self.id, started)
