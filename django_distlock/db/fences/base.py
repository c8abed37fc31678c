"""What the fence offers on every database."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.db.raw import NOW, text_of
from django_distlock.exceptions import Deadlock
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import number

TABLE = "django_distlock_fence"
#: Seconds after which a record is taken for a killed holder's, and between purges.
RECORD_LIFE, PURGE_EVERY = 86_400, 3600

#: A name's key, and whether its lock is wanted shared.
Key = tuple[int, bool]
#: By key, the holder that each record names.
Holders = dict[int, str]


class NoRecords(Exception):
    """The table is missing, or this connection may not write to it."""


class Recorded(enum.Enum):
    #: The block has run no statement on this database yet.
    NOT_YET = enum.auto()
    #: The record was sent, but may not have been stored.
    PERHAPS = enum.auto()
    YES = enum.auto()
    #: The block is shared, or has so far been one transaction.
    NO_NEED = enum.auto()
    #: The database takes no records, so the store is asked before each write instead.
    IMPOSSIBLE = enum.auto()
    #: SQLite's write lock could not be waited for. The block has only read so far.
    POSTPONED = enum.auto()


@dataclass(eq=False)
class FenceRecord:
    """One block's use of one database."""

    alias: str
    #: The block's names, by key.
    names: dict[int, str]
    shared: bool
    #: Tells the block from all others.
    holder: str
    state: Recorded = Recorded.NOT_YET
    #: When, by ``monotonic()``, the record was stored.
    stored: float = math.inf
    #: The connections on which the block has been in a transaction.
    fences: set[Fence] = field(default_factory=set)
    #: Those on which it is writing in autocommit right now, each from its own thread.
    writers: set[Fence] = field(default_factory=set)
    #: The cycle of waits that a first read got out of, and that a write cannot.
    deadlock: Deadlock | None = None
    keys: frozenset[Key] = field(init=False)

    def __post_init__(self) -> None:
        self.keys = frozenset([(key, self.shared) for key in self.names])

    @property
    def may_exist(self) -> bool:
        return self.state in (Recorded.YES, Recorded.PERHAPS)

    @property
    def is_old(self) -> bool:
        """Whether it is near the age at which it could be purged."""
        return monotonic() - self.stored > RECORD_LIFE / 2


class Statement(NamedTuple):
    """The arguments of an execute wrapper."""

    execute: Callable[..., Any]
    sql: Any
    params: Any
    many: bool
    context: Any

    def run(self, sql: Any = None) -> Any:
        return self.execute(sql or self.sql, self.params, self.many, self.context)

    @property
    def text(self) -> str:
        return text_of(self.sql, self.context["connection"])

    @property
    def can_be_joined(self) -> bool:
        """Whether more statements can go to the server in the same string."""
        server_side_cursor = getattr(self.context["cursor"], "name", None)
        return isinstance(self.sql, str) and not (self.many or server_side_cursor)


class Fence:
    """One connection's fence. This class has none, for databases such as Oracle.

    No method waits for another holder. Those named ``try_`` are called again.
    """

    #: Whether a block inside a transaction locks on entry, or at its first statement.
    at_entry = False
    #: Whether each name has a lock of its own.
    by_name = True

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection
        #: Equal for two aliases that reach one database in the same way.
        self.address: object = None
        self.connected()
        #: What the open transaction is sure to hold. A savepoint's rollback clears it.
        self.held: set[Key] = set()
        #: The blocks that have been checked under those locks, and need no more.
        self.blocks: set[ref[Any]] = set()
        #: All that the open transaction has locked, savepoints or not.
        self.ever_held: set[Key] = set()
        #: Whether, at the last ``try_lock()``, the transaction kept to one snapshot.
        self.snapshot = False
        #: Whether the last ``try_lock()`` could read the records.
        self.has_records = False

    def connected(self) -> None:
        """Hear of a new connection, perhaps to another database."""
        settings = self.connection.settings_dict
        where = settings["HOST"], settings["PORT"], str(settings["NAME"])
        self.address = self.connection.vendor, *where

    def key(self, prefix: str, name: str) -> int:
        return number(prefix, name, b"fence")

    def holders(self, key: int) -> set[int]:
        """Return the server's numbers for the connections that hold a key's lock."""
        return set()

    def least_wait(self) -> float:
        """Return the seconds that a statement in autocommit waits, at the least."""
        return 1.0

    # In a transaction

    def try_lock(self, keys: Sequence[Key], *, untouched: bool) -> Holders | None:
        """Lock until the transaction ends and read the records, or return ``None``.

        ``untouched`` says that the transaction has run nothing of the caller's.
        """
        return {}

    def began(self) -> None:
        """Hear that a transaction has begun."""

    def has_write_lock(self) -> bool:
        """Return whether the transaction has a lock that all other writers need."""
        return False

    def is_untouched(self) -> bool:
        """Return False if the driver knows that the transaction has run something."""
        return True

    def store(self, keys: Iterable[int], holder: str) -> None:
        """Write records, under a lock that is already held."""

    def evict(self, keys: Iterable[int]) -> None:
        """Delete earlier holders' records, under a lock that is already held."""

    def doubt(self) -> None:
        """Have the next statement lock and check again."""
        self.blocks.clear()
        self.held.clear()

    def commit_and_release(self) -> bool:
        """Send the commit and ``release()`` as one, or return False."""
        return False

    def release(self) -> None:
        """Give back whatever does not end with the transaction by itself."""
        self.doubt()
        self.ever_held.clear()

    # In autocommit

    def has_unfinished_query(self) -> bool:
        """Return whether an ``iterator()`` keeps the connection on one snapshot."""
        return False

    def try_store(self, keys: Sequence[int], holder: str) -> bool:
        """Commit records unless a lock is held. It may raise ``NoRecords``."""
        return True

    def try_read(self, keys: Sequence[int]) -> Holders | None:
        """Read records with no lock. It may raise ``NoRecords``."""
        return {}

    def erase(self, keys: Iterable[int], holder: str) -> None:
        """Delete a holder's own records, if that takes no waiting."""

    def try_checked_write(
        self, statement: Statement, wanted: Holders
    ) -> tuple[bool, Any]:
        """Send the lock, the check and the write as one, where that can be done.

        Return whether the write ran, and its result.
        """
        return False, None

    def try_begin_write(self, keys: Sequence[int], lease: float) -> Holders | None:
        """Lock for one write and read the records, or return ``None``.

        Should the process freeze, the lock must be free again after ``lease``.
        """
        return {}

    def write(self, statement: Statement) -> Any:
        """Run the write. ``end_write()`` follows, whatever happens."""
        return statement.run()

    def end_write(self) -> None:
        """Give up the lock, unless ``write()`` has."""

    # SQL that the databases share

    def _own_or_old(self, keys: Iterable[int], holder: str) -> str:
        """Return a condition for a holder's records and, now and then, stale ones."""
        own = f"(id IN ({numbers(keys)}) AND holder = '{holder}')"
        is_due = monotonic() >= _next_purge.get(self.address, 0)
        if not (is_due and self.connection.autocommit):
            return own
        _next_purge[self.address] = monotonic() + PURGE_EVERY
        old = f"since < {NOW[self.connection.vendor]} - {RECORD_LIFE * 10**6}"
        if self.connection.vendor != "mysql":
            return f"({own} OR {old})"
        # There, a DELETE that had to search would wait for every row that is in use.
        with (
            self.connection.wrap_database_errors,
            closing(self.connection.connection.cursor()) as cursor,
        ):
            cursor.execute(f"SELECT id FROM {TABLE} WHERE {old} LIMIT 1000")
            stale = [key for (key,) in cursor.fetchall()]
        return f"(id IN ({numbers([*keys, *stale])}) AND ({own} OR {old}))"


_next_purge: dict[object, float] = {}


def numbers(keys: Iterable[int]) -> str:
    return ", ".join(map(str, keys))
