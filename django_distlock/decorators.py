"""Decorators for function, class-based, async, REST framework and Ninja views.

What they share, and the steps of ``@idempotent``, are in ``views``.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, overload

from asgiref.sync import iscoroutinefunction
from django.conf import settings
from django.core.exceptions import BadRequest
from django.db import DEFAULT_DB_ALIAS
from django.http import HttpResponse
from django.utils.module_loading import import_string

from django_distlock.compat import views as private
from django_distlock.db.transactions import open_transactions
from django_distlock.exceptions import LockError
from django_distlock.locks import Keywords, lock
from django_distlock.locks.arguments import UnfitValue, clean_name, fill, placeholders
from django_distlock.utils.clock import Duration, to_period
from django_distlock.views import transactions
from django_distlock.views.attempts import respond
from django_distlock.views.calls import V, ViewCall, wrap_view
from django_distlock.views.identity import Callback, Policy
from django_distlock.views.responses import refusal_for
from django_distlock.views.sessions import LockedSession, reload_user

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["allow_retry", "idempotent", "lock_view"]


def lock_view(
    name: str | Callable[..., str], /, *more: str, **options: Unpack[Keywords]
) -> Callable[[V], V]:
    """Run a view under a lock. Answer 409 if it is busy, and 503 in an outage.

    A name is filled from the URL's arguments and ``request``, or is a callable
    that takes what the view takes.
    """
    templates = more if callable(name) else (name, *more)
    pattern = lock(*templates or ["callable"], **options)
    personal = callable(name) or any("request" in placeholders(t) for t in templates)
    transactions.watch_requests()

    def lock_for(call: ViewCall) -> lock:
        values = call.kwargs | {"request": call.request}
        try:
            names = {fill(template, values): template for template in templates}
            if callable(name):
                template = getattr(name, "__qualname__", "callable")
                names[clean_name(call.ask(name))] = template
        except UnfitValue as error:
            raise BadRequest("The request does not name what to lock.") from error
        return pattern.filled(names, call.site)

    async def steps(call: ViewCall) -> Any:
        if personal:  # Looking at the user may take a query.
            block = await call.mode.call(lock_for, call)
        else:
            block = lock_for(call)
        around = transactions.blocks_around(call)
        if transactions.may_end_further_in(call, around):
            block = block.on_side_connection()  # It must outlast that commit.
        session = LockedSession(call.http, block)
        run = functools.partial(_run_locked, call, block, session)
        try:
            return await transactions.up_to_date(call, around, run)
        except LockError as error:
            return _refuse(call, error, block)
        finally:
            session.defer_later_saves(view_ran=call.started)

    return lambda view: wrap_view(view, steps)


async def _run_locked(call: ViewCall, block: lock, session: LockedSession) -> Any:
    def reload() -> None:
        session.reload()
        reload_user(call.http)

    def finish(response: Any) -> Any:
        if call.is_lazy(response):
            response = _render(call, block, response)
        if getattr(response, "status_code", 200) < 500:  # As SessionMiddleware does.
            session.save()
        return response

    async with call.mode.holding(block):
        # Each ``if`` spares an async view a trip to another thread.
        if session.data is not None or private.loaded_users(call.http):
            await call.mode.call(reload)
        response = await call.run()
        if session.needs_saving or call.is_lazy(response):
            response = await call.mode.call(finish, response)
        return response


def _render(call: ViewCall, block: lock, response: Any) -> Any:
    """Render a response under the lock, as its template may run queries."""
    if call.in_ninja or not _edits_templates(tuple(settings.MIDDLEWARE)):
        return call.rendered(response)

    # Middleware has to see it unrendered, so the lock is taken a second time.
    def render_locked() -> Any:
        del response.render
        with ExitStack() as stack:
            # The view's work is done, so its page is better unlocked than refused.
            with suppress(LockError):
                stack.enter_context(block)
            return response.render()

    if "render" not in response.__dict__:  # A decorator further in may have set it.
        response.render = render_locked
    return response


@functools.lru_cache(maxsize=1)
def _edits_templates(middleware: tuple[str, ...]) -> bool:
    classes = map(import_string, middleware)
    return any(hasattr(kind, "process_template_response") for kind in classes)


def _refuse(call: ViewCall, error: LockError, block: lock) -> HttpResponse:
    """Answer for a failure of this lock, and re-raise the view's own."""
    refusal = refusal_for(error)
    if refusal is None or (call.started and error.name not in block.names):
        raise error
    for transaction in open_transactions():
        if call.started and transaction.connection.in_atomic_block:
            transaction.connection.set_rollback(True)  # As the exception would have.
    return refusal.response(call.http)


def allow_retry(request: Any) -> None:
    """Say that if this ``@idempotent`` view fails now, a repeat may run it again.

    A view needs this only if no transaction can undo its work, as under
    ``atomic=False``. Call it once you know that nothing was done, or have undone it.
    """
    private.state_of(request).retry_allowed = True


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
    transactions.watch_requests()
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
