"""``@idempotent``."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, cast, overload

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.db import DEFAULT_DB_ALIAS, IntegrityError, transaction
from django.http import HttpResponse, HttpResponseBase
from django.utils.translation import gettext as _

from django_distlock.core.atomic import atomic_lock
from django_distlock.core.held import Held
from django_distlock.core.locks import lock
from django_distlock.durations import Duration, to_period
from django_distlock.exceptions import LockError, LockLost, LockTimeout
from django_distlock.logs import logger
from django_distlock.views import identity, recording
from django_distlock.views.calls import V, ViewCall, wrap_view
from django_distlock.views.refusals import Refusal, refusal_for

SAFE_METHODS = {"GET", "HEAD", "OPTIONS", "TRACE"}

Callback = Callable[..., object]


class _Refused(Exception):
    def __init__(self, status: int, code: str, detail: str) -> None:
        self.refusal = Refusal(status, code, detail)


def _ask(call: ViewCall, callback: Callback) -> Any:
    try:
        return call.ask(callback)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        logger.info("An @idempotent callback refused a request.", exc_info=error)
        raise _Refused(400, "malformed", _("The request is malformed.")) from error


@dataclass(frozen=True)
class _Policy:
    required: bool
    atomic: bool
    key: Callback | None
    scope: Callback | str | None
    fingerprint: Callback | None
    backend: str
    archive: recording.Archive

    def attempt(self, call: ViewCall) -> _Attempt | None:
        """Identify a request, or return ``None`` if it is to run unrecorded."""
        # One handler may call another that is decorated too, as PATCH calls PUT.
        if call.http.method in SAFE_METHODS or hasattr(call.http, "idempotency_key"):
            return None
        if (key := self._key(call)) is None:
            return None
        who, scope = identity.caller(call), self.scope
        if callable(scope):
            scope = _ask(call, scope)
            scope = getattr(scope, "pk", scope)  # AnonymousUser has none.
            if scope not in (None, "") and who and who[0] == "session":
                who = None  # It is the same guest, with or without a cookie.
        if who is None and scope in (None, ""):
            detail = _("An idempotency key needs a login or a session here.")
            raise _Refused(400, "no_caller", detail)
        data = (
            _ask(call, self.fingerprint)
            if self.fingerprint
            else identity.sent_data(call)
        )
        request = identity.digest(call.http.method, call.http.path, who, scope, key)
        return _Attempt(self, call, key, request, identity.digest(data))

    def _key(self, call: ViewCall) -> str | None:
        key = _ask(call, self.key) if self.key else identity.sent_key(call)
        if key is None:
            if self.required:
                raise _Refused(
                    400, "no_key", _("This request needs an Idempotency-Key.")
                )
            return None
        if not 0 < len(str(key)) <= identity.MAX_KEY_LENGTH:
            detail = _("The idempotency key is malformed, or over 255 characters.")
            raise _Refused(400, "bad_key", detail)
        return str(key)


@dataclass
class _Attempt:
    """One request that has a key."""

    policy: _Policy
    call: ViewCall
    key: str
    identity: str
    fingerprint: str
    started: bool = False
    #: What to answer, once it has been recorded or found.
    response: HttpResponseBase | None = None

    def guard(self, kind: Any, **options: str) -> Any:
        name = f"idempotent:{self.identity}"
        pattern = kind(name, backend=self.policy.backend, **options)
        return pattern.filled({name: "idempotent:{request}"}, self.call.site).at_once()

    def earlier(self) -> HttpResponse | None:
        """Return the answer to a repeat, if this is one."""
        if (record := self.policy.archive.find(self.identity)) is None:
            return None
        if record.fingerprint != self.fingerprint:
            detail = _("This idempotency key was already used with other data.")
            return Refusal(422, "key_reused", detail).response(self.call.http)
        if record.body is None:
            detail = _("This request was carried out, but its answer was not kept.")
            return Refusal(409, "already_done", detail).response(self.call.http)
        return recording.replay(record)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.started = True
        vars(self.call.http)["idempotency_key"] = self.key
        try:
            yield
        finally:
            del vars(self.call.http)["idempotency_key"]

    def finish(self, response: Any, held: Held) -> HttpResponseBase:
        response = self.call.rendered(response)
        archive, atomic = self.policy.archive, self.policy.atomic
        if atomic and transaction.get_rollback(archive.using):
            pass
        elif not recording.is_final(response):
            if atomic:  # It will be sent again, so it must not have happened.
                transaction.set_rollback(True, archive.using)
        elif atomic:
            archive.store(self.identity, self.fingerprint, response)
        else:
            # The work is done and cannot be undone, whatever became of the lock.
            self.response = response
            with (
                held.unguarded(),
                suppress(IntegrityError),
                transaction.atomic(archive.using),
            ):
                archive.store(self.identity, self.fingerprint, response)
        return cast(HttpResponseBase, response)

    def failed(self, error: LockError) -> HttpResponseBase:
        """Answer for a failure of the key's lock, and re-raise the view's own."""
        if isinstance(error, LockLost) and self.response:
            return self.response
        if self.started or not (refusal := refusal_for(error)):
            raise error
        # The lock may be held by no more than another replay.
        earlier = self.earlier() if isinstance(error, LockTimeout) else None
        return earlier or refusal.response(self.call.http)


def _around(policy: _Policy, call: ViewCall) -> Any:
    try:
        attempt = policy.attempt(call)
    except _Refused as refused:
        return refused.refusal.response(call.http)
    if attempt is None:
        return call.run()
    try:
        options = {"using": policy.archive.using} if policy.atomic else {}
        with attempt.guard(atomic_lock if policy.atomic else lock, **options) as held:
            if earlier := attempt.earlier():
                return earlier
            with attempt.running():
                return attempt.finish(call.run(), held)
    except LockError as error:
        return attempt.failed(error)


async def _around_async(policy: _Policy, call: ViewCall) -> Any:
    try:
        attempt = await sync_to_async(policy.attempt)(call)
    except _Refused as refused:
        return refused.refusal.response(call.http)
    if attempt is None:
        return await call.run()
    # Django cancels a view whose client hangs up, and that is who will try again.
    task = asyncio.ensure_future(_see_through(attempt))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


async def _see_through(attempt: _Attempt) -> Any:
    try:
        async with attempt.guard(lock) as held:
            if earlier := await sync_to_async(attempt.earlier)():
                return earlier
            with attempt.running():
                return await sync_to_async(attempt.finish)(
                    await attempt.call.run(), held
                )
    except LockError as error:
        return await sync_to_async(attempt.failed)(error)


@overload
def idempotent(view: V, /) -> V: ...
@overload
def idempotent(
    *,
    required: bool = ...,
    atomic: bool | None = ...,
    key: Callback | None = ...,
    scope: Callback | str | None = ...,
    fingerprint: Callback | None = ...,
    ttl: Duration = ...,
    backend: str = ...,
    using: str = ...,
) -> Callable[[V], V]: ...
def idempotent(
    view: Any = None,
    /,
    *,
    required: bool = False,
    atomic: bool | None = None,
    key: Callback | None = None,
    scope: Callback | str | None = None,
    fingerprint: Callback | None = None,
    ttl: Duration = timedelta(hours=24),
    backend: str = "default",
    using: str = DEFAULT_DB_ALIAS,
) -> Any:
    """Run a view once per ``Idempotency-Key``, and replay its answer to repeats."""
    if not all(value is None or callable(value) for value in (view, key, fingerprint)):
        raise TypeError("key and fingerprint must be callables, given by keyword.")
    archive = recording.Archive(using, to_period(ttl, "ttl"))
    policy = _Policy(
        required, atomic is not False, key, scope, fingerprint, backend, archive
    )

    def decorate(view: V) -> V:
        if atomic and iscoroutinefunction(view):
            raise TypeError(
                "An async view has no transaction, so it cannot be atomic=True."
            )
        return wrap_view(
            view,
            functools.partial(_around, policy),
            functools.partial(_around_async, replace(policy, atomic=False)),
        )

    return decorate if view is None else decorate(view)
