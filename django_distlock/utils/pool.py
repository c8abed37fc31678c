"""A bounded pool of connections, for the backends that talk to Redis or to SQL.

Two things can happen between any two lines of a caller. An interrupt may be raised,
such as ``KeyboardInterrupt`` or a Celery time limit. Or a signal handler or
``__del__`` may run and use the pool itself. So the pool has no mutex that could stay
locked or be entered twice: each change is one operation on a list or a dict.
"""

from __future__ import annotations

import math
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet

from django_distlock.utils.clock import monotonic


class Closable(Protocol):
    def close(self) -> None: ...

    def disown(self) -> None:
        """Cut the connection loose in a forked child, without telling the server."""


C = TypeVar("C", bound=Closable)
R = TypeVar("R")


class Pool(Generic[C]):
    """Lends connections in order of arrival, opened by ``connect(io_timeout)``."""

    def __init__(self, connect: Callable[[float], C], size: int) -> None:
        self._connect = connect
        self._size = size
        #: A connection is taken out of this list for as long as it is in use.
        self._idle: list[C] = []
        self._opened: WeakSet[C] = WeakSet()
        #: A ticket for each call, oldest first, with its thread. The first ``size``
        #: may use a connection.
        self._tickets: dict[object, int] = {}
        #: How to wake each of the others. Unlike an event, a SimpleQueue is re-entrant.
        self._waiting: dict[object, queue.SimpleQueue[None]] = {}

    def use(
        self, action: Callable[[C, Any, float], R], what: Any, io_timeout: float
    ) -> R:
        """Return ``action(connection, what, io_timeout)``.

        If it raises anything, the connection is closed. An ``OSError`` on a connection
        that had been idle leads to a second try, since the server may have restarted.
        """
        ticket = object()
        try:
            try:
                self._tickets[ticket] = threading.get_ident()
                if len(self._tickets) > self._size:
                    waited = self._wait(ticket, io_timeout)
                    io_timeout = max(io_timeout - waited, io_timeout / 4)
                return self._run(action, what, io_timeout)
            finally:
                self._leave(ticket)
        except BaseException:
            self._leave(ticket)  # An interrupt may have cut the first call short.
            raise

    def _run(
        self, action: Callable[[C, Any, float], R], what: Any, io_timeout: float
    ) -> R:
        connection = self.take_idle()
        fresh = connection is None
        while True:
            try:
                if connection is None:
                    connection = self._connect(io_timeout)
                    self._opened.add(connection)
                result = action(connection, what, io_timeout)
                break
            except BaseException as error:
                if connection is not None:
                    self.discard(connection)
                broken = isinstance(error, OSError)
                if fresh or not broken or isinstance(error, TimeoutError):
                    raise
                connection = None
                fresh = True
        self.give_back(connection)
        return result

    def take_idle(self) -> C | None:
        """Take an open connection for longer than a call. It no longer counts."""
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def give_back(self, connection: C) -> None:
        if len(self._idle) < self._size:
            self._idle.append(connection)
        else:
            self.discard(connection)

    def discard(self, connection: C) -> None:
        self._opened.discard(connection)
        connection.close()

    def _wait(self, ticket: object, timeout: float, own_tickets: int = 1) -> float:
        """Wait for a ticket's turn, and return how many seconds that took."""
        if self.calls_on_this_thread() > own_tickets:
            # The call that we interrupted cannot end before us, so exceed the size.
            return 0.0
        started = monotonic()
        wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiting[ticket] = wakeup
        while ticket not in self._admitted():
            left = started + timeout - monotonic()
            if left <= 0:
                raise TimeoutError("no connection came free in time")
            with suppress(queue.Empty):
                wakeup.get(timeout=min(left, threading.TIMEOUT_MAX))
        del self._waiting[ticket]
        return monotonic() - started

    def _admitted(self) -> list[object]:
        return list(self._tickets.copy())[: self._size]

    def _leave(self, ticket: object) -> None:
        self._tickets.pop(ticket, None)
        if self._waiting:
            self._waiting.pop(ticket, None)
            for admitted in self._admitted():
                if wakeup := self._waiting.get(admitted):
                    wakeup.put(None)

    def calls_on_this_thread(self) -> int:
        """Count this thread's calls of ``use()`` that have yet to return."""
        return list(self._tickets.copy().values()).count(threading.get_ident())

    def close_idle(self, keep: int = 0) -> None:
        with suppress(IndexError):
            while len(self._idle) > keep:
                self.discard(self._idle.pop(0))

    def suspend(self) -> None:
        """Close every connection, and keep other threads out until ``resume()``."""
        tickets = [object() for _ in range(self._size)]
        self._tickets.update(dict.fromkeys(tickets, threading.get_ident()))
        self._wait(tickets[-1], math.inf, own_tickets=self._size)
        self.close_idle()

    def resume(self) -> None:
        for ticket, thread in self._tickets.copy().items():
            if thread == threading.get_ident():
                self._leave(ticket)

    def disown(self) -> None:
        """Cut all connections loose in a forked child, even those in use."""
        for connection in self._opened:
            connection.disown()
