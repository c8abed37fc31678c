"""Advisory locks as sessions: how all of them take a lock and wait, and our own.

A statement that waits holds a snapshot, and with it holds back VACUUM and CREATE INDEX
CONCURRENTLY. So a wait is a series of short statements. Each of them joins the server's
queue at the back, and a ``Ticket`` restores the order of arrival.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Sequence

from django_distlock.backends.sessions.session import (
    WAIT_IO_TIMEOUT,
    LockServer,
    NoRoom,
    ServerLock,
    Session,
    SessionClaim,
    SessionState,
    SideSession,
)
from django_distlock.db.connections import PostgreSQLConnection, StatementError
from django_distlock.db.fences.postgresql import COUNT_EVERY, check_room, unless_full
from django_distlock.db.raw import ADVISORY_LOCKS, NOW, advisory
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import Pause

QUERY_CANCELED = "57014"
OUT_OF_MEMORY = "53200"
SERVER_CLOCK = NOW["postgresql"]
#: Seconds for which one statement waits. From 1 on, ``log_lock_waits`` would log each.
LONGEST_STATEMENT = 0.8
#: A waiter that gets the lock within so many seconds does not look for earlier ones.
SHORT_WAIT = 0.1
#: One that finds some stands back for so many seconds for each. It does that only so
#: often for the same ones, as their processes may be frozen.
STAND_BACK = 0.01
MOST_STAND_BACKS = 20
#: The setting that tells how the last statement's wait has ended.
GRANTED = "distlock.granted"
#: A ticket has room for the milliseconds of 24 days.
TICKET_RANGE = 2**31

Waiting = Generator[Pause, None, bool]


def select_each(function: str, locks: Sequence[ServerLock]) -> str:
    calls = [advisory(function, key, shared) for key, shared in locks]
    if len(calls) == 1:
        return f"SELECT {calls[0]}"
    # A select list has room for only 1,664 entries.
    return f"SELECT ARRAY[{'::text, '.join(calls)}::text]"


class Ticket:
    """A second lock, which shows other waiters since when this one has waited.

    Its two numbers stand for the key and its mode, and for the time of arrival.
    """

    def __init__(self, key: int, claim: SessionClaim, server_clock: float) -> None:
        """``server_clock`` is what turns ``monotonic()`` into the server's time."""
        self.key = key
        self.claim = claim
        self.held = False
        self.since = monotonic()
        self._arrival = round((server_clock + self.since) * 1000)
        self._writers = key % 2**30 * 2
        self._readers = self._writers + 1
        kind = self._readers if claim.shared else self._writers
        numbers = f"{kind}, {self._arrival % TICKET_RANGE}"
        self.take = f"pg_try_advisory_lock_shared({numbers})"
        self.give_up = f"pg_advisory_unlock_shared({numbers})"

    def wait_sql(self, function: str, longest: float) -> str:
        """Return statements that wait in a locking function, and set ``GRANTED``.

        The timeout is caught, so that it neither ends the transaction nor fills the
        log. It can come in the very moment that the lock is granted.
        """
        timeout = max(1, math.ceil(min(self.claim.remaining(), longest) * 1000))
        take = "" if self.held else f"SELECT {self.take};"
        lock = advisory(function, self.key, self.claim.shared)
        return (
            f"{take} SET LOCAL {GRANTED} = 0; DO $$ BEGIN"
            f" SET LOCAL {GRANTED} = 1; SET LOCAL lock_timeout = {timeout};"
            f" PERFORM {lock}, {self.give_up};"
            f" EXCEPTION WHEN lock_not_available THEN PERFORM {self.unlock_if_held()};"
            " END $$;"
        )

    def unlock_if_held(self) -> str:
        unlock = advisory("advisory_unlock", self.key, self.claim.shared)
        own = f"key = {self.key} AND pid = pg_backend_pid()"
        return f"{unlock} FROM {ADVISORY_LOCKS} WHERE {own}"

    def count_earlier(self) -> str:
        """Return SQL that counts the waiters that should have the lock before this."""
        last_kind = self._writers if self.claim.shared else self._readers
        now = f"{SERVER_CLOCK} / 1000"
        return (
            "(SELECT count(*) FROM pg_locks JOIN pg_database d ON d.oid = database"
            " WHERE datname = current_database() AND locktype = 'advisory'"
            f" AND objsubid = 2 AND classid BETWEEN {self._writers} AND {last_kind}"
            f" AND mod({now} - objid::bigint, {TICKET_RANGE})"
            f" > {now} - {self._arrival})"
        )


class AdvisorySession(Session):
    """What a side connection and the caller's own have in common."""

    @abstractmethod
    def wait_once(self, ticket: Ticket) -> Waiting:
        """Run ``ticket.wait_sql()``, and return whether the key was granted."""

    def give_back(self, ticket: Ticket) -> None:
        """Free the lock that ``wait_once()`` has got."""
        self.unlock([(ticket.key, ticket.claim.shared)], WAIT_IO_TIMEOUT)

    def wait_in_turn(self, ticket: Ticket) -> Waiting:
        """Return whether the key was granted. If not, the ticket may still be held."""
        claim = ticket.claim
        stood_back: Counter[int] = Counter()
        while claim.waiting and self.state is not SessionState.ENDED:
            granted = yield from self.wait_once(ticket)
            ticket.held = not granted
            if not granted:
                continue
            # A reader is let in whenever the statement of a writer ahead of it ends.
            if not claim.shared and monotonic() - ticket.since < SHORT_WAIT:
                return True
            earlier = self.ask(ticket.count_earlier(), WAIT_IO_TIMEOUT)
            stood_back[earlier] += 1
            if not earlier or stood_back[earlier] > MOST_STAND_BACKS:
                return True
            ticket.held = bool(self.ask(ticket.take, WAIT_IO_TIMEOUT))
            self.give_back(ticket)
            yield claim.pause(earlier * STAND_BACK)  # So they queue again in order.
        return False

    def try_sql(self, key: int, shared: bool) -> str:
        if key not in self.locks:
            return advisory("try_advisory_lock", key, shared)
        # A second reader joins the session's first, unless a writer is waiting.
        waiters = f"SELECT FROM {ADVISORY_LOCKS} WHERE key = {key} AND NOT granted"
        return f"(NOT EXISTS ({waiters}))"

    def free_sql(self, key: int) -> str:
        attempt = advisory("try_advisory_lock", key, True)
        undo = advisory("advisory_unlock", key, True)
        return f"(CASE WHEN {attempt} THEN {undo} ELSE FALSE END)"

    def attempt(
        self, expression: str, claims: Sequence[SessionClaim], io_timeout: float
    ) -> int:
        if len(self.locks) % COUNT_EVERY + len(claims) >= COUNT_EVERY:
            expression = unless_full(expression, len(claims))
        answer = self.ask(expression, io_timeout)
        if answer < 0:
            self.doubtful = ()
            check_room(answer)
        return answer


class AdvisorySideSession(AdvisorySession, SideSession):
    """Holds *session* locks, but only inside a transaction.

    Session locks can be freed one by one, and survive errors. The open transaction
    keeps a pooler from passing the connection on, locks and all, and the server's
    limit on idle transactions is the lease. With no pooler, the transaction is left
    open for the next lock, and ``end_transaction()`` ends it a moment later.
    """

    HARMLESS_ERRORS = frozenset({QUERY_CANCELED, OUT_OF_MEMORY})

    def __init__(
        self,
        connection: PostgreSQLConnection,
        server: LockServer,
        pooler_has_room: Callable[[SessionClaim], bool],
    ) -> None:
        super().__init__(connection, server)
        self.confirm_after = self.lease / 3  # A renewal would be due by then.
        self._pooler_has_room = pooler_has_room
        self._in_transaction = False
        self._server_clock = 0.0
        limits = (
            "SET LOCAL statement_timeout = 0; SET LOCAL"
            f" idle_in_transaction_session_timeout = {math.ceil(self.lease * 1000)};"
        )
        if connection.version >= 170000:
            limits += "SET LOCAL transaction_timeout = 0;"
        # READ WRITE fails on a standby, whose locks would exclude nobody.
        self._begin = f"BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; {limits}"
        # CREATE INDEX CONCURRENTLY waits for the end of any transaction that it has
        # seen with a snapshot. So a long wait or hold is a chain of transactions.
        self._chain = f"COMMIT AND CHAIN; {limits}"

    def ask(self, expression: str, io_timeout: float) -> int:
        if self._in_transaction:
            return int(self.connection.run(f"SELECT {expression}", io_timeout)[0][0])
        self._in_transaction = True
        sql = f"{self._begin} SELECT {expression}, pg_backend_pid(), {SERVER_CLOCK}"
        ((answer, pid, now),) = self.connection.run(sql, io_timeout)
        self.server_id = int(pid)  # A pooler lends another for each transaction.
        self._server_clock = int(now) / 1e6 - monotonic()
        return int(answer)

    def ping(self, io_timeout: float) -> None:
        if self._in_transaction:
            self.connection.run(self._chain, io_timeout)
        else:
            super().ping(io_timeout)

    def attempt(
        self, expression: str, claims: Sequence[SessionClaim], io_timeout: float
    ) -> int:
        answer = super().attempt(expression, claims, io_timeout)
        if self.pooled and not self.locks and self.waiter is None:
            if not answer:
                self.end_transaction(io_timeout)
            elif not self._pooler_has_room(claims[0]):
                self._roll_back(io_timeout)
                raise NoRoom("the pooler has no connection left for a holder")
        return answer

    def unlock(self, locks: Sequence[ServerLock], io_timeout: float) -> None:
        if self.pooled and not self.locks and self.waiter is None:
            self._roll_back(io_timeout)
        else:
            self.connection.run(select_each("advisory_unlock", locks), io_timeout)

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

    def block(self, key: int, claim: SessionClaim) -> Waiting:
        if not self._in_transaction:
            self.ping(WAIT_IO_TIMEOUT)
        if (yield from self.wait_in_turn(Ticket(key, claim, self._server_clock))):
            return True
        if self.state is not SessionState.ENDED:
            self._roll_back(WAIT_IO_TIMEOUT)
        return False

    def wait_once(self, ticket: Ticket) -> Waiting:
        sql = f"{ticket.wait_sql('advisory_lock', LONGEST_STATEMENT)} SHOW {GRANTED}"
        if ticket.held:
            sql = self._chain + sql
        return self.run_wait(sql, ticket.key, ticket.claim)

    def finish_wait(self) -> bool:
        try:
            ((granted,),) = self.connection.receive(WAIT_IO_TIMEOUT)
        except StatementError as error:
            if error.code != QUERY_CANCELED:
                raise
            self._roll_back(WAIT_IO_TIMEOUT)  # It may have been granted even so.
            self.end()
            return False
        return bool(int(granted))
