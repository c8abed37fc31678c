"""The interface between the core and a store.

The core, in ``locks``, owns arguments, re-entry, timeouts, renewal and transactions.
A backend only translates the methods below to its store. ``locmem.py`` is the
shortest example.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from django.core.checks import CheckMessage

from django_distlock.backends.claims import Claim, State
from django_distlock.conf import BackendConfig
from django_distlock.exceptions import BackendUnavailable
from django_distlock.records import LockRecord
from django_distlock.utils.background import Workers
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import Pause

#: The least and the most that one answer from a store is waited for, in seconds.
MIN_IO_TIMEOUT = 1.0
MAX_IO_TIMEOUT = 5.0
#: Seconds in which a request that is still on its way will have reached the store.
IN_FLIGHT = 0.1

T = TypeVar("T")


class BaseBackend(ABC, Generic[State]):
    """A store of locks, shared by all threads of a process.

    Methods may block on the store's answer, though for no longer than
    ``io_timeout``, and never on another holder: only ``wait()`` waits, by yielding.
    They report by calling the claims' methods, and raise ``unavailable()`` when
    the store does not answer. The constructor validates, but does no I/O.
    """

    #: ``shared=True`` is available.
    supports_shared = True
    #: Waiters are served in the order of their arrival.
    supports_fairness = True
    #: The store wakes a waiter, which need not poll.
    supports_push = True

    #: Where the store is, for people. It must hold no secret.
    location = ""
    #: The ``DATABASES`` alias that the locks live in, if any, and its NAME then.
    database: str | None = None
    database_name: object = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A parent's own atake() would pass over the take() that a subclass adds.
        for method, twin in ("take", "atake"), ("release", "arelease"):
            if method in cls.__dict__ and twin not in cls.__dict__:
                setattr(cls, twin, getattr(BaseBackend, twin))

    def __init__(self, config: BackendConfig) -> None:
        self.config = config
        self.alias = config.alias
        self.prefix = config.key_prefix
        self.lease = config.lease
        self.workers = Workers(config.alias)
        self.io_timeout = max(MIN_IO_TIMEOUT, min(self.lease / 3, MAX_IO_TIMEOUT))

    @abstractmethod
    def take(self, claims: Sequence[Claim[State]]) -> None:
        """Grant the claims in order, as far as their names are free right now.

        The first that is not granted may stay queued, for ``wait()`` or
        ``release()`` comes next. Those after it must leave no trace.
        """

    @abstractmethod
    def wait(self, claim: Claim[State]) -> Iterator[Pause]:
        """Queue a claim that ``take()`` refused, and yield while ``claim.waiting``.

        Successive steps may run on different threads. A claim that is reported
        lost is replaced by a new one.
        """

    @abstractmethod
    def renew(self, claims: Sequence[Claim[State]]) -> None:
        """Call ``confirm()`` or ``lose()`` on each claim, granted or queued."""

    @abstractmethod
    def release(self, claims: Sequence[Claim[State]]) -> Sequence[Claim[State]]:
        """Remove claims, granted or queued, and return those that were gone already.

        It may be called twice for a claim, and from any thread.
        """

    @abstractmethod
    def token(self, claim: Claim[State]) -> int | None:
        """Return a number above all earlier holders', or ``None`` if not held."""

    @abstractmethod
    def records(self, name: str | None = None) -> list[LockRecord]:
        """List the claims on one name or on all, each name's in queue order."""

    @abstractmethod
    def force(self, record: LockRecord) -> bool:
        """Remove this very claim, whoever made it. Return whether it was there."""

    @abstractmethod
    def ping(self) -> None:
        """Make one round trip to the store."""

    async def atake(self, claims: Sequence[Claim[State]]) -> None:
        """``take()`` for an event loop. By default, a worker thread calls it.

        Override it to do the I/O on the loop. If it is cancelled, ``release()``
        comes next, perhaps on another thread.
        """
        await self.workers.call(lambda: self.take(claims), claims[0].deadline)

    async def arelease(self, claims: Sequence[Claim[State]]) -> Sequence[Claim[State]]:
        """``release()`` for an event loop. By default, a worker thread calls it."""
        return await self.workers.call(lambda: self.release(claims))

    def interrupt(self, claim: Claim[State]) -> None:
        """End a ``wait()`` early, from another thread, because it is in a deadlock.

        Only a ``wait()`` that blocks between its yields needs more than this.
        """
        claim.wake()

    def holders(self, name: str) -> list[LockRecord]:
        return [record for record in self.records(name) if record.state == "held"]

    def joins_transactions_on(self, database: str) -> bool:
        """Return whether ``Claim.transaction`` is of use on this database alias."""
        return False

    def check(self, *, connect: bool) -> list[CheckMessage]:
        """Return system check messages; ask the store only if ``connect``."""
        return []

    def publish(self, claims: Sequence[Claim[State]]) -> None:
        """Hear, a few times a second, of all claims that have lasted a moment."""

    def rest(self) -> None:
        """Close spare connections: no lock has been asked for in a while."""

    def close(self) -> None:
        """Close all connections, and end all threads."""

    def before_fork(self) -> None:
        """Bring the client to a state in which it is safe to fork."""

    def after_fork_in_parent(self) -> None:
        """Undo ``before_fork()``."""

    def after_fork_in_child(self) -> None:
        """Disown inherited sockets. The child goes on with a new instance."""

    def io_timeout_for(self, claim: Claim[State]) -> float:
        """Return how long to wait for one answer while acquiring."""
        remaining = claim.deadline - monotonic()
        if remaining > self.io_timeout:
            return self.io_timeout
        return max(MIN_IO_TIMEOUT, remaining)

    def unavailable(self, cause: object) -> BackendUnavailable:
        reason = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
        return BackendUnavailable(
            f"Lock backend {self.alias!r} ({self.location}) is unavailable: {reason}."
            f" Check the server, and DISTLOCK[{self.alias!r}].",
            backend=self.alias,
        )


class PendingReleases(Generic[T]):
    """Releases that a store has yet to confirm. ``release()`` tries some again."""

    def __init__(self, release: Callable[[list[T]], object], lease: float) -> None:
        self._release = release
        self._lease = lease
        #: Each release, with the time to give up on it.
        self._entries: deque[tuple[T, float]] = deque()
        self._next_try = 0.0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, items: Iterable[T]) -> None:
        now = monotonic()
        if not self._entries:
            self._next_try = now + IN_FLIGHT
        # After two leases out of reach, the store has dropped them by itself.
        self._entries.extend([(item, now + 2 * self._lease) for item in items])

    def retry(self) -> None:
        if monotonic() >= self._next_try:
            self.flush()

    def flush(self) -> None:
        started = monotonic()
        batch = [self._entries.popleft() for _ in range(len(self._entries))]
        try:
            if batch:
                self._release([item for item, _ in batch])
        except Exception:
            self._entries.extend([entry for entry in batch if entry[1] > started])
            # Rest for as long as the try took, so that renewals get their turn.
            self._next_try = 2 * monotonic() - started
            raise
