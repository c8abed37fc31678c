"""Gives the decorators one shape for a call of any kind of view.

``wrap_view()`` finds the right place for a decorator, wherever it was put. That is
after the authentication of REST framework or Ninja, if the view is one of theirs.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest, HttpResponseBase

from django_distlock.compat import views as private
from django_distlock.jobs.modes import ASYNC, SYNC, Mode, run_sync
from django_distlock.locks import defining_site

V = TypeVar("V", bound=Callable[..., Any])


class ViewCall:
    """One call of a view, which a decorator has yet to make."""

    def __init__(
        self, view: Callable[..., Any], site: str, mode: Mode, args: Any, kwargs: Any
    ) -> None:
        self.function = functools.partial(view, *args, **kwargs)
        self.site = site
        self.mode = mode
        #: The instance of the view's class, if it has one.
        self.instance: Any = None
        if not hasattr(args[0], "META"):
            self.instance, *args = args
        elif not inspect.isfunction(view) or hasattr(view, "__wrapped__"):
            # method_decorator() hands over a partial of the bound method.
            inner = inspect.unwrap(view, stop=lambda f: hasattr(f, "func"))
            self.instance = getattr(getattr(inner, "func", inner), "__self__", None)
        #: Django's request or, inside REST framework's ``dispatch()``, its own.
        self.request, *self.args = args
        self.kwargs: dict[str, Any] = kwargs
        self.http: HttpRequest = private.django_request(self.request)
        self.state = private.state_of(self.http)
        self.started = False
        # The dispatch() of an async class is a plain method that returns a coroutine.
        in_async_class = getattr(self.instance, "view_is_async", False)
        if in_async_class and getattr(view, "__name__", "") == "dispatch":
            self.mode = ASYNC

    @property
    def in_ninja(self) -> bool:
        return self.state.ninja_operation is not None

    async def run(self) -> Any:
        self.started = True
        return await self.mode.run(self.function)

    def ask(self, callback: Callable[..., Any]) -> Any:
        """Call back with the request and, if they are wanted, the URL's arguments."""
        parameters = inspect.signature(callback).parameters
        first, *others = parameters.values()
        if not others and first.kind is not first.VAR_POSITIONAL:
            return callback(self.request)
        kwargs = self.kwargs
        if self.in_ninja and not any(p.kind is p.VAR_KEYWORD for p in others):
            # An operation also gets its parsed body and query as arguments.
            kwargs = {name: kwargs[name] for name in kwargs if name in parameters}
        return callback(self.request, *self.args, **kwargs)

    def is_lazy(self, response: Any) -> bool:
        """Return whether the framework has yet to work on what the view returned."""
        return self.in_ninja or not getattr(response, "is_rendered", True)

    def rendered(self, response: Any) -> HttpResponseBase:
        """Do now what the framework would do to a view's result later."""
        if self.in_ninja:
            response = private.ninja_response(self.http, response)
        if not getattr(response, "is_rendered", True):
            in_api = self.request is not self.http
            if in_api and not hasattr(response, "accepted_renderer"):
                api = self.request.parser_context["view"]
                response = api.finalize_response(
                    self.request, response, *self.args, **self.kwargs
                )
            response = response.render()
        return cast(HttpResponseBase, response)


Steps = Callable[[ViewCall], Coroutine[Any, Any, Any]]


def wrap_view(view: V, steps: Steps, **attributes: object) -> V:
    """Have ``steps`` make each call of a function, a method or a view class."""
    if isinstance(view, type):
        view.dispatch = wrap_view(view.dispatch, steps, **attributes)  # type: ignore[attr-defined]
        return view
    decorate = functools.partial(_wrap, steps=steps)
    if private.is_api_class(kind := getattr(view, "cls", None)):
        private.hook_api_class(kind)
    if private.decorate_operation(view, decorate, steps):
        return view
    wrapper = decorate(view)
    private.prepare_for_ninja(wrapper, view)
    wrapper.distlock_atomic = getattr(view, "distlock_atomic", True)
    for name, value in attributes.items():
        setattr(wrapper, name, value)
    return cast(V, wrapper)


def _wrap(view: Any, steps: Steps) -> Any:
    if inspect.isgeneratorfunction(view) or inspect.isasyncgenfunction(view):
        raise TypeError(
            f"{view.__name__}() is a generator, and would run after the decorator had"
            " finished. Take a lock inside it."
        )
    site = defining_site(view)
    usual_mode = ASYNC if iscoroutinefunction(view) else SYNC

    def begin(call: ViewCall) -> Coroutine[Any, Any, Any]:
        kind = type(call.instance) if call.instance else getattr(view, "cls", None)
        if call.request is call.http and private.is_api_class(kind):
            return _postpone(call, functools.partial(_wrap, steps=steps))
        return steps(call)

    @functools.wraps(view)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = ViewCall(view, site, usual_mode, args, kwargs)
        if call.mode.is_async:  # The caller of an async class's dispatch() awaits it.
            return begin(call)
        return run_sync(begin(call))

    @functools.wraps(view)
    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await begin(ViewCall(view, site, usual_mode, args, kwargs))

    return async_wrapper if usual_mode.is_async else wrapper


async def _postpone(call: ViewCall, decorate: private.Decorator) -> Any:
    """Decorate the handler instead, once REST framework knows who is calling."""
    waiting = call.state.postponed
    waiting.append(decorate)
    try:
        if call.instance:
            private.decorate_handler(call.instance, call.http)
        response = await call.run()
        private.check_handler_was_decorated(decorate, call.http, response)
        return response
    finally:
        if decorate in waiting:
            waiting.remove(decorate)
