"""System checks of the settings, the stores, the databases and the project's models.

Their ids are listed in the docs, and never change meaning.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import mail
from django.core.checks import CheckMessage, Error, Tags, Warning, register
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connections, router

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.locmem import LocMemBackend
from django_distlock.conf import configured_backends
from django_distlock.db.fences import fence_for
from django_distlock.db.fences.base import NoRecords
from django_distlock.db.raw import VENDORS, in_memory
from django_distlock.exceptions import BackendUnavailable, ClientMissing
from django_distlock.locks import get_backend
from django_distlock.models import LockingManager, LockingQuerySet
from django_distlock.models.counters.column import CounterColumn, all_counters
from django_distlock.models.fields import counter_fields, version_field
from django_distlock.models.rows.strategies import choose, configured_strategies
from django_distlock.models.tables.counters import MYSQL_DIGITS, MYSQL_PLACES

TAG = "distlock"
SETTINGS = ("DISTLOCK", "DISTLOCK_STRATEGIES", "DISTLOCK_HISTORY")


@register(TAG)
def check_backends(**kwargs: Any) -> list[CheckMessage]:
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
    for backend in _backends() if databases else ():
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
        if not (in_memory(connections[alias]) or _takes_records(connections[alias]))
    ]


def _takes_records(connection: Any) -> bool:
    connection.ensure_connection()
    fence = fence_for(connection)
    try:
        fence.try_store([0], "check")
        fence.erase([0], "check")
    except (NoRecords, DatabaseError):
        return False
    return True


def _backends() -> Iterator[BaseBackend]:
    """Yield the backends that ``check_backends()`` found no fault with."""
    with suppress(ImproperlyConfigured):
        for alias in configured_backends():
            with suppress(ImproperlyConfigured):
                yield get_backend(alias)


def _in_production() -> bool:
    # The test runner turns DEBUG off, and gives the mail module an outbox.
    return not (settings.DEBUG or hasattr(mail, "outbox"))


def _local_memory() -> list[CheckMessage]:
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


def _defers(connection: Any) -> bool:
    if connection.vendor != "sqlite" or in_memory(connection):
        return False
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
    return str(mode).upper() == "DEFERRED"


@register(TAG)
def check_strategies(**kwargs: Any) -> list[CheckMessage]:
    try:
        problems = [
            _strategy_problem(*entry) for entry in configured_strategies().items()
        ]
    except ImproperlyConfigured as error:
        return [Error(str(error), id="distlock.E002")]
    return [
        Error(f"DISTLOCK_STRATEGIES: {problem}", id="distlock.E002")
        for problem in problems
        if problem
    ]


def _strategy_problem(label: str, strategy: object) -> str | None:
    try:
        choose(model := apps.get_model(label), str(strategy), "")
    except (ImproperlyConfigured, LookupError, ValueError) as error:
        return f"{label}: {error}"
    if any(map(_may_lock, model._meta.managers)):
        return None
    return f"{model._meta.label} has no LockingManager."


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
        if version_field(model) or counter_fields(model)
        if not isinstance(model._default_manager, LockingManager)
    ]


def _may_lock(manager: Any) -> bool:
    if isinstance(manager, LockingManager):
        return True
    try:
        return isinstance(manager.all(), LockingQuerySet)
    except Exception:  # noqa: BLE001 (it may need a request, to know the tenant)
        return True


@register(Tags.database)
def check_counters(
    databases: Sequence[str] | None = None, **kwargs: Any
) -> list[CheckMessage]:
    return [
        Warning(
            f"On MySQL, reservations and journals keep {MYSQL_PLACES} decimal places,"
            f" and {MYSQL_DIGITS - MYSQL_PLACES} digits before the point.",
            "Give the field no more than that, or use neither.",
            obj=counter.field,
            id="distlock.W016",
        )
        for alias in databases or ()
        if connections[alias].vendor == "mysql"
        for counter in all_counters()
        if _too_wide(counter) and router.allow_migrate_model(alias, counter.model)
    ]


def _too_wide(counter: CounterColumn) -> bool:
    whole = getattr(counter.field, "max_digits", 0) - counter.places
    return counter.places > MYSQL_PLACES or whole > MYSQL_DIGITS - MYSQL_PLACES
