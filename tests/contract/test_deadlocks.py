"""One member of a cycle of waits gets ``Deadlock``, and the others go on."""

import asyncio
import math
import pickle
import threading
from contextlib import nullcontext

import pytest
from django.db import transaction

from django_distlock import Deadlock, LockTimeout, atomic_lock, lock
from django_distlock.locks import deadlocks
from tests.app.models import Tally
from tests.support.locks import await_waiters, in_thread, is_free

FOREVER = {"timeout": None}


def cross(first, second, form=lock, around=nullcontext):
    """For a peer: hold one lock, and on the next step wait for another."""
    (name, backend), (other, other_backend) = first, second
    try:
        with around(), form(name, backend=backend):
            yield
            with form(other, backend=other_backend, **FOREVER):
                return "through"
    except Deadlock as error:
        return error


def outcomes(peers):
    for peer in peers:
        peer.result()
    for peer in peers:
        peer.resume()
    found = [peer.result() for peer in peers]
    (error,) = [outcome for outcome in found if outcome != "through"]
    return error


def ring(names, backends=("default",) * 3):
    locks = list(zip(names, backends, strict=False))
    return zip(locks, locks[1:] + locks[:1], strict=True)


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_a_cycle_of_processes(spawn, names):
    peers = [spawn(cross, *pair) for pair in ring(names)]
    error = outcomes(peers)
    assert all(repr(name) in str(error) for name in names)
    assert {record.pid for record in error.cycle} == {peer.pid for peer in peers}
    assert pickle.loads(pickle.dumps(error)).cycle == error.cycle
    assert all(map(is_free, names))


@pytest.mark.stores("postgresql", "pgbouncer", "mysql", "redis")
def test_a_cycle_of_transactions(spawn):
    error = outcomes([spawn(cross, *pair, atomic_lock) for pair in ring("ab")])
    assert error.name in "ab"


@pytest.mark.stores("redis", "redis+mysql")
@pytest.mark.parametrize("form", [lock, atomic_lock])
def test_a_cycle_across_two_stores(settings, spawn, form):
    prefix = {"KEY_PREFIX": settings.DISTLOCK["default"]["KEY_PREFIX"]}
    settings.DISTLOCK = settings.DISTLOCK | {"database": prefix}
    pairs = ring("ab", ["default", "database"])
    error = outcomes([spawn(cross, *pair, form) for pair in pairs])
    assert {record.backend for record in error.cycle} == {"default", "database"}


@pytest.mark.stores("locmem", "postgresql", "redis")
def test_a_cycle_of_tasks(store):
    async def one(first, second, ready, other_ready):
        async with lock(first):
            ready.set()
            await other_ready.wait()
            async with lock(second, **FOREVER):
                return "through"

    async def main():
        a, b = asyncio.Event(), asyncio.Event()
        tasks = one("a", "b", a, b), one("b", "a", b, a)
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert {type(outcome) for outcome in asyncio.run(main())} == {str, Deadlock}


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("mode", ["DEFERRED", "IMMEDIATE"])
@pytest.mark.parametrize("reads_first", [False, True])
def test_a_cycle_through_sqlites_write_lock(store, spawn, mode, reads_first):
    def lock_then_write():
        deadlocks.SUSPECT_AFTER = math.inf  # It must not be left to the slow search.
        with pytest.raises(Deadlock, match="write lock.*'a'"), lock("a", **FOREVER):
            if reads_first:
                Tally.objects.count()
            yield
            with transaction.atomic():
                Tally.objects.create()

    def write_then_lock():
        with transaction.atomic():
            Tally.objects.create()
            with lock("a", **FOREVER):
                return "through"

    store.configure({"OPTIONS": {"transaction_mode": mode}})
    first = spawn(lock_then_write)
    first.result()
    second = spawn(write_then_lock)
    await_waiters("a")
    first.step()
    assert second.result() == "through"


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("writes", [False, True])
def test_a_block_gets_out_of_that_cycle_if_it_only_reads(store, writes):
    def write_then_lock():
        with transaction.atomic():
            Tally.objects.create()
            with lock("a", **FOREVER):
                return "through"

    before = Tally.objects.count()
    with lock("a", **FOREVER):
        other = in_thread(write_then_lock)
        await_waiters("a")
        assert Tally.objects.count() == before
        if writes:
            with pytest.raises(Deadlock, match="write lock") as raised:
                Tally.objects.create()
            assert len(raised.value.cycle) == 2
    assert other.result(20) == "through"


@pytest.mark.stores("locmem", "postgresql", "redis")
def test_a_long_chain_of_waits_is_no_deadlock(store):
    def middle():
        with lock("b"):
            has_b.set()
            with lock("a", timeout=2.5):
                pass

    has_b = threading.Event()
    with lock("a").acquire():
        chain = in_thread(middle)
        assert has_b.wait(20)
        last = in_thread(lock("c", **FOREVER)(lock("b", **FOREVER)(lambda: "through")))
        # Nor is a wait for one's own handle, which another thread could release.
        with lock("d"), pytest.raises(LockTimeout), lock("a", timeout=2):
            pass
        with pytest.raises(LockTimeout):
            chain.result(20)
    assert last.result(20) == "through"
