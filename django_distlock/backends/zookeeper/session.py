"""One ZooKeeper session, on whichever server answers, and the settings for it.

Callers never run kazoo's code themselves. They put their requests in a queue, and the
connection's own thread passes them to kazoo. So ``KeyboardInterrupt``, a time limit or
a signal handler can never catch kazoo halfway through a request, or holding a lock.
"""

from __future__ import annotations

import math
import os
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kazoo import exceptions
from kazoo.client import KazooClient
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.protocol.states import KazooState, KeeperState
from kazoo.retry import KazooRetry, RetryFailedError
from kazoo.security import CREATOR_ALL_ACL, OPEN_ACL_UNSAFE

from django_distlock.backends.ordered.servers import (
    SILENT,
    Endpoints,
    PermanentFailure,
    Retry,
    TemporaryFailure,
    read_endpoints,
)
from django_distlock.compat.zookeeper import forget_session, on_login
from django_distlock.conf import BackendConfig
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import disown_socket
from django_distlock.utils.waiting import ready_sockets

PORT = 2181
SCHEMES = {"zk": False, "zookeeper": False, "zks": True, "zookeepers": True}
TLS_FILES = ("ca", "certfile", "keyfile")
OPTION_TYPES: dict[str, tuple[type, ...]] = {
    "auth_data": (list, tuple, set),
    "default_acl": (list, tuple),
    "sasl_options": (dict,),
    "randomize_hosts": (bool,),
    "use_ssl": (bool,),
    "verify_certs": (bool,),
    "check_hostname": (bool,),
    "keyfile_password": (str,),
} | dict.fromkeys(TLS_FILES, (str, os.PathLike))

#: Calls one of the client's ``*_async()`` methods, and returns its result.
KazooCall = Callable[[KazooClient], Any]

#: Outcomes that callers expect, and get as values.
EXPECTED = (
    exceptions.BadVersionError,
    exceptions.NoNodeError,
    exceptions.NodeExistsError,
    exceptions.NotEmptyError,
    exceptions.RolledBackError,
    exceptions.RuntimeInconsistency,
)
TEMPORARY = (
    exceptions.ConnectionLoss,
    exceptions.OperationTimeoutError,
    exceptions.SessionExpiredError,
    exceptions.SessionMovedError,
)


class _Secret(str):
    """kazoo logs each request that it sends, its password too."""

    def __repr__(self) -> str:
        return "'***'"


def read_settings(config: BackendConfig) -> tuple[Endpoints, dict[str, Any]]:
    """Check the settings. Return the servers, and the arguments of kazoo's client."""
    endpoints = read_endpoints(config, PORT, SCHEMES, OPTION_TYPES)
    options = dict(endpoints.options)
    for key, value in options.items():
        types = OPTION_TYPES[key]
        if types == (bool,):
            options[key] = config.flag(key)
        elif not isinstance(value, types):
            raise config.error(f"OPTIONS[{key!r}] must be a {types[0].__name__}.")
    logins = list(options.get("auth_data", ()))
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in logins):
        raise config.error("OPTIONS['auth_data'] must list (scheme, credential) pairs.")
    if endpoints.user:
        logins.append(("digest", f"{endpoints.user}:{endpoints.password}"))
    # ZooKeeper takes any digest, so only an ACL makes a wrong password an error.
    if logins or "sasl_options" in options:
        options.setdefault("default_acl", CREATOR_ALL_ACL)
    options.setdefault("default_acl", OPEN_ACL_UNSAFE)

    has_files = any(key in options for key in TLS_FILES)
    secure = options.setdefault("use_ssl", bool(endpoints.secure) or has_files)
    if endpoints.secure not in (None, secure) or (has_files and not secure):
        raise config.error("LOCATION's scheme and OPTIONS disagree on using TLS.")
    if "certfile" in options:
        options.setdefault("keyfile", options["certfile"])
    elif "keyfile" in options:
        raise config.error("OPTIONS has a keyfile, but no certfile.")
    options.setdefault("check_hostname", options.get("verify_certs", True))
    return endpoints, options | {
        "hosts": list(endpoints.servers),
        "timeout": config.lease,
        "auth_data": {(scheme, _Secret(secret)) for scheme, secret in logins},
    }


@dataclass
class CallBatch:
    """Requests that are sent one after another, without waiting for answers."""

    unsent: deque[KazooCall]
    #: Gets kazoo's result for each request, in order, or None if no server is there.
    answers: queue.SimpleQueue[Any] = field(default_factory=lambda: queue.SimpleQueue())
    sent_on: socket.socket | None = None
    abandoned: bool = False


class ZooKeeperSession(SequentialThreadingHandler):  # type: ignore[misc]
    """A kazoo client that sends callers' requests on its connection's own thread.

    The session is also the client's handler, kazoo's public way to say how it starts
    threads, connects and waits. That is where requests are passed in.

    It is over once it expires, or has had no server for a whole lease. A restarted
    server revives sessions, so one that went on trying would keep nodes alive whose
    owners had long given them up.
    """

    def __init__(
        self, name: str, options: dict[str, Any], io_timeout: float, per_server: float
    ) -> None:
        super().__init__()
        self.over = False
        #: The session timeout, in seconds: as asked for, then as granted.
        self.lease: float = options["timeout"]
        #: The key, without its number, of each node that the session may own, and
        #: ``last_zxid`` from just before the node was asked for.
        self.nodes: dict[str, int] = {}
        self._name = name
        self._io_timeout = io_timeout
        self._timeout_per_server = per_server
        self._batches: deque[CallBatch] = deque()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._thread: threading.Thread | None = None
        self._socket: socket.socket | None = None
        #: Since when there has been no server; infinite while we are logged in.
        self._disconnected_at = monotonic()
        #: Whether any server took our connection in this round over all servers.
        self._reached_a_server = False
        #: Why the last try to connect failed, and why no later one can succeed.
        self._problem = "no server could be found"
        self._fatal_problem = ""
        rounds = KazooRetry(-1, delay=0.02, max_delay=0.07, sleep_func=self.sleep_func)
        self._client = KazooClient(handler=self, connection_retry=rounds, **options)
        self._client.add_listener(self._on_state)
        on_login(self._client, self._on_login)

    # On callers' threads

    def open(self) -> None:
        try:
            self._client.start_async()
        except BaseException:
            self.over = True
            raise

    @property
    def last_zxid(self) -> int:
        """The number of the newest write that a server's answer has shown."""
        return int(self._client.last_zxid)

    @property
    def trusted_seconds(self) -> float:
        """For how long after an answered write the session is sure to live."""
        if not self.last_zxid >> 32:  # No epoch, so a server on its own.
            return self.lease
        # A follower tells the leader of our requests only now and then. If it is cut
        # off first, the timeout runs from our last ping, up to a third of it earlier.
        return self.lease * 2 / 3

    def run(self, calls: Sequence[KazooCall], retry: Retry) -> list[Any]:
        """Make requests, and return for each its result or an ``EXPECTED`` error."""
        if threading.current_thread() is self._thread:  # A __del__ can run anywhere.
            raise PermanentFailure("it was called on its own connection's thread")
        batch = CallBatch(deque(calls))
        self._batches.append(batch)
        with suppress(OSError):  # It has been woken already, or has ended.
            self._wake_writer.send(b"\0")
        try:
            return [self._next_answer(batch, retry) for _ in calls]
        finally:
            batch.abandoned = True

    def _next_answer(self, batch: CallBatch, retry: Retry) -> Any:
        seconds = min(retry.remaining(), self._timeout_per_server)
        try:
            answer = batch.answers.get(block=not self.over, timeout=seconds)
        except queue.Empty:
            if self.over:
                raise self._failure(retry) from None
            # kazoo would stay, since it takes its own requests for signs of life.
            if connection := batch.sent_on:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            raise TemporaryFailure(SILENT) from None
        if answer is None:
            raise self._failure(retry)
        result = answer.exception or answer.value
        parts = result if isinstance(result, list) else [result]
        for part in parts:
            if isinstance(part, Exception) and not isinstance(part, EXPECTED):
                raise _explain(part)
        return result

    def _failure(self, retry: Retry) -> Exception:
        # The first round that failed may have begun before the server came back.
        retry.unreachable += 1
        if self._fatal_problem or retry.unreachable > 2:
            return PermanentFailure(self._fatal_problem or self._problem)
        return TemporaryFailure(self._problem)

    def end(self) -> None:
        """Close the session, which removes its nodes, and wait for its thread."""
        self.over = True
        if threading.current_thread() is not self._thread:
            self._client.stop()
            self._client.close()
            self._wake_reader.close()
            self._wake_writer.close()

    def disown(self) -> None:
        if self._socket and self._socket.fileno() >= 0:
            disown_socket(self._socket.fileno())

    # The handler's interface, which kazoo calls. The rest runs on kazoo's thread.

    def start(self) -> None:
        """Start no worker threads: passing each answer through one would be slow."""

    def dispatch_callback(self, callback: Any) -> None:
        callback.func(*callback.args)

    def spawn(self, connection_loop: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                connection_loop()
            except (exceptions.KazooException, OSError, ValueError) as error:
                self._fatal_problem = str(_explain(error))
            finally:
                self.over = True
                self._fail_batches()

        self._thread = threading.Thread(target=run, name=self._name, daemon=True)
        self._thread.start()
        return self._thread

    def create_connection(self, **options: Any) -> Any:
        if self._check_over():
            raise OSError("the session was given up")
        options["timeout"] = self._timeout_per_server
        try:
            self._socket = super().create_connection(**options)
        except OSError as error:
            self._problem = str(error) or SILENT
            raise
        self._reached_a_server = True
        return self._socket

    def sleep_func(self, seconds: float) -> None:
        """Pause between two rounds over all servers, or end the connection loop."""
        if self._check_over():
            raise RetryFailedError
        if not self._reached_a_server:
            self._fail_batches()
        self._reached_a_server = False
        time.sleep(seconds)

    def select(
        self, readers: list[Any], writers: list[Any], errors: object, seconds: float
    ) -> tuple[list[Any], list[Any], list[Any]]:
        """Wait for kazoo's sockets, and meanwhile give it the callers' requests."""
        # Logging in or out, kazoo would wait for a silent server for many seconds.
        in_a_hurry = self.over or self._disconnected_at < math.inf
        if in_a_hurry:
            seconds = self._timeout_per_server
        deadline = monotonic() + seconds
        wakers = []
        # Only between two messages does it also listen for new requests.
        if len(readers) > 1 and not in_a_hurry:
            wakers = [self._wake_reader]
        while True:
            # kazoo sends one request each time that this returns, so it gets only one.
            # With a backlog of a few hundred, it would block this thread for ever.
            if wakers and self._send_next():
                wakers = []
            ready = _poll(readers + wakers, writers, deadline - monotonic())
            if self._wake_reader not in ready:
                break
            self._wake_reader.recv(4096)
        if in_a_hurry and not ready:
            raise exceptions.ConnectionDropped(SILENT)
        if readers:
            return ready, [], []
        return [], ready, []

    def _send_next(self) -> bool:
        """Give kazoo the next request, and return whether there was one."""
        while self._batches:
            batch = self._batches[0]
            if batch.unsent and not batch.abandoned:
                batch.sent_on = self._socket
                batch.unsent.popleft()(self._client).rawlink(batch.answers.put)
                return True
            self._batches.popleft()
        return False

    def _fail_batches(self) -> None:
        while self._batches:
            self._batches.popleft().answers.put(None)

    def _check_over(self) -> bool:
        if monotonic() - self._disconnected_at > max(self.lease, self._io_timeout):
            self.over = True
        return self.over

    def _on_login(self, lease: float) -> None:
        self.lease = lease
        self._disconnected_at = math.inf
        self._problem = "the connection was lost"

    def _on_state(self, state: str) -> None:
        if self._client.client_state == KeeperState.AUTH_FAILED:
            self._fatal_problem = "authentication failed"
        if state != KazooState.CONNECTED:
            self._disconnected_at = min(self._disconnected_at, monotonic())
            self._fail_batches()  # Or the rest of one could follow on a new connection.
            # Copies of one memory snapshot wake with one session and a dead connection.
            # If they all resumed it, the first to exit would end the others' locks.
            if all(zxid == self.last_zxid for zxid in self.nodes.copy().values()):
                forget_session(self._client)
        if state == KazooState.LOST:
            self.over = True


def _poll(readers: list[Any], writers: list[Any], seconds: float) -> list[Any]:
    for each in readers:
        # A TLS record with several replies leaves the later ones in a buffer.
        if hasattr(each, "pending") and each.pending():
            return [each]
    reading = [each.fileno() for each in readers]
    ready = ready_sockets(reading, seconds, [each.fileno() for each in writers])
    return [each for each in readers + writers if each.fileno() in ready]


def _explain(error: Exception) -> Exception:
    if isinstance(error, TEMPORARY):
        return TemporaryFailure("the connection was lost")
    if isinstance(error, exceptions.NoAuthError):
        return PermanentFailure("access was denied; the user or the password is wrong")
    return PermanentFailure(f"{type(error).__name__} {error}")
