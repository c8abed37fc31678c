"""Tells the project what became of a claim: signals, logs and ``on_lost``."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import ref

from django.dispatch import Signal

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import Claim, read_note
from django_distlock.records import Holder
from django_distlock.signals import incident, lock_lost, lock_released
from django_distlock.utils import logger
from django_distlock.utils.clock import monotonic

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
