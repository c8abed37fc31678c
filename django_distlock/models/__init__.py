"""Managers, fields and mixins for your models.

``mixins`` and ``querysets`` have the methods that users call. They are built on
``versions``, ``counters``, ``rows`` and ``tables``, each of which imports only from
those that come after it.
"""

from django_distlock.models import registration as registration
from django_distlock.models import tables as tables
from django_distlock.models.counters.reservations import Reservation
from django_distlock.models.fields import VersionField
from django_distlock.models.mixins import (
    AvailableBalance,
    AvailableStock,
    BalanceMixin,
    StockMixin,
    VersionedMixin,
)
from django_distlock.models.querysets import LockingManager, LockingQuerySet
from django_distlock.models.tables.counters import JournalEntry

__all__ = [
    "AvailableBalance",
    "AvailableStock",
    "BalanceMixin",
    "JournalEntry",
    "LockingManager",
    "LockingQuerySet",
    "Reservation",
    "StockMixin",
    "VersionField",
    "VersionedMixin",
]
