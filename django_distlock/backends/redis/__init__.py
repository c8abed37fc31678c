"""Locks on Redis: one server, Sentinel or Cluster.

``backend.py`` turns claims into the commands of ``script.py``, which run ``queue.lua``.
Threads send them through ``connection.py`` and event loops through ``aio.py``.
Waiters hear of their turn through ``subscriptions.py``. ``settings.py`` reads LOCATION,
and ``discovery.py`` finds the primaries of a Sentinel or a Cluster. ``quorum.py`` asks
several independent servers at once, for ``backends/redlock.py``.
"""

from django_distlock.backends.redis.backend import RedisBackend

__all__ = ["RedisBackend"]
