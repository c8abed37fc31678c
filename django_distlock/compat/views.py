"""What the view decorators need of the private parts of Django and two API frameworks.

REST framework and Ninja authenticate inside the view that Django calls. A decorator
around that view has to act further in: around the handler, once the caller is known.
"""

from __future__ import annotations

import functools
import inspect
import shutil
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from io import BytesIO
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.transaction import Atomic
from django.http import HttpRequest, HttpResponseBase
from django.utils.functional import LazyObject, empty

from django_distlock.compat.hooks import Hook, wrap

Decorator = Callable[[Any], Any]
API_ERRORS = {"rest_framework.exceptions.APIException", "ninja.errors.HttpError"}


@dataclass
class RequestState:
    """All that the decorators of one request tell each other."""

    #: Whether an ``@idempotent`` view with a key is running.
    keyed: bool = False
    #: Whether that view has called ``allow_retry()``.
    retry_allowed: bool = False
    #: The ``ATOMIC_REQUESTS`` block of each database.
    transactions: dict[str, Atomic | None] = field(default_factory=dict)
    #: The decorators that wait for a REST framework handler, outermost first.
    postponed: list[Decorator] = field(default_factory=list)
    api_view: Any = None
    #: The Ninja operation that serves it, and the response that this will fill in.
    ninja_operation: Any = None
    ninja_response: Any = None


def state_of(request: Any) -> RequestState:
    request = django_request(request)
    state = getattr(request, "_distlock", None)
    if not isinstance(state, RequestState):  # Ninja's test client makes a Mock.
        state = request._distlock = RequestState()
    return state


def django_request(request: Any) -> Any:
    """Return Django's own request, given that or REST framework's."""
    return request.__dict__.get("_request", request)


def form_is_parsed(request: Any) -> bool:
    return hasattr(request, "_post")


def rewindable_body(request: Any) -> IO[bytes] | None:
    """Return the body as a file that must be rewound, or None if it was consumed.

    An unread body is moved to that file, from which the view will read it. What Django
    would keep in memory stays there, since the file system may be read-only.
    """
    if hasattr(request, "_body"):
        return BytesIO(request._body)
    if request._read_started:
        return None
    if not isinstance(request._stream, SpooledTemporaryFile):  # As it is under ASGI.
        in_memory = max(
            settings.FILE_UPLOAD_MAX_MEMORY_SIZE,
            settings.DATA_UPLOAD_MAX_MEMORY_SIZE or 0,
            1,  # Zero would stand for no limit.
        )
        folder = settings.FILE_UPLOAD_TEMP_DIR
        file = SpooledTemporaryFile(in_memory, dir=folder)  # noqa: SIM115 (next line)
        weakref.finalize(request, file.close)
        shutil.copyfileobj(request, file)
        file.seek(0)
        request._stream = file
        request._read_started = False
    stream: IO[bytes] = request._stream
    return stream


def loaded_users(request: HttpRequest) -> list[Any]:
    """Return whatever authentication has loaded so far, without loading more."""
    found = []
    # The last two are what the lazy ``user`` and ``auser()`` have cached.
    for name in "auth", "user", "_cached_user", "_acached_user":
        value = request.__dict__.get(name)
        if issubclass(type(value), LazyObject):
            value = value._wrapped  # type: ignore[union-attr]
        if value is not None and value is not empty:
            found.append(value)
    return found


def forget_permissions(user: object) -> None:
    for name in "_perm_cache", "_user_perm_cache", "_group_perm_cache":
        with suppress(AttributeError):
            delattr(user, name)


def loaded_session_data(session: Any) -> dict[str, Any] | None:
    """Return the very dict that a session works on, or None if it has not loaded."""
    data: dict[str, Any] | None = getattr(session, "_session_cache", None)
    return data


def queued_messages(request: Any) -> list[Any]:
    """Return the messages that this request has added, without using them up."""
    storage = getattr(request, "_messages", None)
    return [] if storage is None else list(storage._queued_messages)


def unread_messages(request: Any) -> list[Any]:
    """Return the messages that earlier requests left, without using them up."""
    storage = getattr(request, "_messages", None)
    return [] if storage is None else list(storage._loaded_messages)


def request_transactions(request: HttpRequest) -> list[Atomic]:
    """Return the ``ATOMIC_REQUESTS`` blocks that have no other block inside them."""
    if not request.resolver_match:
        return []
    exempt = getattr(request.resolver_match.func, "_non_atomic_requests", ())
    innermost = []
    for alias, database in connections.settings.items():
        if database["ATOMIC_REQUESTS"] and alias not in exempt:
            everything: list[Any] = connections[alias].atomic_blocks
            blocks = [block for block in everything if not block._from_testcase]
            # Remembered, as a decorator may end the request's block and open its own.
            known = state_of(request).transactions
            if blocks == [known.setdefault(alias, next(iter(blocks), None))]:
                innermost += blocks
    return innermost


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


def decorate_handler(view: Any, request: HttpRequest) -> None:
    """Have a request's view instance apply the postponed decorators to its handler."""
    method = str(request.method).lower()
    if method not in view.http_method_names or not hasattr(view, method):
        return
    state = state_of(request)
    state.api_view = view
    handler = getattr(view, method)

    @functools.wraps(handler)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        target = handler
        while state.postponed:
            target = state.postponed.pop()(target)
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
        if state_of(request).postponed:
            decorate_handler(view, request)
        return dispatch(view, request, *args, **kwargs)

    if iscoroutinefunction(dispatch):
        markcoroutinefunction(hooked)
    hooked.distlock_hook = True  # type: ignore[attr-defined]
    kind.dispatch = hooked


def check_handler_was_decorated(decorator: Decorator, request: Any, reply: Any) -> None:
    """Fail if REST framework has answered with success, and passed the hook by."""
    state = state_of(request)
    if decorator not in state.postponed:
        return
    # APIView.initial() sets format_kwarg. Without either sign, the reply has come from
    # a decorator on the way to the view.
    view = state.api_view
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


def hook_ninja() -> None:
    """Note on each request which operation serves it."""
    from ninja.operation import Operation

    wrap(Hook.NINJA, Operation, "_get_values", _noting_operation)


def _noting_operation(get_values: Any) -> Any:
    @functools.wraps(get_values)
    def hooked(operation: Any, request: Any, path_params: Any, response: Any) -> Any:
        state = state_of(request)
        if state.keyed:
            raise ImproperlyConfigured(
                "@idempotent ran before Ninja's authentication. Put it directly on the"
                " operation, below its @api decorator."
            )
        state.ninja_operation = operation
        state.ninja_response = response
        return get_values(operation, request, path_params, response)

    return hooked


def ninja_response(request: HttpRequest, result: Any) -> HttpResponseBase:
    """Turn what an operation has returned into its response, as Ninja would."""
    state = state_of(request)
    convert = state.ninja_operation._result_to_response
    response: HttpResponseBase = convert(request, result, state.ninja_response)
    return response


def decorate_operation(view: Any, decorator: Decorator, key: object) -> bool:
    """If ``view`` belongs to a registered operation, decorate what that calls.

    Return True if ``view`` is the operation's ``run()``, as under ``decorate_view``.
    """
    inner = inspect.unwrap(view)
    owner = getattr(inner, "__self__", None)
    is_run = hasattr(owner, "view_func") and hasattr(owner, "auth_callbacks")
    operation: Any = owner if is_run else getattr(view, "_ninja_operation", None)
    # The second is the view in one of Ninja's URL patterns.
    if operation or getattr(inner, "__module__", None) == "ninja.operation":
        hook_ninja()
    if not operation:
        return is_run
    # Ninja copies an operation for each mount, and decorates its run() again.
    done = getattr(operation.view_func, "distlock_keys", ())
    if key not in done:
        operation.view_func = decorator(operation.view_func)
        operation.view_func.distlock_keys = (*done, key)
    return is_run


def prepare_for_ninja(wrapper: Any, view: Any) -> None:
    """Get a decorated function ready in case an operation is made of it."""
    if inspect.isfunction(view):
        # Ninja would look up a view's quoted annotations in the wrapper's module.
        with suppress(AttributeError, NameError, SyntaxError, TypeError):
            wrapper.__signature__ = inspect.signature(view, eval_str=True)
    # Ninja calls these with the new operation.
    others = getattr(view, "_ninja_contribute_to_operation", [])
    wrapper._ninja_contribute_to_operation = [*others, lambda operation: hook_ninja()]
