"""Locks across processes and hosts for Django, safe by default."""

from importlib import import_module
from typing import TYPE_CHECKING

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

#: The names that are imported on first use, so that start-up does not pay for them.
_MODULES = {
    "Held": "locks",
    "atomic_lock": "locks",
    "exactly_once": "jobs.decorators",
    "held_locks": "operations.listing",
    "lock": "locks",
    "no_overlap": "jobs.decorators",
    "once": "jobs.decorators",
    "retry_on_conflict": "db.retries",
}

if TYPE_CHECKING:
    from django_distlock.db.retries import retry_on_conflict
    from django_distlock.jobs.decorators import exactly_once, no_overlap, once
    from django_distlock.locks import Held, atomic_lock, lock
    from django_distlock.operations.listing import held_locks
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
