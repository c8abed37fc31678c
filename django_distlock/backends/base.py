"""The interface between the core and a store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from django.core.checks import CheckMessage

from django_distlock.backends.claims import Claim
from django_distlock.clock import monotonic
from django_distlock.conf import BackendConfig
from django_distlock.exceptions import BackendUnavailable
from django_distlock.records import LockRecord
from django_distlock.waiting import Pause

#: The least and the most that one answer from a store is waited for, in seconds.
MIN_PATIENCE, MAX_PATIENCE = 1.0, 5.0


class BaseBackend(ABC):
    """A store of locks, shared by all threads of a process.

    Methods may block on the store's answer, though for no longer than
    ``patience``, and never on another holder: only ``wait()`` waits, by yielding.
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

    def __init__(self, config: BackendConfig) -> None:
        self.config = config
        self.alias = config.alias
        self.prefix = config.key_prefix
        self.lease = config.lease
        self.patience = max(MIN_PATIENCE, min(self.lease / 3, MAX_PATIENCE))

    @abstractmethod
    def take(self, claims: Sequence[Claim]) -> None:
        """Grant the claims in order, as far as their names are free right now.

        The first that is not granted may stay queued, for ``wait()`` or
        ``release()`` comes next. Those after it must leave no trace.
        """

    @abstractmethod
    def wait(self, claim: Claim) -> Iterator[Pause]:
        """Queue a claim that ``take()`` refused, and yield while ``claim.waiting``.

        Successive steps may run on different threads. A claim that is reported
        lost is replaced by a new one.
        """

    @abstractmethod
    def renew(self, claims: Sequence[Claim]) -> None:
        """Call ``confirm()`` or ``lose()`` on each claim, granted or queued."""

    @abstractmethod
    def release(self, claims: Sequence[Claim]) -> Sequence[Claim]:
        """Remove claims, granted or queued, and return those that were gone already.

        It may be called twice for a claim, and from any thread.
        """

    @abstractmethod
    def token(self, claim: Claim) -> int | None:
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

    def holders(self, name: str) -> list[LockRecord]:
        return [record for record in self.records(name) if record.state == "held"]

    def joins_transactions_on(self, database: str) -> bool:
        """Return whether ``Claim.transaction`` is of use on this database alias."""
        return False

    def check(self, *, connect: bool) -> list[CheckMessage]:
        """Return system check messages; ask the store only if ``connect``."""
        return []

    def publish(self, claims: Sequence[Claim]) -> None:  # noqa: B027
        """Hear, a few times a second, of all claims that have lasted a moment."""

    def rest(self) -> None:  # noqa: B027
        """Close spare connections: no lock has been asked for in a while."""

    def close(self) -> None:  # noqa: B027
        """Close all connections, and end all threads."""

    def before_fork(self) -> None:  # noqa: B027
        """Bring the client to a state in which it is safe to fork."""

    def after_fork_in_parent(self) -> None:  # noqa: B027
        """Undo ``before_fork()``."""

    def after_fork_in_child(self) -> None:  # noqa: B027
        """Disown inherited sockets. The child goes on with a new instance."""

    def patience_for(self, claim: Claim) -> float:
        """Return how long to wait for one answer while acquiring."""
        remaining = claim.deadline - monotonic()
        if remaining > self.patience:
            return self.patience
        return max(MIN_PATIENCE, remaining)

    def unavailable(self, cause: object) -> BackendUnavailable:
        reason = " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
        return BackendUnavailable(
            f"Lock backend {self.alias!r} ({self.location}) is unavailable: {reason}."
            f" Check the server, and DISTLOCK[{self.alias!r}].",
            backend=self.alias,
        )
