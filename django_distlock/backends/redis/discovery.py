"""Sentinel and Cluster: servers whose primaries change, and have to be asked for.

redis-py does the asking, and the commands then go over our own connections. It asks on
a thread of its own, where no caller's interrupt or signal handler can meet its
mutexes, and where the caller can stop waiting for it at any time.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, Protocol

import redis
from redis.cluster import ClusterNode, NodesManager
from redis.crc import key_slot
from redis.exceptions import RedisClusterException, SlotNotCoveredError

from django_distlock.backends.redis.connection import (
    REDIRECTS,
    Address,
    Endpoint,
    ErrorReply,
    RedisServer,
)
from django_distlock.backends.redis.script import PING, TAGS, Command, pack, tag_of
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import backoff

#: Seconds after which a silent sentinel or node is passed over for the next.
DISCOVERY_TIMEOUT = 0.3
#: Seconds between questions to a sentinel while locks are in use.
WATCH_EVERY = 1.0


class Servers(Protocol):
    """One server, or several that share the keys. Whatever fails is an ``OSError``."""

    #: Where it was configured to be.
    endpoints: list[Endpoint]

    def call(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        """Send commands that are safe to repeat, and return their replies."""

    def route(self, commands: Sequence[Command]) -> RedisServer | None:
        """Return the one server that these commands are for, if that is known."""

    def primaries(self, io_timeout: float) -> list[RedisServer]: ...

    def watch(self, *, failed: bool = False) -> None:
        """Look for a new primary in the background, if one is due or has failed."""

    def close_idle(self, keep: int = 0) -> None: ...

    def disown(self) -> None: ...


def _time_left(deadline: float, io_timeout: float) -> float:
    """Return the time for one more step, which a silent server must not have eaten."""
    return max(deadline - monotonic(), io_timeout / 8)


def _no_primary(problem: str) -> OSError:
    problem = problem or "no server has the lock's slot"
    return ConnectionError(f"no primary was found ({problem})")


class DiscoveredServers(ABC):
    """What Sentinel and Cluster have in common."""

    def __init__(self, template: Endpoint, expected: tuple[str, ...] = ()) -> None:
        #: The password, database and TLS settings of every data server.
        self._template = template
        self._expected = expected
        self._servers: dict[Address, RedisServer] = {}
        self._discovery: threading.Thread | None = None
        #: Why the last discovery failed, if it did.
        self._problem = ""

    @abstractmethod
    def _discover(self) -> None:
        """Have redis-py find the primaries, and note them."""

    @abstractmethod
    def _primary_for(self, command: Command) -> RedisServer | None: ...

    def _server(self, host: str, port: int) -> RedisServer:
        if known := self._servers.get((host, port)):
            return known
        endpoint = self._template.having({"host": host, "port": port})
        new = RedisServer(endpoint, self._expected)
        return self._servers.setdefault((host, port), new)

    def _refresh(self, seconds: float) -> str:
        """Start a discovery unless one is under way, and wait a while for it.

        Return what went wrong, if anything did.
        """

        def discover() -> None:
            try:
                self._discover()
                self._problem = ""
            except (OSError, redis.RedisError, RedisClusterException) as error:
                self._problem = self._template.without_password(str(error))

        thread = self._discovery
        if not (thread and thread.is_alive()):
            thread = threading.Thread(target=discover, name="distlock-redis-discovery")
            thread.daemon = True
            thread.start()
            self._discovery = thread
        thread.join(seconds)
        return "timed out" if thread.is_alive() else self._problem

    def _call_primary(
        self, commands: Sequence[Command], io_timeout: float
    ) -> list[Any]:
        """Call the commands' primary and, if that fails, any successor."""
        deadline = monotonic() + io_timeout
        if (server := self._primary_for(commands[0])) is None:
            problem = self._refresh(io_timeout)
            if (server := self._primary_for(commands[0])) is None:
                raise _no_primary(problem)
            io_timeout = _time_left(deadline, io_timeout)
        try:
            return server.call(commands, io_timeout)
        except OSError:
            self._refresh(_time_left(deadline, io_timeout))
            if (
                successor := self._primary_for(commands[0])
            ) is None or successor is server:
                raise
        server.close_idle()
        return successor.call(commands, _time_left(deadline, io_timeout))

    def close_idle(self, keep: int = 0) -> None:
        for server in self._servers.copy().values():
            server.close_idle(keep)

    def disown(self) -> None:
        for server in self._servers.values():
            server.disown()


class _SentinelClient(redis.Redis):
    """A client of one sentinel. redis-py puts its ``repr()`` into error messages."""

    def __init__(self, endpoint: Endpoint) -> None:
        pool = redis.ConnectionPool(
            connection_class=endpoint.connection_class,
            **endpoint.arguments(DISCOVERY_TIMEOUT),
        )
        super().__init__(connection_pool=pool)
        self.endpoint = endpoint

    def __repr__(self) -> str:
        return "{}:{}".format(*self.endpoint.address)


class SentinelServers(DiscoveredServers):
    """One primary, whose address the sentinels know."""

    def __init__(
        self, service: str, template: Endpoint, sentinels: list[Endpoint]
    ) -> None:
        super().__init__(template)
        self.endpoints = [template]
        self._service = service
        self._clients = [_SentinelClient(sentinel) for sentinel in sentinels]
        self._sentinel: Any = redis.Sentinel([])
        self._sentinel.sentinels = list(self._clients)
        self._primary: RedisServer | None = None
        self._next_watch = 0.0
        #: True after a rest, during which the primary may have been replaced.
        self._stale = False

    def __str__(self) -> str:
        addresses = ", ".join(map(repr, self._clients))
        return f"{self._service}/{self._template.db} through Sentinel at {addresses}"

    def _discover(self) -> None:
        try:
            host, port = self._sentinel.discover_master(self._service)
        except redis.RedisError as error:
            reason = str(error)
            for client in self._clients:
                reason = client.endpoint.without_password(reason)
            raise ConnectionError(reason) from None
        self._primary = self._server(host, port)

    def call(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        if self._stale:
            self._refresh(io_timeout / 8)
            self._stale = False
        return self._call_primary(commands, io_timeout)

    def _primary_for(self, command: Command) -> RedisServer | None:
        return self._primary

    def route(self, commands: Sequence[Command]) -> RedisServer | None:
        return None if self._stale else self._primary

    def primaries(self, io_timeout: float) -> list[RedisServer]:
        self.call([PING], io_timeout)
        return [self._primary] if self._primary else []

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
        super().__init__(seeds[0], REDIRECTS)
        self.endpoints = seeds
        #: The nodes that the last discovery found, which outlive the seeds.
        self._known: list[Address] = []
        self._by_tag: dict[bytes, RedisServer] = {}

    def __str__(self) -> str:
        return f"the cluster at {', '.join(map(str, self.endpoints))}"

    def _discover(self) -> None:
        addresses = dict.fromkeys([*self._known, *(s.address for s in self.endpoints)])
        cluster = NodesManager(
            [ClusterNode(*address) for address in addresses],  # type: ignore[no-untyped-call]
            from_url=True,  # So that the arguments are a connection's, as ours are.
            connection_class=self._template.connection_class,
            **{
                name: value
                for name, value in self._template.arguments(DISCOVERY_TIMEOUT).items()
                if name not in {"host", "port"}
            },
        )
        by_tag = {}
        with closing(cluster):
            for tag in (b"{%d}" % number for number in range(TAGS)):
                with suppress(SlotNotCoveredError):
                    node = cluster.get_node_from_slot(key_slot(tag))
                    by_tag[tag] = self._server(node.host, node.port)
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
        deadline, gaps = monotonic() + io_timeout, backoff(0.002, 0.1)
        if not self._by_tag:
            self.primaries(io_timeout)
        replies: list[Any] = [None] * len(commands)
        pending = list(range(len(commands)))
        while True:
            shards, outage = defaultdict(list), None
            for index in pending:
                shards[self._primary_for(commands[index])].append(index)
            for indexes in shards.values():
                batch = [commands[index] for index in indexes]
                try:
                    answers = self._call_shard(batch, _time_left(deadline, io_timeout))
                except OSError as error:
                    outage = error  # The other shards still get their releases.
                    continue
                for index, answer in zip(indexes, answers, strict=True):
                    replies[index] = answer
            if outage:
                raise outage
            pending = [i for i in pending if isinstance(replies[i], ErrorReply)]
            if not pending:
                return replies
            if monotonic() > deadline:
                refusal = replies[pending[0]].text
                raise TimeoutError(f"a slot is still being moved ({refusal})")
            time.sleep(next(gaps))

    def _call_shard(self, commands: list[Command], io_timeout: float) -> list[Any]:
        """Return the replies, with an ``ErrorReply`` for each to be sent again."""
        deadline = monotonic() + io_timeout
        replies = self._call_primary(commands, io_timeout)
        for index, (command, reply) in enumerate(zip(commands, replies, strict=True)):
            if not isinstance(reply, ErrorReply) or "TRYAGAIN" in reply.text:
                continue
            kind, _, address = reply.text.split()
            host, _, port = address.rpartition(":")
            # An empty host means "the one that you reached me at".
            asked = self._primary_for(command)
            host = host or (asked.endpoint if asked else self._template).address[0]
            target = self._server(host, int(port))
            if kind == "ASK":
                left = _time_left(deadline, io_timeout)
                replies[index] = target.call([pack((b"ASKING",)), command], left)[1]
            else:
                self._by_tag[tag_of(command)] = target
        return replies
