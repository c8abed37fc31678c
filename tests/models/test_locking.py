import threading
from contextlib import contextmanager

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connection, transaction

from django_distlock import Deadlock, LockLost, LockTimeout, VersionConflict, testing
from django_distlock.db.waits import row_wait
from tests.app.models import Book, Item, Legacy, Shelf, Tally
from tests.support.locks import in_thread, is_free

pytestmark = pytest.mark.usefixtures("database")


def succeeds(action):
    """Return whether another connection can do something without waiting."""
    try:
        in_thread(action).result(30)
    except LockTimeout:
        return False
    return True


def can_lock(model, pk, **options):
    def enter():
        with model.objects.locked(pk=pk, **{"timeout": 0} | options):
            pass

    return succeeds(enter)


def can_update(pk):
    def update():
        if connection.vendor == "sqlite":
            connection.cursor().execute("PRAGMA busy_timeout = 0")
        try:
            with transaction.atomic(), row_wait("default", "it", 0.05):
                Item.objects.filter(pk=pk).update(price=1)
        except OperationalError as error:
            assert "database is locked" in str(error)  # noqa: PT017
            raise LockTimeout from error

    return succeeds(update)


@pytest.mark.parametrize("shared", [True, False])
def test_what_a_row_lock_admits(database, shared):
    pk, other = Item.objects.create().pk, Item.objects.create().pk
    by_row = database != "sqlite"
    with Item.objects.locked(pk=pk, shared=shared):
        assert can_lock(Item, pk, shared=True) == (shared and by_row)
        assert not can_lock(Item, pk)
        assert not can_update(pk)
        assert succeeds(lambda: Item.objects.get(pk=pk))
        assert can_lock(Item, other) == by_row
    assert can_lock(Item, pk)
    assert can_update(pk)


@pytest.mark.stores("postgresql", "mysql")
def test_select_for_share_is_the_twin_of_select_for_update():
    pk = Item.objects.create(name=" FOR UPDATE").pk
    rows = Item.objects.select_for_share(nowait=True).filter(name=" FOR UPDATE")
    with transaction.atomic():
        assert rows.get().pk == pk
        assert can_lock(Item, pk, shared=True)
        assert not can_lock(Item, pk)
        rows.select_for_update().get()
        assert not can_lock(Item, pk, shared=True)


@pytest.mark.stores("postgresql")
def test_parent_tables_are_locked_and_joined_ones_are_not():
    book = Book.objects.create(shelf=Shelf.objects.create())
    with Book.objects.select_related("shelf").locked(pk=book.pk):
        assert not can_lock(Item, book.pk)
        assert can_lock(Shelf, book.shelf_id)


@pytest.mark.stores("postgresql", "mysql")
def test_a_timeout_leaves_the_transaction_and_its_settings_as_they_were(database):
    pk, other = Item.objects.create().pk, Item.objects.create().pk
    show = (
        "SHOW lock_timeout"
        if database == "postgresql"
        else "SELECT @@innodb_lock_wait_timeout"
    )

    def wait():
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(show)
            before = cursor.fetchone()
            with pytest.raises(LockTimeout), Item.objects.locked(pk=pk, timeout="0.1"):
                pytest.fail("the body started")
            with Item.objects.locked(pk=other, timeout=3):
                cursor.execute(show)
                assert cursor.fetchone() == before

    with Item.objects.locked(pk=pk):
        in_thread(wait).result(30)


@pytest.mark.stores("postgresql", "mysql")
def test_crossed_locks_are_a_deadlock_for_one():
    keys, both_in = [Item.objects.create().pk for _ in "ab"], threading.Barrier(2)

    def cross(first, second):
        with Item.objects.locked(pk=first):
            both_in.wait(20)
            with Item.objects.locked(pk=second):
                pass

    threads = [in_thread(cross, *keys), in_thread(cross, *keys[::-1])]
    assert {type(thread.exception(30)) for thread in threads} == {Deadlock, type(None)}


@pytest.mark.parametrize("strategy", ["pessimistic", " Optimistic", "default"])
def test_each_strategy_gives_fresh_rows_in_a_transaction_and_saves_nothing(strategy):
    keys = [Item.objects.create(name=name).pk for name in "abc"]
    with Item.objects.locked(name="a", strategy=strategy) as row:
        assert connection.in_atomic_block
        row.price = 5
    with pytest.raises(KeyError), Item.objects.locked_all(strategy=strategy) as rows:
        assert [(row.pk, row.price) for row in rows] == [(pk, 0) for pk in keys]
        rows[0].delete()
        raise KeyError
    assert Item.objects.count() == 3
    with pytest.raises(Item.DoesNotExist), Item.objects.locked(pk=0, strategy=strategy):
        pass
    with Item.objects.none().locked_all(strategy=strategy) as rows:
        assert rows == []


@pytest.mark.parametrize("strategy", ["pessimistic", "optimistic", "default"])
def test_bump_version_makes_an_optimistic_editor_conflict(strategy):
    editor = Item.objects.create()
    with Item.objects.locked(pk=editor.pk, strategy=strategy, bump_version=True) as row:
        pass
    assert row.version == Item.objects.get().version == 2
    with pytest.raises(VersionConflict):
        editor.save()


def test_the_optimistic_strategy_keeps_nobody_waiting():
    pk = Item.objects.create().pk
    with (
        pytest.raises(VersionConflict),
        Item.objects.locked(pk=pk, strategy="optimistic") as row,
    ):
        assert can_update(pk)
        row.save()


@pytest.mark.stores("postgresql", "mysql")
def test_skip_locked_shares_out_work():
    keys = [Item.objects.create().pk for _ in range(3)]

    def take_two():
        with Item.objects.order_by("pk")[:2].locked_all(skip_locked=True) as rows:
            return [row.pk for row in rows]

    with Item.objects.locked(pk=keys[0]):
        assert in_thread(take_two).result(30) == keys[1:]


def test_the_call_outranks_settings_which_outrank_the_manager(settings):
    pk = Legacy.objects.create().pk

    @contextmanager
    def observed(**options):
        with Legacy.objects.filter(quantity=0).locked(pk=pk, **options):
            yield (
                is_free(f"app.legacy:{pk}"),
                can_lock(Legacy, pk, strategy="pessimistic"),
            )

    with observed() as seen:
        assert seen == (True, True)
    settings.DISTLOCK_STRATEGIES = {"App.Legacy ": "default"}
    with observed() as seen:
        assert seen == (False, False)
    with observed(strategy="pessimistic") as seen:
        assert seen == (True, False)


def test_losing_the_named_lock_means_not_committed():
    pk = Item.objects.create().pk
    with pytest.raises(LockLost), Item.objects.locked(pk=pk, strategy="default") as row:
        row.price = 5
        row.save()
        testing.lose(f"app.item:{pk}")
    assert Item.objects.get().price == 0


@pytest.mark.stores("sqlite")
def test_a_strategy_that_cannot_work_is_refused():
    with pytest.raises(ImproperlyConfigured, match="VersionField"):
        Tally.objects.modify(print, pk=1, strategy="optimistic")
    with pytest.raises(ValueError, match="'pesimistic' is no strategy"):
        Tally.objects.modify(print, pk=1, strategy="pesimistic")
