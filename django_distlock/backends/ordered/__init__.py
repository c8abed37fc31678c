"""The locking algorithm that ZooKeeper and etcd share.

Each claim is a key in its name's folder, and the order in which the keys were created
is the queue. The keys last as long as the process's session with the store does. A
waiter watches only the keys just ahead of its own, so a release wakes few waiters,
however many there are. It then reads the queue again, to see whether its turn has come.
The two subclasses only translate single requests.

A killed process's keys stay until its session ends, and that goes for its waiters too.
So one who has waited for a while *marks* its key, and removes the mark to enter. Others
can then tell a waiter that has let its turn pass from a holder, and delete its key.
"""

from __future__ import annotations

import random
import time
from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import Claim, read_note
from django_distlock.backends.ordered.queues import (
    QueueEntry,
    Watcher,
    Watches,
    count_holders,
    folder_of,
    mode_of,
    process_of,
)
from django_distlock.backends.ordered.servers import (
    Endpoints,
    PermanentFailure,
    Retry,
    TemporaryFailure,
)
from django_distlock.conf import BackendConfig
from django_distlock.records import LockRecord
from django_distlock.utils import batches
from django_distlock.utils.clock import monotonic
from django_distlock.utils.keys import digest, to_bytes
from django_distlock.utils.waiting import Pause, backoff

#: The most keys in one request.
MAX_KEYS = 1000
#: The most that they may take, and their notes as much again. ZooKeeper accepts 1 MB.
MAX_BYTES = 500_000
#: What a waiter puts before its note to say that it has not entered yet.
WAITING = b"~"
#: Seconds of waiting before it does so, and more for each claim ahead. The mark costs
#: two writes, which would slow a long queue down just when it needs to be fast.
MARK_AFTER = 1.0
MARK_AFTER_EACH = 0.01
#: Seconds that a marked waiter has to take its turn, before others remove it.
TURN_TIMEOUT = 1.0
#: The most names or keys that one round of background work deals with.
PER_ROUND = 64

T = TypeVar("T")
Claims = Sequence[Claim[QueueEntry]]
Entries = Sequence[QueueEntry]


class Renewal(NamedTuple):
    """The store's word that a session lasts ``seconds`` from the time ``sent``."""

    sent: float
    seconds: float


class StoredNote(NamedTuple):
    data: bytes
    version: int


class OrderedBackend(BaseBackend[QueueEntry]):
    """The methods that take a ``Retry`` make one try at a request.

    They raise ``TemporaryFailure`` or ``PermanentFailure``, and must be safe to repeat.
    """

    #: What the store calls a session, for messages.
    session_name: str

    def __init__(self, config: BackendConfig, endpoints: Endpoints) -> None:
        super().__init__(config)
        self.location = str(endpoints)
        self.root = f"{endpoints.path}/distlock"
        if self.prefix:
            self.root += ":" + quote(to_bytes(self.prefix), safe="")
        #: The most keys in one request. A deletion names each one's folder twice.
        self.batch_size = min(MAX_KEYS, MAX_BYTES // (2 * len(self.root) + 300))
        self.watches = Watches()
        #: The folders in which a claim was refused, to be searched for dead waiters.
        self._recently_busy: deque[str] = deque(maxlen=PER_ROUND)
        #: When each marked key was first seen to have its turn.
        self._late_waiters: dict[str, float] = {}
        self._next_inspection = 0.0

    @abstractmethod
    def enqueue(
        self, entries: Entries, retry: Retry
    ) -> tuple[list[list[str]], Renewal]:
        """Create the entries' keys, fill the entries in, and return their queues."""

    @abstractmethod
    def dequeue(self, entries: Entries, retry: Retry) -> Entries:
        """Delete the entries' keys, and return the entries that had none."""

    @abstractmethod
    def keep_alive(
        self, session: Any, keys: Sequence[str], retry: Retry
    ) -> tuple[Renewal | None, Container[str]]:
        """Renew a session, unless it has ended, and return which keys exist."""

    @abstractmethod
    def read_queues(self, folders: Sequence[str], retry: Retry) -> list[list[str]]:
        """Return each folder's keys, oldest first."""

    def read_up_to(self, entry: QueueEntry, retry: Retry) -> list[str]:
        """Return an entry's queue. The keys behind its own may be left out."""
        return self.read_queues([entry.folder], retry)[0]

    @abstractmethod
    def read_notes(self, keys: Sequence[str], retry: Retry) -> dict[str, StoredNote]:
        """Return the note of each key that exists."""

    @abstractmethod
    def write_note(
        self, entry: QueueEntry, note: bytes, first: bool, retry: Retry
    ) -> bool:
        """Replace a key's note, and return whether that was done.

        It is not if the key is gone or, with ``first``, if it was replaced before.
        """

    @abstractmethod
    def delete(self, key: str, version: int | None, retry: Retry) -> bool:
        """Delete anyone's key, if it has this version. Return whether it did."""

    @abstractmethod
    def watch(self, keys: Sequence[str], retry: Retry) -> None:
        """Have ``watches`` told of the keys' deletion, be it past or future."""

    @abstractmethod
    def list_queues(self, folder: str | None) -> list[dict[str, bytes]]:
        """Return one folder's queue or all queues, with the note of each key."""

    def request(
        self, method: Callable[..., T], *args: object, claim: Claim[Any] | None = None
    ) -> T:
        """Call ``method(*args, retry)`` until the store answers, or time runs out."""
        seconds = self.io_timeout
        if claim:
            seconds = self.io_timeout_for(claim)
        retry = Retry(monotonic() + seconds)
        gaps = backoff(0.005, 0.2)
        while True:
            try:
                return method(*args, retry)
            except PermanentFailure as failure:
                raise self.unavailable(failure) from None
            except TemporaryFailure as failure:
                gap = next(gaps)
                if retry.remaining() <= 2 * gap:
                    raise self.unavailable(failure) from None
            retry.repeated = True
            time.sleep(gap)

    def batches(self, items: Sequence[T]) -> list[Sequence[T]]:
        return batches(items, self.batch_size)

    def notes_of(self, keys: Sequence[str]) -> dict[str, StoredNote]:
        """Return the note of each key that exists, however many there are."""
        notes: dict[str, StoredNote] = {}
        for batch in self.batches(keys):
            notes |= self.request(self.read_notes, batch)
        return notes

    def queues_of(self, folders: Sequence[str]) -> list[list[str]]:
        queues = []
        for batch in self.batches(folders):
            queues += self.request(self.read_queues, batch)
        return queues

    def folder(self, name: str) -> str:
        return f"{self.root}/{digest(self.prefix, name).hex()}"

    def take(self, claims: Claims) -> None:
        entries = [QueueEntry.of(claim, self.folder(claim.name)) for claim in claims]
        longest_note = max(len(entry.note) for entry in entries)
        size = min(self.batch_size, MAX_BYTES // longest_note)
        while claims:
            count = self._worth_asking(claims[0], entries[:size])
            if not self._take_batch(claims[:count], entries[:count]):
                return
            claims = claims[count:]
            entries = entries[count:]

    def _worth_asking(self, claim: Claim[QueueEntry], entries: Entries) -> int:
        """Count the names up to the first busy one, so as not to block later ones."""
        if len(entries) > 1:
            folders = [entry.folder for entry in entries]
            queues = self.request(self.read_queues, folders, claim=claim)
            for index, queue in enumerate(queues):
                if count_holders([*queue, entries[index].key_prefix]) <= len(queue):
                    return index + 1
        return len(entries)

    def _take_batch(self, claims: Claims, entries: Entries) -> bool:
        """Queue the claims, and return whether all were granted."""
        for claim, entry in zip(claims, entries, strict=True):
            claim.state = entry
        queues, renewal = self.request(self.enqueue, entries, claim=claims[0])
        for index, claim in enumerate(claims):
            if _is_its_turn(claim, entries[index], queues[index]):
                claim.grant(*renewal)
                continue
            claim.confirm(*renewal)
            self._recently_busy.append(entries[index].folder)
            if later := entries[index + 1 :]:
                self.request(self.dequeue, later, claim=claim)
                for other in claims[index + 1 :]:
                    other.state = None
            return False
        return True

    def wait(self, claim: Claim[QueueEntry]) -> Iterator[Pause]:
        entry = claim.state
        assert entry
        request = partial(self.request, claim=claim)
        watch = partial(request, self.watch)
        mark_at = monotonic() + MARK_AFTER + MARK_AFTER_EACH * entry.position
        while claim.waiting:
            # It cannot be our turn while as many as our limit are in the way.
            watcher = Watcher(max(1, len(entry.blockers) - claim.limit + 1), claim.wake)
            with self.watches.watching(watcher, entry.blockers, watch):
                while claim.waiting and not watcher.has_news:
                    if entry.marked:
                        yield claim.pause()
                    elif monotonic() < mark_at:
                        yield claim.pause(mark_at - monotonic())
                    else:
                        entry.marked = True
                        entry.note = claim.note()  # It now says that it is queued.
                        request(self.write_note, entry, WAITING + entry.note, True)
            if claim.waiting:
                self._try_to_enter(claim, entry)

    def _try_to_enter(self, claim: Claim[QueueEntry], entry: QueueEntry) -> None:
        request = partial(self.request, claim=claim)
        queue = request(self.read_up_to, entry)
        if not _is_its_turn(claim, entry, queue):
            return
        # Until its mark is gone, another process may remove a waiter.
        if entry.marked and not request(self.write_note, entry, entry.note, False):
            claim.lose()
        else:
            claim.grant(claim.confirmed, claim.expires - claim.confirmed)

    def renew(self, claims: Claims) -> None:
        by_session: dict[object, dict[str, Claim[QueueEntry]]] = defaultdict(dict)
        for claim in claims:
            if (entry := claim.state) and entry.session and entry.key:
                by_session[entry.session][entry.key] = claim
        for session, by_key in by_session.items():
            for keys in self.batches(list(by_key)):
                renewal, existing = self.request(self.keep_alive, session, keys)
                for key in keys:
                    if renewal is None:
                        by_key[key].lose(f"its {self.session_name} has ended")
                    elif key in existing:
                        by_key[key].confirm(*renewal)
                    else:
                        by_key[key].lose()

    def release(self, claims: Claims) -> Claims:
        def dequeue(entries: Entries, retry: Retry) -> Entries:
            missing = self.dequeue(entries, retry)
            # The try whose reply was lost may be what deleted them.
            return [] if retry.repeated else missing

        sent = [claim.state for claim in claims if claim.state and claim.state.session]
        gone: set[QueueEntry] = set()
        for batch in self.batches(sent):
            gone.update(self.request(dequeue, batch))
        return [claim for claim in claims if claim.state in gone]

    def publish(self, claims: Claims) -> None:
        """Store when waiters got their locks, and look for waiters that have died."""
        outdated = []
        waiting = set()
        for claim in claims:
            if not (entry := claim.state) or not entry.key:
                continue
            if not claim.granted:
                waiting.add(entry.key)
            elif claim.waited and (note := claim.note()) != entry.note:
                outdated.append((entry, note))
        for entry, note in outdated[:PER_ROUND]:
            self.request(self.write_note, entry, note, False)
            entry.note = note
        if monotonic() >= self._next_inspection:
            self._next_inspection = monotonic() + TURN_TIMEOUT / 3
            self._remove_dead_waiters(waiting)

    def _remove_dead_waiters(self, own_waiters: set[str]) -> None:
        """Remove waiters that let their turn pass, as those of a killed process do.

        That is safe even if the process lives: a marked waiter enters only after it
        has removed its mark, and we delete only the version that has the mark.
        """
        busy = set(map(folder_of, own_waiters))
        while self._recently_busy:
            busy.add(self._recently_busy.pop())
        folders = set(some_of(busy, PER_ROUND))
        folders.update(map(folder_of, self._late_waiters))
        queues = self.queues_of(list(folders))
        turns = []
        for queue in queues:
            holders = queue[: count_holders(queue)]
            turns += holders[-PER_ROUND:]
        marked = self._marked([key for key in turns if key not in own_waiters])
        now = monotonic()
        late = {key: self._late_waiters.get(key, now) for key in marked}
        self._late_waiters = late
        dead = {process_of(key) for key in late if now - late[key] >= TURN_TIMEOUT}
        if dead:
            # Their other waiters too, or each would cost another timeout.
            keys = [key for queue in queues for key in queue if process_of(key) in dead]
            for key, version in self._marked(keys[:MAX_KEYS]).items():
                self.request(self.delete, key, version)

    def _marked(self, keys: Sequence[str]) -> dict[str, int]:
        """Return the version of each key that is marked as waiting."""
        notes = self.notes_of(keys).items()
        return {key: note.version for key, note in notes if note.data[:1] == WAITING}

    def _records_by_key(self, name: str | None) -> Iterator[tuple[str, LockRecord]]:
        folder = None if name is None else self.folder(name)
        for queue in self.list_queues(folder):
            holders = count_holders(queue)
            for position, (key, stored) in enumerate(queue.items()):
                note = stored.removeprefix(WAITING)
                yield key, read_note(note, self.alias, held=position < holders)

    def records(self, name: str | None = None) -> list[LockRecord]:
        return [record for _, record in self._records_by_key(name)]

    def force(self, record: LockRecord) -> bool:
        def delete(key: str, retry: Retry) -> bool:
            # The try whose reply was lost may be what deleted it.
            return self.delete(key, None, retry) or retry.repeated

        for key, found in self._records_by_key(record.name):
            if found.id == record.id:
                return self.request(delete, key)
        return False


def some_of(items: Collection[T], most: int) -> list[T]:
    """Draw by lot, but not from the generator that a project may have seeded."""
    return random.SystemRandom().sample(list(items), min(len(items), most))


def _is_its_turn(claim: Claim[QueueEntry], entry: QueueEntry, queue: list[str]) -> bool:
    """Return whether the claim may enter. If not, note which keys are in its way."""
    if entry.key not in queue:
        claim.lose()
        return False
    position = queue.index(entry.key)
    if position < count_holders(queue):
        return True
    ahead = queue[:position]
    if claim.shared:
        ahead = [key for key in ahead if not mode_of(key).shared]
    entry.position = position
    entry.blockers = ahead[-(2 * claim.limit - 1) :]
    return False
