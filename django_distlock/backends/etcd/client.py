"""Requests to an etcd cluster over gRPC: failover, logging in, watches, and forks.

The etcd3 package's own client has no failover, does not log in again, and is not safe
to fork, so only its description of the API is used.
"""

from __future__ import annotations

import queue
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import grpc

from django_distlock.backends.ordered.queues import Watches, number_of
from django_distlock.backends.ordered.servers import (
    SILENT,
    Endpoints,
    PermanentFailure,
    Retry,
    TemporaryFailure,
)
from django_distlock.compat.etcd import AUTHENTICATE, WATCH, EtcdMethod
from django_distlock.utils.clock import monotonic

#: As etcd3 names them, in the order that gRPC takes them.
TLS_FILES = ("ca_cert", "cert_key", "cert_cert")
GRPC_OPTIONS = {
    # Or a forked child would be given its parent's connection.
    "grpc.use_local_subchannel_pool": 1,
    # Before a load balancer can forget the connection without a word.
    "grpc.client_idle_timeout_ms": 50_000,
    # A fixed, large window, which gRPC then need not send pings to measure.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 4 << 20,
    "grpc.enable_retries": 0,
    "grpc.enable_http_proxy": 0,
    "grpc.max_receive_message_length": -1,
}
#: Sent with each request, so that a member without a leader says so at once.
METADATA = (("hasleader", "true"),)
TEMPORARY = {
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
}
STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "name is empty")

T = TypeVar("T")


class LeaseGone(TemporaryFailure):
    """A key was to be tied to a lease that has ended."""


def stored_key(key: str) -> bytes:
    """Return what etcd stores for a claim's key, which is the key less its number."""
    return key.rstrip("0123456789").encode()


class MemberChannel:
    """A gRPC channel to one member. It connects on first use."""

    #: A channel that is never used nor closed. With its last one gRPC shuts down, in
    #: the background, and a fork that meets the shutdown hangs the child or the parent.
    _keeps_grpc_running: grpc.Channel | None = None

    def __init__(self, server: str, endpoints: Endpoints) -> None:
        monkey = sys.modules.get("gevent.monkey")
        if monkey and monkey.is_module_patched("threading"):
            from grpc.experimental.gevent import init_gevent

            init_gevent()  # Or each call would block all greenlets.
        self.server = server
        self.metadata: tuple[tuple[str, str], ...] = METADATA
        self.logged_in = False
        self.closed = False
        self._stubs: dict[EtcdMethod, Any] = {}
        options = list((GRPC_OPTIONS | endpoints.options["grpc_options"]).items())
        paths = [endpoints.options.get(key) for key in TLS_FILES]
        target = f"dns:///{server}"  # A host may well be named "unix".
        if MemberChannel._keeps_grpc_running is None:
            MemberChannel._keeps_grpc_running = grpc.insecure_channel(target)
        if endpoints.secure or any(paths):
            try:
                pems = [Path(path).read_bytes() if path else None for path in paths]
            except OSError as error:
                # Without the path, in case a key itself was given for one.
                problem = f"a TLS file cannot be read: {error.strerror}"
                raise PermanentFailure(problem) from None
            credentials = grpc.ssl_channel_credentials(*pems)
            self._grpc = grpc.secure_channel(target, credentials, options)
        else:
            self._grpc = grpc.insecure_channel(target, options)

    def call(self, method: EtcdMethod, request: Any, seconds: float) -> Any:
        if method not in self._stubs:
            self._stubs[method] = method.bind(self._grpc.unary_unary)
        return self._stubs[method](request, seconds, self.metadata)

    def open_watch(self, requests: Any) -> Any:
        return WATCH.bind(self._grpc.stream_stream)(requests, metadata=self.metadata)

    def log_in(self, user: str, password: str, seconds: float) -> None:
        request = AUTHENTICATE.request(name=user, password=password)
        authenticate = AUTHENTICATE.bind(self._grpc.unary_unary)
        try:
            # Without the old token: etcd refuses even a login that has an expired one.
            login = authenticate(request, seconds, METADATA)
            self.metadata = (*METADATA, ("token", login.token))
        except grpc.RpcError as error:
            # Clients may be given their passwords before the server asks for any.
            if "authentication is not enabled" not in str(error.details()):
                raise
            self.metadata = METADATA
        self.logged_in = True

    def close(self) -> None:
        self.closed = True
        self._grpc.close()


class WatchStream:
    """The one gRPC stream on which a process hears that etcd has deleted a key."""

    def __init__(self, name: str, channel: MemberChannel, watches: Watches) -> None:
        self.over = False
        self.problem = "a watch was not answered in time"
        self._watches = watches
        #: What a thread of gRPC's is to send. None ends it.
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        #: The keys that were asked for, and whom to tell. etcd confirms them in order.
        self._unconfirmed: deque[tuple[str, queue.SimpleQueue[bool]]] = deque()
        #: Keeps those two in the same order.
        self._mutex = threading.Lock()
        #: The key of each confirmed watch, by its id.
        self._keys: dict[int, str] = {}
        self._call = channel.open_watch(iter(self._requests.get, None))
        self.thread = threading.Thread(target=self._listen, name=name, daemon=True)
        self.thread.start()

    def watch(self, keys: Sequence[str], seconds: float) -> bool:
        """Return whether the keys are being watched, from the present revision on.

        Starting from a past one would save a read, but etcd serves such watches
        only ten times a second, and may have compacted the revision away.
        """
        deadline = monotonic() + seconds
        answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        with self._mutex:
            for key in keys:
                self._unconfirmed.append((key, answers))
                create = {"key": stored_key(key), "filters": ["NOPUT"]}
                self._requests.put(WATCH.request(create_request=create))
        try:
            return not self.over and all(
                answers.get(timeout=max(0, deadline - monotonic())) for _ in keys
            )
        except queue.Empty:
            return False

    def report_deleted(self, keys: Collection[str]) -> None:
        """Deal with keys that were gone before their watches began."""
        for watch_id, key in self._keys.copy().items():
            if key in keys:
                self._finish(watch_id, key)

    def cancel(self) -> None:
        self.over = True
        self._call.cancel()

    def _finish(self, watch_id: int, key: str) -> None:
        self._watches.end(key, deleted=True)
        if self._keys.pop(watch_id, None):
            self._requests.put(WATCH.request(cancel_request={"watch_id": watch_id}))

    def _listen(self) -> None:
        try:
            for reply in self._call:
                if (reply.created and reply.canceled) or reply.compact_revision:
                    self.problem = reply.cancel_reason or "a watch was compacted"
                    break
                if reply.created:
                    self._keys[reply.watch_id], answers = self._unconfirmed.popleft()
                    answers.put(True)
                key = self._keys.get(reply.watch_id)
                events = reply.events
                # A member that lags can still report an earlier key with the same id.
                if key and events and events[-1].kv.mod_revision > number_of(key):
                    self._finish(reply.watch_id, key)
        except grpc.RpcError as error:
            self.problem = error.details() or self.problem
        finally:
            self.cancel()
            self._requests.put(None)
            while self._unconfirmed:
                self._unconfirmed.popleft()[1].put(False)
            self._watches.end_all()


class MainThreadProxy:
    """A thread that calls gRPC for the main thread, where signal handlers run.

    Every call takes a lock that all of gRPC's channels share. A ``KeyboardInterrupt``
    or a Celery time limit can leave it locked, and every other thread would then hang,
    even on a new channel.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            job()

    def call(self, function: Callable[[], T], seconds: float) -> T:
        # Not a Future, which has a mutex that an interrupt could leave locked.
        outcomes: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()

        def job() -> None:
            try:
                outcomes.put(function())
            except Exception as error:  # noqa: BLE001 (the main thread raises it)
                outcomes.put(error)

        self._jobs.put(job)
        try:
            outcome = outcomes.get(timeout=seconds)
        except queue.Empty:
            raise TemporaryFailure(SILENT) from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def stop(self, seconds: float) -> None:
        self._jobs.put(None)
        if threading.current_thread() is not self._thread:  # A __del__ runs anywhere.
            self._thread.join(seconds)


class EtcdClient:
    """Talks to one member at a time, and goes on to the next when that one fails."""

    #: True in a child that was forked while one of its parent's threads was in gRPC.
    _forked_unsafely = False

    def __init__(
        self, name: str, endpoints: Endpoints, io_timeout: float, watches: Watches
    ) -> None:
        self.channel: MemberChannel | None = None
        self._name = name
        self._endpoints = endpoints
        self._watches = watches
        self._io_timeout = io_timeout
        self._timeout_per_server = endpoints.timeout_per_server(io_timeout)
        self._next_server = random.SystemRandom().randrange(len(endpoints.servers))
        self._stream: WatchStream | None = None
        self._stream_mutex = threading.RLock()
        self._proxy: MainThreadProxy | None = None
        self._proxy_mutex = threading.RLock()
        #: Held to begin a call, and across a fork.
        self._mutex = threading.RLock()
        #: One item for each call that is inside gRPC, which a fork has to wait for.
        self._calls: set[object] = set()

    def call(self, method: EtcdMethod, request: Any, retry: Retry) -> Any:
        return self._run(
            lambda channel: channel.call(method, request, self._timeout(retry)), retry
        )

    def watch(self, keys: Sequence[str], retry: Retry) -> WatchStream:
        """Return the stream on which the keys are watched from now on."""

        def watch(channel: MemberChannel) -> WatchStream:
            with self._stream_mutex:
                if self._stream is None or self._stream.over:
                    self._stream = WatchStream(self._name, channel, self._watches)
                stream = self._stream
            if not stream.watch(keys, self._timeout(retry)):
                if stream.over:  # Perhaps the token that it began with has expired.
                    channel.logged_in = False
                else:
                    self._leave(channel)
                raise TemporaryFailure(stream.problem)
            return stream

        return self._run(watch, retry)

    def _timeout(self, retry: Retry) -> float:
        return min(retry.remaining(), self._timeout_per_server)

    def _run(self, action: Callable[[MemberChannel], T], retry: Retry) -> T:
        if self._forked_unsafely:
            raise PermanentFailure(
                "this process was forked while gRPC was busy, and cannot use it safely."
                " Hold no lock while workers are forked, or give uWSGI --lazy-apps"
            )
        # Whichever thread comes first starts it. At exit, no thread can be started.
        if not (proxy := self._proxy):
            with self._proxy_mutex:
                proxy = self._proxy or MainThreadProxy(self._name)
                self._proxy = proxy
        if threading.current_thread() is not threading.main_thread():
            return self._run_here(action, retry)
        # The call keeps to its deadline, so the extra second is only a safety net.
        return proxy.call(lambda: self._run_here(action, retry), retry.remaining() + 1)

    def _run_here(self, action: Callable[[MemberChannel], T], retry: Retry) -> T:
        this_call = object()
        channel = None
        endpoints = self._endpoints
        try:
            with self._mutex:
                self._calls.add(this_call)
                if self.channel is None or self.channel.closed:
                    server = endpoints.servers[self._next_server]
                    self.channel = MemberChannel(server, endpoints)
                channel = self.channel
            if endpoints.user and not channel.logged_in:
                channel.log_in(endpoints.user, endpoints.password, self._timeout(retry))
            return action(channel)
        except grpc.RpcError as error:
            raise self._explain(error, cast(MemberChannel, channel), retry) from None
        except (PermanentFailure, TemporaryFailure):
            raise
        except BaseException as error:
            if channel and channel.closed and isinstance(error, ValueError):
                raise TemporaryFailure("the connection was closed") from None
            if channel:  # A gevent timeout, say, has left its call half made.
                channel.close()
            raise
        finally:
            self._calls.discard(this_call)

    def _explain(
        self, error: grpc.RpcError, channel: MemberChannel, retry: Retry
    ) -> Exception:
        code = error.code()
        details = error.details() or code.name
        if "requested lease not found" in details:
            return LeaseGone(details)
        if self._endpoints.user and any(text in details for text in STALE_TOKEN):
            channel.logged_in = False
            return TemporaryFailure(details)
        if "too many requests" in details:
            return TemporaryFailure(details)
        if code not in TEMPORARY:
            return PermanentFailure(details)
        self._leave(channel)
        if code == grpc.StatusCode.UNAVAILABLE and "etcdserver" not in details:
            retry.unreachable += 1
        if retry.unreachable > len(self._endpoints.servers):
            return PermanentFailure(details)
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return TemporaryFailure(SILENT)
        return TemporaryFailure(details)

    def _leave(self, channel: MemberChannel) -> None:
        """Go on to the next member, or to this one without gRPC's back-off."""
        if not channel.closed:
            servers = self._endpoints.servers
            self._next_server = (servers.index(channel.server) + 1) % len(servers)
            channel.close()

    def rest(self) -> None:
        """End the stream, which keeps gRPC from closing an idle connection."""
        with self._mutex:
            if self._stream:
                self._stream.cancel()

    def _disconnect(self) -> None:
        if channel := self.channel:
            channel.close()
        if stream := self._stream:
            stream.thread.join(self._io_timeout)
        self.channel = None
        self._stream = None

    def close(self) -> None:
        self._disconnect()
        if proxy := self._proxy:
            self._proxy = None
            proxy.stop(self._io_timeout)

    def suspend(self) -> None:
        """Get all threads out of gRPC, which can crash a child forked meanwhile."""
        deadline = monotonic() + self._io_timeout
        self._mutex.acquire()
        while self._calls and monotonic() < deadline:
            time.sleep(0.001)
        self._disconnect()

    def resume(self) -> None:
        with suppress(RuntimeError):  # An interrupt kept suspend() from taking it.
            self._mutex.release()

    def after_fork_in_child(self) -> None:
        """A fork that runs none of Python's hooks has not called ``suspend()``."""
        if self._calls or (self._stream and not self._stream.over):
            EtcdClient._forked_unsafely = True
