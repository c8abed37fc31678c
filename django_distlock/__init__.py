"""Locks across processes and hosts for Django, safe by default."""

from django_distlock.core.held import Held
from django_distlock.core.locks import atomic_lock, lock
from django_distlock.exceptions import (
    BackendUnavailable,
    Deadlock,
    LockError,
    LockLost,
    LockTimeout,
    StaleSnapshot,
)
from django_distlock.operations.listing import held_locks
from django_distlock.records import LockRecord

__all__ = [
    "BackendUnavailable",
    "Deadlock",
    "Held",
    "LockError",
    "LockLost",
    "LockRecord",
    "LockTimeout",
    "StaleSnapshot",
    "atomic_lock",
    "held_locks",
    "lock",
]
