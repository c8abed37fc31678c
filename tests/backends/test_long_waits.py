"""A wait on PostgreSQL that outlasts one statement: no harm done, and no place lost."""

import threading
from contextlib import contextmanager

import pytest
from django.db import connection, transaction

from django_distlock import Deadlock, LockTimeout, atomic_lock, lock
from django_distlock.backends.postgresql import advisory
from django_distlock.backends.postgresql import transaction as own_transaction
from tests.app.models import Tally
from tests.backends.test_own_transaction import advisory_locks, later_lock
from tests.contract.test_transactions import race
from tests.support.locks import in_thread, is_free
from tests.support.released import released
from tests.support.servers import eventually
from tests.support.stores.databases import sql

pytestmark = pytest.mark.stores("postgresql", "pgbouncer")
direct = pytest.mark.stores("postgresql")


@contextmanager
def with_another_name(name, **options):
    with atomic_lock("0", name, **options) as held:
        yield held


def wait_briefly(patch=setattr, seconds=0.05):
    for module in advisory, own_transaction:
        patch(module, "LONGEST_STATEMENT", seconds)


@pytest.fixture(autouse=True)
def _short_statements(store, monkeypatch):
    wait_briefly(monkeypatch.setattr)
    if store.name == "postgresql":
        store.configure({"OPTIONS": {"options": "-c deadlock_timeout=50"}})


def queued():
    """Return since when each statement in the server's queue has waited, by pid."""
    return dict(sql("SELECT pid, waitstart FROM pg_locks WHERE waitstart IS NOT NULL"))


def await_next_statement(count=1):
    """Wait until so many processes are queued, and each has queued once more."""
    before = eventually(lambda: len(now := queued()) == count and now)
    for pid, since in before.items():
        eventually(lambda: queued().get(pid, since) > since)  # noqa: B023


def enter(form, name="a", **options):
    with form(name, timeout=60, **options):
        pass


@direct
@pytest.mark.parametrize("form", [lock, atomic_lock, later_lock, with_another_name])
def test_a_waiter_does_not_hold_back_vacuum(form):
    with lock("a").acquire():
        waiter = in_thread(enter, form)
        eventually(queued)
        ((newest,),) = sql("SELECT pg_current_xact_id()::xid::text::bigint")
        holding_back = (
            "SELECT 1 FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND"
            f" LEAST(backend_xmin::text::bigint, backend_xid::text::bigint) <= {newest}"
        )
        # Between two statements there is no snapshot, so look during one.
        eventually(lambda: queued() and not sql(holding_back) and queued(), 5)
    waiter.result(20)


@direct
@pytest.mark.parametrize("isolation", ["read\\ committed", "repeatable\\ read"])
@pytest.mark.parametrize("form", [lock, atomic_lock, with_another_name])
def test_an_index_can_be_built_beside_a_waiter(store, form, isolation):
    options = f"-c deadlock_timeout=50 -c default_transaction_isolation={isolation}"
    store.configure({"OPTIONS": {"options": options}}, LEASE=3)
    sql("CREATE TABLE IF NOT EXISTS indexed (n int)")
    with lock("a").acquire():
        waiter = in_thread(enter, form)
        eventually(queued)
        in_thread(sql, "CREATE INDEX CONCURRENTLY ON indexed (n)").result(10)
    waiter.result(20)
    sql("DROP TABLE indexed")


@direct
def test_a_holder_that_has_waited_ends_that_transaction(store):
    """CREATE INDEX CONCURRENTLY may have seen its snapshot, and then waits for it."""

    def holders_transaction():
        return sql(
            "SELECT virtualtransaction FROM pg_locks WHERE locktype = 'advisory'"
        )

    store.configure(LEASE=1.5)
    with lock("a").acquire():
        waiter = in_thread(lock("a").acquire)
        eventually(queued)
    with waiter.result(20):
        first = holders_transaction()
        eventually(lambda: holders_transaction() != first, 5)


@pytest.mark.slow
def test_waiters_keep_their_order_from_statement_to_statement(spawn):
    def take_turn(form):
        wait_briefly()
        with form("a", timeout=60):
            return Tally.objects.create().pk

    forms = lock, atomic_lock, later_lock, lock, atomic_lock, lock
    with lock("a").acquire():
        waiters = []
        for form in forms:
            waiters.append(spawn(take_turn, form))
            await_next_statement(len(waiters))
    turns = [waiter.result() for waiter in waiters]
    assert turns == sorted(turns)
    assert advisory_locks() == 0


@direct
@pytest.mark.parametrize("form", [lock, atomic_lock])
def test_a_reader_does_not_pass_a_writer_whose_statement_ends(spawn, form):
    def take_turn(shared):
        wait_briefly()
        with form("a", timeout=60, shared=shared):
            return Tally.objects.create().pk

    with lock("a", shared=True).acquire():
        writer = spawn(take_turn, False)
        await_next_statement()
        reader = spawn(take_turn, True)
        assert not reader.has_result(0.6)
    assert writer.result() < reader.result()


@direct
@pytest.mark.slow
def test_waiters_whose_statements_keep_running_out_lose_no_update(spawn, scale):
    def hastily(form):
        def enter(name, timeout):
            wait_briefly(seconds=0.01)
            return form(name, timeout=timeout)

        return enter

    turns = scale(6, 50)
    forms = [hastily(form) for form in (lock, atomic_lock, with_another_name)]
    assert race(spawn, forms, Tally.objects.create().pk, turns) == 8 * turns
    assert advisory_locks() == 0


RELEASED_WAITER = """
    from django_distlock import atomic_lock, lock

    say()
    for form in lock, atomic_lock:
        with form("a", timeout=60):
            say()
        say()
"""


@direct
@pytest.mark.slow
def test_waiters_of_the_last_release_and_of_this_one_exclude_each_other(spawn):
    def wait(form):
        wait_briefly()
        with form("a", timeout=60):
            yield
        yield

    with released(RELEASED_WAITER, "866c116") as old:
        old.result()
        for form in atomic_lock, lock:
            with lock("a").acquire():
                old.resume()
                eventually(queued)
                new = spawn(wait, form)
                eventually(lambda: len(queued()) == 2)
            old.result()
            await_next_statement()
            assert not new.has_result()
            old.step()
            new.result()
            assert not is_free("a")
            new.step()


@direct
def test_a_frozen_waiter_does_not_keep_a_free_lock_from_others(spawn):
    def wait():
        wait_briefly()
        enter(atomic_lock)

    with lock("a").acquire():
        frozen = spawn(wait)
        await_next_statement()
        frozen.freeze()
        eventually(lambda: not queued())
        waiter = in_thread(enter, lock)
        await_next_statement()
        await_next_statement()
    waiter.result(10)


@pytest.mark.parametrize("form", [lock, atomic_lock, later_lock, with_another_name])
def test_a_wait_that_runs_out_leaves_no_lock_and_no_line_in_the_log(store, form):
    log = store.database_server.folder / "log"
    with lock("a").acquire(), transaction.atomic():
        before = log.stat().st_size
        held = advisory_locks()
        with pytest.raises(LockTimeout):
            waiter = form("a", timeout=0.2)
            waiter.acquire() if form is lock else waiter.__enter__()
        assert advisory_locks() == held
        Tally.objects.count()
    said = log.read_text()[before:]
    assert "ERROR" not in said
    assert "WARNING" not in said


@direct
def test_the_server_still_finds_a_cycle_through_a_row(store):
    def update_under_lock():
        with atomic_lock("a"), connection.cursor() as cursor:
            cursor.execute("SET LOCAL deadlock_timeout = '1h'")
            locked.set()
            Tally.objects.filter(pk=pk).update(value=2)

    store.configure({"OPTIONS": {"options": "-c deadlock_timeout=200"}})
    pk = Tally.objects.create().pk
    locked = threading.Event()
    with transaction.atomic():
        Tally.objects.filter(pk=pk).update(value=1)
        other = in_thread(update_under_lock)
        assert locked.wait(20)
        with pytest.raises(Deadlock, match="cycle of transactions"):
            enter(lock)
        assert Tally.objects.get(pk=pk).value == 1
    other.result(20)
    assert advisory_locks() == 0


@direct
def test_a_wait_that_an_operator_cancels_goes_on():
    with lock("a").acquire():
        waiter = in_thread(enter, lock)
        (pid,) = eventually(queued)

        def cancel():
            sql(f"SELECT pg_cancel_backend({pid})")
            return set(queued()) - {pid}

        eventually(cancel)
    waiter.result(20)
    assert is_free("a")
