"""Getting every name of one call, all or none, under one deadline."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from django.core.exceptions import ImproperlyConfigured

from django_distlock.backends.claims import read_note
from django_distlock.core.tenure import Tenure, logger
from django_distlock.core.workers import Steps
from django_distlock.exceptions import BackendUnavailable, LockTimeout
from django_distlock.process import this_process
from django_distlock.signals import lock_acquired, lock_timed_out
from django_distlock.waiting import Bell, Pause, backoff

if TYPE_CHECKING:
    from django_distlock.core.held import Held

MAX_HOLDERS_NAMED = 3


class Busy(LockTimeout):
    """The bare refusal of ``try_acquire()``, which looks nobody up."""


def take_if_free(held: Held, claims: list[Tenure]) -> bool:
    """Ask the store once. On any failure, here or below, the caller releases."""
    store = held.store
    store.keeper.used = True
    if not store.keeper.running:
        store.keeper.start()
    try:
        store.backend.take(claims)
    except BackendUnavailable:
        store.release_later(held.drop_claims([claim.name for claim in claims]))
        raise
    return claims[-1].granted and _hand_out(held, claims)


def contend(held: Held, claims: list[Tenure], quietly: bool) -> Steps:
    """Wait for the claims that ``take_if_free()`` left."""
    try:
        while True:
            claims = yield from _outlast(held, claims, quietly)
            if _hand_out(held, claims):
                return
    except BackendUnavailable:
        held.store.release_later(held.drop_claims([claim.name for claim in claims]))
        raise


def _hand_out(held: Held, claims: list[Tenure]) -> bool:
    now = monotonic()
    for claim in claims:
        if claim.loss or now > claim.expires:
            return False
    for claim in claims:
        claim.acquired = now
        claim.renew_until = now + held.options.max_hold
        if lock_acquired.receivers:
            claim.send(lock_acquired, held.store.backend, waited=now - held.asked)
    return True


def _outlast(
    held: Held, claims: list[Tenure], quietly: bool
) -> Generator[Pause, None, list[Tenure]]:
    """Wait for the names in turn, starting over from any claim that is lost."""
    gaps = backoff(0.05, 0.5)
    outage = None
    while True:
        try:
            if outage or any(claim.lost for claim in claims):
                claims = _start_over(held, claims, quick=outage is not None)
                outage = None
            blocker = yield from _wait_in_turn(held, claims)
            if blocker is None:
                return claims
            if blocker.remaining() <= 0:
                raise _give_up(held, blocker, quietly)
        except BackendUnavailable as error:
            # The store was there a moment ago, and may be restarting.
            outage, gap = error, next(gaps)
            if min(claim.remaining() for claim in claims) <= gap:
                raise
            yield Pause(Bell(), gap)


def _wait_in_turn(
    held: Held, claims: list[Tenure]
) -> Generator[Pause, None, Tenure | None]:
    """Return the claim that was lost or ran out of time, if there is one."""
    backend = held.store.backend
    offered = next((i + 1 for i, c in enumerate(claims) if not c.granted), len(claims))
    batch = 1
    for index, claim in enumerate(claims):
        if index == offered:
            # In growing batches, so that contention cannot make this quadratic.
            offer = claims[index : index + batch]
            backend.take(offer)
            offered += min(sum(c.granted for c in offer) + 1, len(offer))
            batch *= 2
        if claim.waiting:
            yield from backend.wait(claim)
            batch = 1
        if claim.granted and monotonic() - claim.confirmed > backend.lease / 2:
            backend.renew([claim])
        if claim.lost or not claim.granted:
            return claim
    return next((claim for claim in claims if claim.lost), None)


def _start_over(held: Held, old: list[Tenure], *, quick: bool) -> list[Tenure]:
    names = [claim.name for claim in old]
    if quick:
        held.store.release_later(held.drop_claims(names))
    else:
        held.store.release(held.drop_claims(names))
    claims = [held.add_claim(name) for name in names]
    held.store.backend.take(claims)
    return claims


def _give_up(held: Held, claim: Tenure, quietly: bool) -> LockTimeout:
    store, backend = held.store, held.store.backend
    # This raises if the store has gone, so that an outage never reads as "busy".
    store.release(held.drop_claims([claim.name]))
    if quietly:
        return Busy()
    holders = [
        read_note(other.note(), backend.alias, held=True)
        for other in store.claims.copy().values()
        if other.name == claim.name
        and other.granted
        and not (other.lost or other.closed)
    ]
    if not holders or claim.limit > 1 or holders[0].shared:
        with suppress(BackendUnavailable, ImproperlyConfigured):
            holders = backend.holders(claim.name)
    message = f"Lock {claim.name!r} was still busy after {held.timeout:g} s."
    if holders:
        named = "; ".join(holder.who for holder in holders[:MAX_HOLDERS_NAMED])
        more = len(holders) - MAX_HOLDERS_NAMED
        message += f" It is held by {named}{f' and {more} more' if more > 0 else ''}."
    if any(holder.id.startswith(this_process.token) for holder in holders):
        message += (
            " That is this same process: a lock is re-entered only by the thread or"
            " task that took it, and a handle never is."
        )
    logger.info("%s", message)
    claim.send(lock_timed_out, backend, waited=monotonic() - held.asked)
    return LockTimeout(
        message,
        name=claim.name,
        backend=backend.alias,
        timeout=held.timeout,
        holders=holders,
    )
