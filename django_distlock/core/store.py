"""One backend, with this process's claims on it."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import FORGOTTEN
from django_distlock.core.keeper import Keeper
from django_distlock.core.tenure import Tenure, logger
from django_distlock.core.workers import Workers
from django_distlock.exceptions import BackendUnavailable
from django_distlock.signals import lock_released


class Store:
    def __init__(self, backend: BaseBackend) -> None:
        self.backend = backend
        #: Every claim until it has been released. Whoever pops one announces its end.
        self.claims: dict[str, Tenure] = {}
        #: The claims of open blocks, by owner and name, for re-entry.
        self.owned: dict[tuple[object, str], Tenure] = {}
        self.workers = Workers(backend.alias)
        self.keeper = Keeper(self)
        #: True in a forked child, where the claims are still the parent's.
        self.inherited = False

    def release(self, claims: Sequence[Tenure]) -> None:
        """Take claims out of the store. If that fails, the keeper goes on trying."""
        now, known = monotonic(), []
        try:
            for claim in claims:
                claim.close(now)
                if claim.state is not None and claim.id in self.claims:
                    known.append(claim)
            for gone in self.backend.release(known) if known else ():
                gone.loss = gone.loss or FORGOTTEN
        except BaseException:
            self.keeper.retry_release([c for c in claims if c.id in self.claims])
            raise
        finally:
            for claim in claims:
                if self.strike_off(claim) and claim.acquired <= now:
                    if claim.loss:
                        claim.announce_loss(self.backend, claim.handles())
                    elif lock_released.receivers:
                        claim.send(
                            lock_released, self.backend, held=now - claim.acquired
                        )

    def release_later(self, claims: Sequence[Tenure]) -> None:
        """Leave claims to the keeper, rather than wait on a store that has failed."""
        for claim in claims:
            claim.close(monotonic())
        self.keeper.retry_release(claims)
        for claim in claims:
            self.strike_off(claim)

    def strike_off(self, claim: Tenure) -> bool:
        if (
            claim.owner is not None
            and self.owned.get(key := (claim.owner, claim.name)) is claim
        ):
            del self.owned[key]
        return self.claims.pop(claim.id, None) is not None

    def close(self) -> None:
        """Give up all locks and connections."""
        self.keeper.stop()
        claims = list(self.claims.copy().values())
        for claim in claims:
            claim.lose("its backend was closed")
        try:
            self.release(claims)
        except BackendUnavailable as error:
            logger.warning("Locks are left to expire. %s", error)
        self.backend.close()

    def after_fork_in_child(self) -> None:
        self.inherited = True
        for claim in self.claims.values():
            claim.loss = "it belongs to the parent of this forked process"
        self.claims.clear()
        self.backend.after_fork_in_child()
