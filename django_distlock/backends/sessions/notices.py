"""Names for a server's locks, which it knows only as numbers.

A claim that outlasts a round of the renewer gets a row, written by that thread and not
by the caller. The rows only describe: who holds what is asked of the server. They also
carry a forced release to the holder's process, which alone can free a single lock.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import NamedTuple

from django_distlock.backends.claims import read_note
from django_distlock.backends.sessions.session import (
    LockServer,
    SessionClaim,
    SideSession,
)
from django_distlock.backends.sql import LockDatabase, quoted
from django_distlock.records import LockRecord
from django_distlock.utils.clock import monotonic

NOTICES = "django_distlock_notice"
#: Renewals share our thread, so it must be quick even if a pooler is full.
IO_TIMEOUT = 0.5
BATCH_SIZE = 1000
#: Seconds for which the table is left alone after a failure.
RETRY_AFTER = 2.0
#: Seconds between a holder's looks for a forced release.
REQUEST_INTERVAL = 0.5
#: The start of the id of a holder that has had no time yet to describe itself.
ANONYMOUS = "connection-"


class Status(enum.IntEnum):
    """The ``held`` column."""

    WAITING = 0
    HELD = 1
    #: Held by the caller's own transaction, and so freed only by ending that.
    IN_TRANSACTION = 2
    RELEASE_REQUESTED = 3


class Progress(NamedTuple):
    """The part of a notice that changes as its claim moves up."""

    #: The key that the claim holds or waits for, and on which connection. Both are 0
    #: for a waiter that has no connection.
    slot: int
    session: int
    status: Status
    #: Once this is true, the note has the time of the grant.
    waited: bool = False


class Notices:
    def __init__(self, db: LockDatabase, server: LockServer) -> None:
        self.db = db
        self.server = server
        #: What this process's rows say, by claim id; ``None`` where that is unknown.
        self._written: dict[str, Progress | None] = {}
        self._next_refresh = 0.0
        self._next_try = 0.0
        self._next_look = 0.0

    def publish(self, claims: Sequence[SessionClaim]) -> None:
        """Make this process's rows describe just these claims."""
        now = monotonic()
        if now < self._next_try or not (claims or self._written):
            return
        current = {claim.id: _progress(claim) for claim in claims}
        changed = [c for c in claims if self._written.get(c.id) != current[c.id]]
        for claim in changed[BATCH_SIZE:]:
            del current[claim.id]
        del changed[BATCH_SIZE:]
        statements = []
        gone = self._written.keys() - current.keys()
        if ids := [*gone, *(claim.id for claim in changed)]:
            statements.append(f"DELETE FROM {NOTICES} WHERE id IN ({quoted(ids)})")
        refresh = now >= self._next_refresh
        if refresh and current:
            statements.append(
                f"UPDATE {NOTICES} SET expires = {self.db.expiry}"
                f" WHERE id IN ({quoted(current)})"
            )
        if changed:
            rows = ", ".join(self._row(claim, current[claim.id]) for claim in changed)
            statements.append(
                f"INSERT INTO {NOTICES} (id, scope, base, slot, session, held,"
                f" expires, note) VALUES {rows}"
            )
        if statements:
            # Should the answer be lost, these rows may exist, in an unknown state.
            self._written |= dict.fromkeys(claim.id for claim in changed)
            self._next_try = now + RETRY_AFTER
            self.db.transact(*statements, io_timeout=IO_TIMEOUT)
            self._written = dict(current)
            self._next_try = 0.0
        if refresh:
            self._next_refresh = now + self.server.lease / 3
            self._read(self.db.has_expired, IO_TIMEOUT)  # To delete dead rows.

    def _row(self, claim: SessionClaim, progress: Progress) -> str:
        key = self.server.key(claim.name)
        return (
            f"('{claim.id}', '{self.db.scope}', {key}, {progress.slot or key},"
            f" {progress.session}, {progress.status:d}, {self.db.expiry},"
            f" '{claim.note().hex()}')"
        )

    def request_release(self, record: LockRecord) -> bool:
        """Ask a holder's process to let go. Return False if it has no way to."""
        if record.id.startswith(ANONYMOUS):
            key = self.server.key(record.name)
            which = f"base = {key} AND session = {record.session:d}"
        else:
            which = f"id = '{record.id}'"
        rows = self.db.transact(
            f"UPDATE {NOTICES} SET held = {Status.RELEASE_REQUESTED:d}"
            f" WHERE {which} AND held = {Status.HELD:d}",
            f"SELECT id FROM {NOTICES}"
            f" WHERE {which} AND held = {Status.IN_TRANSACTION:d}",
        )
        return not rows

    def release_requests(self, claims: Sequence[SessionClaim]) -> list[SessionClaim]:
        """Return the claims that someone has asked to have released."""
        now = monotonic()
        if now < max(self._next_look, self._next_try):
            return []
        if not any(row and row.status is Status.HELD for row in self._written.values()):
            return []
        self._next_look = now + RETRY_AFTER
        rows = self.db.transact(
            f"SELECT id FROM {NOTICES} WHERE held = {Status.RELEASE_REQUESTED:d}",
            io_timeout=IO_TIMEOUT,
        )
        self._next_look = now + REQUEST_INTERVAL
        requested = {row[0] for row in rows}
        return [claim for claim in claims if claim.id in requested]

    def is_current(self, record: LockRecord, *, described: bool = False) -> bool:
        """Return whether a record's claim is still on its connection.

        With ``described``, an anonymous holder counts even once it has a notice.
        """
        same = [r for r in self.records(record.name) if r.session == record.session]
        if described and record.id.startswith(ANONYMOUS):
            return any(other.state == "held" for other in same)
        return any(other.id == record.id for other in same)

    def records(self, name: str | None) -> list[LockRecord]:
        if name is None:
            return self._read(f"scope = '{self.db.scope}'")
        key = self.server.key(name)
        records = self._read(f"base = {key}")
        described = {record.session for record in records if record.state == "held"}
        unknown = {session for _, session in self.server.owners([key])} - described
        return [self._anonymous(name, session) for session in unknown] + records

    def _read(self, where: str, io_timeout: float | None = None) -> list[LockRecord]:
        """Return the rows that are still true, and delete those long untrue."""
        rows = self.db.transact(
            f"SELECT id, note, slot, session, held, {self.db.has_expired}"
            f" FROM {NOTICES} WHERE {where}",
            io_timeout=io_timeout,
        )
        if not rows:
            return []
        owners = self.server.owners(list({int(row[2]) for row in rows}))
        alive = self.server.live_connections() | {0}
        now = datetime.now(timezone.utc)
        records = []
        dead = []
        for row_id, note, *numbers in rows:
            slot, session, status, expired = map(int, numbers)
            held = (slot, session) in owners
            was_waiting = status == Status.WAITING
            if held or (was_waiting and not expired and session in alive):
                record = read_note(
                    bytes.fromhex(note),
                    self.server.alias,
                    held=held,
                    session=session or None,
                    # Its process has yet to say so, so it has only just been granted.
                    held_since=now if was_waiting else None,
                )
                records.append(record)
            elif expired:
                dead.append(row_id)
        if dead:
            self.db.transact(f"DELETE FROM {NOTICES} WHERE id IN ({quoted(dead)})")
        return sorted(records, key=lambda r: (r.state != "held", r.since))

    def _anonymous(self, name: str, session: int) -> LockRecord:
        now = datetime.now(timezone.utc)
        return LockRecord(
            backend=self.server.alias,
            name=name,
            state="held",
            shared=False,
            limit=1,
            host="",
            pid=0,
            label="",
            site="",
            since=now,
            held_since=now,
            id=f"{ANONYMOUS}{session}",
            session=session,
        )


def _progress(claim: SessionClaim) -> Progress:
    if (place := claim.state) is None:
        return Progress(0, 0, Status.WAITING)
    status = Status.WAITING
    if claim.granted:
        on_side = isinstance(place.session, SideSession)
        status = Status.HELD if on_side else Status.IN_TRANSACTION
    return Progress(place.key, place.session.server_id, status, claim.waited)
