"""Decides whether a ``@once`` job is due, by a period or by a cron expression.

This is arithmetic on the job's row, which ``runs`` reads and writes. Times are
microseconds since 1970, on the database's clock.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any
from zoneinfo import ZoneInfo, available_timezones

from django.utils import timezone

from django_distlock.utils.clock import Duration, to_period

if TYPE_CHECKING:
    from django_distlock.models.tables import Job

SECOND = 1_000_000
#: The part of a period by which a call may be early. It lets hosts be a tenth apart.
EARLY = 0.2
#: The part of a period by which a run may be late and leave the next where it was.
LATE = 0.6
#: A call this long before a tick counts for it, since hosts' clocks differ.
EARLY_FOR_TICK = 30 * SECOND
#: The first call with an expression runs only this long after a tick.
LATE_FOR_FIRST_TICK = 3600 * SECOND
SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


@dataclass(frozen=True)
class Decision:
    due: bool
    #: What to write to the job's row. A new schedule is written even with no run.
    columns: dict[str, Any] = field(default_factory=dict)


class Schedule:
    """No schedule: every call is due."""

    def decide(self, job: Job, now: int, retry: bool) -> Decision:
        """``retry`` says that the last run has failed, and may be made again."""
        return Decision(True)

    def tick(self, anchor: int) -> datetime:
        """Return the time that a run is for, given the anchor that it has set."""
        return datetime.fromtimestamp(anchor / SECOND, timezone.get_default_timezone())


@dataclass(frozen=True)
class Period(Schedule):
    """``job.anchor`` is the start of the last period that has had its run."""

    length: int

    def decide(self, job: Job, now: int, retry: bool) -> Decision:
        anchor = job.anchor
        changed = job.period != self.length
        lateness = (job.started - anchor) / self.length
        if anchor and changed and not -EARLY <= lateness <= LATE:
            anchor = job.started  # The old anchor is too far from that run to count.
        # No run can have set it that far ahead, unless the clock was wrong.
        if not anchor or anchor > now + self.length:
            return Decision(True, self._columns(now))
        periods = math.floor((now - anchor) / self.length + EARLY)
        if periods < 1:
            if changed or retry:
                return Decision(retry, self._columns(anchor))
            return Decision(False)
        anchor += periods * self.length
        if now - anchor > LATE * self.length:
            anchor = now  # So late a call means that the callers' schedule has moved.
        return Decision(True, self._columns(anchor))

    def _columns(self, anchor: int) -> dict[str, Any]:
        return {"anchor": anchor, "period": self.length}


@dataclass(frozen=True)
class Cron(Schedule):
    """``job.anchor`` is the time up to which every tick has been dealt with."""

    expression: str
    #: None stands for ``TIME_ZONE``, which cannot be read as early as a decorator.
    tz: tzinfo | None

    @property
    def zone(self) -> tzinfo:
        return self.tz or timezone.get_default_timezone()

    def decide(self, job: Job, now: int, retry: bool) -> Decision:
        text = f"{self.expression} {self.zone}"
        horizon = now + EARLY_FOR_TICK
        columns = {"anchor": horizon, "period": 0, "cron": text}
        last_run = job.started + EARLY_FOR_TICK
        if job.period or text.lower() != (job.cron or "").lower():
            # A deploy must not fire the job out of hours, nor for a second time.
            after = max(now - LATE_FOR_FIRST_TICK - 1, last_run)
            return Decision(self._count(after, horizon) > 0, columns)
        if job.anchor <= horizon:
            due = self._count(job.anchor, horizon) > 0
        else:
            # The clock has gone back. One tick may have had its run early, but more
            # than one means that the clock was wrong.
            due = self._count(horizon, job.anchor) > 1
        if due:
            return Decision(True, columns)
        # A failure from before the expression changed was for none of its ticks.
        if retry and last_run >= job.anchor:
            return Decision(True, columns | {"anchor": job.anchor})
        return Decision(False)

    def tick(self, anchor: int) -> datetime:
        span = 60 * SECOND
        while not (ticks := list(self._between(anchor - span, anchor))):
            span *= 2
        return datetime.fromtimestamp(ticks[-1] // SECOND, self.zone)

    def _count(self, after: int, until: int) -> int:
        """Count the ticks between two times, but no further than two."""
        return len(list(islice(self._between(after, until), 2)))

    def _between(self, after: int, until: int) -> Iterator[int]:
        ticks = _ticks(self.expression, self.zone, after)
        return takewhile(lambda tick: tick <= until, ticks)


def _ticks(expression: str, zone: tzinfo, after: int) -> Iterator[int]:
    from cronsim import CronSim  # Only jobs with cron= load it.

    *others, weekdays = expression.upper().split()
    # Sunday is both 0 and 7, and cronsim knows only the first by its name.
    weekdays = re.sub(r"(?<!SUN)(?<!0)-(SUN|0)\b", "-7", weekdays)
    start = datetime.fromtimestamp(after // SECOND, zone)
    for moment in CronSim(" ".join([*others, weekdays]), start):
        # In the hour that repeats in autumn, cronsim can name a tick that is past.
        if (tick := round(moment.timestamp()) * SECOND) > after:
            yield tick


def next_due(job: Job) -> int | None:
    """Return when a job's next run is scheduled, or None if that cannot be told."""
    anchor = job.anchor or job.started
    if job.period:
        return anchor + job.period
    if job.cron:
        return _next_tick(job.cron, anchor // (60 * SECOND))
    return None


@functools.lru_cache(maxsize=4096)  # Many jobs share an expression and their last tick.
def _next_tick(text: str, minute: int) -> int | None:
    expression, _, zone = text.rpartition(" ")
    try:
        expression = _clean_expression(expression)
        return next(_ticks(expression, _clean_zone(zone), minute * 60 * SECOND), None)
    except ValueError:
        return None


def make_schedule(
    per: Duration | None, cron: str | None, tz: str | tzinfo | None
) -> Schedule:
    """Read the arguments of ``@once`` or of ``distlock_run``."""
    if per is not None and cron is not None:
        raise TypeError("Give per or cron, but not both.")
    if cron is not None:
        return Cron(_clean_expression(cron), None if tz is None else _clean_zone(tz))
    if tz is not None:
        raise TypeError("tz is the time zone of a cron expression, so it needs cron.")
    if per is None:
        return Schedule()
    return Period(max(1, round(to_period(per, "per") * SECOND)))


def _clean_expression(text: str) -> str:
    from cronsim import CronSimError

    if not isinstance(text, str):
        raise TypeError(f'cron must be text such as "0 3 * * *", not {text!r}.')
    expression = " ".join(text.split())
    expression = SHORTHANDS.get(expression.lower(), expression)
    if len(expression.split()) != 5:
        # Schedulers disagree on whether a sixth is the first or last, and on its unit.
        raise ValueError(
            f"cron={text!r} must have five fields: minute, hour, day of the month,"
            " month and weekday. For less than a minute, use per."
        )
    try:
        next(_ticks(expression, ZoneInfo("UTC"), 0))
    except (CronSimError, StopIteration) as error:
        problem = str(error) or "It never comes"
        raise ValueError(f"cron={text!r} cannot be used. {problem}.") from None
    return expression


def _clean_zone(tz: str | tzinfo) -> tzinfo:
    if isinstance(tz, tzinfo):
        return tz
    name = str(tz).strip()
    with suppress(LookupError, OSError, ValueError):
        return ZoneInfo(name)
    with suppress(ValueError):  # This is how a fixed offset is stored.
        return datetime.strptime(name, "UTC%z").tzinfo or ZoneInfo("UTC")
    for known in available_timezones():
        if known.lower() == name.lower():
            return ZoneInfo(known)
    raise ValueError(f'tz must be like "Europe/Paris", not {tz!r}.')
