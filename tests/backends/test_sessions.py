"""How the database backends share, spare and give up their connections."""

import gc
import itertools
import re
import signal
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from unittest import mock

import psutil
import pytest
from django.db import connection, connections, transaction

from django_distlock import (
    Deadlock,
    LockError,
    LockLost,
    TooManyLocks,
    atomic_lock,
    held_locks,
    lock,
)
from django_distlock.backends import sessions
from django_distlock.backends import sql as sql_backends
from django_distlock.backends.sessions import session as session_module
from django_distlock.locks import get_backend
from django_distlock.utils import background
from tests.app.models import Tally
from tests.support.locks import await_waiters, hold, in_thread, is_free, listed
from tests.support.proxy import Proxy
from tests.support.released import released
from tests.support.servers import eventually
from tests.support.stores.databases import sql

pytestmark = pytest.mark.stores("postgresql", "mysql")
on_servers = pytest.mark.stores(
    "postgresql", "mysql", "table-postgresql", "table-mysql"
)


def at_each_call(handler, work):
    """Run ``work(n)`` again and again, with ``handler(n)`` run at its n-th call."""

    def count_down(frame, event, function):
        nonlocal left
        if event in {"call", "c_return"} and (left := left - 1) == 0:
            handler(number)

    for number in range(1, 5000):
        left = number
        try:
            sys.setprofile(count_down)
            work(number)
            sys.setprofile(None)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if left > 0:
            return number
    raise AssertionError("the work never ran out of calls")


@pytest.mark.stores("postgresql", "mysql", "table-postgresql", "sqlite")
@pytest.mark.slow
def test_a_signal_handler_may_take_and_release_locks_at_any_point(store, spawn):
    def be_signalled():
        def handler(number):
            unrelated.pop().release()
            assert lock("busy").try_acquire() is None
            unrelated.append(lock(f"unrelated{number}", timeout=0).acquire())

        def work(number):
            assert lock("busy").try_acquire() is None
            assert is_free("free")

        unrelated = [lock("unrelated0").acquire()]
        with lock("bystander"):
            calls = at_each_call(handler, work)
        unrelated.pop().release()
        return calls

    store.configure(LEASE=60)
    with lock("busy"):
        calls = spawn(be_signalled).result(100)
    assert calls > 50
    assert all(is_free(f"unrelated{number}") for number in range(calls))


@contextmanager
def in_mid_statement(proxy, handler):
    """Run a signal handler on the main thread while it waits for its next answer."""

    def on_signal(number, frame):
        proxy.replies_flow.set()
        handler()

    def send(before):
        eventually(lambda: proxy.requests > before)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, on_signal)
    proxy.replies_flow.clear()
    sender = in_thread(send, proxy.requests)
    try:
        yield
    finally:
        sender.result(20)
        signal.signal(signal.SIGUSR1, previous)


@pytest.fixture
def proxy(store, monkeypatch):
    """A proxy before the database, through which only the test's own calls go."""
    with Proxy(store.server.port) as proxy:
        store.configure({"PORT": proxy.port}, LEASE=60)
        with monkeypatch.context() as quiet:
            quiet.setattr(get_backend(), "publish", lambda claims: None)
            proxy.resume_upkeep = quiet.undo
            yield proxy
        store.configure()


def test_a_handler_that_waits_for_the_call_it_interrupted_is_told(proxy):
    def handler():
        held.release()
        with pytest.raises(Deadlock, match="signal handler"):
            lock("a", timeout=None).acquire()

    held = lock("a").acquire()
    with in_mid_statement(proxy, handler):
        assert is_free("b")
    assert is_free("a")


@pytest.mark.parametrize("during", ["take", "release"])
def test_an_interrupt_in_mid_statement_costs_no_other_lock(store, proxy, spawn, during):
    def interrupt():
        raise KeyboardInterrupt

    with lock("bystander") as bystander:
        step = lock("a").acquire if during == "take" else lock("a").acquire().release
        with pytest.raises(KeyboardInterrupt), in_mid_statement(proxy, interrupt):
            step()
        del step
        gc.collect()
        proxy.resume_upkeep()
        eventually(lambda: spawn(is_free, "a").result())
        assert bystander.token
        assert not spawn(is_free, "bystander").result()


def test_a_handlers_own_lock_error_leaves_no_answer_unread(store, proxy, spawn):
    direct = store.database, {"default": store.entry(KEY_PREFIX=store.prefix)}
    spawn(hold, "busy", where=direct).result()
    with lock("bystander") as bystander:
        with (
            pytest.raises(LockError, match="busy"),
            in_mid_statement(proxy, lock("busy", timeout=0).acquire),
        ):
            lock("a").acquire()
        assert lock("busy").try_acquire() is None
        proxy.resume_upkeep()
        eventually(lambda: spawn(is_free, "a").result())
        assert bystander.token


def test_a_handlers_failed_call_does_not_fail_the_one_it_interrupted(proxy):
    def handler():
        with mock.patch.object(get_backend(), "take", side_effect=KeyError):
            with pytest.raises(KeyError):
                lock("b").acquire()

    assert is_free("warm")
    with in_mid_statement(proxy, handler):
        assert is_free("a")


@pytest.mark.stores("postgresql")
@pytest.mark.slow
def test_an_interrupt_at_any_point_costs_no_other_lock(store, spawn):
    def be_interrupted():
        def interrupt(number):
            raise KeyboardInterrupt

        def work(number):
            with lock(f"a{number}"):
                pass

        with lock("bystander"):
            calls = at_each_call(interrupt, work)
            gc.collect()
            yield calls

    store.configure(LEASE=60)
    peer = spawn(be_interrupted)
    calls = peer.result()
    eventually(lambda: all(is_free(f"a{number}") for number in range(calls)))
    assert not is_free("bystander")
    peer.step()


@pytest.mark.stores("postgresql", "mysql", "sqlite")
def test_an_interrupt_as_a_waiter_leaves_does_not_strand_the_next(store):
    def interrupted(queues, claim):
        patch.stop()
        raise KeyboardInterrupt

    def wait_and_be_interrupted():
        with pytest.raises(KeyboardInterrupt):
            lock("a").acquire()

    patch = mock.patch.object(sql_backends.WaitQueues, "leave", interrupted)
    with lock("a"):
        first = in_thread(wait_and_be_interrupted)
        await_waiters("a")
        second = in_thread(lock("a", timeout=60).acquire)
        await_waiters("a", 2)
        patch.start()
    first.result(20)
    second.result(10).release()


def count_connections(cursor, user):
    cursor.execute(
        "SELECT COUNT(*) FROM pg_stat_activity WHERE usename = %s"
        if connection.vendor == "postgresql"
        else "SELECT COUNT(*) FROM information_schema.processlist WHERE user = %s",
        [user],
    )
    return cursor.fetchone()[0]


@pytest.fixture
def ordinary(store):
    """Where peers connect as a user of their own, whose connections can be counted."""
    entry = store.entry(KEY_PREFIX=store.prefix)
    with connection.cursor() as cursor:
        store.count = lambda: count_connections(cursor, "ordinary")
        database = store.database_server.ordinary_database
        eventually(lambda: store.count() == 0)
        yield database, {"default": entry}


@on_servers
@pytest.mark.parametrize("mode", [{}, {"limit": 3}], ids=["exclusive", "semaphore"])
@pytest.mark.slow
def test_a_hot_name_needs_three_connections_at_most(store, spawn, mode):
    def crowd():
        def work():
            for _ in range(3):
                with lock("hot", **mode) as held:
                    assert held.token
                    time.sleep(0.001)

        sql_backends.LONGEST_REPLACEMENT = 20  # However slow the history's write is.
        for thread in [in_thread(work) for _ in range(40)]:
            thread.result(60)

    with lock("hot"):
        peer, most = spawn(crowd), 0
        eventually(lambda: mode or len(listed("hot", "waiting")) == 40)
    while not peer.has_result(0.002):
        most = max(most, len(psutil.Process(peer.pid).net_connections("tcp")))
    peer.result()
    assert 1 <= most <= 3


@pytest.mark.stores("postgresql", "mysql", "table-postgresql")
@pytest.mark.parametrize("only_lists", [False, True])
@pytest.mark.slow
def test_an_idle_process_keeps_no_connection(store, spawn, ordinary, only_lists):
    def work():
        background.IDLE, sql_backends.LINGER = 0.3, 0.3
        if only_lists:
            return listed("a", "held")
        with lock("a") as held:
            return held.token

    assert background.IDLE + sql_backends.LINGER < 55
    spawn(work, where=ordinary).result()
    eventually(lambda: store.count() == 0)


@contextmanager
def limited_to(store, limit):
    """Allow the ordinary user only so many connections."""
    if connection.vendor == "postgresql":
        change, unlimited = "ALTER ROLE ordinary CONNECTION LIMIT {}", -1
    else:
        change = "ALTER USER ordinary@localhost WITH MAX_USER_CONNECTIONS {}"
        unlimited = 0
    sql(change.format(limit))
    try:
        yield
    finally:
        sql(change.format(unlimited))


@contextmanager
def application_connections(database, count):
    with ExitStack() as stack:
        for _ in range(count):
            other = stack.enter_context(
                closing(connections.create_connection("default"))
            )
            other.settings_dict = other.settings_dict | database
            other.ensure_connection()
        yield


def take_turns(name, times):
    yield
    for _ in range(times):
        with lock(name, timeout=60):
            time.sleep(0.005)


@pytest.mark.parametrize("in_use", [15, 19])
@pytest.mark.slow
def test_more_workers_than_free_connections_get_through(store, spawn, ordinary, in_use):
    with limited_to(store, 20), application_connections(ordinary[0], in_use):
        workers = [spawn(take_turns, "hot", 3, where=ordinary) for _ in range(6)]
        for worker in workers:
            worker.result()
        for worker in workers:
            worker.resume()
        for worker in workers:
            worker.result()


@pytest.mark.slow
def test_waiters_leave_the_last_connections_to_the_application(store, spawn, ordinary):
    with limited_to(store, 20), application_connections(ordinary[0], 18):
        with lock("hot"):
            waiters = [spawn(hold, "hot", where=ordinary) for _ in range(3)]
            await_waiters("hot", 3)
            assert not waiters[0].has_result(sessions.AGING)
            assert [record.session for record in listed("hot", "waiting")] == [None] * 3
            eventually(lambda: store.count() == 18)
        eventually(lambda: any(waiter.has_result() for waiter in waiters))


@pytest.mark.slow
def test_a_waiter_that_polls_gets_a_place_in_the_servers_queue(store, spawn, ordinary):
    """Or it would starve behind others, between whom the lock is never free."""
    with limited_to(store, 40), application_connections(ordinary[0], 33), lock("hot"):
        spawn(hold, "hot", where=ordinary)
        eventually(lambda: [r for r in listed("hot", "waiting") if r.session])


@pytest.mark.slow
def test_names_take_turns_at_the_connections_for_waiting(store):
    def on_server():
        return [r.name for r in held_locks() if r.state == "waiting" and r.session]

    store.configure(OPTIONS={"max_connections": 2})
    with lock("hot", "quiet"):
        first = in_thread(lock("hot").acquire)
        eventually(lambda: on_server() == ["hot"])
        quiet = in_thread(lock("quiet").acquire)
        await_waiters("quiet")
        second = in_thread(lock("hot").acquire)
        await_waiters("hot", 2)
        get_backend().queues.first("hot").deadline = 0
        assert isinstance(first.exception(20), LockError)
        eventually(lambda: on_server() == ["quiet"], 5)
    for waiter in quiet, second:
        waiter.result(20).release()


@pytest.mark.slow
def test_connections_are_given_back_when_the_server_fills_up(store, spawn, ordinary):
    def stay_busy():
        with lock("warm"):
            pass
        yield
        while is_free("a"):
            time.sleep(0.3)

    with limited_to(store, 10):
        peer = spawn(stay_busy, where=ordinary)
        peer.result()
        peer.resume()
        with application_connections(ordinary[0], 8):
            eventually(lambda: store.count() == 8)


def test_the_load_counts_the_whole_server(store):
    with lock("a"):
        before = get_backend().db.load
    with application_connections({}, 10):
        store.configure()
        with lock("a"):
            assert 0.02 < get_backend().db.load - before < 0.1


def hold_two():
    with lock("kept"):
        with pytest.raises(LockLost, match="force"), lock("forced"):
            yield
        yield


@pytest.mark.parametrize("described", [True, False])
def test_a_forced_release_frees_only_that_lock(spawn, described):
    holder = spawn(hold_two)
    holder.result()
    if described:
        (record,) = eventually(lambda: listed("forced", "held"))
    else:
        (record,) = get_backend().holders("forced")
    # An anonymous record is refused once its holder has described itself.
    assert get_backend().force(record) or get_backend().force(*listed("forced", "held"))
    assert (is_free("forced"), is_free("kept")) == (True, False)
    holder.step()
    holder.step()


@pytest.mark.stores("postgresql")
def test_a_forced_release_frees_only_one_of_two_readers(store):
    first, second = (lock("a", shared=True, label=label).acquire() for label in "12")
    record = next(record for record in listed("a", "held") if record.label == "1")
    assert get_backend().force(record)
    assert (first.lost, second.lost, is_free("a")) == (True, False, False)
    first.release()
    second.release()


def test_a_forced_release_ends_a_connection_that_does_not_answer(spawn, monkeypatch):
    monkeypatch.setattr(sessions, "FORCE_TIMEOUT", 0.3)
    holder = spawn(hold, "a")
    holder.result()
    (record,) = eventually(lambda: listed("a", "held"))
    holder.freeze()
    assert get_backend().force(record)
    eventually(lambda: is_free("a"), 5)


@pytest.mark.slow
def test_a_forced_release_reaches_a_process_of_the_last_release(store, monkeypatch):
    monkeypatch.setattr(sessions, "FORCE_TIMEOUT", 0.3)
    script = """
        from django_distlock import lock
        with lock("a"):
            say()
    """
    with released(script) as old:
        old.result()
        assert get_backend().force(*eventually(lambda: listed("a", "held")))
        eventually(lambda: is_free("a"), 5)


@pytest.mark.stores("postgresql")
def test_a_forced_release_ends_a_holders_transaction_at_once(spawn, monkeypatch):
    def hold_in_transaction():
        with atomic_lock("a"):
            yield

    monkeypatch.setattr(sessions, "FORCE_TIMEOUT", 600)
    spawn(hold_in_transaction).result()
    assert get_backend().force(*eventually(lambda: listed("a", "held")))
    assert is_free("a")


@pytest.mark.stores("postgresql")
@pytest.mark.slow
def test_handles_are_refused_before_the_lock_table_is_full(store):
    with ExitStack() as stack:
        with pytest.raises(TooManyLocks, match="at most 9600 advisory locks"):
            for batch in range(200):
                stack.enter_context(lock(*(f"{batch}:{n}" for n in range(500))))
        assert batch == 19
        assert is_free("bystander")
    assert not sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")


@pytest.mark.stores("postgresql", "redis")
@pytest.mark.slow
def test_a_transaction_is_refused_before_it_fills_the_lock_table(store):
    before = Tally.objects.count()
    with transaction.atomic():
        with pytest.raises(TooManyLocks, match="max_locks_per_transaction"):
            for batch in range(100):
                with suppress(KeyError), transaction.atomic():
                    raise KeyError
                with lock(*(f"{batch}:{n}" for n in range(200))):
                    pass
        Tally.objects.create()
        assert sql("SELECT pg_try_advisory_lock(1)") == [(True,)]
    assert batch >= 20
    assert Tally.objects.count() == before + 1


@pytest.mark.stores("postgresql")
@pytest.mark.slow
def test_a_lock_table_that_others_have_filled_costs_no_lock(store):
    fill = """
        DO $$ BEGIN
            FOR n IN 1..1000000 LOOP PERFORM pg_advisory_lock(n); END LOOP;
        EXCEPTION WHEN out_of_memory THEN NULL; END $$
    """
    with lock("kept").acquire() as kept, connection.cursor() as cursor:
        cursor.execute(fill)
        with pytest.raises(LockError, match="max_locks_per_transaction"):
            lock(*"abcdefghij", timeout=0).acquire()
        cursor.execute("SELECT pg_advisory_unlock_all()")
        assert kept.token
        assert is_free("a")
        assert not is_free("kept")


@pytest.mark.stores("postgresql", "mysql", "table-postgresql", "sqlite")
@pytest.mark.slow
def test_a_holder_that_waited_shows_since_when_it_has_held(spawn):
    with lock("a"):
        waiter = spawn(hold, "a")
        await_waiters("a")
        assert not waiter.has_result(0.1)
    waiter.result()

    def settled():
        first, second = listed("a", "held"), listed("a", "held")
        return first and first == second and first[0].held_since > first[0].since

    eventually(settled)


def test_a_waiter_notices_a_connection_that_ended_in_silence(store, spawn, monkeypatch):
    """As after a failover, when the old server sends nothing more."""

    class Vanishing(Proxy):
        def _pump(self, source, sink, is_request, doomed):
            with suppress(OSError):
                while data := source.recv(65536):
                    if waits_for_lock.search(data) and not silenced.is_set():
                        doomed.set()
                    if is_request or not doomed.is_set():
                        sink.sendall(data)

    waits_for_lock = re.compile(rb"pg_advisory_lock\(|GET_LOCK\('.*', \d+\.")
    silenced = threading.Event()
    monkeypatch.setattr(session_module, "CHECK_WAIT_AFTER", 0.1)
    holder = spawn(hold, "a")
    holder.result()
    with Vanishing(store.server.port) as proxy:
        store.configure({"PORT": proxy.port})
        waiter = in_thread(lock("a", timeout=60).acquire)
        (record,) = eventually(lambda: [r for r in listed("a", "waiting") if r.session])
        silenced.set()
        get_backend().kill(record.session)
        holder.step()
        waiter.result(10).release()
        store.configure()


def test_a_short_wait_leaves_the_servers_queue(store, spawn):
    """MySQL counts whole seconds, so there the wait has to be cancelled."""
    holder = spawn(hold, "a")
    holder.result()
    with pytest.raises(LockError, match="busy"):
        lock("a", timeout=0.1).acquire()
    holder.step()
    assert is_free("a")


@pytest.mark.stores("postgresql")
def test_readers_that_queued_in_one_process_enter_without_polling(store, monkeypatch):
    monkeypatch.setattr(sessions, "backoff", lambda *gaps: itertools.repeat(600))
    with lock("a"):
        readers = [in_thread(lock("a", shared=True).acquire)]
        eventually(lambda: [r for r in listed("a", "waiting") if r.session])
        readers += [in_thread(lock("a", shared=True).acquire) for _ in range(5)]
        await_waiters("a", 6)
    for held in [reader.result(5) for reader in readers]:
        held.release()
