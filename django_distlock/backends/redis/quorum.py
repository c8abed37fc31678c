"""Asking all servers at once, and not waiting for those that have failed.

The calling thread writes to every server, then reads until a majority has answered. A
server that fails is left out, until the renewal thread reaches it again or a caller
has no majority without it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from django_distlock.backends.base import PendingReleases
from django_distlock.backends.redis.connection import (
    POOL_SIZE,
    Disconnected,
    Endpoint,
    ErrorReply,
    Pipeline,
    RedisServer,
)
from django_distlock.backends.redis.script import PING, Command
from django_distlock.backends.redis.settings import endpoint_for
from django_distlock.conf import BackendConfig, split_location
from django_distlock.utils import batches
from django_distlock.utils.clock import monotonic
from django_distlock.utils.pool import Pool
from django_distlock.utils.waiting import ready_sockets

#: Seconds that the rest get once a majority has answered: alike, or differently.
GRACE_IF_AGREED, GRACE_IF_SPLIT = 0.005, 0.1
#: Seconds without a majority after which servers that are left out are tried too.
TRY_ALL_AFTER = 0.25
#: Seconds that a server may lag behind a majority before it is left out.
MAX_LAG = 1.0
#: Seconds that connecting may take while the other servers would do.
CONNECT_TIMEOUT = 0.1
#: Seconds between tries to reach a server that is left out.
RETRY_EVERY = 1.0


class Voter(RedisServer):
    """One of the servers, and what this process knows of its health."""

    def __init__(self, endpoint: Endpoint, lease: float) -> None:
        super().__init__(endpoint)
        #: Why it is left out, if it is.
        self.fault: str | None = None
        self.timed_out = False
        #: Longer than ``CONNECT_TIMEOUT`` for a server that is far away.
        self.connect_timeout = CONNECT_TIMEOUT
        #: When it was last sent commands, left some unanswered, and was left out.
        self.last_sent = self.last_missed = self.last_failed = -math.inf
        #: Releases that a majority confirmed without it.
        self.missed = PendingReleases(self._release, lease)
        # Short, since the thread that catches up also renews the leases.
        self._io_timeout = min(lease / 10, 0.5)
        self._next_try = 0.0

    def failed(self, error: Exception) -> None:
        self.fault = str(error) or type(error).__name__
        self.timed_out = isinstance(error, TimeoutError)
        self.last_failed = monotonic()

    def connected(self, started: float) -> None:
        took = monotonic() - started
        self.connect_timeout = min(max(CONNECT_TIMEOUT, took), 5 * CONNECT_TIMEOUT)

    def catch_up(self) -> None:
        """Send the server the releases that it missed, and try it if it is left out."""
        if self.fault and monotonic() < self._next_try:
            return
        try:
            self.missed.flush()
            if self.fault:
                started = monotonic()
                self.close_idle()  # To learn how long connecting takes.
                self.call([PING], self._io_timeout)
                self.connected(started)
                self.fault = None
        except OSError as error:
            self.failed(error)
            self._next_try = monotonic() + RETRY_EVERY

    def _release(self, commands: list[Command]) -> None:
        for batch in batches(commands):
            self.call(batch, self._io_timeout)


Requests = dict[Voter, Sequence[Command]]
Replies = dict[Voter, list[Any]]


class Quorum:
    """All the servers. ``ask()`` raises ``OSError`` unless a majority answers."""

    def __init__(self, config: BackendConfig) -> None:
        locations = split_location(config.location)
        if len(locations) < 3:
            raise config.error(
                "LOCATION must list the URLs of three or five independent Redis"
                " servers. For one server, use RedisBackend."
            )
        voters: dict[object, Voter] = {}
        for location in locations:
            voter = Voter(endpoint_for(config, location, config.options), config.lease)
            if (twin := voters.setdefault(voter.endpoint.server, voter)) is not voter:
                raise _same_server(config, twin, voter)
        self.voters = list(voters.values())
        self.majority = len(voters) // 2 + 1
        self._pool = Pool(lambda io_timeout: ConnectionSet(config), POOL_SIZE)

    def ask(self, requests: Requests, io_timeout: float) -> Replies:
        replies = self._pool.use(ConnectionSet.ask, requests, io_timeout)
        if len(replies) < self.majority:
            faults = "; ".join(
                f"{voter}: {voter.fault or 'no answer'}"
                for voter in self.voters
                if voter not in replies
            )
            raise ConnectionError(
                f"{len(replies)} of {len(self.voters)} servers answered, and"
                f" {self.majority} must ({faults})"
            )
        return replies

    def possible(self, votes: int, answers: int) -> bool:
        """Return whether the silent servers could make these votes a majority."""
        return votes + len(self.voters) - answers >= self.majority

    def close_idle(self, keep: int = 0) -> None:
        self._pool.close_idle(keep)
        for voter in self.voters:
            voter.close_idle()

    def disown(self) -> None:
        self._pool.disown()
        for voter in self.voters:
            voter.disown()


def _same_server(config: BackendConfig, one: Voter, other: Voter) -> Exception:
    return config.error(
        f"{one} and {other} are the same server, which would get two votes."
    )


class ConnectionSet:
    """A connection to each server. The pool lends the set to one call at a time."""

    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        #: A request is known by when it was sent. A slow server may have several.
        self.pipelines: dict[Voter, Pipeline[float]] = {}

    def ask(self, requests: Requests, io_timeout: float) -> Replies:
        """Return the replies of those that answered, who may be too few."""
        return Broadcast(self, requests, io_timeout).run()

    def connect(self, voter: Voter, io_timeout: float) -> bool:
        started = monotonic()
        try:
            connection = voter.connect(io_timeout)
        except (OSError, Disconnected) as error:
            voter.failed(error)
            return False
        voter.connected(started)
        for other, pipeline in self.pipelines.items():
            if connection.run_id and connection.run_id == pipeline.connection.run_id:
                connection.close()
                raise _same_server(self._config, other, voter)
        self.pipelines[voter] = Pipeline(connection)
        return True

    def close(self) -> None:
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
        self._requests = requests
        self._majority = len(requests) // 2 + 1
        self._started = monotonic()
        self._deadline = self._started + io_timeout
        self._replies: Replies = {}
        #: Those that have yet to answer, by socket.
        self._awaited: dict[int, Voter] = {}
        #: Those that are on their second try, with the run id of the first.
        self._retried: dict[Voter, bytes | None] = {}

    def run(self) -> Replies:
        if len(self._pipelines) < len(self._requests):
            for voter in self._requests:
                if voter not in self._pipelines and not voter.fault:
                    self._connections.connect(voter, voter.connect_timeout)
        self._send(list(self._pipelines))
        self._gather(min(self._deadline, monotonic() + TRY_ALL_AFTER))
        if len(self._replies) < len(self._requests):
            self._reconnect(quickly=True)
            self._gather((monotonic() + self._deadline) / 2)
            if len(self._replies) < self._majority:
                self._reconnect(quickly=False)
                self._gather(self._deadline)
            self._stop_waiting()
        return self._replies

    def _send(self, voters: Iterable[Voter]) -> None:
        now = monotonic()
        for voter in voters:
            pipeline = self._pipelines[voter]
            voter.last_sent = now
            self._awaited[pipeline.connection.fd] = voter
            try:
                pipeline.send(now, self._requests[voter])
            except OSError as error:
                self._disconnect(voter, error)

    def _gather(self, deadline: float) -> None:
        awaited, majority_at = self._awaited, None
        while awaited:
            now, until = monotonic(), deadline
            if len(self._replies) >= self._majority:
                majority_at = majority_at or now
                until = min(deadline, self._end_of_grace(majority_at))
            writing = [fd for fd in awaited if self._pipelines[awaited[fd]].unsent]
            for fd in ready_sockets(awaited, until - now, writing):
                self._read(awaited[fd])
            if now >= until:
                return

    def _end_of_grace(self, majority_at: float) -> float:
        first, *others = self._replies.values()
        grace = GRACE_IF_AGREED if others == [first] * len(others) else GRACE_IF_SPLIT
        # A server that still owes an earlier answer has been using up its grace.
        queues = [self._pipelines[voter].pending for voter in self._awaited.values()]
        return grace + max(q[0][0] if len(q) > 1 else majority_at for q in queues)

    def _read(self, voter: Voter) -> None:
        pipeline = self._pipelines[voter]
        try:
            if pipeline.unsent:
                pipeline.flush()
            # Only the last request's replies are kept. Nobody waits for earlier ones.
            for _, replies in pipeline.receive():
                for reply in replies:
                    if type(reply) is ErrorReply:
                        raise reply
        except OSError as error:
            self._disconnect(voter, error)
            return
        if not pipeline.pending:
            if run_id := self._retried.get(voter):
                replies = voter.repeated(self._requests[voter], replies, run_id)
            del self._awaited[pipeline.connection.fd]
            self._replies[voter] = replies
            voter.fault = None

    def _disconnect(self, voter: Voter, error: OSError) -> None:
        connection = self._pipelines.pop(voter).connection
        del self._awaited[connection.fd]
        connection.close()
        voter.last_missed = monotonic()
        # A connection may have outlived its server, so the first failure is forgiven.
        if voter in self._retried or isinstance(error, TimeoutError):
            voter.failed(error)
        refused = isinstance(error, ErrorReply)
        self._retried[voter] = None if refused else connection.run_id

    def _reconnect(self, *, quickly: bool) -> None:
        """Try again where a connection broke, and wherever a majority needs it."""
        rest = [voter for voter in self._requests if voter not in self._pipelines]
        for index, voter in enumerate(rest):
            # One that has just failed is only worth another try with more time.
            just_failed = voter.last_failed >= self._started
            hopeless = just_failed and (quickly or not voter.timed_out)
            if voter.fault and (hopeless or len(self._replies) >= self._majority):
                continue
            share = (self._deadline - monotonic()) / (len(rest) - index)
            io_timeout = voter.connect_timeout if quickly else share
            self._retried.setdefault(voter, None)
            if io_timeout > 0 and self._connections.connect(voter, io_timeout):
                self._send([voter])
                self._gather(monotonic() + min(io_timeout, voter.connect_timeout) / 4)

    def _stop_waiting(self) -> None:
        """Keep the connections of servers that are merely slow, and drop the rest."""
        now = monotonic()
        for voter in list(self._awaited.values()):
            voter.last_missed = now
            oldest, _ = self._pipelines[voter].pending[0]
            if now - oldest > MAX_LAG or len(self._replies) < self._majority:
                self._disconnect(voter, TimeoutError("timed out"))
