"""Connections to one Redis server, and the pool of them that threads share.

Commands go through redis-py's ``Connection``, but not through its client or its pool.
The client repeats a command without saying so, and the pool has a mutex that an
interrupt could leave locked. Whatever fails here is an ``OSError``.
"""

from __future__ import annotations

import re
import ssl
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.exceptions import MovedError
from redis.retry import Retry
from redis.sentinel import SentinelManagedConnection, SentinelManagedSSLConnection

from django_distlock.backends.redis.script import LOAD, Command, after_repeat, pack
from django_distlock.compat.redis import ClusterParser, socket_of
from django_distlock.utils.pool import Pool
from django_distlock.utils.process import disown_socket

#: Connections to a server for commands, however many threads there are.
POOL_SIZE = 16

#: What ties a connection to the redis-py pool that its settings came from.
_POOL_BOUND = ("maint_notifications", "orig_", "connection_pool", "himport_")
_WITHOUT_POOL: dict[type[Any], type[Any]] = {
    SentinelManagedConnection: redis.Connection,
    SentinelManagedSSLConnection: redis.SSLConnection,
}
_THIS_HOST = {"127.0.0.1": "localhost", "::1": "localhost"}
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
#: A whole TLS record fits. What TLS kept back would not make the socket ready.
_READ_SIZE = 16384

ErrorTypes = tuple[type[redis.ResponseError], ...]
T = TypeVar("T")


@dataclass(frozen=True)
class Endpoint:
    """A redis-py connection class and its arguments. It prints without secrets."""

    connection_class: type[Any]
    options: dict[str, Any] = field(repr=False)

    @classmethod
    def of_pool(cls, pool: redis.ConnectionPool) -> Endpoint:
        kind = _WITHOUT_POOL.get(pool.connection_class, pool.connection_class)
        given = pool.connection_kwargs
        options = {key: given[key] for key in given if not key.startswith(_POOL_BOUND)}
        return cls(kind, options)

    def having(self, options: dict[str, Any]) -> Endpoint:
        return replace(self, options=self.options | options)

    def arguments(self, io_timeout: float) -> dict[str, Any]:
        """Return the options for a connection that is prompt and never retries."""
        return self.options | {
            "protocol": 2,
            "decode_responses": False,
            "parser_class": ClusterParser,
            "socket_timeout": io_timeout,
            "socket_connect_timeout": io_timeout,
            "retry": Retry(NoBackoff(), 0),
            "health_check_interval": 0,
        }

    def without_password(self, message: str) -> str:
        """A server that does not know AUTH quotes the arguments in its error."""
        if secret := self.options.get("password"):
            return message.replace(f"'{secret}'", "'***'")
        return message

    @property
    def address(self) -> tuple[str, int]:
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
        if ":" in host:
            host = f"[{host}]"
        if issubclass(self.connection_class, redis.SSLConnection):
            return f"rediss://{host}:{port}/{self.db}"
        return f"redis://{host}:{port}/{self.db}"


class ErrorReply(OSError):
    """The server answered a command with an error."""


class Disconnected(Exception):
    """The connection broke, perhaps after the server had run the commands.

    It is no ``OSError``, so that the pool leaves the second try to ``RedisServer``.
    """

    def __init__(self, run_id: bytes | None, cause: BaseException) -> None:
        super().__init__(str(cause))
        self.run_id = run_id


def _explain(error: redis.ResponseError) -> str:
    if isinstance(error, MovedError):
        return 'this is a Redis Cluster, which needs OPTIONS {"CLUSTER": True}'
    if str(error) == "syntax error":
        return "locks need Redis 7.0 or later, for SET with NX and GET (syntax error)"
    return str(error)


def info_field(info: bytes, name: bytes) -> bytes | None:
    """Return one value from the reply to INFO."""
    found = re.search(b"^%b:(.*)\r$" % name, info, re.MULTILINE)
    return found[1] if found else None


class RedisConnection:
    """A redis-py connection. After an exception, replies may be due: close it."""

    #: Tells this run of the server from any other, unless INFO is forbidden.
    run_id: bytes | None = None
    #: The error replies that ``ask()`` returns rather than raises.
    expected: ErrorTypes = ()

    def __init__(self, endpoint: Endpoint, io_timeout: float) -> None:
        self._redis = endpoint.connection_class(**endpoint.arguments(io_timeout))
        try:
            self._redis.connect()
        except redis.TimeoutError as error:
            raise TimeoutError(str(error)) from None
        except redis.RedisError as error:
            raise ConnectionError(endpoint.without_password(str(error))) from None
        self.socket = socket_of(self._redis)
        self.fd = self.socket.fileno()

    def ask(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        """Send commands in one write, and wait for their replies."""
        if self.socket.gettimeout() != io_timeout:
            self.socket.settimeout(io_timeout)
        replies = []
        try:
            self._redis.send_packed_command([b"".join(commands)], check_health=False)
            for _ in commands:
                try:
                    replies.append(self._redis.read_response())
                except self.expected as error:
                    replies.append(error)
        except redis.ResponseError as error:
            raise ErrorReply(_explain(error)) from None
        except redis.TimeoutError:
            raise TimeoutError("timed out") from None
        except redis.RedisError as error:
            raise Disconnected(self.run_id, error) from None
        return replies

    def messages(self) -> Iterator[bytes]:
        """Yield what has been published on its channel, without waiting for more."""
        try:
            while self._redis.can_read():
                # Once disconnected, redis-py would reconnect without the subscription.
                yield self._redis.read_response(disconnect_on_error=False)[-1]
        except redis.RedisError as error:
            raise ConnectionError(str(error)) from None

    def close(self) -> None:
        self._redis.disconnect()

    def disown(self) -> None:
        if self.socket.fileno() >= 0:
            disown_socket(self.fd)


class Pipeline(Generic[T]):
    """A connection's socket, for those who cannot block: event loops and Redlock.

    Redis answers in order, so each reply belongs to the oldest request that lacks one.
    """

    def __init__(self, connection: RedisConnection) -> None:
        connection.socket.setblocking(False)
        self.connection = connection
        #: What stands for each unanswered request, and how many replies it gets.
        self.pending: deque[tuple[T, int]] = deque()
        #: What the socket has not taken yet. Call ``flush()`` once it is writable.
        self.unsent = b""
        self._reader: Any = hiredis.Reader(ConnectionError, ErrorReply)
        self._replies: list[Any] = []

    def send(self, request: T, commands: Sequence[Command]) -> None:
        self.pending.append((request, len(commands)))
        self.unsent += b"".join(commands)
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                sent = self.connection.socket.send(self.unsent)
                self.unsent = self.unsent[sent:]
        except _WOULD_BLOCK:
            pass

    def receive(self) -> Iterator[tuple[T, list[Any]]]:
        """Yield the requests that are now answered in full, with their replies.

        Each stays pending until it has been dealt with, so an error cannot lose it.
        """
        try:
            data = self.connection.socket.recv(_READ_SIZE)
        except _WOULD_BLOCK:
            return
        if not data:
            raise ConnectionResetError("the server closed the connection")
        self._reader.feed(data)
        while (reply := self._reader.gets()) is not False:
            if not self.pending:
                raise ConnectionError(f"the server said, unasked: {reply}")
            self._replies.append(reply)
            request, count = self.pending[0]
            if len(self._replies) == count:
                yield request, self._replies
                self.pending.popleft()
                self._replies = []


class RedisServer:
    """One server, and a pool of connections to it."""

    def __init__(self, endpoint: Endpoint, expected: ErrorTypes = ()) -> None:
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
        # If the server forgets the script, a call fails and is tried on a new one.
        connection.ask([LOAD], io_timeout)
        with suppress(ErrorReply):  # An ACL may forbid it.
            (info,) = connection.ask([pack((b"INFO", b"server"))], io_timeout)
            connection.run_id = info_field(info, b"run_id")
        connection.expected = self._expected
        self.run_id = connection.run_id
        return connection

    def call(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        """Send commands that are safe to repeat, and return their replies."""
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
        if run_id and run_id == self.run_id:
            return after_repeat(commands, replies)
        return replies

    def route(self, commands: Sequence[Command]) -> RedisServer | None:
        """Return the one server that these commands are for, if that is known."""
        return self

    def primaries(self, io_timeout: float) -> list[RedisServer]:
        return [self]

    def watch(self, *, failed: bool = False) -> None:
        """Look for a new primary in the background. One server has none."""

    def close_idle(self, keep: int = 0) -> None:
        self.pool.close_idle(keep)

    def disown(self) -> None:
        self.pool.disown()
