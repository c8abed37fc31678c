"""A holder that was overtaken cannot write, whatever shape its block has."""

from contextlib import contextmanager, nullcontext

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import RequestFactory

from django_distlock import LockLost, atomic_lock, lock
from django_distlock.decorators import lock_view
from django_distlock.utils.process import identity
from tests.app.models import Tally
from tests.support.fence import holders
from tests.support.locks import in_thread, switch_off_fence
from tests.support.sites import current_site
from tests.support.stores import STORES
from tests.support.stores.databases import sql

on_each_database = pytest.mark.stores("sqlite", "postgresql", "pgbouncer", "mysql")


@pytest.fixture
def pk(store):
    store.configure(LEASE=60)  # So that no holder learns of a loss by renewal.
    return Tally.objects.create().pk


def value(pk):
    return Tally.objects.get(pk=pk).value


def store_value(pk, number):
    Tally(pk=pk, value=number).save(force_update=True)


# Each shape adds one, and calls overtake() between its read and its write.


def autocommit(pk, overtake):
    with lock("tally"):
        number = value(pk)
        overtake()
        store_value(pk, number + 1)


def write_alone_in_a_transaction(pk, overtake):
    with lock("tally"):
        number = value(pk)
        overtake()
        with transaction.atomic():
            store_value(pk, number + 1)


def two_transactions(pk, overtake):
    with lock("tally"):
        with transaction.atomic():
            number = value(pk)
        overtake()
        with transaction.atomic():
            store_value(pk, number + 1)


def read_that_is_rolled_back(pk, overtake):
    with lock("tally"):
        with transaction.atomic():
            number = value(pk)
            transaction.set_rollback(True)
        overtake()
        store_value(pk, number + 1)


def reentered(pk, overtake):
    with lock("tally"):
        number = value(pk)
        overtake()
        with atomic_lock("tally", "other"):
            store_value(pk, number + 1)


def manual_commits(pk, overtake):
    transaction.set_autocommit(False)
    try:
        with lock("tally", until_commit=False):
            number = value(pk)
            transaction.commit()
            overtake()
            store_value(pk, number + 1)
            transaction.commit()
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)


def executemany(pk, overtake):
    with lock("tally"), connection.cursor() as cursor:
        number = value(pk)
        overtake()
        cursor.executemany(
            "UPDATE app_tally SET value = %s WHERE id = %s", [(number + 1, pk)]
        )


def task(pk, overtake):
    @async_to_sync
    async def add():
        async with lock("tally"):
            row = await Tally.objects.aget(pk=pk)
            await sync_to_async(overtake)()
            row.value += 1
            await row.asave()

    add()


def view(pk, overtake):
    @lock_view("tally")
    def add(request):
        number = value(pk)
        overtake()
        store_value(pk, number + 1)
        return HttpResponse()

    if add(RequestFactory().post("/")).status_code != 200:
        raise LockLost


SHAPES = [
    autocommit,
    write_alone_in_a_transaction,
    two_transactions,
    read_that_is_rolled_back,
    reentered,
    manual_commits,
    executemany,
    task,
    view,
]


@pytest.fixture
def rival(store, spawn):
    """Start a process whose store grants every name a second time."""
    database, distlock = current_site()
    alone = {
        "BACKEND": "django_distlock.backends.locmem.LocMemBackend",
        "KEY_PREFIX": distlock["default"]["KEY_PREFIX"],
    }
    return lambda *job: spawn(*job, where=(database, {"default": alone}))


def add_ten(form, pk, options=None):
    with form("tally", **options or {}):
        store_value(pk, value(pk) + 10)


@on_each_database
@pytest.mark.parametrize("shape", SHAPES)
def test_a_late_write_is_refused_though_the_store_granted_twice(shape, pk, rival):
    for form in lock, atomic_lock:
        store_value(pk, 0)
        with pytest.raises(LockLost):
            shape(pk, lambda form=form: rival(add_ten, form, pk).result())
        assert value(pk) == 10
    shape(pk, lambda: None)
    assert value(pk) == 11
    assert not [holder for holder in holders() if identity().token in holder]


@pytest.mark.stores(*STORES)
def test_a_late_write_is_refused_when_the_store_forgets(store, spawn, pk):
    def overtake():
        connection.close()  # Some stores forget by ending connections.
        store.forget_locks()
        spawn(add_ten, lock, pk).result()

    with pytest.raises(LockLost):
        autocommit(pk, overtake)
    assert value(pk) == 10


@on_each_database
def test_that_write_is_stored_without_the_fence(spawn, pk, rival):
    def unfenced():
        switch_off_fence()
        with lock("tally"):
            number = value(pk)
            yield
            store_value(pk, number + 1)

    first = spawn(unfenced)
    first.result()
    rival(add_ten, lock, pk).result()
    first.step()
    assert value(pk) == 1


@on_each_database
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("form", [lock, atomic_lock])
def test_a_later_holder_that_only_reads_also_stops_it(store, pk, rival, form, shared):
    def look():
        with form("tally", shared=shared):
            return value(pk)

    # There, a reader's transaction sees one state of the database, whatever follows.
    harmless = shared and form is atomic_lock and store.name == "sqlite"
    with nullcontext() if harmless else pytest.raises(LockLost):
        autocommit(pk, lambda: rival(look).result())
    assert value(pk) == harmless


@pytest.mark.stores("postgresql", "mysql")
def test_it_is_refused_while_the_later_holders_transaction_is_still_open(pk, rival):
    def linger():
        with atomic_lock("tally"):
            store_value(pk, 10)
            yield

    peers = []

    def overtake():
        peers.append(rival(linger))
        peers[0].result()

    with pytest.raises(LockLost):
        autocommit(pk, overtake)
    peers[0].step()
    assert value(pk) == 10


@pytest.mark.stores("redis", "redis+mysql", "sqlite")
def test_a_first_statement_that_comes_after_the_successor_is_refused(store, spawn, pk):
    def successor():
        with lock("tally"):
            number = value(pk)
            yield
            store_value(pk, number + 10)

    with pytest.raises(LockLost), lock("tally"):
        store.forget_locks()
        second = spawn(successor)
        second.result()
        store_value(pk, 1)
    second.step()
    assert value(pk) == 10


@contextmanager
def without_the_table():
    sql("ALTER TABLE django_distlock_fence RENAME TO not_migrated")
    try:
        yield
    finally:
        sql("ALTER TABLE not_migrated RENAME TO django_distlock_fence")


@pytest.mark.stores("redis", "redis+mysql", "sqlite")
@pytest.mark.parametrize("shape", [autocommit, write_alone_in_a_transaction])
def test_before_migrate_the_store_is_asked_instead(store, spawn, pk, shape):
    forget = store.forget_locks

    def overtake():
        forget()
        spawn(add_ten, atomic_lock, pk).result()

    with without_the_table():
        with pytest.raises(LockLost):
            in_thread(shape, pk, overtake).result(60)
        in_thread(shape, pk, lambda: None).result(60)
    assert value(pk) == 11


@on_each_database
def test_with_no_store_at_all_every_acknowledged_write_is_stored(pk, rival):
    def add():
        yield
        acknowledged = 0
        for number in range(60):
            try:
                if number % 3:
                    SHAPES[number % 4](pk, lambda: None)
                else:
                    with atomic_lock("tally"):
                        store_value(pk, value(pk) + 1)
            except LockLost:
                continue
            acknowledged += 1
        return acknowledged

    peers = [rival(add) for _ in range(4)]
    for peer in peers:
        peer.result()
    for peer in peers:
        peer.resume()
    assert sum(peer.result() for peer in peers) == value(pk) > 0
