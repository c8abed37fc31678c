"""Checks of the project's models, and of ``DISTLOCK_STRATEGIES``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.core.checks import CheckMessage, Error, Tags, Warning, register
from django.core.exceptions import ImproperlyConfigured
from django.db.models import Model

from django_distlock.models import LockingManager, LockingQuerySet, VersionedMixin
from django_distlock.models.fields import counter_fields, version_field
from django_distlock.models.strategies import choose, configured_strategies


@register("distlock")
def check_strategies(**kwargs: Any) -> list[CheckMessage]:
    try:
        problems = [_problem(*entry) for entry in configured_strategies().items()]
    except ImproperlyConfigured as error:
        return [Error(str(error), id="distlock.E002")]
    return [
        Error(f"DISTLOCK_STRATEGIES: {problem}", id="distlock.E002")
        for problem in problems
        if problem
    ]


def _problem(label: str, strategy: object) -> str | None:
    try:
        choose(model := apps.get_model(label), str(strategy), "")
    except (ImproperlyConfigured, LookupError, ValueError) as error:
        return f"{label}: {error}"
    if any(map(_may_lock, model._meta.managers)):
        return None
    return f"{model._meta.label} has no LockingManager."


@register(Tags.models)
def check_managers(app_configs: Any = None, **kwargs: Any) -> list[CheckMessage]:
    return [
        message
        for config in app_configs or apps.get_app_configs()
        for model in config.get_models()
        if version_field(model) or counter_fields(model)
        for message in _manager_warnings(model)
    ]


def _manager_warnings(model: type[Model]) -> Iterator[CheckMessage]:
    if not _may_lock(model._default_manager):
        yield Warning(
            "update() and bulk_update() will not guard its version or counters.",
            "Make the default manager a LockingManager, or its queryset a"
            " LockingQuerySet.",
            obj=model,
            id="distlock.W008",
        )
    declaring = [base for base in model.__mro__ if _declares_objects(base)]
    if declaring[1:] and declaring[0] is VersionedMixin:
        yield Warning(
            f"VersionedMixin.objects hides {declaring[1].__name__}.objects.",
            "Declare an objects of your own, whose queryset is a LockingQuerySet.",
            obj=model,
            id="distlock.W011",
        )


def _declares_objects(base: Any) -> bool:
    managers = base._meta.local_managers if hasattr(base, "_meta") else ()
    return any(m.name == "objects" and not m.auto_created for m in managers)


def _may_lock(manager: Any) -> bool:
    if isinstance(manager, LockingManager):
        return True
    try:
        return isinstance(manager.all(), LockingQuerySet)
    except Exception:  # noqa: BLE001 (it may need a request, to know the tenant)
        return True
