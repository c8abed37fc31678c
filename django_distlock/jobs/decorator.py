"""``@once``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from asgiref.sync import iscoroutinefunction, sync_to_async

from django_distlock.core.callers import defining_site
from django_distlock.core.locks import lock
from django_distlock.core.names import filler
from django_distlock.durations import Duration, to_period
from django_distlock.exceptions import LockTimeout
from django_distlock.jobs.schedule import Run

P = ParamSpec("P")
R = TypeVar("R")


class Once(Protocol):
    @overload
    def __call__(
        self, job: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Callable[P, Coroutine[Any, Any, R | None]]: ...
    @overload
    def __call__(self, job: Callable[P, R], /) -> Callable[P, R | None]: ...


def once(
    name: str, per: Duration, *, retry_failed: bool = False, backend: str = "default"
) -> Once:
    """Run a function once a period, however many hosts call it. The rest get None."""
    pattern, period = lock(name, backend=backend), to_period(per, "per")

    def decorate(job: Any) -> Any:
        names, site = filler(pattern.names, job), defining_site(job)

        def guard(args: Any, kwargs: Any) -> lock:
            return pattern.filled(names(*args, **kwargs), site).at_once()

        @functools.wraps(job)
        def run_once(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                try:
                    run = Run(stack.enter_context(guard(args, kwargs)), period)
                except LockTimeout:
                    return None
                if not run.begin(retry_failed=retry_failed):
                    return None
                stack.push(lambda kind, *_: run.end(succeeded=kind is None))
                return job(*args, **kwargs)

        @functools.wraps(job)
        async def arun_once(*args: Any, **kwargs: Any) -> Any:
            async with AsyncExitStack() as stack:
                try:
                    run = Run(
                        await stack.enter_async_context(guard(args, kwargs)), period
                    )
                except LockTimeout:
                    return None
                if not await sync_to_async(run.begin)(retry_failed=retry_failed):
                    return None
                end = sync_to_async(run.end)
                stack.push_async_exit(lambda kind, *_: end(succeeded=kind is None))
                return await job(*args, **kwargs)

        return arun_once if iscoroutinefunction(job) else run_once

    return decorate
