"""PostgreSQL advisory locks, direct or behind a pooler.

A claim made inside a transaction on the same database is held by that transaction
(``transaction``). Any other goes to a side connection (``advisory``), as
``backends.sessions`` arranges. No lock may take a pooler's last connection, since a
holder needs one to finish its work.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from django_distlock.backends.postgresql.advisory import (
    SERVER_CLOCK,
    AdvisorySideSession,
)
from django_distlock.backends.postgresql.transaction import TransactionSession
from django_distlock.backends.sessions import SessionBackend
from django_distlock.backends.sessions.session import (
    CONNECTION_ENDED,
    SessionClaim,
    SessionState,
    SideSession,
)
from django_distlock.backends.sql import COUNTERS
from django_distlock.db.connections import PostgreSQLConnection, ServerConnection
from django_distlock.db.raw import ADVISORY_LOCKS
from django_distlock.exceptions import BackendUnavailable
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import Pause

#: Seconds in which a pooler with a connection to spare will have answered.
PROBE_TIMEOUT = 0.1
#: Seconds for which waiters poll, once a pooler was found to be full.
POOLER_BACKOFF = 2.0
#: Seconds for a question that must not hold up renewals.
QUICK_TIMEOUT = 0.3

# A sequence needs no commit, so the caller's own connection can draw a token. It can
# go back in a crash, and so can the clock, so a token is the greater of the two.
SEQUENCE = f"pg_get_serial_sequence('{COUNTERS}', 'id')"
NEXT_TOKEN = (
    f"CASE WHEN has_sequence_privilege({SEQUENCE}, 'UPDATE')"
    f" THEN setval({SEQUENCE}, GREATEST(nextval({SEQUENCE}), {SERVER_CLOCK}))"
    " ELSE 0 END"
)
# A connection can be ended by the role that it logged in as, not by one it assumed.
AS_LOGIN_ROLE = "SET LOCAL ROLE NONE"


class PostgreSQLBackend(SessionBackend):
    VENDOR = "postgresql"

    _pooler_full_until = 0.0

    def new_session(
        self, connection: ServerConnection, io_timeout: float
    ) -> SideSession:
        assert isinstance(connection, PostgreSQLConnection)
        return AdvisorySideSession(connection, self, self._may_hold)

    def joins_transactions_on(self, database: str) -> bool:
        # Under gevent, a wait inside the driver could stop every other greenlet.
        monkey = sys.modules.get("gevent.monkey")
        green = monkey and monkey.is_module_patched("socket")
        return database == self.database and not green

    def may_wait_on(self, session: SideSession, io_timeout: float) -> bool:
        if not session.pooled:
            return True
        if monotonic() < self._pooler_full_until:
            return False
        # Have the pooler lend the session its connection, and then see if one is left.
        session.ping(io_timeout)
        return self._pooler_answers(PROBE_TIMEOUT)

    def _may_hold(self, claim: SessionClaim) -> bool:
        # A slow answer looks like a full pooler. Wait longer if there is no second try.
        timeout = PROBE_TIMEOUT if claim.remaining() > 1 else 1
        return self._pooler_answers(timeout)

    def _pooler_has_room(self) -> bool:
        backing_off = monotonic() < self._pooler_full_until
        return not backing_off and self._pooler_answers(PROBE_TIMEOUT)

    def _pooler_answers(self, io_timeout: float) -> bool:
        try:
            self.db.transact("SELECT 1", io_timeout=io_timeout)
        except BackendUnavailable:
            self._pooler_full_until = monotonic() + POOLER_BACKOFF
            return False
        return True

    def _transaction_for(self, claim: SessionClaim) -> TransactionSession | None:
        """Return the session of a claim's transaction, if the claim can use it."""
        if (transaction := claim.caller.transaction) is None:
            return None
        if self not in transaction.backend_state:
            connection = transaction.connection
            if not (
                self.joins_transactions_on(connection.alias)
                and connection.in_atomic_block
                and transaction.can_commit()
            ):
                return None
            transaction.backend_state[self] = TransactionSession(transaction, self)
        session: TransactionSession = transaction.backend_state[self]
        return session if session.is_available() else None

    def take(self, claims: Sequence[SessionClaim]) -> None:
        if own := self._transaction_for(claims[0]):
            own.take_claims(claims)
        else:
            super().take(claims)

    def wait(self, claim: SessionClaim) -> Iterator[Pause]:
        if own := self._transaction_for(claim):
            return own.wait(claim, self._pooler_has_room)
        return super().wait(claim)

    def renew(self, claims: Sequence[SessionClaim]) -> None:
        super().renew(claims)
        held = [claim for claim in claims if claim.granted and _own_session(claim)]
        # A transaction's locks need no lease, but its connection may have been ended.
        sessions = {own for claim in held if (own := _own_session(claim))}
        if unsure := [own for own in sessions if not own.evaluate("1")]:
            with suppress(BackendUnavailable):
                self._look_for(unsure)
        for claim in held:
            claim.confirm(monotonic(), TransactionSession.lease)

    def _look_for(self, sessions: list[TransactionSession]) -> None:
        """Mark the claims as lost that the server no longer has."""
        held = [(own, *lock) for own in sessions for lock in own.locks.copy().items()]
        owners = self.owners([key for _, key, _ in held], QUICK_TIMEOUT)
        for own, key, claims in held:
            if (key, own.server_id) in owners or own.state is SessionState.ENDED:
                continue
            for claim in claims:
                if claim in own.locks.get(key, ()):  # It was not freed meanwhile.
                    claim.lose(CONNECTION_ENDED)

    def release(self, claims: Sequence[SessionClaim]) -> Sequence[SessionClaim]:
        if claims and claims[0].caller.transaction and (own := _own_session(claims[0])):
            own.release_claims(claims)
        return super().release(claims)

    def token(self, claim: SessionClaim) -> int | None:
        if not (own := _own_session(claim)):
            return super().token(claim)
        if token := own.evaluate(NEXT_TOKEN):
            return token
        token = self.draw_token()
        if not own.evaluate("1"):
            self._look_for([own])
        return None if claim.lost else token

    def draw_token(self) -> int:
        # A role that may not set the sequence counts up a row, which costs a commit.
        ((token,),) = self.db.transact(f"SELECT {NEXT_TOKEN}")
        return int(token) or super().draw_token()

    def owners(
        self, keys: Sequence[int], io_timeout: float | None = None
    ) -> set[tuple[int, int]]:
        rows = self.db.transact(
            f"SELECT key, pid FROM {ADVISORY_LOCKS} WHERE granted"
            f" AND key = ANY ('{{{','.join(map(str, keys))}}}'::bigint[])",
            io_timeout=io_timeout,
        )
        return {(int(key), int(pid)) for key, pid in rows}

    def live_connections(self, io_timeout: float | None = None) -> set[int]:
        rows = self.db.transact(
            "SELECT pid FROM pg_stat_activity", io_timeout=io_timeout
        )
        return {int(pid) for (pid,) in rows}

    def kill(self, server_id: int) -> None:
        self.db.transact(
            AS_LOGIN_ROLE, f"SELECT pg_terminate_backend({server_id:d}, 500)"
        )

    def cancel(self, server_id: int) -> None:
        cancel = f"SELECT pg_cancel_backend({server_id:d})"
        self.db.transact(AS_LOGIN_ROLE, cancel, io_timeout=1)


def _own_session(claim: SessionClaim) -> TransactionSession | None:
    session = claim.state.session if claim.state else None
    return session if isinstance(session, TransactionSession) else None
