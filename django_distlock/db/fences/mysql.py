"""The fence on MySQL and MariaDB: named locks, and a table.

Named locks have no shared mode, so a reader waits for a writer but does not hold one
off. They belong to the connection, and have to be released after the transaction.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, Error

from django_distlock.compat.connections import commits_plainly, is_manual
from django_distlock.db.fences.base import (
    TABLE,
    Fence,
    Holders,
    Key,
    NoRecords,
    Statement,
    numbers,
)
from django_distlock.db.raw import NOW, count_leading, mysql_name

#: No such table, no privilege, LOCK TABLES without it, and three kinds of read-only.
UNUSABLE = {1146, 1142, 1100, 1290, 1792, 1836}
#: A privileged user gets past ``read_only``, and a record written on a replica would
#: stop its replication. Some servers spell the setting out.
WRITABLE = "CONCAT(@@read_only) IN ('0', 'OFF')"
#: The caller's own ``wait_timeout``. The server remembers it, so that an interrupt
#: cannot make us forget it.
USUAL_TIMEOUT = "CAST(COALESCE(@distlock_timeout, @@wait_timeout) AS UNSIGNED)"


def _all(conditions: list[str]) -> str:
    return f"{count_leading(conditions)} = {len(conditions)}"


def _try_all(keys: Sequence[Key]) -> str:
    return _all(
        [
            f"COALESCE(IS_USED_LOCK({mysql_name(key)}) = CONNECTION_ID(), 1)"
            if shared
            else f"GET_LOCK({mysql_name(key)}, 0) <=> 1"
            for key, shared in keys
        ]
    )


def _all_free(keys: Iterable[int]) -> str:
    return _try_all([(key, True) for key in keys])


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
        #: Whether the transaction is an ``atomic()`` block's.
        self._in_atomic = False
        #: The answers to the statements that followed a COMMIT.
        self._unread: Iterator[Any] = iter(())

    def key(self, prefix: str, name: str) -> int:
        # Named locks are server-wide.
        return super().key(f"{self.connection.settings_dict['NAME']}/{prefix}", name)

    def holders(self, key: int) -> set[int]:
        ((session,),) = self._run(f"SELECT IS_USED_LOCK({mysql_name(key)})")
        return {session} if session else set()

    @property
    def _joins_statements(self) -> bool:
        """Whether the driver sends several statements at once, as mysqlclient does."""
        options = self.connection.settings_dict["OPTIONS"]
        native = type(self.connection.connection).__module__.startswith("MySQLdb")
        return native and bool(options.get("multi_statements", True))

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

    @contextmanager
    def _on_table(self) -> Iterator[None]:
        try:
            yield
        except DatabaseError as error:
            if error.args[0] not in UNUSABLE:
                raise
            raise NoRecords from error

    def _then_read(
        self, statements: list[str], keys: Iterable[int]
    ) -> tuple[Any, Holders]:
        """Run statements and read records. Return the first's row, and the records."""
        read = f"SELECT id, holder FROM {TABLE} WHERE id IN ({numbers(keys)})"
        results, self.has_records = [], False
        with suppress(NoRecords), self._on_table():
            for rows in self._results(*statements, read):
                results.append(rows)  # Those before an error are needed too.
            self.has_records = True
        first = results[0][0] if statements else None
        return first, dict(results[-1]) if self.has_records else {}

    def try_lock(self, keys: Sequence[Key], *, untouched: bool) -> Holders | None:
        # Noted first: to release one that was not taken does no harm.
        self._taken += [key for key, shared in keys if not shared]
        self._in_atomic = not is_manual(self.connection)
        mariadb = "mariadb" in self.connection.connection.get_server_info().lower()
        variable = "@@tx_isolation" if mariadb else "@@transaction_isolation"
        lock, wanted = f"SELECT {_try_all(keys)}, {variable}", [key for key, _ in keys]
        if self._fresh_reads:
            (locked, level), found = self._then_read([lock], wanted)
        else:
            # Under REPEATABLE READ the first read fixes the snapshot, so it must not
            # come before the lock.
            ((locked, level),) = self._run(lock)
            if locked and level == "SERIALIZABLE":
                self._fill_gaps([key for key, shared in keys if not shared])
            found = self._then_read([], wanted)[1] if locked else {}
        self.snapshot = level == "REPEATABLE-READ"
        self._fresh_reads = level.startswith("READ-")
        return found if locked else None

    def _fill_gaps(self, keys: list[int]) -> None:
        """Give each key a record of nobody's, which the guard will then evict.

        Under SERIALIZABLE, reading a row that is absent locks the gap where it would
        be, and so holds up the records of other names.
        """
        if keys:
            with suppress(NoRecords), self._on_table():
                insert = self._insert(keys, "", WRITABLE)
                self._run(f"{insert} ON DUPLICATE KEY UPDATE id = id")

    def _insert(self, keys: Iterable[int], holder: str, when: str) -> str:
        rows = " UNION ALL ".join(f"SELECT {key} AS n" for key in keys)
        return (
            f"INSERT INTO {TABLE} (id, holder, since)"
            f" SELECT n, '{holder}', {NOW['mysql']} FROM ({rows}) AS r WHERE {when}"
        )

    def _upsert(self, keys: Iterable[int], holder: str, when: str) -> str:
        return (
            f"{self._insert(keys, holder, when)}"
            f" ON DUPLICATE KEY UPDATE holder = '{holder}', since = {NOW['mysql']}"
        )

    def store(self, keys: Iterable[int], holder: str) -> None:
        with self._on_table():
            self._run(self._upsert(keys, holder, WRITABLE))

    def evict(self, keys: Iterable[int]) -> None:
        with self._on_table():
            self._run(
                f"DELETE FROM {TABLE} WHERE id IN ({numbers(keys)}) AND {WRITABLE}"
            )

    def commit_and_release(self) -> bool:
        if not (self._taken and self._in_atomic and commits_plainly(self.connection)):
            return False
        # Turning autocommit on here saves atomic() a round trip.
        self._unread = self._results("COMMIT", *self._releases(), "SET autocommit = 1")
        next(self._unread)  # An error here is the commit's.
        return True

    def release(self) -> None:
        super().release()
        unread, self._unread, self._in_atomic = self._unread, iter(()), False
        try:
            with suppress(Error):
                if list(unread):
                    self._taken = []
        finally:
            self._release()

    def try_store(self, keys: Sequence[int], holder: str) -> bool:
        # It takes no lock, which a process that froze here would keep. Whoever locks
        # after the last test sees the record, as that is committed by then.
        with self._on_table():
            ((free, writable),) = self._run(
                f"SET @distlock_free = ({WRITABLE} AND {_all_free(keys)})",
                self._upsert(keys, holder, "@distlock_free"),
                f"SELECT @distlock_free AND ({_all_free(keys)}), {WRITABLE}",
            )
        if not writable:
            raise NoRecords
        return bool(free)

    def try_read(self, keys: Sequence[int]) -> Holders | None:
        (free,), found = self._then_read([f"SELECT {_all_free(keys)}"], keys)
        return found if free else None

    def erase(self, keys: Iterable[int], holder: str) -> None:
        # Whoever has the lock has deleted the record, and would make this wait.
        self._run(
            f"SET @distlock_free = ({WRITABLE} AND {_all_free(keys)})",
            f"DELETE FROM {TABLE} WHERE @distlock_free"
            f" AND {self._own_or_old(keys, holder)}",
        )

    def try_begin_write(self, keys: Sequence[int], lease: float) -> Holders | None:
        self._timeout_changed = True
        self._taken += keys
        # The server hangs up on a process that freezes before it has sent the write.
        (locked,), found = self._then_read(
            [
                f"SELECT {_try_all([(key, False) for key in keys])}",
                f"SET @distlock_timeout = {USUAL_TIMEOUT}",
                f"SET SESSION wait_timeout = {math.ceil(lease)}",
            ],
            keys,
        )
        return found if locked else None

    def write(self, statement: Statement) -> Any:
        if not (self._joins_statements and statement.can_be_joined):
            return statement.run()
        # The release goes along with the write, whose result comes first. The line
        # break ends a comment.
        sql = statement.sql.rstrip().removesuffix(";")
        result = statement.run(f"{sql}\n;{';'.join(self._releases())}")
        raw = self.connection.connection
        with self.connection.wrap_database_errors:
            while raw.next_result() == 0:
                raw.store_result()
        self._taken, self._timeout_changed = [], False
        return result

    def end_write(self) -> None:
        self._release()

    def _release(self) -> None:
        if self._taken:
            with suppress(Error):  # A connection that is gone has freed them.
                self._run(*self._releases())
            self._taken, self._timeout_changed = [], False

    def _releases(self) -> list[str]:
        calls = ", ".join(f"RELEASE_LOCK({mysql_name(key)})" for key in self._taken)
        if not self._timeout_changed:
            return [f"DO {calls}"]
        restore = (
            f"SET SESSION wait_timeout = {USUAL_TIMEOUT}, @distlock_timeout = NULL"
        )
        return [f"DO {calls}", restore]
