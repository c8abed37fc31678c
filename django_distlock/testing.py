"""Helpers for testing how your own code copes with busy locks, and with time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any
from unittest import mock

from django.apps import apps

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import Claim
from django_distlock.locks import lock
from django_distlock.locks.runtime import get_runtime
from django_distlock.signals import lock_acquired
from django_distlock.utils.clock import Duration, to_seconds
from django_distlock.utils.waiting import Pause

LOSS = "a test took it away"
LONGEST_ADVANCE = 100 * 366 * 86400


def _patched(backend: BaseBackend, **methods: Any) -> Any:
    # The default atake() calls take(), which a backend's own may not.
    return mock.patch.multiple(
        backend, atake=partial(BaseBackend.atake, backend), **methods
    )


@contextmanager
def busy(name: str, *, backend: str = "default") -> Iterator[None]:
    """Hold a name elsewhere, so that asking for it times out, and at once."""
    runtime = get_runtime(backend)
    take = runtime.backend.take
    wait = runtime.backend.wait

    def take_others(claims: Sequence[Claim]) -> None:
        # A semaphore would find room beside the one holder.
        if others := list(takewhile(lambda claim: claim.name != name, claims)):
            take(others)

    def give_up(claim: Claim) -> Iterator[Pause]:
        if claim.name == name:
            claim.deadline = 0
        else:
            yield from wait(claim)

    with (
        lock(name, backend=backend, label="django_distlock.testing.busy").acquire(),
        _patched(runtime.backend, take=take_others, wait=give_up),
    ):
        yield


def lose(name: str, *, backend: str = "default") -> AbstractContextManager[None]:
    """Take a name away from its holders in this process.

    As a ``with`` block, also take it from whoever gets it inside the block.
    """
    runtime = get_runtime(backend)

    def take_away(**kwargs: Any) -> None:
        for claim in runtime.claims.copy().values():
            if claim.name == name and claim.granted:
                claim.lose(LOSS)
                runtime.release([claim])

    @contextmanager
    def from_now_on() -> Iterator[None]:
        lock_acquired.connect(take_away)
        try:
            yield
        finally:
            lock_acquired.disconnect(take_away)

    take_away()
    return from_now_on()


@contextmanager
def advance(duration: Duration) -> Iterator[None]:
    """Move on the clock of reservations, jobs and stored results, in this process."""
    # A conftest.py may import this module before Django has loaded any models.
    from django_distlock.models.tables import Clock

    seconds = to_seconds(duration, "duration")
    if seconds > LONGEST_ADVANCE:
        raise ValueError(f"Cannot advance by {duration!r}, which is over a century.")
    microseconds = round(seconds * 1_000_000)
    Clock.ahead += microseconds
    try:
        yield
    finally:
        Clock.ahead -= microseconds


def next_period() -> None:
    """Make every ``@once`` job due again. No mock can move the database's clock."""
    apps.get_model("django_distlock.Job").objects.update(anchor=0)


@contextmanager
def unavailable(*, backend: str = "default") -> Iterator[None]:
    """Make taking and listing locks fail, as if the store were down."""
    instance = get_runtime(backend).backend
    down = mock.Mock(side_effect=instance.unavailable("a test switched it off"))
    with _patched(instance, take=down, records=down, ping=down):
        yield
