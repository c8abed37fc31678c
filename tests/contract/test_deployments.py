"""Asyncio, fork, gevent, outages and leftovers, on every store."""

import asyncio
import os
import subprocess
import sys
import threading

import psutil
import pytest

from django_distlock import BackendUnavailable, LockLost, LockTimeout, held_locks, lock
from django_distlock.locks import get_backend
from django_distlock.utils import process
from tests.support.locks import await_waiters, hold, in_thread, is_free
from tests.support.programs import started
from tests.support.servers import eventually
from tests.support.stores import STORES

with_a_server = pytest.mark.stores(
    *(name for name, store in STORES.items() if store.server and store.whole_contract)
)


def test_tasks_take_turns_and_own_their_locks(store):
    inside = []

    @lock("a")
    async def work():
        inside.append(1)
        async with lock("a", timeout=0):
            await asyncio.sleep(0)
        with pytest.raises(LockTimeout, match="same process"):
            await asyncio.create_task(enter())
        assert inside.pop() == 1
        assert not inside

    async def enter():
        async with lock("a", timeout=0):
            pass

    async def main():
        await asyncio.gather(*(work() for _ in range(10)))
        held = await lock("a").aacquire()
        assert await held.atoken() == held.token
        assert await lock("a").atry_acquire() is None
        await held.arelease()

    asyncio.run(main())
    assert is_free("a")


def test_cancelling_at_any_point_leaves_nothing_held_or_queued(store):
    async def enter():
        async with lock("a"):
            await asyncio.sleep(0)

    async def cancel_after(seconds):
        task = asyncio.create_task(enter())
        await asyncio.sleep(seconds)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or not task.exception()

    async def main():
        for step in range(25):
            await cancel_after(step**2 / 100_000)
            assert is_free("a")
            async with lock("a"):
                await cancel_after(step**2 / 50_000)
            assert is_free("a")

    asyncio.run(main())


def test_a_task_that_is_cancelled_on_every_turn_leaves_nothing(store):
    async def enter():
        async with lock("a"):
            await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(enter())
        await asyncio.sleep(0)
        while task.cancel():
            await asyncio.sleep(0)

    store.configure(LEASE=600)
    asyncio.run(main())
    assert is_free("b")
    eventually(lambda: is_free("a") and not held_locks())


def test_a_forked_child_neither_has_nor_frees_its_parents_lock(spawn):
    def fork_while_holding():
        with lock("a") as held:
            if (child := os.fork()) == 0:
                verdict = held.lost and not is_free("a") and is_free("b")
            else:
                assert os.waitpid(child, 0)[1] == 0
                yield
        if child == 0:
            os._exit(0 if verdict else 1)

    parent = spawn(fork_while_holding)
    parent.result()
    assert not is_free("a")
    parent.step()
    assert is_free("a")


@pytest.mark.slow
def test_a_child_notices_a_fork_that_ran_no_hooks(launch):
    program = launch("tests.contract.forks", stdout=subprocess.PIPE)
    assert program.communicate(timeout=100)[0] == "[]\n"


def test_copies_of_one_memory_snapshot_take_turns(spawn):
    def restored(identity):
        process._identity = identity
        process._settled_pid = os.getpid()
        held = lock("a").try_acquire()
        yield held is not None
        with held or lock("a"):
            yield

    first = spawn(restored, process.identity())
    assert first.result()
    second = spawn(restored, process.identity())
    assert not second.result()
    second.resume()
    await_waiters("a")
    first.step()
    assert not second.has_result()
    first.step()
    second.result()
    assert not is_free("a")


GEVENT = """
import django, threading
django.setup()
from django.utils.module_loading import import_string
from django_distlock import lock
from django_distlock.locks import runtime
import_string(django.conf.settings.DISTLOCK["default"]["BACKEND"])
from gevent import joinall, monkey, sleep, spawn
monkey.patch_all(ssl=False)  # After the imports, as gunicorn --preload does.

def add():
    for _ in range(3):
        with lock("a"):
            seen = total[0]
            sleep(0.001)
            total[0] = seen + 1

total = [0]
joinall([spawn(add) for _ in range(30)], raise_error=True)
# Here the lock's own method is the bottom of the greenlet's stack.
spawn(lock("a").acquire).get().release()
# An exit joins this thread, and must not have to wait for a timeout.
(renewer,) = [each for each in threading.enumerate() if "renewer" in each.name]
runtime.close()
assert not renewer.is_alive()
print(total[0])
"""


@pytest.mark.slow
def test_greenlets_exclude_each_other(store):
    with started([sys.executable, "-c", GEVENT], stdout=subprocess.PIPE) as program:
        assert program.communicate(timeout=100)[0] == "90\n"
        assert program.returncode == 0


@with_a_server
@pytest.mark.parametrize("fault", ["down", "frozen"])
def test_an_outage_is_never_busy_and_is_survived(store, fault):
    store.configure(LEASE=3)
    with lock("a") as held:
        token = held.token
    with getattr(store.server, fault)():
        for attempt in lock("b", timeout=0.5).acquire, lock("b").try_acquire:
            with pytest.raises(BackendUnavailable, match="'default'"):
                in_thread(attempt).result(15)
    eventually(lambda: answers("a"), 30)
    with lock("a", "b") as held:
        assert held.token > token


@with_a_server
def test_a_stall_shorter_than_the_lease_costs_no_lock(store, spawn):
    store.configure(LEASE=30)
    with lock("a") as held:
        with store.server.frozen(), pytest.raises(BackendUnavailable):
            lock("unrelated").try_acquire()
        assert not eventually(lambda: [spawn(answers, "a").result()])[0]
        assert held.token
    eventually(lambda: answers("unrelated"), 40)


def answers(name):
    try:
        return is_free(name)
    except BackendUnavailable:
        return False


@with_a_server
def test_a_silent_store_costs_the_holder_its_lock_and_a_waiter_is_told(store, spawn):
    store.configure(LEASE=2)
    with pytest.raises(LockLost), lock("a") as held:
        waiter = spawn(hold, "a", {"timeout": 3})
        await_waiters("a")
        with store.server.frozen():
            eventually(lambda: held.lost)
            with pytest.raises(BackendUnavailable):
                waiter.result()
    eventually(lambda: answers("a"), 30)


@with_a_server
def test_a_waiter_outlasts_a_restart(store, spawn):
    def wait_until_answered():
        # A listing can show the waiter before the store's answer has reached it.
        def wait(claim):
            answered.set()
            return real_wait(claim)

        backend, answered = get_backend(), threading.Event()
        real_wait, backend.wait = backend.wait, wait
        entered = in_thread(lock("a", timeout=60).acquire)
        assert answered.wait(60)
        yield
        with entered.result(60):
            yield

    store.configure(LEASE=2)
    holder = spawn(hold, "a")
    holder.result()
    waiter = spawn(wait_until_answered)
    waiter.result()
    await_waiters("a")
    with store.server.down():
        holder.kill()
    waiter.step()
    assert not eventually(lambda: [answers("a")])[0]


def test_many_names_leave_nothing_behind(store):
    def usage():
        return store.size(), threading.active_count(), psutil.Process().num_fds()

    def churn(batches):
        for batch in batches:
            with lock(*(f"{batch}:{n}" for n in range(500))):
                pass
            for mode in {}, {"limit": 2}:
                with lock(str(batch), **mode) as held:
                    assert held.token

    churn(range(2))
    before = usage()
    churn(range(2, 22))
    eventually(
        lambda: all(now <= then + 8 for now, then in zip(usage(), before, strict=True))
    )
    assert not held_locks()
