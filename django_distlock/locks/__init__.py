"""The core: all that is the same on every store.

``docs/internals.rst`` follows one lock through these modules. The layers above
import from here, and from ``arguments``.
"""

from django_distlock.locks.api import Keywords, lock
from django_distlock.locks.arguments import defining_site
from django_distlock.locks.atomic import atomic_lock
from django_distlock.locks.deadlocks import find_cycles
from django_distlock.locks.handle import Held, lease_left
from django_distlock.locks.runtime import get_backend, list_records

__all__ = [
    "Held",
    "Keywords",
    "atomic_lock",
    "defining_site",
    "find_cycles",
    "get_backend",
    "lease_left",
    "list_records",
    "lock",
]
