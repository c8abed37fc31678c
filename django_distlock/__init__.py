"""Locks across processes and hosts for Django, safe by default."""

from django_distlock.db.retries import retry_on_conflict
from django_distlock.exceptions import (
    BackendUnavailable,
    ConditionFailed,
    CounterReserved,
    Deadlock,
    InsufficientFunds,
    InsufficientStock,
    KeyReused,
    LockError,
    LockLost,
    LockTimeout,
    ReservationEnded,
    StaleSnapshot,
    TooManyLocks,
    VersionConflict,
)
from django_distlock.jobs.decorators import exactly_once, no_overlap, once
from django_distlock.locks import Held, atomic_lock, lock
from django_distlock.operations.listing import held_locks
from django_distlock.records import LockRecord

__all__ = [
    "BackendUnavailable",
    "ConditionFailed",
    "CounterReserved",
    "Deadlock",
    "Held",
    "InsufficientFunds",
    "InsufficientStock",
    "KeyReused",
    "LockError",
    "LockLost",
    "LockRecord",
    "LockTimeout",
    "ReservationEnded",
    "StaleSnapshot",
    "TooManyLocks",
    "VersionConflict",
    "atomic_lock",
    "exactly_once",
    "held_locks",
    "lock",
    "no_overlap",
    "once",
    "retry_on_conflict",
]
