"""Decides whether a job is due, on the database's clock, and records its runs."""

from __future__ import annotations

import json
from typing import Any

from django.db import Error, connections, router

from django_distlock.core.held import Held
from django_distlock.keys import digest
from django_distlock.logs import logger
from django_distlock.process import this_process

#: The part of a period after which the next may start. Hosts that are a tenth
#: apart ask for one period by 0.1, and for the next no sooner than 0.9.
DUE = 0.8


class Run:
    """One host's go at a job, whose lock it holds."""

    def __init__(self, held: Held, per: float) -> None:
        # The package exports once(), and is imported before any model can be.
        from django_distlock.models.tables import Clock, Job

        self.held = held
        self.period = round(per * 1e6)
        self.clock = Clock()
        self.key = digest(held.store.backend.prefix, held.names[0], b"job").hex()
        self.jobs: Any = Job.objects.using(router.db_for_write(Job))
        self.started: int | None = None

    def begin(self, *, retry_failed: bool, force: bool = False) -> bool:
        """Record the start of a run, and return True, if one is due."""
        row = self.jobs.filter(pk=self.key).annotate(now=self.clock)
        if (job := row.first()) is None:
            new = self.jobs.model(
                pk=self.key, name=json.dumps(self.held.names[0]), started=0, pid=0
            )
            self.jobs.bulk_create([new], ignore_conflicts=True)
            job = row.get()
        due = job.now >= job.anchor + DUE * self.period
        # "Running" is a run that died: it would still hold the lock otherwise.
        again = retry_failed and job.outcome != job.SUCCEEDED
        if not (due or again or force or not self.period):
            return False
        schedule = {}
        if due and self.period and not force:
            # A full period on, so that calling more often cannot run it more often.
            schedule = {
                "anchor": max(job.anchor + self.period, job.now),
                "period": self.period,
            }
        # Conditional, so that even two who both think they hold the lock run once.
        won = self.jobs.filter(pk=self.key, started=job.started).update(
            started=max(job.now, job.started + 1),
            finished=None,
            outcome=job.RUNNING,
            backend=self.held.options.backend,
            host=this_process.host,
            pid=this_process.pid,
            **schedule,
        )
        self.started = max(job.now, job.started + 1)
        return bool(won)

    def end(self, *, succeeded: bool) -> None:
        model = self.jobs.model
        outcome = model.SUCCEEDED if succeeded and not self.held.lost else model.FAILED
        mine = self.jobs.filter(pk=self.key, started=self.started)
        connection = connections[mine.db]
        try:
            if (
                not connection.in_atomic_block
                and connection.connection
                and not connection.is_usable()
            ):
                connection.close()  # A long job may outlast its connection.
            with self.held.unguarded():
                mine.update(finished=self.clock, outcome=outcome)
        except Error as error:
            # It must not take the place of the job's own result or exception.
            logger.warning(
                "The end of job %r was not recorded: %s", self.held.names[0], error
            )
