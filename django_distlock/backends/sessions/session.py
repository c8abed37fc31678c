"""One database connection that holds locks.

``Session`` keeps the list of a connection's locks, and turns claims into SQL. It is
the base for both kinds of connection: a ``SideSession`` is ours, and all threads of a
process share it; PostgreSQL's ``TransactionSession`` is the caller's own. Each
database's module supplies the statements.
"""

from __future__ import annotations

import enum
import threading
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from django_distlock.backends.claims import Claim
from django_distlock.db.connections import ServerConnection, StatementError
from django_distlock.db.raw import count_leading
from django_distlock.exceptions import BackendUnavailable, TooManyLocks
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import Pause, wait_for_socket

CONNECTION_ENDED = "its database connection ended"
#: Seconds that the statements around a wait may take.
WAIT_IO_TIMEOUT = 1.0
#: Seconds for which the server may overrun a wait before it is cancelled.
WAIT_GRACE = 0.05
#: Seconds of silence after which a waiter asks whether its connection still exists.
CHECK_WAIT_AFTER = 5.0


@dataclass(slots=True)
class Placement:
    """A claim's ``state``: the session on which it holds a key, or waits for it."""

    session: Session
    key: int


SessionClaim = Claim[Placement]
#: A key, and whether it is held shared.
ServerLock = tuple[int, bool]


class NoRoom(Exception):
    """The server, or its pooler, has no connection to spare. It may have one soon."""


class LockServer(Protocol):
    """What sessions and notices need of the backend."""

    alias: str
    prefix: str
    lease: float

    def key(self, name: str) -> int: ...
    def unavailable(self, cause: object) -> BackendUnavailable: ...
    def owners(self, keys: Sequence[int]) -> set[tuple[int, int]]: ...
    def live_connections(self, io_timeout: float | None = None) -> set[int]: ...
    def cancel(self, server_id: int) -> None: ...


class SessionState(enum.Enum):
    READY = enum.auto()
    #: A thread is in the middle of a call.
    BUSY = enum.auto()
    #: One waiter has it to itself, to wait in the server's queue.
    RESERVED = enum.auto()
    #: A call was cut short, so an answer may be due and the server may hold locks
    #: that no claim has. The next call clears that up first.
    UNSURE = enum.auto()
    ENDED = enum.auto()


class Session:
    """The locks of one connection. A subclass says how to talk to the server."""

    #: How long the server keeps the locks after the last statement.
    lease: float
    #: The server's number for the connection.
    server_id = 0

    def __init__(self, server: LockServer) -> None:
        self.server = server
        self.state = SessionState.READY
        #: The claims that hold each key; several only if they are shared. A server
        #: would grant one connection the same key twice, so we must not ask twice.
        self.locks: dict[int, list[SessionClaim]] = {}
        #: Locks that the statement under way, or one that failed, may leave held.
        self.doubtful: Sequence[ServerLock] = ()

    @abstractmethod
    def try_sql(self, key: int, shared: bool) -> str:
        """Return a condition that takes a lock if it is free."""

    @abstractmethod
    def free_sql(self, key: int) -> str:
        """Return a condition: nobody holds this key, or waits for it."""

    @abstractmethod
    def ask(self, expression: str, io_timeout: float) -> int:
        """Evaluate SQL on the server."""

    @abstractmethod
    def unlock(self, locks: Sequence[ServerLock], io_timeout: float) -> None: ...

    def attempt(
        self, expression: str, claims: Sequence[SessionClaim], io_timeout: float
    ) -> int:
        """Like ``ask()``, for SQL that may take a lock for each of the claims."""
        return self.ask(expression, io_timeout)

    def take(self, claims: Sequence[SessionClaim], io_timeout: float) -> None:
        """Grant the claims in order, as far as their keys are free."""
        if claims[0].limit > 1:
            for claim in claims:
                if not self.take_slot(claim, io_timeout, past_gate=False):
                    break
            return
        sent = monotonic()
        locks = [(self.server.key(claim.name), claim.shared) for claim in claims]
        self.doubtful = locks
        sql = count_leading([self._try(*lock) for lock in locks])
        for index in range(self.attempt(sql, claims, io_timeout)):
            self.grant(claims[index], locks[index][0], sent)
        self.doubtful = ()

    def take_slot(
        self, claim: SessionClaim, io_timeout: float, *, past_gate: bool = True
    ) -> bool:
        """Grant a semaphore's claim the lowest free slot, if it is next in turn."""
        sent = monotonic()
        key = self.server.key(claim.name)
        slots = range(key, key + claim.limit)
        self.doubtful = [(slot, False) for slot in slots]
        gate = "TRUE" if past_gate else self.free_sql(key - 1)
        busy = [f"(NOT {self._try(slot, False)})" for slot in slots]
        # The slot's number from 1 on, or 0 if the gate is shut or all are busy.
        sql = f"MOD({count_leading([gate, *busy])}, {claim.limit + 1})"
        if number := self.attempt(sql, [claim], io_timeout):
            self.grant(claim, slots[number - 1], sent)
        self.doubtful = ()
        return claim.granted

    def _try(self, key: int, shared: bool) -> str:
        """Like ``try_sql()``, but false if a claim on this session is in the way."""
        holders = self.locks.get(key)
        if holders and not (shared and holders[0].shared):
            return "FALSE"
        return self.try_sql(key, shared)

    def grant(self, claim: SessionClaim, key: int, sent: float) -> None:
        claim.state = Placement(self, key)
        self.locks[key] = [*self.locks.get(key, ()), claim]
        claim.grant(sent, self.lease)

    def release(self, claims: Sequence[SessionClaim], io_timeout: float) -> None:
        """Free those of the claims that hold a key here."""
        unneeded: list[ServerLock] = []
        self.doubtful = unneeded
        for claim in claims:
            key = claim.state.key if claim.state else 0
            holders = self.locks.get(key, ())
            if claim not in holders:
                continue
            if len(holders) > 1:
                self.locks[key] = [other for other in holders if other is not claim]
            else:
                unneeded.append((key, claim.shared))
                del self.locks[key]
        if unneeded:
            self.unlock(unneeded, io_timeout)
        else:
            self.ask("1", io_timeout)  # Even so, find out if the lock was still there.
        self.doubtful = ()

    def claims(self) -> Iterator[SessionClaim]:
        return (claim for holders in self.locks.copy().values() for claim in holders)

    def end(self) -> None:
        """Tell the holders that the connection is gone, or is about to be."""
        self.state = SessionState.ENDED
        for claim in self.claims():
            claim.lose(CONNECTION_ENDED)


class SideSession(Session):
    """Everything but a wait goes through ``call()``, one thread at a time.

    The locks of many callers depend on one session, so it is not given up lightly:
    it outlives an interrupt, a late answer and a statement that fails.
    """

    #: The codes of errors that leave the connection, and its locks, as they were.
    HARMLESS_ERRORS: frozenset[object]
    #: Seconds of waiting after which a grant is confirmed by one more round trip.
    confirm_after: float

    def __init__(self, connection: ServerConnection, server: LockServer) -> None:
        super().__init__(server)
        self.connection = connection
        self.server_id = connection.server_id
        self.pooled = connection.pooled
        self.lease = server.lease
        self.opened = monotonic()
        self._mutex = threading.RLock()
        #: The thread whose call is under way, while the session is ``BUSY``.
        self._thread = 0
        #: Claims that were released while it was busy. The call under way frees them.
        self.deferred: list[SessionClaim] = []
        #: Whose it is while it is ``RESERVED``.
        self.waiter: SessionClaim | None = None

    @abstractmethod
    def block(self, key: int, claim: SessionClaim) -> Generator[Pause, None, bool]:
        """Wait for a key with ``run_wait()``, and return whether it was granted."""

    @abstractmethod
    def finish_wait(self) -> bool:
        """Read the answer to a wait, and return whether the key was granted."""

    def ping(self, io_timeout: float) -> None:
        """Start the lease anew."""
        self.ask("1", io_timeout)

    def reset(self, io_timeout: float) -> None:
        """Make the connection usable again after a statement that may have failed."""

    def end_transaction(self, io_timeout: float) -> None:
        """End the transaction, if one is open and the session holds no lock."""

    def call(
        self, action: Callable[[], object], io_timeout: float, queue_for: float
    ) -> bool:
        """Run an action on the session. Return False if it cannot be run.

        That is, if the session has ended, is reserved, or stays busy for ``queue_for``
        seconds. The mutex is re-entrant, so a signal handler or ``__del__`` that has
        interrupted this thread's own call gets past it, and finds the session busy.
        """
        thread = threading.get_ident()
        try:
            if not self._mutex.acquire(True, queue_for):
                return False
            before = self.state
            after = SessionState.UNSURE
            if before is not SessionState.READY and before is not SessionState.UNSURE:
                return False
            try:
                self._thread = thread
                self.state = SessionState.BUSY
                if before is SessionState.UNSURE:
                    self._recover(io_timeout)
                action()
                while self.deferred:
                    self.release(self.deferred[:1], io_timeout)
                    del self.deferred[:1]
                after = SessionState.READY
            except (NoRoom, TooManyLocks):  # The answer was read, and nothing is held.
                self.doubtful = ()
                after = SessionState.READY
                raise
            except BaseException as error:
                if not self._is_worth_keeping(error):
                    self.end()
                raise
            finally:
                if self.state is SessionState.BUSY:
                    self.state = after
            return True
        finally:
            # The mutex is taken inside the `try`, and released with no other call
            # first, so that an interrupt cannot leave it locked.
            try:  # noqa: SIM105
                self._mutex.release()
            except RuntimeError:  # This thread did not get it.
                pass

    def _is_worth_keeping(self, error: BaseException) -> bool:
        """Return whether a failed call leaves the connection alive, and needed."""
        if isinstance(error, StatementError) and error.code not in self.HARMLESS_ERRORS:
            return False
        return any(not (claim.closed or claim.lost) for claim in self.claims())

    def _recover(self, io_timeout: float) -> None:
        """Skip a late answer, and free what its statement may have left held."""
        self.connection.drain(io_timeout)
        self.reset(io_timeout)
        if stray := [lock for lock in self.doubtful if lock[0] not in self.locks]:
            self.unlock(stray, io_timeout)
        self.doubtful = ()

    def reserve(self, claim: SessionClaim, queue_for: float) -> bool:
        """Give the session to a waiter, unless that would block a holder's calls."""

        def assign() -> None:
            if not self.locks:
                self.waiter = claim
                self.state = SessionState.RESERVED

        if self.state is not SessionState.UNSURE:
            self.call(assign, WAIT_IO_TIMEOUT, queue_for)
        return self.waiter is claim

    def unreserve(self, io_timeout: float) -> None:
        if self.state is SessionState.RESERVED:
            self.end_transaction(io_timeout)
            self.waiter = None
            self.state = SessionState.READY

    def wait(self, claim: SessionClaim, key: int, io_timeout: float) -> Iterator[Pause]:
        """On a reserved session, wait for an exclusive or a shared lock."""
        # We cannot tell when the server grants it, so the lease counts from now.
        sent = monotonic()
        if (yield from self.block(key, claim)):
            if monotonic() - sent > self.confirm_after:
                sent = monotonic()
                self.ask("1", io_timeout)
            self.grant(claim, key, sent)

    def run_wait(
        self, sql: str, key: int, claim: SessionClaim
    ) -> Generator[Pause, None, bool]:
        """Run SQL that waits for a key. Unless it is granted, the session may end."""
        self.connection.send(sql, WAIT_IO_TIMEOUT)
        fd = self.connection.fd
        checked = monotonic()
        while claim.loss is None and (left := claim.remaining() + WAIT_GRACE) > 0:
            try:
                yield Pause([fd], min(left, CHECK_WAIT_AFTER))
            except GeneratorExit:
                with suppress(OSError, BackendUnavailable):
                    self._leave_queue(key, claim)
                raise
            if wait_for_socket(fd, 0):
                return self.finish_wait()
            if monotonic() - checked > CHECK_WAIT_AFTER:
                self._check_connected()
                checked = monotonic()
        self._leave_queue(key, claim)
        return False

    def _check_connected(self) -> None:
        """After a failover, the old server may never answer nor hang up."""
        try:
            connected = self.server_id in self.server.live_connections(WAIT_IO_TIMEOUT)
        except BackendUnavailable:
            return  # It may only be slow or full, so keep the place in the queue.
        if not connected:
            raise StatementError(CONNECTION_ENDED)

    def _leave_queue(self, key: int, claim: SessionClaim) -> None:
        # Closing the connection is not enough, as the server is slow to notice. A
        # cancel that overtakes the statement has no effect, so it may take a few.
        for _ in range(10):
            self.server.cancel(self.server_id)
            if wait_for_socket(self.connection.fd, WAIT_IO_TIMEOUT / 10):
                if self.finish_wait():
                    self.unlock([(key, claim.shared)], WAIT_IO_TIMEOUT)
                self.end()  # The last cancel may yet hit another statement.
                return
        raise TimeoutError("no answer in time")

    def is_stuck_on(self, name: str) -> bool:
        """Return whether a name's fate lies with a call this thread interrupted."""
        if self.state is not SessionState.BUSY or self._thread != threading.get_ident():
            return False
        released = any(claim.name == name for claim in self.deferred)
        return released or self.server.key(name) in dict(self.doubtful)

    def end_if_empty(self) -> None:
        def end() -> None:
            if not self.locks:
                self.end()

        if self.state is SessionState.READY:
            self.call(end, WAIT_IO_TIMEOUT, queue_for=0)

    def end(self) -> None:
        super().end()
        self.waiter = None
        self.deferred.clear()
        self.connection.close()
