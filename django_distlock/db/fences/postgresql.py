"""The fence on PostgreSQL: transaction-level advisory locks, and an unlogged table.

Nothing here outlasts a transaction, so it works through a pooler. For the same
reason nothing is prepared, and planning is most of a statement's time. So subqueries
are written as ``ARRAY(...)``, which is planned far sooner than a join or an aggregate.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from django.db import DatabaseError, DataError, Error
from django.db.models.signals import post_migrate

from django_distlock.db.fences.base import (
    TABLE,
    Fence,
    Holders,
    Key,
    NoRecords,
    Statement,
    numbers,
)
from django_distlock.db.raw import (
    ADVISORY_LOCKS,
    NOW,
    advisory,
    count_leading,
    run_raw,
    sqlstate,
)
from django_distlock.exceptions import TooManyLocks

#: libpq's status of a connection that is in no transaction.
IDLE = 0
SERIALIZATION_FAILURE = "40001"
#: No such table or schema, no privilege, read-only, and an unlogged table on a standby.
UNUSABLE = {"42P01", "3F000", "42501", "25006", "0A000"}
#: It shows in the error of ``_insist()``.
REFUSED = "distlock: the fence is busy, or the lock was lost"
#: How many advisory locks the server may have. All clients share its lock table, and
#: once that is full, nobody can even connect. One call's names always fit.
LOCK_LIMIT = (
    "GREATEST(2048, current_setting('max_locks_per_transaction')::int"
    " * current_setting('max_connections')::int * 3 / 4)"
)
#: Counting them is slow, so a connection does that once for every so many of its own.
COUNT_EVERY = 64

PROBE = f"""
    SELECT (
        SELECT format('%I.%I', nspname, relname)
        FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE relname = '{TABLE}' AND NOT pg_is_in_recovery()
            AND has_schema_privilege(relnamespace, 'USAGE')
            AND has_table_privilege(pg_class.oid, 'SELECT')
        ORDER BY nspname <> 'public', pg_class.oid LIMIT 1
    ), version(), current_setting('server_version_num')::int
"""


class Server(NamedTuple):
    #: The table of records, with its schema, since tenants change the search path.
    table: str | None
    #: SQL that has the server end a killed client's statement, and so free its locks.
    watch_client: str


# By database and role. A mistake about the table would abort the caller's
# transaction, so it is looked up first, and remembered once it has been found.
_servers: dict[object, Server] = {}
post_migrate.connect(lambda **kwargs: _servers.clear(), weak=False)


def watch_client_sql(version: str, number: int) -> str:
    """Return ``Server.watch_client``, which is empty where the server refuses it."""
    windows = re.search("Visual C|msvc|mingw|windows", version)
    can_watch = "linux" in version if number < 150000 else not windows
    return "SET LOCAL client_connection_check_interval = 250;" if can_watch else ""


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


def _parse(records: list[str]) -> Holders:
    return {int(key): holder for key, holder in map(str.split, records)}


class PostgreSQLFence(Fence):
    at_entry = True

    #: The locks of a ``try_lock()`` that found one busy, until the transaction ends.
    _busy: Sequence[Key] = ()
    #: Whether ``try_begin_write()`` has begun a transaction of its own.
    _began = False

    def connected(self) -> None:
        super().connected()
        settings = self.connection.settings_dict
        role = settings["USER"], settings["OPTIONS"].get("assume_role")
        self._login = self.address, role
        #: Set once the server has refused a record, so as not to fill its log.
        self._read_only = False
        #: Counts the transaction's locks, even those that a savepoint has undone.
        self._count = 0
        #: What ``try_lock_early()`` has locked and read, for the next ``try_lock()``.
        self._early_keys: set[Key] = set()
        self._early_records: Holders = {}

    def server(self) -> Server:
        if known := _servers.get(self._login):
            return known
        table, version, number = run_raw(self.connection, PROBE)
        server = Server(table, watch_client_sql(version, number))
        if table:
            _servers[self._login] = server
        return server

    def holders(self, key: int) -> set[int]:
        query = f"SELECT array_agg(pid) FROM {ADVISORY_LOCKS} WHERE key = {key}"
        return set(run_raw(self.connection, query)[0] or ())

    def is_untouched(self) -> bool:
        # Both drivers send BEGIN only along with the first statement.
        return bool(self.connection.connection.info.transaction_status == IDLE)

    def try_lock_early(
        self, keys: Sequence[Key], before: str, condition: str, after: str
    ) -> tuple[bool, int]:
        """Do ``try_lock()``'s work in a request that also takes the store's locks.

        The transaction must have written nothing. The fence is tried after the SQL
        ``before``, if ``condition`` holds. Return whether that all went well, and the
        server's number for the connection. If not, some locks may still be held.
        """
        server = self.server()
        # The records need a later statement than the lock, and psycopg2 returns only
        # the last one's result. So the first signals failure by getting the
        # transaction an id. An error would fill the log, and a setting pins RDS Proxy.
        locked, found, level, pid = self._on_table(
            f"{before} SELECT CASE WHEN NOT ({condition}) THEN pg_current_xact_id()"
            f" WHEN NOT {_try_all(keys)} THEN pg_current_xact_id() END;"
            f" {server.watch_client} {after}"
            " SELECT pg_current_xact_id_if_assigned() IS NULL,"
            f" {self._read(server, [key for key, _ in keys])},"
            " current_setting('transaction_isolation'), pg_backend_pid()",
        )
        self.snapshot = not level.startswith("read ")
        if locked := locked and not self.snapshot:
            self.has_records = server.table is not None
            self._early_keys.update(keys)
            self._early_records |= _parse(found)
        return locked, pid

    def try_lock(self, keys: Sequence[Key], *, untouched: bool) -> Holders | None:
        server = self.server()
        early_keys, self._early_keys = self._early_keys, set()
        early_records, self._early_records = self._early_records, {}
        if early_keys.issuperset(keys):
            return early_records
        if keys != self._busy:
            self._check_room(len(keys))
            self._count += len(keys)
        # The records are read by a statement of their own. One that also took the
        # lock would see the table as it was a moment before the lock was free.
        read = (
            f"SELECT {self._read(server, [key for key, _ in keys])},"
            " current_setting('transaction_isolation')"
        )
        if keys == self._busy:  # No more errors in the server's log.
            if not run_raw(self.connection, f"SELECT {_try_all(keys)}")[0]:
                return None
            lock = ""
        else:
            lock = f"SAVEPOINT fence; {_insist(_try_all(keys))} RELEASE fence;"
        try:
            found, level = self._on_table(lock + server.watch_client + read)
        except DataError as error:
            if REFUSED not in str(error):
                raise
            run_raw(self.connection, "ROLLBACK TO fence; RELEASE fence")
            self._busy = keys
            return None
        self.has_records = server.table is not None
        self.snapshot = not level.startswith("read ")
        if self.snapshot and untouched:
            self._begin_again(keys)
            found, _ = run_raw(self.connection, server.watch_client + read)
        elif self.snapshot and found:
            return self._read_latest(server, _parse(found))
        return _parse(found)

    def _read_latest(self, server: Server, found: Holders) -> Holders:
        """Return no records if one has changed since the transaction's snapshot."""
        read = self._read(server, found, " FOR SHARE")
        try:
            with suppress(NoRecords):  # A read-only transaction has no write to stop.
                self._change(f"SELECT {read}")
        except DatabaseError as error:
            if sqlstate(error.__cause__) != SERIALIZATION_FAILURE:
                raise
            run_raw(self.connection, "ROLLBACK TO fence; RELEASE fence")
            return {}
        return found

    def _check_room(self, adding: int) -> None:
        if self._count % COUNT_EVERY + adding >= COUNT_EVERY:
            sql = f"SELECT {unless_full('0', adding)}"
            check_room(run_raw(self.connection, sql)[0])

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

    def _read(self, server: Server, keys: Iterable[int], locking: str = "") -> str:
        if server.table is None:
            return "'{}'::text[]"
        return (
            f"ARRAY(SELECT concat(id, ' ', holder) FROM {server.table}"
            f" WHERE id IN ({numbers(keys)}){locking})"
        )

    def _on_table(self, sql: str) -> Any:
        """Run SQL that uses the table of records, and return its first row."""
        try:
            return run_raw(self.connection, sql)
        except DatabaseError as error:
            self._mind_table(error)
            raise

    def _mind_table(self, error: DatabaseError) -> None:
        """Look the table up again, after an error that says that it has gone."""
        if sqlstate(error.__cause__) in UNUSABLE:
            _servers.pop(self._login, None)

    def _upsert(self, table: str, keys: Iterable[int], holder: str, when: str) -> str:
        return (
            f"INSERT INTO {table} (id, holder, since)"
            f" SELECT unnest('{{{numbers(keys)}}}'::bigint[]), '{holder}',"
            f" {NOW['postgresql']} WHERE {when}"
            " ON CONFLICT (id) DO UPDATE"
            " SET holder = excluded.holder, since = excluded.since RETURNING 1"
        )

    def _change(self, sql: str) -> None:
        """Change records in the caller's transaction, which a refusal must not end."""
        try:
            run_raw(self.connection, f"SAVEPOINT fence; {sql}; RELEASE fence")
        except DatabaseError as error:
            if sqlstate(error.__cause__) not in UNUSABLE:
                raise
            run_raw(self.connection, "ROLLBACK TO fence; RELEASE fence")
            raise NoRecords from error

    def store(self, keys: Iterable[int], holder: str) -> None:
        self._change(self._upsert(self.server().table or TABLE, keys, holder, "TRUE"))

    def evict(self, keys: Iterable[int]) -> None:
        table = self.server().table
        self._change(f"DELETE FROM {table} WHERE id IN ({numbers(keys)})")

    def release(self) -> None:
        super().release()
        self._busy = ()
        self._count, self._early_keys, self._early_records = 0, set(), {}

    def try_store(self, keys: Sequence[int], holder: str) -> bool:
        server, locks = self.server(), [(key, False) for key in keys]
        if server.table is None or self._read_only:
            raise NoRecords
        self._check_room(len(locks))
        upsert = self._upsert(server.table, keys, holder, _try_all(locks))
        try:
            return self._on_table(upsert) is not None
        except DatabaseError as error:
            if sqlstate(error.__cause__) == SERIALIZATION_FAILURE:
                return False
            if sqlstate(error.__cause__) not in UNUSABLE:
                raise
            self._read_only = True
            raise NoRecords from error

    def try_read(self, keys: Sequence[int]) -> Holders | None:
        # It also waits for a writer's transaction, whose result it must see.
        free = _try_all([(key, True) for key in keys])
        read = f"SELECT CASE WHEN {free} THEN {self._read(self.server(), keys)} END"
        (found,) = self._on_table(read)
        return None if found is None else _parse(found)

    def erase(self, keys: Iterable[int], holder: str) -> None:
        table, wanted = self.server().table, self._own_or_old(keys, holder)
        run_raw(
            self.connection,
            f"DELETE FROM {table} WHERE id = ANY (ARRAY("
            f"SELECT id FROM {table} WHERE {wanted} FOR UPDATE SKIP LOCKED))",
        )

    def try_checked_write(
        self, statement: Statement, wanted: Holders
    ) -> tuple[bool, Any]:
        # The statements of one string are one transaction. A process that freezes
        # cannot keep it open, and it costs no round trip.
        server, options = self.server(), self.connection.settings_dict["OPTIONS"]
        if options.get("server_side_binding") or not statement.can_be_joined:
            return False, None
        if server.table is None or not self.is_untouched():
            return False, None
        locks = [(key, True) for key in sorted(wanted)]
        self._check_room(len(locks))
        holders = ", ".join({f"'{holder}'" for holder in wanted.values()})
        # FOR SHARE reads a record as it is now, and keeps it so until the commit.
        still_own = (
            f"cardinality(ARRAY(SELECT id FROM {server.table} WHERE id IN"
            f" ({numbers(wanted)}) AND holder IN ({holders}) FOR SHARE))"
            f" = {len(wanted)}"
        )
        check = server.watch_client + _insist(
            f"CASE WHEN {_try_all(locks)} THEN {still_own} END"
        )
        if statement.params is not None:
            check = check.replace("%", "%%")
        try:
            result = statement.run(f"{check} {statement.sql}")
        except DatabaseError as error:
            self._mind_table(error)
            if not (isinstance(error, DataError) and REFUSED in str(error)):
                raise
            return False, None
        cursor = statement.context["cursor"].cursor
        if hasattr(cursor, "pgresult"):  # psycopg 3 starts at the first result.
            for _ in range(check.count(";")):
                cursor.nextset()
        return True, result

    def try_begin_write(self, keys: Sequence[int], lease: float) -> Holders | None:
        server, locks, begin = self.server(), [(key, True) for key in keys], ""
        self._check_room(len(locks))
        if self.is_untouched():  # Otherwise the caller has sent a BEGIN of its own.
            self._began = True
            begin = (
                f"BEGIN; {server.watch_client} SET LOCAL"
                f" idle_in_transaction_session_timeout = {math.ceil(lease * 1000)};"
            )
        read = self._read(server, keys, "" if self._read_only else " FOR SHARE")
        self.has_records = server.table is not None
        (found,) = self._on_table(
            f"{begin} SELECT CASE WHEN {_try_all(locks)} THEN {read} END",
        )
        return None if found is None else _parse(found)

    def write(self, statement: Statement) -> Any:
        result = statement.run()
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
