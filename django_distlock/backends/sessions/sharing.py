"""A process's side sessions: how many there may be, and who gets which.

This is not a pool, which lends a connection to one caller at a time. A lock stays on
the session that took it, and other callers go on using that session meanwhile. Only a
waiter has one to itself.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable
from itertools import islice

from django_distlock.backends.sessions.session import (
    SessionClaim,
    SessionState,
    SideSession,
)
from django_distlock.backends.sql import WaitQueues
from django_distlock.utils.clock import monotonic

#: Seconds for which queuing behind others' statements beats opening a connection.
QUEUE_TIME = 0.02


class SharedSessions:
    """There are at most ``limit``, and at most two for each name that is in use."""

    def __init__(
        self, connect: Callable[[float], SideSession], limit: int, queues: WaitQueues
    ) -> None:
        #: Replaced rather than changed, so that it can be read without the mutex.
        self.all: tuple[SideSession, ...] = ()
        self._connect = connect
        self._limit = limit
        self._queues = queues
        self._mutex = threading.RLock()
        #: The claims that have found no session free, and those that are opening one.
        self._asking: set[SessionClaim] = set()
        self._opening: set[SessionClaim] = set()
        #: The waiters that have asked for a session and have none, oldest first.
        self._unserved: dict[SessionClaim, None] = {}

    def live(self) -> tuple[SideSession, ...]:
        return tuple(s for s in self.all if s.state is not SessionState.ENDED)

    def queue(
        self, claim: SessionClaim, use: Callable[[SideSession], bool], io_timeout: float
    ) -> None:
        """Offer sessions until ``use()`` is true, and open one if all stay busy."""
        deadline = monotonic() + io_timeout
        try:
            self._asking.add(claim)
            while (remaining := deadline - monotonic()) > 0:
                offered = [s for s in self.all if s.state is SessionState.READY]
                busy = [s for s in self.all if s.state is SessionState.BUSY]
                if busy and not offered:
                    offered = [secrets.choice(busy)]
                if any(use(session) for session in offered):
                    return
                if not (fresh := self._open(claim, remaining)):
                    time.sleep(QUEUE_TIME / 10)
                elif use(fresh):
                    return
        finally:
            self._asking.discard(claim)
        raise TimeoutError("no connection came free in time")

    def reserve(self, claim: SessionClaim, io_timeout: float) -> SideSession | None:
        """Give a waiter a session that holds nothing, unless too many are waiting."""
        self._unserved[claim] = None
        # Waiters leave one session, so that a free name can always be taken.
        free = max(0, self._limit - 1 - self._count_waiting())
        if claim not in islice(self._unserved.copy(), free):
            return None
        for session in self.all[::-1]:
            if not session.locks and session.reserve(claim, QUEUE_TIME):
                break
        else:
            fresh = self._open(claim, io_timeout)
            if not (fresh and fresh.reserve(claim, queue_for=0)):
                return None
            session = fresh
        if self._count_waiting() >= self._limit:  # Others came since we counted.
            session.unreserve(io_timeout)
            return None
        self._unserved.pop(claim, None)
        return session

    def withdraw(self, claim: SessionClaim) -> None:
        """Hear that a waiter is done, and let the next one ask for its session."""
        self._unserved.pop(claim, None)
        for waiter in self._unserved.copy():
            if not waiter.closed:
                waiter.wake()
                break
            self._unserved.pop(waiter, None)  # An interrupt kept it from withdrawing.

    def _count_waiting(self) -> int:
        return sum(session.waiter is not None for session in self.all)

    def _open(self, claim: SessionClaim, io_timeout: float) -> SideSession | None:
        try:
            with self._mutex:
                self.all = self.live()
                if not self._may_add_to(len(self.all) + len(self._opening), claim):
                    return None
                self._opening.add(claim)
            session = self._connect(io_timeout)
            with self._mutex:
                self.all += (session,)
            return session
        finally:
            self._opening.discard(claim)

    def _may_add_to(self, count: int, claim: SessionClaim) -> bool:
        if count >= self._limit:
            return False
        names = {claim.name, *self._queues.waiters.copy()}
        names.update(other.name for other in self._asking.copy())
        names.update(holder.name for s in self.all for holder in s.claims())
        return count < 2 * len(names)
