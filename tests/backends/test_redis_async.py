"""``atake()`` and ``arelease()``: the event loop's own I/O, and its worker's."""

import asyncio
import gc
import itertools
import math
import time
from contextlib import contextmanager
from contextvars import Context
from unittest import mock

import pytest

from django_distlock import BackendUnavailable, LockLost, lock
from django_distlock.backends.claims import Caller, Claim
from django_distlock.locks import get_backend
from django_distlock.utils.background import MAX_WORKERS
from django_distlock.utils.clock import monotonic
from tests.support.locks import await_waiters, in_thread, is_free
from tests.support.servers import eventually
from tests.support.stores.proxied import proxied
from tests.support.stores.redis import key_of, leftovers
from tests.support.stores.redis_groups import ask

pytest.importorskip("redis")
pytestmark = pytest.mark.stores("redis")
everywhere = pytest.mark.stores("redis", "redis-sentinel", "redis-cluster")


@pytest.fixture
def proxy(store):
    with proxied(store, LEASE=600) as (proxy,):
        assert is_free("warm")
        yield proxy


async def take(*names, timeout=60):
    """Ask the backend itself, since the core would retry and clean up."""
    caller = Caller(None, 0, "", "", monotonic(), time.time_ns(), Context(), math.inf)
    claims = [Claim(name, False, 1, caller.asked + timeout, caller) for name in names]
    await get_backend().atake(claims)
    return claims


async def take_and_release(*names):
    claims = await take(*names)
    assert all(claim.granted for claim in claims)
    assert not await get_backend().arelease(claims)


async def until(condition):
    await asyncio.to_thread(eventually, condition)


@contextmanager
def on_the_loop_alone():
    with mock.patch.object(get_backend().workers, "call", side_effect=AssertionError):
        yield


def connections_received(store):
    return store.server.client().info("stats")["total_connections_received"]


@everywhere
def test_tasks_need_no_thread_and_each_gets_its_own_answer(store):
    async def main():
        claims = await asyncio.gather(*map(take, names))
        await asyncio.gather(*(get_backend().arelease(c) for c in claims if c[0].state))
        return [claim.granted for (claim,) in claims]

    names = [str(n) for n in range(300)]
    # Not with lock(), whose renewal thread could be using the one idle connection.
    asyncio.run(take(*names[::3]))
    with on_the_loop_alone():
        assert asyncio.run(main()) == [n % 3 > 0 for n in range(300)]
    assert is_free("1")


def test_a_free_lock_needs_no_thread(store):
    async def main():
        async with lock("a"):
            assert leftovers(store)

    assert is_free("warm")
    with on_the_loop_alone():
        asyncio.run(main())
    assert not leftovers(store)


def test_a_release_on_the_loop_hands_over_and_reports_a_loss(store):
    async def main():
        claims = await take("a")
        waiter = in_thread(lock("a").acquire)
        await asyncio.to_thread(await_waiters, "a")
        assert not await get_backend().arelease(claims)
        waiter.result(10).release()
        assert await get_backend().arelease(claims) == claims

    asyncio.run(main())


def test_names_after_a_busy_one_leave_no_trace(store):
    with lock("b"):
        claims = asyncio.run(take("a", "b", "c"))
        assert [claim.granted for claim in claims] == [True, False, False]
        assert leftovers(store) == {key_of("a"), key_of("b")}


def test_more_than_a_socket_takes_is_sent_as_the_server_reads(proxy):
    async def main():
        proxy.requests_flow.clear()
        task = asyncio.create_task(
            take_and_release(*(f"{n:04000}" for n in range(999)))
        )
        await asyncio.sleep(0)
        proxy.requests_flow.set()
        await task

    with on_the_loop_alone():
        asyncio.run(main())


def test_loops_that_come_and_go_use_one_connection(store):
    assert is_free("warm")
    before = connections_received(store)
    with on_the_loop_alone():
        for _ in range(20):
            asyncio.run(take_and_release("a"))
            gc.collect(0)
    assert connections_received(store) == before + 1, "only the one that counts them"


def test_loops_on_several_threads_do_not_share_a_connection(store):
    async def main(n):
        for _ in range(50):
            await take_and_release(f"free{n}")
            assert not (await take("busy"))[0].granted

    with lock("busy"):
        for run in [in_thread(asyncio.run, main(n)) for n in range(4)]:
            run.result(30)


def test_a_loop_that_closes_with_a_reply_due_passes_its_connection_to_nobody(proxy):
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *args: None)  # The task is never finished.
    with lock("busy"):
        proxy.replies_flow.clear()
        abandoned = loop.create_task(take("free"))
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        proxy.replies_flow.set()
        assert not asyncio.run(take("busy"))[0].granted
    assert not abandoned.done()


def test_an_idle_loop_gives_its_connection_back(store):
    async def main():
        await take_and_release("a")
        await until(get_backend().servers.pool.take_idle)

    assert is_free("warm")
    asyncio.run(main())


def test_a_loop_that_cannot_watch_sockets_uses_a_worker(store):
    async def main():
        loop = asyncio.get_running_loop()
        with mock.patch.object(loop, "add_reader", side_effect=NotImplementedError):
            await take_and_release("a")

    assert is_free("warm")
    asyncio.run(main())


def test_a_cancelled_take_waits_until_the_server_has_run_it(store, proxy):
    async def main():
        proxy.requests_flow.clear()
        task = asyncio.create_task(take("a"))
        await asyncio.sleep(0)
        task.cancel()
        assert not (await asyncio.wait([task], timeout=0.05))[0]
        proxy.requests_flow.set()
        await asyncio.wait([task])
        assert task.cancelled()
        assert leftovers(store) == {key_of("a")}, "for the release that follows"

    asyncio.run(main())


def test_the_reply_to_a_task_that_was_cancelled_twice_goes_to_nobody(proxy):
    async def main():
        proxy.replies_flow.clear()
        task = asyncio.create_task(take("free"))
        await asyncio.sleep(0)
        while task.cancel():
            await asyncio.sleep(0)
        proxy.replies_flow.set()
        assert not (await take("busy"))[0].granted

    with lock("busy"):
        asyncio.run(main())


def test_an_interrupt_while_replies_are_read_leaves_no_task_waiting(proxy):
    async def main():
        with mock.patch.object(aio._Request, "finish", interrupt_once):
            outcomes = await asyncio.wait_for(asyncio.gather(take("a"), take("b")), 10)
        assert [claim.granted for (claim,) in outcomes] == [True, False]

    def interrupt_once(request, outcome):
        if next(calls) == 0:
            raise RuntimeError("a time limit")
        finish(request, outcome)

    from django_distlock.backends.redis import aio

    calls, finish = itertools.count(), aio._Request.finish
    with lock("b"):
        asyncio.run(main())


@pytest.mark.parametrize("fragment", [b"\r\nSET\r\n", b"\r\nrelease\r\n"])
def test_a_command_whose_reply_is_dropped_takes_effect_once(store, proxy, fragment):
    proxy.drop_reply_to(fragment)
    asyncio.run(take_and_release("a"))
    assert proxy.dropped
    assert not leftovers(store)


def test_a_forgotten_script_is_loaded_again(store):
    assert is_free("warm")
    store.server.client().script_flush()
    asyncio.run(take_and_release("a"))


def test_a_release_that_finds_a_restarted_server_is_a_loss(store):
    async def main():
        async with lock("a"):
            with store.server.down():
                pass

    store.configure(LEASE=600)
    assert is_free("warm")
    with pytest.raises(LockLost):
        asyncio.run(main())


@everywhere
@pytest.mark.parametrize("warm", [True, False])
def test_a_frozen_store_fails_all_tasks_within_about_one_timeout(store, warm):
    async def main():
        takes = (take(str(n), timeout=1) for n in range(400))
        return await asyncio.gather(*takes, return_exceptions=True)

    store.configure(LEASE=600)
    assert not warm or is_free("warm")
    with store.server.frozen():
        outcomes = in_thread(asyncio.run, main()).result(20)
    assert set(map(type, outcomes)) == {BackendUnavailable}
    asyncio.run(take_and_release("a"))


@pytest.mark.parametrize("warm", [True, False])
def test_a_loop_or_its_workers_being_busy_is_no_outage(store, warm):
    async def main():
        for _ in range(0 if warm else MAX_WORKERS):
            get_backend().workers.submit(lambda: time.sleep(1.1))
        # Each answer is the holder's note, and together they take several reads.
        tasks = [asyncio.create_task(take(name, timeout=0)) for _ in range(50)]
        await asyncio.sleep(0)
        time.sleep(1.1)
        return await asyncio.gather(*tasks)

    name = "a" * 1000
    with lock(name):
        get_backend().servers.close_idle(keep=warm)
        assert not any(claim.granted for (claim,) in asyncio.run(main()))


def test_a_loop_that_blocks_just_before_it_looks_for_overdue_replies(store):
    async def main():
        await take_and_release("warm")
        await asyncio.sleep(0.12)  # Past one look, and before the next.
        # In one turn of the loop: the task sends, the loop blocks, and a timer is due.
        task = asyncio.create_task(take("a", timeout=0))
        asyncio.get_running_loop().call_soon(time.sleep, 1.1)
        time.sleep(0.11)
        return await task

    assert is_free("warm")
    assert asyncio.run(main())[0].granted


def test_a_short_timeout_does_not_fail_a_task_with_a_longer_one(proxy):
    async def main():
        proxy.replies_flow.clear()
        patient = asyncio.create_task(take("a"))
        with pytest.raises(BackendUnavailable, match="timed out"):
            await take("b", timeout=0)
        proxy.replies_flow.set()
        assert (await patient)[0].granted

    asyncio.run(main())


@pytest.mark.stores("redis-sentinel", "redis-cluster")
def test_a_task_follows_a_failover(store):
    async def main():
        claims = await take("a")
        with store.fail_over():
            assert not (await take("a"))[0].granted
            assert not await get_backend().arelease(claims)
            await take_and_release("a")

    store.configure(LEASE=600)
    assert is_free("a")
    asyncio.run(main())


@pytest.mark.stores("redis-sentinel")
def test_a_task_leaves_a_primary_that_has_become_a_replica(store):
    assert is_free("a")
    with store.server.switch_over():
        pass
    asyncio.run(take("a"))
    assert ask(store.server.primary, "EXISTS", key_of("a"))
