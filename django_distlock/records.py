"""What listings and the history say of one holder or waiter."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Literal


@dataclass(frozen=True, slots=True)
class LockRecord:
    """One claim on a name, as its store shows it."""

    backend: str
    name: str
    state: Literal["held", "waiting"]
    shared: bool
    limit: int
    host: str
    pid: int
    label: str
    site: str
    since: datetime
    id: str
    #: The thread or task that asked, unique across hosts.
    owner: str = ""
    #: The database connection that the lock lives and dies with, if there is one.
    session: int | None = None
    #: When a holder got the lock; ``None`` for a waiter. ``since`` is when it asked.
    held_since: datetime | None = None
    #: The alias of a SQLite database whose one write lock the caller had as it asked.
    write_lock: str = ""

    def seconds_held(self, now: datetime) -> float:
        """Return how long a holder has had the lock, without its wait."""
        return max(0, (now - (self.held_since or now)).total_seconds())

    def seconds_waited(self, now: datetime) -> float:
        """Return how long a waiter has waited, or a holder did."""
        return max(0, ((self.held_since or now) - self.since).total_seconds())

    @property
    def mode(self) -> str:
        if self.shared:
            return "shared"
        return "exclusive" if self.limit == 1 else f"1 of {self.limit}"

    @property
    def who(self) -> str:
        if not self.pid:
            return f"database connection {self.session}"
        label = f" ({self.label!r})" if self.label else ""
        return f"pid {self.pid} on {self.host}{label} at {self.site}"


@dataclass(frozen=True)
class Holder:
    """Who had the lock in an incident. The history stores these fields as JSON."""

    name: str
    host: str
    pid: int
    label: str
    site: str
    #: Its database connection, which may be all that is known of it.
    session: int | None
    #: How long it held the lock. If ``blocking``, how long it did while others waited.
    seconds: float
    blocking: bool = False

    @classmethod
    def of(cls, record: LockRecord, seconds: float, blocking: bool = False) -> Holder:
        who = record.host, record.pid, record.label, record.site, record.session
        return cls(record.name, *who, seconds, blocking)

    @property
    def blocked_for(self) -> float:
        """What the worst holder is chosen by."""
        return self.seconds if self.blocking else 0

    def __str__(self) -> str:
        if not self.pid:
            return f"database connection {self.session}"
        return f"{self.host} pid {self.pid} {self.site} {self.label}".strip()


def worst(*holders: Holder | None) -> Holder | None:
    """Return the holder that kept others waiting longest, if any is known."""
    known = filter(None, holders)
    return max(known, key=lambda h: (h.blocked_for, h.seconds), default=None)
