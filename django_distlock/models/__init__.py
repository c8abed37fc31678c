"""Managers, fields and mixins for your models.

``mixins`` and ``querysets`` have the methods that users call. They are built on
``versions``, ``counters``, ``rows`` and ``tables``, each of which imports only from
those that come after it. Django loads this package at start-up to find the tables, so
the rest is imported only when a project asks for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from django_distlock.models import tables as tables
from django_distlock.models.counters import Reservation
from django_distlock.models.tables.counters import JournalEntry

if TYPE_CHECKING:
    from django_distlock.models.fields import VersionField
    from django_distlock.models.mixins import (
        AvailableBalance,
        AvailableStock,
        BalanceMixin,
        ReservedFunds,
        ReservedStock,
        StockMixin,
        VersionedMixin,
    )
    from django_distlock.models.querysets import LockingManager, LockingQuerySet
else:  # Or type checkers would accept any name.

    def __getattr__(name):
        if name in __all__:
            for part in "fields", "querysets", "mixins":
                module = import_module(f"{__name__}.{part}")
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AvailableBalance",
    "AvailableStock",
    "BalanceMixin",
    "JournalEntry",
    "LockingManager",
    "LockingQuerySet",
    "Reservation",
    "ReservedFunds",
    "ReservedStock",
    "StockMixin",
    "VersionField",
    "VersionedMixin",
]
