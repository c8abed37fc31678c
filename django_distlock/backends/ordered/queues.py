"""A name's queue in ZooKeeper or etcd: its keys, and watching for their deletion.

A claim's key is ``ROOT/DIGEST/ID_CAPACITY_NUMBER``. ``ROOT/DIGEST`` is the name's
folder, the capacity is the claim's ``limit`` (0 if it is shared), and the store gives
the number, which orders the queue. So the keys alone tell whose turn it is. Processes
exclude each other only while they agree on this format, so it never changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django_distlock.backends.claims import Claim, count_granted


@dataclass(eq=False, slots=True)
class QueueEntry:
    """Where a claim stands in its queue. It is the claim's ``state``."""

    folder: str
    id: str
    capacity: int
    #: The claim's description for listings, which is stored as the key's value.
    note: bytes
    #: The ZooKeeper session or etcd lease that the key ends with; None until sent.
    session: Any = None
    #: The whole key, once the store has answered with its number.
    key: str = ""
    #: The store's version of the key when it was created.
    version: int = 0
    #: Whether the folder was created with the key, so that it may hold no other.
    created_folder: bool = False
    #: How many keys were ahead of it when it last looked.
    position: int = 0
    #: The nearest keys that are in its way.
    blockers: Sequence[str] = ()
    #: Whether it has told other processes that it is still waiting.
    marked: bool = False

    @classmethod
    def of(cls, claim: Claim[Any], folder: str) -> QueueEntry:
        capacity = 0 if claim.shared else claim.limit
        return cls(folder, claim.id, capacity, claim.note())

    @property
    def key_prefix(self) -> str:
        """The key without its number."""
        return f"{self.folder}/{self.id}_{self.capacity}_"


class KeyMode(NamedTuple):
    shared: bool
    limit: int


def folder_of(key: str) -> str:
    return key.rpartition("/")[0]


def process_of(key: str) -> str:
    """Return the start of the key's id, which all keys of one process share."""
    return key.rpartition("/")[2].partition("-")[0]


def mode_of(key: str) -> KeyMode:
    capacity = int(key.rsplit("_", 2)[1])
    return KeyMode(not capacity, capacity)


def number_of(key: str) -> int:
    return int(key.rpartition("_")[2])


def count_holders(queue: Iterable[str]) -> int:
    return count_granted(map(mode_of, queue))


@dataclass(eq=False)
class Watcher:
    """What one waiter has heard of the keys that it watches."""

    #: How many keys must go before it is worth waking.
    needed: int
    wake: Callable[[], None]
    gone: set[str] = field(default_factory=set)
    has_news: bool = False

    def hear(self, key: str, deleted: bool) -> None:
        self.gone.add(key)
        # After a watch that has ended early, a deletion could be missed.
        if len(self.gone) >= self.needed or not deleted:
            self.has_news = True
            self.wake()


@dataclass
class KeyWatch:
    """The store's watch on one key, which all of the process's waiters share."""

    watchers: set[Watcher] = field(default_factory=set)
    #: Whether the store has confirmed the watch.
    active: bool = False
    #: None while the watch lasts; then whether it ended because the key was deleted.
    deleted: bool | None = None


class Watches:
    """The keys whose deletion this process is told of, and who waits for each.

    There is no mutex, because the thread that reads the store's answers must never
    wait for a caller: a signal handler on top of that caller may need an answer.
    Instead a watcher adds itself and then looks at ``deleted``, while a watch that
    ends sets ``deleted`` and then looks at its watchers, so one sees the other.
    """

    def __init__(self) -> None:
        self._by_key: dict[str, KeyWatch] = {}

    @contextmanager
    def watching(
        self,
        watcher: Watcher,
        keys: Sequence[str],
        request: Callable[[list[str]], None],
    ) -> Iterator[None]:
        """Report on keys to a watcher. ``request`` asks the store for new watches."""
        watches = {key: self._by_key.setdefault(key, KeyWatch()) for key in keys}
        try:
            for key, watch in watches.items():
                watch.watchers.add(watcher)
                if watch.deleted is not None:
                    watcher.hear(key, watch.deleted)
            if new := [key for key in keys if not watches[key].active]:
                request(new)
                for key in new:
                    watches[key].active = True
            yield
        finally:
            for key, watch in watches.items():
                watch.watchers.discard(watcher)
                if not watch.active:
                    self.end(key, deleted=False)

    def end(self, key: str, *, deleted: bool) -> None:
        """Note that the store has deleted a key, or else has stopped watching it."""
        if watch := self._by_key.pop(key, None):
            watch.deleted = deleted
            for watcher in watch.watchers.copy():
                watcher.hear(key, deleted)

    def end_all(self) -> None:
        """Note that the connection has gone, and all watches with it."""
        for key in self._by_key.copy():
            self.end(key, deleted=False)
