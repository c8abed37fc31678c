"""The workload for locks: a counter, transfers, readers and a semaphore."""

import asyncio
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace

from asgiref.sync import async_to_sync, sync_to_async
from django.db import Error, connection, transaction
from django.http import HttpResponse
from django.test import RequestFactory

from django_distlock import LockError, LockLost, atomic_lock, lock
from django_distlock.decorators import lock_view
from django_distlock.locks import get_backend
from tests.app.models import Entry, Tally
from tests.contract.test_transactions import lock_inside, lock_outside
from tests.faults.worker import Worker

COUNTER, ACCOUNTS, OPENING_BALANCE, LIMIT = 1, (2, 3, 4), 1000, 2
MONEY = OPENING_BALANCE * len(ACCOUNTS)


def read(pk):
    return Tally.objects.get(pk=pk).value


def write(pk, value):
    Tally.objects.filter(pk=pk).update(value=value)


# Each form calls ``body(held)`` under a lock.


def block(kind):
    def form(body, *names, **options):
        with kind(*names, **options) as held:
            body(held)

    return form


@async_to_sync
async def in_a_task(body, *names):
    async with lock(*names) as held:
        await sync_to_async(body)(held)


def cancelled_after(seconds):
    """The body runs on a thread, which goes on when its task is cancelled."""

    def on_a_thread(body, held):
        try:
            body(held)
        finally:
            connection.close()

    async def run(body, names):
        async with lock(*names) as held:
            await asyncio.wait_for(asyncio.to_thread(on_a_thread, body, held), seconds)

    def form(body, *names):
        try:
            asyncio.run(run(body, names))  # It waits for the thread.
        except asyncio.TimeoutError as error:
            raise LockError from error

    return form


def in_a_view(body, name):
    def view(request):
        body(SimpleNamespace(lost=True))  # A view cannot tell, so assume the worst.
        return HttpResponse()

    if lock_view(name)(view)(RequestFactory().post("/")).status_code != 200:
        raise LockError


#: With these, LockLost means that nothing was committed.
ALL_OR_NOTHING = (block(atomic_lock), block(lock_inside))
TRANSACTIONS = (*ALL_OR_NOTHING, block(lock_outside))
AUTOCOMMIT = (block(lock), in_a_task, in_a_view)


class LockWorker(Worker):
    transactions, autocommit = TRANSACTIONS, AUTOCOMMIT

    @classmethod
    def prepare(cls):
        Entry.objects.all().delete()
        Tally.objects.all().delete()
        Tally.objects.create(pk=COUNTER)
        Tally.objects.bulk_create(
            Tally(pk=pk, value=OPENING_BALANCE) for pk in ACCOUNTS
        )

    def operate(self, id):
        jobs = [self.count] * 4 + [self.move] * 2 + [self.audit, self.call]
        jobs.append(self.count_and_hang_up)
        event = {"id": id}
        form, names, options, work = self.random.choice(jobs)(event)
        event |= {"names": names, **options}
        handles = []

        def body(held):
            handles.append(held)
            self.record(event)
            event["entered"] = time.monotonic()
            work(held)
            event["left"] = time.monotonic()

        try:
            form(body, *names, **options)
            event["outcome"] = "ok"
            event["commit"] = event["kind"] in {"count", "move"}
        except (LockError, Error) as error:
            refused = isinstance(error, LockLost) and form in ALL_OR_NOTHING
            event["outcome"] = "refused" if refused or not handles else "unknown"
            with suppress(Error):
                connection.close()
            time.sleep(0.02)  # Nobody hammers a server that is down.
        self.record(event | {"lost": any(held.lost for held in handles)})

    def count(self, event):
        form = self.random.choice(self.transactions + self.autocommit)
        late_transaction = self.random.random() < 0.3
        # An increment in a transaction leaves an entry, which shows if it committed.
        entry = form in self.transactions or late_transaction
        event.update(kind="count", trapped=True, entry=entry)

        def work(held):
            if hasattr(held, "token"):
                event["token"] = held.token
            event["saw"] = read(COUNTER)
            self.spring_trap()
            if entry:
                with transaction.atomic(savepoint=False):
                    write(COUNTER, event["saw"] + 1)
                    Entry.objects.create(id=event["id"], kind="count")
            else:
                self.increment(event)

        return form, ["counter"], {}, work

    def count_and_hang_up(self, event):
        event.update(kind="count")

        def work(held):
            event["saw"] = read(COUNTER)
            time.sleep(0.01)  # The next holder comes in meanwhile.
            self.increment(event)

        return cancelled_after(self.random.uniform(0, 0.03)), ["counter"], {}, work

    def increment(self, event):
        self.record(event | {"written": "perhaps"})
        event["written"] = "perhaps"
        try:
            write(COUNTER, event["saw"] + 1)
        except LockLost:
            event["written"] = "no"
            raise
        event["written"] = "yes"

    def move(self, event):
        source, target = self.random.sample(ACCOUNTS, 2)
        amount = self.random.randint(1, 9)
        event.update(kind="move", entry=True)

        def work(held):
            balances = read(source), read(target)
            write(source, balances[0] - amount)
            write(target, balances[1] + amount)
            Entry.objects.create(id=event["id"], kind="move")

        names = [f"account:{source}", f"account:{target}"]
        return self.random.choice(self.transactions), names, {}, work

    def audit(self, event):
        def work(held):
            event["saw"] = sum(map(read, ACCOUNTS))

        event.update(kind="audit")
        # On MySQL and SQLite, the fence of a shared block does not hold writers off.
        shared = get_backend().supports_shared and connection.vendor == "postgresql"
        names = [f"account:{pk}" for pk in ACCOUNTS]
        return self.transactions[0], names, {"shared": shared}, work

    def call(self, event):
        event.update(kind="call")
        options = self.random.choice([{"limit": LIMIT}, {"shared": True}])
        if "shared" in options and get_backend().supports_shared:
            return block(lock), ["counter"], options, lambda held: time.sleep(0.002)
        return block(lock), ["partner"], {"limit": LIMIT}, lambda held: time.sleep(0.01)

    @classmethod
    def violations(cls, events):
        return [*_updates(events), *_tokens(events), *_overlaps(events)]


def _updates(events):
    stored = dict(Entry.objects.values_list("id", "kind"))
    written = Counter(event.get("written") for event in events)
    least = list(stored.values()).count("count") + written["yes"]
    if not least <= read(COUNTER) <= least + written["perhaps"]:
        yield f"lost update: {least} increments were committed, to {read(COUNTER)}"
    bases = Counter(
        event["saw"]
        for event in events
        if event["kind"] == "count"
        and (event.get("commit") or event.get("written") == "yes")
    )
    for base, times in bases.items():
        if times > 1:
            yield f"lost update: {times} increments were made of {base}"
    if (money := sum(map(read, ACCOUNTS))) != MONEY:
        yield f"money: {MONEY} became {money}"
    for event in events:
        outcome = event.get("outcome")
        if event["kind"] == "audit" and outcome == "ok" and event["saw"] != MONEY:
            yield f"a reader saw half a transfer: {event}"
        if event.get("entry"):
            if outcome == "ok" and event["id"] not in stored:
                yield f"acknowledged, but not committed: {event}"
            if outcome == "refused" and event["id"] in stored:
                yield f"refused, but committed: {event}"


def _sound(events):
    """Return the holds whose holder was never told of a loss, by their start."""
    holds = [
        event
        for event in events
        if event.get("outcome") == "ok" and not (event["lost"] or event["split"])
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
