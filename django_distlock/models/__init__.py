"""Managers, fields and mixins for your models.

Row locks: ``querysets`` has the methods, ``strategies`` the waiting, and ``rows`` the
statements. Versions: ``saving`` guards one row and ``bulk`` many, by what ``memory``
says that an instance has read. Counters: ``mixins`` has the methods. Each makes a
change (``changes``, ``applying``) to a column (``counters``), under the locks of
``ledger`` or by one of the ``shortcuts``.
"""

from django_distlock.models import preparing as preparing
from django_distlock.models import tables as tables
from django_distlock.models.fields import VersionField
from django_distlock.models.mixins import (
    AvailableBalance,
    AvailableStock,
    BalanceMixin,
    StockMixin,
    VersionedMixin,
)
from django_distlock.models.querysets import LockingManager, LockingQuerySet
from django_distlock.models.reservations import Reservation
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
