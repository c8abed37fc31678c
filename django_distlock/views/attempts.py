"""Takes one request with an idempotency key from its lock to its answer.

If all of the view's writes are in the record's transaction, the record is stored at
the end, and a failure leaves nothing. Otherwise a record that says "started" is
committed before the first write that could not be undone. It is completed at the
end, and removed after a failure only if running the view again is known to be safe.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from contextlib import nullcontext, suppress
from typing import Any

from django.core.exceptions import (
    ImproperlyConfigured,
)
from django.db import Error, connections, transaction
from django.http import HttpResponse, HttpResponseBase
from django.utils.translation import gettext as _

from django_distlock.compat.connections import in_test_case
from django_distlock.compat.requests import queued_messages
from django_distlock.db.transactions import transaction_of
from django_distlock.exceptions import LockError, LockLost, LockTimeout
from django_distlock.jobs import tenants
from django_distlock.jobs.results import AlreadyStored, Result, Writes
from django_distlock.locks import Held, atomic_lock, get_backend, lock
from django_distlock.models.tables import StoredResponse
from django_distlock.views import responses, transactions
from django_distlock.views.calls import ViewCall
from django_distlock.views.identity import (
    Identity,
    Policy,
    Unidentifiable,
    digest,
    identify,
)
from django_distlock.views.responses import Refusal, refusal_for
from django_distlock.views.state import LockedSession

SAFE_METHODS = {"GET", "HEAD", "OPTIONS", "TRACE"}
#: What listings and metrics call these locks.
TEMPLATE = "idempotent:{request}"
#: Seconds for which a browser's second click waits for the first.
DOUBLE_CLICK_WAIT = 10
#: On a request whose view has called ``allow_retry()``.
RETRY_ALLOWED = "distlock_retry_allowed"


async def respond(policy: Policy, call: ViewCall) -> Any:
    """Answer any request to an ``@idempotent`` view."""

    def prepare() -> KeyedRequest | None:  # It may take queries.
        identity = identify(policy, call)
        return KeyedRequest(policy, call, identity) if identity else None

    # One handler may call another that is decorated too, as PATCH calls PUT.
    if call.http.method in SAFE_METHODS or hasattr(call.http, "idempotency_key"):
        return await call.run()
    try:
        request = await call.mode.call(prepare)
    except Unidentifiable as error:
        return error.refusal.response(call.http)
    if request is None:
        return await call.run()
    if not call.mode.is_async:
        return await request.respond()
    # Django cancels an async view if its client hangs up. That client will send its
    # request again, and should then get the real answer.
    task = asyncio.ensure_future(request.respond())
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


class KeyedRequest:
    """One request that has a key."""

    def __init__(self, policy: Policy, call: ViewCall, identity: Identity) -> None:
        self.policy, self.using = policy, policy.using
        self.call, self.http = call, call.http
        self.identity = identity
        self.atomic = policy.atomic and not call.mode.is_async
        self.result = Result(
            self.using, identity.id, identity.owner, policy.ttl, identity.old_id
        )
        self.lock_names = identity.lock_names
        self.session = LockedSession(self.http)
        self.writes = Writes(self.using, self._before_other_database)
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
        #: Whether the start is recorded before the view is called.
        self.record_first = not policy.allow_retry and (
            not self.atomic or self._cannot_record_midway()
        )
        #: What middleware has added, and will add to a repeat as well.
        self.earlier_messages = queued_messages(self.http)
        #: Whether another request had the lock when this one came.
        self.waited = False
        #: Whether this request has a record that says "started".
        self.pending = False
        #: Whether the response has been written, though perhaps not yet committed.
        self.stored = False
        #: Whether the view has failed in a way that says that it did nothing.
        self.declined = False
        #: The view's response, once it stands whatever becomes of the lock.
        self.response: HttpResponseBase | None = None

    async def respond(self) -> Any:
        try:
            with transactions.outside([] if self.atomic else self.blocks):
                return await self._run_when_free()
        except (AlreadyStored, LockError) as error:
            return await self.call.mode.call(self._answer_for, error)
        finally:
            self.session.defer_later_saves(view_ran=self.call.started)

    async def _run_when_free(self) -> Any:
        """Run the view if the key's lock is free. Only a form waits for it."""
        blocks = self.blocks if self.atomic else []
        in_one = self.atomic and not self.record_first
        steps = self._run_in_one_transaction if in_one else self._run_after_record
        while True:
            try:
                return await transactions.up_to_date(self.call, blocks, steps)
            except LockTimeout as timeout:
                if self.call.started:
                    raise
                if len(self.lock_names) > 1 and timeout.name == self.lock_names[0]:
                    self.lock_names = self.lock_names[-1:]  # See Identity.
                elif self.identity.in_form and not self.waited:
                    self.waited = True
                else:
                    raise

    def _lock(self, *, atomic: bool) -> Any:
        options: dict[str, Any] = {"backend": self.policy.backend}
        if self.waited:
            usual = get_backend(self.policy.backend).config.timeout
            options["timeout"] = min(usual, DOUBLE_CLICK_WAIT)
        kind = functools.partial(atomic_lock, using=self.using) if atomic else lock
        names = dict.fromkeys(self.lock_names, TEMPLATE)
        block = kind(TEMPLATE, **options).filled(names, self.call.site)
        return block if self.waited else block.at_once()

    async def _run_in_one_transaction(self) -> Any:
        """The usual way: the look-up, the view and the record commit together."""
        try:
            with self._lock(atomic=True) as held:
                response = self._begin() or self._finish(await self._run(), held)
            if self.stored:
                self.pending = False
            return response
        finally:
            # A record that was made midway can be removed only after the rollback.
            await self._free_key_if_safe()

    async def _run_after_record(self) -> Any:
        """Look up and record the start first, outside any transaction of the view's."""
        mode = self.call.mode
        async with mode.holding(self._lock(atomic=False)) as held:
            if earlier := await mode.call(self._begin):
                return earlier
            try:
                with self._lock(atomic=True) if self.atomic else nullcontext():
                    response = await mode.call(self._finish, await self._run(), held)
                if self.stored:
                    self.pending = False
                return response
            finally:
                with held.unguarded():
                    await self._free_key_if_safe()

    def _begin(self) -> HttpResponse | None:
        """Return the answer to a repeat, or else get ready to run the view."""
        identity = self.identity
        if identity.in_form:
            self.session.reload()  # The first click may have changed it.
        record = self.result.find()
        changed = record and identity.has_other_data(record)
        by_browser = identity.in_form and "text/html" in self.http.headers.get(
            "Accept", ""
        )
        if changed and by_browser and not self.waited:
            # Someone went back to the form, changed it, and sent it again.
            id = digest(identity.id, identity.fingerprint)
            self.result = Result(self.using, id, identity.owner, self.policy.ttl)
            record = self.result.find()
        if record:
            return self._answer_repeat(record)
        if self.record_first:
            with transactions.outside(self.spare_blocks):
                self._record_start()
        return None

    def _answer_repeat(self, record: StoredResponse) -> HttpResponse:
        if self.identity.has_other_data(record):
            detail = _("This idempotency key was already used with other data.")
            return Refusal(422, "key_reused", detail).response(self.http)
        if record.status == record.STARTED:
            detail = _(
                "This request was begun earlier, and may have been carried out."
                " Check before you send it anew."
            )
            return Refusal(409, "outcome_unknown", detail).response(self.http)
        # Release 0.1 did not note an owner, so its reply could be someone else's.
        ours = record.owner is not None or self.identity.unambiguous
        if ours and (response := responses.replay(record, self.http)):
            return response
        detail = _("This request was carried out, but its answer was not kept.")
        return Refusal(409, "already_done", detail).response(self.http)

    async def _run(self) -> HttpResponseBase:
        vars(self.http)["idempotency_key"] = self.identity.key
        try:
            with self.writes.watching():
                response = await self.call.run()
                return await self.call.mode.call(self.call.rendered, response)
        except Exception as error:
            self.declined = responses.is_a_refusal(error)
            raise
        finally:
            del vars(self.http)["idempotency_key"]

    def _finish(self, response: HttpResponseBase, held: Held) -> HttpResponseBase:
        if not responses.is_final(response):
            self.declined = response.status_code < 500 or "Retry-After" in response
            if self.atomic:  # It will be sent again, so it must not have happened.
                transaction.set_rollback(True, self.using)
        elif not self.atomic:
            # The work is done and cannot be undone, whatever became of the lock.
            self.response = response
            with held.unguarded(), suppress(AlreadyStored):
                self._store(response)
        elif not transaction.get_rollback(self.using):
            self._store(response)
        return response

    def _store(self, response: HttpResponseBase) -> None:
        added = [
            m for m in queued_messages(self.http) if m not in self.earlier_messages
        ]
        columns = responses.to_columns(response, added)
        self.session.save()
        if not self.pending:
            columns["fingerprint"] = self.identity.fingerprint
            self.result.add(savepoint=not self.atomic, **columns)
        elif self._keeps_a_snapshot() or not self.result.update(**columns):
            # Under REPEATABLE READ, a record that was made midway is not yet visible.
            # MariaDB 11.6 and later even roll back a transaction that updates it.
            update = functools.partial(self.result.update, **columns)
            transaction.on_commit(update, self.using)
        self.stored = True

    def _keeps_a_snapshot(self) -> bool:
        return self.atomic and transaction_of(connections[self.using]).fence.snapshot

    def _record_start(self) -> None:
        self.result.add(
            savepoint=True,
            fingerprint=self.identity.fingerprint,
            status=StoredResponse.STARTED,
            headers="[]",
        )
        self.pending = True

    def _before_other_database(self, alias: str) -> None:
        """Record the start now, since the transaction will not cover this write."""
        if self.pending or self.policy.allow_retry:
            return
        if connections[self.using].vendor == "sqlite":
            raise ImproperlyConfigured(
                f"This @idempotent view keeps its record in {self.using!r}, so its"
                f" write to {alias!r} could happen twice. Give the decorator"
                f" using={alias!r} or atomic=False."
            )
        tenants.on_another_connection(self.using)(self._record_start).result()

    def _cannot_record_midway(self) -> bool:
        """Return whether a write to another database could not be recorded in time."""
        if len(connections.settings) == 1:
            return False
        connection = connections[self.using]
        if in_test_case(connection):  # Another connection would commit for real.
            return True
        if connection.vendor != "sqlite":
            return False
        if connection.in_atomic_block and not self.spare_blocks:
            return False  # It could not be recorded first either, so it is refused.
        # SQLite has one writer at a time, and that will be the view's transaction.
        return bool(set(tenants.routes().values()) - {self.using, None})

    def _can_run_again(self) -> bool:
        if hasattr(self.http, RETRY_ALLOWED) or not self.call.started:
            return True
        if self.atomic:
            return self.writes.changed <= {self.using}
        # With no transaction, the view may also have acted outside the database.
        return self.declined and not self.writes.changed

    async def _free_key_if_safe(self) -> None:
        """Remove the record of a request that was not completed, and left no trace."""

        def remove() -> None:
            # If it stays, a repeat is refused, which is the safe side.
            with suppress(Error, LockError), transactions.outside(self.spare_blocks):
                self.result.row.filter(status=StoredResponse.STARTED).delete()
                self.pending = False

        if self.pending and self.response is None and self._can_run_again():
            await self.call.mode.call(remove)

    def _answer_for(self, error: AlreadyStored | LockError) -> HttpResponseBase:
        """Answer for a failure of the key's lock, and re-raise the view's own."""
        if isinstance(error, LockLost) and self.response is not None:
            return self.response
        if isinstance(error, LockError):
            refusal = refusal_for(error)
            from_view = self.call.started and error.name not in self.lock_names
            if refusal is None or from_view:
                raise error
            if isinstance(error, LockLost) and not self.pending:
                refusal = dataclasses.replace(refusal, retry_after=1)
            if not isinstance(error, LockTimeout) or self.call.started:
                return refusal.response(self.http)
        # Another request got there first. If that is only a replay, we can be one too.
        record = self.result.find()
        if record and record.status != record.STARTED:
            return self._answer_repeat(record)
        return responses.busy().response(self.http)
