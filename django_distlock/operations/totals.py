"""Sums incidents by template, and keeps the number of templates bounded.

The recorder, the history's tables and the OpenTelemetry metrics all count this way.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from django_distlock.records import Holder, worst

#: A backend's alias and a template. For rows: a database's alias and a model's label.
Subject = tuple[str, str]

#: In a ranking, a failure weighs as much as this many seconds of waiting.
FAILURE_WEIGHT = 10
CONFLICT_WEIGHT = 1
#: How many subjects there may be before no new name, group or template is admitted.
#: Templates get the most room, so that names formatted by hand cannot crowd them out.
MAX_NAMES = 50
MAX_GROUPS = 75
MAX_TEMPLATES = 100
#: The fields of ``Totals`` that add up, and have a column in the history.
SUMS = "waits", "waited", "timeouts", "losses", "deadlocks", "row_waits", "conflicts"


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
    #: When the first incident began, and when the last was still going on.
    first: float = math.inf
    last: float = -math.inf
    holder: Holder | None = None

    def add(self, other: Totals) -> None:
        for name in (*SUMS, "forced"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.longest = max(self.longest, other.longest)
        self.first = min(self.first, other.first)
        self.last = max(self.last, other.last)
        self.holder = worst(self.holder, other.holder)

    def split(self, step: int) -> Iterator[Totals]:
        """Share one incident's wait among the intervals that it ran through."""
        rest = self
        while (end := (rest.first // step + 1) * step) <= rest.last:
            part = Totals(first=rest.first, last=end, longest=rest.longest)
            part.waited = min(end - rest.first, rest.waited)
            part.holder = rest.holder
            yield part
            rest = replace(rest, first=end, waited=rest.waited - part.waited)
        yield rest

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
    group = subject
    if prefix := re.match(r"\D*?[:/]|\D*(?=\d)", template):
        group = backend, f"{prefix[0]}*"
    if group in admitted or len(admitted) < MAX_GROUPS:
        return group
    return backend, "*"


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
