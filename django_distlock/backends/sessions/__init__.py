"""Locks that live and die with a database connection: PostgreSQL's and MySQL's.

Such a connection is a *session*, and all holders in a process share the sessions.
A waiter blocks one, so only a process's first waiter for a name stands in the server's
queue, and the others queue in the process. One name thus needs two connections at most,
and a third serves listings and tokens. A waiter that cannot have a connection polls.

A name has 1,000 slots, numbered up from its key. Exclusive and shared locks take
slot 0; a semaphore takes the lowest free one of its first ``limit``. No server can
wait for "any slot", so a semaphore's waiters queue on a gate, the key below slot
0, and only the one at the gate polls.

``backends.postgresql`` and ``backends.mysql`` add the SQL.
"""

from __future__ import annotations

import re
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial
from random import SystemRandom

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.sessions.notices import Notices
from django_distlock.backends.sessions.session import (
    CONNECTION_ENDED,
    NoRoom,
    Placement,
    SessionClaim,
    SessionState,
    SideSession,
)
from django_distlock.backends.sessions.sharing import QUEUE_TIME, SharedSessions
from django_distlock.backends.sql import COUNTERS, NEARLY_FULL, LockDatabase, WaitQueues
from django_distlock.conf import BackendConfig
from django_distlock.db.connections import ServerConnection, StatementError
from django_distlock.exceptions import Deadlock
from django_distlock.records import LockRecord
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import number
from django_distlock.utils.waiting import LONGEST_PAUSE, Pause, backoff

MAX_CONNECTIONS = 16
TOKEN_COUNTER = 1
#: A waiter that polls would starve if the server's queue never emptied. So the longer
#: it waits, the fuller the server may be for it to join that queue: from NEARLY_FULL
#: at first, to FULL after AGING seconds.
FULL = 0.9
AGING = 2.0
#: Seconds that a holder's process gets to answer a forced release.
FORCE_TIMEOUT = 3.0
FORCED = "it was released by force"
TOO_MANY_CONNECTIONS = re.compile(
    "too many (clients|connections)|slots are reserved|max_user_connections", re.I
)


class SessionBackend(BaseBackend[Placement]):
    VENDOR: str

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.db = LockDatabase(self, options=["max_connections"], pool_size=1)
        if self.db.vendor != self.VENDOR:
            raise config.error(
                f"{type(self).__name__} cannot use the {self.location}."
                " Leave BACKEND out, and the right one is chosen."
            )
        size = str(config.options.get("max_connections", MAX_CONNECTIONS)).strip()
        if not size.isdecimal() or int(size) < 2:
            raise config.error("OPTIONS['max_connections'] must be 2 or more.")
        self.queues = WaitQueues()
        self.sessions = SharedSessions(self._connect, int(size), self.queues)
        #: Whether the newest session goes through a pooler.
        self.pooled = False
        self.notices = Notices(self.db, self)

    @abstractmethod
    def new_session(
        self, connection: ServerConnection, io_timeout: float
    ) -> SideSession: ...

    @abstractmethod
    def owners(
        self, keys: Sequence[int], io_timeout: float | None = None
    ) -> set[tuple[int, int]]:
        """Return ``(key, connection)`` for each holder of one of the keys."""

    @abstractmethod
    def live_connections(self, io_timeout: float | None = None) -> set[int]: ...

    @abstractmethod
    def cancel(self, server_id: int) -> None:
        """Stop the statement that a connection is running."""

    @abstractmethod
    def kill(self, server_id: int) -> None:
        """End a connection."""

    def may_wait_on(self, session: SideSession, io_timeout: float) -> bool:
        """Return whether a pooler can spare the session's connection for a wait."""
        return True

    def key(self, name: str) -> int:
        return number(self.prefix, name)

    def take(self, claims: Sequence[SessionClaim]) -> None:
        wanted = []
        for claim in claims:
            # Do not overtake waiters of this process that the server knows nothing of.
            if claim.name in self.queues.waiters and self.queues.first(claim.name):
                break
            wanted.append(claim)
        if wanted:
            self._take(wanted)
        elif claims[0].remaining() <= 0:
            self._confirm_busy(claims[0])

    def _take(self, claims: Sequence[SessionClaim]) -> None:
        """Ask the server once. Having no room is an error only once time is up."""
        first = claims[0]
        started = monotonic()
        io_timeout = self.io_timeout_for(first)
        if self.pooled:
            # A full pooler queues the request in silence, which is no outage.
            io_timeout = max(io_timeout, min(first.remaining(), LONGEST_PAUSE))

        def ask(session: SideSession, queue_for: float = QUEUE_TIME) -> bool:
            """Return whether the session could be asked."""
            if session.state is SessionState.UNSURE:
                return False
            limit = io_timeout
            if session.locks:  # Do not keep its holders from renewing for long.
                limit = min(limit, self.io_timeout)
            take = partial(session.take, claims, limit)
            try:
                asked = session.call(take, limit, queue_for)
            except StatementError:
                # An old session may have outlived its server.
                stale = session.opened < started and session.state is SessionState.ENDED
                if stale and not first.granted:
                    return False
                raise
            if self.db.is_nearly_full():
                session.end_if_empty()
            return asked

        try:
            for session in self.sessions.all:
                if ask(session, 0):
                    return
            self.sessions.queue(first, ask, io_timeout)
        except NoRoom as error:
            if first.remaining() <= 0:
                raise self.unavailable(error) from error
        except OSError as error:
            raise self.db.failure(error) from error

    def _connect(self, io_timeout: float) -> SideSession:
        try:
            connection = self.db.connect(io_timeout)
        except StatementError as error:
            if TOO_MANY_CONNECTIONS.search(str(error)):
                self.db.load = 1.0
                raise NoRoom(error) from error
            raise
        try:
            self.pooled = connection.pooled
            return self.new_session(connection, io_timeout)
        except BaseException:
            connection.close()
            raise

    def _confirm_busy(self, claim: SessionClaim) -> None:
        """Raise if the server is down, so that an outage never reads as "busy"."""
        self.db.transact("SELECT 1", io_timeout=self.io_timeout_for(claim))

    def wait(self, claim: SessionClaim) -> Iterator[Pause]:
        started = monotonic()
        if any(session.is_stuck_on(claim.name) for session in self.sessions.all):
            raise Deadlock(
                f"Lock {claim.name!r} cannot come free before this signal handler or"
                " finalizer returns: it has interrupted a call that takes or frees it.",
                name=claim.name,
                backend=self.alias,
            )
        try:
            self.queues.join(claim)
            if self.queues.first(claim.name) is not claim:
                yield from self._wait_in_process(claim)
            # Wait in the server's queue, and poll for as long as that cannot be.
            gaps = backoff(0.005, 0.5)
            while claim.waiting:
                age = min((monotonic() - started) / AGING, 1)
                has_room = self.db.load <= NEARLY_FULL + (FULL - NEARLY_FULL) * age
                if has_room and (yield from self._wait_on_server(claim)):
                    continue
                yield claim.pause(next(gaps) * SystemRandom().uniform(0.5, 1))
                if claim.loss is None:
                    self._take([claim])
        finally:
            self.sessions.withdraw(claim)
            self.queues.leave(claim)

    def _wait_in_process(self, claim: SessionClaim) -> Iterator[Pause]:
        """Wait until the claim is this process's first waiter for its name."""
        while claim.waiting and self.queues.first(claim.name) is not claim:
            yield claim.pause()
        if not claim.waiting and claim.loss is None:
            self._confirm_busy(claim)
        elif claim.waiting and claim.shared:
            self._take([claim])  # It may join the reader that went before.

    def _wait_on_server(self, claim: SessionClaim) -> Generator[Pause, None, bool]:
        """Wait in the server's queue. Return False if there is no connection for it."""
        io_timeout = self.io_timeout_for(claim)
        try:
            if not (session := self.sessions.reserve(claim, io_timeout)):
                return False
            if queued := self.may_wait_on(session, io_timeout):
                key = self.key(claim.name)
                claim.state = Placement(session, key)
                if claim.limit == 1:
                    yield from session.wait(claim, key, io_timeout)
                elif (yield from session.block(key - 1, claim)):
                    yield from self._poll_at_gate(session, claim, io_timeout)
                    session.unlock([(key - 1, False)], io_timeout)
            session.unreserve(io_timeout)
            return queued
        except NoRoom:
            return False
        except OSError as error:
            raise self.db.failure(error) from error
        finally:
            if not claim.granted:
                claim.state = None
            for session in self.sessions.all:
                if session.waiter is claim:
                    session.end()  # The wait was cut short.

    def _poll_at_gate(
        self, gate: SideSession, claim: SessionClaim, io_timeout: float
    ) -> Iterator[Pause]:
        """Poll for a semaphore's free slot, while ``gate`` keeps other waiters out."""
        gaps = backoff(0.002, min(0.05, self.lease / 3))
        while claim.waiting:
            # Prefer a session with other holders, to leave this one for a waiter.
            other = next((s for s in self.sessions.live() if s.locks), None)
            asked = other and other.call(
                partial(other.take_slot, claim, io_timeout), io_timeout, QUEUE_TIME
            )
            if not asked:
                gate.take_slot(claim, io_timeout)
            if not claim.granted:
                gate.ping(io_timeout)
                yield claim.pause(next(gaps))

    def renew(self, claims: Sequence[SessionClaim]) -> None:
        self._on_sessions(claims, self._renew)

    def _renew(self, session: SideSession, claims: list[SessionClaim]) -> None:
        def keep_alive() -> None:
            sent = monotonic()
            session.ping(self.io_timeout)
            for claim in claims:
                claim.confirm(sent, self.lease)

        if not session.call(keep_alive, self.io_timeout, queue_for=self.io_timeout):
            raise StatementError("the lock's connection is busy, or has ended")

    def release(self, claims: Sequence[SessionClaim]) -> Sequence[SessionClaim]:
        return self._on_sessions(claims, self._release)

    def _release(self, session: SideSession, claims: list[SessionClaim]) -> None:
        release = partial(session.release, claims, self.io_timeout)
        if not session.call(release, self.io_timeout, queue_for=self.io_timeout):
            if session.state is SessionState.ENDED:
                raise StatementError(CONNECTION_ENDED)
            session.deferred += claims
        elif self.db.is_nearly_full():
            session.end_if_empty()

    def _on_sessions(
        self,
        claims: Sequence[SessionClaim],
        action: Callable[[SideSession, list[SessionClaim]], None],
    ) -> list[SessionClaim]:
        """Act on each session's holders, and return those whose session has ended."""
        groups: dict[SideSession, list[SessionClaim]] = {}
        for claim in claims:
            place = claim.state
            if not (place and isinstance(place.session, SideSession)):
                continue
            if claim in place.session.locks.get(place.key, ()):
                groups.setdefault(place.session, []).append(claim)
        gone = []
        failure = None
        for session, group in groups.items():
            try:
                action(session, group)
            except OSError as error:
                ended = session.state is SessionState.ENDED
                if ended and not isinstance(error, TimeoutError):
                    gone += group
                else:
                    failure = error
        if failure:
            raise self.db.failure(failure) from failure
        return gone

    def token(self, claim: SessionClaim) -> int | None:
        token = self.draw_token()
        self.renew([claim])  # The token counts only if the lock was still held.
        return None if claim.lost else token

    def draw_token(self) -> int:
        read = f"SELECT value FROM {COUNTERS} WHERE id = {TOKEN_COUNTER}"
        return int(self.db.transact(self.db.count_up([TOKEN_COUNTER]), read)[0][0])

    def publish(self, claims: Sequence[SessionClaim]) -> None:
        """Also look after the waiters and the sessions, and obey forced releases."""
        self.queues.wake_stranded()
        for session in self.sessions.all:
            with suppress(OSError):  # Its holders hear of it, if it has ended.
                self._tidy(session)
        with self.db.keep_connection():
            forced = self.notices.release_requests(claims)
            for claim in forced:
                claim.lose(FORCED)
            self.release(forced)
            self.notices.publish([claim for claim in claims if claim not in forced])

    def _tidy(self, session: SideSession) -> None:
        """Clear up after a call that was cut short, and give back what is idle."""
        io_timeout = self.io_timeout
        if session.state is SessionState.UNSURE:
            # An answer that is late already must not hold up others' renewals.
            io_timeout = 0.1

        def tidy() -> None:
            self.db.refresh_load(session.connection, io_timeout)
            session.end_transaction(io_timeout)

        session.call(tidy, io_timeout, queue_for=0)
        if self.db.is_nearly_full():
            session.end_if_empty()

    def records(self, name: str | None = None) -> list[LockRecord]:
        # The core calls rest() only after a lock, and this process may take none.
        self.db.close_later(self._close_idle)
        with self.db.keep_connection():
            return self.notices.records(name)

    def force(self, record: LockRecord) -> bool:
        """Ask the holder's process to let go. End its connection if it does not."""
        if record.session is None or not self.notices.is_current(record):
            return False
        deadline = monotonic() + FORCE_TIMEOUT
        while monotonic() < deadline and self.notices.request_release(record):
            time.sleep(0.05)
            if not self.notices.is_current(record, described=True):
                return True
        self.kill(record.session)
        return True

    def ping(self) -> None:
        self.db.transact("SELECT 1")

    def rest(self) -> None:
        self._close_idle(keep=1)
        self.db.close_later(self._close_idle)

    def close(self) -> None:
        self.db.close()
        self._close_idle()

    def _close_idle(self, keep: int = 0) -> None:
        self.db.pool.close_idle()
        for session in self.sessions.live()[keep:]:
            session.end_if_empty()

    def after_fork_in_child(self) -> None:
        self.db.pool.disown()
        for session in self.sessions.all:
            session.connection.disown()
