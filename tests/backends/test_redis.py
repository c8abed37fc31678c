"""RedisBackend on one server, and what Redlock shares with it."""

import asyncio
import gc
import itertools
import signal
import sys
import threading
import time
from concurrent import futures
from contextlib import suppress

import pytest

from django_distlock import BackendUnavailable, LockLost, LockTimeout, held_locks, lock
from django_distlock.locks import get_backend
from tests.support.locks import await_waiters, hold, in_thread, is_free, listed
from tests.support.servers import eventually
from tests.support.stores.proxied import proxied
from tests.support.stores.redis import key_of, leftovers

pytest.importorskip("redis")
pytestmark = pytest.mark.stores("redis")
with_redlock_too = pytest.mark.stores("redis", "redlock")


def words_of(command):
    return command.split(b"\r\n")[2::2]


@pytest.fixture
def proxies(store):
    with proxied(store, LEASE=600) as proxies:
        yield proxies


@with_redlock_too
@pytest.mark.parametrize(
    ("prefix", "name", "key"),
    [
        ("", "a", b"distlock::{3}:a:L"),
        ("shop", "report:42", b"distlock:shop:{19}:report:42:L"),
        ("%d", "%b\r\n", b"distlock:%25d:{13}:%b\r\n:L"),
        ("a:{*}", "é{x}", b"distlock:a%3A%7B%2A%7D:{23}:\xc3\xa9{x}:L"),
    ],
)
def test_a_name_becomes_this_very_key(store, prefix, name, key):
    store.configure(KEY_PREFIX=prefix)
    with lock(name):
        assert sum(server.client().exists(key) for server in store.servers) > (
            len(store.servers) // 2
        )


@with_redlock_too
def test_a_forgotten_script_is_loaded_again(store):
    with lock("a") as held:
        for server in store.servers:
            server.client().script_flush()
    assert not held.lost
    assert is_free("a")


@with_redlock_too
@pytest.mark.parametrize("mode", [{}, {"shared": True}, {"limit": 2}], ids=str)
def test_an_acquire_whose_reply_is_dropped_holds_once(store, proxies, mode):
    for proxy in proxies:
        proxy.drop_reply_to(b":dropped:L")
    with lock("dropped", timeout=0, **mode):
        assert all(proxy.dropped for proxy in proxies)
        assert len(held_locks()) == 1
    eventually(lambda: not leftovers(store))


@with_redlock_too
def test_a_release_whose_reply_is_dropped_is_no_loss(store, proxies):
    with lock("a") as held:
        for proxy in proxies:
            proxy.drop_reply_to(b"\r\nrelease\r\n")
    assert all(proxy.dropped for proxy in proxies)
    assert not held.lost
    assert is_free("a")


@with_redlock_too
def test_a_release_that_finds_a_restarted_server_is_a_loss(store):
    store.configure(LEASE=60)
    with pytest.raises(LockLost), lock("a"), store.server.down():
        pass


def test_a_repeated_acquire_that_meets_a_new_waiter_leaves_nothing(store, proxies):
    (proxy,) = proxies
    client = store.server.client()
    assert is_free("warm")
    proxy.replies_flow.clear()
    attempt = in_thread(lock("a", "b").try_acquire)
    eventually(lambda: client.exists(key_of("b")))
    for name in "ab":
        other = get_backend().commands.queue(key_of(name), "other", b"other\x001\0")
        assert client.execute_command(*words_of(other)) < 0
    proxy.cut()
    proxy.replies_flow.set()
    assert attempt.result(10) is None
    assert not leftovers(store)


@with_redlock_too
def test_a_signal_handler_that_releases_a_lock_gets_a_connection_of_its_own(
    store, proxies
):
    def release_the_other(number, frame):
        for proxy in proxies:
            proxy.replies_flow.set()
        other.release()

    def signal_once_asked():
        eventually(lambda: proxies[-1].requests > before)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    usual = signal.signal(signal.SIGUSR1, release_the_other)
    try:
        with lock("busy").acquire(), lock("other").acquire() as other:
            before = proxies[-1].requests
            for proxy in proxies:
                proxy.replies_flow.clear()
            in_thread(signal_once_asked)
            assert lock("busy").try_acquire() is None
            assert is_free("other")
    finally:
        signal.signal(signal.SIGUSR1, usual)


@with_redlock_too
def test_a_finalizer_may_wait_for_a_lock_at_any_step_of_another_wait(store):
    def wait_in_vain():
        with pytest.raises(LockTimeout):
            lock("never free", timeout=0.002).acquire()

    def intrude(frame, event, argument):
        path = frame.f_code.co_filename
        if ("backends/red" in path or "utils/pool" in path) and (
            step := (frame.f_code, frame.f_lasti, event)
        ) not in steps:
            steps.add(step)
            assert is_free("free")
            wait_in_vain()

    steps = set()
    store.configure(LEASE=600)
    with lock("never free").acquire(), lock("busy").acquire() as held:
        wait_in_vain()
        in_thread(lambda: await_waiters("busy") or held.release())
        try:
            sys.setprofile(intrude)
            lock("busy", timeout=60).acquire().release()
        finally:
            sys.setprofile(None)
        assert [record.name for record in held_locks()] == ["never free"]
    assert any(code.co_name == "wait" for code, _, _ in steps)


def test_an_interrupt_at_any_step_of_a_wait_leaves_no_subscription_behind(store):
    def interrupt(frame, event, argument):
        inside = frame.f_code.co_filename.endswith("subscriptions.py")
        if inside and event in {"call", "c_return"} and next(steps) == number:
            reached.append(number)
            raise KeyboardInterrupt

    store.configure(LEASE=600)
    reached = []
    with lock("busy").acquire():
        for number in range(40):  # noqa: B007 (interrupt() reads it)
            steps = itertools.count()
            with suppress(KeyboardInterrupt, LockTimeout):
                sys.setprofile(interrupt)
                lock("busy", timeout=0.02).acquire()
            sys.setprofile(None)
    assert len(reached) > 10
    gc.collect()
    get_backend().rest()
    channels = f"distlock:{store.prefix}:*"
    eventually(lambda: not store.server.client().pubsub_channels(channels))


@with_redlock_too
def test_one_failed_renewal_does_not_cost_the_lock(store, caplog):
    store.configure(LEASE=6)
    clients = [server.client() for server in store.servers]
    with lock("a") as held:
        claim = held._acquisition.claims["a"]
        try:
            for client in clients:
                client.execute_command("ACL", "SETUSER", "default", "-evalsha")
            eventually(lambda: "upkeep failed" in caplog.text)
            expiry = claim.expires
        finally:
            for client in clients:
                client.execute_command("ACL", "SETUSER", "default", "+evalsha")
        eventually(lambda: claim.expires > expiry)
        assert not is_free("a")
    assert not held.lost


@with_redlock_too
def test_renewal_resets_the_lease_and_never_adds_to_it(store):
    store.configure(LEASE=600)
    with lock("a") as held:
        for server in store.servers:
            server.client().pexpire(key_of("a"), 60_000)
        for _ in range(3):
            get_backend().renew(list(held._acquisition.claims.values()))
        left = max(server.client().pttl(key_of("a")) for server in store.servers)
        assert 60_000 < left <= 600_000


@with_redlock_too
def test_a_socket_timeout_does_not_cut_a_wait_short(store):
    store.configure(OPTIONS={"socket_timeout": 0.05})
    started = time.monotonic()
    with lock("a").acquire(), pytest.raises(LockTimeout):
        lock("a", timeout=0.4).acquire()
    assert time.monotonic() - started >= 0.4


@with_redlock_too
def test_a_waiter_is_woken_and_does_not_poll(store, proxies):
    with lock("a").acquire():
        waiter = in_thread(lock("a").acquire)
        await_waiters("a")
        before = proxies[0].requests
        assert not futures.wait([waiter], 0.3).done
        assert proxies[0].requests - before < 10
    waiter.result(10).release()


@with_redlock_too
def test_when_the_task_that_listens_for_all_leaves_the_next_takes_over(store):
    async def wait_for(name):
        task = asyncio.create_task(lock(name).aacquire())
        await asyncio.to_thread(await_waiters, name)
        return task

    async def main():
        listener, other = await wait_for("a"), await wait_for("b")
        listener.cancel()
        await asyncio.wait([listener])
        await held.arelease()
        await (await asyncio.wait_for(other, 10)).arelease()

    store.configure(LEASE=600)
    with lock("a").acquire(), lock("b").acquire() as held:
        asyncio.run(main())


@with_redlock_too
def test_a_thousand_names_go_in_one_batch(store, proxies):
    assert is_free("warm")
    before = proxies[0].requests
    with lock(*map(str, range(1000))):
        pass
    assert proxies[0].requests - before < 100


def test_a_waiter_survives_a_spare_connection_that_the_server_closed(store):
    def wait_once():
        with lock("a").acquire():
            waiter = in_thread(lock("a").acquire)
            await_waiters("a")
            (first,) = listed("a", "waiting")
            assert client.pubsub_channels()
        with waiter.result(10):
            assert listed("a", "held")[0].id == first.id, "it lost its place"

    client = store.server.client()
    wait_once()
    client.client_kill_filter(user="default", skipme=True)
    wait_once()


def test_a_crowd_of_waiters_does_not_leave_its_connections_open(store):
    def take_a_turn():
        lock("a").acquire().release()

    def clients():
        return client.info("clients")

    store.configure(LEASE=600, TIMEOUT=60)
    client = store.server.client()
    before = clients()["connected_clients"]
    with lock("leader"):  # The process never rests.
        with lock("a"):
            waiters = [in_thread(take_a_turn) for _ in range(99)]
            await_waiters("a", 99)
        for waiter in waiters:
            waiter.result(60)
        eventually(lambda: clients()["connected_clients"] <= before + 2 * 16)


def test_a_waiter_that_gave_up_does_not_prolong_a_dead_holder(store, spawn):
    store.configure(LEASE=60)
    holder = spawn(hold, "a")
    holder.result()
    holder.kill()
    store.configure(LEASE=600)
    assert not is_free("a", shared=True)
    assert 0 < store.server.client().pttl(key_of("a")) <= 60_000
    with pytest.raises(LockTimeout):
        lock("a", timeout=0.05).acquire()
    assert store.server.client().pttl(key_of("a")) <= 60_000


def test_an_evicted_queue_lets_no_waiter_in(store):
    store.configure(LEASE=6)
    with lock("a").acquire():
        waiter = in_thread(lock("a").acquire)
        await_waiters("a")
        assert store.server.client().delete(key_of("a", b"Q"))
        eventually(lambda: waiter.done() or listed("a", "waiting"))
        assert not waiter.done()
    waiter.result(10).release()


def test_evicted_leases_let_waiters_in_one_at_a_time(store):
    store.configure(LEASE=6)
    held = lock("a").acquire()
    waiters = [in_thread(lock("a").acquire) for _ in range(3)]
    await_waiters("a", 3)
    assert store.server.client().delete(key_of("a", b"E"))
    get_backend().renew([held._acquisition.claims["a"]])
    assert held.lost
    held.release()
    while waiters:
        await_waiters("a", len(waiters) - 1)
        (inside,) = eventually(lambda: [waiter for waiter in waiters if waiter.done()])
        waiters.remove(inside)
        inside.result().release()


def test_a_holder_that_the_server_has_as_a_waiter_again_is_lost(store):
    store.configure(LEASE=600)
    client = store.server.client()
    keys = [key_of("a", ending) for ending in (b"L", b"Q", b"E", b"N")]
    with lock("a"):
        waiter = in_thread(lock("a").acquire)
        await_waiters("a")
        replica = {key: client.dump(key) for key in keys}
    with pytest.raises(LockLost), waiter.result(10) as held:
        for key, value in replica.items():  # As if it was promoted without the grant.
            client.restore(key, 600_000, value, replace=True)
        get_backend().renew([held._acquisition.claims["a"]])


def test_a_token_outruns_a_clock_that_was_set_back(store):
    with lock("a") as held:
        future = held.token + 3600 * 10**6
    store.server.client().set(f"distlock:{store.prefix}:token", future)
    with lock("a") as held:
        assert held.token == future + 1


def test_the_refusal_that_redis_6_gives_to_set_nx_get_names_the_version(store):
    # Later versions answer this clash of options in the same words.
    with pytest.raises(BackendUnavailable, match=r"Redis 7\.0 or later"):
        get_backend().call([b"SET a 1 NX XX\r\n"], 1)


@pytest.mark.stores("redis", "redlock", "redis-sentinel", "redis-cluster")
def test_a_frozen_store_is_unavailable_once_the_timeout_is_over(store):
    assert is_free("warm")
    backend = get_backend()
    usual, backend.io_timeout = backend.io_timeout, 600  # Only the timeout can end it.
    with store.server.frozen():
        with pytest.raises(BackendUnavailable, match=r"imed out|Timeout"):
            lock("a", timeout=1).acquire()
    backend.io_timeout = usual
    eventually(lambda: is_free("a"))
