"""The one thread per backend that renews leases and clears up."""

from __future__ import annotations

import math
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from django.core.exceptions import ImproperlyConfigured

from django_distlock.core.tenure import Tenure, logger
from django_distlock.core.workers import Workers
from django_distlock.exceptions import BackendUnavailable

if TYPE_CHECKING:
    from django_distlock.core.store import Store

#: Seconds between rounds, and the age at which a claim is worth listing.
TICK = 0.2
#: Seconds without a lock after which the thread ends.
IDLE = 3.0


class Keeper:
    """Looks over the claims on a timer, so that taking a lock wakes no thread."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.backend = store.backend
        self.running = False
        #: Set by each acquisition, since most come and go between two rounds.
        self.used = False
        self._unreleased: deque[tuple[float, Tenure]] = deque()
        self._heralds = Workers(self.backend.alias)
        self._next_retry = 0.0
        self._retired = False
        self._failing: set[str] = set()
        self._mutex = threading.Lock()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._mutex:
            if not self.running and not self._stopped.is_set():
                self._thread = threading.Thread(
                    target=self._run,
                    name=f"distlock-keeper-{self.backend.alias}",
                    daemon=True,
                )
                self._thread.start()
                self.running = True

    def stop(self) -> None:
        self._stopped.set()
        if self._thread and self._thread.is_alive():
            self._thread.join(self.backend.patience)

    def retire(self) -> None:
        """Close the backend as soon as its last lock is released."""
        self._retired = True
        if not self.store.claims:
            self.store.close()

    def retry_release(self, claims: Sequence[Tenure]) -> None:
        # After two leases out of reach, the store has dropped them by itself.
        give_up = monotonic() + 2 * self.backend.lease
        if not self._unreleased:  # Let a request that is still on its way land first.
            self._next_retry = monotonic() + TICK / 2
        self._unreleased.extend((give_up, c) for c in claims if c.state is not None)
        if self._unreleased:
            self.start()

    def _run(self) -> None:
        last_used = monotonic()
        while not self._stopped.wait(min(TICK, self.backend.lease / 10)):
            if self._thread is not threading.current_thread():
                return  # An interrupt in start() has led to a second thread.
            for chore in self._renew, self._clear_up, self._retry, self._publish:
                self._attempt(chore)
            if self._needed():
                self.used, last_used = False, monotonic()
            elif monotonic() - last_used > IDLE:
                self._attempt(
                    self.backend.close if self._retired else self.backend.rest
                )
                with self._mutex:
                    # An acquirer sets `used` before it reads `running`.
                    self.running = False
                    if not self._needed():
                        return
                    self.running = True

    def _needed(self) -> bool:
        return self.used or bool(self.store.claims or self._unreleased)

    def _attempt(self, chore: Callable[[], None]) -> None:
        """Run a chore; log the first failure in a row, and carry on."""
        try:
            chore()
        except Exception as error:  # noqa: BLE001 (the thread must live on)
            if chore.__name__ not in self._failing:
                expected = isinstance(error, BackendUnavailable | ImproperlyConfigured)
                logger.warning("Lock upkeep failed. %s", error, exc_info=not expected)
            self._failing.add(chore.__name__)
        else:
            self._failing.discard(chore.__name__)

    def _claims(self) -> list[Tenure]:
        return [
            claim for claim in self.store.claims.copy().values() if not claim.closed
        ]

    def _renew(self) -> None:
        now = monotonic()
        stale = now - self.backend.lease / 3
        if due := [
            claim
            for claim in self._claims()
            if claim.confirmed <= stale and now < claim.renew_until and not claim.lost
        ]:
            self.backend.renew(due)

    def _clear_up(self) -> None:
        store = self.store
        threads = set(threading.enumerate()) if store.claims else ()
        for claim in store.claims.copy().values():
            owner = claim.owner
            if claim.abandoned:
                claim.lose("its handle was dropped")
                store.release_later([claim])
            elif claim.closed or claim.acquired == math.inf:
                continue  # Its owner is busy taking or releasing it.
            elif claim.lost:
                self.dismiss(claim)
            elif (
                isinstance(owner, threading.Thread)
                and owner not in threads
                and owner not in threading.enumerate()  # It may be newer than the set.
            ):
                claim.lose("the thread that held it ended")
                self.dismiss(claim)
                store.strike_off(claim)
                warn_unreleased(claim)

    def dismiss(self, claim: Tenure) -> None:
        """Free what the store may still have of a lost claim, and tell its holders."""
        if self.store.claims.pop(claim.id, None):
            self.retry_release([claim])
            # On another thread: a slow callback must not cost other locks.
            announce = partial(claim.announce_loss, self.backend, claim.handles())
            self._heralds.submit(announce)

    def _retry(self) -> None:
        now = monotonic()
        if not self._unreleased or now < self._next_retry:
            return
        batch = [self._unreleased.popleft() for _ in range(len(self._unreleased))]
        try:
            self.backend.release([claim for _, claim in batch])
        except Exception:
            self._unreleased.extend(entry for entry in batch if entry[0] > now)
            # As long again as the try took, so that renewals get their turn.
            self._next_retry = 2 * monotonic() - now
            raise

    def _publish(self) -> None:
        old = monotonic() - TICK
        self.backend.publish(
            [claim for claim in self._claims() if claim.asked < old and not claim.lost]
        )


def warn_unreleased(claim: Tenure) -> None:
    warnings.warn(
        f"Lock {claim.name!r}, taken at {claim.site}, was never released.",
        ResourceWarning,
        stacklevel=2,
    )
