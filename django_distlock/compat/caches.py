"""Has packages that cache the ORM's results step aside for reads that must be fresh.

They answer above the cursor, and drop an entry only after the commit that outdates it.
So the next holder of a lock could be given a row from before the last holder's change.
Their switches belong to a thread, and would not follow a block into ``to_thread()``.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured

from django_distlock.compat.hooks import Hook, wrap

#: The caches that we have no way to pass by, each with a module that it loads.
UNSUPPORTED = {
    "django-cache-machine": "caching.base",
    "django-ormcache": "ormcache.queryset",
    "johnny-cache": "johnny.cache",
}

_fresh: ContextVar[bool] = ContextVar("distlock_fresh_reads", default=False)
_conditions: set[Callable[[], bool]] = {_fresh.get}


@contextmanager
def fresh_reads() -> Iterator[None]:
    """Have the queries that run in here answered by the database."""
    _install()
    before = _fresh.set(True)
    try:
        yield
    finally:
        _fresh.reset(before)


def fresh_reads_when(condition: Callable[[], bool]) -> None:
    _conditions.add(condition)
    _install()


def refuse_unsupported() -> None:
    """Raise if the project has a cache that cannot be made to step aside."""
    for package, module in UNSUPPORTED.items():
        if module in sys.modules:
            raise _refusal(package)
    for package, target, name, _ in _patches():
        if not hasattr(target, name):
            raise _refusal(f"This release of {package}")


def exclude_our_tables() -> None:
    """Have cacheops' ``"*.*"`` leave them out: it would not hear of most changes."""
    if apps.is_installed("cacheops"):
        profiles = import_module("cacheops.conf").prepare_profiles()
        profiles.setdefault("django_distlock.*", None)


def _refusal(package: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(
        f"{package} could answer a query from its cache while a lock is held, which"
        " would lose updates. Use django-cacheops 7 or django-cachalot 2 instead."
    )


@functools.cache
def _install() -> None:
    refuse_unsupported()
    for _, target, name, wrapper in _patches():
        wrap(Hook.ORM_CACHES, target, name, wrapper)


def _patches() -> Iterator[tuple[str, object, str, Callable[[Any], Any]]]:
    if apps.is_installed("cacheops"):
        module = import_module("cacheops.transaction")
        state = getattr(module, "TransactionState", None)
        yield "django-cacheops", state, "is_dirty", _for_cacheops
    if apps.is_installed("cachalot"):
        module = import_module("cachalot.monkey_patch")
        yield "django-cachalot", module, "_get_result_or_execute_query", _for_cachalot


def _must_be_fresh() -> bool:
    return any(condition() for condition in tuple(_conditions))


def _for_cacheops(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """It neither reads nor fills its cache in a transaction that it thinks is dirty."""

    def is_dirty(state: Any) -> bool:
        return _must_be_fresh() or original(state)

    return is_dirty


def _for_cachalot(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_result(execute: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if _must_be_fresh():
            return execute()
        return original(execute, *args, **kwargs)

    return get_result
