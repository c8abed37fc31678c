"""The fence: what keeps data safe when a store loses a lock, or grants it twice.

It lives in the database that holds the data, and has two parts.

*A lock* for each name, which lasts as long as a transaction, or a single write in
autocommit. A later holder waits for it before its first statement, and so reads
whatever the earlier one commits.

*A record* of the block that last used the database under a name. A block stores its
record before its first statement, and checks it, under the fence's lock, before each
write. A later holder evicts the record, so the earlier one's next write is refused. A
block that is a single transaction holds the lock throughout, and needs no record.

The classes here have each database's SQL. ``locks.guard`` decides when to use them.
"""

from __future__ import annotations

from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.db.fences.base import Fence, FenceRecord
from django_distlock.db.fences.mysql import MySQLFence
from django_distlock.db.fences.postgresql import PostgreSQLFence
from django_distlock.db.fences.sqlite import SQLiteFence

__all__ = ["Fence", "FenceRecord", "fence_for"]

FENCES = {"postgresql": PostgreSQLFence, "mysql": MySQLFence, "sqlite": SQLiteFence}


def fence_for(connection: BaseDatabaseWrapper) -> Fence:
    return FENCES.get(connection.vendor, Fence)(connection)
