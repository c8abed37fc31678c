"""Every error that the library raises. All of them pickle, facts included."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError

if TYPE_CHECKING:
    from django_distlock.records import LockRecord


class LockError(Exception):
    """A lock could not be taken or kept."""

    def __init__(self, message: str = "", *, name: str = "", backend: str = "") -> None:
        super().__init__(message)
        self.name = name
        self.backend = backend


class LockTimeout(LockError):
    """Someone else held the lock for the whole ``timeout``; see ``holders``."""

    def __init__(
        self,
        message: str = "",
        *,
        name: str = "",
        backend: str = "",
        timeout: float = 0,
        holders: Sequence[LockRecord] = (),
    ) -> None:
        super().__init__(message, name=name, backend=backend)
        self.timeout = timeout
        self.holders = list(holders)


class LockLost(LockError):
    """The lock was held, and may now be someone else's."""


class BackendUnavailable(LockError):
    """The store did not answer, or refused to work."""


class Deadlock(LockError):
    """The wait could never end. ``cycle`` has its waiters, if they are known."""

    def __init__(
        self,
        message: str = "",
        *,
        name: str = "",
        backend: str = "",
        cycle: Sequence[LockRecord] = (),
    ) -> None:
        super().__init__(message, name=name, backend=backend)
        self.cycle = list(cycle)


class StaleSnapshot(LockError, OperationalError):
    """The open transaction could not see what the lock's last holder wrote.

    It is an ``OperationalError`` so that whatever retries transactions retries it.
    """


class TooManyLocks(LockError, ValueError):
    """One more lock would leave the database too little room for its other clients."""


class VersionConflict(Exception):
    """The row changed, or was deleted, after this copy of it was read.

    ``field`` held ``expected`` then, and holds ``found`` now: ``None`` if deleted.
    """

    #: From a serializer, the row as it would show it now.
    current: dict[str, Any] | None = None

    def __init__(
        self,
        message: str = "",
        *,
        model: str = "",
        pk: object = None,
        field: str = "",
        expected: object = None,
        found: object = None,
    ) -> None:
        super().__init__(message)
        self.model = model
        self.pk = pk
        self.field = field
        self.expected = expected
        self.found = found


class CounterReserved(VersionConflict):
    """A number was assigned to a counter while the amount ``reserved`` was off it."""

    def __init__(
        self, message: str = "", *, reserved: int | Decimal = 0, **facts: Any
    ) -> None:
        super().__init__(message, **facts)
        self.reserved = reserved


class Shortage(NamedTuple):
    pk: Any
    requested: int | Decimal
    available: int | Decimal

    @property
    def short_by(self) -> int | Decimal:
        return self.requested - self.available


class Insufficient(Exception):
    """``shortages`` has every row that fell short; the other facts are the first's."""

    def __init__(
        self, message: str = "", *, model: str = "", shortages: Sequence[Shortage] = ()
    ) -> None:
        super().__init__(message)
        self.model = model
        self.shortages = list(shortages)
        first = shortages[0] if shortages else Shortage(None, 0, 0)
        self.pk, self.requested, self.available = first
        self.short_by = first.short_by


class InsufficientStock(Insufficient):
    """There is less in stock than was asked for."""


class InsufficientFunds(Insufficient):
    """The balance is less than was asked for."""


class ConditionFailed(Exception):
    """A change's ``where`` did not hold. ``pks`` has each such row."""

    def __init__(
        self, message: str = "", *, model: str = "", pks: Sequence[Any] = ()
    ) -> None:
        super().__init__(message)
        self.model = model
        self.pks = list(pks)
        self.pk = pks[0] if pks else None


class KeyReused(Exception):
    """``key`` was already used for other work. ``model`` is set for a counter's key."""

    def __init__(self, message: str = "", *, key: str = "", model: str = "") -> None:
        super().__init__(message)
        self.key = key
        self.model = model


class ReservationEnded(Exception):
    """The reservation ``pk`` has already ended, and is now in ``state``."""

    def __init__(
        self,
        message: str = "",
        *,
        pk: object = None,
        key: str | None = None,
        state: str = "",
    ) -> None:
        super().__init__(message)
        self.pk = pk
        self.key = key
        self.state = state


class UnknownBackend(ImproperlyConfigured, ValueError):
    """The alias is not in ``DISTLOCK``: either the call or the setting is wrong."""


class ClientMissing(ImproperlyConfigured):
    """The package that talks to a backend's store is not installed."""
