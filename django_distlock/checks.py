"""System checks of the settings, the stores, the databases and the project's models.

Their ids are listed in the docs, and never change meaning. Start-up loads this module,
so each check imports what it needs when it runs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.conf import settings
from django.core import mail
from django.core.checks import CheckMessage, Error, Tags, Warning, register
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connections, router

from django_distlock import models
from django_distlock.conf import configured_backends
from django_distlock.exceptions import BackendUnavailable, ClientMissing
from django_distlock.models.tables.counters import MYSQL_DIGITS, MYSQL_PLACES

if TYPE_CHECKING:
    from django_distlock.backends.base import BaseBackend

TAG = "distlock"
SETTINGS = ("DISTLOCK", "DISTLOCK_STRATEGIES", "DISTLOCK_HISTORY", "DISTLOCK_TENANT")


@register(TAG)
def check_backends(**kwargs: Any) -> list[CheckMessage]:
    from django_distlock.locks import get_backend

    messages: list[CheckMessage] = []
    try:
        aliases = configured_backends()
    except ImproperlyConfigured as error:
        return [Error(str(error), id="distlock.E001")]
    for alias in aliases:
        try:
            messages += get_backend(alias).check(connect=False)
        except ClientMissing as error:
            # An error would stop every command, though the other backends work.
            messages.append(Warning(str(error), id="distlock.W001"))
        except ImproperlyConfigured as error:
            messages.append(Error(str(error), id="distlock.E001"))
    return messages


@register(TAG)
def check_spelling(**kwargs: Any) -> list[CheckMessage]:
    """Everything is optional, so a typo would quietly put locks in another store."""
    messages = _typos(SETTINGS, dir(settings))
    if isinstance(entries := getattr(settings, "DISTLOCK", None), Mapping):
        messages += _typos(["default"], [str(key).strip().lower() for key in entries])
    return messages


def _typos(names: Sequence[str], given: list[str]) -> list[CheckMessage]:
    return [
        Warning(f"Is {typo!r} a typo for {name!r}?", id="distlock.W009")
        for name in names
        if name not in given
        for typo in get_close_matches(name, given, n=1, cutoff=0.85)
    ]


@register(TAG)
def check_fences(**kwargs: Any) -> list[CheckMessage]:
    from django_distlock.db.raw import VENDORS

    return [
        Warning(
            f"Writes to database {connection.alias!r} are not fenced.",
            "Only PostgreSQL, MySQL and SQLite are. Check Held.token yourself.",
            id="distlock.W010",
        )
        for connection in connections.all()
        if connection.vendor not in (*VENDORS, "unknown")  # That is no database at all.
    ]


@register(TAG)
def check_pitfalls(**kwargs: Any) -> list[CheckMessage]:
    messages = _local_memory() if _in_production() else []
    return messages + _deferred_sqlite(atomic_requests=True)


@register(TAG, deploy=True)
def check_deployment(**kwargs: Any) -> list[CheckMessage]:
    """Report what ``check_pitfalls()`` has held back."""
    messages = [] if _in_production() else _local_memory()
    return messages + _deferred_sqlite(atomic_requests=False)


@register(Tags.database, deploy=True)
def check_stores(databases: Any = None, **kwargs: Any) -> list[CheckMessage]:
    """Connect only under ``check --deploy --database``, which nothing runs unasked."""
    messages: list[CheckMessage] = []
    if not databases:
        return messages
    for backend in _backends():
        try:
            backend.ping()
            known = backend.check(connect=False)
            messages += [m for m in backend.check(connect=True) if m not in known]
        except (BackendUnavailable, ImproperlyConfigured) as error:
            messages.append(Warning(str(error), id="distlock.W007"))
    return messages


@register(Tags.database, deploy=True)
def check_fence_tables(databases: Any = None, **kwargs: Any) -> list[CheckMessage]:
    return [
        Warning(
            f"Blocks cannot write their fence records to database {alias!r}. They"
            " will ask the store before each write, which is slower, and trusts it.",
            f"Run migrate --database {alias}, and grant SELECT, INSERT, UPDATE and"
            " DELETE on django_distlock_fence. A read-only database needs neither.",
            id="distlock.W012",
        )
        for alias in databases or ()
        if not _takes_records(connections[alias])
    ]


def _takes_records(connection: Any) -> bool:
    from django_distlock.db.fences import fence_for
    from django_distlock.db.fences.base import FenceRecord, NoRecords

    if _in_memory(connection):  # No other process can reach it.
        return True
    connection.ensure_connection()
    fence = fence_for(connection)
    record = FenceRecord(fence.route, {0: "check"}, shared=False, holder="check")
    try:
        fence.try_store(record)
        fence.erase(record.as_stored)
    except (NoRecords, DatabaseError):
        return False
    return True


def _backends() -> Iterator[BaseBackend]:
    """Yield the backends that ``check_backends()`` found no fault with."""
    from django_distlock.locks import get_backend

    with suppress(ImproperlyConfigured):
        for alias in configured_backends():
            with suppress(ImproperlyConfigured):
                yield get_backend(alias)


def _in_production() -> bool:
    # The test runner turns DEBUG off, and gives the mail module an outbox.
    return not (settings.DEBUG or hasattr(mail, "outbox"))


def _local_memory() -> list[CheckMessage]:
    from django_distlock.backends.locmem import LocMemBackend

    return [
        Warning(
            f"DISTLOCK[{backend.alias!r}] does not exclude other processes.",
            "Leave BACKEND out, and locks live in the default database.",
            id="distlock.W002",
        )
        for backend in _backends()
        if isinstance(backend, LocMemBackend) and backend.database is None
    ]


def _deferred_sqlite(*, atomic_requests: bool) -> list[CheckMessage]:
    return [
        Warning(
            f"A transaction on SQLite database {connection.alias!r} that reads"
            " before it takes a lock fails, instead of waiting for other writers.",
            'Set OPTIONS = {"transaction_mode": "IMMEDIATE"} in DATABASES.',
            id="distlock.W005",
        )
        for connection in connections.all()
        if bool(connection.settings_dict["ATOMIC_REQUESTS"]) == atomic_requests
        and _defers(connection)
    ]


def _in_memory(connection: Any) -> bool:
    return connection.vendor == "sqlite" and bool(connection.is_in_memory_db())


def _defers(connection: Any) -> bool:
    if connection.vendor != "sqlite" or _in_memory(connection):
        return False
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
    return str(mode).upper() == "DEFERRED"


@register(TAG)
def check_strategies(**kwargs: Any) -> list[CheckMessage]:
    if not hasattr(settings, "DISTLOCK_STRATEGIES"):
        return []
    from django_distlock.models.rows.locking import choose, configured_strategies

    try:
        strategies = configured_strategies()
    except ImproperlyConfigured as error:
        return [Error(str(error), id="distlock.E002")]
    problems = []
    for label, strategy in strategies.items():
        try:
            model = apps.get_model(label)
            choose(model, str(strategy), "")
        except (ImproperlyConfigured, LookupError, ValueError) as error:
            problems.append(f"{label}: {error}")
            continue
        if not any(map(_may_lock, model._meta.managers)):
            problems.append(f"{model._meta.label} has no LockingManager.")
    return [
        Error(f"DISTLOCK_STRATEGIES: {problem}", id="distlock.E002")
        for problem in problems
    ]


def _may_lock(manager: Any) -> bool:
    try:
        return isinstance(manager.all(), models.LockingQuerySet)
    except Exception:  # noqa: BLE001 (it may need a request, to know the tenant)
        return True


@register(Tags.models)
def check_managers(app_configs: Any = None, **kwargs: Any) -> list[CheckMessage]:
    """Fail loudly if Django, or another package, has undone our change to managers."""
    return [
        Error(
            "update() and bulk_update() will not guard its version or counters.",
            "Make the default manager a LockingManager.",
            obj=model,
            id="distlock.E004",
        )
        for config in app_configs or apps.get_app_configs()
        for model in config.get_models()
        if hasattr(model._meta, "distlock_version")
        and not isinstance(model._default_manager, models.LockingManager)
    ]


@register(Tags.database)
def check_counters(databases: Any = None, **kwargs: Any) -> list[CheckMessage]:
    return [
        Warning(
            f"On MySQL, reservations and journals keep {MYSQL_PLACES} decimal places,"
            f" and {MYSQL_DIGITS - MYSQL_PLACES} digits before the point.",
            "Give the field no more than that, or use neither.",
            obj=field,
            id="distlock.W016",
        )
        for alias in databases or ()
        if connections[alias].vendor == "mysql"
        for model in apps.get_models()
        for field in getattr(model._meta, "distlock_counters", ())
        if field.model is model
        and _too_wide(field)
        and router.allow_migrate_model(alias, model)
    ]


def _too_wide(field: Any) -> bool:
    places = getattr(field, "decimal_places", 0)
    whole = getattr(field, "max_digits", 0) - places
    return places > MYSQL_PLACES or whole > MYSQL_DIGITS - MYSQL_PLACES
