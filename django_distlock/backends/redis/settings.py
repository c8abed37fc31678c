"""From LOCATION and OPTIONS to servers, and the system checks of both.

No error repeats a setting, since a mistyped one may hold a password anywhere.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import redis
from django.conf import settings
from django.core import checks
from django.core.cache import caches

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.redis.connection import (
    Endpoint,
    ErrorReply,
    RedisServer,
    info_field,
)
from django_distlock.backends.redis.discovery import (
    ClusterServers,
    SentinelServers,
    Servers,
)
from django_distlock.backends.redis.script import Commands, pack
from django_distlock.compat.redis import client_of
from django_distlock.conf import BackendConfig, split_location

SCHEMES = ("redis://", "rediss://", "unix://")

Messages = Iterator[checks.CheckMessage]


def parse_url(url: object) -> Endpoint:
    """Raise a ``ValueError`` that is safe to show, unless this is a Redis URL."""
    scheme, separator, rest = str(url).strip().partition("://")
    if (start := scheme.lower() + separator) not in SCHEMES:
        raise ValueError("is not a URL such as redis://127.0.0.1:6379/2")
    try:
        parts = urlsplit(start + rest)
        # redis-py would take a piece of the password for the address, or ignore it.
        misread = "@" in parts.query + parts.fragment
        if start == "unix://" or (re.fullmatch(r"/?\d*/?", parts.path) and not misread):
            return Endpoint.of_pool(redis.ConnectionPool.from_url(start + rest))
    except (TypeError, ValueError, redis.RedisError):
        pass
    raise ValueError(
        "is not a valid Redis URL. Its path must be a database number, and a"
        " password's / # ? or @ must be percent-encoded"
    )


def endpoint_for(
    config: BackendConfig, location: object, options: dict[str, Any]
) -> Endpoint:
    """Return the one server that a URL or a ``CACHES`` alias names."""
    pool = _pool_of_cache(config, location)
    if isinstance(pool, redis.SentinelConnectionPool):
        raise config.error(
            f"the cache {location!r} uses Sentinel, so it is not one server."
        )
    try:
        endpoint = Endpoint.of_pool(pool) if pool else parse_url(location)
    except ValueError as error:
        raise config.error(
            f"LOCATION {error}. It may also be one of the CACHES aliases"
            f" {list(settings.CACHES)}."
        ) from None
    return _accepted(config, endpoint.having(options))


def servers_for(config: BackendConfig) -> Servers:
    options = dict(config.options)
    locations = split_location(config.location)
    clustered = config.flag("cluster")
    options.pop("cluster", None)
    sentinels = options.pop("sentinels", None)
    if clustered and sentinels is not None:
        raise config.error("OPTIONS cannot have both CLUSTER and SENTINELS.")
    if clustered and locations:
        seeds = [endpoint_for(config, location, options) for location in locations]
        if any(seed.db or "path" in seed.options for seed in seeds):
            raise config.error("a Redis Cluster has only database 0, over TCP.")
        return ClusterServers(seeds)
    if len(locations) != 1:
        raise config.error(
            'LOCATION must name one server. For several, set OPTIONS {"CLUSTER": True}'
            " or use RedlockBackend."
        )
    (location,) = locations
    if sentinels is not None:
        endpoints = _sentinels(config, sentinels, options.pop("sentinel_kwargs", None))
        primary = endpoint_for(config, location, options)
        return SentinelServers(_service(config, location), primary, endpoints)
    pool: Any = _pool_of_cache(config, location)
    if isinstance(pool, redis.SentinelConnectionPool):
        clients = pool.sentinel_manager.sentinels
        endpoints = [Endpoint.of_pool(client.connection_pool) for client in clients]
        primary = _accepted(config, Endpoint.of_pool(pool).having(options))
        return SentinelServers(pool.service_name, primary, endpoints)
    return RedisServer(endpoint_for(config, location, options))


def _service(config: BackendConfig, url: object) -> str:
    # Not hostname, which is in lower case: a service's name is case-sensitive.
    address = urlsplit(str(url)).netloc.rpartition("@")[2]
    if service := address.partition(":")[0]:
        return service
    raise config.error("LOCATION must name the service: redis://mymaster/2.")


def _sentinels(config: BackendConfig, addresses: Any, options: Any) -> list[Endpoint]:
    try:
        options = {key.lower(): value for key, value in (options or {}).items()}
        clients = [redis.Redis(host, int(port), **options) for host, port in addresses]
    except (AttributeError, TypeError, ValueError, redis.RedisError):
        clients = []
    if not clients:
        raise config.error(
            "SENTINELS must be a list of (host, port), and SENTINEL_KWARGS a dict of"
            " arguments for redis.Redis."
        )
    return [_accepted(config, Endpoint.of_pool(c.connection_pool)) for c in clients]


def _accepted(config: BackendConfig, endpoint: Endpoint) -> Endpoint:
    try:
        endpoint.connection_class(**endpoint.arguments(1))
        str(endpoint)  # Fails unless the port and the database are numbers.
    except (TypeError, ValueError, redis.RedisError) as error:
        problem = f"redis-py does not accept these OPTIONS: {error}."
        if "ssl_" in problem:
            problem += " The ssl_ options need a rediss:// URL."
        raise config.error(problem) from None
    return endpoint


def _pool_of_cache(config: BackendConfig, alias: object) -> redis.ConnectionPool | None:
    """Return a cache's pool, of which only the connection settings are used."""
    if not isinstance(alias, str) or alias not in settings.CACHES:
        return None
    cache = caches.create_connection(alias)
    try:
        pool: redis.ConnectionPool = client_of(cache).connection_pool
    except (AttributeError, ImportError, NotImplementedError, TypeError, ValueError):
        raise config.error(
            f"the cache {alias!r} is not one Redis server, so it cannot exclude other"
            " processes. Set LOCATION to a Redis URL."
        ) from None
    return pool


def check_settings(
    backend: BaseBackend[Any], endpoints: list[Endpoint], servers: Iterable[RedisServer]
) -> list[checks.CheckMessage]:
    """Compare the endpoints with the caches', and ask each of these servers."""
    messages = list(_check_caches(backend.config, endpoints))
    for server in servers:
        for check in _check_eviction, _check_channels:
            with suppress(OSError):  # An outage is for ping() to report.
                messages += check(backend, server)
    return messages


def _check_eviction(backend: BaseBackend[Any], server: RedisServer) -> Messages:
    # INFO, since hosted servers tend to refuse CONFIG.
    (info,) = server.call([pack((b"INFO", b"memory"))], backend.io_timeout)
    policy = info_field(info, b"maxmemory_policy")
    if policy and policy != b"noeviction":
        yield checks.Warning(
            f"DISTLOCK[{backend.alias!r}]: {server} has maxmemory-policy"
            f" {policy.decode()}, so it can evict a lock that is held.",
            hint="Set maxmemory-policy to noeviction, or give the locks a server"
            " of their own.",
            id="distlock.W003",
        )


def _check_channels(backend: BaseBackend[Any], server: RedisServer) -> Messages:
    channel = Commands(backend.prefix, backend.lease).root + b"check"
    try:
        server.call([pack((b"PUBLISH", channel, b""))], backend.io_timeout)
    except ErrorReply as error:
        yield checks.Warning(
            f"DISTLOCK[{backend.alias!r}]: {server} does not let locks use pub/sub"
            f" ({error}), so waiters poll.",
            hint="Add &distlock:* to the ACL rules of the locks' user.",
            id="distlock.W024",
        )


def _check_caches(config: BackendConfig, endpoints: list[Endpoint]) -> Messages:
    ours = {(endpoint.server, endpoint.db) for endpoint in endpoints}
    for name, cache in settings.CACHES.items():
        if name in split_location(config.location) or ours & set(_databases(cache)):
            yield checks.Warning(
                f"DISTLOCK[{config.alias!r}] shares a Redis database with"
                f" CACHES[{name!r}], whose clear() would flush the locks.",
                hint="Set LOCATION to a URL with a database number of its own, or to"
                " another server.",
                id="distlock.W004",
            )


def _databases(cache: dict[str, Any]) -> Iterator[tuple[object, int]]:
    options = cache.get("OPTIONS") or {}
    options = options.get("CONNECTION_POOL_KWARGS", options)
    for url in split_location(cache.get("LOCATION")):
        with suppress(ValueError):
            endpoint = parse_url(url)
            yield endpoint.server, int(endpoint.options.get("db", options.get("db", 0)))
