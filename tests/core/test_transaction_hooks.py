"""What follows a transaction stays right when a step of it fails."""

import gc
from contextlib import suppress

import pytest
from django.db import DataError, Error, connection, connections, transaction

from django_distlock import LockLost, atomic_lock, lock
from django_distlock.db.fences.mysql import MySQLFence
from django_distlock.locks.acquisition import Acquisition
from tests.app.models import Shelf, Tally
from tests.support.fence import overtake
from tests.support.stores.databases import sql

pytestmark = pytest.mark.usefixtures("database")


class TimeLimit(Exception):
    pass


@pytest.mark.stores("postgresql")
def test_an_inner_lock_that_is_interrupted_leaves_the_outer_one_fenced(monkeypatch):
    def interrupt(acquisition):
        monkeypatch.undo()
        raise TimeLimit

    with pytest.raises(LockLost), lock("a"):
        Tally.objects.count()
        with transaction.atomic():
            monkeypatch.setattr(Acquisition, "check", interrupt)
            with pytest.raises(TimeLimit), lock("b"):
                pass
            overtake()
            Tally.objects.create()
    assert not Tally.objects.exists()


@pytest.mark.stores("postgresql")
def test_a_savepoint_that_cannot_be_released_undoes_only_its_own_part():
    shelf = Shelf.objects.create()
    with transaction.atomic():
        shelf.save()
        with pytest.raises(Error), transaction.atomic():
            with suppress(DataError), connection.cursor() as cursor:
                cursor.execute("SELECT 1 / 0")
    assert shelf.version == Shelf.objects.get().version == 2


@pytest.mark.stores("mysql")
def test_an_interrupt_after_the_commit_is_not_taken_for_a_rollback(monkeypatch):
    def results(fence, *statements):
        for rows in real_results(fence, *statements):
            yield rows
            if statements[0] == "COMMIT":
                raise TimeLimit

    real_results, shelf = MySQLFence._results, Shelf.objects.create()
    monkeypatch.setattr(MySQLFence, "_results", results)
    with pytest.raises(TimeLimit), atomic_lock("a"):
        shelf.save()
    assert shelf.version == Shelf.objects.get().version == 2


@pytest.mark.stores("mysql")
def test_a_commit_that_fails_is_raised_and_undone():
    shelf = Shelf.objects.create()
    with pytest.raises(Error), atomic_lock("a"):
        shelf.save()
        sql(f"KILL {connection.connection.thread_id()}")
    connection.close()
    assert shelf.version == Shelf.objects.get().version == 1


@pytest.mark.stores("mysql")
def test_an_engines_own_commit_is_called(store, monkeypatch):
    def commit(wrapper):
        commits.append(real_commit(wrapper))

    engine, commits = type(connections["default"]), []
    real_commit = engine._commit
    monkeypatch.setattr(engine, "_commit", commit)
    store.configure()
    with atomic_lock("a"):
        Tally.objects.create()
    assert len(commits) == 1


@pytest.mark.stores("postgresql")
def test_a_transaction_does_not_keep_the_blocks_that_it_outlasts():
    def alive():
        gc.collect()
        return sum(type(each) is Acquisition for each in gc.get_objects())

    before = alive()
    with transaction.atomic():
        for _ in range(50):
            with lock("a", until_commit=False):
                Tally.objects.count()
        assert alive() - before < 5
