"""Every error that the library raises. All of them pickle, facts included."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from django.core.exceptions import ImproperlyConfigured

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
    """The wait could never end."""


class StaleSnapshot(LockError):
    """The open transaction could not see what the lock's last holder wrote."""


class UnknownBackend(ImproperlyConfigured, ValueError):
    """The alias is not in ``DISTLOCK``: either the call or the setting is wrong."""


class ClientMissing(ImproperlyConfigured):
    """The package that talks to a backend's store is not installed."""
