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
from dataclasses import dataclass

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, transaction
from django.forms import model_to_dict

from django_distlock.db.transactions import transaction_of
from django_distlock.exceptions import LockError, StaleSnapshot
from django_distlock.jobs import tenants
from django_distlock.jobs.modes import Mode
from django_distlock.jobs.runners import Runner, is_alive
from django_distlock.jobs.schedule import SECOND, Decision, Schedule
from django_distlock.jobs.table import Columns, FromNow, Table
from django_distlock.locks import Held, get_backend
from django_distlock.models.tables import Job, Rerun
from django_distlock.utils import logger
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import digest
from django_distlock.utils.process import identity

#: Seconds that the end of a transaction waits for a run to be recorded again.
IO_TIMEOUT = 10
#: The columns that tell of a job's schedule and its last run.
HISTORY = "period", "anchor", "cron", "started", "finished", "outcome", "host", "pid"
STALE_ROW = (
    "Another caller has just started job {!r}, and this transaction keeps a snapshot"
    " (REPEATABLE READ or above) that cannot show it. Call the job outside of it."
)


class Start(enum.Enum):
    """What came of an attempt to start a run."""

    STARTED = "It has started."
    NOT_DUE = "It is not due."
    STILL_RUNNING = "An earlier run has lost its lock, but is still going."
    UNSURE = "It is not yet known whether an earlier run has stopped."


@dataclass(frozen=True)
class Plan:
    """What a caller has read, and what it will write if it starts a run."""

    job: Job
    now: int
    columns: Columns


class Run:
    """One caller's run of a job. A subclass finds its row, and says if it is due."""

    #: The id of the job's row.
    id: str

    def __init__(self, name: str, backend: str) -> None:
        store = get_backend(backend)
        self.name = name
        self.backend = backend
        self.prefix = store.prefix
        self.tenant = tenants.current_tenant()
        self.lock_name = self.tenant.lock_name(name)
        #: The process that lives for as long as the work does.
        self.pid = identity().pid
        #: One lease to notice that the lock is lost, and one to spare.
        self.silence = 2 * store.lease
        self.poll_interval = min(store.lease / 10, 0.5)
        self.table = Table(Job, tenants.database_of_jobs())
        self.in_background = tenants.on_another_connection(self.table.using)
        #: Set from the start of the run until its end.
        self.runner: Runner | None = None
        #: Whether this caller has seen ``doubted`` set, and waits for the answer.
        self.has_doubted = False

    @property
    def environment(self) -> dict[str, str]:
        """What tells a program that it runs under this job's lock."""
        return {"DISTLOCK_JOB": digest(self.prefix, self.lock_name, b"job").hex()}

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
        if not (runner := self._drop_runner()):
            return
        outcome = Job.SUCCEEDED if succeeded and not held.lost else Job.FAILED
        connection = self.table.connection
        recorded = False
        try:
            with held.unguarded():
                try:
                    self._write_end(runner, outcome)
                except Error:
                    idle = connection.connection and not connection.in_atomic_block
                    if not idle or connection.is_usable():
                        raise
                    connection.close()  # A long job may outlast its connection.
                    self._write_end(runner, outcome)
                recorded = True
        except (Error, LockError) as error:
            logger.warning("The end of %r is not yet recorded: %r", self.name, error)
        finally:
            # Until it is recorded, others take the run to be alive.
            if not recorded and not connection.in_atomic_block:
                self._repeat(lambda: self._write_end(runner, outcome), lambda: False)

    def on_lost(self, held: Held) -> None:
        """Answer other callers' doubts, from now until the run ends."""

        def answer() -> None:
            if runner := self.runner:
                self.table.update({"doubted": None}, id=self.id, runner=runner.text)

        self._repeat(answer, lambda: bool(self.runner))

    def _try_to_start(self, held: Held) -> Start:
        raise NotImplementedError

    def _write_end(self, runner: Runner, outcome: str) -> None:
        raise NotImplementedError

    def _start(
        self, held: Held, job: Job, columns: Columns, unless_requested: bool = False
    ) -> bool:
        """Record the start with a write that is conditional, and return if it worked.

        So even two callers who both think that they hold the lock make one run.
        """
        self.runner = Runner.begin(self.pid, self.silence, self.table.connection)
        start = {
            "finished": None,
            "outcome": Job.RUNNING,
            "host": identity().host,
            "pid": identity().pid,
            "runner": self.runner.text,
            "doubted": None,
        }
        if not self._replace(job, columns | start, unless_requested):
            self._drop_runner()
            return False
        self.runner.recorded.set()
        if held.lost:
            # If on_lost() came before the runner, nobody's doubt would be answered.
            own = {"id": job.id, "runner": self.runner.text}
            self._drop_runner()
            if job._state.adding:
                self.table.delete(**own)
            else:
                self.table.update(model_to_dict(job), **own)
            held.check()
        return True

    def _replace(
        self, job: Job, columns: Columns, unless_requested: bool = False
    ) -> bool:
        """Write over a row that was read, unless someone has been there since."""
        if job._state.adding:
            return self.table.insert(job.id, columns, unless_requested)
        same = model_to_dict(job, ["id", "started", "outcome", "anchor"])
        return self.table.update(columns, **same)

    def _drop_runner(self) -> Runner | None:
        runner = self.runner
        self.runner = None
        if runner:
            runner.end()
        return runner

    def _overtaken(self) -> Start:
        """Answer for a row that has changed since it was read under the lock."""
        around = transaction_of(self.table.connection)
        if around.is_open() and around.fence.snapshot:
            raise StaleSnapshot(STALE_ROW.format(self.name), name=self.name)
        return Start.UNSURE

    def _check_on(self, job: Job, now: int) -> Start | None:
        """Return None unless the row has a run that may still be going."""
        alive = job.outcome == Job.RUNNING and is_alive(job)
        if alive is False:
            return None
        if alive:
            return Start.STILL_RUNNING
        if job.doubted is None or job.doubted > now:  # Or the clock has gone back.
            if self.has_doubted:  # The run has answered.
                self.has_doubted = False
                return Start.STILL_RUNNING
            self.has_doubted = True
            self.table.update({"doubted": now}, id=job.id, started=job.started)
            return Start.UNSURE
        self.has_doubted = True
        runner = Runner.of(job) or Runner(None, job.pid, None, self.silence)
        if now - job.doubted < runner.silence * SECOND:
            return Start.UNSURE
        if runner.is_connected(job.started, self.table.connection):
            return Start.STILL_RUNNING  # It is frozen.
        return None

    def _labels(self) -> Columns:
        name = json.dumps(self.lock_name)
        return {"name": name, "tenant": self.tenant.key, "backend": self.backend}

    def _id(self, tenant: str, name: str, purpose: bytes) -> str:
        return digest(self.prefix, json.dumps([tenant, name]), purpose).hex()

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


class ScheduledRun(Run):
    """A run of a ``@once`` function or of ``distlock_run``. Its row is kept."""

    def __init__(
        self,
        name: str,
        keys: list[str],
        backend: str,
        schedule: Schedule,
        retry_failed: bool = False,
        force: bool = False,
    ) -> None:
        """``keys`` has what the job is stored under, and then any earlier spelling."""
        super().__init__(name, backend)
        self.keys = keys
        self.schedule = schedule
        self.retry_failed = retry_failed
        self.force = force
        #: What ``may_be_due()`` has found.
        self.early_plan: Plan | None = None
        #: What the schedule needs in order to say which time the run is for.
        self.anchor = 0

    def may_be_due(self) -> bool:
        """Look before the lock is taken, so that most calls make only one query."""
        if transaction_of(self.table.connection).is_open():
            return True  # A read would give it a snapshot from before the lock.
        try:
            plan = self._plan()
        except Exception:  # noqa: BLE001 (it comes again, unless the lock has its own)
            return True
        if plan and plan.job.outcome != Job.RUNNING:
            self.early_plan = plan
        return plan is not None

    def _try_to_start(self, held: Held) -> Start:
        early_plan = self.early_plan
        self.early_plan = None
        if early_plan and self._follow(early_plan, held):
            return Start.STARTED
        plan = self._plan()
        if plan is None:
            return Start.NOT_DUE
        if obstacle := self._check_on(plan.job, plan.now):
            return obstacle
        if not self._follow(plan, held):
            return self._overtaken()
        return Start.STARTED

    def _plan(self) -> Plan | None:
        """Return None if no run is due, having stored a schedule that is new."""
        job, latest, now = self._read()
        failed = latest.outcome in (Job.FAILED, Job.RUNNING)
        decision = Decision(True)
        if not self.force:
            decision = self.schedule.decide(latest, now, self.retry_failed and failed)
        history = {name: getattr(latest, name) for name in HISTORY}
        columns = history | self._labels() | decision.columns
        if not decision.due:
            if decision.columns:
                self._replace(job, columns)
            return None
        self.id = job.id
        self.anchor = decision.columns.get("anchor", now)
        # It must differ from the last run's, as conditional writes go by it.
        columns["started"] = now + 1 if now == job.started else now
        return Plan(job, now, columns)

    def _read(self) -> tuple[Job, Job, int]:
        """Return the job's row, the row with its latest run, and the time.

        The two rows differ if an earlier release kept the job under another id.
        """
        ids = [id for key in self.keys for id in self._ids(key)]
        found = self.table.read(ids)
        job = self._own_row(found.rows)
        others = list(found.rows.values())
        if job._state.adding:
            for alias in tenants.other_databases(Job, self.table.using):
                others += Table(Job, alias).read(ids).rows.values()
        others = [row for row in others if row.tenant in (None, *self.tenant.keys)]
        if not self.tenant.declared and any(row.tenant for row in others):
            problem = f"Job {self.name!r} has had a schedule for each database."
            raise ImproperlyConfigured(tenants.UNDECLARED.format(problem))
        past = [row for row in others if row.started <= found.now]
        return job, max([job, *past], key=lambda row: row.started), found.now

    def _ids(self, name: str) -> list[str]:
        """Return the id that a name has with no tenants, and then the tenant's ids."""
        plain = digest(self.prefix, name, b"job").hex()
        own = [self._id(key, name, b"tenant job") for key in self.tenant.keys]
        return [plain, *own]

    def _own_row(self, stored: dict[str, Job]) -> Job:
        plain, *own = self._ids(self.keys[0])
        for id in [*own, plain]:
            row = stored.get(id)
            if row and (row.tenant or "") in (self.tenant.key, self.tenant.name):
                return row
        # Release 0.2 gave the plain id to the first tenant that ran the job.
        needs_own_id = self.tenant.key or plain in stored
        return Job(own[0] if needs_own_id else plain, started=0, pid=0)

    def _follow(self, plan: Plan, held: Held) -> bool:
        """Start, and record the run again if the caller's transaction is undone."""

        def write_again() -> None:
            who = {"host": identity().host, "pid": identity().pid}
            failure = {"finished": FromNow(), "outcome": Job.FAILED}
            self._replace(plan.job, plan.columns | who | failure)

        def after_rollback() -> None:
            try:
                self.in_background(write_again).result(IO_TIMEOUT)
            except (Error, futures.TimeoutError) as error:
                logger.warning("A run of job %r was not recorded: %r", self.name, error)

        if not self._start(held, plan.job, plan.columns):
            return False
        if (around := transaction_of(self.table.connection)).can_commit():
            # The newest callback runs first, and so while the lock is still held.
            around.on_rollback(lambda: around.at_end(after_rollback))
        return True

    def _write_end(self, runner: Runner, outcome: str) -> None:
        end = {"finished": FromNow(), "outcome": outcome}
        self.table.update(end, id=self.id, runner=runner.text)


class UnscheduledRun(Run):
    """A run of a ``@no_overlap`` function.

    Such names are many, as in one for each customer, so the row goes with the run.
    """

    def __init__(self, name: str, backend: str) -> None:
        super().__init__(name, backend)
        self.id = self._id(self.tenant.name, name, b"no overlap")

    def request_rerun(self) -> None:
        Rerun.objects.using(self.table.using).create(job=self.id)

    def rerun_is_due(self) -> bool:
        """Return whether a request is open, with no run left that will see it."""
        found = self.table.read([self.id], with_reruns=True)
        return found.rerun_requested and not found.rows

    def tenant_has_changed(self) -> bool:
        return tenants.current_tenant().name != self.tenant.name

    def put_off(self, callback: Callable[[], object]) -> bool:
        """Leave a callback for after the commit, if the caller is in a transaction."""
        if inside := transaction_of(self.table.connection).can_commit():
            transaction.on_commit(callback, self.table.using)
        return inside

    def _try_to_start(self, held: Held) -> Start:
        columns = self._labels() | {"period": 0, "anchor": 0, "started": FromNow()}
        # Usually there is neither a row nor a request, and so nothing to read. In a
        # transaction, MySQL would keep new requests out until the commit.
        blank = Job(self.id)
        in_transaction = transaction_of(self.table.connection).is_open()
        may_skip_read = not (in_transaction or self.has_doubted)
        if may_skip_read and self._start(held, blank, columns, unless_requested=True):
            return Start.STARTED
        found = self.table.read([self.id], with_reruns=True)
        job = found.rows.get(self.id, blank)
        if obstacle := self._check_on(job, found.now):
            return obstacle
        if not self._start(held, job, columns):
            return self._overtaken()
        if found.rerun_requested:  # This run follows them all.
            Table(Rerun, self.table.using).delete(job=self.id)
        return Start.STARTED

    def _write_end(self, runner: Runner, outcome: str) -> None:
        self.table.delete(id=self.id, runner=runner.text)
