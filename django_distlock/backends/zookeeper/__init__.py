"""Locks in ZooKeeper: each claim is an ephemeral sequential node in its name's folder.

The algorithm is in ``backends.ordered``. This module turns its steps into ZooKeeper's
requests, and ``session`` sends them.

A folder exists only while its name is in use. So a free lock is one transaction that
creates the folder and the node, and its release is one that deletes both. When that
fails because others are there, the node is created or deleted on its own.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Container, Sequence
from operator import methodcaller as call
from typing import Any

from django.core import checks
from kazoo.exceptions import NoNodeError
from kazoo.protocol.states import EventType

from django_distlock.backends.claims import Claim
from django_distlock.backends.ordered import (
    PER_ROUND,
    Claims,
    Entries,
    OrderedBackend,
    Renewal,
    StoredNote,
    some_of,
)
from django_distlock.backends.ordered.queues import QueueEntry, folder_of, number_of
from django_distlock.backends.ordered.servers import Retry
from django_distlock.backends.zookeeper.session import (
    KazooCall,
    ZooKeeperSession,
    read_settings,
)
from django_distlock.compat.zookeeper import MultiRead
from django_distlock.conf import BackendConfig
from django_distlock.exceptions import TooManyLocks
from django_distlock.utils.clock import monotonic

#: When a session ends, the server logs the paths of all its nodes in one record. It
#: cannot start again if that is longer than jute.maxbuffer, 1 MB by default.
MAX_NODES = 10_000
MAX_PATH_BYTES = 1_000_000
#: A folder's counter has 32 bits. From here on it repeats itself, or goes negative.
LAST_SEQUENCE = 2**31 - 1
#: Seconds between two searches for the empty folders that killed processes left.
SWEEP_INTERVAL = 600
ANY_VERSION = -1


class ZooKeeperBackend(OrderedBackend):
    session_name = "ZooKeeper session"

    def __init__(self, config: BackendConfig) -> None:
        endpoints, self._options = read_settings(config)
        super().__init__(config, endpoints)
        self._per_server = endpoints.timeout_per_server(self.io_timeout)
        # After the root, a path has at most 80 bytes, its length included.
        self.max_nodes = min(MAX_NODES, MAX_PATH_BYTES // (len(self.root) + 80))
        self._session: ZooKeeperSession | None = None
        self._mutex = threading.RLock()
        #: Folders that others were in a moment ago, and that so need not be created.
        self._existing_folders: deque[str] = deque(maxlen=32)
        self._next_sweep = 0.0

    def session(self) -> ZooKeeperSession:
        """Return the process's session, and open a new one if the last is over."""
        if (session := self._session) and not session.over:
            return session
        with self._mutex:
            if (old := self._session) and not old.over:
                return old
            name = f"distlock-zookeeper-{self.alias}"
            new = ZooKeeperSession(
                name, self._options, self.io_timeout, self._per_server
            )
            new.open()
            # A signal handler that took a lock may have opened another meanwhile.
            unwanted: ZooKeeperSession | None = new
            if self._session is old:
                self._session = new
                unwanted = old
        if unwanted:
            unwanted.end()
        return self._session or new

    def _run(self, request: KazooCall, retry: Retry) -> Any:
        return self.session().run([request], retry)[0]

    def enqueue(
        self, entries: Entries, retry: Retry
    ) -> tuple[list[list[str]], Renewal]:
        if sent_before := [entry for entry in entries if entry.session]:
            for entry in sent_before:
                entry.key = ""
            self.dequeue(sent_before, retry)  # Or a claim would wait behind itself.
        session = self.session()
        sent = monotonic()
        self._count_nodes(session, entries)
        if entries[0].folder not in self._existing_folders:
            self._create_with_folders(session, [entries], retry)
        queues = {}
        # Folders come and go, so either way of creating a node can fail.
        while missing := [entry for entry in entries if not entry.key]:
            creations = [_creation([entry], folders=False) for entry in missing]
            listing = MultiRead([entry.folder for entry in missing], children=True)
            *results, children = session.run([*creations, listing], retry)
            for entry, (key,), names in zip(missing, results, children, strict=True):
                if not _failed(key):
                    entry.key = key
                    entry.created_folder = False
                    queues[entry] = self._in_order(entry.folder, names, retry)
            if without_folder := [[entry] for entry in missing if not entry.key]:
                self._existing_folders.clear()
                self._create_with_folders(session, without_folder, retry)
        found = [queues.get(entry, [entry.key]) for entry in entries]
        return found, self._renewal(session, sent)

    def _count_nodes(self, session: ZooKeeperSession, entries: Entries) -> None:
        """Give the entries to the session, unless it would then have too many."""
        for entry in entries:
            entry.session = session
            session.nodes[entry.key_prefix] = session.last_zxid
        if len(session.nodes) > self.max_nodes:
            for entry in entries:
                del session.nodes[entry.key_prefix]
                entry.session = None
            raise TooManyLocks(
                f"A process can hold or wait for at most {self.max_nodes:,} locks at"
                f" once on the ZooKeeper backend {self.alias!r}. If it died with more,"
                " the servers might not start again. Lock fewer names at a time.",
                backend=self.alias,
            )

    def _create_with_folders(
        self, session: ZooKeeperSession, groups: Sequence[Entries], retry: Retry
    ) -> None:
        """Create each group's nodes and folders, unless one of the folders exists."""
        creations = [_creation(group, folders=True) for group in groups]
        answers = session.run(creations, retry)
        for group, results in zip(groups, answers, strict=True):
            if not _failed(results[0]):
                for entry, key in zip(group, results[len(group) :], strict=True):
                    entry.key = key
                    entry.created_folder = True
        if isinstance(answers[0][0], NoNodeError):
            parts = self.root.split("/")
            for end in range(2, len(parts) + 1):
                path = "/".join(parts[:end])
                # Look first: one that exists may well be one that we may not create.
                if not session.run([call("exists_async", path)], retry)[0]:
                    session.run([call("create_async", path)], retry)

    def _renewal(self, session: ZooKeeperSession, sent: float) -> Renewal:
        self.lease = session.trusted_seconds  # The core times its renewals by it.
        return Renewal(sent, self.lease)

    def dequeue(self, entries: Entries, retry: Retry) -> Entries:
        deleted = self._delete_nodes(entries, retry)
        for entry in entries:
            if entry.session:
                entry.session.nodes.pop(entry.key_prefix, None)
        return [entry for entry in entries if entry not in deleted]

    def _delete_nodes(self, entries: Entries, retry: Retry) -> set[QueueEntry]:
        folders = [entry.folder for entry in entries]
        nodes = [(entry, entry.key) for entry in entries if entry.key]
        if all(entry.created_folder and entry.key for entry in entries):
            # This fails as a whole if someone else has joined one of the folders.
            paths = [key for _, key in nodes] + folders
            together = _transaction([call("delete", path) for path in paths])
            if not _failed(self._run(together, retry)[0]):
                return set(entries)
        if unknown := [entry for entry in entries if not entry.key]:
            # The reply with the node's number was lost, so look for its id.
            self._catch_up(retry)
            queues = self.read_queues([entry.folder for entry in unknown], retry)
            for entry, queue in zip(unknown, queues, strict=True):
                nodes += [(entry, k) for k in queue if k.startswith(entry.key_prefix)]
        deleted = self._delete([(key, ANY_VERSION) for _, key in nodes], folders, retry)
        return {entry for entry, key in nodes if key in deleted}

    def _delete(
        self, nodes: Sequence[tuple[str, int]], folders: Sequence[str], retry: Retry
    ) -> set[str]:
        """Delete nodes by path and version, and then the folders that are empty.

        Return the paths that were deleted.
        """
        session = self.session()
        paths = [path for path, _ in nodes]
        deletions = [call("delete_async", *node) for node in nodes]
        *results, found = session.run([*deletions, MultiRead(folders)], retry)
        empty = []
        for folder, (_, stat) in _existing(folders, found).items():
            if stat.numChildren:
                self._existing_folders.append(folder)
            else:
                empty.append(folder)
        if empty:
            results += session.run([call("delete_async", f) for f in empty], retry)
        return set(_existing(paths + empty, results))

    def keep_alive(
        self, session: ZooKeeperSession, keys: Sequence[str], retry: Retry
    ) -> tuple[Renewal | None, Container[str]]:
        if session.over:
            return None, ()
        sent = monotonic()
        # This counts as a write. A server that is cut off still answers reads.
        check = _transaction([call("check", key, ANY_VERSION) for key in keys])
        all_exist = not _failed(session.run([check], retry)[0][0])
        if all_exist:
            return self._renewal(session, sent), set(keys)
        return self._renewal(session, sent), self.read_notes(keys, retry)

    def _read(self, paths: Sequence[str], retry: Retry) -> dict[str, Any]:
        """Return the data and the stat of each node that exists."""
        return _existing(paths, self._run(MultiRead(paths), retry))

    def _folders(self, retry: Retry) -> list[str]:
        names = self._run(call("get_children_async", self.root), retry)
        if _failed(names):
            return []
        return [f"{self.root}/{name}" for name in names]

    def _catch_up(self, retry: Retry) -> None:
        """Wait until our server, which may lag, knows all that the leader does."""
        self._run(call("sync_async", "/"), retry)

    def read_queues(self, folders: Sequence[str], retry: Retry) -> list[list[str]]:
        children = self._run(MultiRead(folders, children=True), retry)
        return [
            self._in_order(folder, names, retry)
            for folder, names in zip(folders, children, strict=True)
        ]

    def _in_order(self, folder: str, names: Any, retry: Retry) -> list[str]:
        """Turn the names of a folder's nodes into keys, oldest first."""
        if _failed(names) or not names:
            return []
        keys = [f"{folder}/{name}" for name in sorted(names, key=number_of)]
        if number_of(keys[0]) >= 0 and number_of(keys[-1]) < LAST_SEQUENCE:
            return keys
        nodes = self._read(keys, retry)
        return sorted(nodes, key=lambda key: nodes[key][1].czxid)

    def read_notes(self, keys: Sequence[str], retry: Retry) -> dict[str, StoredNote]:
        nodes = self._read(keys, retry).items()
        return {key: StoredNote(data, stat.version) for key, (data, stat) in nodes}

    def write_note(
        self, entry: QueueEntry, note: bytes, first: bool, retry: Retry
    ) -> bool:
        version = entry.version if first else ANY_VERSION
        write = call("set_async", entry.key, note, version)
        return not _failed(self._run(write, retry))

    def delete(self, key: str, version: int | None, retry: Retry) -> bool:
        if version is None:
            version = ANY_VERSION
        return key in self._delete([(key, version)], [folder_of(key)], retry)

    def watch(self, keys: Sequence[str], retry: Retry) -> None:
        # Not exists(), which leaves a watch for ever on a node that is gone.
        calls = [call("get_async", key, self._on_event) for key in keys]
        for key, node in zip(keys, self.session().run(calls, retry), strict=True):
            if _failed(node):
                self.watches.end(key, deleted=True)

    def _on_event(self, event: Any) -> None:
        if event.path:  # A watch also ends when its node's note is replaced.
            self.watches.end(event.path, deleted=event.type == EventType.DELETED)
        else:
            self.watches.end_all()

    def list_queues(self, folder: str | None) -> list[dict[str, bytes]]:
        self.request(self._catch_up)
        folders = [folder] if folder else self.request(self._folders)
        queues = self.queues_of(folders)
        notes = self.notes_of([key for queue in queues for key in queue])
        return [{k: notes[k].data for k in queue if k in notes} for queue in queues]

    def publish(self, claims: Claims) -> None:
        super().publish(claims)
        if monotonic() >= self._next_sweep:
            self._next_sweep = monotonic() + SWEEP_INTERVAL
            if self.request(self._sweep):
                self._next_sweep = 0.0  # There may be more.

    def _sweep(self, retry: Retry) -> set[str]:
        """Delete and return some of the empty folders that killed processes left."""
        folders = some_of(self._folders(retry), min(4 * PER_ROUND, self.batch_size))
        if not folders:
            return set()
        return self._delete([], folders, retry)

    def token(self, claim: Claim[QueueEntry]) -> int | None:
        assert claim.state
        return self.request(self._token, claim.state.key)

    def _token(self, key: str, retry: Retry) -> int | None:
        # The check goes through the leader, so the reads after it cannot be stale.
        check = _transaction([call("check", key, ANY_VERSION)])
        stats = [call("exists_async", path) for path in (self.root, key)]
        _, root, node = self.session().run([check, *stats], retry)
        if not (root and node):
            return None
        # The root's age carries tokens over a loss of all data, when zxids restart.
        return int((root.ctime << 20) + node.czxid)

    def ping(self) -> None:
        self.request(self.read_notes, [self.root])

    def check(self, *, connect: bool) -> list[checks.CheckMessage]:
        if not connect:
            return []
        self.ping()
        asked = self.config.lease
        granted = self.session().lease
        if abs(granted - asked) < 0.002:  # It is counted in milliseconds.
            return []
        bound = "max" if granted < asked else "min"
        return [
            checks.Warning(
                f"DISTLOCK[{self.alias!r}] asks for a LEASE of {asked:g} s,"
                f" but ZooKeeper grants {granted:g} s, which is what locks get.",
                hint=f"Set LEASE to {granted:g}, or change {bound}SessionTimeout"
                " on the servers.",
                id="distlock.W006",
            )
        ]

    def close(self) -> None:
        if session := self._session:
            self._session = None
            session.end()

    def after_fork_in_child(self) -> None:
        if self._session:
            self._session.disown()


def _failed(result: object) -> bool:
    return isinstance(result, Exception)


def _existing(paths: Sequence[str], results: Sequence[Any]) -> dict[str, Any]:
    """Return the results by path, without those that are errors."""
    pairs = zip(paths, results, strict=True)
    return {path: result for path, result in pairs if not _failed(result)}


def _transaction(steps: Sequence[call]) -> KazooCall:
    """All steps succeed, or else each one's result is an error."""

    def commit(client: Any) -> Any:
        transaction = client.transaction()
        for step in steps:
            step(transaction)
        return transaction.commit_async()

    return commit


def _creation(entries: Entries, *, folders: bool) -> KazooCall:
    parents = [call("create", entry.folder) for entry in entries if folders]
    nodes = [
        call("create", entry.key_prefix, entry.note, ephemeral=True, sequence=True)
        for entry in entries
    ]
    return _transaction(parents + nodes)
