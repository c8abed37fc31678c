"""Redis, through one Lua script."""

from django_distlock.backends.redis.backend import RedisBackend

__all__ = ["RedisBackend"]
