"""``@lock_view``: runs a view under a lock, with its user, session and rendering."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.exceptions import BadRequest
from django.http import HttpResponse
from django.utils.module_loading import import_string

from django_distlock.compat.apis import in_ninja
from django_distlock.compat.requests import loaded_users, replace_method
from django_distlock.db.transactions import open_transactions
from django_distlock.exceptions import LockError
from django_distlock.locks import Keywords, lock
from django_distlock.locks.arguments import UnfitValue, clean_name, fill, placeholders
from django_distlock.views.calls import V, ViewCall, wrap_view
from django_distlock.views.responses import refusal_for
from django_distlock.views.state import LockedSession, reload_user
from django_distlock.views.transactions import (
    blocks_around,
    may_end_further_in,
    up_to_date,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
        # Looking at the user may take a query.
        block = await call.mode.call(lock_for, call) if personal else lock_for(call)
        around = blocks_around(call)
        if may_end_further_in(call, around):
            block = block.on_side_connection()  # It must outlast that commit.
        session = LockedSession(call.http, block)
        try:
            return await up_to_date(
                call, around, lambda: _run_locked(call, block, session)
            )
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
        if _is_lazy(call, response):
            response = _render(call, block, response)
        if getattr(response, "status_code", 200) < 500:  # As SessionMiddleware does.
            session.save()
        return response

    async with call.mode.holding(block):
        # Each ``if`` spares an async view a trip to another thread.
        if session.data is not None or loaded_users(call.http):
            await call.mode.call(reload)
        response = await call.run()
        if session.needs_saving or _is_lazy(call, response):
            response = await call.mode.call(finish, response)
        return response


def _is_lazy(call: ViewCall, response: Any) -> bool:
    return in_ninja(call.http) or not getattr(response, "is_rendered", True)


def _render(call: ViewCall, block: lock, response: Any) -> Any:
    """Render a response under the lock, as its template may run queries."""
    if in_ninja(call.http) or not _edits_templates(tuple(settings.MIDDLEWARE)):
        return call.rendered(response)

    # Middleware has to see it unrendered, so the lock is taken a second time.
    def render_locked() -> Any:
        del response.render
        with ExitStack() as stack:
            # The view's work is done, so its page is better unlocked than refused.
            with suppress(LockError):
                stack.enter_context(block)
            return response.render()

    if "render" not in vars(response):
        replace_method(response, "render", render_locked)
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
    for transaction in open_transactions() if call.started else ():
        if transaction.connection.in_atomic_block:
            transaction.connection.set_rollback(True)  # As the exception would have.
    return refusal.response(call.http)
