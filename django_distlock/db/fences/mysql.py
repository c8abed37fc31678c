"""The fence on MySQL and MariaDB: named locks, and a table.

Named locks have no shared mode, so a reader waits for a writer but does not hold one
off. They belong to the connection, and have to be released after the transaction.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, DatabaseError, Error

from django_distlock.compat.connections import commits_plainly, is_manual
from django_distlock.db.classify import Kind, replace_row_count
from django_distlock.db.fences.base import (
    RECORD_LIFE,
    TABLE,
    Fence,
    FenceRecord,
    Key,
    NoRecords,
    Records,
    holders_of,
    numbers,
)
from django_distlock.db.raw import NOW, count_leading, mysql_name
from django_distlock.db.statements import Statement

#: No such table, no database, no privilege, LOCK TABLES without it, three kinds of
#: read-only, and a write that binlog_format does not allow.
UNUSABLE = {1146, 1046, 1142, 1100, 1290, 1792, 1836, 1665}
IN_TRANSACTION = 1568
#: The error of ``_insist()``: a subquery has more than one row.
REFUSED = 1242
#: A privileged user gets past ``read_only``, and a record written on a replica would
#: stop its replication. Some servers spell the setting out.
WRITABLE = "CONCAT(@@read_only) IN ('0', 'OFF')"
#: It tells one server from another.
SERVER = "CONCAT_WS(' ', @@hostname, @@port, @@server_id)"
#: The caller's own ``wait_timeout``. The server remembers it, so that an interrupt
#: cannot make us forget it.
USUAL_TIMEOUT = "CAST(COALESCE(@distlock_timeout, @@wait_timeout) AS UNSIGNED)"


def _try(key: int, shared: bool) -> str:
    if shared:
        return f"COALESCE(IS_USED_LOCK({mysql_name(key)}) = CONNECTION_ID(), 1)"
    return f"GET_LOCK({mysql_name(key)}, 0) <=> 1"


def _try_all(keys: Sequence[Key]) -> str:
    return f"{count_leading([_try(*key) for key in keys])} = {len(keys)}"


def _all_free(keys: Iterable[int]) -> str:
    return _try_all([(key, True) for key in keys])


def _insist(condition: str) -> str:
    """Return a statement that fails unless a condition holds, and so stops the rest."""
    return f"SELECT IF({condition}, 1, (SELECT 1 UNION SELECT 2))"


def _insert(keys: Iterable[int], holder: str) -> str:
    rows = ", ".join(f"({key}, '{holder}', {NOW['mysql']})" for key in keys)
    return f"INSERT INTO {TABLE} (id, holder, since) VALUES {rows}"


def _upsert(keys: Iterable[int], holder: str) -> str:
    change = f"holder = '{holder}', since = {NOW['mysql']}"
    return f"{_insert(keys, holder)} ON DUPLICATE KEY UPDATE {change}"


class MySQLFence(Fence):
    at_entry = True

    def connected(self) -> None:
        super().connected()
        #: The locks to release, as often as each was asked for.
        self._taken: list[int] = []
        #: Whether a write may have changed the connection's ``wait_timeout``.
        self._timeout_changed = False
        #: Whether the isolation level has been seen to be other than REPEATABLE READ.
        self._fresh_reads = False
        #: Whether ``read_only`` was off at the last ``try_lock()``.
        self._writable = False
        self._is_replica: bool | None = None
        #: Whether the transaction is an ``atomic()`` block's.
        self._in_atomic = False
        #: The answers to the statements that followed a COMMIT.
        self._unread: Iterator[Any] = iter(())
        #: What the caller's last statement left for its next, and ours would spoil.
        self._row_count: int | None = None
        self._set_transaction = ""

    def key(self, prefix: str, name: str) -> int:
        # Named locks are server-wide.
        return super().key(f"{self.connection.settings_dict['NAME']}/{prefix}", name)

    def holders(self, key: int) -> set[int]:
        ((session,),) = self._run(f"SELECT IS_USED_LOCK({mysql_name(key)})")
        return {session} if session else set()

    def is_held_by(self, other: Fence, key: int) -> bool:
        (holder,) = self._run(f"SELECT {SERVER}, IS_USED_LOCK({mysql_name(key)})")
        return bool(holder == other.session)

    @cached_property
    def _is_mariadb(self) -> bool:
        # A proxy may give any version, but only MariaDB runs such a comment.
        ((answer,),) = self._run("SELECT 0 /*M! + 1 */")
        return bool(answer)

    def takes_records(self) -> bool:
        if self._is_replica is None:
            self._is_replica = self._ask_if_replica()
        return not self._is_replica

    def _ask_if_replica(self) -> bool:
        """A replica that lacks ``read_only`` would take a record, and then stop."""
        if self.connection.alias == DEFAULT_DB_ALIAS:
            return False  # Each of two primaries may be a replica of the other.
        if self.connection.settings_dict["TEST"]["MIRROR"]:
            return True
        if self._is_mariadb:
            names = "'Slaves_running', 'Slave_heartbeat_period'"
            rows = self._run(f"SHOW GLOBAL STATUS WHERE variable_name IN ({names})")
            return any(float(value or 0) for _, value in rows)
        with suppress(DatabaseError):  # It needs a privilege.
            return bool(self._run("SHOW REPLICA STATUS"))
        return False

    def read(self, keys: Iterable[int]) -> Records:
        _, found = self._then_read([], keys)
        return found

    @property
    def _joins_statements(self) -> bool:
        """Whether the driver sends several statements at once, as mysqlclient does."""
        options = self.connection.settings_dict["OPTIONS"]
        is_mysqlclient = hasattr(self.connection.connection, "store_result")
        return is_mysqlclient and bool(options.get("multi_statements", True))

    def _results(self, *statements: str) -> Iterator[Any]:
        """Yield each statement's rows, in one round trip if the driver can."""
        batches = [";".join(statements)] if self._joins_statements else statements
        with (
            self._naming_percona(),
            self.connection.wrap_database_errors,
            closing(self.connection.connection.cursor()) as cursor,
        ):
            for batch in batches:
                cursor.execute(batch)
                yield cursor.fetchall()
                while cursor.nextset():
                    yield cursor.fetchall()

    @contextmanager
    def _naming_percona(self) -> Iterator[None]:
        try:
            yield
        except DatabaseError as error:
            if "prohibits use of GET_LOCK" not in str(error):
                raise
            raise ImproperlyConfigured(
                f"Database {self.connection.alias!r} denies GET_LOCK, without which a"
                " late write could not be stopped. On Percona XtraDB Cluster, send all"
                " writes to one node and set pxc_strict_mode = PERMISSIVE."
            ) from error

    def _run(self, *statements: str) -> Any:
        return list(self._results(*statements))[-1]

    def _change(self, *statements: str) -> Any:
        """Run statements that change records."""
        try:
            return self._run(*statements)
        except DatabaseError as error:
            if error.args[0] not in UNUSABLE:
                raise
            raise NoRecords from error

    def _then_read(
        self, statements: list[str], keys: Iterable[int]
    ) -> tuple[Any, Records]:
        """Run statements and read records. Return the first's row, and the records."""
        read = f"SELECT id, holder FROM {TABLE} WHERE id IN ({numbers(keys)})"
        results = []
        try:
            for rows in self._results(*statements, read):
                results.append(rows)  # Those before an error are needed too.
            self.has_records = True
        except DatabaseError as error:
            if error.args[0] not in UNUSABLE:
                raise
            self.has_records = False
            results.append(())
        first_row = results[0][0] if statements else None
        return first_row, set(results[-1])

    # In a transaction

    def began(self) -> None:
        self._row_count = None
        if self._set_transaction:
            self._fresh_reads = False
        self._set_transaction = ""

    def is_untouched(self, *, watched: bool = True) -> bool:
        if watched:
            return True
        ((level,),) = self._run(f"SELECT {self._level}")
        if level != "REPEATABLE-READ":
            return True  # It keeps no snapshot, so nothing that it ran matters.
        try:
            self._run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        except DatabaseError as error:
            if error.args[0] != IN_TRANSACTION:
                raise
            return False
        return True

    @property
    def _level(self) -> str:
        return "@@tx_isolation" if self._is_mariadb else "@@transaction_isolation"

    def try_lock(self, keys: Sequence[Key], *, untouched: bool) -> Records | None:
        wanted = [key for key, _ in keys]
        exclusive = [key for key, shared in keys if not shared]
        self._taken += exclusive  # First: to release one that was not taken is no harm.
        self._in_atomic = not is_manual(self.connection)
        lock = (
            f"SELECT {_try_all(keys)}, {self._level}, {WRITABLE}, {SERVER},"
            " CONNECTION_ID()"
        )
        found = None
        if self._fresh_reads:
            row, found = self._then_read([lock], wanted)
        else:
            # Under REPEATABLE READ the first read fixes the snapshot, so it must not
            # come before the lock.
            (row,) = self._run(lock)
        locked, level, writable, server, session = row
        self.session = (server, session)
        self.snapshot = level == "REPEATABLE-READ"
        self._fresh_reads = level.startswith("READ-")
        self._writable = bool(writable) and self.takes_records()
        if not locked:
            return None
        if found is not None:
            return found
        if level == "SERIALIZABLE":
            self._fill_gaps(exclusive)
        return self.read(wanted)

    def _fill_gaps(self, keys: list[int]) -> None:
        """Give each key a record of nobody's, which the guard will then evict.

        Under SERIALIZABLE, reading a row that is absent locks the gap where it would
        be, and so holds up the records of other names.
        """
        if keys and self._writable:
            with suppress(NoRecords):
                self._change(f"{_insert(keys, '')} ON DUPLICATE KEY UPDATE id = id")

    def store(self, keys: Iterable[int], holder: str) -> None:
        if not self._writable:
            raise NoRecords
        self._change(_upsert(keys, holder))

    def evict(self, records: Records) -> None:
        if not self._writable:
            raise NoRecords
        keys = {key for key, _ in records}
        can_skip = self.connection.features.has_select_for_update_skip_locked
        if can_skip and not keys.issubset(self._taken):
            # Readers must not wait for each other, and one of them is enough.
            wanted = f"SELECT id FROM {TABLE} WHERE id IN ({numbers(keys)})"
            keys = {key for (key,) in self._change(f"{wanted} FOR UPDATE SKIP LOCKED")}
        if keys:
            self._change(f"DELETE FROM {TABLE} WHERE id IN ({numbers(keys)})")

    def commit_and_release(self) -> bool:
        if not (self._taken and self._in_atomic and commits_plainly(self.connection)):
            return False
        # Turning autocommit on here saves atomic() a round trip.
        self._unread = self._results("COMMIT", *self._releases(), "SET autocommit = 1")
        next(self._unread)  # An error here is the commit's.
        return True

    def release(self) -> None:
        super().release()
        unread = self._unread
        self._unread = iter(())
        self._in_atomic = False
        try:
            with suppress(Error):
                if list(unread):
                    self._taken = []
        finally:
            self.end_write()

    # In autocommit

    def try_store(self, record: FenceRecord) -> bool:
        if not self.takes_records():
            raise NoRecords
        self._row_count = None
        keys = sorted(record.names)
        # It takes no lock, which a process that froze here would keep. Whoever locks
        # after the last test sees the record, as that is committed by then.
        try:
            ((free,),) = self._change(
                _insist(f"{WRITABLE} AND {_all_free(keys)}"),
                _upsert(keys, record.holder),
                f"SELECT {_all_free(keys)}",
            )
        except DatabaseError as error:
            if error.args[0] != REFUSED:
                raise
            ((writable,),) = self._run(f"SELECT {WRITABLE}")
            if not writable:
                raise NoRecords from error
            return False
        return bool(free)

    def try_read(self, keys: Sequence[int]) -> Records | None:
        (free,), found = self._then_read([f"SELECT {_all_free(keys)}"], keys)
        return found if free else None

    def erase(self, records: Records) -> Records:
        # Whoever has the lock is deleting the record, and would make this wait.
        listed = list(records)
        tests = ", ".join(_try(key, shared=True) for key, _ in listed)
        ((writable, *answers),) = self._run(f"SELECT {WRITABLE}, {tests}")
        if not (writable and self.takes_records()):
            return set()
        free = {
            record for record, is_free in zip(listed, answers, strict=True) if is_free
        }
        if free:
            keys = numbers(key for key, _ in free)
            own = f"id IN ({keys}) AND holder IN ({holders_of(free)})"
            self._change(f"DELETE FROM {TABLE} WHERE {own}")
        return records - free

    def purge(self) -> None:
        # A DELETE that had to search would wait for every row that is in use.
        old = f"since < {NOW['mysql']} - {RECORD_LIFE * 10**6}"
        stale = self._change(f"SELECT id, holder FROM {TABLE} WHERE {old} LIMIT 1000")
        if stale:
            self.erase(set(stale))

    def run(self, statement: Statement) -> Any:
        if statement.traits.kind is Kind.BEGIN and not statement.traits.stays_open:
            self._set_transaction = statement.text
        elif statement.traits.kind is not Kind.CONTROL:
            self._set_transaction = ""
        row_count = self._row_count
        self._row_count = None
        if row_count is None or "row_count" not in statement.text.lower():
            return statement.run()
        return statement.run(replace_row_count(statement.text, row_count))

    def try_begin_write(
        self, keys: Sequence[int], limit: float | None
    ) -> Records | None:
        self._taken += keys
        statements = [f"SELECT {_try_all([(key, False) for key in keys])}"]
        if limit is not None:
            # The server hangs up on a process that freezes before it sends the write.
            self._timeout_changed = True
            statements.append(f"SET @distlock_timeout = {USUAL_TIMEOUT}")
            statements.append(f"SET SESSION wait_timeout = {math.ceil(limit)}")
        (locked,), found = self._then_read(statements, keys)
        return found if locked else None

    def write(self, statement: Statement) -> Any:
        if self._set_transaction:  # Our read of the records has used it up.
            self._run(self._set_transaction)
        is_alone = self._set_transaction or "row_count" in statement.text.lower()
        if self._joins_statements and statement.can_be_joined() and not is_alone:
            result = self._write_and_release(statement)
        else:
            result = self.run(statement)
            statement.fetch_ahead()  # Nothing else can be sent before that.
        cursor = statement.call.cursor
        self._row_count = -1 if cursor.description else cursor.rowcount
        return result

    def _write_and_release(self, statement: Statement) -> Any:
        # The write's result comes first. The line break ends a comment.
        result = statement.run(f"{statement.call.sql}\n;{';'.join(self._releases())}")
        driver = self.connection.connection
        with self.connection.wrap_database_errors:
            while driver.next_result() == 0:
                driver.store_result()
        self._taken = []
        self._timeout_changed = False
        return result

    def end_write(self) -> None:
        if self._taken:
            with suppress(Error):  # A connection that is gone has freed them.
                self._run(*self._releases())
            self._taken = []
            self._timeout_changed = False

    def _releases(self) -> list[str]:
        calls = ", ".join(f"RELEASE_LOCK({mysql_name(key)})" for key in self._taken)
        statements = [f"DO {calls}"]
        if self._timeout_changed:
            statements.append(
                f"SET SESSION wait_timeout = {USUAL_TIMEOUT}, @distlock_timeout = NULL"
            )
        return statements
