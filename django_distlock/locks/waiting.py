"""Waits for the names that were busy: all or none, in order, under one deadline.

``Waiter.steps()`` is a generator that yields whenever it has to wait. A thread
blocks on each pause, and a task awaits it, so this is written once for both.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from functools import partial
from types import GeneratorType

from django.core.exceptions import ImproperlyConfigured

from django_distlock.backends.claims import Claim
from django_distlock.exceptions import BackendUnavailable, Deadlock, LockTimeout
from django_distlock.locks import events
from django_distlock.locks.deadlocks import Wait, deadlock_error, monitor
from django_distlock.locks.runtime import Runtime
from django_distlock.records import LockRecord
from django_distlock.signals import lock_timed_out
from django_distlock.utils import logger
from django_distlock.utils.background import Steps
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import identity
from django_distlock.utils.waiting import Pause, Wakeup, backoff

MAX_HOLDERS_NAMED = 3
#: A request that fails after this part of its time met a stall, not a refusal.
STALL = 0.9
#: A pause on a socket cannot be woken, so it is cut into pieces of this many seconds.
SOCKET_PAUSE = 0.25


class Busy(LockTimeout):
    """The bare refusal of ``try_acquire()``, which looks nobody up."""


class Waiter:
    """Goes on from a first ``take()`` that did not grant all of its claims.

    ``by_name`` has all claims of the call. A claim that is lost or given up during
    the wait is replaced or removed there, so that the caller releases the right ones.
    """

    def __init__(
        self,
        runtime: Runtime,
        by_name: dict[str, Claim],
        claims: list[Claim],
        timeout: float | None,
        *,
        at_once: bool,
    ) -> None:
        self.runtime = runtime
        self.backend = runtime.backend
        self.by_name = by_name
        self.claims = claims
        #: ``None`` for ``try_acquire()``.
        self.timeout = timeout
        self.at_once = at_once
        self.asked = claims[0].caller.asked
        #: When the wait for the current name began.
        self.started = self.asked
        #: Whether the store has answered this caller, and so is worth waiting for.
        self.answered = False

    def steps(self, outage: BackendUnavailable | None) -> Steps:
        """Yield until every claim is granted. ``outage`` is the first try's error."""
        gaps = backoff(0.05, 0.5)
        self.answered = self.answered or outage is None
        sent = self.asked
        try:
            while True:
                if outage:
                    if not (self.answered or self._stalled(sent)):
                        raise outage  # It is down, or refuses us: say so at once.
                    # It may only be slow, or restarting.
                    gap = next(gaps)
                    if min(claim.remaining() for claim in self.claims) <= gap:
                        raise outage
                    yield Pause(Wakeup(), gap)
                sent = monotonic()
                try:
                    if (yield from self._try_all(after_outage=outage is not None)):
                        return
                    outage = None
                except BackendUnavailable as error:
                    if self.runtime.closed:
                        raise
                    outage = error
        except BackendUnavailable:
            self.runtime.release_later(self._drop(self.claims))
            raise

    def _stalled(self, sent: float) -> bool:
        return monotonic() - sent > STALL * self.backend.io_timeout_for(self.claims[0])

    def _try_all(self, *, after_outage: bool) -> Generator[Pause, None, bool]:
        """Return False if a claim was lost on the way, and all must start over."""
        if after_outage or any(claim.lost for claim in self.claims):
            self._start_over(after_outage=after_outage)
        claims = self.claims
        # take() has seen the claims up to the first that it did not grant.
        seen = next((i + 1 for i, c in enumerate(claims) if not c.granted), len(claims))
        batch = 1
        for index, claim in enumerate(claims):
            if index == seen:
                # In growing batches, so that contention cannot make this quadratic.
                some = claims[index : index + batch]
                self._take(some)
                seen += min(sum(c.granted for c in some) + 1, len(some))
                batch *= 2
            if claim.waiting:
                yield from self._wait_for(claim)
                batch = 1
            if claim.granted and monotonic() - claim.confirmed > self.backend.lease / 2:
                self.backend.renew([claim])
            if claim.lost or not claim.granted:
                return self._unless_timed_out(claim)
        for claim in claims[:-1]:  # These were held while others were waited for.
            if claim.lost:
                return self._unless_timed_out(claim)
        return True

    def _take(self, claims: list[Claim]) -> None:
        for claim in claims:
            claim.wait_time = monotonic() - self.asked
        self.backend.take(claims)

    def _wait_for(self, claim: Claim) -> Steps:
        """Wait in the store's queue, while the monitor looks for a deadlock."""
        alias = self.backend.alias
        claim.wakeup = Wakeup()
        claim.wait_time = None
        interrupt = partial(self.backend.interrupt, claim)
        wait = Wait(claim, alias, interrupt, started=self.started)
        pauses = self.backend.wait(claim)
        try:
            monitor.add(wait)
            for pause in pauses:
                if self.runtime.closed:
                    raise self.runtime.closed_error()
                if wait.must_give_up:
                    break
                if not isinstance(pause.until, Wakeup):
                    pause.seconds = min(pause.seconds, SOCKET_PAUSE)
                yield pause
        except Deadlock as error:  # The store has found it by itself.
            events.report_incident("deadlock", alias, claim)
            if cycle := wait.cycle:
                raise deadlock_error(cycle) from error
            raise
        finally:
            self.started = monotonic()
            if claim.granted:
                claim.wait_time = self.started - self.asked
            monitor.remove(wait)
            if isinstance(pauses, GeneratorType):  # A backend may give any iterator.
                pauses.close()
        if wait.must_give_up and not claim.granted:
            events.report_incident("deadlock", alias, claim)
            raise deadlock_error(wait.cycle)

    def _start_over(self, *, after_outage: bool) -> None:
        old = self.claims
        if after_outage:
            self.runtime.release_later(self._drop(old))
        else:
            self.runtime.release(self._drop(old))
        self.claims = [
            Claim(c.name, c.shared, c.limit, c.deadline, c.caller, c.template)
            for c in old
        ]
        for before, claim in zip(old, self.claims, strict=True):
            claim.users = before.users
            self.by_name[claim.name] = claim
            self.runtime.add(claim)
        self._take(self.claims)
        self.answered = True

    def _drop(self, claims: list[Claim]) -> list[Claim]:
        """Take claims from the caller, and return those that are ours to release."""
        return [self.by_name.pop(c.name) for c in claims if c.name in self.by_name]

    def _unless_timed_out(self, claim: Claim) -> bool:
        if claim.remaining() > 0:
            return False
        # This raises if the store has gone, so that an outage never reads as "busy".
        self.runtime.release(self._drop([claim]))
        if self.timeout is None:
            raise Busy()
        raise self._timed_out(claim, self.timeout)

    def _timed_out(self, claim: Claim, timeout: float) -> LockTimeout:
        """Announce a timeout, and return an error that says who was in the way."""
        alias = self.backend.alias
        now = monotonic()
        holders = []
        with suppress(BackendUnavailable, ImproperlyConfigured):
            holders = self.runtime.holders(claim.name)
        message = f"Lock {claim.name!r} was still busy after {timeout:g} s."
        message += _describe(holders)
        logger.info("%s", message)
        events.send(lock_timed_out, self.backend, claim, waited=now - self.asked)
        if not self.at_once:
            holder = events.watch_of(alias, claim.name).see(holders, now, self.asked)
            events.report_incident("timeout", alias, claim, holder=holder)
        return LockTimeout(
            message, name=claim.name, backend=alias, timeout=timeout, holders=holders
        )


def _describe(holders: list[LockRecord]) -> str:
    if not holders:
        return ""
    named = "; ".join(holder.who for holder in holders[:MAX_HOLDERS_NAMED])
    if len(holders) > MAX_HOLDERS_NAMED:
        named += f" and {len(holders) - MAX_HOLDERS_NAMED} more"
    text = f" It is held by {named}."
    if any(holder.id.startswith(identity().token) for holder in holders):
        text += (
            " That is this same process: a lock is re-entered only by the thread or"
            " task that took it, and a handle never is."
        )
    return text
