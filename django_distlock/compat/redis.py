"""What the Redis backends need of redis-py and Django's cache that is not public."""

from __future__ import annotations

import socket
from typing import Any

from redis import exceptions
from redis.connection import DefaultParser


class ClusterParser(DefaultParser):  # type: ignore[misc,valid-type]
    """Raises a Cluster's redirects as their own classes, as redis-py 5 does not."""

    EXCEPTION_CLASSES = DefaultParser.EXCEPTION_CLASSES | {
        "ASK": exceptions.AskError,
        "MOVED": exceptions.MovedError,
        "TRYAGAIN": exceptions.TryAgainError,
    }


def socket_of(connection: Any) -> socket.socket:
    """Return the socket of a redis-py connection that is open.

    redis-py has no public way to wait for several connections at once, to wait on an
    event loop, or to change the timeout of a connection that is open.
    """
    opened: socket.socket = connection._sock
    return opened


def client_of(cache: Any) -> Any:
    """Return the redis-py client of a django-redis cache, or of Django's own."""
    return (getattr(cache, "client", None) or cache._cache).get_client(write=True)
