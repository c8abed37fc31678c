"""What the fence offers on every database."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.db.statements import Statement
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import number

TABLE = "django_distlock_fence"
#: Seconds after which a record is taken for a killed holder's.
RECORD_LIFE = 86_400

#: A name's key, and whether its lock is wanted shared.
Key = tuple[int, bool]
#: Records as they are stored: a name's key, and the holder.
Records = set[tuple[int, str]]


class NoRecords(Exception):
    """The table is missing, or this connection may not write to it."""


class Ran(NamedTuple):
    """Says that the caller's statement has run, and what it returned."""

    result: Any


@dataclass(frozen=True)
class Route:
    """The settings by which a connection reaches a database.

    Two routes that differ can lead to one database, which only the server can tell.
    """

    key: str
    connection_class: type[BaseDatabaseWrapper] = field(compare=False)
    alias: str = field(compare=False)
    settings: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, connection: BaseDatabaseWrapper) -> Route:
        settings = dict(connection.settings_dict)
        names = "ENGINE", "HOST", "PORT", "NAME", "USER", "OPTIONS"
        key = repr([settings.get(name) for name in names])
        return cls(key, type(connection), connection.alias, settings)

    def connect(self) -> BaseDatabaseWrapper:
        """Open a connection on the side, in autocommit and outside all blocks."""
        options = dict(self.settings["OPTIONS"])
        options.pop("pool", None)  # The caller may have the pool's last connection.
        settings = self.settings | {"AUTOCOMMIT": True, "OPTIONS": options}
        connection = self.connection_class(settings, self.alias)
        Context().run(connection.connect)
        return connection

    def __repr__(self) -> str:
        return f"<Route of {self.alias!r}>"  # The settings have passwords.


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


@dataclass(eq=False)
class FenceRecord:
    """One block's use of one database."""

    route: Route
    #: The block's names, by key.
    names: dict[int, str]
    shared: bool
    #: Tells the block from all others.
    holder: str
    state: Recorded = Recorded.NOT_YET
    #: When, by ``monotonic()``, the record was last sent.
    sent: float = math.inf
    #: The connection that sent it.
    sender: Fence | None = None
    #: The connections on which the block has been in a transaction.
    fences: set[Fence] = field(default_factory=set)
    #: Those on which it has the fence's lock for one statement, each on its own thread.
    writers: set[Fence] = field(default_factory=set)
    #: On SQLite, the state on which an unfinished query kept the block's first read.
    data_version: object = None
    keys: frozenset[Key] = field(init=False)

    def __post_init__(self) -> None:
        self.keys = frozenset([(key, self.shared) for key in self.names])

    @property
    def as_stored(self) -> Records:
        return {(key, self.holder) for key in self.names}

    @property
    def is_old(self) -> bool:
        """Whether it is near the age at which it could be purged."""
        return monotonic() - self.sent > RECORD_LIFE / 2


class Fence:
    """One connection's fence. This class has none, for databases such as Oracle.

    No method waits for another holder. Those named ``try_`` are called again.
    """

    #: Whether a block inside a transaction locks on entry, or at its first statement.
    at_entry = False
    #: Whether each name has a lock of its own.
    by_name = True
    #: Whether ``erase()`` needs the connection.
    erases_by_sql = True

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection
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
        #: The server's names for itself and for the session that last locked.
        self.session: tuple[object, int] = (None, 0)
        #: True between ``try_begin_write()`` and ``end_write()``.
        self.is_writing = False
        self.connected()

    def connected(self) -> None:
        """Hear of a new connection, perhaps to another database."""
        self.route = Route.of(self.connection)

    def key(self, prefix: str, name: str) -> int:
        return number(prefix, name, b"fence")

    def holders(self, key: int) -> set[int]:
        """Return the server's numbers for the connections that hold a key's lock."""
        return set()

    def is_held_by(self, other: Fence, key: int) -> bool:
        """Ask the server whether it is another of our connections that has a lock."""
        return False

    def takes_records(self) -> bool:
        """Return False if it is known that records cannot or must not be stored."""
        return True

    def read(self, keys: Iterable[int]) -> Records:
        """Return the records of some names, without a lock."""
        return set()

    def least_wait(self) -> float:
        """Return the seconds that a statement in autocommit waits, at the least."""
        return 1.0

    # In a transaction

    def try_lock(self, keys: Sequence[Key], *, untouched: bool) -> Records | None:
        """Lock until the transaction ends and read the records, or return ``None``.

        ``untouched`` says that the transaction has read nothing for the caller.
        """
        return set()

    def began(self) -> None:
        """Hear that a transaction has begun."""

    def has_write_lock(self) -> bool:
        """Return whether the transaction has a lock that all other writers need."""
        return False

    def is_untouched(self, *, watched: bool = True) -> bool:
        """Return False if the transaction has run something that we did not see.

        ``watched`` says that the cursor hook has been there since it began.
        """
        return watched

    def store(self, keys: Iterable[int], holder: str) -> None:
        """Write records, under a lock that is already held, after ``evict()``."""

    def evict(self, records: Records) -> None:
        """Take away earlier holders' records, under a lock that is already held."""

    def forget_checks(self) -> None:
        """Have the next statement lock and check again."""
        self.blocks.clear()
        self.held.clear()

    def commit_and_release(self) -> bool:
        """Send the commit and ``release()`` as one, or return False."""
        return False

    def release(self) -> None:
        """Give back whatever does not end with the transaction by itself."""
        self.forget_checks()
        self.ever_held.clear()

    # In autocommit

    def try_store(self, record: FenceRecord) -> bool:
        """Commit a record, unless the lock is held. It may raise ``NoRecords``."""
        return True

    def try_store_with(self, record: FenceRecord, statement: Statement) -> Ran | None:
        """Send the record and the block's first statement as one, if that can be."""
        return None

    def try_read(self, keys: Sequence[int]) -> Records | None:
        """Read records, unless a writer has the lock."""
        return set()

    def erase(self, records: Records) -> Records:
        """Delete records whose blocks have ended. Return those to try again later."""
        return set()

    def purge(self) -> None:
        """Delete the records that killed holders have left."""

    def run(self, statement: Statement) -> Any:
        """Run a statement of the caller's that needs no lock."""
        return statement.run()

    def try_checked_write(self, wanted: Records, statement: Statement) -> Ran | None:
        """Send the lock, the check and the write as one, if that can be."""
        return None

    def try_begin_write(
        self, keys: Sequence[int], limit: float | None
    ) -> Records | None:
        """Lock for one write and read the records, or return ``None``.

        Should the process freeze, the lock must be free again after ``limit`` seconds.
        """
        return set()

    def check_snapshot(self, record: FenceRecord) -> None:
        """Raise, under the lock, if the block may have read what was out of date."""

    def write(self, statement: Statement) -> Any:
        """Run the write. ``end_write()`` follows, whatever happens."""
        return statement.run()

    def commit_write(self) -> None:
        """Commit a write that did not go through ``write()``."""

    def end_write(self) -> None:
        """Give up the lock, unless ``write()`` has."""


def numbers(keys: Iterable[int]) -> str:
    return ", ".join(map(str, keys))


def holders_of(records: Records) -> str:
    """Return a list for SQL. A holder is made of hex digits, and needs no escaping."""
    return ", ".join({f"'{holder}'" for _, holder in records})
