"""System checks. Their ids are listed in the docs, and never change meaning."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import mail
from django.core.checks import CheckMessage, Error, Tags, Warning, register
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.locmem import LocMemBackend
from django_distlock.backends.sql import in_memory
from django_distlock.conf import configured_backends
from django_distlock.core.registry import get_backend
from django_distlock.exceptions import BackendUnavailable, ClientMissing
from django_distlock.models.strategies import choose, configured_strategies

TAG = "distlock"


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
    return [*messages, *_pitfalls(deploying=False)]


@register(TAG)
def check_strategies(**kwargs: Any) -> list[CheckMessage]:
    try:
        for label, strategy in configured_strategies().items():
            choose(apps.get_model(label), str(strategy), "")
    except (ImproperlyConfigured, LookupError, ValueError) as error:
        hint = 'Write it like {"shop.Product": "optimistic"}.'
        return [Error(f"DISTLOCK_STRATEGIES: {error}", hint, id="distlock.E002")]
    return []


@register(TAG, deploy=True)
def check_deployment(**kwargs: Any) -> list[CheckMessage]:
    known = list(_pitfalls(deploying=False))
    return [message for message in _pitfalls(deploying=True) if message not in known]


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


def _backends() -> Iterator[BaseBackend]:
    """Yield the backends that ``check_backends()`` found no fault with."""
    with suppress(ImproperlyConfigured):
        for alias in configured_backends():
            with suppress(ImproperlyConfigured):
                yield get_backend(alias)


def _pitfalls(*, deploying: bool) -> Iterator[CheckMessage]:
    # The test runner turns DEBUG off, and gives the mail module an outbox.
    in_production = deploying or not (settings.DEBUG or hasattr(mail, "outbox"))
    for backend in _backends() if in_production else ():
        if isinstance(backend, LocMemBackend) and backend.database is None:
            yield Warning(
                f"DISTLOCK[{backend.alias!r}] does not exclude other processes.",
                "Leave BACKEND out, and locks live in the default database.",
                id="distlock.W002",
            )
    for connection in connections.all():
        if not (deploying or connection.settings_dict["ATOMIC_REQUESTS"]):
            continue
        mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or "DEFERRED"
        if (
            connection.vendor == "sqlite"
            and mode.upper() == "DEFERRED"
            and not in_memory(connection)
        ):
            yield Warning(
                f"A transaction on SQLite database {connection.alias!r} that reads"
                " before it takes a lock fails, instead of waiting for other writers.",
                'Set OPTIONS = {"transaction_mode": "IMMEDIATE"} in DATABASES.',
                id="distlock.W005",
            )
