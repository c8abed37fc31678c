"""The two kinds of connection that hold advisory locks.

Both hold *session* locks, and both only inside a transaction. Session locks can be
freed one by one, and survive errors and savepoints. The open transaction keeps a
pooler from passing the connection on, locks and all, to another client.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from time import monotonic

from django.db import Error

from django_distlock.backends.claims import Claim
from django_distlock.backends.sessions.session import Full, Session
from django_distlock.backends.sessions.side import GRACE, SideSession
from django_distlock.db.links.base import LinkError
from django_distlock.db.links.postgresql import PostgreSQLLink
from django_distlock.db.raw import ADVISORY_LOCKS, advisory, run_raw, sqlstate
from django_distlock.db.transactions import Transaction
from django_distlock.exceptions import Deadlock
from django_distlock.waiting import Pause

LOCK_NOT_AVAILABLE, QUERY_CANCELED, DEADLOCK = "55P03", "57014", "40P01"
OUT_OF_MEMORY = "53200"
LONGEST_TIMEOUT = 2**31 - 1
IN_ERROR = 3

# Rolling back undoes the settings of a wait, and an error, but not a session lock.
END_WAIT = "ROLLBACK TO SAVEPOINT distlock; RELEASE SAVEPOINT distlock;"


def wait_sql(key: int, claim: Claim) -> str:
    timeout = claim.remaining() * 1000
    milliseconds = 0 if timeout > LONGEST_TIMEOUT else max(1, math.ceil(timeout))
    return (
        f"SAVEPOINT distlock; SET LOCAL lock_timeout = {milliseconds};"
        " SET LOCAL statement_timeout = 0;"
        # So that a killed waiter leaves the queue. Windows servers refuse it.
        " SELECT set_config('client_connection_check_interval', '200', true)"
        " WHERE version() !~ 'Visual C|msvc|mingw';"
        f" SELECT {advisory('advisory_lock', key, claim.shared)}; {END_WAIT}"
    )


def undo_wait_sql(key: int, shared: bool) -> str:
    # The lock can be granted in the very moment that the wait fails.
    return (
        f"{END_WAIT} SELECT {advisory('advisory_unlock', key, shared)}"
        f" FROM {ADVISORY_LOCKS} WHERE key = {key} AND pid = pg_backend_pid()"
    )


def select_each(action: str, locks: Sequence[tuple[int, bool]]) -> str:
    return f"SELECT ARRAY[{', '.join(f'{advisory(action, *k)}::text' for k in locks)}]"


class AdvisorySession(Session):
    def try_sql(self, key: int, shared: bool) -> str:
        if key not in self.shared:
            return advisory("try_advisory_lock", key, shared)
        # A second reader joins the session's first, unless a writer is waiting.
        waiters = f"SELECT FROM {ADVISORY_LOCKS} WHERE key = {key} AND NOT granted"
        return f"(NOT EXISTS ({waiters}))"

    def free_sql(self, key: int) -> str:
        attempt = advisory("try_advisory_lock", key, True)
        undo = advisory("advisory_unlock", key, True)
        return f"(CASE WHEN {attempt} THEN {undo} ELSE FALSE END)"


class SideTransaction(AdvisorySession, SideSession):
    """A side connection. The server's limit on idle transactions is the lease."""

    link: PostgreSQLLink

    def __init__(
        self, link: PostgreSQLLink, lease: float, cancel: Callable[[int], object]
    ) -> None:
        super().__init__(link, lease, cancel)
        self._begin = (
            # READ WRITE fails on a standby, whose locks would exclude nobody.
            "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; SET LOCAL"
            f" idle_in_transaction_session_timeout = {math.ceil(lease * 1000)};"
        )
        if link.server_version >= 170000:
            self._begin += "SET LOCAL transaction_timeout = 0;"
        self._open = False
        #: A lone lock is the transaction's own, so that a bare COMMIT can free it.
        self._lone: tuple[int, bool] | None = None
        self._waiting_shared = False

    def take(self, wanted: Sequence[tuple[Claim, int]], patience: float) -> None:
        claim, key = wanted[0]
        if not self._open and len(wanted) == claim.limit == 1:
            sent = monotonic()
            if self.ask(
                advisory("try_advisory_xact_lock", key, claim.shared), patience
            ):
                self._lone = key, claim.shared
                self._grant(claim, key, sent)
            return
        if lone := self._lone:
            keep, self._lone = advisory("advisory_lock", *lone), None
            self.link.run(f"SELECT {keep}; COMMIT; {self._begin}", patience)
        try:
            super().take(wanted, patience)
        except LinkError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            self.link.run(f"ROLLBACK; {self._begin}", patience)
            self.free_unsure(wanted, patience)
            self.settle(patience)
            raise Full(str(error)) from error

    def ask(self, expression: str, patience: float) -> int:
        begin, self._open = "" if self._open else self._begin, True
        ((answer, pid),) = self.link.run(
            f"{begin}SELECT {expression}, pg_backend_pid()", patience
        )
        self.server_id = int(pid)
        self.pooled = self.server_id != self.link.announced_pid
        return int(answer)

    def unlock(
        self, locks: Sequence[tuple[int, bool]], patience: float, *, last: bool
    ) -> None:
        if last:
            self._commit(
                patience, "" if self._lone else "SELECT pg_advisory_unlock_all();"
            )
        else:
            self.link.run(select_each("advisory_unlock", locks), patience)

    def settle(self, patience: float) -> None:
        if self._open and not self.claims:
            self._commit(patience)

    def drop_all(self) -> None:
        self.unlock([], GRACE, last=True)

    def _commit(self, patience: float, first: str = "") -> None:
        self.link.run(f"{first}COMMIT", patience)
        self._open, self._lone = False, None

    def start_wait(self, key: int, claim: Claim) -> None:
        self._waiting_shared = claim.shared
        self.link.send(wait_sql(key, claim), GRACE)

    def finish_wait(self, key: int) -> bool:
        try:
            self.link.receive(GRACE)
        except LinkError as error:
            if error.code not in {LOCK_NOT_AVAILABLE, QUERY_CANCELED}:
                raise
            self.link.run(undo_wait_sql(key, self._waiting_shared), GRACE)
            return False
        return True


class CallersTransaction(AdvisorySession):
    """The caller's own connection, so that its transaction needs no second one."""

    lease = math.inf

    def __init__(self, transaction: Transaction, alias: str) -> None:
        super().__init__()
        self.transaction = transaction
        self.connection = transaction.connection
        self.alias = alias
        #: Locks that an interrupted statement may or may not have taken.
        self.unsure: list[tuple[int, bool]] = []
        transaction.before_end.append(self._hand_over)
        transaction.at_end(self.end)

    def ask(self, expression: str, patience: float) -> int:
        answer, self.server_id = run_raw(
            self.connection, f"SELECT {expression}, pg_backend_pid()"
        )
        return int(answer)

    def unlock(
        self, locks: Sequence[tuple[int, bool]], patience: float, *, last: bool
    ) -> None:
        run_raw(self.connection, select_each("advisory_unlock", locks))

    def block(self, key: int, claim: Claim) -> Generator[Pause, None, bool]:
        yield from ()  # The driver does the waiting, on the caller's thread.
        try:
            run_raw(self.connection, wait_sql(key, claim))
        except BaseException as error:
            code = sqlstate(error.__cause__)
            with suppress(Error):
                if self.connection.connection.info.transaction_status == IN_ERROR:
                    run_raw(self.connection, undo_wait_sql(key, claim.shared))
            if code == DEADLOCK:
                raise Deadlock(
                    f"Waiting for lock {claim.name!r} closed a cycle of transactions."
                    " Take the locks in one call, or always in the same order.",
                    name=claim.name,
                    backend=self.alias,
                ) from error
            if code != LOCK_NOT_AVAILABLE:
                raise
            return False
        return True

    def can_step_aside(self) -> bool:
        """Whether a pooler's connection is pinned by nothing but this wait."""
        pooled = self.server_id != self.connection.connection.info.backend_pid
        return pooled and self.transaction.pristine and not self.claims

    def step_aside(self) -> None:
        # The driver begins anew with the next statement.
        with self.connection.wrap_database_errors:
            self.connection.connection.rollback()

    def _hand_over(self, committing: bool) -> None:
        """Leave the locks to the transaction, which is about to end."""
        self.ended = True
        held = [(key, claim.shared) for claim, key in self.claims.items()]
        if not (locks := held + self.unsure):
            return
        raw = self.connection.connection
        try:
            if committing and raw.info.transaction_status != IN_ERROR:
                first = select_each("advisory_xact_lock", held) if held else ""
            else:
                first = "ROLLBACK AND CHAIN"
            run_raw(
                self.connection, f"{first}; {select_each('advisory_unlock', locks)}"
            )
        except BaseException as error:
            raw.close()  # It frees the locks, and makes the commit fail.
            if not isinstance(error, Error):
                raise
