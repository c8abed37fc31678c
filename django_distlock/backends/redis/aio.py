"""Commands from tasks, sent and read by the event loop itself.

A loop that is busy with locks takes one connection out of the server's pool, and all
its tasks send their commands on it. Whatever could block is left to a worker thread
and the code that threads use: connecting, finding a primary, and any second try.
"""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.redis.connection import (
    Disconnected,
    ErrorReply,
    Pipeline,
    RedisConnection,
    RedisServer,
)
from django_distlock.backends.redis.discovery import Servers
from django_distlock.backends.redis.script import Command
from django_distlock.utils.clock import monotonic

#: Seconds between looks for requests that are overdue, and for whether a connection
#: is still needed. That is cheaper than a timer for each request.
CHECK_EVERY = 0.1

Loop = asyncio.AbstractEventLoop


class _Request:
    #: The replies, or why there will be none.
    outcome: list[Any] | Exception | None = None

    def __init__(self, loop: Loop, deadline: float) -> None:
        self.deadline = deadline
        self.finished: asyncio.Future[None] = loop.create_future()

    def finish(self, outcome: list[Any] | Exception) -> None:
        if self.outcome is None:
            self.outcome = outcome
        if not self.finished.done():  # Its task may have been cancelled.
            self.finished.set_result(None)


class LoopConnection:
    """A pooled connection while one loop has it. Only that loop's thread uses it."""

    def __init__(
        self, loop: Loop, server: RedisServer, connection: RedisConnection
    ) -> None:
        #: False once it takes no more requests.
        self.usable = True
        self._attached = True
        #: Whether a task has used it since the last ``_check()``.
        self._used = True
        #: Whether it has been idle or got any further since then. If so, it is not the
        #: server that makes a task late.
        self._progress = True
        # Weak, so that a loop that is dropped without being closed can go.
        self._loop = weakref.ref(loop)
        self._server = server
        self._pipeline: Pipeline[_Request] = Pipeline(connection)
        self._fd = connection.fd
        loop.add_reader(self._fd, self._read)
        loop.call_later(CHECK_EVERY, self._check)

    def send(
        self, loop: Loop, commands: Sequence[Command], deadline: float
    ) -> _Request:
        request = _Request(loop, deadline)
        self._used = True
        if not self._pipeline.pending:
            self._progress = True
        try:
            self._pipeline.send(request, commands)
            if self._pipeline.unsent:
                loop.add_writer(self._fd, self._write)
        except BaseException as error:  # noqa: BLE001 (only an OSError ends here)
            self._fail(error)
        return request

    def _write(self) -> None:
        self._progress = True
        try:
            self._pipeline.flush()
            if not self._pipeline.unsent:
                asyncio.get_running_loop().remove_writer(self._fd)
        except BaseException as error:  # noqa: BLE001
            self._fail(error)

    def _read(self) -> None:
        self._progress = True
        try:
            for request, replies in self._pipeline.receive():
                request.finish(replies)
        except BaseException as error:  # noqa: BLE001
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        """Give up the connection, and have its requests repeated on another."""
        self.usable = False
        for request, _ in self._pipeline.pending:
            request.finish(Disconnected(self._pipeline.connection.run_id, error))
        self.detach()
        if not isinstance(error, OSError):
            raise error

    def _check(self) -> None:
        if not self._attached:
            return
        asyncio.get_running_loop().call_later(CHECK_EVERY, self._check)
        now = monotonic()
        awaited = False
        for request, _ in self._pipeline.pending:
            if request.deadline < now and not self._progress:
                self.usable = False
                request.finish(TimeoutError("timed out"))
            awaited = awaited or request.outcome is None
        if not (awaited or (self.usable and self._used)):
            self.detach()
        self._used = False
        self._progress = False

    @property
    def orphaned(self) -> bool:
        """Whether its loop has ended, so that any thread may detach it."""
        loop = self._loop()
        return loop is None or loop.is_closed()

    def detach(self) -> None:
        """Leave the loop, for the pool if no reply is due."""
        if not self._attached:
            return
        sound = self.usable and not self._pipeline.pending
        self._attached = False
        self.usable = False
        if (loop := self._loop()) and not loop.is_closed():
            loop.remove_reader(self._fd)
            loop.remove_writer(self._fd)
        if sound:
            self._server.pool.give_back(self._pipeline.connection)
        else:
            self._server.pool.discard(self._pipeline.connection)


class LoopClient:
    """A backend's ``call()`` for tasks, on any number of loops."""

    def __init__(self, backend: BaseBackend[Any], servers: Servers) -> None:
        self._backend = backend
        self._servers = servers
        #: By a weak reference to the loop, and the server.
        self._connections: dict[object, LoopConnection] = {}

    async def call(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        loop = asyncio.get_running_loop()
        deadline = monotonic() + io_timeout
        server = self._servers.route(commands)
        outcome = None
        if server and (connection := self._connection(loop, server)):
            request = connection.send(loop, commands, deadline)
            try:
                await request.finished
            except asyncio.CancelledError:
                # A release comes next, which must not overtake these commands.
                if request.outcome is None:
                    request.finished = loop.create_future()
                    await request.finished
                raise
            outcome = request.outcome
            if isinstance(outcome, list) and ErrorReply not in map(type, outcome):
                return outcome
            if isinstance(outcome, TimeoutError):
                self._servers.watch(failed=True)
                raise self._backend.unavailable(outcome)

        call = partial(self._call_blocking, commands, io_timeout, deadline)
        replies = await self._backend.workers.call(call, deadline)
        same_server = server is self._servers.route(commands)
        if server and same_server and isinstance(outcome, Disconnected):
            return server.repeated(commands, replies, outcome.run_id)
        return replies

    def _call_blocking(
        self, commands: Sequence[Command], io_timeout: float, deadline: float
    ) -> list[Any]:
        # Waiting for a worker that was merely busy must not look like an outage.
        left = max(deadline - monotonic(), io_timeout / 2)
        try:
            return self._servers.call(commands, left)
        except OSError as error:
            raise self._backend.unavailable(error) from error

    def _connection(self, loop: Loop, server: RedisServer) -> LoopConnection | None:
        """Return the loop's connection, if it has one or the pool has one idle."""
        key = weakref.ref(loop), server
        if (current := self._connections.get(key)) and current.usable:
            return current
        self.reclaim()
        if (idle := server.pool.take_idle()) is None:
            return None
        try:
            self._connections[key] = LoopConnection(loop, server, idle)
        except NotImplementedError:  # Windows's default loop cannot watch a socket.
            server.pool.give_back(idle)
            return None
        return self._connections[key]

    def reclaim(self) -> None:
        """Return the connections of loops that have ended to their pools.

        ``async_to_sync()`` runs a new loop for each call.
        """
        for key, connection in self._connections.copy().items():
            if connection.orphaned and self._connections.pop(key, None) is not None:
                connection.detach()
