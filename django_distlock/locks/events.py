"""Tells what became of a claim: signals, logs, ``on_lost`` and the history."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime, timezone
from functools import lru_cache
from typing import Any
from weakref import ref

from django.dispatch import Signal

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import Claim, read_note
from django_distlock.records import Holder, LockRecord
from django_distlock.signals import incident, lock_lost, lock_released
from django_distlock.utils import logger
from django_distlock.utils.clock import monotonic

#: The least and the most seconds between two looks at who holds a name.
QUICKEST_LOOK = 0.15
SLOWEST_LOOK = 2.0

#: The acquisitions of the blocks around the running code, outermost first. As a
#: context variable it follows ``sync_to_async``. The references are weak, so that a
#: copied context cannot keep an abandoned lock held.
open_blocks: ContextVar[tuple[ref[Any], ...]] = ContextVar("distlock", default=())
#: Whether the running code is inside ``expected_wait()``.
wait_is_expected = ContextVar("distlock_expected_wait", default=False)


@contextmanager
def expected_wait() -> Iterator[None]:
    """Keep a wait out of the history, since it is no trouble, like a standby's."""
    before = wait_is_expected.set(True)
    try:
        yield
    finally:
        wait_is_expected.reset(before)


def send(signal: Signal, backend: BaseBackend, claim: Claim, **seconds: float) -> None:
    signal.send_robust(
        type(backend),
        name=claim.name,
        template=claim.template,
        backend=backend.alias,
        **seconds,
    )


def report_incident(
    kind: str,
    alias: str,
    claim: Claim,
    seconds: float = 0,
    holder: Holder | None = None,
    reported: float = 0,
) -> None:
    incident.send_robust(
        None,
        kind=kind,
        name=claim.name,
        template=claim.template,
        backend=alias,
        seconds=seconds,
        holder=holder,
        reported=reported,
    )


class HolderWatch:
    """Adds up the time for which each holder of one name keeps this process waiting."""

    def __init__(self) -> None:
        #: When the store was last asked, and when it last named a holder.
        self.last_look = -math.inf
        self._last_seen = -math.inf
        #: By claim id, for those who held the name at the last look.
        self._seconds: dict[str, float] = {}

    def is_due(self) -> bool:
        # The longer a hold lasts, the less it matters just when it ends.
        gap = min(max(self._seconds.values(), default=0) / 10, SLOWEST_LOOK)
        return monotonic() - self.last_look >= max(gap, QUICKEST_LOOK)

    def see(
        self, holders: list[LockRecord], looked: float, waiting_since: float
    ) -> Holder | None:
        """Note who holds the name, and return who has been in the way longest.

        Seconds count up to ``looked``, when the store was asked. They start below zero
        for a holder that came between the question and its answer.
        """
        self.last_look = looked
        date = datetime.now(timezone.utc)
        delay = monotonic() - looked
        # A holder that is too new to have described itself may be anyone.
        described = [holder for holder in holders if holder.pid]
        if not described:
            return Holder.of(holders[0], 0) if holders else None
        before = self._seconds
        unseen = max(0, looked - max(self._last_seen, waiting_since))
        seconds = {}
        for holder in described:
            if holder.id in before:
                seconds[holder.id] = before[holder.id] + unseen
            else:
                # Its host's clock may be wrong, but it was not there at the last look.
                seconds[holder.id] = min(holder.seconds_held(date) - delay, unseen)
        # In this order, two threads that look at once count no second twice.
        self._last_seen = max(self._last_seen, looked)
        self._seconds = seconds
        longest = max(described, key=lambda holder: seconds[holder.id])
        return Holder.of(longest, max(0, seconds[longest.id]), blocking=True)


@lru_cache(maxsize=4096)
def watch_of(alias: str, name: str) -> HolderWatch:
    """A watch outlasts a wait, since one holder can outlast many timeouts."""
    return HolderWatch()


def ended(backend: BaseBackend, claims: Sequence[Claim]) -> None:
    """Announce the release or the loss of each claim that its caller had got."""
    for claim in claims:
        if claim.acquired == math.inf:
            continue
        if claim.loss:
            lost(backend, claim, users_of(claim))
        else:
            send(lock_released, backend, claim, held=monotonic() - claim.acquired)


def lost(backend: BaseBackend, claim: Claim, users: Sequence[Any]) -> None:
    """Announce a loss, on any thread, with the holder's context variables."""

    def announce() -> None:
        open_blocks.set(())  # So that a callback can write down what happened.
        held = monotonic() - claim.acquired
        logger.warning(
            "Lock %r on %r was lost: %s.", claim.name, backend.alias, claim.loss
        )
        own = read_note(claim.note(), backend.alias, held=True)
        report_incident("loss", backend.alias, claim, holder=Holder.of(own, held))
        send(lock_lost, backend, claim, held=held)
        for acquisition in users:
            try:
                acquisition.call_on_lost()
            except (Exception, SystemExit):  # It may be on a worker, which must live.
                logger.exception("on_lost failed for lock %r.", claim.name)

    claim.caller.context.copy().run(announce)


def users_of(claim: Claim) -> list[Any]:
    """Return the acquisitions that rely on a claim, and still exist."""
    return [acquisition for user in claim.users.copy() if (acquisition := user())]


def never_released(claim: Claim) -> None:
    message = f"Lock {claim.name!r}, taken at {claim.caller.site}, was never released."
    warnings.warn(message, ResourceWarning, stacklevel=2)
