"""Reads the workers' history and the database, and says what cannot be."""

import json
from collections import defaultdict
from itertools import pairwise

from tests.app.models import Entry
from tests.faults.workload import ACCOUNTS, COUNTER, OPENING_BALANCE, read

MONEY = OPENING_BALANCE * len(ACCOUNTS)


class History:
    """The last word on each operation, read as the workers write it."""

    def __init__(self, folder):
        self.folder = folder
        self.events = {}
        self.commits = 0
        self.last_count = 0
        self._offsets = defaultdict(int)

    def update(self):
        for path in self.folder.glob("history-*"):
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                text = file.read()
            text = text[: text.rfind(b"\n") + 1]
            self._offsets[path] += len(text)
            for event in map(json.loads, text.splitlines()):
                self.events[event["id"]] = event
                if event.get("outcome") == "ok" and event["kind"] in {"count", "move"}:
                    self.commits += 1
                    if event["kind"] == "count":
                        self.last_count = max(self.last_count, event["entered"])
        return self


def violations(history):
    events = list(history.update().events.values())
    return [*_updates(events), *_tokens(events), *_overlaps(events)]


def _updates(events):
    stored = dict(Entry.objects.values_list("id", "kind"))
    counts = list(stored.values()).count("count")
    if read(COUNTER) != counts:
        yield f"lost update: {counts} increments were committed, to {read(COUNTER)}"
    if (money := sum(map(read, ACCOUNTS))) != MONEY:
        yield f"money: {MONEY} became {money}"
    for event in events:
        outcome = event.get("outcome")
        if event["kind"] == "audit" and outcome == "ok" and event["saw"] != MONEY:
            yield f"a reader saw half a transfer: {event}"
        if event["kind"] in {"count", "move"}:
            if outcome == "ok" and event["id"] not in stored:
                yield f"acknowledged, but not committed: {event}"
            if outcome == "refused" and event["id"] in stored:
                yield f"refused, but committed: {event}"


def _sound(events):
    """Return the holds whose holder was never told of a loss, by their start."""
    holds = [
        event for event in events if event.get("outcome") == "ok" and not event["lost"]
    ]
    return sorted(holds, key=lambda event: event["entered"])


def _tokens(events):
    for earlier, later in pairwise(e for e in _sound(events) if "token" in e):
        if later["token"] <= earlier["token"]:
            yield f"a token did not rise: {earlier}, then {later}"


def _overlaps(events):
    inside = defaultdict(list)
    for hold in _sound(events):
        for name in hold["names"]:
            others = inside[name] = [
                h for h in inside[name] if h["left"] > hold["entered"]
            ]
            readers = all(h.get("shared") for h in (hold, *others))
            if not readers and len(others) >= hold.get("limit", 1):
                yield f"overlap on {name}: {hold} and {others}"
            others.append(hold)
