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
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from django_distlock.backends.claims import Claim
from django_distlock.backends.etcd.client import (
    TLS_FILES,
    EtcdClient,
    LeaseGone,
    stored_key,
)
from django_distlock.backends.ordered import (
    Entries,
    OrderedBackend,
    Renewal,
    StoredNote,
)
from django_distlock.backends.ordered.queues import QueueEntry, folder_of, number_of
from django_distlock.backends.ordered.servers import (
    Endpoints,
    PermanentFailure,
    Retry,
    TemporaryFailure,
    read_endpoints,
)
from django_distlock.compat.etcd import GRANT, KEEP_ALIVE, RANGE, TIME_TO_LIVE, TXN
from django_distlock.conf import BackendConfig
from django_distlock.utils import batches
from django_distlock.utils.clock import monotonic

PORT = 2379
SCHEMES = {"http": False, "https": True, "etcd": False, "etcds": True}
#: etcd allows a transaction 128 operations, less those of the transactions around it.
#: So groups of 48 fit, even if each is a transaction of its own.
MAX_FLAT = 120
GROUP = 48
#: The lease whose length records when the cluster's tokens began, in tenths of a
#: second since 2020. That stays under etcd's longest lease until 2048.
EPOCH_LEASE = int.from_bytes(b"distlock", "big")
YEAR_2020 = 1_577_836_800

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
        given = dict(options.get("grpc_options", ()))
        options["grpc_options"] = given
        if all(type(k) is str and isinstance(v, str | int) for k, v in given.items()):
            return endpoints
    raise config.error("OPTIONS['grpc_options'] must map names to str or int.")


class EtcdLease:
    """The lease that a process's keys end with, and the ids that those keys have.

    Ids are used again, because etcd's index keeps deleted keys until it is compacted.
    With a new key for each claim, every read of a queue would step over all that ever
    stood in it.
    """

    def __init__(self, id: int, seconds: int, sent: float) -> None:
        self.id = id
        self.seconds = seconds
        #: When the request that last restarted its time was sent.
        self.renewed = sent
        #: True once it may have keys that are not in use here. It then gets no new
        #: ones, so that it ends soon after our last, and takes the others with it.
        self.retired = False
        self.in_use: dict[str, QueueEntry] = {}

    @property
    def age(self) -> float:
        return monotonic() - self.renewed

    @property
    def over(self) -> bool:
        """A restart revives a lease, but its holders have given it up by then."""
        return self.age > self.seconds

    def end(self) -> None:
        self.renewed = -math.inf

    def assign_id(self, entry: QueueEntry) -> None:
        # With no mutex, which would not keep out a signal handler on this thread.
        for slot in count():
            entry.id = f"{self.id:x}-0-{slot}"
            if self.in_use.setdefault(entry.key_prefix, entry) is entry:
                break
        entry.session = self

    def free_id(self, entry: QueueEntry) -> None:
        if self.in_use.get(entry.key_prefix) is entry:
            self.in_use.pop(entry.key_prefix, None)


class EtcdBackend(OrderedBackend):
    session_name = "etcd lease"

    def __init__(self, config: BackendConfig) -> None:
        endpoints = read_settings(config)
        super().__init__(config, endpoints)
        name = f"distlock-etcd-{self.alias}"
        self.client = EtcdClient(name, endpoints, self.io_timeout, self.watches)
        self._lease: EtcdLease | None = None
        #: Copies of the entries whose puts went unanswered, until their leases end.
        self._doubtful: set[QueueEntry] = set()

    def _transact(self, steps: Sequence[Fields], retry: Retry) -> list[Any]:
        """Run operations as one transaction, and return the response to each."""
        if len(steps) <= MAX_FLAT:
            answer = self.client.call(TXN, TXN.request(success=steps), retry)
            return list(answer.responses)
        nested = [{"request_txn": {"success": each}} for each in batches(steps, GROUP)]
        groups = self._transact(nested, retry)
        return [each for group in groups for each in group.response_txn.responses]

    def _try_each(self, changes: Sequence[Fields], retry: Retry) -> list[Any]:
        """Make conditional changes in one request, and return the response to each."""
        if len(changes) == 1:
            return [self.client.call(TXN, TXN.request(**changes[0]), retry)]
        results = self._transact([{"request_txn": each} for each in changes], retry)
        return [result.response_txn for result in results]

    def _fresh_lease(self, retry: Retry) -> EtcdLease:
        """Return a lease with most of its time left. A put does not renew it."""
        old = self._lease
        if old and not old.retired:
            if old.age >= old.seconds / 3:
                self._renew(old, retry)
            if not (old.over or old.retired):
                return old
        sent = monotonic()
        request = GRANT.request(TTL=math.ceil(self.config.lease))
        granted = self.client.call(GRANT, request, retry)
        # Of threads that ask at once, the first wins. The other leases just expire.
        if self._lease is None or self._lease is old:
            self._lease = EtcdLease(granted.ID, granted.TTL, sent)
            self.lease = granted.TTL  # The core times its renewals by it.
        return self._lease

    def _renew(self, lease: EtcdLease, retry: Retry) -> None:
        if lease.over:
            return
        sent = monotonic()
        answer = self.client.call(KEEP_ALIVE, KEEP_ALIVE.request(ID=lease.id), retry)
        if answer.TTL <= 0:
            lease.end()
            return
        lease.renewed = max(lease.renewed, sent)
        if not lease.retired and self._is_shared(lease, retry):
            lease.retired = True
        # A put that was given up on can land after the delete that undid it.
        for given_up in self.batches(list(self._doubtful)):
            self.dequeue(given_up, retry)
            self._doubtful -= {entry for entry in given_up if entry.session.over}

    def _is_shared(self, lease: EtcdLease, retry: Retry) -> bool:
        """Copies of one memory snapshot start out with one lease.

        If they kept it, the living would go on renewing the locks of the dead.
        """
        ours = set(lease.in_use.copy())
        request = TIME_TO_LIVE.request(ID=lease.id, keys=True)
        keys = self.client.call(TIME_TO_LIVE, request, retry).keys
        ours.update(lease.in_use.copy())
        return not ours.issuperset(key.decode() for key in keys)

    def enqueue(
        self, entries: Entries, retry: Retry
    ) -> tuple[list[list[str]], Renewal]:
        if entries[0].session:
            self.dequeue(entries, retry)  # Or a claim would wait behind itself.
        lease = self._fresh_lease(retry)
        renewal = Renewal(lease.renewed, lease.seconds)
        for entry in entries:
            lease.assign_id(entry)
        try:
            results = self._try_each([_creation(entry) for entry in entries], retry)
            if not all(result.succeeded for result in results):
                raise TemporaryFailure("another process is using our lease")
        except LeaseGone:
            lease.end()
            raise
        except BaseException:
            lease.retired = True
            self._doubtful.update([replace(entry) for entry in entries])
            raise
        for entry, result in zip(entries, results, strict=True):
            entry.version = result.responses[0].response_put.header.revision
            entry.key = f"{entry.key_prefix}{entry.version}"
        return [_keys_in(result.responses[1]) for result in results], renewal

    def dequeue(self, entries: Entries, retry: Retry) -> Entries:
        results = self._try_each([_removal(entry) for entry in entries], retry)
        missing = []
        for entry, result in zip(entries, results, strict=True):
            entry.session.free_id(entry)  # Only now, or its next user finds it taken.
            if not result.succeeded:
                missing.append(entry)
        return missing

    def keep_alive(
        self, session: EtcdLease, keys: Sequence[str], retry: Retry
    ) -> tuple[Renewal | None, Container[str]]:
        self._renew(session, retry)
        if session.over:
            return None, ()
        # A leader renews leases alone, even a deposed one. A read needs a majority.
        return Renewal(session.renewed, session.seconds), self.read_notes(keys, retry)

    def read_queues(self, folders: Sequence[str], retry: Retry) -> list[list[str]]:
        results = self._transact([_listing(folder) for folder in folders], retry)
        return [_keys_in(result) for result in results]

    def read_up_to(self, entry: QueueEntry, retry: Retry) -> list[str]:
        listing = _listing(entry.folder)
        listing["request_range"]["max_create_revision"] = number_of(entry.key)
        return _keys_in(self._transact([listing], retry)[0])

    def read_notes(self, keys: Sequence[str], retry: Retry) -> dict[str, StoredNote]:
        steps = [{"request_range": {"key": stored_key(key)}} for key in keys]
        found = {
            _key_of(pair): StoredNote(pair.value, pair.mod_revision)
            for result in self._transact(steps, retry)
            for pair in result.response_range.kvs
        }
        # A later claim may have the id of a key that is gone.
        return {key: found[key] for key in keys if key in found}

    def write_note(
        self, entry: QueueEntry, note: bytes, first: bool, retry: Retry
    ) -> bool:
        condition = _is_same(entry.key, entry.version if first else None)
        change = _if(entry.key, condition, _put(entry, note))
        try:
            return bool(self._try_each([change], retry)[0].succeeded)
        except LeaseGone:
            return False

    def delete(self, key: str, version: int | None, retry: Retry) -> bool:
        change = _deletion(key, _is_same(key, version))
        return bool(self._try_each([change], retry)[0].succeeded)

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

    def token(self, claim: Claim[QueueEntry]) -> int | None:
        assert claim.state
        key = claim.state.key
        epoch = self.request(self._epoch)
        if not self.request(self.read_notes, [key]):
            return None
        return epoch + number_of(key)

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

    def after_fork_in_child(self) -> None:
        self.client.after_fork_in_child()


def _put(entry: QueueEntry, note: bytes) -> Fields:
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


def _is_same(key: str, version: int | None) -> Fields:
    """Return the condition that this key exists, and not a later one with its id."""
    if version is None:
        return {"target": "CREATE", "create_revision": number_of(key)}
    return {"target": "MOD", "mod_revision": version}


def _if(key: str, condition: Fields, *operations: Fields) -> Fields:
    return {"compare": [{"key": stored_key(key), **condition}], "success": operations}


def _creation(entry: QueueEntry) -> Fields:
    absent = {"target": "VERSION", "version": 0}
    put = _put(entry, entry.note)
    return _if(entry.key_prefix, absent, put, _listing(entry.folder))


def _deletion(key: str, condition: Fields) -> Fields:
    return _if(key, condition, {"request_delete_range": {"key": stored_key(key)}})


def _removal(entry: QueueEntry) -> Fields:
    if entry.key:
        return _deletion(entry.key, _is_same(entry.key, None))
    # Its number is unknown, but its note has the claim's own id.
    return _deletion(entry.key_prefix, {"target": "VALUE", "value": entry.note})


def _key_of(pair: Any) -> str:
    return f"{pair.key.decode()}{pair.create_revision}"


def _keys_in(result: Any) -> list[str]:
    return [_key_of(pair) for pair in result.response_range.kvs]
