"""Locks as lease rows, on the database's clock.

Each claim is a row with a ticket. Tickets are drawn under a counter row's lock,
so a name's rows commit in ticket order and form its queue. A row counts until it
is deleted, which anyone may do once it has expired.
"""

from __future__ import annotations

import os
import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import Claim, count_granted, read_note
from django_distlock.backends.sql import COUNTERS, LockDatabase, WaitQueues, quoted
from django_distlock.conf import BackendConfig
from django_distlock.db.connections import Rows, SideConnection, StatementError
from django_distlock.db.raw import in_memory, lock_file
from django_distlock.records import LockRecord
from django_distlock.utils import batches
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import digest
from django_distlock.utils.pool import Pool
from django_distlock.utils.waiting import Pause, backoff

LEASES = "django_distlock_lease"
CLAIM_ID = re.compile(r"[0-9a-f-]+")
#: Counter rows. More let more names be claimed at once; the number is stored state.
STRIPES = 8
#: Rows that a waiter reads while its turn is not next, however long the queue is.
WINDOW = 16
#: The bounds of the gap between polls, in seconds.
QUICKEST = 0.001
SLOWEST = 0.25
#: The shortest gap on a server so full that each poll needs a new connection.
RECONNECTING = 0.05
#: With one for the history, a process then has at most three connections.
POOL_SIZE = 2
#: Claims that one transaction changes, so that each is quick and counts by itself.
BATCH_SIZE = 500


@dataclass(slots=True)
class LeaseState:
    """A claim's ``state``, from just before its row is written."""

    #: The ``wait_time`` that the row's note has.
    noted_wait: float | None = 0


LeaseClaim = Claim[LeaseState]


class LeaseRow(NamedTuple):
    id: str
    shared: bool
    limit: int
    note: str


def _stripe(key: str) -> int:
    """Return the id of the counter row that a name's tickets are drawn from."""
    return int(key[:2], 16) % STRIPES + 1


def _front(claim: LeaseClaim) -> int:
    """Return how many rows are likely to show a name's holders and its next waiter."""
    return WINDOW if claim.shared else claim.limit + 1


class SQLiteConnection(SideConnection):
    """To a file beside the database, which holds its locks.

    SQLite has one writer at a time, so rows in the database itself could not change
    while the caller's transaction is writing.
    """

    SCHEMA = """
        PRAGMA journal_mode = WAL;
        PRAGMA synchronous = NORMAL;
        CREATE TABLE IF NOT EXISTS django_distlock_counter (
            id INTEGER PRIMARY KEY, value INTEGER NOT NULL
        );
        CREATE TABLE IF NOT EXISTS django_distlock_lease (
            id TEXT PRIMARY KEY, scope TEXT NOT NULL, digest TEXT NOT NULL,
            ticket INTEGER NOT NULL, capacity INTEGER NOT NULL,
            expires INTEGER NOT NULL, note TEXT NOT NULL
        );
        CREATE INDEX IF NOT EXISTS django_distlock_lease_digest
            ON django_distlock_lease (digest, ticket);
    """

    def __init__(self, template: BaseDatabaseWrapper, io_timeout: float) -> None:
        self.path = lock_file(template.settings_dict["NAME"])
        self.inode: int | None = None
        try:
            self.raw = sqlite3.connect(
                self.path, timeout=0, isolation_level=None, check_same_thread=False
            )
        except sqlite3.Error as error:
            raise StatementError(error) from error

    def transact(self, statements: Sequence[str], io_timeout: float) -> Rows:
        """The last statement runs just after the others' transaction."""
        # SQLite's own wait sleeps for up to 100 ms at a time, and blocks gevent.
        deadline = monotonic() + io_timeout
        gaps = backoff(0.0001, 0.005)
        *writes, last = statements
        while True:
            try:
                self._check_file()
                if writes:
                    # In one call, so that no signal handler runs with the file locked.
                    self.raw.executescript(f"BEGIN IMMEDIATE;{';'.join(writes)};COMMIT")
                    writes = []
                cursor = self.raw.execute(last)
                return cursor.fetchall() if cursor.description else [[cursor.rowcount]]
            except (sqlite3.Error, OSError) as error:
                if "database is locked" not in str(error):
                    raise StatementError(error) from error
                self.raw.rollback()
                if monotonic() > deadline:
                    raise TimeoutError("the lock file stayed busy") from error
                time.sleep(next(gaps))

    def _check_file(self) -> None:
        if self.inode is None:
            self.raw.executescript(self.SCHEMA)
            self.inode = os.stat(self.path).st_ino
        elif os.stat(self.path).st_ino != self.inode:
            raise StatementError("the lock file was replaced")

    def close(self) -> None:
        # While a traceback has a cursor, closing alone would keep the write lock.
        with suppress(sqlite3.Error):
            self.raw.rollback()
        self.raw.close()

    def disown(self) -> None:
        # While it is open, SQLite believes that the child has the parent's file locks.
        self.raw.close()


class TableBackend(BaseBackend[LeaseState]):
    supports_push = False

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.db = LockDatabase(self, options=[], pool_size=POOL_SIZE)
        self.on_sqlite = self.db.vendor == "sqlite"
        if in_memory(self.db.wrapper):
            raise config.error(
                "an in-memory database has no file to keep locks beside."
                " Leave BACKEND out, and the right one is chosen."
            )
        if self.on_sqlite:
            self.location = lock_file(self.database_name)
            self.db.pool = Pool(partial(SQLiteConnection, self.db.wrapper), 1)
        self.waiting = WaitQueues()

    def take(self, claims: Sequence[LeaseClaim]) -> None:
        keys = [self._digest(claim.name) for claim in claims]
        rows = []
        for claim, key in zip(claims, keys, strict=True):
            claim.state = LeaseState()
            ticket = f"(SELECT value FROM {COUNTERS} WHERE id = {_stripe(key)})"
            capacity = 0 if claim.shared else claim.limit
            rows.append(
                f"('{claim.id}', '{self.db.scope}', '{key}', {ticket}, {capacity},"
                f" {self.db.expiry}, '{claim.note().hex()}')"
            )
        insert = (
            f"INSERT INTO {LEASES} (id, scope, digest, ticket, capacity, expires, note)"
            f" VALUES {', '.join(rows)}"
        )
        sent = monotonic()
        queues = self._queues(
            f"digest IN ({quoted(keys)})",
            self.db.count_up([_stripe(key) for key in keys]),
            # The rows are there already if the answer to a first try was lost.
            self.db.upsert(insert, f"expires = {self.db.expiry}"),
            window=_front(claims[0]) if len(claims) == 1 else None,
            io_timeout=self.io_timeout_for(claims[0]),
        )
        for index, claim in enumerate(claims):
            claim.confirm(sent, self.lease)
            queue = queues[keys[index]]
            if all(row.id != claim.id for row in queue[: count_granted(queue)]):
                self._withdraw(claims[index + 1 :])
                return
            claim.grant(sent, self.lease)

    def _digest(self, name: str) -> str:
        return digest(self.prefix, name).hex()

    def _withdraw(self, claims: Sequence[LeaseClaim]) -> None:
        if claims:
            self._delete([claim.id for claim in claims])
        for claim in claims:
            claim.state = None

    def wait(self, claim: LeaseClaim) -> Iterator[Pause]:
        key = self._digest(claim.name)
        turns_ahead = 1
        first_row = None
        last_move = monotonic()
        try:
            self.waiting.join(claim)
            while claim.waiting:
                if self.waiting.first(claim.name) is not claim:
                    yield claim.pause()  # The first waiter polls for all of them.
                    continue
                # Poll soon if our turn is near, and ever more rarely if nothing moves.
                quickest = RECONNECTING if self.db.is_nearly_full() else QUICKEST
                gap = max(quickest * turns_ahead, (monotonic() - last_move) / 10)
                yield claim.pause(min(gap, SLOWEST))
                window = _front(claim)
                if turns_ahead > 1:
                    window = max(window, WINDOW)
                queue = self._queues(
                    f"digest = '{key}'",
                    window=window,
                    io_timeout=self.io_timeout_for(claim),
                )[key]
                turns_ahead = self._serve(claim.name, queue) or min(window, WINDOW)
                if len(queue) < window and all(row.id != claim.id for row in queue):
                    claim.lose()
                if queue[:1] != first_row:
                    first_row = queue[:1]
                    last_move = monotonic()
        finally:
            self.waiting.leave(claim)

    def _serve(self, name: str, queue: list[LeaseRow]) -> int | None:
        """Grant the lock to those of this process's waiters whose turn has come.

        Return how many turns away the next of them is, if it is among these rows.
        """
        granted = count_granted(queue)
        waiters: Mapping[str, LeaseClaim] = self.waiting.waiters.get(name, {})
        for place, row in enumerate(queue):
            if claim := waiters.get(row.id):
                if place >= granted:
                    return place + 1 - granted
                if not claim.granted:
                    claim.grant(claim.confirmed, self.lease)
                    claim.wake()
        return None

    def _queues(
        self,
        where: str,
        *first: str,
        window: int | None = None,
        notes: bool = False,
        io_timeout: float | None = None,
    ) -> dict[str, list[LeaseRow]]:
        """Run ``first``, and read queues that hold no expired row.

        A ``window`` reads just one queue's front, as far as its first waiter at least.
        """
        note_column = "note" if notes else "''"
        read = (
            f"SELECT {self.db.has_expired}, digest, id, capacity, {note_column}"
            f" FROM {LEASES} WHERE {where} ORDER BY ticket"
        )
        if window:
            read += f" LIMIT {window}"
        rows = self.db.transact(*first, read, io_timeout=io_timeout)
        if any(int(expired) for expired, *_ in rows):
            # Deleting, unlike ignoring, cannot race with a late renewal.
            rows = self.db.transact(self._purge(), read, io_timeout=io_timeout)
        queues = defaultdict(list)
        for _, key, row_id, capacity, note in rows:
            limit = int(capacity)
            queues[key].append(LeaseRow(row_id, limit == 0, limit, note))
        if window and any(count_granted(queue) == window for queue in queues.values()):
            return self._queues(where, window=8 * window, io_timeout=io_timeout)
        return queues

    def _purge(self) -> str:
        return f"DELETE FROM {LEASES} WHERE {self.db.has_expired}"

    def renew(self, claims: Sequence[LeaseClaim]) -> None:
        for batch in batches(claims, BATCH_SIZE):
            ids = quoted(claim.id for claim in batch)
            sent = monotonic()
            rows = self.db.transact(
                f"UPDATE {LEASES} SET expires = {self.db.expiry} WHERE id IN ({ids})",
                f"SELECT id FROM {LEASES} WHERE id IN ({ids})",
            )
            present = {row_id for (row_id,) in rows}
            for claim in batch:
                if claim.id in present:
                    claim.confirm(sent, self.lease)
                else:
                    claim.lose()

    def release(self, claims: Sequence[LeaseClaim]) -> Sequence[LeaseClaim]:
        try:
            deleted = self._delete([claim.id for claim in claims])
        except ImproperlyConfigured:  # There is no table, and so no row.
            deleted = 0
        for claim in claims:
            self.waiting.wake_first(claim.name)
        return () if deleted == len(claims) else claims

    def _delete(self, ids: list[str]) -> int:
        ((count,),) = self.db.transact(
            f"DELETE FROM {LEASES} WHERE id IN ({quoted(ids)})"
        )
        return int(count)

    def token(self, claim: LeaseClaim) -> int | None:
        rows = self.db.transact(f"SELECT ticket FROM {LEASES} WHERE id = '{claim.id}'")
        return int(rows[0][0]) if rows else None

    def records(self, name: str | None = None) -> list[LockRecord]:
        # The core calls rest() only after a lock, and this process may take none.
        self.db.close_later(self.db.pool.close_idle)
        where = f"scope = '{self.db.scope}'"
        if name is not None:
            where = f"digest = '{self._digest(name)}'"
        records = []
        for queue in self._queues(where, notes=True).values():
            granted = count_granted(queue)
            records += [
                read_note(bytes.fromhex(row.note), self.alias, held=place < granted)
                for place, row in enumerate(queue)
            ]
        return records

    def force(self, record: LockRecord) -> bool:
        return bool(CLAIM_ID.fullmatch(record.id) and self._delete([record.id]))

    def publish(self, claims: Sequence[LeaseClaim]) -> None:
        """Have notes say that their claims are queued, and then when they got in."""
        due = {
            claim: claim.state
            for claim in claims
            if claim.state and claim.state.noted_wait != claim.wait_time
        }
        for batch in batches(list(due), BATCH_SIZE):
            waits = [claim.wait_time for claim in batch]  # They may change meanwhile.
            notes = " ".join(f"WHEN '{c.id}' THEN '{c.note().hex()}'" for c in batch)
            self.db.transact(
                f"UPDATE {LEASES} SET note = CASE id {notes} END"
                f" WHERE id IN ({quoted(claim.id for claim in batch)})"
            )
            for claim, wait_time in zip(batch, waits, strict=True):
                due[claim].noted_wait = wait_time

    def ping(self) -> None:
        self.db.transact("SELECT 1")

    def rest(self) -> None:
        # A killed holder's row stays until someone asks for its name, or until now.
        try:
            self.db.transact(self._purge())
        finally:
            self.db.pool.close_idle(keep=1)
            self.db.close_later(self.db.pool.close_idle)

    def close(self) -> None:
        self.db.close()

    def before_fork(self) -> None:
        # SQLite in a child would believe that it had the parent's locks on the file.
        if self.on_sqlite:
            self.db.pool.suspend()

    def after_fork_in_parent(self) -> None:
        if self.on_sqlite:
            self.db.pool.resume()

    def after_fork_in_child(self) -> None:
        self.db.pool.disown()
