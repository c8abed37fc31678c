"""The handle of a lock that is held."""

from __future__ import annotations

import weakref
from asyncio import get_running_loop
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from time import monotonic
from types import TracebackType

from django_distlock.core.acquisition import contend, take_if_free
from django_distlock.core.keeper import warn_unreleased
from django_distlock.core.options import Options, calling_site, current_owner
from django_distlock.core.registry import get_store, stores
from django_distlock.core.tenure import Tenure, logger
from django_distlock.core.workers import Steps
from django_distlock.db.transactions import Transaction
from django_distlock.exceptions import BackendUnavailable, LockError, LockLost

#: The locks inside whose ``unguarded()`` the running code is.
unguarded: ContextVar[tuple[Held, ...]] = ContextVar("distlock_unguarded", default=())


class Held:
    """What ``with lock(...)`` and ``acquire()`` give."""

    #: An item for each thing that keeps the lock: the block, and transactions.
    _pins: list[bool] = []
    _transaction: Transaction | None = None
    loop: object = None

    def __init__(self, options: Options, owner: object, timeout: float | None) -> None:
        store = stores.get(options.backend) or get_store(options.backend)
        if options.shared and not store.backend.supports_shared:
            raise ValueError(
                f"Lock backend {options.backend!r} ({type(store.backend).__name__})"
                " has no shared locks. Drop shared=True, or use another backend."
            )
        self.store = store
        self.options = options
        self.owner = owner
        self.asker = id(owner or current_owner())
        self.claims: dict[str, Tenure] = {}
        self.timeout = store.backend.config.timeout if timeout is None else timeout
        #: Has an item from acquisition until the block is left or ``release()``.
        self.active: list[bool] = []
        self.site = options.site or calling_site(3)
        self.asked = monotonic()
        self.deadline = self.asked + self.timeout

    # What users call

    @property
    def names(self) -> tuple[str, ...]:
        return self.options.names

    @property
    def lost(self) -> bool:
        """Whether someone else may now hold the lock."""
        for claim in self.claims.values():  # noqa: SIM110 (any() is slower)
            if claim.lost:
                return True
        return False

    def check(self) -> None:
        """Raise ``LockLost`` if the lock is lost."""
        for claim in self.claims.values():
            if claim.lost:
                raise claim.loss_error(self.options.backend)

    @property
    def tokens(self) -> dict[str, int]:
        """The fencing token of each name."""
        return {name: self._token(self.claims[name]) for name in self.names}

    @property
    def token(self) -> int:
        """A number above every earlier holder's. The first read asks the store."""
        return max(self.tokens.values())

    async def atoken(self) -> int:
        return await self.store.workers.call(lambda: self.token)

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        """Let writes through though the lock is lost, to record that it was."""
        before = unguarded.set((*unguarded.get(), self))
        try:
            yield
        finally:
            unguarded.reset(before)

    def release(self) -> None:
        """Let go of the lock, from any thread. A second call does nothing."""
        try:
            self.active.pop()  # Of two threads that release at once, one gets it.
        except IndexError:
            return
        self.unpin()

    async def arelease(self) -> None:
        if self.store.inherited:
            self.release()
        elif self.active:
            await self.store.workers.call(self.release)

    def __enter__(self) -> Held:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.release()
        if kind is None and not self.store.inherited:
            self.check()

    async def __aenter__(self) -> Held:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self.arelease()
        self.__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        state = "lost" if self.lost else "held" if self._pins else "released"
        return f"<Held {', '.join(map(repr, self.names))}: {state}>"

    def __del__(self) -> None:
        if self._pins and self.claims and not self.lost:
            warn_unreleased(next(iter(self.claims.values())))

    # What the rest of the core calls

    def take(
        self, carrier: Transaction | None = None, *, quietly: bool = False
    ) -> None:
        """Acquire on this thread, perhaps through the caller's own transaction."""
        self._transaction = carrier
        try:
            if new := self._begin():
                with closing(contend(self, new, quietly)) as steps:
                    for pause in steps:
                        pause.wait()
        except BaseException as error:
            self.release()
            if not isinstance(error, LockError):
                # An interrupted request may reach the store after its release.
                unanswered = [c for c in self.claims.values() if not c.granted]
                self.store.keeper.retry_release(unanswered)
            raise

    async def atake(self, *, quietly: bool = False) -> None:
        self.loop = get_running_loop()
        await self.store.workers.drive(
            self._steps(quietly), self.deadline, self.release
        )

    def _steps(self, quietly: bool) -> Steps:
        if new := self._begin():
            yield from contend(self, new, quietly)

    def _begin(self) -> list[Tenure] | None:
        """Take what is free. Return the new claims, if any of them has to wait."""
        self._pins = [True]
        self.active.append(True)
        options, owned, new = self.options, self.store.owned, []
        for name in options.names:
            claim = owned.get((self.owner, name)) if owned else None
            if claim and not claim.closed and not claim.abandoned:
                claim.reenter(options.shared, options.limit, options.backend)
                claim.users[id(self)] = weakref.ref(self)
                self.claims[name] = claim
            else:
                new.append(self.add_claim(name))
        return None if not new or take_if_free(self, new) else new

    @property
    def was_granted(self) -> bool:
        return sum(claim.granted for claim in self.claims.values()) == len(self.names)

    @property
    def reentered(self) -> bool:
        """Whether the owner already held all of the names."""
        return all(len(claim.users) > 1 for claim in self.claims.values())

    def add_claim(self, name: str) -> Tenure:
        options = self.options
        claim = Tenure(
            name,
            options.shared,
            options.limit,
            self.deadline,
            options.label,
            self.site,
            self.owner,
        )
        claim.asked = self.asked
        claim.asker = self.asker
        claim.transaction = self._transaction
        claim.loop = self.loop
        if options.templates:
            claim.template = options.templates[name]
        claim.users = {id(self): weakref.ref(self)}
        self.claims[name] = claim
        self.store.claims[claim.id] = claim
        if self.owner is not None:
            self.store.owned[self.owner, name] = claim
        return claim

    def drop_claims(self, names: Iterable[str]) -> list[Tenure]:
        """Undo ``add_claim()``, and return what the caller has to release."""
        return [self.claims.pop(name) for name in names if name in self.claims]

    def fence_deadline(self, start: float) -> float:
        return start + (self.options.fence_timeout or self.timeout)

    def pin(self, transaction: Transaction) -> None:
        """Keep the lock until a transaction has ended."""
        transaction.at_end(self.unpin)
        self._pins.append(True)

    def unpin(self) -> None:
        self._pins.pop()
        if self._pins:
            return
        ended = []
        for claim in self.claims.values():
            if len(claim.users) > 1:
                del claim.users[id(self)]
            else:
                ended.append(claim)
        try:
            self.store.release(ended)
        except BackendUnavailable as error:
            # The caller's work is done, and raising would tell it otherwise.
            logger.warning("A release will be retried. %s", error)

    def mourn(self) -> None:
        """Call ``on_lost``, once however many names are lost."""
        first = object()
        if self.options.on_lost and vars(self).setdefault("_mourned", first) is first:
            self.options.on_lost(self)

    def _token(self, claim: Tenure) -> int:
        if claim.token is None:
            self.check()
            if not self._pins:
                raise LockLost(
                    f"Lock {claim.name!r} is released; read its token sooner.",
                    name=claim.name,
                    backend=self.options.backend,
                )
            claim.token = self.store.backend.token(claim)
            if claim.token is None:
                claim.lose()
                raise claim.loss_error(self.options.backend)
        return claim.token
