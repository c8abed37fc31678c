"""Advisory locks as sessions: the SQL that all share, and side connections' own.

A side connection holds *session* locks, but only inside a transaction. Session locks
can be freed one by one, and survive errors. The open transaction keeps a pooler from
passing the connection on, locks and all, to another client.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from django_distlock.backends.sessions.session import (
    WAIT_IO_TIMEOUT,
    LockServer,
    NoRoom,
    ServerLock,
    Session,
    SessionClaim,
    SideSession,
    Wanted,
)
from django_distlock.db.connections import PostgreSQLConnection, StatementError
from django_distlock.db.fences.postgresql import (
    COUNT_EVERY,
    check_room,
    unless_full,
    watch_client_sql,
)
from django_distlock.db.raw import ADVISORY_LOCKS, LOCK_NOT_AVAILABLE, advisory

QUERY_CANCELED, OUT_OF_MEMORY = "57014", "53200"
LONGEST_TIMEOUT = 2**31 - 1


def wait_sql(call: str, claim: SessionClaim) -> str:
    """Return SQL that waits in a locking function for as long as a claim may."""
    timeout = claim.remaining() * 1000
    milliseconds = 0 if timeout > LONGEST_TIMEOUT else max(1, math.ceil(timeout))
    return f"SET LOCAL lock_timeout = {milliseconds}; SELECT {call}"


def select_each(function: str, locks: Sequence[ServerLock]) -> str:
    calls = [f"{function}{'_shared' if shared else ''}({key})" for key, shared in locks]
    if len(calls) == 1:
        return f"SELECT {calls[0]}"
    # A select list has room for only 1,664 entries.
    return f"SELECT ARRAY[{'::text, '.join(calls)}::text]"


class AdvisorySession(Session):
    """The SQL that a side connection and the caller's own have in common."""

    def try_sql(self, key: int, shared: bool) -> str:
        if key not in self.locks:
            return f"pg_try_advisory_lock{'_shared' if shared else ''}({key})"
        # A second reader joins the session's first, unless a writer is waiting.
        waiters = f"SELECT FROM {ADVISORY_LOCKS} WHERE key = {key} AND NOT granted"
        return f"(NOT EXISTS ({waiters}))"

    def free_sql(self, key: int) -> str:
        attempt = advisory("try_advisory_lock", key, True)
        undo = advisory("advisory_unlock", key, True)
        return f"(CASE WHEN {attempt} THEN {undo} ELSE FALSE END)"

    def attempt(self, expression: str, wanted: Wanted, io_timeout: float) -> int:
        if len(self.locks) % COUNT_EVERY + len(wanted) >= COUNT_EVERY:
            expression = unless_full(expression, len(wanted))
        answer = self.ask(expression, io_timeout)
        if answer < 0:
            self.doubtful = ()
            check_room(answer)
        return answer


class AdvisorySideSession(AdvisorySession, SideSession):
    """The server's limit on idle transactions is the lease.

    With no pooler to give the connection back to, the transaction is left open for
    the next lock, and ``end_transaction()`` ends it a moment later.
    """

    HARMLESS_ERRORS = frozenset({QUERY_CANCELED, OUT_OF_MEMORY})

    def __init__(
        self,
        connection: PostgreSQLConnection,
        lease: float,
        server: LockServer,
        pooler_has_room: Callable[[SessionClaim], bool],
    ) -> None:
        super().__init__(connection, lease, server)
        self.confirm_after = lease / 3  # A renewal would be due by then.
        self._pooler_has_room = pooler_has_room
        self._in_transaction = False
        self._begin = (
            # READ WRITE fails on a standby, whose locks would exclude nobody.
            "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE;"
            " SET LOCAL statement_timeout = 0; SET LOCAL"
            f" idle_in_transaction_session_timeout = {math.ceil(lease * 1000)};"
        )
        number = connection.raw.info.server_version
        self._begin += watch_client_sql(connection.version, number)
        if number >= 170000:
            self._begin += "SET LOCAL transaction_timeout = 0;"

    def ask(self, expression: str, io_timeout: float) -> int:
        if self._in_transaction:
            return int(self.connection.run(f"SELECT {expression}", io_timeout)[0][0])
        self._in_transaction = True
        ((answer, pid),) = self.connection.run(
            f"{self._begin}SELECT {expression}, pg_backend_pid()", io_timeout
        )
        self.server_id = int(pid)  # A pooler lends another for each transaction.
        return int(answer)

    def attempt(self, expression: str, wanted: Wanted, io_timeout: float) -> int:
        answer = super().attempt(expression, wanted, io_timeout)
        if self.pooled and not self.locks and self.waiter is None:
            if not answer:
                self.end_transaction(io_timeout)
            elif not self._pooler_has_room(wanted[0][0]):
                self._roll_back(io_timeout)
                raise NoRoom("the pooler has no connection left for a holder")
        return answer

    def unlock(self, locks: Sequence[ServerLock], io_timeout: float) -> None:
        if self.pooled and not self.locks and self.waiter is None:
            self._roll_back(io_timeout)
        else:
            self.connection.run(select_each("pg_advisory_unlock", locks), io_timeout)

    def end_transaction(self, io_timeout: float) -> None:
        if self._in_transaction and not self.locks:
            self._in_transaction = False
            self.connection.run("COMMIT", io_timeout)

    def _roll_back(self, io_timeout: float) -> None:
        # In one request, so that a pooler cannot pass the connection on in between.
        self._in_transaction = False
        self.connection.run("ROLLBACK; SELECT pg_advisory_unlock_all()", io_timeout)

    def reset(self, io_timeout: float) -> None:
        self._in_transaction = True
        self.connection.run(f"ROLLBACK; {self._begin}", io_timeout)

    def start_wait(self, key: int, claim: SessionClaim) -> None:
        if not self._in_transaction:
            self.ask("1", WAIT_IO_TIMEOUT)
        sql = wait_sql(advisory("advisory_lock", key, claim.shared), claim)
        self.connection.send(sql, WAIT_IO_TIMEOUT)

    def finish_wait(self) -> bool:
        try:
            self.connection.receive(WAIT_IO_TIMEOUT)
        except StatementError as error:
            if error.code not in {LOCK_NOT_AVAILABLE, QUERY_CANCELED}:
                raise
            # The lock can be granted in the very moment that the wait fails.
            self._roll_back(WAIT_IO_TIMEOUT)
            return False
        return True
