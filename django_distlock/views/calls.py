"""One shape for a call of any kind of view, wherever the decorator was put."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest, HttpResponseBase, RawPostDataException

from django_distlock.core.options import defining_site

V = TypeVar("V", bound=Callable[..., Any])


class NotAdmitted(Exception):
    """REST framework will turn the request away, so the view's code will not run."""


class ViewCall:
    def __init__(
        self, view: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.view = view
        self.run = functools.partial(view, *args, **kwargs)
        self.site = defining_site(view)
        if hasattr(args[0], "META"):
            # method_decorator() hands over a partial of the bound method.
            inner = inspect.unwrap(view, stop=lambda f: hasattr(f, "func"))
            self.instance = getattr(getattr(inner, "func", inner), "__self__", None)
        else:
            self.instance, args = args[0], args[1:]
        #: Django's request or, inside REST framework's ``dispatch()``, its own.
        self.request, self.args, self.kwargs = args[0], args[1:], kwargs
        self.http: HttpRequest = getattr(self.request, "_request", self.request)

    @property
    def is_async(self) -> bool:
        """Whether ``run()`` gives an awaitable, as a plain ``dispatch()`` may."""
        dispatching = getattr(self.view, "__name__", "") == "dispatch"
        return dispatching and getattr(self.instance, "view_is_async", False)

    def ask(self, callback: Callable[..., Any]) -> Any:
        """Call back with the request and, if they are wanted, the URL's arguments."""
        parameters = list(inspect.signature(callback).parameters.values())
        if (
            len(parameters) == 1
            and parameters[0].kind is not parameters[0].VAR_POSITIONAL
        ):
            return callback(self.request)
        return callback(self.request, *self.args, **self.kwargs)

    def authenticate(self) -> None:
        """Make ``request.user`` right, even outside REST framework's ``dispatch()``."""
        if self.request is not self.http or not (api := self._api_view()):
            return
        from rest_framework.exceptions import APIException

        if (
            self.http.method != "POST"
            or self.http.content_type != "multipart/form-data"
        ):
            with suppress(RawPostDataException):
                _ = self.http.body  # Keeps it readable for the view's own request.
        else:
            _ = self.http.POST
        api.args, api.kwargs = self.args, self.kwargs
        # On a twin, since the view would take the user that it sets for a session's.
        request = api.request = api.initialize_request(_twin(self.http))
        try:
            api.perform_authentication(request)
            api.check_permissions(request)
        except APIException as error:
            raise NotAdmitted from error
        self.request = request

    def _api_view(self) -> Any:
        if hasattr(self.instance, "perform_authentication"):
            return copy.copy(self.instance)
        view: Any = self.view
        if not hasattr(getattr(view, "cls", None), "perform_authentication"):
            return None
        api = view.cls(**view.initkwargs)
        api.action_map = getattr(view, "actions", {})
        return api

    def rendered(self, response: Any) -> HttpResponseBase:
        if not getattr(response, "is_rendered", True):
            if hasattr(response, "data") and not hasattr(response, "accepted_renderer"):
                api = self.request.parser_context["view"]
                response = api.finalize_response(
                    self.request, response, *self.args, **self.kwargs
                )
            response = response.render()
        return cast(HttpResponseBase, response)


def _twin(request: HttpRequest) -> HttpRequest:
    twin = object.__new__(type(request))
    vars(twin).update(vars(request))
    return twin


def wrap_view(
    view: V,
    around: Callable[[ViewCall], Any],
    around_async: Callable[[ViewCall], Awaitable[Any]],
) -> V:
    """Wrap a function, a method, or a view class's ``dispatch()``."""
    if isinstance(view, type):
        dispatch = wrap_view(view.dispatch, around, around_async)  # type: ignore[attr-defined]
        view.dispatch = dispatch  # type: ignore[attr-defined]
        return view

    @functools.wraps(view)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = ViewCall(view, args, kwargs)
        return around_async(call) if call.is_async else around(call)

    @functools.wraps(view)
    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await around_async(ViewCall(view, args, kwargs))

    return cast(V, async_wrapper if iscoroutinefunction(view) else wrapper)
