"""Eight processes after one lock, each holding it 1 ms and resting 2 ms."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from benchmarks import peers
from benchmarks.harness import Result, crowd, in_turns, on
from benchmarks.uncontended import STORES
from django_distlock import lock

WORKERS, SECONDS, ROUNDS = 8, 1.5, 5
HOLD, REST = 0.001, 0.002
#: How much shorter than the peer's the gap and the wait should be; otherwise 1.


class Round(NamedTuple):
    gap: float
    p99_wait: float
    #: How far the worker that was furthest from an equal share was from it.
    unfairness: float


def compete(
    maker: Callable[[], peers.Make], start: float
) -> list[tuple[float, float, float]]:
    make, turns = maker(), []
    time.sleep(max(0, start - time.monotonic()))
    while (asked := time.monotonic()) < start + SECONDS:
        with make("hot"):
            entered = time.monotonic()
            time.sleep(HOLD)
            turns.append((entered, time.monotonic(), entered - asked))
        time.sleep(REST)
    return turns


def play(run: Callable[..., list[Any]], maker: Callable[[], peers.Make]) -> Round:
    workers = run(partial(compete, maker, time.monotonic() + 0.1))
    turns = sorted(turn for worker in workers for turn in worker)
    waits = sorted(wait for _, _, wait in turns)
    return Round(
        statistics.fmean(later[0] - earlier[1] for earlier, later in pairwise(turns)),
        waits[len(waits) * 99 // 100],
        max(abs(len(worker) * WORKERS / len(turns) - 1) for worker in workers),
    )


def ours() -> peers.Make:
    return lock


def hand_overs() -> Iterator[Result]:
    """Eight processes that hold for 1 ms and rest for 2 ms"""
    for name in STORES:
        with on(name) as store, crowd(WORKERS) as run:
            # etcd3's own lock raises TypeError as soon as it has to wait.
            rivals = [] if name == "etcd" else peers.for_store(store)
            plays = [partial(play, run, m) for m in (ours, *(r[1] for r in rivals))]
            for warm_up in plays:
                warm_up()
            mine, *others = in_turns(*plays, rounds=ROUNDS)
        share = f"shares within {statistics.median(r.unfairness for r in mine):.0%}"
        if not rivals:
            yield Result(f"{name}, idle gap", [row.gap for row in mine])
            yield Result(
                f"{name}, p99 wait", [row.p99_wait for row in mine], note=share
            )
        for (peer, _), theirs in zip(rivals, others, strict=True):
            for column, title in enumerate(["idle gap", "p99 wait"]):
                yield Result(
                    f"{name}, {title}",
                    [row[column] for row in mine],
                    peer,
                    [row[column] for row in theirs],
                    share if column else "",
                )


def long_queues() -> Iterator[Result]:
    """One hand-over, with 200 waiters against 8"""

    async def queue_up(waiters: int) -> float:
        async def take_turns() -> None:
            while len(moments) < 600:
                async with lock("hot", timeout=60):
                    moments.append(time.perf_counter())

        moments: list[float] = []
        await asyncio.gather(*(take_turns() for _ in range(waiters)))
        return (moments[599] - moments[300]) / 299

    for name in (*STORES, "sqlite"):
        with on(name):
            many, few = in_turns(
                lambda: asyncio.run(queue_up(200)),
                lambda: asyncio.run(queue_up(8)),
                rounds=3,
            )
        yield Result(name, many, "8 waiters", few)
