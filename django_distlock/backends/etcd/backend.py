"""Locks in etcd: each claim is a key on the process's lease, ordered by revision.

The algorithm is in ``backends.ordered``. This module turns its steps into etcd's
transactions, and ``client`` sends them. What is stored is a claim's key without its
number; the number is the stored key's create revision.
"""

from __future__ import annotations

import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from django_distlock.backends.claims import Claim
from django_distlock.backends.etcd.client import (
    TLS_FILES,
    EtcdClient,
    LeaseGone,
    stored_key,
)
from django_distlock.backends.ordered.backend import OrderedBackend, Renewal, StoredNote
from django_distlock.backends.ordered.queues import QueueEntry, folder_of, number_of
from django_distlock.backends.ordered.servers import (
    Endpoints,
    PermanentFailure,
    Retry,
    read_endpoints,
)
from django_distlock.compat.etcd import GRANT, KEEP_ALIVE, RANGE, TIME_TO_LIVE, TXN
from django_distlock.conf import BackendConfig
from django_distlock.utils import batches
from django_distlock.utils.clock import monotonic

PORT = 2379
SCHEMES = {"http": False, "https": True, "etcd": False, "etcds": True}
#: etcd allows a transaction 128 operations, less those of the transactions around it.
#: So 48 nested transactions of 48 fit, which is two operations for each of 1,000 keys.
MAX_FLAT, GROUP = 120, 48
#: The lease whose length records when the cluster's tokens began, in tenths of a
#: second since 2020. That stays under etcd's longest lease until 2048.
EPOCH_LEASE, YEAR_2020 = int.from_bytes(b"distlock", "big"), 1_577_836_800

#: A protobuf message, as a dict of its fields.
Fields = dict[str, Any]


def read_settings(config: BackendConfig) -> Endpoints:
    endpoints = read_endpoints(config, PORT, SCHEMES, [*TLS_FILES, "grpc_options"])
    options = endpoints.options
    files = [key for key in TLS_FILES if key in options]
    for key in files:
        if not isinstance(options[key], str | os.PathLike):
            raise config.error(f"OPTIONS[{key!r}] must be the path of a PEM file.")
    if ("cert_key" in files) != ("cert_cert" in files):
        raise config.error("OPTIONS must have both cert_cert and cert_key, or neither.")
    if files and endpoints.secure is False:
        raise config.error("LOCATION's scheme and OPTIONS disagree on using TLS.")
    with suppress(TypeError, ValueError):
        given = options["grpc_options"] = dict(options.get("grpc_options", ()))
        if all(type(k) is str and isinstance(v, str | int) for k, v in given.items()):
            return endpoints
    raise config.error("OPTIONS['grpc_options'] must map names to str or int.")


class EtcdLease:
    """The lease that a process's keys end with, and the ids that those keys have.

    Ids are used again, because etcd's index keeps deleted keys until it is compacted.
    With a new key for each claim, every read of a queue would step over all that ever
    stood in it. An id is ``LEASE-GENERATION-SLOT``. When a write goes unanswered, it
    may still land later, so a new generation begins and the old ids are never reused.
    """

    def __init__(self, id: int, seconds: int, sent: float) -> None:
        self.id = id
        self.seconds = seconds
        #: When the request that last restarted its time was sent.
        self.renewed = sent
        self.generation = 0
        self._generations = count(1)
        self._in_use: dict[str, QueueEntry[EtcdLease]] = {}

    @property
    def age(self) -> float:
        return monotonic() - self.renewed

    @property
    def over(self) -> bool:
        """A restart revives a lease, but its holders have given it up by then."""
        return self.age > self.seconds

    def end(self) -> None:
        self.renewed = -math.inf

    def assign_id(self, entry: QueueEntry[EtcdLease]) -> None:
        """Give the entry the lowest free slot.

        This uses no mutex, which would not keep out a signal handler on this thread.
        """
        for slot in count():
            generation = self.generation
            entry.id = f"{self.id:x}-{generation}-{slot}"
            if self._in_use.setdefault(entry.key_prefix, entry) is entry:
                if generation == self.generation:
                    break
                self.free_id(entry)
        entry.session = self

    def free_id(self, entry: QueueEntry[EtcdLease]) -> None:
        if self._in_use.get(entry.key_prefix) is entry:
            self._in_use.pop(entry.key_prefix, None)

    def retire_ids(self) -> None:
        self.generation = next(self._generations)

    def orphans(self, keys: Iterable[str]) -> list[str]:
        """Return those of the lease's stored keys that no claim has, nor ever will."""
        current = f"/{self.id:x}-{self.generation}-"
        return [key for key in keys if current not in key and key not in self._in_use]


Entry = QueueEntry[EtcdLease]


class EtcdBackend(OrderedBackend[EtcdLease]):
    session_name = "etcd lease"
    reports_in_order = False

    def __init__(self, config: BackendConfig) -> None:
        endpoints = read_settings(config)
        super().__init__(config, endpoints)
        name = f"distlock-etcd-{self.alias}"
        self.client = EtcdClient(name, endpoints, self.io_timeout, self.watches)
        self._lease: EtcdLease | None = None

    def _transact(self, steps: Sequence[Fields], retry: Retry) -> list[Any]:
        """Run operations as one transaction, and return the response to each."""
        if len(steps) <= MAX_FLAT:
            answer = self.client.call(TXN, TXN.request(success=steps), retry)
            return list(answer.responses)
        nested = [{"request_txn": {"success": each}} for each in batches(steps, GROUP)]
        groups = self._transact(nested, retry)
        return [each for group in groups for each in group.response_txn.responses]

    def _try_each(self, changes: Sequence[Fields], retry: Retry) -> list[bool]:
        """Make conditional changes in one request, and return which were made."""
        if len(changes) == 1:
            return [self.client.call(TXN, TXN.request(**changes[0]), retry).succeeded]
        results = self._transact([{"request_txn": each} for each in changes], retry)
        return [result.response_txn.succeeded for result in results]

    def _fresh_lease(self, retry: Retry) -> EtcdLease:
        """Return a lease with most of its time left. A put does not renew it."""
        if lease := self._lease:
            if lease.age >= lease.seconds / 3:
                self._renew(lease, retry)
            if not lease.over:
                return lease
        sent, request = monotonic(), GRANT.request(TTL=math.ceil(self.config.lease))
        granted = self.client.call(GRANT, request, retry)
        # Of threads that ask at once, the first wins. The other leases just expire.
        if self._lease is None or self._lease.over:
            self._lease = EtcdLease(granted.ID, granted.TTL, sent)
            self.lease = granted.TTL  # The core times its renewals by it.
        return self._lease

    def _renew(self, lease: EtcdLease, retry: Retry) -> None:
        if lease.over:
            return
        sent, call = monotonic(), self.client.call
        if call(KEEP_ALIVE, KEEP_ALIVE.request(ID=lease.id), retry).TTL <= 0:
            lease.end()
            return
        lease.renewed = max(lease.renewed, sent)
        if lease.generation:
            # A put that was given up on can land after the delete that undid it.
            request = TIME_TO_LIVE.request(ID=lease.id, keys=True)
            keys = call(TIME_TO_LIVE, request, retry).keys
            for orphans in self.batches(lease.orphans(map(bytes.decode, keys))):
                self._try_each([_deletion(key) for key in orphans], retry)

    def enqueue(
        self, entries: Sequence[Entry], retry: Retry
    ) -> tuple[list[list[str]], Renewal]:
        lease = self._fresh_lease(retry)
        if entries[0].session not in (None, lease):
            self.dequeue(entries, retry)  # Or a claim would wait behind itself.
        renewal, steps = Renewal(lease.renewed, lease.seconds), []
        for entry in entries:
            if entry.session is not lease:
                lease.assign_id(entry)
            # If it is put twice, a key keeps its create revision, and so its turn.
            steps += [_put(entry, entry.note), _listing(entry.folder)]
        try:
            results = self._transact(steps, retry)
        except LeaseGone:
            lease.end()
            raise
        except BaseException:
            lease.retire_ids()
            raise
        queues = [_keys_in(result) for result in results[1::2]]
        for entry, put, queue in zip(entries, results[::2], queues, strict=True):
            prefix = entry.key_prefix
            entry.key = next(key for key in reversed(queue) if key.startswith(prefix))
            entry.version = put.response_put.header.revision
        return queues, renewal

    def dequeue(self, entries: Sequence[Entry], retry: Retry) -> list[Entry]:
        for entry in entries:
            if entry.session and not entry.key:  # Its put may still be on its way.
                entry.session.retire_ids()
        deletions = [_deletion(entry.key or entry.key_prefix) for entry in entries]
        deleted = self._try_each(deletions, retry)
        for entry in entries:
            if entry.session:  # Only now, or the next to use it would inherit a turn.
                entry.session.free_id(entry)
        return [entry for entry, ok in zip(entries, deleted, strict=True) if not ok]

    def keep_alive(
        self, session: EtcdLease, keys: Sequence[str], retry: Retry
    ) -> tuple[Renewal, set[str]] | None:
        self._renew(session, retry)
        renewal = Renewal(session.renewed, session.seconds)
        # A leader renews leases alone, even a deposed one. A read needs a majority.
        return None if session.over else (renewal, set(self.read_notes(keys, retry)))

    def read_queues(self, folders: Sequence[str], retry: Retry) -> list[list[str]]:
        results = self._transact([_listing(folder) for folder in folders], retry)
        return [_keys_in(result) for result in results]

    def read_notes(self, keys: Sequence[str], retry: Retry) -> dict[str, StoredNote]:
        steps = [{"request_range": {"key": stored_key(key)}} for key in keys]
        found = {
            _key_of(pair): StoredNote(pair.value, pair.mod_revision)
            for result in self._transact(steps, retry)
            for pair in result.response_range.kvs
        }
        # A later claim may have the id of a key that is gone.
        return {key: found[key] for key in keys if key in found}

    def write_note(self, entry: Entry, note: bytes, first: bool, retry: Retry) -> bool:
        conditions = _is_same(entry.key, entry.version if first else None)
        change = {"compare": conditions, "success": [_put(entry, note)]}
        try:
            return self._try_each([change], retry)[0]
        except LeaseGone:
            return False

    def delete(self, key: str, version: int | None, retry: Retry) -> bool:
        return self._try_each([_deletion(key, version)], retry)[0]

    def watch(self, keys: Sequence[str], retry: Retry) -> None:
        stream = self.client.watch(keys, retry)
        for batch in self.batches(keys):
            if gone := set(batch).difference(self.read_notes(batch, retry)):
                stream.report_deleted(gone)

    def list_queues(self, folder: str | None) -> list[dict[str, bytes]]:
        request = RANGE.request(**_range_of(folder or self.root))
        queues: dict[str, dict[str, bytes]] = defaultdict(dict)
        for pair in self.request(self.client.call, RANGE, request).kvs:
            key = _key_of(pair)
            queues[folder_of(key)][key] = pair.value
        return list(queues.values())

    def token(self, claim: Claim[Entry]) -> int | None:
        assert claim.state
        key, epoch = claim.state.key, self.request(self._epoch)
        return epoch + number_of(key) if self.request(self.read_notes, [key]) else None

    def _epoch(self, retry: Retry) -> int:
        """Return when this cluster's tokens began, in microseconds since 1970.

        That carries tokens over a loss of all data, when revisions restart. The first
        host to need it notes the time as the length of a lease. Unlike a key, a lease
        outlives a flush, so no other host's clock counts while revisions rise.
        """
        call = self.client.call
        while True:
            with suppress(LeaseGone):
                found = call(TIME_TO_LIVE, TIME_TO_LIVE.request(ID=EPOCH_LEASE), retry)
                if found.grantedTTL > 0:
                    return YEAR_2020 * 10**6 + int(found.grantedTTL) * 10**5
            tenths = int((time.time() - YEAR_2020) * 10)
            try:
                call(GRANT, GRANT.request(ID=EPOCH_LEASE, TTL=tenths), retry)
            except PermanentFailure as failure:
                if "lease already exists" not in str(failure):
                    raise

    def ping(self) -> None:
        self.request(self.read_queues, [self.folder("")])

    def rest(self) -> None:
        self.client.rest()

    def close(self) -> None:
        self.client.close()

    def before_fork(self) -> None:
        self.client.suspend()

    def after_fork_in_parent(self) -> None:
        self.client.resume()


def _put(entry: Entry, note: bytes) -> Fields:
    assert entry.session
    key = entry.key_prefix.encode()
    return {"request_put": {"key": key, "value": note, "lease": entry.session.id}}


def _range_of(folder: str) -> Fields:
    """Return a request for a folder's keys, oldest first."""
    return {
        "key": f"{folder}/".encode(),
        "range_end": f"{folder}0".encode(),  # "0" is the character after "/".
        "sort_target": "CREATE",
        "sort_order": "ASCEND",
    }


def _listing(folder: str) -> Fields:
    return {"request_range": _range_of(folder) | {"keys_only": True}}


def _is_same(key: str, version: int | None) -> list[Fields]:
    """Return the condition that this key exists, and not a later one with its id."""
    stored = {"key": stored_key(key)}
    if version is not None:
        return [stored | {"target": "MOD", "mod_revision": version}]
    if key.endswith("_"):  # Its number is unknown, so its id has been retired.
        return [stored | {"target": "VERSION", "result": "GREATER", "version": 0}]
    return [stored | {"target": "CREATE", "create_revision": number_of(key)}]


def _deletion(key: str, version: int | None = None) -> Fields:
    delete = {"request_delete_range": {"key": stored_key(key)}}
    return {"compare": _is_same(key, version), "success": [delete]}


def _key_of(pair: Any) -> str:
    return f"{pair.key.decode()}{pair.create_revision}"


def _keys_in(result: Any) -> list[str]:
    return [_key_of(pair) for pair in result.response_range.kvs]
