"""What we must know of django-money, django-simple-history and REST framework."""

from __future__ import annotations

import inspect
from typing import Any

from django.db.models import Model, QuerySet


def rebind_money_methods(rows: QuerySet[Any]) -> QuerySet[Any]:
    """Make django-money's wrappers call a copy of a queryset, not the original."""
    if "update" in vars(rows) and hasattr(rows.update, "__wrapped__"):
        from djmoney.models import managers

        for name in managers.RELEVANT_QUERYSET_METHODS:
            vars(rows).pop(name, None)
        managers.add_money_comprehension_to_queryset(rows)
    return rows


def is_from_history(instance: Model) -> bool:
    """Return whether django-simple-history built an instance from a record."""
    return isinstance(vars(instance).get("_history"), Model)


def api_view_function(handler: object) -> object:
    """Return the function that REST framework's ``@api_view`` has made a handler of."""
    if not inspect.ismethod(handler):
        return None
    return inspect.getclosurevars(inspect.unwrap(handler.__func__)).nonlocals.get(
        "func"
    )
