"""Asking all servers at once, and not waiting for those that have failed.

The calling thread writes to every server, then reads until a majority has answered.
Connections are opened in the background. A server that fails is left out: it is still
tried now and then, but waited for only by a caller that has no majority without it.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from django_distlock.backends.base import PendingReleases
from django_distlock.backends.redis.connection import (
    Disconnected,
    Endpoint,
    ErrorReply,
    Pipeline,
    RedisConnection,
    RedisServer,
)
from django_distlock.backends.redis.script import Command
from django_distlock.conf import BackendConfig
from django_distlock.utils import batches
from django_distlock.utils.background import in_background
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import ready_sockets

#: Seconds that the rest get once a majority has answered alike, or differently.
GRACE_IF_AGREED = 0.005
GRACE_IF_SPLIT = 0.1
#: Seconds that a server gets to connect while the others would do. After as long
#: without a majority, the servers that are left out are tried too.
CONNECT_TIME = 0.25
#: Seconds between looks at a connection that is being opened.
CONNECT_POLL = 0.002
#: Seconds that a server may lag behind a majority before it is left out.
MAX_LAG = 1.0
#: Seconds between tries to reach a server that is left out.
RETRY_EVERY = 1.0


class Voter(RedisServer):
    """One of the servers, and what this process knows of its health."""

    def __init__(self, endpoint: Endpoint, lease: float) -> None:
        super().__init__(endpoint)
        #: Why it is left out, if it is, and when it is worth another try.
        self.fault: str | None = None
        self.next_try = -math.inf
        #: When it was last sent commands, and when it last left some unanswered.
        self.last_sent = -math.inf
        self.last_missed = -math.inf
        #: Releases that a majority confirmed without it.
        self.missed = PendingReleases(self._release, lease)
        # Short, since the thread that catches up also renews the leases.
        self._io_timeout = min(lease / 10, 0.5)
        self._next_catch_up = -math.inf

    def failed(self, error: Exception) -> None:
        self.fault = str(error) or type(error).__name__
        self.next_try = monotonic() + RETRY_EVERY

    def catch_up(self) -> None:
        """Send the server the releases that it missed."""
        if monotonic() > self._next_catch_up:
            try:
                self.missed.flush()
            except OSError:
                self._next_catch_up = monotonic() + RETRY_EVERY

    def _release(self, commands: list[Command]) -> None:
        for batch in batches(commands):
            self.call(batch, self._io_timeout)


Requests = Mapping[Voter, Sequence[Command]]
Replies = dict[Voter, list[Any]]


def same_server(config: BackendConfig, one: Voter, other: Voter) -> Exception:
    message = f"{one} and {other} are the same server, which would get two votes."
    return config.error(message)


class ConnectionSet:
    """A connection to each server. A pool lends the set to one call at a time."""

    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        #: A request is known by when it was sent. A slow server may have several.
        self.pipelines: dict[Voter, Pipeline[float]] = {}
        self.connecting: dict[Voter, Future[RedisConnection]] = {}

    def ask(self, requests: Requests, io_timeout: float) -> Replies:
        """Return the replies of those that answered, who may be too few."""
        return Broadcast(self, requests, io_timeout).run()

    def add(self, voter: Voter, connection: RedisConnection) -> None:
        for other, pipeline in self.pipelines.items():
            if connection.run_id and connection.run_id == pipeline.connection.run_id:
                raise same_server(self._config, other, voter)
        self.pipelines[voter] = Pipeline(connection)

    def close(self) -> None:
        self.connecting.clear()  # redis-py closes a connection that is dropped.
        while self.pipelines:
            self.pipelines.popitem()[1].connection.close()

    def disown(self) -> None:
        for pipeline in self.pipelines.values():
            pipeline.connection.disown()


class Broadcast:
    """One request to each server, and the wait for a majority of answers."""

    def __init__(
        self, connections: ConnectionSet, requests: Requests, io_timeout: float
    ) -> None:
        self._connections = connections
        self._pipelines = connections.pipelines
        self._connecting = connections.connecting
        self._requests = requests
        self._io_timeout = io_timeout
        self._majority = len(requests) // 2 + 1
        self._started = monotonic()
        self._replies: Replies = {}
        #: When the reply that made a majority arrived.
        self._majority_at = math.inf
        #: Those that have yet to answer, by socket.
        self._awaited: dict[int, Voter] = {}
        #: Those to which this call has begun to connect.
        self._tried: set[Voter] = set()
        #: Those that are on their second try, with the run id of the first.
        self._retried: dict[Voter, bytes | None] = {}

    def run(self) -> Replies:
        for voter in self._requests:
            if voter in self._pipelines:
                self._send(voter)
            elif not voter.fault or voter.next_try < self._started:
                self._connect(voter)
        deadline = self._started + self._io_timeout
        while len(self._replies) < len(self._requests):
            self._use_new_connections()
            self._try_all_if_needed()
            left = min(deadline, self._worth_waiting_until()) - monotonic()
            self._read_ready(min(left, CONNECT_TIME))
            if left <= 0:
                self._stop_waiting()
                break
        return self._replies

    def _connect(self, voter: Voter) -> None:
        if voter not in self._connecting:
            self._tried.add(voter)
            try:
                self._connecting[voter] = in_background(voter.connect, self._io_timeout)
            except RuntimeError as error:  # At exit, no thread can be started.
                voter.failed(error)

    def _use_new_connections(self) -> None:
        for voter in [v for v, future in self._connecting.items() if future.done()]:
            try:
                self._connections.add(voter, self._connecting.pop(voter).result())
            except (OSError, Disconnected) as error:
                voter.failed(error)
            else:
                self._send(voter)

    def _try_all_if_needed(self) -> None:
        slow = monotonic() > self._started + CONNECT_TIME
        hopeful = len(self._pipelines) + len(self._connecting) >= self._majority
        if len(self._replies) < self._majority and (slow or not hopeful):
            for voter in self._requests.keys() - self._pipelines.keys() - self._tried:
                self._connect(voter)

    def _worth_waiting_until(self) -> float:
        if len(self._replies) < self._majority:
            hopeful = self._awaited or self._connecting
            return math.inf if hopeful else 0
        first, *others = self._replies.values()
        grace = GRACE_IF_SPLIT
        if all(replies == first for replies in others):
            grace = GRACE_IF_AGREED
        ends = [self._started + CONNECT_TIME for v in self._connecting if not v.fault]
        for voter in self._awaited.values():
            pending = self._pipelines[voter].pending
            oldest, _ = pending[0]
            if len(pending) > 1:  # It owes an earlier answer, and has had its grace.
                ends.append(oldest + grace)
            else:
                ends.append(max(oldest, self._majority_at) + grace)
        return max(ends, default=0)

    def _send(self, voter: Voter) -> None:
        pipeline = self._pipelines[voter]
        voter.last_sent = monotonic()
        self._awaited[pipeline.connection.fd] = voter
        try:
            pipeline.send(voter.last_sent, self._requests[voter])
        except OSError as error:
            self._broken(voter, error)

    def _read_ready(self, seconds: float) -> None:
        if self._connecting:
            seconds = min(seconds, CONNECT_POLL)
        if awaited := self._awaited:
            writing = [fd for fd in awaited if self._pipelines[awaited[fd]].unsent]
            for fd in ready_sockets(awaited, seconds, writing):
                self._read(awaited[fd])
        elif seconds > 0:
            time.sleep(seconds)

    def _read(self, voter: Voter) -> None:
        pipeline = self._pipelines[voter]
        try:
            pipeline.flush()
            # Only the last request's replies are kept. Nobody waits for earlier ones.
            for _, replies in pipeline.receive():
                for reply in replies:
                    if isinstance(reply, ErrorReply):
                        raise reply
        except OSError as error:
            self._broken(voter, error)
            return
        if not pipeline.pending:
            del self._awaited[pipeline.connection.fd]
            commands = self._requests[voter]
            first_try = self._retried.get(voter)
            self._replies[voter] = voter.repeated(commands, replies, first_try)
            voter.fault = None
            if len(self._replies) == self._majority:
                self._majority_at = monotonic()

    def _broken(self, voter: Voter, error: OSError) -> None:
        """A connection may have outlived its server, so one failure is forgiven."""
        connection = self._disconnect(voter)
        if voter in self._retried:
            voter.failed(error)
        else:
            refused = isinstance(error, ErrorReply)
            self._retried[voter] = None if refused else connection.run_id
            self._connect(voter)

    def _disconnect(self, voter: Voter) -> RedisConnection:
        connection = self._pipelines.pop(voter).connection
        del self._awaited[connection.fd]
        connection.close()
        voter.last_missed = monotonic()
        return connection

    def _stop_waiting(self) -> None:
        """Keep the connections of servers that are merely slow, and drop the rest."""
        now = monotonic()
        for voter in list(self._awaited.values()):
            voter.last_missed = now
            oldest, _ = self._pipelines[voter].pending[0]
            if now - oldest > MAX_LAG or len(self._replies) < self._majority:
                self._disconnect(voter)
                voter.failed(TimeoutError("timed out"))
        for voter in self._connecting:
            voter.fault = voter.fault or "timed out"
