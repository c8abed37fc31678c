"""``@once``, ``@no_overlap`` and ``@exactly_once``.

The package exports these, and is imported before any model can be. So the modules
that use models are imported when a decorated function is called.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import json
import math
import os
from collections.abc import Callable, Coroutine
from contextlib import suppress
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
from django_distlock.locks import Keywords, atomic_lock, defining_site, lock
from django_distlock.locks.arguments import (
    Timeout,
    Unset,
    canonical,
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

#: What Celery's ``bind=True`` and Django's ``takes_context=True`` pass first.
TASK_CONTEXTS = {
    "celery.app.task.Task",
    "django.tasks.base.TaskContext",
    "django_tasks.base.TaskContext",
}
NO_RESULT = b"null"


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
        signature = inspect.signature(function)

        async def steps(call: JobCall) -> Any:
            return json.loads(_stored_or_run(call, signature, seconds, using, options))

        return _wrap(function, name, steps)

    return decorate


def _stored_or_run(
    call: JobCall,
    signature: inspect.Signature,
    ttl: float,
    chosen_database: str | None,
    options: Keywords,
) -> bytes:
    """Return the call's result as JSON, having run the function if there was none."""
    from django_distlock.jobs import results, tenants
    from django_distlock.models.tables import StoredResponse

    fingerprints = [results.sha256(text) for text in _spell_arguments(signature, call)]
    first, *more = fingerprints
    row = {"status": 200, "fingerprint": first, "headers": json.dumps(more)}
    tenant = tenants.current_tenant()
    using = chosen_database or router.db_for_write(StoredResponse)
    others = [] if chosen_database else tenants.other_databases(StoredResponse, using)
    keys = itertools.product(tenant.keys, call.keys)
    ids = [results.sha256(json.dumps(["task", *key])) for key in keys]
    result, *elsewhere = (results.Result(db, ids, [""], ttl) for db in [using, *others])

    def stored() -> bytes | None:
        for place in result, *elsewhere:
            if found := place.find():
                spellings = {found.fingerprint, *json.loads(found.headers)}
                if spellings.isdisjoint(fingerprints):
                    message = f"{call.name!r} was already used with other arguments."
                    raise KeyReused(message, key=call.name)
                return bytes(found.body or b"")
        return None

    def refuse(alias: str) -> None:
        raise ImproperlyConfigured(
            f"{call.name!r} keeps its result in database {using!r}, so a write to"
            f" {alias!r} could happen twice. Give @exactly_once using={alias!r}, or"
            " make that write in transaction.on_commit()."
        )

    def run() -> bytes:
        with results.Writes(using, refuse).watching():
            return _as_json(call.function(), f"The result of {call.name!r}").encode()

    block = atomic_lock(call.template, using=using, **options)
    try:
        with block.filled({tenant.lock_name(call.name): call.template}, call.site):
            # With one place to look, an INSERT is the look-up too. Most tasks return
            # None, and so need no other statement.
            if len(ids) == 1 and not others and result.insert(body=NO_RESULT, **row):
                body = run()
                if body != NO_RESULT or not result.is_ready_to_commit():
                    result.update(body=body)
                return body
            if earlier := stored():
                return earlier
            body = run()
            # A queue may turn Decimal("1.50") into "1.50", so each spelling counts.
            for id in ids[: len(call.keys)]:
                result.id = id
                result.add(body=body, **row)
            return body
    except results.AlreadyStored:
        # This run has been rolled back, in favour of one under another lock.
        if earlier := stored():
            return earlier
        raise


def _spell_arguments(signature: inspect.Signature, call: JobCall) -> list[str]:
    """Return the arguments as JSON: as they were given, and as all equal ones are."""
    bound = signature.bind(*call.function.args, **call.function.keywords)
    given = {}
    equal = {}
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
            if default is not signature.empty and text == _as_json(default, "It"):
                continue
        # After a trip through JSON, every dict's keys can be sorted.
        given[name] = json.loads(text)
        equal[name] = json.loads(_as_json(_canonical(value), name))
    spellings = (json.dumps(each, sort_keys=True) for each in (given, equal))
    return list(dict.fromkeys(spellings))


def _canonical(value: object) -> object:
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return canonical(value)


def _as_json(value: object, what: str) -> str:
    try:
        return json.dumps(value, cls=DjangoJSONEncoder)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must be JSON for @exactly_once. {error}.") from error
