"""Under the faults: keyed requests and tasks, and scheduled jobs."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import Error, connection
from django.http import HttpResponse
from django.test import RequestFactory

from django_distlock import LockError, exactly_once, no_overlap, once
from django_distlock.decorators import idempotent
from django_distlock.jobs import runners
from django_distlock.jobs.runs import Run
from django_distlock.models.tables import Job, Rerun, StoredResponse
from django_distlock.views import attempts
from tests.app.models import Entry
from tests.faults.nemesis import LEASE, Nemesis, run_under_faults
from tests.faults.worker import Worker
from tests.support.stores import STORES

PERIOD = 0.02


def pytest_generate_tests(metafunc):
    if "workload" in metafunc.fixturenames:
        stores = (
            STORES if metafunc.config.getoption("full") else ("postgresql", "redis")
        )
        metafunc.definition.add_marker(pytest.mark.stores(*stores))


class Rival(Worker):
    """While a worker is caught by a fault, all others go for what it is working on."""

    def stay_if_trapped(self, subject):
        if (self.folder / "trap").exists():
            (self.folder / f"subject-{os.getpid()}").write_text(subject)
            self.spring_trap()

    def contested(self):
        for caught in self.folder.glob("caught-*"):
            return (self.folder / caught.name.replace("caught", "subject")).read_text()
        return None


def after_an_error():
    with suppress(Error):
        connection.close()
    time.sleep(0.02)  # Nobody hammers a server that is down.


# Each way does ``work()`` under a key, and returns its result if it is acknowledged.


def as_a_task(key, work):
    return exactly_once(key, timeout=0.1)(work)()


def post(view, key):
    response = view(RequestFactory().post("/", headers={"Idempotency-Key": key}))
    return response.text if response.status_code == 200 else None


def as_a_request(key, work, atomic=True):
    guard = idempotent(scope="all", atomic=atomic)
    return post(guard(lambda request: HttpResponse(work())), key)


def as_an_async_request(key, work):
    @idempotent(scope="all")
    async def view(request):
        return HttpResponse(await sync_to_async(work)())

    return post(async_to_sync(view), key)


WAYS = {
    "t": as_a_task,
    "r": as_a_request,
    "n": lambda key, work: as_a_request(key, work, atomic=False),
    "a": as_an_async_request,
}


class KeyWorker(Rival):
    """Sends keys that others are sending too, and sends them again after a failure."""

    ways = "".join(WAYS)
    last_key = None

    @classmethod
    def prepare(cls):
        Entry.objects.all().delete()
        StoredResponse.objects.all().delete()

    def choose_key(self):
        if self.last_key and self.random.random() < 0.4:
            return self.last_key
        return f"{self.random.choice(self.ways)}{int(time.monotonic() * 100)}"

    def operate(self, id):
        key = self.last_key = self.contested() or self.choose_key()
        event = {"id": id, "key": key, "trapped": True}

        def work():
            event["entered"] = time.monotonic()
            effect = Entry.objects.create(id=f"{key} {id}")
            self.stay_if_trapped(key)
            return effect.id

        try:
            event["answer"] = WAYS[key[0]](key, work)
        except (LockError, Error):
            event["answer"] = None
        if event["answer"] is None:
            after_an_error()
        self.record(event | {"commit": event["answer"] == f"{key} {id}"})

    @classmethod
    def violations(cls, events):
        effects = defaultdict(list)
        for id in Entry.objects.values_list("id", flat=True):
            effects[id.split()[0]].append(id)
        for key, ids in effects.items():
            if len(ids) > 1:
                yield f"two effects of {key}: {ids}"
        for event in events:
            if event["answer"] and event["answer"] not in effects[event["key"]]:
                yield f"acknowledged, with no such effect: {event}"


JOBS = {
    "often": once("often", per=PERIOD),
    "retried": once("retried", per=1, retry_failed=True),
    "sync": no_overlap("sync"),
}


class JobWorker(Rival):
    """Calls jobs as often as it can. A run counts, though its lock was lost."""

    @classmethod
    def prepare(cls):
        Job.objects.all().delete()
        Rerun.objects.all().delete()

    def operate(self, id):
        name = self.contested() or self.random.choice(list(JOBS))

        @JOBS[name]
        def job():
            entered = time.monotonic()
            self.stay_if_trapped(name)
            time.sleep(0.002)
            run = {"id": f"{id} {entered}", "name": name, "commit": True}
            times = {"entered": entered, "left": time.monotonic()}
            self.record(run | times | {"trapped": True})

        try:
            job()
            time.sleep(0.01)
        except (LockError, Error):
            after_an_error()

    @classmethod
    def violations(cls, events):
        runs = defaultdict(list)
        for run in sorted(events, key=lambda run: run["entered"]):
            runs[run["name"]].append(run)
        for name in runs:
            for earlier, later in pairwise(runs[name]):
                if later["entered"] < earlier["left"]:
                    yield f"overlap of {name}: {earlier} and {later}"
            if stuck(name):
                yield f"{name} can no longer run"


def stuck(name):
    job, deadline = JOBS[name](lambda: True), time.monotonic() + 5 * LEASE
    while not job():
        if time.monotonic() > deadline:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("workload", [KeyWorker, JobWorker])
def test_nothing_happens_twice_under_faults(store, spawn, request, workload):
    run_under_faults(workload, request, faults=(3, 30), commits=(60, 3000))


def found_under(fault, workload, store, spawn, folder, lease=60):
    store.configure(LEASE=lease, TIMEOUT=3)  # With 60, no holder learns of a flush.
    nemesis = Nemesis(store, spawn, folder, 1, workload)
    repertoire = [getattr(nemesis, name) for name in fault.split()]
    return nemesis.run(faults=2, commits=10, repertoire=repertoire)


@pytest.mark.stores("redis")
def test_jobs_on_several_machines_do_not_overlap(store, spawn, tmp_path):
    class Apart(JobWorker):
        def run(self, seconds):
            runners.this_machine = lambda: None
            super().run(seconds)

    assert not found_under("flush kill_holder", Apart, store, spawn, tmp_path, LEASE)


@pytest.mark.stores("redis")
def test_the_checker_catches_a_request_that_is_not_recorded(store, spawn, tmp_path):
    class Unrecorded(KeyWorker):
        ways = "na"

        def run(self, seconds):
            attempts._record_start = lambda attempt: None
            super().run(seconds)

    found = found_under("grant_twice", Unrecorded, store, spawn, tmp_path)
    assert any(violation.startswith("two effects") for violation in found)


@pytest.mark.stores("redis")
def test_the_checker_catches_a_job_that_trusts_its_lock(store, spawn, tmp_path):
    class Trusting(JobWorker):
        def run(self, seconds):
            Run._check_on = lambda *args: None
            super().run(seconds)

    found = found_under("grant_twice", Trusting, store, spawn, tmp_path, LEASE)
    assert any(violation.startswith("overlap") for violation in found)
