"""A run is alive until it is known to have stopped; and ``@no_overlap``."""

import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import OperationalError, connection, transaction

from django_distlock import BackendUnavailable, LockLost, no_overlap, once, testing
from django_distlock.jobs import runners
from django_distlock.jobs.runs import UnscheduledRun
from django_distlock.models.tables import Job, Rerun
from tests.app.models import Tally
from tests.support.locks import in_thread
from tests.support.servers import PgBouncer, eventually
from tests.support.servers import running as running_server
from tests.support.stores.databases import sql

KINDS = {
    "due again": lambda: once("job", per=0.001),
    "retry_failed": lambda: once("job", per="1h", retry_failed=True),
    "no_overlap": lambda: no_overlap("job", when_busy="skip"),
}
on_redis = pytest.mark.stores("redis")


@contextmanager
def running(decorator, then=lambda: None):
    """Have a thread be inside the first run of a function, for the ``with`` block."""
    inside, go_on, job = threading.Event(), threading.Event(), SimpleNamespace(runs=0)

    @decorator
    def function():
        job.runs += 1
        if job.runs == 1:
            inside.set()
            assert go_on.wait(30)
            then()
        return job.runs

    job.call, job.first = function, in_thread(function)
    assert inside.wait(30)
    try:
        yield job
    finally:
        go_on.set()
        job.first.exception(30)


def long_run(decorator):
    """For a peer: be inside a run between two steps, and then fail."""
    with running(decorator(), then=lambda: 1 / 0):
        yield
    yield


@on_redis
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_lost_its_lock_keeps_others_out_until_it_ends(
    store, database, spawn, here, kind
):
    store.configure(LEASE=1.5)
    first = spawn(long_run, KINDS[kind])
    first.result()
    store.forget_locks()
    job = KINDS[kind]()(lambda: "ran")
    assert job() is None
    first.step()
    assert job() == "ran"


@on_redis
@pytest.mark.parametrize("kind", ["retry_failed", "no_overlap"])
def test_a_run_that_was_killed_is_taken_over(store, database, spawn, here, kind):
    store.configure(LEASE=60 if here else 0.5)  # Here, no lease needs to run out.
    first = spawn(long_run, KINDS[kind])
    first.result()
    first.kill()
    store.forget_locks()
    assert KINDS[kind]()(lambda: "ran")() == "ran"


@on_redis
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_lock_that_is_lost_as_the_row_is_written_starts_no_run(
    database, kind, has_run
):
    # Such a run would have missed its on_lost, and would answer nobody's doubt.
    def lose(execute, *args):
        testing.lose("job")
        return execute(*args)

    runs = []
    job = KINDS[kind]()(lambda: runs.append(1))
    if has_run:
        KINDS[kind]()(lambda: None)()
        testing.next_period()
    before = list(Job.objects.values())
    with connection.execute_wrapper(lose), pytest.raises(LockLost):
        job()
    assert (runs, list(Job.objects.values())) == ([], before)


@on_redis
def test_a_frozen_run_on_this_machine_is_alive(store, database, spawn):
    store.configure(LEASE=0.5)
    first = spawn(long_run, KINDS["due again"])
    first.result()
    first.freeze()
    store.forget_locks()
    assert KINDS["due again"]()(lambda: "ran")() is None


def with_an_assumed_role(store):
    if not sql("SELECT 1 FROM pg_roles WHERE rolname = 'runner'"):
        sql("CREATE ROLE worker IN ROLE pg_read_all_data, pg_write_all_data")
        sql("CREATE ROLE runner LOGIN NOINHERIT IN ROLE worker")
    return {"USER": "runner", "OPTIONS": {"assume_role": "worker"}}


def behind_a_pooler(store, size=30):
    return running_server(PgBouncer, size).database


@on_redis
@pytest.mark.parametrize("kind", ["retry_failed", "no_overlap"])
@pytest.mark.parametrize("way", [lambda _: {}, with_an_assumed_role, behind_a_pooler])
def test_a_frozen_run_elsewhere_is_alive_while_it_is_connected(
    store, database, spawn, monkeypatch, way, kind
):
    store.configure(way(store), LEASE=0.5)
    first = spawn(long_run, KINDS[kind])
    first.result()
    first.freeze()
    store.forget_locks()
    monkeypatch.setattr(runners, "this_machine", lambda: "elsewhere")
    job = KINDS[kind]()(lambda: "ran")
    assert job() is None
    assert Job.objects.get().doubted  # It had the lock, and got no answer.
    first.kill()
    eventually(job)


@on_redis
def test_runs_leave_a_small_pool_a_connection_and_keep_none(store, database):
    def work(number):
        all_inside.wait(30)
        return Tally.objects.create().pk

    store.configure(behind_a_pooler(store, 3))
    all_inside = threading.Barrier(5)
    calls = [in_thread(no_overlap("job:{number}")(work), n) for n in range(5)]
    assert len({call.result(60) for call in calls}) == 5
    eventually(lambda: not sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"))


@pytest.mark.django_db
@pytest.mark.parametrize("kind", KINDS)
def test_a_function_keeps_its_own_stop_iteration(kind):
    with pytest.raises(StopIteration):
        KINDS[kind]()(lambda: next(iter([])))()


@on_redis
def test_an_end_that_cannot_be_recorded_at_once_is_recorded_later(database):
    def fail_the_end(execute, sql, params, *args):
        if "succeeded" in params:
            raise OperationalError
        return execute(sql, params, *args)

    with connection.execute_wrapper(fail_the_end):
        assert once("job", per=1)(lambda: "ran")() == "ran"
    eventually(lambda: Job.objects.get().outcome == "succeeded")


@pytest.mark.parametrize(("when_busy", "runs"), [("rerun", 2), (" Skip", 1)])
def test_calls_during_a_run_return_at_once_and_make_one_more(database, when_busy, runs):
    with running(no_overlap("sync", when_busy=when_busy)) as job:
        assert [job.call() for _ in range(5)] == [None] * 5
    assert job.first.result() == job.runs == runs
    assert not Job.objects.exists()
    assert not Rerun.objects.exists()


@on_redis
def test_a_failed_run_is_still_followed_by_its_rerun(database):
    with running(no_overlap("sync"), then=lambda: 1 / 0) as job:
        job.call()
    assert (job.runs, type(job.first.exception())) == (2, ZeroDivisionError)


@on_redis
def test_a_run_that_lost_its_lock_is_still_followed_by_its_rerun(database):
    with running(no_overlap("sync")) as job:
        testing.lose("sync")
        assert (job.call(), job.runs) == (None, 1)
    assert (job.runs, type(job.first.exception())) == (2, LockLost)


@on_redis
def test_a_request_that_comes_as_the_run_ends_is_not_missed(database, monkeypatch):
    request_rerun, run = UnscheduledRun.request_rerun, running(no_overlap("sync"))

    def too_late(self):
        run.__exit__(None, None, None)
        request_rerun(self)

    monkeypatch.setattr(UnscheduledRun, "request_rerun", too_late)
    assert run.__enter__().call() == 2


@pytest.mark.stores("postgresql", "redis")
@pytest.mark.parametrize("commits", [True, False])
def test_a_request_in_a_transaction_counts_from_its_commit(database, commits):
    with transaction.atomic():
        with running(no_overlap("sync")) as job:
            assert job.call() is None
        assert job.runs == 1
        transaction.set_rollback(not commits)
    assert job.runs == 1 + commits


@pytest.mark.stores("postgresql", "mysql")
def test_a_run_in_a_transaction_answers_requests_up_to_its_commit(database):
    runs = []
    job = no_overlap("sync")(lambda: runs.append(connection.in_atomic_block))
    with transaction.atomic():
        job()
        assert in_thread(job).result(30) is None
    assert runs == [True, False]


@pytest.mark.django_db
@pytest.mark.parametrize(("kind", "queries"), [("due again", 3), ("no_overlap", 3)])
def test_a_run_takes_few_statements(kind, queries, django_assert_num_queries):
    with django_assert_num_queries(queries):
        assert KINDS[kind]()(lambda: "ran")() == "ran"


@pytest.mark.django_db
def test_async_calls_and_other_names():
    runs = []

    @no_overlap("sync:{customer}")
    async def sync(customer):
        runs.append(customer)
        if len(runs) == 1:
            assert await asyncio.gather(sync(1), sync(1), sync(2)) == [None, None, 2]
        return await sync_to_async(int)(customer)

    assert (async_to_sync(sync)(1), runs) == (1, [1, 2, 1])


@pytest.mark.django_db
def test_bad_arguments_and_outages_are_errors():
    with pytest.raises(ValueError, match="when_busy"):
        no_overlap("a", when_busy="wait")
    with testing.unavailable(), pytest.raises(BackendUnavailable):
        no_overlap("a")(pytest.fail)()


@pytest.mark.stores("postgresql", "redis")
@pytest.mark.slow
def test_among_processes_every_request_is_followed_by_a_run(database, spawn):
    source, copy = Tally.objects.create(), Tally.objects.create()

    def host():
        @no_overlap("copy")
        def sync():
            value = Tally.objects.get(pk=source.pk).value
            Tally.objects.filter(pk=copy.pk).update(value=value)

        Tally.objects.modify(
            lambda row: setattr(row, "value", row.value + 1), pk=source.pk
        )
        sync()

    def rounds():
        while True:
            yield
            host()

    peers = [spawn(rounds) for _ in range(3)]
    for peer in peers:
        peer.result()
    for number in range(1, 21):
        for peer in peers:
            peer.resume()
        for peer in peers:
            peer.result()
        assert Tally.objects.get(pk=copy.pk).value == 3 * number
