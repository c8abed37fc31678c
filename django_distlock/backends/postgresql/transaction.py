"""Advisory locks held by the caller's own transaction, with no second connection.

A lock must outlive errors and rollbacks to savepoints, and last exactly until the
transaction ends. There are two ways to have that.

A transaction's *first* call, if nothing has run before it, takes transaction-level
locks and then sets a savepoint, which an error cannot reach past. The fence goes along
in the same request, and the commit frees it all. If the call fails, the whole
transaction is rolled back, as there is nothing in it to lose.

Any *later* call takes session locks, which no rollback frees. Just before the
transaction ends they are turned into transaction-level locks.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

from django.db import Error

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.postgresql.advisory import (
    QUERY_CANCELED,
    AdvisorySession,
    select_each,
    wait_sql,
)
from django_distlock.backends.sessions.session import (
    Placement,
    ServerLock,
    SessionClaim,
    SessionState,
    Wanted,
)
from django_distlock.db.connections import STANDBY
from django_distlock.db.fences.postgresql import COUNT_EVERY, PostgreSQLFence, all_of
from django_distlock.db.raw import (
    ADVISORY_LOCKS,
    DEADLOCK_DETECTED,
    LOCK_NOT_AVAILABLE,
    advisory,
    run_raw,
    sqlstate,
)
from django_distlock.db.transactions import Transaction
from django_distlock.exceptions import BackendUnavailable, Deadlock
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import Pause, backoff

#: libpq's status of a connection that is running a statement, or whose last failed.
ACTIVE, IN_ERROR = 1, 3

# Rolling back undoes the settings of a wait, and an error, but not a session lock.
END_WAIT = "ROLLBACK TO SAVEPOINT distlock; RELEASE SAVEPOINT distlock"
PROTECT = "SAVEPOINT distlock_held;"
TIMEOUTS = "lock_timeout", "statement_timeout"


class TransactionSession(AdvisorySession):
    """Its locks last no longer than the transaction, and so need no lease."""

    lease = math.inf

    def __init__(self, transaction: Transaction, backend: BaseBackend[Any]) -> None:
        super().__init__()
        self.transaction = transaction
        self.connection = transaction.connection
        self.fence = cast(PostgreSQLFence, transaction.fence)
        self.backend = backend
        self._thread = threading.get_ident()
        #: False under REPEATABLE READ, where the fence begins the transaction again.
        self._may_be_first = not self.fence.snapshot
        #: The keys that the first call holds with transaction-level locks.
        self._first_keys: set[int] = set()
        #: The caller's own values of ``TIMEOUTS``, as of the last ``ask()``.
        self._timeouts: Sequence[str] = ()
        #: The locks that were doubtful when a call was cut short.
        self._stray: list[ServerLock] = []
        #: The claim that waits inside the driver, and a mutex for cancelling that.
        self._blocked: SessionClaim | None = None
        self._cancelling = threading.RLock()
        self._cancelled = False
        transaction.before_end.append(self._hand_over)
        transaction.at_end(self.end)

    @classmethod
    def of(
        cls, claim: SessionClaim, backend: BaseBackend[Any]
    ) -> TransactionSession | None:
        """Return the session of a claim's transaction, if the claim can use it."""
        if (transaction := claim.transaction) is None:
            return None
        connection = transaction.connection
        if backend not in transaction.backend_state:
            if not (
                backend.joins_transactions_on(connection.alias)
                and transaction.can_commit()
                and connection.in_atomic_block
            ):
                return None
            transaction.backend_state[backend] = cls(transaction, backend)
        session: TransactionSession = transaction.backend_state[backend]
        return session if session._is_available() else None

    def _is_available(self) -> bool:
        """Return False in psycopg's pipeline mode, or in the middle of a statement."""
        libpq = getattr(self.connection.connection, "pgconn", None)
        if libpq and libpq.pipeline_status:
            return False
        return self._status() != ACTIVE  # A signal handler may have interrupted one.

    def _status(self) -> int:
        return int(self.connection.connection.info.transaction_status)

    def _in_first_call(self) -> bool:
        transaction = self.transaction
        return self._may_be_first and transaction.just_begun and not transaction.used

    def try_sql(self, key: int, shared: bool) -> str:
        if self._in_first_call():
            return advisory("try_advisory_xact_lock", key, shared)
        return super().try_sql(key, shared)

    def ask(self, expression: str, io_timeout: float) -> int:
        settings = ", ".join(f"current_setting('{name}')" for name in TIMEOUTS)
        answer, self.server_id, standby, *self._timeouts = run_raw(
            self.connection,
            f"SELECT {expression}, pg_backend_pid(), pg_is_in_recovery(), {settings}",
        )
        if standby:
            raise self.backend.unavailable(STANDBY)
        return int(answer)

    def evaluate(self, expression: str) -> int:
        try:
            return self.ask(expression, 0)
        except Error as error:
            raise self.backend.unavailable(error) from error

    def answers_here(self) -> bool:
        """Return whether this thread could ask the connection, and it is alive."""
        if self._can_send() and self._status() != IN_ERROR:
            with suppress(BackendUnavailable):
                return bool(self.evaluate("1"))
        return False

    def _can_send(self) -> bool:
        on_its_thread = self._thread == threading.get_ident()
        ended = self.state is SessionState.ENDED
        return on_its_thread and not ended and self._is_available()

    def unlock(self, locks: Sequence[ServerLock], io_timeout: float) -> None:
        run_raw(self.connection, select_each("pg_advisory_unlock", locks))

    def take_claims(self, wanted: Wanted) -> None:
        self._stray += self.doubtful
        try:
            if (
                self._in_first_call()
                and not self.locks
                and self._take_with_fence(wanted)
            ):
                return
            if not self._in_first_call():
                self.take(wanted, 0)
                return
            self._first_keys.update([key for _, key in wanted])
            self.take(wanted, 0)
            if wanted[0][0].granted:
                run_raw(self.connection, PROTECT)
        except Error as error:
            raise self._give_up(wanted[0][0], error) from error

    def _take_with_fence(self, wanted: Wanted) -> bool:
        """Take all of the locks and their fence in one request, or else nothing."""
        if len(wanted) >= COUNT_EVERY:  # The server's locks have to be counted first.
            self._may_be_first = False
            return False
        tries = [self.try_sql(key, claim.shared) for claim, key in wanted]
        # On a standby this fails, with an error that says why.
        condition = f"{all_of(tries)} AND NOT pg_is_in_recovery()"
        self._first_keys.update([key for _, key in wanted])
        locked, self.server_id = self.fence.try_lock_early(
            [self._fence_key(claim) for claim, _ in wanted], "", condition, PROTECT
        )
        if not locked:
            self._may_be_first = not self.fence.snapshot
            self._start_again()
            return False
        for claim, key in wanted:
            self.grant(claim, key, monotonic())
        return True

    def _fence_key(self, claim: SessionClaim) -> tuple[int, bool]:
        return self.fence.key(self.backend.prefix, claim.name), claim.shared

    def _start_again(self) -> None:
        """Free all that the first call has. The driver begins anew when it is used."""
        with self.connection.wrap_database_errors:
            self.connection.connection.rollback()
        self.fence.release()
        self.locks, self.doubtful, self._first_keys = {}, (), set()

    def _give_up(self, claim: SessionClaim, error: Error) -> BackendUnavailable:
        claim.deadline = 0  # This transaction cannot come back to life.
        return self.backend.unavailable(error)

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
        self, claim: SessionClaim, key: int, pooler_has_room: Callable[[], bool]
    ) -> Iterator[Pause]:
        claim.state, gaps = Placement(self, key), backoff(0.005, 0.25)
        try:
            while claim.waiting:
                if self._only_pins_a_pooled_connection() and not pooler_has_room():
                    self._start_again()
                    yield claim.pause(next(gaps))
                    self.take_claims([(claim, key)])
                elif not self._block(claim, key):
                    yield claim.pause(0)  # The core may want to end the wait.
        except Error as error:
            raise self._give_up(claim, error) from error

    def _only_pins_a_pooled_connection(self) -> bool:
        pooled = self.server_id != self.connection.connection.info.backend_pid
        return pooled and self.transaction.just_begun and not self.locks

    def _block(self, claim: SessionClaim, key: int) -> bool:
        """Wait in the server's queue. The driver does that, on the caller's thread."""
        first = self._in_first_call()
        try:
            try:
                self._blocked, self._cancelled = claim, False
                (self._wait_first if first else self._wait_later)(claim, key)
            finally:
                with self._cancelling:
                    self._blocked = None
        except BaseException as error:
            with suppress(Error):
                self._undo_wait(claim, key, first=first)
            code = sqlstate(error.__cause__)
            if code == DEADLOCK_DETECTED:
                raise Deadlock(
                    f"Waiting for lock {claim.name!r} closed a cycle of transactions."
                    " Take the locks in one call, or always in the same order.",
                    name=claim.name,
                    backend=self.backend.alias,
                ) from error
            if code == LOCK_NOT_AVAILABLE or (
                code == QUERY_CANCELED and self._cancelled
            ):
                return False
            raise
        self.grant(claim, key, monotonic())
        self.doubtful = ()
        return True

    def _wait_first(self, claim: SessionClaim, key: int) -> None:
        wait = wait_sql(advisory("advisory_xact_lock", key, claim.shared), claim)
        restore = "".join(
            f"SET LOCAL {name} = '{value}';"
            for name, value in zip(TIMEOUTS, self._timeouts, strict=True)
        )
        self._first_keys.add(key)
        _, self.server_id = self.fence.try_lock_early(
            [self._fence_key(claim)],
            f"{self._before_wait()} {wait}; {restore}",
            "TRUE",
            PROTECT,
        )

    def _wait_later(self, claim: SessionClaim, key: int) -> None:
        wait = wait_sql(advisory("advisory_lock", key, claim.shared), claim)
        self.doubtful = [(key, claim.shared)]
        run_raw(
            self.connection,
            f"SAVEPOINT distlock; {self._before_wait()} {wait}; {END_WAIT}",
        )

    def _before_wait(self) -> str:
        return f"SET LOCAL statement_timeout = 0; {self.fence.server().watch_client}"

    def _undo_wait(self, claim: SessionClaim, key: int, *, first: bool) -> None:
        if first:
            for earlier in self.claims():
                earlier.lose("the wait for another name of the same call failed")
            self._start_again()
        elif self._status() == IN_ERROR:
            # The lock can be granted in the very moment that the wait fails.
            unlock = advisory("advisory_unlock", key, claim.shared)
            run_raw(
                self.connection,
                f"{END_WAIT}; SELECT {unlock} FROM {ADVISORY_LOCKS}"
                f" WHERE key = {key} AND pid = pg_backend_pid()",
            )
            self.doubtful = ()

    def cancel_wait(self, claim: SessionClaim) -> None:
        """From another thread, end a wait that blocks inside the driver."""
        # The mutex keeps the waiter from sending a statement that we might hit instead.
        with self._cancelling:
            if self._blocked is claim:
                self._cancelled = True
                with suppress(Error), self.connection.wrap_database_errors:
                    self.connection.connection.cancel()

    def _hand_over(self, committing: bool) -> None:
        """Leave the locks to the transaction, which is about to end."""
        self.state = SessionState.ENDED
        later = self.locks.keys() - self._first_keys
        held = [(key, self.locks[key][0].shared) for key in later]
        unsure = [*self._stray, *self.doubtful]
        if not (locks := held + [k for k in unsure if k[0] not in self._first_keys]):
            return
        try:
            if committing and self._status() != IN_ERROR:
                first = select_each("pg_advisory_xact_lock", held) if held else ""
            else:
                first = "ROLLBACK AND CHAIN"
            unlock = select_each("pg_advisory_unlock", locks)
            run_raw(self.connection, f"{first}; {unlock}")
        except BaseException as error:
            # It frees the locks, and makes the commit fail.
            self.connection.connection.close()
            if not isinstance(error, Error):
                raise
