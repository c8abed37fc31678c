"""One call of a lock, from asking until release.

An ``Acquisition`` makes a claim for each name, or joins one that its owner already
has. It asks the store once, and hands over to ``waiting`` if a name is busy. The
lock is released when the caller has let go and no transaction keeps it any longer.
"""

from __future__ import annotations

import itertools
import threading
from asyncio import Task, _get_running_loop, current_task
from collections.abc import Callable, Mapping
from contextvars import copy_context
from functools import partial
from time import time_ns
from typing import Any
from weakref import ref

from django_distlock.backends.claims import EXPIRED, Caller, Claim, Stage
from django_distlock.db.fences import FenceRecord
from django_distlock.db.transactions import Transaction
from django_distlock.exceptions import BackendUnavailable, Deadlock, LockLost
from django_distlock.locks import events
from django_distlock.locks.arguments import Options
from django_distlock.locks.runtime import get_runtime
from django_distlock.locks.waiting import Waiter
from django_distlock.signals import lock_acquired
from django_distlock.utils import logger
from django_distlock.utils.background import Steps
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import run_steps

#: In ``Acquisition.kept_by``, stands for the block or the handle itself.
CALLER = "the caller"
_serials = itertools.count()


def current_owner() -> object:
    """Return the running asyncio task or, if there is none, the thread."""
    loop = _get_running_loop()
    return (loop and current_task(loop)) or threading.current_thread()


class Acquisition:
    """``owner`` is who may re-enter it, and ``None`` for a handle."""

    #: The handle to pass to ``on_lost``. It is weak, as the handle refers to us.
    handle: ref[Any] | None = None
    #: Called once, however many of the names are lost.
    on_lost: Callable[[Acquisition], object] | None = None

    def __init__(
        self,
        names: tuple[str, ...],
        options: Options,
        owner: object,
        site: str,
        templates: Mapping[str, str] | None,
    ) -> None:
        #: The caller and the transactions that keep the lock held.
        self.kept_by: set[object] = set()
        self.claims: dict[str, Claim] = {}
        #: True from a block's first line to its last.
        self.in_block = False
        self.names = names
        self.options = options
        self.owner = owner
        self.templates = templates
        self.site = site
        self.runtime = runtime = get_runtime(options.backend)
        #: What the guard knows of each database that the block has used.
        self.fence_records: dict[object, FenceRecord] = {}
        #: Tells it from the others that use the same claims.
        self.serial = next(_serials) % 16**6
        self.asked = monotonic()
        timeout = options.timeout
        self.timeout = runtime.backend.config.timeout if timeout is None else timeout
        if options.shared and not runtime.backend.supports_shared:
            raise ValueError(
                f"Lock backend {options.backend!r} ({type(runtime.backend).__name__})"
                " has no shared locks. Drop shared=True, or use another backend."
            )

    def acquire(
        self,
        transaction: Transaction | None = None,
        write_lock: str = "",
        *,
        only_if_free: bool = False,
    ) -> None:
        """Get all of the names on this thread, or raise and keep none."""
        try:
            outage = None
            if new := self._claim(only_if_free, None, transaction, write_lock):
                try:
                    self.runtime.backend.take(new)
                except BackendUnavailable as error:
                    outage = error
                if outage or not self._hand_out(new):
                    run_steps(self._wait(new, outage, only_if_free))
                if lock_acquired.receivers:
                    self._announce(new)
        except BaseException:
            self._give_up()
            raise

    async def aacquire(self, *, only_if_free: bool = False) -> None:
        """The same, without blocking the event loop."""
        backend = self.runtime.backend
        try:
            outage = None
            if new := self._claim(only_if_free, _get_running_loop(), None, ""):
                try:
                    await backend.atake(new)
                except BackendUnavailable as error:
                    outage = error
                if outage or not self._hand_out(new):
                    steps = self._wait(new, outage, only_if_free)
                    await backend.workers.drive(steps, new[0].deadline)
                if lock_acquired.receivers:  # They may block.
                    await backend.workers.call(partial(self._announce, new))
        except GeneratorExit:  # The task was dropped, and can await no more.
            backend.workers.submit(self._give_up)
            raise
        except BaseException:
            await backend.workers.call(self._give_up)
            raise

    def _claim(
        self,
        only_if_free: bool,
        loop: object,
        transaction: Transaction | None,
        write_lock: str,
    ) -> list[Claim]:
        """Re-enter what the owner already has, and return new claims for the rest."""
        options = self.options
        runtime = self.runtime
        owner = self.owner
        caller = Caller(
            owner,
            id(owner or current_owner()),
            self.site,
            options.label,
            self.asked,
            time_ns(),
            copy_context(),
            options.max_hold,
            loop,
            transaction,
            write_lock,
        )
        deadline = self.asked
        if not (only_if_free or options.at_once):
            deadline += self.timeout
        self.kept_by.add(CALLER)
        new = []
        for name in self.names:
            claim = runtime.owned.get((owner, name))
            if claim and not claim.closed and events.users_of(claim):
                self._check_reentry(claim)
                claim.users.append(ref(self))
                self.claims[name] = claim
                continue
            template = self.templates[name] if self.templates else name
            claim = Claim(
                name, options.shared, options.limit, deadline, caller, template
            )
            claim.users.append(ref(self))
            self.claims[name] = claim
            runtime.add(claim)
            new.append(claim)
        return new

    def _check_reentry(self, claim: Claim) -> None:
        if claim.lost:
            raise self._loss_error(claim)
        is_exclusive = claim.limit == 1 and not claim.shared
        both_shared = claim.shared and self.options.shared
        both_semaphores = claim.limit > 1 and self.options.limit > 1
        if not (is_exclusive or both_shared or both_semaphores):
            mode = "shared" if claim.shared else f"with limit={claim.limit}"
            raise Deadlock(
                f"Lock {claim.name!r} is already held {mode} by this very caller,"
                " which would wait for itself. Take the stronger lock first.",
                name=claim.name,
                backend=self.options.backend,
            )

    def _hand_out(self, claims: list[Claim]) -> bool:
        """Mark the claims as held, if all of them are granted and still good."""
        now = monotonic()
        for claim in claims:
            if not claim.granted or claim.loss or now > claim.expires:
                return False
        for claim in claims:
            claim.stage = Stage.HELD
            claim.acquired = now
        return True

    def _wait(
        self, new: list[Claim], outage: BackendUnavailable | None, only_if_free: bool
    ) -> Steps:
        at_once = self.options.at_once
        timeout: float | None = self.timeout
        if only_if_free:
            timeout = None
        elif at_once:
            timeout = 0
        waiter = Waiter(self.runtime, self.claims, new, timeout, at_once=at_once)
        yield from waiter.steps(outage)
        while not self._hand_out(waiter.claims):  # One was lost at the last moment.
            yield from waiter.steps(None)

    def _announce(self, new: list[Claim]) -> None:
        waited = monotonic() - self.asked
        for claim in new:
            events.send(lock_acquired, self.runtime.backend, claim, waited=waited)

    def _give_up(self) -> None:
        """Undo an acquisition that failed, or was interrupted or cancelled."""
        self.release()
        # Its last request may reach the store after that release, so repeat it.
        unanswered = [claim for claim in self.claims.values() if not claim.granted]
        self.runtime.renewer.release_later(unanswered)

    @property
    def deadline(self) -> float:
        return self.asked + self.timeout

    @property
    def active(self) -> bool:
        """Whether its block is running, in this process, and has not let go."""
        return self.in_block and CALLER in self.kept_by and not self.runtime.inherited

    @property
    def on_event_loop(self) -> bool:
        return isinstance(self.owner, Task)

    @property
    def lost(self) -> bool:
        for claim in self.claims.values():
            if claim.lost:
                return True
        return False

    def check(self) -> None:
        for claim in self.claims.values():
            if claim.lost:
                raise self._loss_error(claim)

    def check_at_exit(self) -> None:
        """A forked child may leave its parent's block, though it never had the lock."""
        if self.lost and not self.runtime.inherited:
            self.check()

    def _loss_error(self, claim: Claim) -> LockLost:
        return LockLost(
            f"Lock {claim.name!r} was lost: {claim.loss or EXPIRED}.",
            name=claim.name,
            backend=self.options.backend,
        )

    def token(self, name: str) -> int:
        claim = self.claims[name]
        if claim.token is None:
            self.check()
            if not self.kept_by:
                raise LockLost(
                    f"Lock {name!r} is released; read its token sooner.",
                    name=name,
                    backend=self.options.backend,
                )
            claim.token = self.runtime.backend.token(claim)
            if claim.token is None:
                claim.lose()
                raise self._loss_error(claim)
        return claim.token

    def keep_until_end_of(self, transaction: Transaction) -> None:
        if transaction not in self.kept_by:
            transaction.at_end(partial(self.release, transaction))
            self.kept_by.add(transaction)

    def release(self, reason: object = CALLER) -> None:
        """Let go, from any thread. The last of ``kept_by`` to do so frees the lock."""
        try:
            if claims := self._let_go(reason):
                self.runtime.release(claims)
        except BackendUnavailable as error:
            # The caller's work is done, and raising would tell it otherwise.
            logger.warning("A release will be retried. %s", error)

    async def arelease(self) -> None:
        try:
            if claims := self._let_go(CALLER):
                await self.runtime.arelease(claims)
        except BackendUnavailable as error:
            logger.warning("A release will be retried. %s", error)

    def _let_go(self, reason: object) -> list[Claim]:
        """Return the claims that nobody needs any longer."""
        try:
            self.kept_by.remove(reason)
        except KeyError:
            return []  # It has let go before, perhaps on another thread.
        if self.kept_by or self.runtime.inherited:
            return []
        unused = []
        for claim in self.claims.values():
            if len(claim.users) > 1:
                claim.users.remove(ref(self))
            else:
                unused.append(claim)
        return unused

    def call_on_lost(self) -> None:
        on_lost = self.on_lost
        self.on_lost = None
        if on_lost:
            on_lost(self)

    def __del__(self) -> None:
        if self.kept_by and self.claims and not self.lost:
            events.never_released(next(iter(self.claims.values())))
