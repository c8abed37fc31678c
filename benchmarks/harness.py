"""Runs two things in turns, so that the machine's drift falls on both alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle

from tests.support.peers import Peer
from tests.support.sites import migrate_once, site
from tests.support.stores import STORES

Action = Callable[[], object]

ROUNDS, ROUND_SECONDS = 21, 0.06


@dataclass(frozen=True)
class Result:
    """Costs in seconds, one per round. A ratio above 1 means that ours is less."""

    title: str
    ours: Sequence[float]
    peer: str = ""
    theirs: Sequence[float] = ()
    note: str = ""

    @property
    def quartiles(self) -> list[float]:
        """Of the rounds' own ratios."""
        ratios = [b / a for a, b in zip(self.ours, self.theirs, strict=True)]
        return statistics.quantiles(ratios, method="inclusive")

    @property
    def ratio(self) -> float:
        return self.quartiles[1]


def cost(action: Action) -> float:
    """Return the mean time of as many calls as fit in a round."""
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < ROUND_SECONDS or not calls:
        action()
        calls += 1
    return elapsed / calls


def in_turns(*measures: Callable[[], Any], rounds: int = ROUNDS) -> list[list[Any]]:
    results: list[list[Any]] = [[] for _ in measures]
    for number in range(rounds):
        turns = list(zip(measures, results, strict=True))
        for measure, result in turns[:: -1 if number % 2 else 1]:
            result.append(measure())
    return results


def compare(title: str, ours: Action, peer: str, theirs: Action) -> Result:
    ours(), theirs()
    mine, other = in_turns(lambda: cost(ours), lambda: cost(theirs))
    return Result(title, mine, peer, other)


def alone(title: str, action: Action, note: str = "") -> Result:
    action()
    return Result(title, [cost(action) for _ in range(5)], note=note)


def entering(make: Callable[[], Any], body: Action = int) -> Action:
    def action() -> None:
        with make():
            body()

    return action


@contextmanager
def on(name: str) -> Iterator[Any]:
    """Make a test store the default backend, with default settings."""
    store = STORES[name]()
    with site(store.database, {"default": store.entry()}):
        migrate_once()
        yield store


@contextmanager
def crowd(size: int) -> Iterator[Callable[..., list[Any]]]:
    """Yield a function that runs a job in that many processes at once."""

    def serve() -> Generator[Any, bytes, None]:
        outcome = None
        while True:
            outcome = cloudpickle.loads((yield outcome))()

    def run(job: Action) -> list[Any]:
        for peer in peers:
            peer.resume(cloudpickle.dumps(job))
        return [peer.result() for peer in peers]

    peers = [Peer(serve) for _ in range(size)]
    try:
        for peer in peers:
            peer.result()
        yield run
    finally:
        for peer in peers:
            peer.close()
