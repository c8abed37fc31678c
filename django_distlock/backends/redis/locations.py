"""From a LOCATION to a server."""

from __future__ import annotations

from typing import Any

import redis
from django.conf import settings
from django.core.cache import caches
from redis.backoff import NoBackoff
from redis.retry import Retry

from django_distlock.backends.redis.node import Node
from django_distlock.conf import BackendConfig

SCHEMES = ("redis://", "rediss://", "unix://")


def pool_for(config: BackendConfig, location: object) -> redis.ConnectionPool:
    """Return a redis-py pool, of which only the connection settings are used."""
    if isinstance(location, str) and location in settings.CACHES:
        return _pool_of_cache(config, location)
    scheme, separator, rest = str(location).strip().partition("://")
    if f"{scheme.lower()}{separator}" not in SCHEMES:
        # LOCATION is not repeated: it may hold a password.
        raise config.error(
            "LOCATION must be a URL such as redis://127.0.0.1:6379/2, or one of the"
            f" CACHES aliases {list(settings.CACHES)}."
        )
    try:
        pool = redis.ConnectionPool.from_url(f"{scheme.lower()}://{rest}")
    except ValueError:
        raise config.error(
            "LOCATION is not a valid Redis URL. Percent-encode a password's / # ? or @."
        ) from None
    pool.connection_kwargs |= {key.lower(): v for key, v in config.options.items()}
    try:
        connection_to(pool, 1)
    except (TypeError, redis.RedisError) as error:
        raise config.error(
            f"redis-py does not accept these OPTIONS: {error}."
        ) from None
    return pool


def _pool_of_cache(config: BackendConfig, alias: str) -> redis.ConnectionPool:
    cache: Any = caches.create_connection(alias)
    client = getattr(cache, "client", None) or getattr(cache, "_cache", None)
    try:
        pool: redis.ConnectionPool = client.get_client(write=True).connection_pool  # type: ignore[union-attr]
    except (AttributeError, NotImplementedError, TypeError):
        raise config.error(
            f"the cache {alias!r} is not one Redis server, so it cannot exclude other"
            " processes. Set LOCATION to a Redis URL."
        ) from None
    return pool


def connection_to(pool: redis.ConnectionPool, patience: float) -> Any:
    """Return a new connection like the pool's, but prompt and without retries."""
    inherited = {
        key: value
        for key, value in pool.connection_kwargs.items()
        if not key.startswith(("maint_notifications", "orig_"))
    }
    return pool.connection_class(
        **inherited
        | {
            "protocol": 2,
            "socket_timeout": patience,
            "socket_connect_timeout": patience,
            "retry": Retry(NoBackoff(), 0),
            "health_check_interval": 0,
        }
    )


def describe(pool: redis.ConnectionPool) -> str:
    """Return where a pool leads, without its secrets."""
    options = pool.connection_kwargs
    if "path" in options:
        return f"unix://{options['path']}?db={options.get('db', 0)}"
    secure = issubclass(pool.connection_class, redis.SSLConnection)
    return (
        f"{'rediss' if secure else 'redis'}://{options.get('host', 'localhost')}"
        f":{options.get('port', 6379)}/{options.get('db', 0)}"
    )


def node_for(pool: redis.ConnectionPool) -> Node:
    return Node(lambda patience: connection_to(pool, patience))
