"""``@once``, ``@no_overlap`` and ``@exactly_once``.

The package exports these, and is imported before any model can be. So ``runs`` and
``results``, which use models, are imported when a decorated function is called.
"""

from __future__ import annotations

import functools
import inspect
import json
import math
import os
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta, tzinfo
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeVar, overload

from asgiref.sync import async_to_sync, iscoroutinefunction
from django.core.exceptions import ImproperlyConfigured
from django.core.serializers.json import DjangoJSONEncoder
from django.db import DEFAULT_DB_ALIAS, Error, router

from django_distlock.exceptions import Deadlock, KeyReused, LockError, LockTimeout
from django_distlock.jobs.modes import ASYNC, SYNC, Mode, run_sync
from django_distlock.jobs.schedule import make_schedule
from django_distlock.jobs.tenants import current_tenant, for_tenant
from django_distlock.locks import atomic_lock, defining_site, lock
from django_distlock.locks.arguments import clean_name, filler
from django_distlock.utils import logger
from django_distlock.utils.durations import Duration, to_period

if TYPE_CHECKING:
    from django_distlock.jobs.runs import Run, UnscheduledRun

P = ParamSpec("P")
R = TypeVar("R")

#: What Celery's ``bind=True`` and Django's ``takes_context=True`` pass first.
TASK_CONTEXTS = {"celery.app.task.Task", "django.tasks.base.TaskContext"}
TASK_CONTEXTS |= {"django_tasks.base.TaskContext"}
_BACKENDS_TIMEOUT: Any = object()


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
    template: str
    site: str
    ran: bool = False
    result: Any = None

    async def run_if_free(self, run: Run) -> bool:
        """Run the function if ``run`` can start. Return False if the lock is busy."""
        from django_distlock.jobs.runs import Start

        # On a side connection, the lock outlasts a rollback until that is recorded.
        block = lock(self.template, backend=run.backend, on_lost=run.on_lost)
        block = block.on_side_connection().at_once()
        self.ran = False
        async with AsyncExitStack() as stack:
            for name in run.lock_names:
                named = block.filled({name: self.template}, self.site)
                with suppress(LockTimeout):
                    held = await stack.enter_async_context(self.mode.holding(named))
                    break
            else:
                return False
            succeeded = False
            try:
                if await run.begin(self.mode, held) is Start.STARTED:
                    self.ran = True
                    self.result = await self.mode.run(self.function)
                    succeeded = True
            finally:
                await self.mode.call(run.end, held, succeeded)
        return True


def _wrap(
    function: Any, template: str, steps: Callable[[JobCall], Coroutine[Any, Any, Any]]
) -> Any:
    """Return a function, sync or async as the given one is, that takes the steps."""
    names, site = filler([template], function), defining_site(function)

    def call(mode: Mode, args: Any, kwargs: Any) -> JobCall:
        (name,) = names(*args, **kwargs)
        bound = functools.partial(function, *args, **kwargs)
        return JobCall(mode, bound, name, template, site)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return run_sync(steps(call(SYNC, args, kwargs)))

    @functools.wraps(function)
    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await steps(call(ASYNC, args, kwargs))

    return async_wrapper if iscoroutinefunction(function) else wrapper


def once(
    name: str,
    per: Duration | None = None,
    *,
    cron: str | None = None,
    tz: str | tzinfo | None = None,
    retry_failed: bool = False,
    backend: str = "default",
) -> Skippable:
    """Run a function once a period or cron tick, however many hosts call it.

    The other calls return ``None``.
    """
    lock(name, backend=backend)  # It checks the arguments.
    if per is None and cron is None:
        raise TypeError('Say how often: per="1h", or cron="0 * * * *".')
    schedule = make_schedule(per, cron, tz)

    async def steps(call: JobCall) -> Any:
        from django_distlock.jobs.runs import Run

        run = await call.mode.call(Run, call.name, backend, schedule, retry_failed)
        _refuse_enclosing_job(run)
        await call.run_if_free(run)
        return call.result

    def decorate(job: Any) -> Any:
        if getattr(job, "distlock_job", None) == name:
            raise TypeError(
                f"Job {name!r} has @once twice, and the outer would use up each of the"
                " inner's periods. For a second store, make the inner one @lock."
            )
        wrapper = _wrap(job, clean_name(name), steps)
        wrapper.distlock_job = name
        return wrapper

    return decorate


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

    return lambda function: _wrap(function, clean_name(name), steps)


async def _run_and_rerun(call: JobCall, run: UnscheduledRun, must_ask: bool) -> Any:
    """Run the function until no request is open, or leave a request for its runner.

    No request is missed, because a caller tries the lock again after it has asked,
    and whoever had the lock looks for requests after letting it go.
    """
    mode, failure = call.mode, None

    def after_commit(must_ask: bool) -> None:
        if must_ask or run.rerun_is_due():
            if mode.is_async:
                async_to_sync(_run_and_rerun)(call, run, must_ask)
            else:
                run_sync(_run_and_rerun(call, run, must_ask))

    while True:
        try:
            had_lock = await call.run_if_free(run)
        except Exception as error:
            if not call.ran:
                raise
            if failure:
                logger.error("A run of %r failed.", run.name, exc_info=failure)
            had_lock, failure = True, error
        if must_ask and not call.ran:
            # Until a commit, nobody could see the request, or the data behind it.
            if await mode.call(run.put_off, lambda: after_commit(True)):
                return None
            await mode.call(run.request_rerun)
            must_ask = False
            continue
        must_ask = False
        try:
            if had_lock and await mode.call(run.rerun_is_due):
                continue
        except (Error, LockError):
            if failure is None:  # Otherwise the function's error is the cause.
                raise
        if had_lock:
            # A transaction keeps the lock until it commits, so more may ask until then.
            await mode.call(run.put_off, lambda: after_commit(False))
        if failure:
            raise failure
        return call.result


def exactly_once(
    name: str,
    *,
    ttl: Duration | None = timedelta(days=30),
    using: str | None = None,
    backend: str = "default",
    timeout: Duration | None = _BACKENDS_TIMEOUT,
) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """Run a function once per name, in a transaction that also stores its result.

    A repeat returns that result, or raises ``KeyReused`` if its arguments differ.
    """
    options: dict[str, Any] = {"backend": backend}
    if timeout is not _BACKENDS_TIMEOUT:
        options["timeout"] = timeout
    atomic_lock(name, using=using or DEFAULT_DB_ALIAS, **options)  # It checks them.
    seconds = math.inf if ttl is None else to_period(ttl, "ttl")

    def decorate(function: Callable[P, Any]) -> Any:
        if iscoroutinefunction(function):
            raise TypeError(
                "exactly_once cannot wrap an async function, as Django has no async"
                " transactions. Wrap a sync one, and call it with sync_to_async()."
            )
        signature = inspect.signature(function)

        async def steps(call: JobCall) -> Any:
            arguments = _arguments_as_json(signature, call)
            return json.loads(_stored_or_run(call, arguments, seconds, using, options))

        return _wrap(function, clean_name(name), steps)

    return decorate


def _stored_or_run(
    call: JobCall, arguments: str, ttl: float, using: str | None, options: Any
) -> bytes:
    """Return the call's result as JSON, having run the function if there was none."""
    from django_distlock.jobs.results import AlreadyStored, Result, Writes, sha256
    from django_distlock.models.tables import StoredResponse

    tenant, fingerprint = current_tenant(), sha256(arguments)
    using = using or router.db_for_write(StoredResponse)
    result = Result(using, sha256(json.dumps(["task", tenant, call.name])), "", ttl)
    block = atomic_lock(call.template, using=using, **options)

    def stored() -> bytes | None:
        row = result.find()
        if row and row.fingerprint != fingerprint:
            message = f"{call.name!r} was already used with other arguments."
            raise KeyReused(message, key=call.name)
        return bytes(row.body or b"") if row else None

    def refuse(alias: str) -> None:
        raise ImproperlyConfigured(
            f"{call.name!r} keeps its result in database {using!r}, so a write to"
            f" {alias!r} could happen twice. Give @exactly_once using={alias!r}, or"
            " make that write in transaction.on_commit()."
        )

    try:
        with block.filled({for_tenant(call.name, tenant): call.template}, call.site):
            if body := stored():
                return body
            with Writes(using, refuse).watching():
                body = _as_json(
                    call.function(), f"The result of {call.name!r}"
                ).encode()
                result.add(fingerprint=fingerprint, status=200, headers="[]", body=body)
            return body
    except AlreadyStored:
        # This run has been rolled back, in favour of one under another store's lock.
        if body := stored():
            return body
        raise


def _arguments_as_json(signature: inspect.Signature, call: JobCall) -> str:
    """Return the same text for the same arguments, however they were passed."""
    bound = signature.bind(*call.function.args, **call.function.keywords)
    arguments = {}
    for name, value in bound.arguments.items():
        kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__}
        if name in ("self", "cls") or kinds & TASK_CONTEXTS:
            continue
        # Defaults are left out, so that a new parameter does not spoil old keys.
        default = signature.parameters[name].default
        if type(value) is type(default) and value == default:
            continue
        text = _as_json(value, f"Argument {name!r} of {call.name!r}")
        with suppress(TypeError):  # A queue hands over a default tuple as a list.
            if text == _as_json(default, "A default"):
                continue
        arguments[name] = json.loads(text)  # Now every dict's keys can be sorted.
    return json.dumps(arguments, sort_keys=True)


def _as_json(value: object, what: str) -> str:
    try:
        return json.dumps(value, cls=DjangoJSONEncoder)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must be JSON for @exactly_once. {error}.") from error
