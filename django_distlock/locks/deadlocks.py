"""Finds callers that wait for each other, across processes and stores, and frees them.

While a caller of this process waits, a monitor thread reads the stores' listings.
The members of a cycle all see the same one, and agree without a message on who
gives up: the last to have asked. If that one does not, because its process is frozen,
the next does so a little later.

The same thread tells the history of each wait while it lasts, and of who is in its way.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field, replace

from django.core.exceptions import ImproperlyConfigured

from django_distlock.backends.claims import Claim, read_note
from django_distlock.conf import configured_backends
from django_distlock.exceptions import BackendUnavailable, Deadlock
from django_distlock.locks import events
from django_distlock.locks.runtime import get_runtime, runtimes
from django_distlock.records import Holder, LockRecord, worst
from django_distlock.utils import logger
from django_distlock.utils.background import UpkeepThread, in_background
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import at_fork, is_uwsgi_master

#: Seconds between the monitor's rounds.
TICK = 0.1
#: Seconds that a caller waits before it is suspected, and between two searches.
SUSPECT_AFTER = 0.4
SEARCH_EVERY = 0.25
#: Seconds for which a cycle must last. Listings are not taken at one instant, so
#: one sighting proves nothing. PostgreSQL's own detector also gets to act first.
CONFIRM_AFTER = 0.8
#: Seconds that a store is given to answer about one name, and to list all.
ANSWER = 0.5
LISTING = 5.0
#: Seconds from which a wait goes into the history, and between two reports of it.
NOTABLE_WAIT = 0.1
REPORT_EVERY = 1.0
#: A holder that was in the way for fewer seconds than this is not to blame for a wait.
NOTABLE_HOLD = 0.05
#: The most names that one round asks a store about one by one.
MAX_LOOKUPS = 8
#: Stands for the backend in the records of a wait for SQLite's write lock.
SQLITE = "SQLite"


@dataclass(eq=False)
class Wait:
    """One caller's wait: for a name, or for the fence once it has the name.

    The monitor writes what it finds, and the caller reads it.
    """

    claim: Claim
    alias: str
    #: Makes the caller look at ``must_give_up``.
    interrupt: Callable[[], None] = lambda: None
    #: Set if the caller holds ``claim``, and waits for this SQLite database instead.
    database: str = ""
    started: float = field(default_factory=monotonic)
    #: Who has been seen to hold the lock longest during the wait.
    holder: Holder | None = None
    #: How many of its seconds the history has been told of.
    reported: float = 0.0
    #: The cycle that it is in, starting with itself, and when that was first seen.
    cycle: list[LockRecord] = field(default_factory=list)
    cycle_seen: float = 0.0
    must_give_up: bool = False

    def record(self) -> LockRecord:
        record = read_note(self.claim.note(), self.alias, held=False)
        return _on_write_lock(record, self.database) if self.database else record


def deadlock_error(cycle: list[LockRecord]) -> Deadlock:
    """Describe a cycle to its first member."""
    own, *others = cycle
    links = [f"this caller waits for {_wanted(own)}"]
    links += [
        f"held by {other.who}, which waits for {_wanted(other)}" for other in others
    ]
    # SQLite's write lock is no name of the caller's, so give the one that it holds.
    subject = cycle[-1] if own.backend == SQLITE else own
    return Deadlock(
        f"Deadlock: {', '.join(links)}, held by this caller. Take the locks in one"
        " call, or always in the same order.",
        name=subject.name,
        backend=subject.backend,
        cycle=cycle,
    )


def _wanted(record: LockRecord) -> str:
    if record.backend == SQLITE:
        return f"the write lock of database {record.name!r}"
    return f"lock {record.name!r}"


def _on_write_lock(record: LockRecord, database: str) -> LockRecord:
    return replace(record, backend=SQLITE, name=database, shared=False, limit=1)


class WaitMonitor:
    """The process's waits, and the thread that looks into those that last."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._waits: set[Wait] = set()
        self._thread = UpkeepThread("distlock-monitor", TICK, self._tick)
        self._next_search = 0.0
        #: So that a caller and the thread do not both report the same seconds.
        self._reporting = threading.RLock()
        #: By alias, the last question to the store. A silent one gets no second.
        self._questions: dict[str, futures.Future[list[LockRecord]]] = {}

    def add(self, wait: Wait) -> None:
        self._waits.add(wait)
        self._thread.start()

    def remove(self, wait: Wait) -> None:
        self.report(wait)
        self._waits.discard(wait)
        if not self._waits and is_uwsgi_master():  # No thread may be left there.
            self._thread.stop(LISTING)
            self.reset()

    def report(self, wait: Wait, at_least: float = 0) -> None:
        """Tell the history of a wait's new seconds, if there are this many."""
        if wait.claim.caller.context.get(events.wait_is_expected):
            return
        with self._reporting:
            seconds = monotonic() - wait.started
            before = wait.reported
            if seconds < NOTABLE_WAIT or seconds - before < at_least:
                return
            wait.reported = seconds
        events.report_incident(
            "wait", wait.alias, wait.claim, seconds, wait.holder, before
        )

    def _tick(self) -> bool:
        # An interrupt can keep a caller from removing its own wait.
        self._waits -= {wait for wait in self._waits.copy() if wait.claim.closed}
        waits = list(self._waits.copy())
        try:
            self._search(waits)
            self._watch_holders(waits)
            # With thousands of waiters, each is reported less often.
            gap = REPORT_EVERY * max(1, len(waits) / 1000)
            for wait in self._waits.copy():
                self.report(wait, at_least=gap)
        except Exception:
            logger.exception("The search for deadlocks failed.")
        return bool(waits)

    def _watch_holders(self, waits: list[Wait]) -> None:
        by_name = defaultdict(list)
        for wait in waits:
            if not wait.claim.granted and monotonic() - wait.started > NOTABLE_HOLD:
                by_name[wait.alias, wait.claim.name].append(wait)
        due = [key for key in by_name if events.watch_of(*key).is_due()]
        due.sort(key=lambda key: events.watch_of(*key).last_look)
        for alias, name in due[:MAX_LOOKUPS]:
            if runtime := runtimes.get(alias):
                queue = by_name[alias, name]
                since = min(wait.started for wait in queue)
                looked = monotonic()
                holders = self._ask(alias, runtime.holders, name)
                holder = events.watch_of(alias, name).see(holders, looked, since)
                if holder and holder.seconds >= NOTABLE_HOLD:
                    for wait in queue:
                        wait.holder = worst(wait.holder, holder)

    def _search(self, waits: list[Wait]) -> None:
        started = monotonic()
        if started < self._next_search:
            return
        held = _held_by_asker()
        # Only a caller that holds something can be in a cycle.
        suspects = [
            wait
            for wait in waits
            if started - wait.started > SUSPECT_AFTER
            and wait.claim.caller.asker in held
            and (wait.database or not wait.claim.granted)
        ]
        names = {name for wait in suspects for name in held[wait.claim.caller.asker]}
        cycles = []
        if self._is_anyone_waiting_for(names):
            cycles = self._cycles(suspects)
        for wait in suspects:
            self._judge(wait, cycles)
        # A large store is slow to list, and must be left in peace for most of the time.
        took = monotonic() - started
        self._next_search = started + max(SEARCH_EVERY, min(4 * took, took + ANSWER))

    def _is_anyone_waiting_for(self, names: set[tuple[str, str]]) -> bool:
        """Spare the stores a full listing, if a few lookups show it to be needless."""
        return len(names) > MAX_LOOKUPS or any(
            record.state == "waiting"
            for alias, name in names
            for record in self._ask(alias, get_runtime(alias).backend.records, name)
        )

    def _cycles(self, suspects: list[Wait]) -> list[list[LockRecord]]:
        in_use = {wait.alias for wait in suspects}
        records = []
        for alias in configured_backends():
            with suppress(ImproperlyConfigured):
                # Another store may be down, and must not hold up the search.
                seconds = LISTING if alias in in_use else ANSWER
                records += self._ask(alias, get_runtime(alias).records, seconds=seconds)
        waiting = [record for record in records if record.state == "waiting"]
        # No store knows of SQLite's write lock, so add who has it and who wants it.
        records += [wait.record() for wait in suspects if wait.database]
        records += [
            replace(_on_write_lock(record, record.write_lock), state="held")
            for record in waiting
            if record.write_lock
        ]
        # To wait for one's own handle is no deadlock: another thread may release it.
        wanted = {(r.owner, r.backend, r.name) for r in waiting}
        return find_cycles(
            r
            for r in records
            if r.state == "waiting" or (r.owner, r.backend, r.name) not in wanted
        )

    def _judge(self, wait: Wait, cycles: list[list[LockRecord]]) -> None:
        """Note the cycle that a wait is in, and end the wait when its turn has come."""
        if not wait.must_give_up:
            cycle = _starting_with(wait.claim.id, cycles)
            if [r.id for r in cycle] != [r.id for r in wait.cycle]:
                wait.cycle = cycle
                wait.cycle_seen = monotonic()
            if not cycle:
                return
            # Only this process can see a cycle through its own wait for a database.
            own = cycle[0].since, cycle[0].id
            later = 0 if wait.database else sum((r.since, r.id) > own for r in cycle)
            turn = wait.cycle_seen + CONFIRM_AFTER * (1 + later)
            wait.must_give_up = monotonic() > turn
        if wait.must_give_up:
            with suppress(BackendUnavailable):
                wait.interrupt()

    def _ask(
        self,
        alias: str,
        question: Callable[..., list[LockRecord]],
        *args: str,
        seconds: float = ANSWER,
    ) -> list[LockRecord]:
        """Return a store's answer, or nothing if it is down or slow."""
        if alias in self._questions and not self._questions[alias].done():
            return []
        self._questions[alias] = in_background(question, *args)
        try:
            return self._questions[alias].result(seconds)
        except (BackendUnavailable, ImproperlyConfigured, futures.TimeoutError):
            return []


def _held_by_asker() -> dict[int, set[tuple[str, str]]]:
    """Return the alias and name of each lock that this process's callers hold."""
    held = defaultdict(set)
    for alias, runtime in runtimes.copy().items():
        for claim in runtime.claims.copy().values():
            if claim.granted and not claim.closed:
                held[claim.caller.asker].add((alias, claim.name))
    return dict(held)


def _starting_with(claim_id: str, cycles: list[list[LockRecord]]) -> list[LockRecord]:
    for cycle in cycles:
        for index, record in enumerate(cycle):
            if record.id == claim_id:
                return cycle[index:] + cycle[:index]
    return []


def find_cycles(records: Iterable[LockRecord]) -> list[list[LockRecord]]:
    """Return each cycle's waiters. Each waits for a lock that the next one holds."""
    holders: dict[tuple[str, str], set[str]] = defaultdict(set)
    waits: dict[str, LockRecord] = {}
    for record in records:
        if record.state == "held":
            holders[record.backend, record.name].add(record.owner)
        else:
            waits[record.owner] = record

    def blockers(owner: str) -> set[str]:
        return holders[waits[owner].backend, waits[owner].name] & stuck

    # Free whoever waits only for those who can go on, until nobody is left to free.
    stuck = set(waits) & set().union(*holders.values())
    while freed := {
        owner for owner in stuck if len(blockers(owner)) < waits[owner].limit
    }:
        stuck -= freed

    cycles = []
    seen = set[str]()
    for owner in sorted(stuck):
        path = []
        while owner not in seen:
            seen.add(owner)
            path.append(owner)
            owner = min(blockers(owner))
        if owner in path:
            cycles.append([waits[member] for member in path[path.index(owner) :]])
    return cycles


monitor = WaitMonitor()
at_fork(after_in_child=monitor.reset)
