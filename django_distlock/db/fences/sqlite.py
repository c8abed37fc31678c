"""The fence on SQLite: the database's one write lock, for all names, and a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from django.db import Error, OperationalError

from django_distlock.db.fences.base import (
    TABLE,
    Fence,
    Holders,
    Key,
    NoRecords,
    Statement,
    numbers,
)
from django_distlock.db.raw import NOW, in_memory, lock_file, run_raw
from django_distlock.exceptions import StaleSnapshot
from django_distlock.utils.clock import monotonic

#: Seconds for which one try lets SQLite itself wait for the write lock.
TRY_FOR = 0.02
#: Seconds for which the end of a block waits to delete its record.
ERASE_FOR = 0.25

READ_FIRST = (
    "This SQLite transaction read before it took a lock, so it cannot wait for"
    " another writer. Take the lock first, with atomic_lock(), or set"
    ' OPTIONS = {"transaction_mode": "IMMEDIATE"} in DATABASES.'
)
ITERATING = (
    "An unfinished query, such as iterator(), has kept this SQLite connection from"
    " seeing another writer's work, so the block cannot write. Loop over a list of"
    " primary keys instead."
)


class Locked(Exception):
    """Another connection has the write lock."""


class SQLiteFence(Fence):
    by_name = False

    #: The cursor whose unfinished statement keeps the write lock for one write.
    _pending: Any = None
    #: Whether a transaction of our own does that instead.
    _began = False

    def connected(self) -> None:
        # Equal for all paths to one file.
        self.address = lock_file(self.connection.settings_dict["NAME"])
        #: Records that the write lock kept a block from deleting, by holder.
        self._leftovers: dict[str, list[int]] = {}
        self._changes_at_begin = 0

    def holders(self, key: int) -> set[int]:
        return set() if self.try_write_lock() else {0}

    def least_wait(self) -> float:
        return int(run_raw(self.connection, "PRAGMA busy_timeout")[0]) / 1000

    def began(self) -> None:
        self._changes_at_begin = self.connection.connection.total_changes

    def has_write_lock(self) -> bool:
        mode = getattr(self.connection, "transaction_mode", None) or "DEFERRED"
        changed = self.connection.connection.total_changes != self._changes_at_begin
        return changed or mode != "DEFERRED" or any(not s for _, s in self.held)

    @contextmanager
    def briefly(self, seconds: float = TRY_FOR) -> Iterator[None]:
        """Have statements raise ``Locked`` rather than wait for long."""
        (usual,) = run_raw(self.connection, "PRAGMA busy_timeout")
        restore = f"PRAGMA busy_timeout = {usual}"
        try:
            run_raw(self.connection, f"PRAGMA busy_timeout = {seconds * 1000:.0f}")
            yield
        except OperationalError as error:
            if "locked" in str(error):
                raise Locked(error) from error
            if "no such table" in str(error) or "readonly" in str(error):
                raise NoRecords from error
            raise
        finally:
            try:
                run_raw(self.connection, restore)
            except BaseException:  # An interrupt must not leave it short for good.
                run_raw(self.connection, restore)
                raise

    def try_write_lock(self) -> bool:
        # SQLite refuses without waiting if the transaction has read. So does a
        # sleep that a signal cut short, but not three times in a row.
        for _ in range(3):
            started = monotonic()
            try:
                with suppress(NoRecords), self.briefly():  # Nobody writes if read-only.
                    # It takes the write lock, needs no table, and changes no data.
                    run_raw(self.connection, "PRAGMA incremental_vacuum(1)")
            except Locked as error:
                waited = monotonic() - started > TRY_FOR / 2
                if waited or "table is locked" in str(error):
                    return False
            else:
                return True
        raise StaleSnapshot(ITERATING if self.connection.autocommit else READ_FIRST)

    def has_unfinished_query(self) -> bool:
        try:
            # Python has no way to ask. SQLite refuses this only during a query.
            run_raw(self.connection, "PRAGMA wal_checkpoint(PASSIVE)")
        except OperationalError as error:
            return "table is locked" in str(error)
        return False

    def _run(self, sql: str) -> list[Any]:
        """Run a statement on the table of records."""
        # No other process shares such a database, and its threads lock whole tables.
        if in_memory(self.connection):
            raise NoRecords
        with (
            self.briefly(),
            self.connection.wrap_database_errors,
            closing(self.connection.connection.cursor()) as cursor,
        ):
            return list(cursor.execute(sql))

    def _read(self, keys: Iterable[int]) -> Holders:
        self.has_records = False
        with suppress(NoRecords):
            rows = self._run(
                f"SELECT id, holder FROM {TABLE} WHERE id IN ({numbers(keys)})"
            )
            self.has_records = True
            return dict(rows)
        return {}

    def try_lock(self, keys: Sequence[Key], *, untouched: bool) -> Holders | None:
        if all(shared for _, shared in keys):
            return {}  # A reader's transaction sees one state of the whole database.
        return self._read(key for key, _ in keys) if self.try_write_lock() else None

    def store(self, keys: Iterable[int], holder: str) -> None:
        rows = ", ".join(f"({key}, '{holder}', {NOW['sqlite']})" for key in keys)
        self._run(f"REPLACE INTO {TABLE} (id, holder, since) VALUES {rows}")

    def evict(self, keys: Iterable[int]) -> None:
        self._run(f"DELETE FROM {TABLE} WHERE id IN ({numbers(keys)})")

    def try_store(self, keys: Sequence[int], holder: str) -> bool:
        with suppress(Locked):
            self.store(keys, holder)
            return True
        return False

    def try_read(self, keys: Sequence[int]) -> Holders | None:
        with suppress(Locked):
            return self._read(keys)
        return None

    def erase(self, keys: Iterable[int], holder: str) -> None:
        # Whoever has the write lock may be waiting for our name, so do not wait long.
        self._leftovers[holder] = list(keys)
        wanted = " OR ".join(
            self._own_or_old(keys, holder) for holder, keys in self._leftovers.items()
        )
        with suppress(Locked, NoRecords), self.briefly(ERASE_FOR):
            run_raw(self.connection, f"DELETE FROM {TABLE} WHERE {wanted}")
            self._leftovers.clear()
        if len(self._leftovers) > 100:  # The purge gets them.
            self._leftovers.clear()

    def try_begin_write(self, keys: Sequence[int], lease: float) -> Holders | None:
        # With BEGIN, the COMMIT would fail while the caller has yet to fetch the rows
        # of an INSERT ... RETURNING. So leave a write of our own unfinished instead:
        # SQLite commits when the last of the two has finished.
        hold = f"UPDATE {TABLE} SET holder = holder WHERE id = {keys[0]} RETURNING id"
        try:
            if in_memory(self.connection):
                raise NoRecords
            with self.briefly(), self.connection.wrap_database_errors:
                if self.connection.features.can_return_columns_from_insert:
                    self._pending = self.connection.connection.execute(hold)
                else:  # Before SQLite 3.35, there is no RETURNING on either side.
                    self._begin_write()
        except Locked:
            return None
        except NoRecords:
            self.has_records = False
            return {} if in_memory(self.connection) or self.try_write_lock() else None
        return self.try_read(keys)

    def _begin_write(self) -> None:
        if not self.connection.connection.in_transaction:
            self._began = True
            run_raw(self.connection, "BEGIN IMMEDIATE")

    def write(self, statement: Statement) -> Any:
        result = statement.run()
        if self._pending:
            with self.connection.wrap_database_errors:
                self._pending.fetchall()  # The commit, which can fail.
        elif self._began:
            run_raw(self.connection, "COMMIT")
        return result

    def end_write(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with suppress(Error), self.connection.wrap_database_errors:
                pending.close()
        elif self._began:
            with suppress(Error), self.connection.wrap_database_errors:
                self.connection.connection.rollback()  # Nothing, after a commit.
            self._began = False
