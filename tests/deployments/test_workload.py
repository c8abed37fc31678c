"""One workload, however the project is deployed.

Every deployment runs on one store. With ``--full`` each runs on all that apply.
"""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from django_distlock import held_locks
from django_distlock.models.tables.jobs import Job
from tests.app.models import Item, Tally
from tests.support.locks import in_thread, is_free
from tests.support.servers import eventually

LEASE = 2
ADDS = ["add_in_a_block", "add_in_a_transaction", "add_in_a_task", "add_inside_atomic"]
STORES = [
    "sqlite",
    "postgresql",
    "mysql",
    "table-postgresql",
    "redis",
    "redlock",
    "etcd",
    "zookeeper",
]


def cases(stores, quick):
    """Cross each case with the stores. ``quick`` names its stores for every run."""
    return [
        pytest.param(case, store, marks=[] if store in chosen else pytest.mark.full)
        for case, chosen in quick.items()
        for store in stores
    ]


@pytest.fixture
def workload(store, database, tmp_path, scale):
    def pid_in(name):
        eventually((tmp_path / name).exists, 60)
        return int((tmp_path / name).read_text())

    def keeps_a_lock_past_its_lease(call):
        holding = in_thread(call, "hold")
        eventually(lambda: holding.done() or (tmp_path / "holding").exists(), 60)
        assert not holding.done(), holding.result()
        # Each worker's first claim: forked workers must not give theirs one id.
        assert not call("is_free")
        time.sleep(1.25 * LEASE)
        assert not call("is_free")
        assert [each.pid for each in held_locks(pattern="held")] == [pid_in("holding")]
        (tmp_path / "holding").unlink()
        assert holding.result(60)
        assert call("is_free")

    def loses_nothing(call):
        rounds = scale(4, 40)
        # On SQLite the last can be in a real deadlock with a plain block.
        adds = ADDS[:-1] if database == "sqlite" else ADDS
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(call, [*adds, "sell"] * rounds))
        assert Tally.objects.get().value == len(adds) * rounds
        assert Item.objects.get().stock == 100 - rounds

    def outlives_a_killed_worker(call):
        (tmp_path / "hang").touch()
        in_thread(call, "job")
        worker = pid_in("working")
        (tmp_path / "hang").unlink()
        assert call("job") is None
        assert Job.objects.get().pid == worker
        os.kill(worker, signal.SIGKILL)
        eventually(lambda: not psutil.pid_exists(worker), 30)
        eventually(lambda: not held_locks(pattern="*job*"), 30)
        assert call("job") == "ran"

    def workload(call):
        keeps_a_lock_past_its_lease(call)
        outlives_a_killed_worker(call)
        loses_nothing(call)  # With the worker that has replaced it.

    store.configure(LEASE=LEASE)
    Tally.objects.create()
    Item.objects.create(stock=100)
    return workload


HOSTS = {
    "uwsgi": ["redis"],
    "uwsgi-lazy": [],
    "gunicorn": [],
    "uvicorn": ["redis"],
    "granian": ["postgresql"],
    "granian-asgi": [],
}


@pytest.mark.parametrize(("host", "store"), cases(STORES, HOSTS), indirect=["store"])
def test_on_a_host(deploy, workload, host):
    workload(deploy(host))


FORKING = {
    "uwsgi": ["sqlite", "postgresql"],
    "uwsgi-threads": [],
    "gunicorn": [],  # Every run has it with the packages below.
    "celery": ["redis"],
    "rq": ["postgresql"],
}


@pytest.mark.parametrize(("host", "store"), cases(STORES, FORKING), indirect=["store"])
def test_on_a_host_that_took_a_lock_as_it_loaded(deploy, workload, host, tmp_path):
    workload(deploy(host, warm_up=True))
    if host.startswith("uwsgi"):  # A thread in the master could hang a new worker.
        assert "distlock" not in (tmp_path / "threads").read_text()


@pytest.mark.full
@pytest.mark.stores(*STORES)
def test_under_a_master_that_keeps_a_lock(deploy, workload):
    workload(deploy("uwsgi-hooks", keep=True))
    assert not is_free("kept")


ON_POSTGRESQL = ["postgresql", "table-postgresql", "redis"]
TRACERS = ["datadog", "newrelic", "elastic", "sentry", "opentelemetry"]


@pytest.mark.parametrize(
    ("tracer", "store"),
    cases(ON_POSTGRESQL, {tracer: ["postgresql"] for tracer in TRACERS}),
    indirect=["store"],
)
def test_under_a_tracer(deploy, workload, tracer, tmp_path):
    workload(deploy("gunicorn", beside=tracer, warm_up=True))
    traced = map(json.loads, (tmp_path / "traced").read_text().splitlines())
    writes = {sql for sql in traced if 'UPDATE "app_tally"' in sql}
    assert {sql.split()[0] for sql in writes} == {"UPDATE"}


@pytest.mark.parametrize(
    ("cache", "store"),
    cases(STORES[:5], {"cacheops": ["redis"], "cachalot": ["postgresql"]}),
    indirect=["store"],
)
def test_beside_an_orm_cache(deploy, workload, cache):
    call = deploy("gunicorn", beside=cache, warm_up=True)
    workload(call)
    assert call("stale_reads") == ["before any block", "after the blocks"]
    assert call("retried_save") == 11
    assert call("counted") == [[10, 0, 10], [7, 3, 6], [5, 5, 6], [4, 0, 10]]
    assert call("repeated") == ["task", "daily", "view"]
    assert call("listed_states") == ["running", "succeeded"]
    # As with update(), cacheops does not hear of the change to the project's own row.
    assert call("stale_after_counting") == ["the row"] * (cache == "cacheops")


@pytest.mark.parametrize(
    ("package", "store"),
    cases(STORES[:5], {"read_only": ["postgresql"]}),
    indirect=["store"],
)
def test_beside_django_read_only(deploy, workload, package):
    call = deploy("gunicorn", beside=package, warm_up=True)
    assert call("write_while_read_only") == []
    assert Tally.objects.get().value == 0
    workload(call)


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    ("prelude", "named"),
    [
        ("sys.modules['caching.base'] = sys", "django-cache-machine"),
        ("del cacheops.transaction.TransactionState.is_dirty", "django-cacheops"),
    ],
)
def test_a_cache_that_cannot_step_aside_is_refused_at_start_up(
    store, run, prelude, named
):
    script = f"""
import sys, django, django.conf
django.conf.settings.configure(INSTALLED_APPS=["django_distlock", "cacheops"])
import cacheops.transaction
{prelude}
django.setup()
"""
    program = run([sys.executable, "-c", script], {}, stderr=subprocess.PIPE)
    error = program.communicate(timeout=60)[1].splitlines()[-1]
    assert "ImproperlyConfigured" in error
    assert f"{named} could answer" in error
