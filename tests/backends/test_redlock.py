"""RedlockBackend: majorities, split votes, and servers that fail one at a time."""

import asyncio
import threading
import time
import timeit
from concurrent import futures

import psutil
import pytest
from django.core.exceptions import ImproperlyConfigured

from django_distlock import BackendUnavailable, LockLost, held_locks, lock
from django_distlock.locks import get_backend
from tests.support.locks import await_waiters, in_thread, is_free
from tests.support.proxy import Proxy
from tests.support.servers import HOST, eventually, free_port, running
from tests.support.stores.proxied import proxied
from tests.support.stores.redis import key_of, leftovers
from tests.support.stores.redis_groups import Independent, ask, url

pytest.importorskip("redis")
pytestmark = pytest.mark.stores("redlock")
each_fault = pytest.mark.parametrize("fault", ["down", "frozen"])


def votes(store, name):
    return [ask(server, "EXISTS", key_of(name)) for server in store.servers]


@pytest.fixture
def blind_to(store, settings):
    """Add an alias for each server that reaches only the two others."""
    for n in range(3):
        ports = [server.port for server in store.servers]
        ports[n] = free_port()
        entry = store.entry(KEY_PREFIX=store.prefix, **store.settings_through(ports))
        settings.DISTLOCK = settings.DISTLOCK | {f"blind{n}": entry}
    return [f"blind{n}" for n in range(3)]


def fastest_try():
    return min(timeit.repeat(lambda: is_free("b"), number=1, repeat=20))


@each_fault
def test_one_failed_server_neither_stops_nor_slows_it(store, fault):
    from django_distlock.backends.redlock.quorum import GRACE_IF_AGREED

    more_than_a_socket_takes = [f"{n:01000}" for n in range(1000)]
    # Whoever waits for that server, or is not woken, waits for minutes.
    store.configure(LEASE=600, TIMEOUT=None)
    get_backend().io_timeout = 600
    with lock("a").acquire() as held:
        waiter = in_thread(lock("a").acquire)
        await_waiters("a")
        with getattr(store.servers[0], fault)():
            assert fastest_try() < GRACE_IF_AGREED
            assert held.token
            held.release()
            with waiter.result(10):
                assert not is_free("a")
            lock(*more_than_a_socket_takes).acquire().release()
            eventually(lambda: is_free("b") and get_backend().voters[0].fault)
            assert fastest_try() < GRACE_IF_AGREED


@each_fault
def test_a_process_can_start_while_a_server_has_failed(store, fault):
    get_backend().io_timeout = 600
    with getattr(store.servers[0], fault)():
        in_thread(lock("a", timeout=None).acquire).result(10).release()


@each_fault
def test_two_failed_servers_are_an_outage_and_never_busy(store, fault):
    held = lock("busy").acquire()
    first, second, _ = store.servers
    with getattr(first, fault)(), getattr(second, fault)():
        with pytest.raises(BackendUnavailable, match="1 of 3 servers") as caught:
            lock("busy", "free").try_acquire()
        assert f"{second.url}: " in str(caught.value)
    held.release()
    eventually(lambda: not leftovers(store))
    assert is_free("busy")


def test_a_waiter_whose_connections_are_all_cut_is_still_served_soon(store):
    store.configure(LEASE=600)
    with lock("a").acquire():
        waiter = in_thread(lock("a").acquire)
        for server in store.servers:
            eventually(lambda s=server: "cmd=subscribe" in ask(s, "CLIENT", "LIST"))
        for server in store.servers:
            ask(server, "CLIENT", "KILL", "USER", "default")
    waiter.result(10).release()


def test_five_servers_spare_two(store):
    servers = running(Independent, 5).servers
    store.configure(LOCATION=" , ".join(server.url for server in servers))
    with servers[0].down(), servers[3].down():
        with lock("a").acquire():
            assert not is_free("a")
        with servers[4].down(), pytest.raises(BackendUnavailable, match="3 must"):
            lock("a").try_acquire()


def test_a_server_that_was_silent_gets_the_release_that_it_missed(store):
    store.configure(LEASE=600)
    held = lock("a").acquire()
    eventually(lambda: votes(store, "a") == [1, 1, 1])
    with store.servers[0].frozen():
        eventually(lambda: is_free("b") and get_backend().voters[0].fault)
        held.release()
    eventually(lambda: not leftovers(store))


def test_a_holder_outlives_a_restart_of_each_server_in_turn(store):
    def has_all_votes_after_a_renewal():
        get_backend().renew(list(held._acquisition.claims.values()))
        return votes(store, "a") == [1, 1, 1]

    with lock("a") as held:
        for server in store.servers:
            with server.down():
                pass
            eventually(has_all_votes_after_a_renewal)
        assert not is_free("a")


def test_a_vote_that_is_asked_for_as_the_holder_leaves_is_given_back(store):
    def release_before_the_request(commands, io_timeout):
        if any(b"claim" in batch[-1] for batch in commands.values()):
            held.release()
        return ask_each(commands, io_timeout)

    store.configure(LEASE=600)
    backend, held = get_backend(), lock("a").acquire()
    claim = held._acquisition.claims["a"]
    eventually(lambda: votes(store, "a") == [1, 1, 1])
    ask(store.servers[0], "DEL", key_of("a"))
    ask_each, backend._ask_each = backend._ask_each, release_before_the_request
    eventually(lambda: backend.renew([claim]) or claim.closed)
    eventually(lambda: not leftovers(store))


def test_a_lock_is_lost_with_its_majority_and_not_before(store):
    with pytest.raises(LockLost), lock("a") as held:
        claims = list(held._acquisition.claims.values())
        for count, lost in (1, False), (2, True):
            eventually(lambda: votes(store, "a") == [1, 1, 1])
            for server in store.servers[:count]:
                ask(server, "FLUSHALL")
            get_backend().renew(claims)
            assert held.lost == lost


def test_time_spent_asking_comes_off_the_lease(store):
    with proxied(store, LEASE=100) as proxies:
        assert is_free("warm")
        for proxy in proxies:
            proxy.delay = 0.3
        with lock("a") as held:
            assert held._acquisition.claims["a"].expires < time.monotonic() + 99 - 0.3


def test_distant_servers_are_reached_though_connecting_is_slow(store):
    with proxied(store) as proxies:
        for proxy in proxies:
            proxy.delay = 0.12
        lock("a").acquire().release()


def test_a_semaphore_holds_its_limit_where_votes_would_admit_more(store, blind_to):
    # Each server sees two of the three, which is within the limit.
    first, second, third = (lock("a", limit=2, backend=alias) for alias in blind_to)
    with first.acquire(), second.acquire() as leaving:
        assert third.try_acquire() is None
        waiter = in_thread(third.acquire)
        assert not futures.wait([waiter], 0.2).done
        leaving.release()
        waiter.result(10).release()


def test_a_writer_and_readers_exclude_each_other_on_any_majority(store, blind_to):
    with lock("a", shared=True, backend=blind_to[0]).acquire():
        assert is_free("a", shared=True, backend=blind_to[1])
        assert not is_free("a", backend=blind_to[1])
    with lock("a", backend=blind_to[0]).acquire():
        assert not is_free("a", shared=True, backend=blind_to[1])


def test_tokens_rise_from_one_majority_to_another(store, blind_to):
    future = time.time_ns() // 1000 + 3600 * 10**6  # One server's clock is ahead.
    ask(store.servers[0], "SET", f"distlock:{store.prefix}:token", future)
    with lock("a", backend=blind_to[2]) as held:
        token = held.token
    with lock("a", backend=blind_to[0]) as held:
        assert held.token > token > future


def test_waiters_that_split_the_votes_all_get_their_turn(store):
    store.configure(LEASE=600)
    with lock("a").acquire():
        waiters = []
        for n in range(3):
            waiters.append(in_thread(lambda: lock("a", timeout=10).acquire().release()))
            await_waiters("a", n + 1)
        # As if each had reached another server just before the release.
        queue = key_of("a", b"Q")
        for n, server in enumerate(store.servers):
            eventually(lambda s=server: ask(s, "ZCARD", queue) == 3)
            (chosen,) = ask(server, "ZRANGE", queue, n, n)
            ask(server, "ZADD", queue, 0, chosen)
    for waiter in waiters:
        waiter.result(20)
    eventually(lambda: not leftovers(store))


@pytest.mark.parametrize("limit", [1, 3])
def test_contenders_on_different_majorities_keep_to_the_limit(store, blind_to, limit):
    room = threading.Semaphore(limit)

    def work(alias):
        for _ in range(20):
            with lock("a", limit=limit, backend=alias):
                assert room.acquire(blocking=False)
                get_backend(alias).ping()  # Some I/O, during which the others run.
                room.release()

    for worker in [in_thread(work, alias) for alias in [*blind_to, "default"] * 2]:
        worker.result(60)


def test_a_remnant_on_one_server_is_not_listed_and_blocks_nobody(store):
    with lock("a"):
        eventually(lambda: votes(store, "a") == [1, 1, 1])
        note = store.servers[0].client().get(key_of("a"))
    eventually(lambda: votes(store, "a") == [0, 0, 0])
    ask(store.servers[0], "SET", key_of("a"), note, "EX", 60)
    eventually(lambda: not held_locks())
    assert is_free("a")


def test_five_thousand_locks_are_renewed_on_few_threads_and_connections(store):
    async def main():
        calls = (lock(*(f"{n}:{m}" for m in range(100))) for n in range(50))
        return await asyncio.gather(*(call.aacquire() for call in calls))

    store.configure(LEASE=6)
    before = threading.active_count(), psutil.Process().num_fds()
    handles = asyncio.run(main())
    taken = time.monotonic()
    claims = [claim for held in handles for claim in held._acquisition.claims.values()]
    eventually(lambda: all(claim.confirmed > taken for claim in claims))
    assert threading.active_count() <= before[0] + 5
    assert psutil.Process().num_fds() <= before[1] + 20
    for held in handles:
        held.release()
        assert not held.lost


@pytest.mark.parametrize(
    ("location", "problem"),
    [
        (None, "three or five"),
        ([url(1), url(2)], "three or five"),
        ([url(1), url(2), f"redis://:s3cret@{HOST}:1/5"], "same server"),
        (f"{url(1)},{url(2)},redis://LOCALHOST:2", "same server"),
        ([url(1), url(2), f"{HOST}:3"], "not a URL"),
    ],
)
def test_a_bad_list_of_servers_is_refused(store, location, problem):
    store.configure(LOCATION=location)
    with pytest.raises(ImproperlyConfigured, match=problem) as caught:
        get_backend()
    assert "s3cret" not in str(caught.value)


def test_one_server_at_two_addresses_is_refused(store):
    first, second, _ = (server.port for server in store.servers)
    with Proxy(first) as twin:
        store.configure(**store.settings_through([first, second, twin.port]))
        with pytest.raises(ImproperlyConfigured, match="same server"):
            lock("a").acquire()
