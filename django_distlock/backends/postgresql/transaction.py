"""Advisory locks held by the caller's own transaction, with no second connection.

A lock must outlive errors and rollbacks to savepoints, and last exactly until the
transaction ends. There are two ways to have that.

A transaction's *first* call, if nothing has run before it, takes transaction-level
locks and then sets a savepoint, which an error cannot reach past. The fence goes along
in the same request, and the commit frees it all. If the call fails, the whole
transaction is rolled back, as there is nothing in it to lose.

Any *later* call takes session locks, which no rollback frees. Just before the
transaction ends they are turned into transaction-level locks. A first call does the
same if it has to wait for one of several names.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

from django.db import Error

from django_distlock.backends.postgresql.advisory import (
    GRANTED,
    LONGEST_STATEMENT,
    SERVER_CLOCK,
    AdvisorySession,
    Ticket,
    Waiting,
    select_each,
)
from django_distlock.backends.sessions.session import (
    LockServer,
    Placement,
    ServerLock,
    SessionClaim,
    SessionState,
)
from django_distlock.db.connections import STANDBY
from django_distlock.db.fences.postgresql import COUNT_EVERY, PostgreSQLFence, all_of
from django_distlock.db.raw import (
    DEADLOCK_DETECTED,
    advisory,
    in_pipeline,
    run_raw,
    sqlstate,
)
from django_distlock.db.transactions import Transaction
from django_distlock.exceptions import BackendUnavailable, Deadlock
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import Pause, backoff

#: libpq's status of a connection that is running a statement, or whose last failed.
ACTIVE = 1
IN_ERROR = 3

PROTECT = "SAVEPOINT distlock_held;"
#: Ends a transaction without letting a pooler pass its connection on.
RESTART = "ROLLBACK AND CHAIN;"
BEFORE_WAIT = f"""
    SELECT pg_backend_pid(), {SERVER_CLOCK},
        extract(epoch FROM current_setting('deadlock_timeout')::interval),
        format('SET LOCAL lock_timeout = %L; SET LOCAL statement_timeout = %L;',
            current_setting('lock_timeout'), current_setting('statement_timeout'))
"""


class TransactionSession(AdvisorySession):
    """Its locks last no longer than the transaction, and so need no lease."""

    lease = math.inf
    #: Known once a wait has begun: the server's setting in seconds, and SQL that puts
    #: the caller's own timeouts back.
    _deadlock_timeout: float
    _restore_timeouts: str

    def __init__(self, transaction: Transaction, server: LockServer) -> None:
        super().__init__(server)
        self.transaction = transaction
        self.connection = transaction.connection
        self.fence = cast(PostgreSQLFence, transaction.fence)
        self._thread = threading.get_ident()
        self._may_be_first = True
        #: The keys that the first call holds with transaction-level locks.
        self._first_keys: Sequence[int] = ()
        #: The locks that were doubtful when a call was cut short.
        self._stray: list[ServerLock] = []
        transaction.before_end.append(self._hand_over)
        transaction.at_end(self.end)

    def is_available(self) -> bool:
        """Return False in psycopg's pipeline mode, or in the middle of a statement."""
        # A signal handler may have interrupted one.
        return not in_pipeline(self.connection) and self._status() != ACTIVE

    def _status(self) -> int:
        return int(self.connection.connection.info.transaction_status)

    def _can_send(self) -> bool:
        on_its_thread = self._thread == threading.get_ident()
        ended = self.state is SessionState.ENDED
        return on_its_thread and not ended and self.is_available()

    def _is_empty(self) -> bool:
        """Return whether the transaction has run nothing but this call's own SQL."""
        return self.transaction.just_begun and not self.transaction.used

    def _in_first_call(self) -> bool:
        # Under REPEATABLE READ the fence begins the transaction again.
        return self._may_be_first and self._is_empty() and not self.fence.snapshot

    def _run(self, sql: str) -> Any:
        return run_raw(self.connection, sql)

    def ask(self, expression: str, io_timeout: float) -> int:
        sql = f"SELECT {expression}, pg_backend_pid(), pg_is_in_recovery()"
        answer, self.server_id, standby = self._run(sql)
        if standby:
            raise self.server.unavailable(STANDBY)
        return int(answer)

    def evaluate(self, expression: str) -> int | None:
        """Return ``None`` if this thread cannot use the connection, or it has ended."""
        if self._can_send() and self._status() != IN_ERROR:
            with suppress(Error, BackendUnavailable):
                return self.ask(expression, 0)
        return None

    def unlock(self, locks: Sequence[ServerLock], io_timeout: float) -> None:
        self._run(select_each("advisory_unlock", locks))

    def take_claims(self, claims: Sequence[SessionClaim]) -> None:
        self._stray += self.doubtful
        try:
            if self._in_first_call() and self._take_first(claims):
                return
            if len(claims) > 1 or not (self._in_first_call() and claims[0].waiting):
                self._may_be_first = False
                self.take(claims, 0)
        except Error as error:
            raise self._give_up(claims[0], error) from error

    def _take_first(self, claims: Sequence[SessionClaim]) -> bool:
        """Take all of the locks and their fence in one request, or else nothing."""
        if len(claims) >= COUNT_EVERY:  # The server's locks have to be counted first.
            return False
        shared = claims[0].shared
        keys = [self.server.key(claim.name) for claim in claims]
        tries = [advisory("try_advisory_xact_lock", key, shared) for key in keys]
        # On a standby this fails, with an error that says why.
        condition = f"{all_of(tries)} AND NOT pg_is_in_recovery()"
        if not self._fence(claims, "", condition):
            self._start_again()
            return False
        self._first_keys = keys
        sent = monotonic()
        for claim, key in zip(claims, keys, strict=True):
            self.grant(claim, key, sent)
        return True

    def _fence(
        self, claims: Sequence[SessionClaim], before: str, condition: str
    ) -> bool:
        """Run ``before``, and return whether ``condition`` held and we are fenced."""
        prefix = self.server.prefix
        keys = [(self.fence.key(prefix, claim.name), claim.shared) for claim in claims]
        locked, self.server_id = self.fence.try_lock_early(
            keys, before, condition, PROTECT
        )
        return locked

    def _start_again(self) -> None:
        """Free all that the first call has. The driver begins anew when it is used."""
        with self.connection.wrap_database_errors:
            self.connection.connection.rollback()
        self.fence.release()
        self.locks = {}
        self._first_keys = ()

    def _give_up(self, claim: SessionClaim, error: Error) -> BackendUnavailable:
        claim.deadline = 0  # This transaction cannot come back to life.
        return self.server.unavailable(error)

    def release_claims(self, claims: Sequence[SessionClaim]) -> None:
        """Free locks that were never handed out. The others go with the transaction."""
        if not self._can_send():
            return
        self._stray += self.doubtful
        with suppress(Error, BackendUnavailable):
            if not self._in_first_call():
                self.release([c for c in claims if not self._is_first(c)], 0)
            elif any(claim.granted for claim in claims):
                self._start_again()

    def _is_first(self, claim: SessionClaim) -> bool:
        return claim.state is not None and claim.state.key in self._first_keys

    def wait(
        self, claim: SessionClaim, pooler_has_room: Callable[[], bool]
    ) -> Iterator[Pause]:
        key = self.server.key(claim.name)
        claim.state = Placement(self, key)
        gaps = backoff(0.005, 0.25)
        try:
            while claim.waiting:
                self.server_id, now, timeout, restore = self._run(BEFORE_WAIT)
                ticket = Ticket(key, claim, now / 1e6 - monotonic())
                self._deadlock_timeout = float(timeout)
                self._restore_timeouts = restore
                if self._only_pins_a_pooled_connection() and not pooler_has_room():
                    self._start_again()
                    yield claim.pause(next(gaps))
                    self.take_claims([claim])
                else:
                    yield from self._wait_on_server(ticket)
        except Error as error:
            if sqlstate(error.__cause__) != DEADLOCK_DETECTED:
                raise self._give_up(claim, error) from error
            raise Deadlock(
                f"Waiting for lock {claim.name!r} closed a cycle of transactions."
                " Take the locks in one call, or always in the same order.",
                name=claim.name,
                backend=self.server.alias,
            ) from error

    def _only_pins_a_pooled_connection(self) -> bool:
        pooled = self.server_id != self.connection.connection.info.backend_pid
        return pooled and self._is_empty() and not self.locks

    def _wait_on_server(self, ticket: Ticket) -> Iterator[Pause]:
        claim = ticket.claim
        is_first = self._in_first_call()
        if not is_first:
            self.doubtful = [(ticket.key, claim.shared)]
        try:
            if (yield from self.wait_in_turn(ticket)):
                if is_first:
                    self._first_keys = [ticket.key]
                self.grant(claim, ticket.key, monotonic())
                self.doubtful = ()
        finally:
            if not claim.granted:
                with suppress(Error):
                    self._leave_queue(ticket)

    def wait_once(self, ticket: Ticket) -> Waiting:
        """The driver does the waiting, on the caller's thread."""
        longest = LONGEST_STATEMENT
        if self.locks or not self._is_empty():
            # Others may be waiting for us, and the server needs this long to see it.
            longest += self._deadlock_timeout
        is_first = self._in_first_call()
        function = "advisory_xact_lock" if is_first else "advisory_lock"
        sql = (
            "SAVEPOINT distlock; SET LOCAL statement_timeout = 0;"
            f" {ticket.wait_sql(function, longest)} {self._restore_timeouts}"
            " RELEASE distlock;"
        )
        if ticket.held and self._is_empty():
            sql = RESTART + sql  # Nothing is lost, and CREATE INDEX can go on.
        is_granted = f"current_setting('{GRANTED}') = '1'"
        if not is_first:
            (granted,) = self._run(f"{sql} SELECT {is_granted}")
        elif not (granted := self._fence([ticket.claim], sql, is_granted)):
            granted = self.ask(is_granted, 0)  # Perhaps only the fence was busy.
        if not granted:
            yield ticket.claim.pause(0)  # The core may want to end the wait.
        return bool(granted)

    def give_back(self, ticket: Ticket) -> None:
        if self._in_first_call():
            self._run(RESTART)
            self.fence.release()
        else:
            super().give_back(ticket)

    def _leave_queue(self, ticket: Ticket) -> None:
        """Undo a wait that has run out, failed or been interrupted."""
        if self._is_empty():
            self._run(RESTART)
        elif self._status() == IN_ERROR:
            self._run("ROLLBACK TO distlock; RELEASE distlock")
        self._run(f"SELECT {ticket.give_up}; SELECT {ticket.unlock_if_held()}")
        self.doubtful = ()
        if self._is_empty() and not self.locks:
            self._start_again()

    def _hand_over(self, committing: bool) -> None:
        """Leave the locks to the transaction, which is about to end."""
        self.state = SessionState.ENDED
        later_keys = self.locks.keys() - self._first_keys
        held = [(key, self.locks[key][0].shared) for key in later_keys]
        if not (locks := [*held, *self._stray, *self.doubtful]):
            return
        try:
            sql = select_each("advisory_unlock", locks)
            if not committing or self._status() == IN_ERROR:
                sql = RESTART + sql
            elif held:
                sql = f"{select_each('advisory_xact_lock', held)}; {sql}"
            self._run(sql)
        except BaseException as error:
            # It frees the locks, and makes the commit fail.
            self.connection.connection.close()
            if not isinstance(error, Error):
                raise
