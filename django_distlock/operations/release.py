"""Forced release, for the command and the dashboard.

A ``Release`` first says what it would do, and then does no more than that.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from concurrent.futures import wait
from dataclasses import dataclass, field
from datetime import datetime, timezone

from django.db import connections
from django.utils.translation import gettext as _

from django_distlock.backends.base import BaseBackend
from django_distlock.db.fences import fence_for
from django_distlock.locks import get_backend
from django_distlock.operations import history_is_on
from django_distlock.operations.history import ask_history
from django_distlock.operations.listing import own_connection
from django_distlock.records import Holder, LockRecord
from django_distlock.utils import logger
from django_distlock.utils.background import in_background
from django_distlock.utils.clock import monotonic

IO_TIMEOUT = 2.0
#: Seconds in which a live holder says who it is, on stores that list it before that.
DESCRIBED_WITHIN = 1.0
#: The most other locks that a warning names.
MAX_NAMED = 10


@dataclass
class ReleaseOutcome:
    released: list[LockRecord] = field(default_factory=list)
    #: The open transactions that still keep successors waiting, as ``(database alias,
    #: connection)``. SQLite has no number for a connection, and gives 0.
    still_open: list[tuple[str, int]] = field(default_factory=list)
    #: The databases that could not be asked.
    silent: list[str] = field(default_factory=list)
    #: Whether the history, if it is on, took note.
    recorded: bool = True

    def warnings(self) -> Iterator[str]:
        """Yield whatever may still keep the waiters waiting."""
        for database, session in self.still_open:
            yield _(
                "An open transaction on database “%(database)s” (connection"
                " %(session)s) still blocks the waiters. End the holder's process,"
                " or that connection."
            ) % {"database": database, "session": session or "?"}
        for database in self.silent:
            yield (
                _("Database “%s” could not be asked for open transactions.") % database
            )


class Release:
    """The holders of a name at this moment, and what could go with them."""

    def __init__(self, alias: str, name: str) -> None:
        self.backend: BaseBackend = get_backend(alias)
        self.name = name
        self.holders = self._find_holders()
        self.now = datetime.now(timezone.utc)

    def _find_holders(self) -> list[LockRecord]:
        # Such a holder's id changes once it is described, and would confirm nothing.
        deadline = monotonic() + DESCRIBED_WITHIN
        while True:
            holders = self.backend.holders(self.name)
            if all(holder.pid for holder in holders) or monotonic() > deadline:
                return sorted(holders, key=lambda holder: holder.since)
            time.sleep(0.05)

    def why_nothing_was_released(self) -> str:
        """Say only what is known: it may have let go, or been released just before."""
        holders = "; ".join(h.who for h in self._find_holders()[:MAX_NAMED])
        if holders:
            message = _(
                "Nothing was released. “%(name)s” is still held, but not by the"
                " holder that you confirmed. It is now held by %(holder)s."
            )
        else:
            message = _(
                "Nothing was released, as nobody holds “%(name)s” now. Its holder had"
                " finished, or had been released already."
            )
        return message % {"name": self.name, "holder": holders}

    def consequences(self) -> Iterator[str]:
        """Yield what else may happen, on stores whose locks live on a connection."""
        sessions = {holder.session for holder in self.holders if holder.session}
        if not sessions:
            return
        yield _(
            "The holder's process is asked to give up only this lock. If it does not"
            " answer, or if its own transaction holds the lock, its database connection"
            " (%s) is ended, and any transaction on it is rolled back."
        ) % ", ".join(map(str, sorted(sessions)))
        records = self.backend.records()
        others = sorted(
            {r.name for r in records if r.session in sessions} - {self.name}
        )
        if others:
            names = ", ".join(f"“{name}”" for name in others[:MAX_NAMED])
            if (more := len(others) - MAX_NAMED) > 0:
                names += " " + _("and %(more)s more") % {"more": more}
            yield _("Only then would these locks go too: %s.") % names

    def carry_out(self, shown: Collection[str], by: str) -> ReleaseOutcome:
        """Release the holders with these ids, and nobody who came after them."""
        outcome = ReleaseOutcome()
        before, _silent = self._fencing()
        try:
            for holder in self.holders:
                if holder.id in shown and self.backend.force(holder):
                    outcome.released.append(holder)
                    message = "Lock %r was taken by force from %s, by %r."
                    logger.warning(message, self.name, holder.who, by)
        finally:
            # Even if the store failed after the first of several holders.
            if outcome.released and history_is_on():
                outcome.recorded = self._record(outcome.released, by)
        if outcome.released:
            after, outcome.silent = self._fencing()
            # One that was not there before is the successor's own.
            outcome.still_open = sorted(before & after)
        return outcome

    def _record(self, released: list[LockRecord], by: str) -> bool:
        now = datetime.now(timezone.utc)
        holders = [Holder.of(h, h.seconds_held(now)) for h in released]
        writing = ask_history(lambda t: t.add_releases(self.backend.alias, by, holders))
        wait([writing], IO_TIMEOUT)
        return writing.done() and not writing.exception()

    def _fencing(self) -> tuple[set[tuple[str, int]], list[str]]:
        """Return the transactions that hold the name's fence, and silent aliases."""
        searches = {a: in_background(self._fenced_by, a) for a in connections}
        wait(searches.values(), IO_TIMEOUT)
        answers = {
            a: s.result() for a, s in searches.items() if s.done() and not s.exception()
        }
        found = {(alias, session) for alias in answers for session in answers[alias]}
        return found, [alias for alias in searches if alias not in answers]

    def _fenced_by(self, alias: str) -> set[int]:
        with own_connection(alias) as connection:
            connection.ensure_connection()
            fence = fence_for(connection)
            return fence.holders(fence.key(self.backend.prefix, self.name))
