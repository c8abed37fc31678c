"""Real deployments, many forks, many locks and a soak; longer with ``--full``."""

import asyncio
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from django_distlock import held_locks, lock
from tests.app.models import Tally
from tests.support.locks import in_thread, is_free
from tests.support.programs import post, web_server
from tests.support.servers import Redis, eventually, running

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("server", ["gthread", "gevent"])
def test_preloaded_gunicorn_workers_lose_nothing(launch, server, scale):
    tally, requests = Tally.objects.create(), scale(40, 1000)
    port = web_server(launch, server)
    with ThreadPoolExecutor(8) as pool:
        answers = set(
            pool.map(lambda _: post(port, f"/add/{tally.pk}/")[0], range(requests))
        )
    tally.refresh_from_db()
    assert (answers, tally.value) == ({200}, requests)


def test_celery_tasks_on_a_prefork_worker_do_not_overlap(store, launch, scale):
    from celery import Celery

    tally, tasks = Tally.objects.create(), scale(20, 500)
    broker = running(Redis, "--databases", "1").url
    launch(
        *("celery", "-q", "-A", "tests.app.tasks", "-b", broker, "worker", "-c", 3),
        *(
            "-Q",
            store.prefix,
            "--without-gossip",
            "--without-mingle",
            "--pool",
            "prefork",
        ),
    )
    with Celery(broker=broker) as app:
        for _ in range(tasks):
            app.send_task("tests.app.tasks.add_one", [tally.pk], queue=store.prefix)
    eventually(lambda: Tally.objects.get(pk=tally.pk).value == tasks, 100)


def test_forks_while_other_threads_use_locks(spawn, scale):
    forks = scale(10, 1000)

    def fork_repeatedly():
        done = threading.Event()

        def churn():
            while not done.wait(0.001):
                with lock("busy"):
                    pass

        threads = [in_thread(churn) for _ in range(2)]
        with lock("parent"):
            for _ in range(forks):
                if (child := os.fork()) == 0:
                    code = 1
                    try:
                        code = 0 if is_free("child") and not is_free("parent") else 2
                    finally:
                        os._exit(code)
                assert os.waitpid(child, 0)[1] == 0
        done.set()
        for thread in threads:
            thread.result(30)

    spawn(fork_repeatedly).result(800)


def test_one_process_keeps_thousands_of_locks_through_several_leases(
    store, spawn, scale
):
    lease, count, leases = 3, scale(300, 5000), scale(1.2, 4)
    store.configure(LEASE=lease)

    def hoard():
        handles = [lock(f"n{n}").acquire() for n in range(count)]
        time.sleep(leases * lease)
        process = psutil.Process()
        yield (
            sum(held.lost for held in handles),
            process.num_threads(),
            process.num_fds(),
        )
        for held in handles:
            held.release()
        return sum(held.lost for held in handles)

    peer = spawn(hoard)
    lost, threads, descriptors = peer.result(300)
    assert (lost, threads < 40, descriptors < 60) == (0, True, True)
    assert not is_free("n0")
    peer.resume()
    assert peer.result(300) == 0


@pytest.mark.parametrize("one_name", [True, False])
def test_a_crowd_of_waiters_needs_few_threads_and_connections(spawn, scale, one_name):
    count = scale(250, 1000)
    names = ["n" if one_name else f"n{n}" for n in range(count)]

    def wait_in_tasks():
        async def enter(name):
            async with lock(name, timeout=100):
                served.append(name)

        async def main():
            await asyncio.gather(*map(enter, names))

        served = []
        asyncio.run(main())
        return len(served)

    def all_wait():
        time.sleep(0.1)  # A listing this long would starve them if it ran on and on.
        return sum(record.state == "waiting" for record in held_locks()) == count

    with lock(*names):
        peer = spawn(wait_in_tasks)
        eventually(all_wait, 60)
        process = psutil.Process(peer.pid)
        assert process.num_threads() < 40
        assert process.num_fds() < 120
    assert peer.result(100) == count


def test_a_soak_leaves_everything_flat(store, spawn, scale):
    total = scale(600, 1_000_000 if store.name == "redis" else 10_000_000)
    seconds = scale(10, 800 if store.name == "redis" else 120)

    def soak():
        process = psutil.Process()
        for rounds in 300, total:
            deadline = time.monotonic() + seconds
            for number in range(rounds):
                with lock(f"{rounds}:{number}", limit=1 + (number % 10 == 0)):
                    pass
                if time.monotonic() > deadline:
                    break
            gc.collect()
            yield (
                number + 1,
                len(gc.get_objects()),
                process.memory_info().rss >> 20,
                process.num_threads(),
                process.num_fds(),
            )

    peer = spawn(soak)
    _, *before = peer.result()
    size = store.size()
    peer.resume()
    count, *after = peer.result(850)
    print(
        f"{store.name}: {count} locks; objects, MiB, threads, fds: {before} to {after}"
    )
    growth = [new - old for new, old in zip(after, before, strict=True)]
    assert all(
        grown <= room for grown, room in zip(growth, (300, 10, 5, 5), strict=True)
    ), growth
    eventually(lambda: store.size() <= size + 8)
