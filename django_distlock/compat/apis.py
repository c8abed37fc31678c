"""Hooks into REST framework and Django Ninja, for the view decorators.

Both authenticate inside the view that Django calls. A decorator that is put around
that view has to act further in: around the handler, once the caller is known.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponseBase

Decorator = Callable[[Any], Any]
API_ERRORS = {"rest_framework.exceptions.APIException", "ninja.errors.HttpError"}


def api_status(error: Any) -> int:
    """Return the status with which either framework answers an exception.

    Clients of other services raise errors with a ``status_code`` too, and those
    are a 500 here.
    """
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__}
    return int(error.status_code) if kinds & API_ERRORS else 500


# REST framework


def is_api_class(kind: object) -> bool:
    return hasattr(kind, "perform_authentication")


def postponed(request: HttpRequest) -> list[Decorator]:
    """Return the decorators that wait for a request's handler, outermost first."""
    waiting: list[Decorator] = vars(request).setdefault("distlock_postponed", [])
    return waiting


def decorate_handler(view: Any, request: HttpRequest) -> None:
    """Have one request's view instance apply ``postponed()`` to its handler."""
    method = str(request.method).lower()
    if method not in view.http_method_names or not hasattr(view, method):
        return
    vars(request)["distlock_api_view"] = view
    handler, waiting = getattr(view, method), postponed(request)

    @functools.wraps(handler)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        target = handler
        while waiting:
            target = waiting.pop()(target)
        return target(*args, **kwargs)

    if iscoroutinefunction(handler):
        markcoroutinefunction(decorated)
    setattr(view, method, decorated)


def hook_api_class(kind: Any) -> None:
    """Call ``decorate_handler()`` for the instances that ``as_view()`` will make.

    It changes the project's own view class, once, when the decorator is applied.
    """
    dispatch = kind.dispatch
    if hasattr(dispatch, "distlock_hook"):
        return

    @functools.wraps(dispatch)
    def hooked(view: Any, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if vars(request).get("distlock_postponed"):
            decorate_handler(view, request)
        return dispatch(view, request, *args, **kwargs)

    if iscoroutinefunction(dispatch):
        markcoroutinefunction(hooked)
    vars(hooked)["distlock_hook"] = True
    kind.dispatch = hooked


def check_handler_was_decorated(decorator: Decorator, request: Any, reply: Any) -> None:
    """Fail if REST framework has answered with success, and passed the hook by."""
    if decorator not in postponed(request):
        return
    # APIView.initial() sets format_kwarg. Without either sign, the reply has come from
    # a decorator on the way to the view.
    view = vars(request).get("distlock_api_view")
    from_view = hasattr(view, "format_kwarg") or hasattr(reply, "accepted_renderer")
    from_cache = getattr(reply, "is_rendered", False)
    # A project's exception handler may answer a refusal with 200.
    refused = getattr(reply, "exception", False)
    if from_view and not (from_cache or refused) and reply.status_code < 300:
        raise ImproperlyConfigured(
            f"The view of {request.path!r} ran without its django-distlock decorator."
            " Put the decorator on the handler method itself."
        )


# Django Ninja


@functools.cache
def hook_ninja() -> bool:
    """Note on each request which operation serves it. Return False without Ninja."""
    try:
        from ninja.operation import Operation
    except ImportError:
        return False
    get_values = Operation._get_values

    @functools.wraps(get_values)
    def hooked(operation: Any, request: Any, path_params: Any, response: Any) -> Any:
        if "idempotency_key" in vars(request):
            raise ImproperlyConfigured(
                "@idempotent ran before Ninja's authentication. Put it directly on the"
                " operation, below its @api decorator."
            )
        request.distlock_ninja = operation, response
        return get_values(operation, request, path_params, response)

    Operation._get_values = hooked  # type: ignore[method-assign,assignment]
    return True


def in_ninja(request: HttpRequest) -> bool:
    return "distlock_ninja" in vars(request)


def ninja_response(request: Any, result: Any) -> HttpResponseBase:
    """Turn what an operation has returned into its response, as Ninja would."""
    operation, blank = request.distlock_ninja
    response: HttpResponseBase = operation._result_to_response(request, result, blank)
    return response


def decorate_operation(view: Any, decorator: Decorator, key: object) -> bool:
    """If ``view`` belongs to a registered operation, decorate what that calls.

    Return True if ``view`` is the operation's ``run()``, as under ``decorate_view``.
    """
    owner = getattr(inspect.unwrap(view), "__self__", None)
    is_run = hasattr(owner, "view_func") and hasattr(owner, "auth_callbacks")
    operation: Any = owner if is_run else getattr(view, "_ninja_operation", None)
    # Ninja copies an operation for each mount, and decorates its run() again.
    done = getattr(operation.view_func, "distlock_keys", ()) if operation else ()
    if operation and key not in done:
        operation.view_func = decorator(operation.view_func)
        operation.view_func.distlock_keys = (*done, key)
    return is_run


def resolve_annotations(wrapper: Any, view: Any) -> None:
    """Ninja would look up a view's quoted annotations in the wrapper's module."""
    if inspect.isfunction(view):
        with suppress(AttributeError, NameError, SyntaxError, TypeError):
            wrapper.__signature__ = inspect.signature(view, eval_str=True)
