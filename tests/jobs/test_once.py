import random
import time
from contextlib import nullcontext, suppress
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import IntegrityError, OperationalError, connection, transaction
from django.db.backends.signals import connection_created
from django.db.models import BigIntegerField, F, Value
from django.test import override_settings
from hypothesis import given
from hypothesis import strategies as st

from django_distlock import BackendUnavailable, StaleSnapshot, once, testing
from django_distlock.models.tables import Job
from django_distlock.operations.report import gather
from tests.app.models import Item
from tests.support.locks import in_thread, is_free, together
from tests.support.stores.databases import sql

HOUR = 3600


def let_pass(seconds):
    """Move what is stored back, which is the same as moving the clock on."""
    Job.objects.update(
        anchor=F("anchor") - Value(round(seconds * 1e6), BigIntegerField())
    )


def test_the_first_caller_runs_it_and_the_rest_get_none(database):
    @once("digest:{who}", per=timedelta(hours=1))
    def digest(who):
        assert in_thread(digest, who).result(20) is None
        return who

    assert [digest(who) for who in ("a", "a", "b\0")] == ["a", None, "b\0"]
    let_pass(HOUR)
    assert digest("a") == "a"


def test_it_never_overlaps_itself_however_long_it_takes(database):
    @once("slow", per=0.001)
    def slow():
        return [in_thread(slow).result(20) for _ in range(5)]

    assert slow() == [None] * 5


@pytest.mark.django_db
def test_hosts_a_tenth_apart_get_one_run_in_each_period():
    job = once("job", per="1h")(lambda: 1)

    @given(st.lists(st.lists(st.floats(0, 0.1), min_size=1, max_size=3), max_size=8))
    def check(periods):
        Job.objects.all().delete()
        now = 0
        for number, offsets in enumerate(periods):
            runs = 0
            for offset in sorted(offsets):
                let_pass((number + offset - now) * HOUR)
                now, runs = number + offset, runs + (job() or 0)
            assert runs == 1

    check()


@pytest.mark.django_db
def test_calling_more_often_does_not_run_it_more_often():
    job, runs = once("job", per=HOUR)(lambda: 1), 0
    for _ in range(200):
        runs += job() or 0
        let_pass(HOUR / 20)
    assert runs in (10, 11)


@pytest.mark.django_db
@pytest.mark.parametrize(("retry_failed", "expected"), [(False, 1), (True, 2)])
def test_a_failure_uses_up_its_period_unless_asked(retry_failed, expected):
    runs = []

    @once("job", per=HOUR, retry_failed=retry_failed)
    async def job():
        runs.append(1)
        return 1 / (len(runs) - 1)

    with pytest.raises(ZeroDivisionError):
        async_to_sync(job)()
    assert [run.outcome for run in gather().jobs] == ["failed"]
    for _ in range(3):
        async_to_sync(job)()
    assert len(runs) == expected


def by_rollback(work):
    with suppress(KeyError), transaction.atomic():
        work()
        raise KeyError


def by_savepoint(work):
    with transaction.atomic():
        by_rollback(work)


def by_failed_commit(work):
    with pytest.raises(IntegrityError), transaction.atomic():
        work()
        Item.objects.create(shelf_id=404)


def by_closing(work):
    with transaction.atomic():
        work()
        connection.close()


@pytest.mark.parametrize(
    "undo", [by_rollback, by_savepoint, by_failed_commit, by_closing]
)
def test_a_run_whose_transaction_is_undone_has_failed(database, undo):
    def work():
        for name in "ab":
            once(name, per=HOUR)(runs.append)(name)

    runs = []
    for number in 1, 2:
        undo(work)
        work()
        assert runs == ["a", "b"] * number
        assert [run.outcome for run in gather().jobs] == ["failed"] * 2
        testing.next_period()


@pytest.mark.stores("postgresql", "redis")
def test_that_failure_is_recorded_before_the_lock_is_let_go(database):
    def spy(connection, **kwargs):
        connection.execute_wrappers.append(look)

    def look(execute, *args):
        free.add(is_free("job"))
        return execute(*args)

    free = set()
    connection_created.connect(spy)
    by_rollback(once("job", per=HOUR)(lambda: None))
    connection_created.disconnect(spy)
    assert free == {False}


@pytest.mark.stores("redis")
def test_its_end_is_recorded_though_it_outlasted_its_connection(database):
    @once("job", per=HOUR)
    def job():
        pid = connection.connection.info.backend_pid
        sql(f"SELECT pg_terminate_backend({pid}, 5000)")

    job()
    assert Job.objects.get().outcome == "succeeded"


def overtaken(runs, around=None):
    """Call a job, and have a second holder run it just before its start is written."""

    def overtake(execute, statement, *args):
        if statement.startswith(("INSERT", "UPDATE")) and not others:
            others.append(in_thread(job("memory")))
            others[0].result(20)
        return execute(statement, *args)

    def job(backend):
        return once("job", per=HOUR, backend=backend)(lambda: runs.append(backend))

    others, memory = [], {"BACKEND": "django_distlock.backends.locmem.LocMemBackend"}
    with override_settings(DISTLOCK={"default": {}, "memory": memory}):
        with around or nullcontext(), connection.execute_wrapper(overtake):
            job("default")()


def test_two_who_both_hold_a_lock_still_make_one_run(database):
    for _ in "the first run", "a later one":
        overtaken(runs := [])
        assert runs == ["memory"]
        testing.next_period()


@pytest.mark.stores("mysql")
@pytest.mark.timeout(30)
def test_a_snapshot_that_hides_the_other_run_is_an_error(store, database):
    store.configure({"OPTIONS": {"isolation_level": "repeatable read"}})
    # MariaDB 11.6 and later refuse the write themselves.
    with pytest.raises((StaleSnapshot, OperationalError)):
        overtaken(runs := [], around=transaction.atomic())
    assert runs == ["memory"]


def test_a_job_inside_itself_is_refused():
    with pytest.raises(TypeError, match="twice"):
        once("job", per=1)(once("job", per=1, backend="new")(lambda: None))


def test_an_outage_is_not_a_skip():
    with testing.unavailable(), pytest.raises(BackendUnavailable):
        once("job", per=1)(pytest.fail)()


@pytest.mark.stores("postgresql")
@pytest.mark.slow
def test_three_processes_with_jitter_make_one_run_a_period(database, spawn, scale):
    period, periods = 3, scale(3, 10)
    # The ticks straddle a round multiple of the period.
    start = (time.time() // period + 2) * period - period / 40

    def host(seed):
        job = once("tick", per=period)(lambda: time.sleep(0.05) or 1)
        jitter = random.Random(seed)
        once("warm", per=1)(lambda: None)()
        runs = 0
        for tick in range(periods):
            with suppress(ValueError):
                time.sleep(
                    start + period * (tick + jitter.uniform(0, 0.05)) - time.time()
                )
            runs += job() or 0
        return runs

    hosts = [lambda seed=seed: host(seed) for seed in range(3)]
    assert sum(together(spawn, hosts)) == periods
