"""Sums incidents by template, and keeps the number of templates bounded.

The recorder, the history's tables and the OpenTelemetry metrics all count this way.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from django_distlock.records import LockRecord

#: A backend's alias and a template. For rows: a database's alias and a model's label.
Subject = tuple[str, str]

#: In a ranking, a failure weighs as much as this many seconds of waiting.
FAILURE_WEIGHT, CONFLICT_WEIGHT = 10, 1
#: How many subjects there may be before no new name, group or template is admitted.
#: Templates get the most room, so that names formatted by hand cannot crowd them out.
MAX_NAMES, MAX_GROUPS, MAX_TEMPLATES = 50, 75, 100
#: The fields of ``Totals`` that add up, and have a column in the history.
SUMS = "waits", "waited", "timeouts", "losses", "deadlocks", "row_waits", "conflicts"


@dataclass(frozen=True)
class Holder:
    """Who had the lock in an incident."""

    name: str
    host: str
    pid: int
    label: str
    site: str
    #: Its database connection, which may be all that is known of it.
    session: int | None
    #: How long the other caller waited or, if the lock was lost, how long it was held.
    seconds: float

    @classmethod
    def of(cls, record: LockRecord, seconds: float) -> Holder:
        who = record.host, record.pid, record.label, record.site, record.session
        return cls(record.name, *who, seconds)

    def __str__(self) -> str:
        if not self.pid:
            return f"database connection {self.session}"
        return f"{self.host} pid {self.pid} {self.site} {self.label}".strip()


@dataclass
class Totals:
    """The sum of some incidents. ``docs/operations.rst`` explains each count."""

    waits: int = 0
    waited: float = 0
    longest: float = 0
    timeouts: int = 0
    losses: int = 0
    deadlocks: int = 0
    #: How many of the waits were for a row.
    row_waits: int = 0
    conflicts: int = 0
    forced: int = 0
    #: When the first and the last incident were.
    first: float = math.inf
    last: float = -math.inf
    holder: Holder | None = None

    def add(self, other: Totals) -> None:
        for name in (*SUMS, "forced"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.longest = max(self.longest, other.longest)
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        mine, theirs = self.holder, other.holder
        if theirs and (mine is None or theirs.seconds > mine.seconds):
            self.holder = theirs

    @property
    def failures(self) -> int:
        return self.timeouts + self.losses + self.deadlocks + self.forced

    @property
    def harm(self) -> float:
        return harm(self.waited, self.failures, self.conflicts)


def harm(waited: float, failures: int, conflicts: int) -> float:
    """Return what rankings and charts go by, in seconds."""
    return waited + failures * FAILURE_WEIGHT + conflicts * CONFLICT_WEIGHT


def admit(subject: Subject, admitted: Collection[Subject]) -> Subject:
    """Return what to count a subject under: itself, while there is room.

    After that, ``order:7`` is counted under ``order:*``, and at last under ``*``.
    """
    backend, template = subject
    room = MAX_TEMPLATES if "{" in template else MAX_NAMES
    if subject in admitted or len(admitted) < room:
        return subject
    prefix = re.match(r"\D*?[:/]|\D*(?=\d)", template)
    group = backend, f"{prefix[0]}*" if prefix else template
    return group if group in admitted or len(admitted) < MAX_GROUPS else (backend, "*")


def fits(name: str, template: str) -> bool:
    """Return whether a name could have come from filling in a template."""
    first, *rest = re.split(r"\{[^{}]*\}", template)
    if not rest or not name.startswith(first):
        return name == template
    position = len(first)
    for part in rest[:-1]:
        if (found := name.find(part, position)) < 0:
            return False
        position = found + len(part)
    return name[position:].endswith(rest[-1])
