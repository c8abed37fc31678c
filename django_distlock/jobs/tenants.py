"""Tells tenants apart, so that one's key or job never stands for another's.

``DISTLOCK_TENANT`` says who the tenant is, and without it django-tenants does. A router
cannot say, since it may as well pick a database by shard or by kind of worker.
"""

from __future__ import annotations

import contextvars
import functools
import json
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar
from uuid import UUID

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.db.models import Model
from django.utils.module_loading import import_string

from django_distlock.models.tables import Job, StoredResponse
from django_distlock.utils.background import in_background

T = TypeVar("T")

UNDECLARED = (
    "{} That may or may not stand for a tenant. Set DISTLOCK_TENANT to the path of a"
    ' function that returns the current tenant, such as "myapp.tenants.current", or'
    " to None if there are no tenants."
)


@dataclass(frozen=True)
class Tenant:
    """Whom a call works for. Outside any tenant, the name is empty."""

    name: str
    #: What new records are stored under, and then what release 0.2 may have used.
    #: That release took a schema or a routed database for the tenant.
    keys: list[str]
    #: Whether the project has said if it has tenants.
    declared: bool = True

    @property
    def key(self) -> str:
        return self.keys[0]

    def lock_name(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name


def current_tenant(*more_models: type[Model]) -> Tenant:
    """Return the tenant that the calling thread works for.

    If nobody says, the routing of this app's records and of ``more_models`` must not
    depend on the caller.
    """
    schema = _current_schema()
    declared = hasattr(settings, "DISTLOCK_TENANT")
    if declared and settings.DISTLOCK_TENANT is not None:
        name = _ask(settings.DISTLOCK_TENANT)
        # The quotes keep one tenant's new records apart from another's old ones.
        keys = [json.dumps(name), name, schema or _routed_database()]
        return Tenant(name, list(dict.fromkeys(keys)))
    if schema and not declared:
        return Tenant(schema, [schema])
    if not _has_routing():
        return Tenant("", [""], declared)
    if not declared:
        _refuse_routing_by_context(Job, StoredResponse, *more_models)
    return Tenant("", ["", *connections], declared)


def _refuse_routing_by_context(*models: type[Model]) -> None:
    for model in models:
        if _route(model) != _usual_routes().get(model, DEFAULT_DB_ALIAS):
            problem = f"A router picks the database of {model._meta.label} by context."
            raise ImproperlyConfigured(UNDECLARED.format(problem))


def _ask(setting: Any) -> str:
    try:
        function = setting if callable(setting) else import_string(setting.strip())
    except (AttributeError, ImportError) as error:
        raise ImproperlyConfigured(
            f"DISTLOCK_TENANT must be None or the path of a function, not {setting!r}."
        ) from error
    name = function()
    if name is None:
        return ""
    if isinstance(name, bool) or not isinstance(name, str | int | UUID):
        # The text of any other object may change, or be the same for two tenants.
        raise ImproperlyConfigured(
            "The function of DISTLOCK_TENANT must return a string or None, not a"
            f" {type(name).__name__}."
        )
    return str(name)


def has_schemas() -> bool:
    """Return whether the project runs on django-tenants."""
    return any(hasattr(connection, "schema_name") for connection in connections.all())


def _current_schema() -> str:
    for connection in connections.all(initialized_only=True):
        schema = getattr(connection, "schema_name", None)
        if schema and schema != getattr(settings, "PUBLIC_SCHEMA_NAME", "public"):
            return str(schema)
    return ""


def on_another_connection(using: str) -> Callable[[Callable[[], T]], Future[T]]:
    """Return a function that runs queries outside the caller's transaction.

    They run on a new thread, whose connection is set to the caller's schema.
    """
    schema = getattr(connections[using], "schema_name", None)

    def run(queries: Callable[[], T]) -> T:
        with closing(connections[using]) as connection:
            if schema:
                connection.set_schema(schema)  # type: ignore[attr-defined]
            return queries()

    return lambda queries: in_background(contextvars.Context().run, run, queries)


def database_of_jobs() -> str:
    """With no tenants, all callers must use one row, wherever a router sends them."""
    if _routes_without_tenants():
        return _usual_routes()[Job] or DEFAULT_DB_ALIAS
    return router.db_for_write(Job)


def other_databases(model: type[Model], using: str) -> list[str]:
    """Return where a router may have sent the same record for another caller."""
    if not _routes_without_tenants():
        return []
    return [
        alias
        for alias, database in connections.settings.items()
        if alias != using
        and not database["TEST"]["MIRROR"]  # That marks a replica.
        and router.allow_migrate_model(alias, model)
        and _has_table(alias, model._meta.db_table)
    ]


def _has_table(alias: str, table: str) -> bool:
    connection = connections[alias]
    place = alias, str(connection.settings_dict["NAME"]), table
    if place not in _known_tables and table in connection.introspection.table_names():
        _known_tables.add(place)
    return place in _known_tables


_known_tables: set[tuple[str, str, str]] = set()


def routes() -> dict[type[Model], str | None]:
    """Return the database to which each model would be written right now."""
    return {model: _route(model) for model in apps.get_models()}


def _route(model: type[Model]) -> str | None:
    try:
        return router.db_for_write(model)
    except Exception:  # noqa: BLE001 (a router may insist on a tenant, or on a hint)
        return None


def _has_routing() -> bool:
    return len(connections.settings) > 1 and bool(router.routers)


def _routes_without_tenants() -> bool:
    return _has_routing() and getattr(settings, "DISTLOCK_TENANT", "") is None


def _routed_database() -> str:
    if not _has_routing():
        return ""
    for model, usual in _usual_routes().items():
        if (alias := _route(model)) and alias != usual:
            return alias
    return ""


def _usual_routes() -> dict[type[Model], str | None]:
    """Return what the routers answer with no context, as on a thread that is new."""
    return _routes_of(*map(repr, router.routers))


@functools.lru_cache(maxsize=1)
def _routes_of(*routers: str) -> dict[type[Model], str | None]:
    # The arguments are only the cache's key, since tests change the routers.
    return in_background(lambda: contextvars.Context().run(routes)).result()
