"""The three ways of keeping other writers off some rows.

"pessimistic" takes row locks. "optimistic" takes none, and relies on the version. The
alias of a lock backend queues on a named lock, and then takes the row locks.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import transaction
from django.db.models import Model
from django.dispatch import receiver

from django_distlock.conf import configured_backends, read_config
from django_distlock.db.retries import WORTH_REPORTING, report, row_wait
from django_distlock.db.transactions import writing
from django_distlock.exceptions import LockTimeout, UnknownBackend, VersionConflict
from django_distlock.locks import atomic_lock
from django_distlock.locks.arguments import MAX_NAMES, Timeout, Unset
from django_distlock.models.fields import version_field
from django_distlock.models.rows.selection import Selection
from django_distlock.utils.clock import monotonic, to_timeout

PESSIMISTIC = "pessimistic"
OPTIMISTIC = "optimistic"


@cache
def configured_strategies() -> dict[str, Any]:
    """Return ``DISTLOCK_STRATEGIES`` by lower-case model label."""
    strategies = getattr(settings, "DISTLOCK_STRATEGIES", {})
    if not isinstance(strategies, Mapping):
        raise ImproperlyConfigured(
            'DISTLOCK_STRATEGIES must be like {"app.Model": "optimistic"}.'
        )
    return {str(label).strip().lower(): value for label, value in strategies.items()}


@cache
def _usual_timeout(strategy: str) -> float:
    alias = "default" if strategy in {PESSIMISTIC, OPTIMISTIC} else strategy
    return to_timeout(read_config(alias).timeout)


@receiver(setting_changed)
def _forget_settings(**kwargs: Any) -> None:
    configured_strategies.cache_clear()
    _usual_timeout.cache_clear()


def choose(model: type[Model], asked: str | None, usual: str) -> str:
    if asked is None:
        strategies = configured_strategies()
        concrete = model._meta.concrete_model or model
        inherited = strategies.get(concrete._meta.label_lower, usual)
        asked = strategies.get(model._meta.label_lower, inherited)  # It may be a proxy.
    name = str(asked).strip()
    strategy = name.lower()
    if strategy == OPTIMISTIC and not version_field(model):
        raise ImproperlyConfigured(
            f"The optimistic strategy needs a VersionField on {model._meta.label}."
        )
    if strategy in {PESSIMISTIC, OPTIMISTIC}:
        return strategy
    if name not in configured_backends():
        raise UnknownBackend(
            f"{asked!r} is no strategy for {model._meta.label}. Use {PESSIMISTIC!r},"
            f" {OPTIMISTIC!r} or a DISTLOCK alias: {list(configured_backends())}."
        )
    return name


@contextmanager
def hold(selection: Selection, strategy: str, timeout: Timeout) -> Iterator[list[Any]]:
    """Yield the selected rows, in a transaction."""
    options = selection.options
    if timeout is Unset.TIMEOUT:
        seconds = _usual_timeout(strategy)
    else:
        seconds = to_timeout(timeout)
    # A queryset's own select_for_update() asks for row locks under any strategy.
    if strategy == OPTIMISTIC and options.of is None:
        if options.skip_locked:
            raise ValueError("skip_locked needs a strategy that locks rows.")
        found = selection.read(selection.rows)  # First, so that SQLite can still wait.
        with transaction.atomic(selection.using):
            yield found
        return
    if options.nowait:
        seconds = 0
    deadline = monotonic() + seconds
    granted = False
    while not granted:
        early_keys = selection.keys_before_snapshot()
        try:
            with (
                _queue(selection, strategy, deadline),
                _transaction(selection, deadline),
            ):
                found = _lock(selection, max(0, deadline - monotonic()), early_keys)
                granted = True
                yield found
        except VersionConflict:
            # Under REPEATABLE READ, the wait may have outdated the transaction's
            # snapshot. Start again, unless the transaction is the caller's.
            if granted or not selection.connection.autocommit or monotonic() > deadline:
                raise


def _queue(
    selection: Selection, strategy: str, deadline: float
) -> AbstractContextManager[object]:
    """Return the named locks to wait on; none if there are too many to be worth it."""
    if strategy in {PESSIMISTIC, OPTIMISTIC} or selection.options.skip_locked:
        return nullcontext()
    keys = selection.keys(MAX_NAMES + 1)
    if not 0 < len(keys) <= MAX_NAMES:
        return nullcontext()
    label = selection.rows.model._meta.pk.model._meta.label_lower
    return atomic_lock(
        *(f"{label}:{key}" for key in keys),
        using=selection.using,
        backend=strategy,
        timeout=max(0, deadline - monotonic()),
        shared=selection.options.shared,
    )


def _transaction(selection: Selection, deadline: float) -> AbstractContextManager[None]:
    if selection.connection.vendor == "sqlite":
        return _sqlite_transaction(selection, deadline)
    return transaction.atomic(selection.using)


@contextmanager
def _sqlite_transaction(selection: Selection, deadline: float) -> Iterator[None]:
    """SQLite has one write lock, so this is where the caller waits."""
    using = selection.using
    label = selection.label
    started = monotonic()
    begun = False
    try:
        with writing(using, label, max(0, deadline - started)):
            begun = True
            if (waited := monotonic() - started) >= WORTH_REPORTING:
                report("row_wait", using, label, waited, selection.pk)
            yield
    except LockTimeout:
        if not begun:
            report("timeout", using, label, monotonic() - started, selection.pk)
        raise


def _lock(selection: Selection, seconds: float, keys: list[Any] | None) -> list[Any]:
    if not seconds:
        selection.stop_waiting()
    with row_wait(selection.using, selection.label, seconds, selection.pk) as snapshot:
        found = selection.lock_and_read(keys)
        if snapshot and not selection.options.shared:
            selection.mark_as_written(found)
    return found
