"""Hand-overs: to waiters that die, across shards, and without pub/sub."""

import asyncio
import time
from datetime import datetime, timedelta, timezone

import pytest

from django_distlock import held_locks, lock
from django_distlock.locks import get_backend
from tests.support.locks import await_waiters, hold, in_thread, is_free, listed
from tests.support.servers import eventually
from tests.support.stores.redis import key_of, leftovers
from tests.support.stores.redis_groups import ask
from tests.support.stores.redis_shards import keys_of, shard_of

pytest.importorskip("redis")
pytestmark = pytest.mark.stores("redis")
with_redlock_too = pytest.mark.stores("redis", "redlock")
everywhere = pytest.mark.stores(
    "redis", "redlock", "redis-sentinel", "redis-cluster", "redis-sharded"
)
#: Behind the proxy, a script sees the first name's subscribers but not the second's.
NAMES = "a", "b"


@pytest.fixture(autouse=True)
def long_lease(store):
    """Whoever waits for a lease, or for a quarter of one, fails the test."""
    store.configure(LEASE=600)


@pytest.fixture
def without_channels(store):
    for server in store.servers:
        ask(server, "ACL", "SETUSER", "default", "resetchannels")
    yield
    for server in store.servers:
        ask(server, "ACL", "SETUSER", "default", "allchannels")


def crowd_in(names):
    """For a peer: wait for each name, on threads and in tasks."""

    async def in_tasks():
        await asyncio.gather(*(lock(name).aacquire() for name in names * 10))

    for name in names * 3:
        in_thread(lock(name).acquire)
    asyncio.run(in_tasks())


def channels(store):
    pattern = f"distlock:{store.prefix}:*"
    return {c for s in store.servers for c in ask(s, "PUBSUB", "CHANNELS", pattern)}


def kill_a_crowd_ahead(store, spawn):
    with lock(*NAMES).acquire():
        crowd = spawn(crowd_in, NAMES)
        for name in NAMES:
            await_waiters(name, 13)
        of_the_crowd = channels(store)
        survivors = [in_thread(lock(name).acquire) for name in NAMES]
        for name in NAMES:
            await_waiters(name, 14)
        crowd.kill()
        # Until the server has seen them go, it may hand them the lock for a lease.
        eventually(lambda: not of_the_crowd & channels(store))
    for survivor in survivors:
        survivor.result(10).release()
    assert not held_locks()


@everywhere
def test_killed_waiters_are_passed_over(store, spawn):
    kill_a_crowd_ahead(store, spawn)


@with_redlock_too
def test_killed_waiters_are_passed_over_without_pub_sub(store, spawn, without_channels):
    kill_a_crowd_ahead(store, spawn)


@with_redlock_too
def test_a_killed_writer_in_the_queue_does_not_keep_readers_out(spawn):
    with lock("a", shared=True).acquire():
        writer = spawn(hold, "a")
        await_waiters("a")
        assert not is_free("a", shared=True)
        writer.kill()
        eventually(lambda: is_free("a", shared=True))


@with_redlock_too
def test_a_waiter_that_is_stalled_keeps_its_place_and_its_whole_lease(store, spawn):
    with lock("a").acquire():
        stalled = spawn(hold, "a")
        await_waiters("a")
        stalled.freeze()
    assert not is_free("a")
    assert max(s.client().pttl(key_of("a")) for s in store.servers) > 500_000
    stalled.thaw()
    assert stalled.result()


@with_redlock_too
def test_a_waiter_that_polled_holds_for_a_whole_lease(store, without_channels):
    assert {m.id for m in get_backend().check(connect=True)} == {"distlock.W024"}
    with lock("a").acquire():
        waiter = in_thread(lock("a").acquire)
        await_waiters("a")
    with waiter.result(10):
        assert max(s.client().pttl(key_of("a")) for s in store.servers) > 500_000


@everywhere
def test_the_second_in_the_queue_is_told_of_its_turn(store):
    for name in NAMES:
        with lock(name).acquire():
            waiters = []
            for count in 1, 2:  # Only the first asks again before minutes are over.
                waiters.append(in_thread(lock(name).acquire))
                await_waiters(name, count)
        for waiter in waiters:
            waiter.result(10).release()


@pytest.mark.stores("redis-sharded")
def test_tokens_and_hand_overs_work_on_each_shard(store):
    assert [shard_of(key_of(name)) for name in NAMES] == [0, 1]
    tokens = []
    for name in NAMES * 2:
        with lock(name) as held:
            tokens.append(held.token)
            waiter = in_thread(lock(name).acquire)
            await_waiters(name)
        with waiter.result(10) as held:
            tokens.append(held.token)
    assert tokens == sorted(set(tokens))
    assert leftovers(store) == {f"distlock:{store.prefix}:token".encode()}


def test_a_script_touches_only_keys_that_it_declares(store):
    client = store.server.client()
    with client.monitor() as monitor:
        for mode in {}, {"shared": True}, {"limit": 2}:
            with lock("a", **mode).acquire() as held:
                waiter = in_thread(lock("a").acquire)
                await_waiters("a")
                get_backend().renew(list(held._acquisition.claims.values()))
                assert held.token
            waiter.result(10).release()
        client.echo("end")
        touched = 0
        while (seen := monitor.next_command())["command"] != "ECHO end":
            words = seen["command"].encode().split(b" ")
            if seen["client_type"] != "lua":
                declared = set(keys_of(words))
            elif words[0] not in {b"PUBLISH", b"PUBSUB", b"TIME", b"HSET"}:
                assert {w for w in words if w.startswith(b"distlock:")} <= declared
                touched += 1
            elif words[0] == b"HSET":  # Its values may be channels.
                assert words[1] in declared
    assert touched > 100


@with_redlock_too
def test_a_holder_is_listed_with_the_time_at_which_it_got_the_lock(store):
    with lock("a").acquire():
        (first,) = listed("a", "held")
        assert abs(first.held_since - first.since) < timedelta(seconds=5)
        waiter = in_thread(lock("a").acquire)
        await_waiters("a")
        assert listed("a", "waiting")[0].held_since is None
        time.sleep(0.002)  # The server counts whole milliseconds.
        released_at = datetime.now(timezone.utc) - timedelta(milliseconds=1)
    with waiter.result(10):
        (second,) = listed("a", "held")
        assert second.since < released_at <= second.held_since
        assert second.held_since <= datetime.now(timezone.utc)


@with_redlock_too
@pytest.mark.parametrize("company", [False, True])
def test_a_free_name_is_listed_as_held_from_when_its_caller_got_it(store, company):
    with lock("a").acquire():
        waiter = in_thread(lock("a", "b").acquire)
        await_waiters("a")
        time.sleep(0.1)  # A wait that is long enough to be shown.
        released_at = datetime.now(timezone.utc) - timedelta(milliseconds=20)
    with waiter.result(10):
        assert not (company and is_free("b", shared=True))
        eventually(lambda: listed("b", "held")[0].held_since >= released_at)
        assert not is_free("b")
