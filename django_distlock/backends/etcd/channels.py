"""A gRPC channel to one member."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import grpc

from django_distlock.backends.etcd.api import AUTHENTICATE, Method
from django_distlock.backends.etcd.options import FILES
from django_distlock.backends.ordered.attempts import Refusal
from django_distlock.backends.ordered.endpoints import Endpoints

GRPC_OPTIONS = {
    # Or a forked child would be given its parent's connection.
    "grpc.use_local_subchannel_pool": 1,
    # Before a load balancer can forget the connection without a word.
    "grpc.client_idle_timeout_ms": 50_000,
    "grpc.enable_retries": 0,
    "grpc.enable_http_proxy": 0,
    "grpc.max_receive_message_length": -1,
}
# A channel that is never used nor closed. With its last one gRPC shuts down, in the
# background, and a fork that meets the shutdown hangs the child or the parent.
_anchor: list[grpc.Channel] = []


class Channel:
    """gRPC connects on first use."""

    #: Sent with each request: a member without a leader then says so at once.
    metadata: tuple[tuple[str, str], ...] = (("hasleader", "true"),)
    logged_in = False
    closed = False

    def __init__(self, server: str, endpoints: Endpoints) -> None:
        _suit_gevent()
        self.server = server
        options = list((GRPC_OPTIONS | endpoints.options["grpc_options"]).items())
        paths = [endpoints.options.get(key) for key in FILES]
        target = f"dns:///{server}"  # A host may well be named "unix".
        if not _anchor:
            _anchor.append(grpc.insecure_channel(target))
        if endpoints.secure or any(paths):
            try:
                pems = [Path(path).read_bytes() if path else None for path in paths]
            except OSError as error:
                # Without the path, in case a key itself was given for one.
                raise Refusal(f"a TLS file cannot be read: {error.strerror}") from None
            credentials = grpc.ssl_channel_credentials(*pems)
            self.grpc = grpc.secure_channel(target, credentials, options)
        else:
            self.grpc = grpc.insecure_channel(target, options)
        self._stubs: dict[Method, Any] = {}

    def call(self, method: Method, request: Any, seconds: float) -> Any:
        if method not in self._stubs:
            self._stubs[method] = method.bind(self.grpc.unary_unary)
        # etcd turns down even a login that comes with an expired token.
        metadata = Channel.metadata if method is AUTHENTICATE else self.metadata
        return self._stubs[method](request, seconds, metadata)

    def use_token(self, token: str) -> None:
        self.metadata = Channel.metadata + ((("token", token),) if token else ())
        self.logged_in = True

    def close(self) -> None:
        self.closed = True
        self.grpc.close()


def _suit_gevent() -> None:
    """Have gRPC yield to other greenlets, where threads have become such."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        from grpc.experimental.gevent import init_gevent

        init_gevent()
