"""PostgreSQL's locks on the caller's own connection."""

from contextlib import contextmanager, suppress

import pytest
from django.db import DataError, connection, connections, transaction

from django_distlock import Deadlock, LockLost, LockTimeout, atomic_lock, lock
from django_distlock.db.transactions import transaction_of
from django_distlock.locks import get_backend
from tests.app.models import Tally
from tests.support.locks import await_waiters, hold, in_thread, is_free
from tests.support.proxy import Proxy
from tests.support.servers import eventually
from tests.support.stores.databases import sql

pytestmark = pytest.mark.stores("postgresql", "pgbouncer")


@contextmanager
def later_lock(*names, **options):
    with transaction.atomic():
        Tally.objects.count()
        with lock(*names, **options) as held:
            yield held


first_or_later = pytest.mark.parametrize("form", [atomic_lock, later_lock])


def one(query):
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()


def advisory_locks():
    return sql("SELECT COUNT(*) FROM pg_locks WHERE locktype = 'advisory'")[0][0]


@pytest.mark.stores("postgresql", "pgbouncer", "mysql")
def test_an_empty_atomic_lock_takes_few_requests(store, monkeypatch):
    with Proxy(store.server.port) as proxy:
        store.configure({"PORT": proxy.port})
        monkeypatch.setattr(get_backend(), "publish", lambda claims: None)
        counts = []
        for _ in range(5):
            before = proxy.requests
            with atomic_lock("a"):
                pass
            counts.append(proxy.requests - before)
        assert min(counts) == (5 if store.name == "mysql" else 3)
        store.configure()


@first_or_later
@pytest.mark.parametrize("contended", [False, True])
def test_a_lock_outlives_an_error_in_its_block(store, form, contended):
    def leave_when_awaited():
        await_waiters("b")
        held.release()

    if contended:
        held = lock("b").acquire()
        in_thread(leave_when_awaited)
    with form("a", "b", "c"):
        with suppress(DataError):
            one("SELECT 1 / 0")
        assert not any(map(is_free, "abc"))
    assert advisory_locks() == 0


@first_or_later
def test_a_timeout_frees_the_other_names_and_leaves_the_transaction_usable(store, form):
    with lock("b").acquire(), transaction.atomic():
        if form is later_lock:
            kept = Tally.objects.create()
        for timeout in 0, 0.05:
            with pytest.raises(LockTimeout) as caught, lock(*"abc", timeout=timeout):
                pass
            assert caught.value.name == "b"
            assert is_free("a")
        with lock("a"):
            made = Tally.objects.create()
        assert not is_free("a")
    assert Tally.objects.filter(pk=made.pk).exists()
    assert form is atomic_lock or Tally.objects.filter(pk=kept.pk).exists()
    assert advisory_locks() == 0


@pytest.mark.stores("postgresql")
@first_or_later
def test_a_granted_wait_leaves_the_callers_settings_as_they_were(store, spawn, form):
    def wait():
        one("SELECT set_config('statement_timeout', '150', false)")
        one("SELECT set_config('lock_timeout', '30', false)")
        with form("a"):
            return one("SHOW statement_timeout") + one("SHOW lock_timeout")

    with lock("a"):
        waiter = spawn(wait)
        await_waiters("a")
    assert waiter.result() == ("150ms", "30ms")


def test_a_transaction_that_only_locks_and_reads_does_not_hold_back_vacuum(store):
    with atomic_lock("a"):
        assert one("SELECT pg_current_xact_id_if_assigned()") == (None,)


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize("count", [1, 100])
def test_repeatable_read_keeps_the_lock_when_it_begins_again(store, count):
    options = "-c default_transaction_isolation=repeatable\\ read"
    store.configure({"OPTIONS": {"options": options}})
    for _ in range(2):
        with atomic_lock(*(f"n{n}" for n in range(count))):
            assert one("SHOW transaction_isolation") == ("repeatable read",)
            assert not is_free("n0")
    assert advisory_locks() == 0


def test_a_busy_fence_is_not_taken_for_granted(store):
    fence = transaction_of(connections["default"]).fence
    key = fence.key(store.prefix, "a")

    def enter():
        with atomic_lock("a", timeout=0.1):
            pass

    with transaction.atomic():
        one(f"SELECT pg_advisory_xact_lock({key})")
        with pytest.raises(LockTimeout, match="fenced"):
            in_thread(enter).result(20)
    assert is_free("a")


@pytest.mark.slow
def test_a_cycle_that_the_server_cannot_see_ends_a_wait_inside_the_driver(store, spawn):
    def cross(mine, theirs):
        with suppress(Deadlock), lock(mine):
            yield
            with atomic_lock(theirs, timeout=60):
                return "went on"
        return f"gave up, and then counted {Tally.objects.filter(pk=0).count()}"

    peers = spawn(cross, "a", "b"), spawn(cross, "b", "a")
    for peer in peers:
        peer.result()
    for peer in peers:
        peer.resume()
    assert sorted(peer.result(20) for peer in peers) == [
        "gave up, and then counted 0",
        "went on",
    ]


def test_a_waiter_that_is_killed_leaves_the_queue(store, spawn):
    def wait():
        with atomic_lock("a", timeout=None):
            pass

    holder = spawn(hold, "a")
    holder.result()
    waiter = spawn(wait)
    await_waiters("a")
    waiter.kill()
    await_waiters("a", 0)


@pytest.mark.stores("postgresql")
def test_a_holder_learns_that_its_connection_was_ended(store):
    store.configure(LEASE=1.5)
    with pytest.raises(LockLost), atomic_lock("a") as held:
        store.forget_locks()
        eventually(lambda: held.lost)
