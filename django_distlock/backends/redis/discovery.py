"""Sentinel and Cluster: servers whose primaries change, and have to be asked for.

redis-py finds the primaries. It does so on a thread of its own, where no caller's
interrupt can meet its mutexes, and for which a caller can stop waiting at any time.
Both classes can stand in for a ``RedisServer``.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import redis
from redis import exceptions
from redis.cluster import ClusterNode, NodesManager
from redis.crc import key_slot

from django_distlock.backends.redis.connection import Endpoint, RedisServer
from django_distlock.backends.redis.script import PING, TAGS, Command, pack, tag_of
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import backoff

#: Seconds after which a silent sentinel or node is passed over for the next.
DISCOVERY_TIMEOUT = 0.3
#: Seconds between questions to a sentinel while locks are in use.
WATCH_EVERY = 1.0
#: How a Cluster says "not here" and "not now". ``MovedError`` is an ``AskError``.
REDIRECTS = (exceptions.AskError, exceptions.TryAgainError)


def _time_left(deadline: float, io_timeout: float) -> float:
    """Return the time for one more step, which a silent server must not have eaten."""
    return max(deadline - monotonic(), io_timeout / 8)


class DiscoveredServers(ABC):
    """What Sentinel and Cluster have in common."""

    def __init__(self, endpoints: list[Endpoint]) -> None:
        #: As configured. The first has the login and TLS settings of every primary.
        self.endpoints = endpoints
        self._servers: dict[tuple[str, int], RedisServer] = {}
        self._discovery: threading.Thread | None = None
        #: Why the last discovery failed, if it did.
        self._problem = ""

    @abstractmethod
    def _discover(self) -> None:
        """Have redis-py find the primaries, and note them."""

    @abstractmethod
    def _primary_for(self, command: Command) -> RedisServer | None: ...

    def _server(self, host: str, port: int, expected: Any = ()) -> RedisServer:
        endpoint = self.endpoints[0].having({"host": host, "port": port})
        return self._servers.setdefault((host, port), RedisServer(endpoint, expected))

    def _try_to_discover(self) -> None:
        try:
            self._discover()
            self._problem = ""
        except (OSError, redis.RedisError, exceptions.RedisClusterException) as error:
            self._problem = self.endpoints[0].without_password(str(error))

    def _refresh(self, seconds: float) -> str:
        """Wait a while for a discovery, and return what went wrong, if anything."""
        thread = self._discovery
        if not (thread and thread.is_alive()):
            name = "distlock-redis-discovery"
            thread = threading.Thread(
                target=self._try_to_discover, name=name, daemon=True
            )
            thread.start()
            self._discovery = thread
        thread.join(seconds)
        return "timed out" if thread.is_alive() else self._problem

    def call(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        """Call the first command's primary and, if that fails, any successor."""
        deadline = monotonic() + io_timeout
        if not (server := self._primary_for(commands[0])):
            problem = self._refresh(io_timeout)
            if not (server := self._primary_for(commands[0])):
                raise _no_primary(problem)
            io_timeout = _time_left(deadline, io_timeout)
        try:
            return server.call(commands, io_timeout)
        except OSError:
            self._refresh(_time_left(deadline, io_timeout))
            successor = self._primary_for(commands[0])
            if successor is None or successor is server:
                raise
        server.close_idle()
        return successor.call(commands, _time_left(deadline, io_timeout))

    def close_idle(self, keep: int = 0) -> None:
        if self._discovery and not keep:  # uWSGI's master must be left with no thread.
            self._discovery.join(DISCOVERY_TIMEOUT)
        for server in self._servers.copy().values():
            server.close_idle(keep)

    def disown(self) -> None:
        for server in self._servers.values():
            server.disown()


def _no_primary(problem: str) -> OSError:
    problem = problem or "no server has the lock's slot"
    return ConnectionError(f"no primary was found ({problem})")


class _SentinelClient(redis.Redis):
    """A client of one sentinel. redis-py puts its ``repr()`` into error messages."""

    def __init__(self, endpoint: Endpoint) -> None:
        arguments = endpoint.arguments(DISCOVERY_TIMEOUT)
        pool = redis.ConnectionPool(endpoint.connection_class, **arguments)
        super().__init__(connection_pool=pool)
        self.endpoint = endpoint

    def __repr__(self) -> str:
        return "{}:{}".format(*self.endpoint.address)


class SentinelServers(DiscoveredServers):
    """One primary, whose address the sentinels know."""

    def __init__(self, service: str, login: Endpoint, sentinels: list[Endpoint]):
        super().__init__([login])
        self._service = service
        self._clients = [_SentinelClient(sentinel) for sentinel in sentinels]
        self._sentinel: Any = redis.Sentinel([])
        self._sentinel.sentinels = list(self._clients)
        self._primary: RedisServer | None = None
        self._next_watch = 0.0
        #: True after a rest, during which the primary may have been replaced.
        self._stale = False

    def __str__(self) -> str:
        service = f"{self._service}/{self.endpoints[0].db}"
        return f"{service} through Sentinel at {', '.join(map(repr, self._clients))}"

    def _discover(self) -> None:
        try:
            self._primary = self._server(*self._sentinel.discover_master(self._service))
        except redis.RedisError as error:
            reason = str(error)
            for client in self._clients:
                reason = client.endpoint.without_password(reason)
            raise ConnectionError(reason) from None

    def _primary_for(self, command: Command) -> RedisServer | None:
        return self._primary

    def route(self, commands: Sequence[Command]) -> RedisServer | None:
        return None if self._stale else self._primary

    def call(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        if self._stale:
            self._refresh(io_timeout / 8)
            self._stale = False
        return super().call(commands, io_timeout)

    def primaries(self, io_timeout: float) -> list[RedisServer]:
        self.call([PING], io_timeout)
        assert self._primary
        return [self._primary]

    def watch(self, *, failed: bool = False) -> None:
        # A replaced primary goes on taking writes until Sentinel gets round to it.
        if failed or monotonic() > self._next_watch:
            self._next_watch = monotonic() + WATCH_EVERY
            self._refresh(0)

    def close_idle(self, keep: int = 0) -> None:
        self._stale = True
        super().close_idle(keep)
        for client in self._clients:
            client.connection_pool.disconnect(inuse_connections=False)


class ClusterServers(DiscoveredServers):
    """Several primaries, each of which has the slots of some hash tags."""

    def __init__(self, seeds: list[Endpoint]) -> None:
        super().__init__(seeds)
        #: The nodes that the last discovery found, which outlive the seeds.
        self._known: list[tuple[str, int]] = []
        self._by_tag: dict[bytes, RedisServer] = {}

    def __str__(self) -> str:
        return f"the cluster at {', '.join(map(str, self.endpoints))}"

    def _discover(self) -> None:
        addresses = dict.fromkeys(self._known + [s.address for s in self.endpoints])
        arguments = self.endpoints[0].arguments(DISCOVERY_TIMEOUT)
        cluster = NodesManager(
            [ClusterNode(*address) for address in addresses],  # type: ignore[no-untyped-call]
            from_url=True,  # So that the arguments are a connection's, as ours are.
            connection_class=self.endpoints[0].connection_class,
            **{key: arguments[key] for key in arguments.keys() - {"host", "port"}},
        )
        by_tag = {}
        with closing(cluster):
            for tag in (b"{%d}" % number for number in range(TAGS)):
                with suppress(exceptions.SlotNotCoveredError):
                    node = cluster.get_node_from_slot(key_slot(tag))
                    by_tag[tag] = self._server(node.host, node.port, REDIRECTS)
            self._known = [(n.host, n.port) for n in cluster.nodes_cache.values()]
        self._by_tag = by_tag

    def _primary_for(self, command: Command) -> RedisServer | None:
        return self._by_tag.get(tag_of(command))

    def route(self, commands: Sequence[Command]) -> RedisServer | None:
        return self._primary_for(commands[0]) if len(commands) == 1 else None

    def primaries(self, io_timeout: float) -> list[RedisServer]:
        if (problem := self._refresh(io_timeout)) or not self._by_tag:
            raise _no_primary(problem)
        return list(dict.fromkeys(self._by_tag.values()))

    def watch(self, *, failed: bool = False) -> None:
        if failed:  # Otherwise, a replaced primary answers MOVED or CLUSTERDOWN.
            self._refresh(0)

    def call(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        deadline = monotonic() + io_timeout
        if not self._by_tag:
            self.primaries(io_timeout)
        replies: dict[Command, Any] = {}
        pending = commands
        gaps = backoff(0.002, 0.1)
        while True:
            replies |= self._call_shards(pending, deadline, io_timeout)
            pending = [c for c in pending if isinstance(replies[c], REDIRECTS)]
            if not pending:
                return [replies[command] for command in commands]
            if monotonic() > deadline:
                refusal = replies[pending[0]]
                raise TimeoutError(f"a slot is still being moved ({refusal})")
            time.sleep(next(gaps))

    def _call_shards(
        self, commands: Sequence[Command], deadline: float, io_timeout: float
    ) -> dict[Command, Any]:
        """Send each command to its primary, and follow any redirect once."""
        shards = defaultdict(list)
        for command in commands:
            shards[self._primary_for(command)].append(command)
        replies = {}
        outage = None
        for batch in shards.values():
            try:
                answers = super().call(batch, _time_left(deadline, io_timeout))
                for command, reply in zip(batch, answers, strict=True):
                    left = _time_left(deadline, io_timeout)
                    replies[command] = self._follow(command, reply, left)
            except OSError as error:
                outage = error  # The other shards still get their releases.
        if outage:
            raise outage
        return replies

    def _follow(self, command: Command, reply: Any, io_timeout: float) -> Any:
        if not isinstance(reply, exceptions.AskError):
            return reply
        # An empty host means "the one that you reached me at".
        asked = self._primary_for(command) or RedisServer(self.endpoints[0])
        host = reply.host or asked.endpoint.address[0]
        target = self._server(host, reply.port, REDIRECTS)
        if isinstance(reply, exceptions.MovedError):
            self._by_tag[tag_of(command)] = target
        return target.call([pack((b"ASKING",)), command], io_timeout)[1]


Servers = RedisServer | SentinelServers | ClusterServers
