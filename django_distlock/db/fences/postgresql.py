"""The fence on PostgreSQL: transaction-level advisory locks, and an unlogged table.

Nothing here outlasts a transaction, so it works through a pooler. For the same
reason nothing is prepared, and planning is most of a statement's time. So subqueries
are written as ``ARRAY(...)``, which is planned far sooner than a join or an aggregate.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from django.db import DatabaseError, DataError, Error

from django_distlock.db.fences import postgresql_table as tables
from django_distlock.db.fences.base import (
    Fence,
    FenceRecord,
    Key,
    NoRecords,
    Ran,
    Records,
)
from django_distlock.db.raw import (
    ADVISORY_LOCKS,
    advisory,
    count_leading,
    in_pipeline,
    run_raw,
    sqlstate,
)
from django_distlock.db.statements import Statement
from django_distlock.exceptions import TooManyLocks

#: libpq's status of a connection that is in no transaction.
IDLE = 0
SERIALIZATION_FAILURE = "40001"
#: No such table, column or schema, no privilege, read-only, and unlogged on a standby.
UNUSABLE = {"42P01", "42703", "3F000", "42501", "25006", "0A000"}
#: The statement cannot run in a transaction, or tried to end the one that it was in.
NEEDS_AUTOCOMMIT = {"25001", "2D000"}
#: It shows in the error of ``_insist()``.
REFUSED = "distlock: the fence is busy, or the lock was lost"
IDLE_LIMIT = "idle_in_transaction_session_timeout"
LEVEL = "current_setting('transaction_isolation')"
SERVER = "extract(epoch FROM pg_postmaster_start_time())"
#: How many advisory locks the server may have. All clients share its lock table, and
#: once that is full, nobody can even connect. One call's names always fit.
LOCK_LIMIT = (
    "GREATEST(2048, current_setting('max_locks_per_transaction')::int"
    " * current_setting('max_connections')::int * 3 / 4)"
)
#: Counting them is slow, so a connection does that once for every so many of its own.
COUNT_EVERY = 64


def unless_full(expression: str, adding: int) -> str:
    """Guard SQL that takes more locks. Pass its value to ``check_room()``."""
    total = "(SELECT count(*) FROM pg_locks WHERE locktype = 'advisory')"
    return (
        f"CASE WHEN {total} + {adding} > {LOCK_LIMIT} THEN -{LOCK_LIMIT}"
        f" ELSE ({expression})::int END"
    )


def check_room(answer: int) -> None:
    if answer < 0:
        raise TooManyLocks(
            f"This PostgreSQL server can have at most {-answer} advisory locks, since"
            " all of its clients share one table of locks. A name takes up to two."
            " Commit in batches, use locked_all() for rows, or raise"
            " max_locks_per_transaction."
        )


def _insist(condition: str) -> str:
    """Return a statement that fails unless a condition holds.

    Only an error can stop the statements that follow in the same string.
    """
    return f"SELECT (CASE WHEN {condition} THEN '1' ELSE '{REFUSED}' END)::int;"


def all_of(conditions: list[str]) -> str:
    """Return a condition that tries others in order, and stops at a false one."""
    if len(conditions) == 1:
        return conditions[0]
    return f"{count_leading(conditions)} = {len(conditions)}"


def _try_all(keys: Sequence[Key]) -> str:
    return all_of([advisory("try_advisory_xact_lock", *key) for key in keys])


def _is_refusal(error: DatabaseError) -> bool:
    return isinstance(error, DataError) and REFUSED in str(error)


class PostgreSQLFence(Fence):
    at_entry = True

    def connected(self) -> None:
        super().connected()
        self._is_on_primary = False
        #: Set once the server has refused a record, so as not to fill its log.
        self._read_only = False
        #: Whether ``try_begin_write()`` has begun a transaction of its own.
        self._began = False
        self._forget_transaction()

    def _forget_transaction(self) -> None:
        #: The locks of a ``try_lock()`` that found one busy.
        self._busy: Sequence[Key] = ()
        #: Counts the transaction's locks, even those that a savepoint has undone.
        self._count = 0
        #: What ``try_lock_early()`` has locked and read, for the next ``try_lock()``.
        self._early_keys: set[Key] = set()
        self._early_records: Records = set()

    def _table(self) -> tables.RecordTable:
        if not self._is_on_primary:
            self._is_on_primary = tables.refuse_load_balancing(self.connection)
        return tables.find(self.connection, self.route)

    def holders(self, key: int) -> set[int]:
        query = f"SELECT array_agg(pid) FROM {ADVISORY_LOCKS} WHERE key = {key}"
        (pids,) = run_raw(self.connection, query)
        return set(pids or ())

    def is_held_by(self, other: Fence, key: int) -> bool:
        (server,) = run_raw(self.connection, f"SELECT {SERVER}")
        others_server, others_pid = other.session
        return server == others_server and others_pid in self.holders(key)

    def takes_records(self) -> bool:
        return self._table().exists and not self._read_only

    def read(self, keys: Iterable[int]) -> Records:
        (found,) = self._on_table(f"SELECT {self._table().read(keys)}")
        return tables.parse(found)

    def is_untouched(self, *, watched: bool = True) -> bool:
        if in_pipeline(self.connection):
            run_raw(self.connection, "")  # The status is known only after the results.
        # Both drivers send BEGIN only along with the first statement.
        return bool(self.connection.connection.info.transaction_status == IDLE)

    def _on_table(self, sql: str) -> Any:
        """Run SQL that uses the table of records, and return its first row."""
        try:
            return run_raw(self.connection, sql)
        except DatabaseError as error:
            if sqlstate(error.__cause__) in UNUSABLE:
                tables.forget(self.route)
            raise

    def _check_room(self, adding: int) -> None:
        if self._count % COUNT_EVERY + adding >= COUNT_EVERY:
            (answer,) = run_raw(self.connection, f"SELECT {unless_full('0', adding)}")
            check_room(answer)

    # In a transaction

    def try_lock_early(
        self, keys: Sequence[Key], before: str, condition: str, after: str
    ) -> tuple[bool, int]:
        """Do ``try_lock()``'s work in a request that also takes the store's locks.

        The transaction must have written nothing. The fence is tried after the SQL
        ``before``, if ``condition`` holds. Return whether that all went well, and the
        server's number for the connection. If not, some locks may still be held.
        """
        table = self._table()
        # The records need a later statement than the lock, and psycopg2 returns only
        # the last one's result. So the first signals failure by getting the
        # transaction an id. An error would fill the log, and a setting pins RDS Proxy.
        signal_failure = "pg_current_xact_id()"
        lock = (
            f"SELECT CASE WHEN NOT ({condition}) THEN {signal_failure}"
            f" WHEN NOT {_try_all(keys)} THEN {signal_failure} END;"
        )
        has_locked = "pg_current_xact_id_if_assigned() IS NULL"
        read = self._select_records(table, keys)
        sql = f"{before} {lock} {table.watch_client} {after} {read}, {has_locked}"
        *row, locked = self._on_table(sql)
        found = self._note(table, row)
        if not locked or self.snapshot:
            return False, self.session[1]
        self._early_keys.update(keys)
        self._early_records |= found
        return True, self.session[1]

    def _select_records(self, table: tables.RecordTable, keys: Sequence[Key]) -> str:
        records = table.read(key for key, _ in keys)
        return f"SELECT {records}, {LEVEL}, {SERVER}, pg_backend_pid()"

    def _note(self, table: tables.RecordTable, row: Sequence[Any]) -> Records:
        """Take in the result of ``_select_records()``."""
        found, level, server, pid = row
        self.has_records = table.exists
        self.snapshot = not level.startswith("read ")
        self.session = (server, pid)
        return tables.parse(found)

    def try_lock(self, keys: Sequence[Key], *, untouched: bool) -> Records | None:
        if self._early_keys.issuperset(keys):
            found = self._early_records
            self._early_keys = set()
            self._early_records = set()
            return found
        table = self._table()
        if keys == self._busy:
            # A refusal is an error in the server's log, so a retry asks in another way.
            (locked,) = run_raw(self.connection, f"SELECT {_try_all(keys)}")
            if not locked:
                return None
            lock = ""
        else:
            self._check_room(len(keys))
            self._count += len(keys)
            lock = f"SAVEPOINT fence; {_insist(_try_all(keys))} RELEASE fence;"
        # The records are read by a statement of their own. One that also took the
        # lock would see the table as it was a moment before the lock was free.
        read = table.watch_client + self._select_records(table, keys)
        try:
            found = self._note(table, self._on_table(lock + read))
        except DatabaseError as error:
            if not _is_refusal(error):
                raise
            run_raw(self.connection, "ROLLBACK TO fence; RELEASE fence")
            self._busy = keys
            return None
        if self.snapshot and untouched:
            self._begin_again(keys)
            return self._note(table, run_raw(self.connection, read))
        if self.snapshot:
            return {each for each in found if self._is_unchanged(table, each)}
        return found

    def _is_unchanged(self, table: tables.RecordTable, record: tuple[int, str]) -> bool:
        """Return whether a record is still as the transaction's snapshot shows it."""
        try:
            return self._change(f"SELECT {table.lock_own({record})}")
        except NoRecords:
            return True  # A read-only transaction has no write to stop.

    def _begin_again(self, keys: Sequence[Key]) -> None:
        """Drop a snapshot that was taken by nothing but the locking itself."""
        held = [*self.held, *keys]

        def select(action: str) -> str:
            calls = ", ".join(f"{advisory(action, *key)}::text" for key in held)
            return f"SELECT ARRAY[{calls}];"

        # Session locks carry the fence over into a new, equally empty transaction.
        run_raw(
            self.connection,
            f"{select('advisory_lock')} COMMIT AND CHAIN;"
            f"{select('advisory_xact_lock')} {select('advisory_unlock')}",
        )

    def _change(self, sql: str) -> bool:
        """Change records in the caller's transaction, which a refusal must not end.

        Return False if one has changed since the transaction's snapshot.
        """
        try:
            run_raw(self.connection, f"SAVEPOINT fence; {sql}; RELEASE fence")
        except DatabaseError as error:
            code = sqlstate(error.__cause__)
            if code not in UNUSABLE and code != SERIALIZATION_FAILURE:
                raise
            run_raw(self.connection, "ROLLBACK TO fence; RELEASE fence")
            if code in UNUSABLE:
                raise NoRecords from error
            return False
        return True

    def store(self, keys: Iterable[int], holder: str) -> None:
        if not self._change(self._table().insert(keys, holder)):
            raise NoRecords

    def evict(self, records: Records) -> None:
        table = self._table()
        if not self.snapshot:
            self._change(table.evict(records))
            return
        for record in records:  # One that has just been erased must not save the rest.
            self._change(table.evict({record}))

    def release(self) -> None:
        super().release()
        self._forget_transaction()

    # In autocommit

    def _store_sql(
        self, table: tables.RecordTable, record: FenceRecord, condition: str
    ) -> str:
        if self._read_only or not table.exists:
            raise NoRecords
        self._check_room(len(record.names))
        lock = _try_all([(key, False) for key in sorted(record.names)])
        return (
            f"{_insist(f'{condition} AND {lock}')} {table.delete_last(record.names)};"
            f" {table.insert(record.names, record.holder)};"
        )

    def try_store(self, record: FenceRecord) -> bool:
        if self._busy and self.try_read(sorted(record.names)) is None:
            return False  # Asked first, as a refusal is an error in the server's log.
        sql = self._store_sql(self._table(), record, "TRUE")
        if self.is_untouched():  # With one snapshot, it could miss the last record.
            sql = f"SET LOCAL transaction_isolation = 'read committed'; {sql}"
        try:
            self._on_table(sql)
        except DatabaseError as error:
            if _is_refusal(error):
                self._busy = list(record.keys)
                return False
            if sqlstate(error.__cause__) not in UNUSABLE:
                raise
            self._read_only = True
            raise NoRecords from error
        self._busy = ()
        return True

    def try_store_with(self, record: FenceRecord, statement: Statement) -> Ran | None:
        table = self._table()
        if not (table.reads_committed and self._can_join(statement)):
            return None
        sql = self._store_sql(table, record, f"{LEVEL} = 'read committed'")
        return self._run_after(table.watch_client + sql, statement)

    def try_read(self, keys: Sequence[int]) -> Records | None:
        # It also waits for a writer's transaction, whose result it must see.
        free = _try_all([(key, True) for key in keys])
        read = self._table().read(keys)
        (found,) = self._on_table(f"SELECT CASE WHEN {free} THEN {read} END")
        return None if found is None else tables.parse(found)

    def erase(self, records: Records) -> Records:
        table = self._table()
        if not table.exists:
            return set()
        (left,) = self._on_table(table.erase(records))
        return {each for each in records if tables.row_id(*each) in left}

    def purge(self) -> None:
        table = self._table()
        if table.exists:
            self._on_table(table.purge())

    def _can_join(self, statement: Statement) -> bool:
        options = self.connection.settings_dict["OPTIONS"]
        if options.get("server_side_binding") or in_pipeline(self.connection):
            return False  # Both send one statement at a time.
        return statement.can_be_joined() and self.is_untouched()

    def try_checked_write(self, wanted: Records, statement: Statement) -> Ran | None:
        table = self._table()
        if self._read_only or not (table.exists and self._can_join(statement)):
            return None
        locks = sorted((key, True) for key, _ in wanted)
        self._check_room(len(locks))
        still_own = f"cardinality({table.lock_own(wanted)}) = {len(wanted)}"
        check = _insist(f"CASE WHEN {_try_all(locks)} THEN {still_own} END")
        return self._run_after(table.watch_client + check, statement)

    def _run_after(self, sql: str, statement: Statement) -> Ran | None:
        """Run our SQL and then the caller's. Return ``None`` if nothing was done.

        The statements of one string are one transaction. A process that freezes cannot
        keep it open, and it costs no round trip.
        """
        if statement.call.params is not None:
            sql = sql.replace("%", "%%")
        try:
            result = statement.run(f"{sql}\n{statement.call.sql}")
        except DatabaseError as error:
            if sqlstate(error.__cause__) in UNUSABLE:
                tables.forget(self.route)
                return None  # Running them apart shows whose error it is.
            if _is_refusal(error):
                return None
            raise
        cursor = statement.call.cursor.cursor
        if hasattr(cursor, "pgresult"):  # psycopg 3 starts at the first result.
            while cursor.nextset():
                pass
        return Ran(result)

    def try_begin_write(
        self, keys: Sequence[int], limit: float | None
    ) -> Records | None:
        table = self._table()
        self._check_room(len(keys))
        begin = ""
        if self.is_untouched():  # Otherwise the caller has sent a BEGIN of its own.
            self._began = True
            begin = f"BEGIN; {table.watch_client}"
            if limit is not None:
                begin += f"SET LOCAL {IDLE_LIMIT} = {math.ceil(limit * 1000)};"
        self.has_records = table.exists
        locked = _try_all([(key, True) for key in keys])
        read = table.read(keys, lock=not self._read_only)
        try:
            (found,) = self._on_table(
                f"{begin} SELECT CASE WHEN {locked} THEN {read} END"
            )
        except DatabaseError as error:
            if (
                not self._began
                or self._read_only
                or sqlstate(error.__cause__) != "25006"
            ):
                raise
            self._read_only = True
            return None
        return None if found is None else tables.parse(found)

    def write(self, statement: Statement) -> Any:
        try:
            result = statement.run()
        except DatabaseError as error:
            if not (self._began and sqlstate(error.__cause__) in NEEDS_AUTOCOMMIT):
                raise
            self.end_write()
            return statement.run()  # It has been checked a moment ago.
        if self._began and statement.traits.stays_open:
            self._began = False  # The transaction is now the caller's.
            run_raw(self.connection, f"SET LOCAL {IDLE_LIMIT} TO DEFAULT")
        self.commit_write()
        return result

    def commit_write(self) -> None:
        if self._began:
            run_raw(self.connection, "COMMIT")
            self._began = False

    def end_write(self) -> None:
        if self._began:
            self._began = False
            with suppress(Error):  # A connection that is gone has rolled back.
                run_raw(self.connection, "ROLLBACK")
