"""Takes one request with an idempotency key from its lock to its answer.

If all of the view's writes are in the record's transaction, the record is stored at
the end, and a failure leaves nothing. Otherwise a record that says "started" is
committed before the first write that could not be undone. It is completed at the
end, and removed after a failure only if running the view again is known to be safe.

``respond()`` is the start. The functions follow in the order in which they are called.
"""

from __future__ import annotations

import asyncio
import dataclasses
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connections, transaction
from django.http import HttpResponse, HttpResponseBase
from django.utils.translation import gettext as _

from django_distlock.compat.connections import in_test_case
from django_distlock.compat.views import queued_messages
from django_distlock.db.transactions import transaction_of
from django_distlock.exceptions import LockError, LockLost, LockTimeout
from django_distlock.jobs import tenants
from django_distlock.jobs.results import AlreadyStored, Writes
from django_distlock.locks import Held, atomic_lock, get_backend, lock
from django_distlock.models.tables import StoredResponse
from django_distlock.views import responses, transactions
from django_distlock.views.calls import ViewCall
from django_distlock.views.identity import Identity, Policy, Unidentifiable, identify
from django_distlock.views.responses import Refusal, refusal_for
from django_distlock.views.sessions import LockedSession

SAFE_METHODS = {"GET", "HEAD", "OPTIONS", "TRACE"}
#: What listings and metrics call these locks.
TEMPLATE = "idempotent:{request}"
#: Seconds for which a browser's second click waits for the first.
DOUBLE_CLICK_WAIT = 10


class Attempt:
    """What is known of one request that has a key."""

    def __init__(self, policy: Policy, call: ViewCall, identity: Identity) -> None:
        self.policy = policy
        self.call = call
        self.identity = identity
        self.using = policy.using
        self.atomic = policy.atomic and not call.mode.is_async
        self.result = identity.result(policy)
        self.session = LockedSession(call.http)
        #: What middleware has added, and will add to a repeat as well.
        self.earlier_messages = queued_messages(call.http)
        #: The request's transactions, under ``ATOMIC_REQUESTS``.
        self.blocks = transactions.blocks_around(call)
        #: The one on the record's database, if it has only read. It can then be
        #: ended at no cost, to let the record be committed.
        self.spare_blocks = [
            block
            for block in self.blocks
            if self.atomic
            and block.using == self.using
            and transactions.has_only_read(block)
        ]
        #: Whether another request had the lock when this one came.
        self.waited = False
        #: Whether this request has stored a record that says "started".
        self.start_recorded = False
        #: The databases in which the view may have changed something.
        self.changed: set[str] = set()
        #: Whether the view has failed in a way that says that it did nothing.
        self.declined = False
        #: The view's response, once it stands whatever becomes of the lock.
        self.response: HttpResponseBase | None = None


async def respond(policy: Policy, call: ViewCall) -> Any:
    """Answer any request to an ``@idempotent`` view."""

    def prepare() -> Attempt | None:  # It may take queries.
        identity = identify(policy, call)
        return Attempt(policy, call, identity) if identity else None

    # One handler may call another that is decorated too, as PATCH calls PUT.
    if call.http.method in SAFE_METHODS or call.state.keyed:
        return await call.run()
    try:
        attempt = await call.mode.call(prepare)
    except Unidentifiable as error:
        return error.refusal.response(call.http)
    if attempt is None:
        return await call.run()
    if not call.mode.is_async:
        return await _answer(attempt)
    # Django cancels an async view if its client hangs up. That client will send its
    # request again, and should then get the real answer.
    task = asyncio.ensure_future(_answer(attempt))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


async def _answer(attempt: Attempt) -> Any:
    """Run the view if the key's lock is free. Only a form waits for it."""
    call = attempt.call
    kept = attempt.blocks
    ended = []
    if not attempt.atomic:  # The view is to run outside the request's transactions.
        ended = attempt.blocks
        kept = []
    steps = partial(_run_in_one_transaction, attempt)
    if not attempt.atomic or _must_record_first(attempt):
        steps = partial(_run_after_record, attempt)
    try:
        with transactions.outside(ended):
            try:
                return await transactions.up_to_date(call, kept, steps)
            except LockTimeout:
                if call.started or not attempt.identity.in_form:
                    raise
            attempt.waited = True
            return await transactions.up_to_date(call, kept, steps)
    except (AlreadyStored, LockError) as error:
        return await call.mode.call(_answer_for, attempt, error)
    finally:
        attempt.session.defer_later_saves(view_ran=call.started)


def _must_record_first(attempt: Attempt) -> bool:
    """Return whether a write to another database could not be recorded in time."""
    if len(connections.settings) == 1 or attempt.policy.allow_retry:
        return False
    connection = connections[attempt.using]
    if in_test_case(connection):  # Another connection would commit for real.
        return True
    if connection.vendor != "sqlite":
        return False
    if connection.in_atomic_block and not attempt.spare_blocks:
        return False  # It could not be recorded first either, so it is refused.
    # SQLite has one writer at a time, and that will be the view's transaction.
    return bool(set(tenants.routes().values()) - {attempt.using, None})


async def _run_in_one_transaction(attempt: Attempt) -> Any:
    """The usual way: the look-up, the view and the record commit together."""
    try:
        with _lock(attempt, atomic=True) as held:
            if earlier := _look_up(attempt, record_start=False):
                return earlier
            response = await _run_view(attempt)
            stored = _finish(attempt, response, held)
        if stored:
            attempt.response = response
        return response
    finally:
        # A record that was made midway can be removed only after the rollback.
        await _free_key_if_safe(attempt)


async def _run_after_record(attempt: Attempt) -> Any:
    """Look up and record the start first, outside any transaction of the view's."""
    mode = attempt.call.mode
    async with mode.holding(_lock(attempt, atomic=False)) as held:
        record_start = not attempt.policy.allow_retry
        if earlier := await mode.call(_look_up, attempt, record_start):
            return earlier
        try:
            with ExitStack() as stack:
                if attempt.atomic:
                    stack.enter_context(_lock(attempt, atomic=True))
                response = await _run_view(attempt)
                stored = await mode.call(_finish, attempt, response, held)
            if stored:
                attempt.response = response
            return response
        finally:
            with held.unguarded():
                await _free_key_if_safe(attempt)


def _lock(attempt: Attempt, *, atomic: bool) -> Any:
    backend = attempt.policy.backend
    timeout = min(get_backend(backend).config.timeout, DOUBLE_CLICK_WAIT)
    kind = partial(atomic_lock, using=attempt.using) if atomic else lock
    block = kind(TEMPLATE, backend=backend, timeout=timeout)
    block = block.filled({attempt.identity.lock_name: TEMPLATE}, attempt.call.site)
    return block if attempt.waited else block.at_once()


def _look_up(attempt: Attempt, record_start: bool) -> HttpResponse | None:
    """Return the answer to a repeat, or else get ready to run the view."""
    identity = attempt.identity
    if identity.in_form:
        attempt.session.reload()  # The first click may have changed it.
    record = attempt.result.find()
    if record and identity.has_other_data(record) and not attempt.waited:
        accepted = attempt.call.http.headers.get("Accept", "")
        if identity.in_form and "text/html" in accepted:
            # Someone went back to the form, changed it, and sent it again.
            attempt.result = identity.result(attempt.policy, by_data=True)
            record = attempt.result.find()
    if record:
        return _answer_repeat(attempt, record)
    if record_start:
        with transactions.outside(attempt.spare_blocks):
            _record_start(attempt)
    return None


def _answer_repeat(attempt: Attempt, record: StoredResponse) -> HttpResponse:
    request = attempt.call.http
    if attempt.identity.has_other_data(record):
        detail = _("This idempotency key was already used with other data.")
        return Refusal(422, "key_reused", detail).response(request)
    if record.status == record.STARTED:
        detail = _(
            "This request was begun earlier, and may have been carried out."
            " Check before you send it anew."
        )
        return Refusal(409, "outcome_unknown", detail).response(request)
    is_own = record.owner in attempt.identity.sure_owners
    if is_own and (response := responses.replay(record, request)):
        return response
    detail = _("This request was carried out, but its answer was not kept.")
    return Refusal(409, "already_done", detail).response(request)


def _record_start(attempt: Attempt) -> None:
    attempt.result.add(
        fingerprint=attempt.identity.fingerprint,
        status=StoredResponse.STARTED,
        headers="[]",
    )
    attempt.start_recorded = True


async def _run_view(attempt: Attempt) -> Any:
    call = attempt.call
    request: Any = call.http
    writes = Writes(attempt.using, partial(_before_other_database, attempt))
    attempt.changed = writes.changed
    call.state.keyed = True
    request.idempotency_key = attempt.identity.key
    try:
        with writes.watching():
            response = await call.run()
            if call.is_lazy(response):
                response = await call.mode.call(call.rendered, response)
            return response
    except Exception as error:
        attempt.declined = responses.is_a_refusal(error)
        raise
    finally:
        call.state.keyed = False
        del request.idempotency_key


def _before_other_database(attempt: Attempt, alias: str) -> None:
    """Record the start now, since the transaction will not cover this write."""
    if attempt.start_recorded or attempt.policy.allow_retry:
        return
    if connections[attempt.using].vendor == "sqlite":
        raise ImproperlyConfigured(
            f"This @idempotent view keeps its record in {attempt.using!r}, so its"
            f" write to {alias!r} could happen twice. Give the decorator"
            f" using={alias!r} or atomic=False."
        )
    in_background = tenants.on_another_connection(attempt.using)
    in_background(partial(_record_start, attempt)).result()


def _finish(attempt: Attempt, response: HttpResponseBase, held: Held) -> bool:
    """Store the response if it is the last word, and return whether it is."""
    if not responses.is_final(response):
        attempt.declined = response.status_code < 500 or "Retry-After" in response
        if attempt.atomic:  # It will be sent again, so it must not have happened.
            transaction.set_rollback(True, attempt.using)
        return False
    if attempt.atomic:
        if transaction.get_rollback(attempt.using):
            return False
        _store(attempt, response)
        return True
    # The work is done and cannot be undone, whatever became of the lock.
    attempt.response = response
    with held.unguarded(), suppress(AlreadyStored):
        _store(attempt, response)
    return True


def _store(attempt: Attempt, response: HttpResponseBase) -> None:
    messages = queued_messages(attempt.call.http)
    added = [each for each in messages if each not in attempt.earlier_messages]
    columns = responses.to_columns(response, added)
    attempt.session.save()
    if not attempt.start_recorded:
        columns["fingerprint"] = attempt.identity.fingerprint
        attempt.result.add(**columns)
        return
    # Under REPEATABLE READ, a record that was made midway is not yet visible. MariaDB
    # 11.6 and later even roll back a transaction that updates it.
    update = partial(attempt.result.update, **columns)
    fence = transaction_of(connections[attempt.using]).fence
    if (attempt.atomic and fence.snapshot) or not update():
        transaction.on_commit(update, attempt.using)


async def _free_key_if_safe(attempt: Attempt) -> None:
    """Remove the record of a request that was not completed, and left no trace."""

    def remove() -> None:
        # If it stays, a repeat is refused, which is the safe side.
        with suppress(Error, LockError), transactions.outside(attempt.spare_blocks):
            result = attempt.result
            result.table.delete(id=result.id, status=StoredResponse.STARTED)
            attempt.start_recorded = False

    unfinished = attempt.start_recorded and attempt.response is None
    if unfinished and _can_run_again(attempt):
        await attempt.call.mode.call(remove)


def _can_run_again(attempt: Attempt) -> bool:
    if attempt.call.state.retry_allowed or not attempt.call.started:
        return True
    if attempt.atomic:
        return attempt.changed <= {attempt.using}
    # With no transaction, the view may also have acted outside the database.
    return attempt.declined and not attempt.changed


def _answer_for(attempt: Attempt, error: AlreadyStored | LockError) -> Any:
    """Answer for a failure of the key's lock, and re-raise the view's own."""
    call = attempt.call
    if isinstance(error, LockLost) and attempt.response is not None:
        return attempt.response
    if isinstance(error, LockError):
        refusal = refusal_for(error)
        from_view = call.started and error.name != attempt.identity.lock_name
        if refusal is None or from_view:
            raise error
        if isinstance(error, LockLost) and not attempt.start_recorded:
            refusal = dataclasses.replace(refusal, retry_after=1)
        if call.started or not isinstance(error, LockTimeout):
            return refusal.response(call.http)
    # Another request got there first. If that is only a replay, we can be one too.
    record = attempt.result.find()
    if record and record.status != record.STARTED:
        return _answer_repeat(attempt, record)
    return responses.busy().response(call.http)
