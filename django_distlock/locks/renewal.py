"""The one thread per backend that renews leases, retries releases and clears up.

It looks over the claims on a timer, so that taking a lock wakes no thread. It starts
with the first lock, and ends when none has been asked for in a while.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import partial

from django.core.exceptions import ImproperlyConfigured

from django_distlock.backends.base import BaseBackend, PendingReleases
from django_distlock.backends.claims import EXPIRED, Claim, Stage
from django_distlock.exceptions import BackendUnavailable
from django_distlock.locks import events
from django_distlock.utils import logger
from django_distlock.utils.background import UpkeepThread, Workers
from django_distlock.utils.clock import monotonic

#: Seconds between rounds, and the age at which a claim is worth listing.
TICK = 0.2


class LeaseRenewer:
    """``claims`` and ``owned`` are the runtime's, which other threads change."""

    def __init__(
        self,
        backend: BaseBackend,
        claims: dict[str, Claim],
        owned: dict[tuple[object, str], Claim],
    ) -> None:
        self.backend = backend
        self.pending = PendingReleases[Claim](
            lambda some: backend.release(some), backend.lease
        )
        self.thread = UpkeepThread(
            f"distlock-renewer-{backend.alias}",
            min(TICK, backend.lease / 10),
            self._tick,
            self._rest,
        )
        #: Whether to close the backend when the thread ends, or only let it rest.
        self.close_when_idle = False
        self._claims = claims
        self._owned = owned
        # Callbacks get threads of their own, so that a slow one costs no other lock.
        self._callbacks = Workers(backend.alias)
        self._failing: set[str] = set()
        self._publishing = threading.RLock()
        #: When a listing last asked to see every lock that is held, however young.
        self._listed = 0.0

    def release_later(self, claims: Iterable[Claim]) -> None:
        """Go on releasing claims until the store confirms it."""
        if stored := [claim for claim in claims if claim.state is not None]:
            self.pending.add(stored)

    def stop(self) -> None:
        self.thread.stop(self.backend.io_timeout)

    def publish_now(self) -> None:
        """Have every lock that is held listed now, not in a round or two."""
        self._listed = monotonic()
        if self.thread.running:
            self._attempt(self._publish)

    def _tick(self) -> bool:
        for task in self._renew, self._clear_up, self.pending.retry, self._publish:
            self._attempt(task)
        return bool(self._claims or self._owned or self.pending)

    def _rest(self) -> None:
        backend = self.backend
        self._attempt(backend.close if self.close_when_idle else backend.rest)

    def _attempt(self, task: Callable[[], None]) -> None:
        """Run a task. Log the first failure in a row, and carry on."""
        try:
            task()
        except Exception as error:
            if task.__name__ not in self._failing:
                expected = isinstance(error, BackendUnavailable | ImproperlyConfigured)
                logger.warning("Lock upkeep failed. %s", error, exc_info=not expected)
            self._failing.add(task.__name__)
        else:
            self._failing.discard(task.__name__)

    def _live_claims(self) -> list[Claim]:
        return [c for c in self._claims.copy().values() if not (c.closed or c.lost)]

    def _renew(self) -> None:
        stale = monotonic() - self.backend.lease / 3
        claims = self._live_claims()
        if due := [c for c in claims if c.confirmed <= stale and may_renew(c)]:
            self.backend.renew(due)

    def _publish(self) -> None:
        with self._publishing:
            old = monotonic() - TICK
            worth_listing = [
                claim
                for claim in self._live_claims()
                if claim.caller.asked < old or claim.acquired <= self._listed
            ]
            self.backend.publish(worth_listing)

    def _clear_up(self) -> None:
        """Free the claims that were lost, or that nobody is left to release."""
        claims = {*self._claims.copy().values(), *self._owned.copy().values()}
        if not claims:
            return
        threads = set(threading.enumerate())
        for claim in claims:
            if not events.users_of(claim):
                claim.lose("its handle was dropped")
                claim.stage = Stage.CLOSED
                self._free(claim, announce=False)
                self.disown(claim)
            elif claim.stage is not Stage.HELD:
                continue  # Its owner is busy taking or releasing it.
            elif _has_ended(claim.caller.owner, threads):
                claim.lose("the thread that held it ended")
                self._free(claim, announce=True)
                self.disown(claim)
                events.never_released(claim)
            elif claim.lost:
                claim.lose(EXPIRED)
                self._free(claim, announce=True)

    def _free(self, claim: Claim, *, announce: bool) -> None:
        """Release whatever the store still has of a lost claim."""
        if self._claims.pop(claim.id, None):
            self.release_later([claim])
            if announce:
                users = events.users_of(claim)
                self._callbacks.submit(partial(events.lost, self.backend, claim, users))

    def disown(self, claim: Claim) -> None:
        """Let its owner no longer re-enter a claim."""
        key = claim.caller.owner, claim.name
        if self._owned.get(key) is claim:
            self._owned.pop(key, None)


def may_renew(claim: Claim) -> bool:
    """Return False once a claim has been held for its ``max_hold``."""
    return monotonic() - claim.acquired < claim.caller.max_hold


def _has_ended(owner: object, threads: set[threading.Thread]) -> bool:
    return (
        isinstance(owner, threading.Thread)
        and owner not in threads
        and owner not in threading.enumerate()  # It may be newer than the set.
    )
