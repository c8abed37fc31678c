"""The write guard, the fence, and how locks end with transactions."""

import threading
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from django.db import DatabaseError, connection, connections, transaction
from django.test import TestCase

from django_distlock import (
    Deadlock,
    LockLost,
    LockTimeout,
    StaleSnapshot,
    atomic_lock,
    lock,
    testing,
)
from tests.app.models import Tally
from tests.support.locks import in_thread, is_free

pytestmark = pytest.mark.usefixtures("database")


def test_after_a_loss_writes_raise_but_reads_and_unguarded_writes_run():
    with pytest.raises(LockLost), lock("a") as held:
        testing.lose("a")
        assert not Tally.objects.exists()
        with pytest.raises(LockLost):
            Tally.objects.create(value=1)
        with pytest.raises(LockLost), connection.cursor() as cursor:
            cursor.execute("/* SELECT */ WITH x AS (SELECT 1) DELETE FROM app_tally")
        with pytest.raises(LockLost), connection.cursor() as cursor:
            cursor.execute("/* a */ INSERT INTO app_tally (value) /* b */ SELECT 1")
        for first in "SELECT 1", "BEGIN":
            with pytest.raises(LockLost), connection.cursor() as cursor:
                cursor.execute(f"{first}; DELETE FROM app_tally")
        with held.unguarded():
            Tally.objects.create(value=2)
    Tally.objects.create(value=3)
    assert sorted(Tally.objects.values_list("value", flat=True)) == [2, 3]


def test_the_guard_follows_sync_to_async():
    async def main():
        with pytest.raises(LockLost):
            async with lock("a"):
                testing.lose("a")
                await Tally.objects.acreate()

    async_to_sync(main)()
    assert not Tally.objects.exists()


def test_lock_lost_from_atomic_lock_means_not_committed():
    with pytest.raises(LockLost), atomic_lock("a"):
        Tally.objects.create()
        testing.lose("a")
    assert not Tally.objects.exists()
    assert is_free("a")


def test_atomic_lock_lets_go_between_the_commit_and_its_callbacks():
    seen = []
    with atomic_lock("a"):
        transaction.on_commit(lambda: seen.append(is_free("a")))
        assert not is_free("a")
    assert seen == [True]


def test_a_callback_that_raises_does_not_keep_the_lock():
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)
        with lock("a"):
            pass
    assert is_free("a")


def test_a_failed_statement_does_not_free_the_lock_under_the_block():
    with atomic_lock("a"):
        with pytest.raises(DatabaseError), connection.cursor() as cursor:
            cursor.execute("SELECT * FROM no_such_table")
        assert not is_free("a")
    assert is_free("a")


@pytest.mark.parametrize("options", [{"until_commit": False}, {"limit": 2}])
def test_what_is_not_kept_until_commit(options):
    with transaction.atomic():
        with lock("a", **options):
            pass
        assert is_free("a")
        lock("a").acquire().release()
        assert is_free("a")


def test_manual_transactions_count_too():
    transaction.set_autocommit(False)
    try:
        with lock("a"):
            Tally.objects.create()
        assert not is_free("a")
        transaction.commit()
        assert is_free("a")
    finally:
        transaction.set_autocommit(True)


def test_a_test_cases_own_transaction_does_not_count():
    class Case(TestCase):
        def runTest(self):
            with lock("a"):
                Tally.objects.create()
            assert is_free("a")
            for savepoint in True, False:
                with transaction.atomic(savepoint=savepoint):
                    with atomic_lock("a"):
                        Tally.objects.create()
                    assert not is_free("a")
                assert is_free("a")

    # pytest-django and the test runner both enter it in this way.
    atomics = Case._enter_atomics()
    try:
        Case().runTest()
    finally:
        Case._rollback_atomics(atomics)


@pytest.fixture
def open_elsewhere():
    """An earlier holder of "a" whose lock is gone, but whose transaction is not."""
    fenced, finish = threading.Event(), threading.Event()

    def linger():
        with transaction.atomic():
            with lock("a", until_commit=False):
                Tally.objects.create()
            fenced.set()
            finish.wait(30)

    other = in_thread(linger)
    assert fenced.wait(20)
    yield
    finish.set()
    other.result(20)


def test_a_fence_that_times_out_leaves_the_transaction_usable(open_elsewhere):
    with transaction.atomic():
        with pytest.raises(LockTimeout, match="still open"), lock("a", timeout=0.1):
            Tally.objects.count()
        assert Tally.objects.count() == 0
    assert is_free("a")


@pytest.mark.stores("postgresql", "mysql")
def test_the_fence_is_taken_again_after_a_savepoint_rollback():
    def enter():
        with atomic_lock("a", timeout=0):
            pass

    with transaction.atomic():
        savepoint = connection.savepoint()
        with lock("a", until_commit=False):
            Tally.objects.count()
            transaction.savepoint_rollback(savepoint)
            Tally.objects.count()
        with pytest.raises(LockTimeout, match="still open"):
            in_thread(enter).result(20)


@pytest.mark.stores("postgresql", "mysql")
def test_an_old_snapshot_is_refused_and_atomic_lock_is_the_cure(store, database):
    level = 3 if database == "postgresql" else "repeatable read"
    if database == "postgresql" and connection.Database.__name__ == "psycopg2":
        level = connection.Database.extensions.ISOLATION_LEVEL_REPEATABLE_READ
    store.configure({"OPTIONS": {"isolation_level": level}})
    tally = Tally.objects.create()
    with transaction.atomic():
        Tally.objects.count()
        with pytest.raises(StaleSnapshot, match="atomic_lock"), lock("a"):
            pytest.fail("the body started")

    def add():
        for _ in range(20):
            with atomic_lock("a"):
                Tally.objects.update(value=Tally.objects.get().value + 1)

    for thread in [in_thread(add) for _ in range(3)]:
        thread.result(60)
    tally.refresh_from_db()
    assert tally.value == 60


@pytest.mark.stores("sqlite")
def test_a_sqlite_transaction_that_has_read_is_told_the_cure():
    with connection.cursor() as cursor:
        cursor.execute("PRAGMA journal_mode = WAL")
    with transaction.atomic():
        Tally.objects.count()
        in_thread(Tally.objects.create).result(20)
        with pytest.raises(StaleSnapshot, match="IMMEDIATE"), lock("a"):
            Tally.objects.count()


@pytest.mark.stores("postgresql", "mysql")
def test_locks_that_add_up_to_a_cycle_end_in_an_error():
    both_in = threading.Barrier(2)

    def cross(first, second):
        with suppress(Deadlock, LockTimeout), transaction.atomic():
            with lock(first):
                both_in.wait(20)
            with lock(second, timeout=2):
                return "through"

    outcomes = [
        t.result(30) for t in [in_thread(cross, *"ab"), in_thread(cross, *"ba")]
    ]
    assert None in outcomes
    assert is_free("a")
    assert is_free("b")


def test_an_async_block_is_kept_by_the_transaction_that_it_ran_sql_in():
    async def write():
        async with lock("a"):
            await Tally.objects.acreate()

    with transaction.atomic():
        async_to_sync(write)()
        assert not is_free("a")
    assert is_free("a")


@pytest.mark.stores("postgresql", "mysql")
def test_two_aliases_of_one_database_do_not_fence_each_other(monkeypatch):
    monkeypatch.setitem(connections.settings, "audit", connections.settings["default"])
    try:
        with atomic_lock("a", timeout=0), transaction.atomic("audit"):
            Tally.objects.using("audit").create()
    finally:
        connections["audit"].close()
        del connections["audit"]
    assert Tally.objects.count() == 1
