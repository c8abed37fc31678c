"""Redis, through one Lua script: a single server, Sentinel or Cluster."""

from django_distlock.backends.redis.backend import RedisBackend

__all__ = ["RedisBackend"]
