"""The list of all that we patch in Django and in other packages.

Installing the app patches nothing. Each feature installs its own hooks when it is
first used, through ``wrap()``, and they stay for the life of the process.
"""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from typing import Any

from django_distlock.utils.process import at_fork


class Hook(enum.Enum):
    """The value names the module of this package that has the patch."""

    #: Follows commits, rollbacks and savepoints. Blocks and versioned saves need it.
    TRANSACTIONS = "connections: transactions"
    #: Shows us each statement. Blocks and keyed work need it.
    CURSORS = "cursors: statements"
    #: Sends a block's reads to the database that it would write to.
    ROUTER = "connections: the router"
    #: Has django-cacheops and django-cachalot step aside for reads that must be fresh.
    ORM_CACHES = "caches: other packages"
    #: Closes our connections before a test database is dropped.
    TEST_DATABASES = "connections: the test runner"
    #: Runs a view decorator after Django Ninja has authenticated the caller.
    NINJA = "views: Ninja"
    #: Extends the managers of a model with a version or a counter, and surrounds the
    #: methods that it has to save, delete, move, draft or log in.
    GUARDED_MODELS = "models: the project's models"
    #: Has django-reversion and django-pghistory keep a row's version and counters.
    REVERTS = "packages: reverts"
    #: Gives the new version to Wagtail's editor after it saves in the background.
    AUTOSAVES = "packages: Wagtail's forms"


#: The hooks that have been installed so far.
installed: set[Hook] = set()

_wrapped: set[tuple[object, str]] = set()
_mutex = threading.RLock()


def wrap(hook: Hook, target: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Replace an attribute with ``wrapper(original)``, unless that has been done."""
    with _mutex:
        if (target, name) not in _wrapped:
            original = getattr(target, name, None)
            setattr(target, name, wrapper(original))
            _wrapped.add((target, name))
            installed.add(hook)


def _replace_mutex() -> None:
    global _mutex
    _mutex = threading.RLock()  # Another thread may have had it at the fork.


at_fork(after_in_child=_replace_mutex)
