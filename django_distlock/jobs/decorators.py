"""``@once``, ``@no_overlap`` and ``@exactly_once``.

The package exports these, and is imported before any model can be. So the modules
that use models are imported when a decorated function is called.
"""

from __future__ import annotations

import functools
import inspect
import json
import math
import os
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from datetime import timedelta, tzinfo
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, overload

from asgiref.sync import async_to_sync, iscoroutinefunction
from django.db import DEFAULT_DB_ALIAS, Error

from django_distlock.exceptions import Deadlock, LockError, LockTimeout
from django_distlock.jobs.modes import ASYNC, SYNC, Mode, run_sync
from django_distlock.jobs.schedule import make_schedule
from django_distlock.locks import Keywords, atomic_lock, defining_site, lock
from django_distlock.locks.arguments import (
    Timeout,
    Unset,
    clean_name,
    filler,
    placeholders,
)
from django_distlock.utils import logger
from django_distlock.utils.clock import Duration, to_period

if TYPE_CHECKING:
    from django_distlock.jobs.runs import Run, ScheduledRun, UnscheduledRun

P = ParamSpec("P")
R = TypeVar("R")


class Skippable(Protocol):
    """A decorator whose function returns ``None`` when it does not run."""

    @overload
    def __call__(
        self, job: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Callable[P, Coroutine[Any, Any, R | None]]: ...
    @overload
    def __call__(self, job: Callable[P, R], /) -> Callable[P, R | None]: ...


@dataclass
class JobCall:
    """One call of a decorated function, and what has come of it."""

    mode: Mode
    #: The function, with its arguments.
    function: functools.partial[Any]
    name: str
    #: What its record is stored under, and then the name with its values as they were
    #: given, if that differs. Release 0.2 stored under that spelling.
    keys: list[str]
    template: str
    site: str
    had_lock: bool = False
    ran: bool = False
    result: Any = None

    async def run_if_free(self, run: Run, function: Callable[[], Any]) -> None:
        from django_distlock.jobs.runs import Start

        block = lock(self.template, backend=run.backend, on_lost=run.on_lost)
        block = block.filled({run.lock_name: self.template}, self.site)
        # On a side connection, the lock outlasts a rollback until that is recorded.
        block = block.on_side_connection().at_once()
        self.had_lock = False
        self.ran = False
        succeeded = False
        try:
            async with self.mode.holding(block) as held:
                self.had_lock = True
                try:
                    if await run.begin(self.mode, held) is Start.STARTED:
                        self.ran = True
                        self.result = await self.mode.run(function)
                        succeeded = True
                finally:
                    await self.mode.call(run.end, held, succeeded)
        except LockTimeout:
            if self.had_lock:
                raise


Steps = Callable[[JobCall], Coroutine[Any, Any, Any]]


def _wrap(function: Any, template: str, steps: Steps, **supplied: None) -> Any:
    """Return a function, sync or async as the given one is, that takes the steps.

    ``supplied`` has the parameters that the steps fill, and the caller does not.
    """
    template = clean_name(template)
    fill = filler([template], function)
    fill_as_given = filler([template], function, as_given=True)
    site = defining_site(function)

    def call(mode: Mode, args: Any, kwargs: Any) -> JobCall:
        (name,) = fill(*args, **kwargs, **supplied)
        (as_given,) = fill_as_given(*args, **kwargs, **supplied)
        key = name
        if "%" in template:
            # One call's {at:%d} in TIME_ZONE may be another's in the zone it gave.
            key += "\0TIME_ZONE"
        keys = list(dict.fromkeys([key, as_given]))
        bound = functools.partial(function, *args, **kwargs)
        return JobCall(mode, bound, name, keys, template, site)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return run_sync(steps(call(SYNC, args, kwargs)))

    @functools.wraps(function)
    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await steps(call(ASYNC, args, kwargs))

    return async_wrapper if iscoroutinefunction(function) else wrapper


@overload
def once(
    name: str,
    per: Duration | None = ...,
    *,
    cron: str | None = ...,
    tz: str | tzinfo | None = ...,
    retry_failed: bool = ...,
    pass_tick: Literal[False] = ...,
    backend: str = ...,
) -> Skippable: ...
@overload
def once(
    name: str,
    per: Duration | None = ...,
    *,
    cron: str | None = ...,
    tz: str | tzinfo | None = ...,
    retry_failed: bool = ...,
    pass_tick: bool,
    backend: str = ...,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def once(
    name: str,
    per: Duration | None = None,
    *,
    cron: str | None = None,
    tz: str | tzinfo | None = None,
    retry_failed: bool = False,
    pass_tick: bool = False,
    backend: str = "default",
) -> Any:
    """Run a function once a period or cron tick, however many hosts call it.

    The other calls return ``None``. With ``pass_tick``, the function gets ``tick=``,
    the time that its run is for.
    """
    lock(name, backend=backend)  # It checks the arguments.
    if per is None and cron is None:
        raise TypeError('Say how often: per="1h", or cron="0 * * * *".')
    schedule = make_schedule(per, cron, tz)

    def prepare(call: JobCall) -> ScheduledRun | None:
        from django_distlock.jobs.runs import ScheduledRun

        run = ScheduledRun(call.name, call.keys, backend, schedule, retry_failed)
        _refuse_enclosing_job(run)
        return run if run.may_be_due() else None

    async def steps(call: JobCall) -> Any:
        run = await call.mode.call(prepare, call)
        if run is None:
            return None

        def job() -> Any:
            if pass_tick:
                return call.function(tick=schedule.tick(run.anchor))
            return call.function()

        await call.run_if_free(run, job)
        return call.result

    def decorate(job: Any) -> Any:
        if getattr(job, "distlock_job", None) == name:
            raise TypeError(
                f"Job {name!r} has @once twice, and the outer would use up each of the"
                " inner's periods. For a second store, make the inner one @lock."
            )
        if pass_tick:
            wrapper = _wrap(job, name, steps, tick=None)
            wrapper.__signature__ = _signature_without_tick(job, name)
        else:
            wrapper = _wrap(job, name, steps)
        wrapper.distlock_job = name
        return wrapper

    return decorate


def _signature_without_tick(job: Any, name: str) -> inspect.Signature:
    """Return what callers must match. Task queues check their arguments by it."""
    signature = inspect.signature(job)
    try:
        signature.bind_partial(tick=None)
    except TypeError:
        raise TypeError(f"With pass_tick, job {name!r} must take tick=.") from None
    if "tick" in placeholders(name):
        raise TypeError(f"{name!r} cannot have {{tick}}, as ticks belong to a name.")
    parameters = signature.parameters.values()
    return signature.replace(parameters=[p for p in parameters if p.name != "tick"])


def _refuse_enclosing_job(run: Run) -> None:
    """Raise rather than skip every time, behind a run that is said to succeed."""
    if run.environment.items() <= os.environ.items():
        raise Deadlock(
            f"Job {run.name!r} can never run here, as distlock_run started this program"
            " under the same name. Use the decorator or distlock_run, or give them two"
            " names.",
            name=run.name,
        )


def no_overlap(
    name: str,
    *,
    when_busy: Literal["rerun", "skip"] = "rerun",
    backend: str = "default",
) -> Skippable:
    """Never run a function beside itself. A call that finds it running gets ``None``.

    Under ``"rerun"``, the running call then runs it once more, however many asked.
    """
    lock(name, backend=backend)  # It checks the arguments.
    choice = str(when_busy).strip().lower()
    if choice not in ("rerun", "skip"):
        raise ValueError(f'when_busy must be "rerun" or "skip", not {when_busy!r}.')

    async def steps(call: JobCall) -> Any:
        from django_distlock.jobs.runs import UnscheduledRun

        run = await call.mode.call(UnscheduledRun, call.name, backend)
        _refuse_enclosing_job(run)
        return await _run_and_rerun(call, run, must_ask=choice == "rerun")

    return lambda function: _wrap(function, name, steps)


async def _run_and_rerun(call: JobCall, run: UnscheduledRun, must_ask: bool) -> Any:
    """Run the function until no request is open, or leave a request for its runner.

    No request is missed, because a caller tries the lock again after it has asked,
    and whoever had the lock looks for requests after letting it go.
    """
    mode = call.mode
    failure = None

    def after_commit(must_ask: bool) -> None:
        if run.tenant_has_changed():
            if must_ask:  # A run now would work on another tenant's data.
                run.in_background(run.request_rerun).result()
        elif must_ask or run.rerun_is_due():
            if mode.is_async:
                async_to_sync(_run_and_rerun)(call, run, must_ask)
            else:
                run_sync(_run_and_rerun(call, run, must_ask))

    def must_run_again() -> bool:
        if run.rerun_is_due():
            return True
        # A transaction keeps the lock until it commits, so more may ask until then.
        run.put_off(lambda: after_commit(False))
        return False

    while True:
        try:
            await call.run_if_free(run, call.function)
        except Exception as error:
            if not call.ran:
                raise
            if failure:
                logger.error("A run of %r failed.", run.name, exc_info=failure)
            failure = error
        if must_ask and not call.ran:
            # Until a commit, nobody could see the request, or the data behind it.
            if await mode.call(run.put_off, lambda: after_commit(True)):
                return None
            await mode.call(run.request_rerun)
        else:
            try:
                if not (call.had_lock and await mode.call(must_run_again)):
                    break
            except (Error, LockError):
                if failure is None:
                    raise
                break  # The function's error is the cause.
        must_ask = False
    if failure:
        raise failure
    return call.result


def exactly_once(
    name: str,
    *,
    ttl: Duration | None = timedelta(days=30),
    using: str | None = None,
    backend: str = "default",
    timeout: Timeout = Unset.TIMEOUT,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """Run a function once per name, in a transaction that also stores its result.

    A repeat returns that result, or raises ``KeyReused`` if its arguments differ.
    """
    options: Keywords = {"backend": backend, "timeout": timeout}
    atomic_lock(name, using=using or DEFAULT_DB_ALIAS, **options)  # It checks them.
    seconds = math.inf if ttl is None else to_period(ttl, "ttl")

    def decorate(function: Callable[P, Any]) -> Any:
        if iscoroutinefunction(function):
            raise TypeError(
                "exactly_once cannot wrap an async function, as Django has no async"
                " transactions. Wrap a sync one, and call it with sync_to_async()."
            )

        async def steps(call: JobCall) -> Any:
            from django_distlock.jobs.tasks import Task

            task = Task(call.name, call.keys, call.function, seconds, using)
            block = atomic_lock(call.template, using=task.using, **options)
            block = block.filled({task.lock_name: call.template}, call.site)
            return json.loads(task.stored_or_run(block))

        return _wrap(function, name, steps)

    return decorate
