"""The fence on SQLite: the database's one write lock, for all names, and small files.

A row would need the write lock, and so a block that only reads would get in the way of
writers. A record is therefore an empty file, ``<database>.fence/<key>.<holder>``.

Each block or transaction makes its file and then looks for others, so of two that come
at once, at least one sees the other. Only who has the write lock deletes another's.
"""

from __future__ import annotations

import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from django.db import Error, OperationalError

from django_distlock.db.fences.base import (
    RECORD_LIFE,
    Fence,
    FenceRecord,
    Key,
    NoRecords,
    Records,
)
from django_distlock.db.raw import in_memory, lock_file, run_raw
from django_distlock.db.statements import Statement
from django_distlock.exceptions import StaleSnapshot
from django_distlock.utils.clock import monotonic

#: Seconds for which one try lets SQLite itself wait for the write lock.
TRY_FOR = 0.02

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


class RecordFiles:
    """The records of one database."""

    def __init__(self, database: object) -> None:
        self.folder = Path(lock_file(database)).with_suffix(".fence")

    def add(self, records: Records) -> None:
        try:
            for record in records:
                self._add(self._path(record))
        except OSError as error:
            raise NoRecords from error

    def _path(self, record: tuple[int, str]) -> str:
        key, holder = record
        return f"{self.folder}/{key}.{holder}"

    def _add(self, path: str) -> None:
        try:
            os.close(os.open(path, os.O_CREAT, 0o644))
        except FileNotFoundError:
            self._make_folder()
            os.close(os.open(path, os.O_CREAT, 0o644))

    def _make_folder(self) -> None:
        """Let whoever may write to the database's folder write to this one too."""
        with suppress(FileExistsError):
            self.folder.mkdir()
            parent = self.folder.parent.stat()
            self.folder.chmod(parent.st_mode & 0o2777)
            with suppress(PermissionError, AttributeError):  # Only root can, on Unix.
                os.chown(self.folder, parent.st_uid, parent.st_gid)

    def read(self, keys: Iterable[int]) -> Records:
        wanted = set(map(str, keys))
        found: Records = set()
        with suppress(FileNotFoundError):
            for name in os.listdir(self.folder):
                key, _, holder = name.partition(".")
                if key in wanted:
                    found.add((int(key), holder))
        return found

    def remove(self, records: Records) -> None:
        for record in records:
            with suppress(OSError):  # It has gone, or this user may only read.
                os.unlink(self._path(record))

    def purge(self) -> None:
        for path in self.folder.glob("*"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > RECORD_LIFE:
                    path.unlink()


def delete_files(database: object) -> None:
    """Delete the records and the locks of a database that is to be dropped."""
    shutil.rmtree(RecordFiles(database).folder, ignore_errors=True)
    for suffix in "", "-wal", "-shm":
        Path(lock_file(database) + suffix).unlink(missing_ok=True)


class SQLiteFence(Fence):
    by_name = False
    erases_by_sql = False

    def connected(self) -> None:
        super().connected()
        self.files = RecordFiles(self.connection.settings_dict["NAME"])
        #: If we did not see the transaction begin, any change may have been its own.
        self._changes_at_begin = 0
        #: The files that tell later holders to wait for the open transaction.
        self._in_transaction: Records = set()
        #: Whether ``try_begin_write()`` has begun a transaction of its own.
        self._began = False

    def holders(self, key: int) -> set[int]:
        return set() if self.try_write_lock() else {0}

    def is_held_by(self, other: Fence, key: int) -> bool:
        return (
            isinstance(other, SQLiteFence) and other.files.folder == self.files.folder
        )

    def takes_records(self) -> bool:
        return not in_memory(self.connection)  # No other process shares one of those.

    def read(self, keys: Iterable[int]) -> Records:
        self.has_records = self.takes_records()
        if not self.has_records:
            return set()
        return self.files.read(keys) - self._in_transaction

    def least_wait(self) -> float:
        (milliseconds,) = run_raw(self.connection, "PRAGMA busy_timeout")
        return int(milliseconds) / 1000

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
            raise
        finally:
            try:
                run_raw(self.connection, restore)
            except BaseException:  # An interrupt must not leave it short for good.
                run_raw(self.connection, restore)
                raise

    def try_write_lock(self, seconds: float = TRY_FOR) -> bool:
        # SQLite refuses without waiting if the transaction has read. So does a
        # sleep that a signal cut short, but not three times in a row.
        for _ in range(3):
            started = monotonic()
            try:
                with self.briefly(seconds):
                    # It takes the write lock, needs no table, and changes no data.
                    run_raw(self.connection, "PRAGMA incremental_vacuum(1)")
            except Locked as error:
                waited = monotonic() - started > seconds / 2
                if waited or "table is locked" in str(error):
                    return False
                continue
            except OperationalError as error:
                if "readonly" not in str(error):  # Then it has no write to protect.
                    raise
            return True
        raise StaleSnapshot(ITERATING if self.connection.autocommit else READ_FIRST)

    # In a transaction

    def began(self) -> None:
        self._changes_at_begin = self.connection.connection.total_changes

    def has_write_lock(self) -> bool:
        mode = getattr(self.connection, "transaction_mode", None) or "DEFERRED"
        has_written = self.connection.connection.total_changes != self._changes_at_begin
        is_exclusive = any(not shared for _, shared in self.held)
        return has_written or is_exclusive or mode != "DEFERRED"

    def try_lock(self, keys: Sequence[Key], *, untouched: bool) -> Records | None:
        exclusive = [key for key, shared in keys if not shared]
        if not exclusive:
            return set()  # A reader's transaction sees one state of the whole database.
        if not self.try_write_lock():
            return None
        holder = f"transaction-{secrets.token_hex(8)}"
        self._in_transaction.update((key, holder) for key in exclusive)
        with suppress(NoRecords):
            self.store(exclusive, holder)
        return self.read(key for key, _ in keys)

    def store(self, keys: Iterable[int], holder: str) -> None:
        if not self.takes_records():
            raise NoRecords
        self.files.add({(key, holder) for key in keys})

    def evict(self, records: Records) -> None:
        self.files.remove(records)

    def release(self) -> None:
        super().release()
        self.files.remove(self._in_transaction)
        self._in_transaction = set()

    # In autocommit

    def try_store(self, record: FenceRecord) -> bool:
        self.store(record.names, record.holder)
        record.data_version = self._unfinished_snapshot()
        if self.read(record.names) <= record.as_stored:
            return True
        try:
            found = self.try_begin_write(list(record.names), None)
            if found is not None:
                self.store(record.names, record.holder)  # It may have been evicted.
                self.evict(found - record.as_stored)
        except StaleSnapshot:
            record.data_version = object()  # It cannot wait, so it may only read.
            return True
        finally:
            self.end_write()
        return found is not None

    def _unfinished_snapshot(self) -> object:
        """Identify the state that an ``iterator()`` keeps the connection on, if any."""
        driver = self.connection.connection
        try:
            # Python has no way to ask. SQLite refuses to replace one during a query.
            driver.create_collation("distlock", str.find)
            driver.create_collation("distlock", str.find)
        except driver.OperationalError:
            return self._data_version()
        return None

    def _data_version(self) -> object:
        """Return a value that changes with each commit of another connection."""
        driver = self.connection.connection
        return id(driver), run_raw(self.connection, "PRAGMA data_version")

    def check_snapshot(self, record: FenceRecord) -> None:
        if (
            record.data_version is not None
            and record.data_version != self._data_version()
        ):
            raise StaleSnapshot(ITERATING)
        record.data_version = None

    def try_read(self, keys: Sequence[int]) -> Records | None:
        return self.read(keys)

    def erase(self, records: Records) -> Records:
        self.files.remove(records)
        return set()

    def purge(self) -> None:
        self.files.purge()

    def try_begin_write(
        self, keys: Sequence[int], limit: float | None
    ) -> Records | None:
        if not self.takes_records():  # Its threads lock whole tables, and do not wait.
            return self.read(keys)
        if not self.connection.connection.in_transaction:
            self._began = True
            run_raw(self.connection, "BEGIN")
        return self.read(keys) if self.try_write_lock() else None

    def write(self, statement: Statement) -> Any:
        if statement.call.method == "executescript":
            self.end_write()  # It would commit first, so it is only checked.
            return statement.run()
        try:
            result = statement.run()
            if statement.call.cursor.description:
                result = statement.fetch_ahead()  # SQLite cannot commit before that.
        finally:
            # In autocommit, what a statement did before it failed can stay.
            self.commit_write()
        return result

    def commit_write(self) -> None:
        if self._began and self.connection.connection.in_transaction:
            run_raw(self.connection, "COMMIT")

    def end_write(self) -> None:
        if self._began and self.connection.connection.in_transaction:
            with suppress(Error):
                run_raw(self.connection, "ROLLBACK")
        self._began = False
