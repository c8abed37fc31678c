"""Each peer's lock, made as its own README shows. Clients are made once a process."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import redis

Make = Callable[[str], Any]


@functools.cache
def django_redis(url: str) -> Make:
    from django.core.cache import caches
    from django.utils.connection import ConnectionProxy

    caches.settings[url] = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url}
    cache: Any = ConnectionProxy(caches, url)  # As ``django.core.cache.cache`` is.
    return lambda name: cache.lock(name, timeout=15)


@functools.cache
def python_redis_lock(url: str) -> Make:
    import redis_lock

    client = redis.Redis.from_url(url)
    return lambda name: redis_lock.Lock(client, name, expire=15, auto_renewal=True)


@functools.cache
def pottery(*urls: str) -> Make:
    from pottery import Redlock

    masters = {redis.Redis.from_url(url) for url in urls}
    return lambda name: Redlock(key=name, masters=masters, auto_release_time=15)


def pglock(**options: Any) -> Make:
    import pglock

    return lambda name: pglock.advisory(name, **options)


def django_mysql() -> Make:
    from django_mysql.locks import Lock

    return Lock


@functools.cache
def kazoo(hosts: str) -> Make:
    from kazoo.client import KazooClient

    client = KazooClient(hosts)
    client.start()
    return lambda name: client.Lock(f"/peer/{name}")


@functools.cache
def etcd3(address: str) -> Make:
    from google.protobuf.internal import builder

    from django_distlock.compat.etcd import POOL

    # Its generated modules do not import with current protobuf, so rebuild them.
    for stem in "kv", "auth", "rpc":
        module = types.ModuleType(f"etcd3.etcdrpc.{stem}_pb2")
        sys.modules[module.__name__] = module
        file = POOL.FindFileByName(f"{stem}.proto")
        builder.BuildTopDescriptorsAndMessages(file, module.__name__, vars(module))
    import etcd3

    make: Make = etcd3.client(*address.split(":")).lock
    return make


def for_store(store: Any) -> list[tuple[str, Callable[[], Make]]]:
    """Return a store's peers: a title, and a maker that pickles."""
    where, use = store.settings().get("LOCATION"), functools.partial
    peers: dict[str, Callable[[], Any]] = {
        "redis": lambda: [
            ("django-redis", use(django_redis, where)),
            ("python-redis-lock", use(python_redis_lock, where)),
        ],
        "redlock": lambda: [("pottery", use(pottery, *where))],
        "postgresql": lambda: [
            ("django-pglock, timeout", use(pglock, timeout=20)),
            ("django-pglock", pglock),
        ],
        "mysql": lambda: [("django-mysql", django_mysql)],
        "zookeeper": lambda: [("kazoo", use(kazoo, where))],
        "etcd": lambda: [("etcd3", use(etcd3, where))],
    }
    return list(peers[store.name]())
