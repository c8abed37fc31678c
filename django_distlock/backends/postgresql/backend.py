"""The backend: which connection a claim goes to, and what only PostgreSQL can tell."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic

from django.db import Error

from django_distlock.backends.base import MIN_PATIENCE
from django_distlock.backends.claims import Claim
from django_distlock.backends.postgresql.sessions import (
    CallersTransaction,
    SideTransaction,
)
from django_distlock.backends.sessions.backend import SessionBackend
from django_distlock.backends.sessions.session import ENDED, Place
from django_distlock.backends.sessions.side import SideSession
from django_distlock.backends.sql import COUNTERS
from django_distlock.db.raw import ADVISORY_LOCKS, run_raw
from django_distlock.exceptions import BackendUnavailable
from django_distlock.waiting import Pause

#: Seconds in which a pooler with a connection to spare will have answered.
PROBE = 0.1
#: Seconds for which waiters poll, once a pooler was found to be full.
CROWDED = 2.0


class PostgreSQLBackend(SessionBackend):
    VENDOR = "postgresql"

    _crowded_until = 0.0

    def open_session(self, patience: float) -> SideSession:
        return SideTransaction(self.connect(patience), self.lease, self._cancel)

    def joins_transactions_on(self, database: str) -> bool:
        # Under gevent, a wait inside the driver could stop every other greenlet.
        return database == self.database and "gevent.monkey" not in sys.modules

    def patience_for(self, claim: Claim) -> float:
        # A pooler's own queue looks like silence, and deserves the whole timeout.
        remaining = claim.remaining()
        return remaining if remaining > MIN_PATIENCE else MIN_PATIENCE

    def may_sit(self, session: SideSession, patience: float) -> bool:
        """Never take a pooler's last connection: the holder needs it to finish."""
        assert isinstance(session, SideTransaction)
        if monotonic() < self._crowded_until:
            return False
        session.ask("1", patience)
        if session.pooled:
            try:
                self.transact("SELECT 1", patience=PROBE)
            except BackendUnavailable:
                self._crowded_until = monotonic() + CROWDED
                return False
        return True

    def _riding(self, claim: Claim) -> CallersTransaction | None:
        """Return the session on the caller's connection, if the claim can use it."""
        transaction = claim.transaction
        if transaction is None:
            return None
        if self not in transaction.riders:
            connection = transaction.connection
            if not (
                self.joins_transactions_on(connection.alias)
                and transaction.can_commit()
                and connection.in_atomic_block
            ):
                return None
            transaction.riders[self] = CallersTransaction(transaction, self.alias)
        session: CallersTransaction = transaction.riders[self]
        return session

    @contextmanager
    def _trying(
        self, session: CallersTransaction, wanted: Sequence[tuple[Claim, int]]
    ) -> Iterator[None]:
        known = len(session.unsure)
        session.unsure += [(key, claim.shared) for claim, key in wanted]
        try:
            yield
        except Error as error:
            raise self.unavailable(error) from error
        del session.unsure[known:]

    def take(self, claims: Sequence[Claim]) -> None:
        if not (session := self._riding(claims[0])):
            return super().take(claims)
        wanted = [(claim, self.key(claim.name)) for claim in claims]
        with self._trying(session, wanted):
            return session.take(wanted, 0)

    def wait(self, claim: Claim) -> Iterator[Pause]:
        if not (session := self._riding(claim)):
            yield from super().wait(claim)
            return
        key = self.key(claim.name)
        claim.state = Place(session, key)
        with self._trying(session, [(claim, key)]):
            while claim.waiting:
                yield from session.wait(claim, key, 0)
        if claim.granted:
            claim.confirm(monotonic(), session.lease)

    def renew(self, claims: Sequence[Claim]) -> None:
        super().renew([claim for claim in claims if not _rides(claim)])
        if riders := [claim for claim in claims if _rides(claim) and claim.granted]:
            # They need no lease. This only learns of a connection that was ended.
            with suppress(BackendUnavailable):
                owners = self.owners([claim.state.key for claim in riders], 3 * PROBE)
                for claim in riders:
                    session = claim.state.session
                    gone = (claim.state.key, session.server_id) not in owners
                    if gone and claim in session.claims and not session.ended:
                        claim.lose(ENDED)
            for claim in riders:
                claim.confirm(monotonic(), claim.state.session.lease)

    def release(self, claims: Sequence[Claim]) -> Sequence[Claim]:
        if claims[0].transaction is None and len(claims) == 1:
            return super().release(claims)
        # A lost claim may be another thread's, and goes with its transaction.
        riders = [claim for claim in claims if _rides(claim) and not claim.lost]
        if riders and not (session := riders[0].state.session).ended:
            with suppress(Error):
                session.release(riders, 0)
        return super().release([claim for claim in claims if not _rides(claim)])

    def token(self, claim: Claim) -> int | None:
        if not _rides(claim):
            return super().token(claim)
        with self._trying(claim.state.session, []):
            return int(run_raw(claim.state.session.connection, self._next_token())[0])

    def draw_token(self, claim: Claim) -> int:
        return int(self.transact(self._next_token())[0][0])

    def _next_token(self) -> str:
        # A sequence needs no commit, so the caller's own connection can draw. It can
        # slip back in a crash, which the clock covers, and the other way round.
        counter = f"pg_get_serial_sequence('{COUNTERS}', 'id')"
        token = f"GREATEST(nextval({counter}), {self.dialect.NOW})"
        return f"SELECT setval({counter}, {token})"

    def owners(
        self, keys: Sequence[int], patience: float | None = None
    ) -> set[tuple[int, int]]:
        rows = self.transact(
            f"SELECT key, pid FROM {ADVISORY_LOCKS} WHERE granted"
            f" AND key = ANY ('{{{','.join(map(str, keys))}}}'::bigint[])",
            patience=patience,
        )
        return {(int(key), int(pid)) for key, pid in rows}

    def live_sessions(self) -> set[int]:
        return {
            int(pid) for (pid,) in self.transact("SELECT pid FROM pg_stat_activity")
        }

    def kill(self, session: int) -> None:
        self.transact(f"SELECT pg_terminate_backend({session:d}, 500)")

    def _cancel(self, session: int) -> None:
        self.transact(f"SELECT pg_cancel_backend({session:d})", patience=3 * PROBE)


def _rides(claim: Claim) -> bool:
    return claim.state is not None and type(claim.state.session) is CallersTransaction
