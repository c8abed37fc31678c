"""Connections to one Redis server, and the pool of them that threads share.

redis-py opens a connection, with all that it knows of TLS and passwords. After that
only hiredis stands between us and the socket. That halves the cost of a command, and
keeps a cache's serializers, retries and timeouts out of it.
"""

from __future__ import annotations

import re
import ssl
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import SentinelManagedConnection

from django_distlock.backends.redis.script import SOURCE, Command, after_repeat, pack
from django_distlock.compat.redis import socket_of
from django_distlock.utils.pool import Pool
from django_distlock.utils.process import disown_socket

#: Connections to a server for commands, however many threads there are.
POOL_SIZE = 16
#: How a Cluster says "not here" and "not now".
REDIRECTS = ("MOVED ", "ASK ", "TRYAGAIN ")

_HINTS = {
    "ERR syntax error": "locks need Redis 7.0 or later, for SET with NX and GET",
    "MOVED ": 'this is a Redis Cluster, which needs OPTIONS {"CLUSTER": True}',
}
#: What ties a connection to the redis-py pool that its settings came from.
_POOL_BOUND = ("maint_notifications", "orig_", "connection_pool", "himport_")
_THIS_HOST = {"127.0.0.1": "localhost", "::1": "localhost"}
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_GREETING = [pack((b"INFO", b"server")), pack((b"SCRIPT", b"LOAD", SOURCE))]
#: What hiredis gives for a reply that has not all arrived.
_INCOMPLETE = object()

Address = tuple[str, int]
T = TypeVar("T")


@dataclass(frozen=True)
class Endpoint:
    """A redis-py connection class and its arguments. It prints without secrets."""

    connection_class: type[Any]
    options: dict[str, Any] = field(repr=False)

    @classmethod
    def of_pool(cls, pool: redis.ConnectionPool) -> Endpoint:
        kind: type[Any] = pool.connection_class
        if issubclass(kind, SentinelManagedConnection):
            secure = issubclass(kind, redis.SSLConnection)
            kind = redis.SSLConnection if secure else redis.Connection
        given = pool.connection_kwargs
        options = {key: given[key] for key in given if not key.startswith(_POOL_BOUND)}
        return cls(kind, options)

    def having(self, options: dict[str, Any]) -> Endpoint:
        return replace(self, options=self.options | options)

    def arguments(self, io_timeout: float) -> dict[str, Any]:
        """Return the options for a connection that is prompt and never retries."""
        return self.options | {
            "protocol": 2,
            "socket_timeout": io_timeout,
            "socket_connect_timeout": io_timeout,
            "retry": Retry(NoBackoff(), 0),
            "health_check_interval": 0,
        }

    def without_password(self, message: str) -> str:
        """A server that does not know AUTH quotes the arguments in its error."""
        secret = self.options.get("password")
        return message.replace(f"'{secret}'", "'***'") if secret else message

    @property
    def address(self) -> Address:
        host = self.options.get("host", "localhost")
        return host, int(self.options.get("port", 6379))

    @property
    def db(self) -> int:
        return int(self.options.get("db") or 0)

    @property
    def server(self) -> object:
        """Equal for endpoints that plainly lead to the same server."""
        host, port = self.address
        return self.options.get("path") or (_THIS_HOST.get(host, host.lower()), port)

    def __str__(self) -> str:
        if "path" in self.options:
            return f"unix://{self.options['path']}?db={self.db}"
        host, port = self.address
        secure = issubclass(self.connection_class, redis.SSLConnection)
        host = f"[{host}]" if ":" in host else host
        return f"{'rediss' if secure else 'redis'}://{host}:{port}/{self.db}"


class ErrorReply(OSError):
    """The server answered a command with an error."""

    @property
    def text(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        for start, hint in _HINTS.items():
            if self.text.startswith(start):
                return f"{hint} ({self.text})"
        return self.text


class Disconnected(Exception):
    """The connection broke, perhaps after the server had run the commands.

    It is no ``OSError``, so that the pool leaves the second try to the caller.
    """

    def __init__(self, run_id: bytes | None, cause: BaseException) -> None:
        super().__init__(str(cause))
        self.run_id = run_id


def info_field(info: object, name: bytes) -> bytes | None:
    """Return one value from the reply to INFO, which may be an error."""
    pattern = b"^%b:(.*)\r$" % name
    found = isinstance(info, bytes) and re.search(pattern, info, re.MULTILINE)
    return found[1] if found else None


class RedisConnection:
    """One socket. After any exception it is of no more use, as replies may be due."""

    #: Tells this run of the server from any other, unless INFO is forbidden.
    run_id: bytes | None = None
    #: The starts of the error replies that ``ask()`` returns rather than raises.
    _expected: tuple[str, ...] = ()

    def __init__(self, endpoint: Endpoint, io_timeout: float) -> None:
        self._connection = endpoint.connection_class(**endpoint.arguments(io_timeout))
        try:
            self._connection.connect()
        except redis.RedisError as error:
            late = isinstance(error, redis.TimeoutError)
            kind = TimeoutError if late else ConnectionError
            raise kind(endpoint.without_password(str(error))) from None
        self._socket = socket_of(self._connection)
        # Its stubs lack the bytearray that feed() takes.
        self._reader: Any = hiredis.Reader(
            protocolError=ConnectionError,
            replyError=ErrorReply,
            notEnoughData=_INCOMPLETE,
        )
        # A whole TLS record fits. What TLS kept back would not make the socket ready.
        self._buffer = bytearray(16384)
        self._io_timeout = io_timeout
        self.fd = self._socket.fileno()

    def load_script(self, expected: tuple[str, ...]) -> None:
        """A server that forgets it fails a call, which leads to a new connection."""
        self._expected = ("",)  # Any error, since INFO may be forbidden.
        info, loaded = self.ask(_GREETING, self._io_timeout)
        if isinstance(loaded, ErrorReply):
            self.close()
            raise loaded
        self.run_id, self._expected = info_field(info, b"run_id"), expected

    def set_timeout(self, seconds: float) -> None:
        """With 0, the connection never blocks."""
        self._socket.settimeout(seconds)
        self._io_timeout = seconds

    def ask(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        """Send commands in one write, and wait for their replies."""
        if io_timeout != self._io_timeout:
            self.set_timeout(io_timeout)
        try:
            self._socket.sendall(b"".join(commands))
            replies = self._receive()
            while len(replies) < len(commands):
                replies += self._receive()
            for reply in replies:
                failed = type(reply) is ErrorReply
                if failed and not reply.text.startswith(self._expected):
                    raise reply
        except BaseException as error:
            self.close()
            answered_or_silent = isinstance(error, ErrorReply | TimeoutError)
            if isinstance(error, OSError) and not answered_or_silent:
                raise Disconnected(self.run_id, error) from error
            raise
        return replies

    def _receive(self) -> list[Any]:
        """Read from the socket once, and return the replies that this completes."""
        if not (size := self._socket.recv_into(self._buffer)):
            raise ConnectionResetError("the server closed the connection")
        self._reader.feed(self._buffer, 0, size)
        replies = []
        while (reply := self._reader.gets()) is not _INCOMPLETE:
            replies.append(reply)
        return replies

    def write_some(self, data: bytes) -> bytes:
        """Send what the socket takes without blocking, and return the rest."""
        try:
            while data:
                data = data[self._socket.send(data) :]
        except _WOULD_BLOCK:
            pass
        return data

    def read_some(self) -> list[Any]:
        """Return the replies that have arrived, errors too, without blocking."""
        try:
            return self._receive()
        except _WOULD_BLOCK:
            return []

    def close(self) -> None:
        self._connection.disconnect()

    def disown(self) -> None:
        if self._socket.fileno() >= 0:
            disown_socket(self.fd)


class Pipeline(Generic[T]):
    """A connection that never blocks, and may have many requests under way.

    Redis answers in order, so each reply belongs to the oldest request that lacks one.
    """

    def __init__(self, connection: RedisConnection) -> None:
        connection.set_timeout(0)
        self.connection = connection
        #: What stands for each unanswered request, and how many replies it gets.
        self.pending: deque[tuple[T, int]] = deque()
        #: What the socket has not taken yet. Call ``flush()`` once it is writable.
        self.unsent = b""
        self._replies: list[Any] = []

    def send(self, request: T, commands: Sequence[Command]) -> None:
        self.pending.append((request, len(commands)))
        self.unsent = self.connection.write_some(self.unsent + b"".join(commands))

    def flush(self) -> None:
        self.unsent = self.connection.write_some(self.unsent)

    def receive(self) -> Iterator[tuple[T, list[Any]]]:
        """Yield the requests that are now answered in full, with their replies.

        Each stays pending until it has been dealt with, so an error cannot lose it.
        """
        for reply in self.connection.read_some():
            if not self.pending:
                raise ConnectionError(f"the server said, unasked: {reply}")
            self._replies.append(reply)
            request, count = self.pending[0]
            if len(self._replies) == count:
                yield request, self._replies
                self.pending.popleft()
                self._replies = []


class RedisServer:
    """One server, and a pool of connections to it. Whatever fails is an ``OSError``.

    On its own, it is the simplest case of ``discovery.Servers``.
    """

    def __init__(self, endpoint: Endpoint, expected: tuple[str, ...] = ()) -> None:
        self.endpoint = endpoint
        self.endpoints = [endpoint]
        self.pool = Pool(self.connect, POOL_SIZE)
        #: That of the newest connection.
        self.run_id: bytes | None = None
        self._expected = expected

    def __str__(self) -> str:
        return str(self.endpoint)

    def connect(self, io_timeout: float) -> RedisConnection:
        connection = RedisConnection(self.endpoint, io_timeout)
        connection.load_script(self._expected)
        self.run_id = connection.run_id
        return connection

    def call(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        try:
            return self.pool.use(RedisConnection.ask, commands, io_timeout)
        except Disconnected as first:
            self.close_idle()  # They have probably broken too.
            try:
                replies = self.pool.use(RedisConnection.ask, commands, io_timeout)
            except Disconnected as second:
                raise ConnectionError(str(second)) from None
            return self.repeated(commands, replies, first.run_id)

    def repeated(
        self, commands: Sequence[Command], replies: list[Any], run_id: bytes | None
    ) -> list[Any]:
        """Correct the replies to commands that were first sent to ``run_id``."""
        same_server = run_id and run_id == self.run_id
        return after_repeat(commands, replies) if same_server else replies

    def route(self, commands: Sequence[Command]) -> RedisServer:
        return self

    def primaries(self, io_timeout: float) -> list[RedisServer]:
        return [self]

    def watch(self, *, failed: bool = False) -> None:
        pass

    def close_idle(self, keep: int = 0) -> None:
        self.pool.close_idle(keep)

    def disown(self) -> None:
        self.pool.disown()
