"""Locks across processes and hosts for Django, safe by default."""

from django_distlock.core.atomic import atomic_lock
from django_distlock.core.held import Held
from django_distlock.core.locks import lock
from django_distlock.exceptions import (
    BackendUnavailable,
    Deadlock,
    InsufficientFunds,
    InsufficientStock,
    LockError,
    LockLost,
    LockTimeout,
    StaleSnapshot,
    VersionConflict,
)
from django_distlock.jobs.decorator import once
from django_distlock.operations.listing import held_locks
from django_distlock.records import LockRecord
from django_distlock.retries import retry_on_conflict

__all__ = [
    "BackendUnavailable",
    "Deadlock",
    "Held",
    "InsufficientFunds",
    "InsufficientStock",
    "LockError",
    "LockLost",
    "LockRecord",
    "LockTimeout",
    "StaleSnapshot",
    "VersionConflict",
    "atomic_lock",
    "held_locks",
    "lock",
    "once",
    "retry_on_conflict",
]
