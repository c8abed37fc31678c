"""Decorators for function, class-based, async, REST framework and Ninja views.

The work is done in ``views``, whose docstring says where.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, overload

from asgiref.sync import iscoroutinefunction
from django.db import DEFAULT_DB_ALIAS

from django_distlock.compat.requests import django_request
from django_distlock.utils.durations import Duration, to_period
from django_distlock.views.attempts import RETRY_ALLOWED, respond
from django_distlock.views.calls import V, wrap_view
from django_distlock.views.identity import Callback, Policy
from django_distlock.views.locking import lock_view

__all__ = ["allow_retry", "idempotent", "lock_view"]


def allow_retry(request: Any) -> None:
    """Say that if this ``@idempotent`` view fails now, a repeat may run it again.

    A view needs this only if no transaction can undo its work, as under
    ``atomic=False``. Call it once you know that nothing was done, or have undone it.
    """
    setattr(django_request(request), RETRY_ALLOWED, True)


@overload
def idempotent(view: V, /) -> V: ...
@overload
def idempotent(
    *,
    required: bool = ...,
    atomic: bool | None = ...,
    allow_retry: bool = ...,
    key: Callback | None = ...,
    scope: Callback | str | None = ...,
    fingerprint: Callback | Literal[False] | None = ...,
    ttl: Duration | None = ...,
    backend: str = ...,
    using: str = ...,
) -> Callable[[V], V]: ...
def idempotent(
    view: Any = None,
    /,
    *,
    required: bool = False,
    atomic: bool | None = None,
    allow_retry: bool = False,
    key: Callback | None = None,
    scope: Callback | str | None = None,
    fingerprint: Callback | Literal[False] | None = None,
    ttl: Duration | None = timedelta(hours=24),
    backend: str = "default",
    using: str = DEFAULT_DB_ALIAS,
) -> Any:
    """Run a view once per ``Idempotency-Key``, and replay its answer to repeats."""
    callbacks = view, key, fingerprint or None
    if not all(value is None or callable(value) for value in callbacks):
        raise TypeError("key and fingerprint must be callables, given by keyword.")
    policy = Policy(
        required=required,
        atomic=atomic is not False,
        allow_retry=allow_retry,
        key=key,
        scope=scope,
        fingerprint=fingerprint,
        ttl=math.inf if ttl is None else to_period(ttl, "ttl"),
        backend=backend,
        using=using,
    )
    steps = functools.partial(respond, policy)
    marks: dict[str, object] = {}
    if not key:  # Generators of API schemas read this, to describe the header.
        marks["idempotency_key"] = "required" if required else "optional"
    if atomic is False:
        marks["distlock_atomic"] = False

    def decorate(view: V) -> V:
        if atomic and iscoroutinefunction(view):
            raise TypeError(
                "An async view has no transaction, so it cannot be atomic=True."
            )
        return wrap_view(view, steps, **marks)

    return decorate if view is None else decorate(view)
