"""Claims as keys on the process's lease, in the order of their create revisions."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from time import time_ns
from typing import Any

from django_distlock.backends.claims import Claim
from django_distlock.backends.etcd.api import DELETE, RANGE, TXN
from django_distlock.backends.etcd.channels import read_settings
from django_distlock.backends.etcd.client import Client, LeaseGone
from django_distlock.backends.etcd.leases import Lease
from django_distlock.backends.ordered.attempts import Attempt
from django_distlock.backends.ordered.backend import OrderedBackend, Place, batches
from django_distlock.conf import BackendConfig


def within(folder: str) -> dict[str, Any]:
    # "0" is the character after "/".
    return {"key": f"{folder}/".encode(), "range_end": f"{folder}0".encode()}


def listing(folder: str) -> dict[str, Any]:
    return {"request_range": within(folder) | {"keys_only": True}}


def oldest_first(pairs: Iterable[Any]) -> list[Any]:
    return sorted(pairs, key=attrgetter("create_revision"))


def queue_in(result: Any) -> list[str]:
    return [pair.key.decode() for pair in oldest_first(result.response_range.kvs)]


class EtcdBackend(OrderedBackend):
    def __init__(self, config: BackendConfig) -> None:
        endpoints = read_settings(config)
        super().__init__(config, endpoints)
        name = f"distlock-etcd-{self.alias}"
        self.client = Client(name, endpoints, self.patience, self.watches)
        self._lease: Lease | None = None
        self._mutex = threading.Lock()

    def _transact(self, operations: Sequence[Any], attempt: Attempt) -> Any:
        return self.client.call(TXN, TXN.request(success=operations), attempt).responses

    def _fresh_lease(self, attempt: Attempt) -> Lease:
        """Return a lease with most of its time left. A put does not renew it."""
        lease = self._lease
        if lease and lease.age < lease.seconds / 3:
            return lease
        if lease:
            self._renew(lease, attempt)
        if lease is None or lease.over:
            new = Lease(self.client, self.config.lease, attempt)
            with self._mutex:
                # Of threads that ask at once one wins; the other leases just expire.
                if self._lease is None or self._lease.over:
                    self._lease, self.lease = new, new.seconds
                return self._lease
        return lease

    def _renew(self, lease: Lease, attempt: Attempt) -> set[str]:
        keys = lease.renew(attempt)
        # A put that was given up on can still land, after the delete that undid it.
        for strays in batches([key for key in keys if key not in lease.keys]):
            self._delete(strays, attempt)
        return keys

    def enqueue(self, claims: Sequence[Claim], attempt: Attempt) -> list[list[str]]:
        lease = self._fresh_lease(attempt)
        renewed, operations = lease.renewed, []
        for claim in claims:
            place: Place = claim.state
            if place.session:
                place.session.keys.discard(place.stem)
            place.key, place.session = place.stem, lease
            lease.keys.add(place.key)
            # Put twice, a key keeps its create revision, and so its place.
            put = {"key": place.key.encode(), "value": claim.note(), "lease": lease.id}
            operations += [{"request_put": put}, listing(place.folder)]
        try:
            results = self._transact(operations, attempt)
        except LeaseGone:
            lease.end()
            raise
        for claim in claims:
            claim.confirm(renewed, lease.seconds)
        return [queue_in(result) for result in results[1::2]]

    def remove(self, places: Sequence[Place], attempt: Attempt) -> list[Place]:
        try:
            counts = self._delete([place.stem for place in places], attempt)
        finally:
            # Not before: a renewal would take the key for a stray, and delete it first.
            for place in places:
                if place.session:
                    place.session.keys.discard(place.stem)
        return [place for place, count in zip(places, counts, strict=True) if not count]

    def _delete(self, keys: Sequence[str], attempt: Attempt) -> list[int]:
        if len(keys) == 1:
            request = DELETE.request(key=keys[0].encode())
            return [self.client.call(DELETE, request, attempt).deleted]
        deletes = [{"request_delete_range": {"key": key.encode()}} for key in keys]
        results = self._transact(deletes, attempt)
        return [result.response_delete_range.deleted for result in results]

    def prolong(self, claims: Sequence[Claim], attempt: Attempt) -> None:
        by_lease: dict[Lease, dict[str, Claim]] = defaultdict(dict)
        for claim in claims:
            if (place := claim.state) and place.session:
                by_lease[place.session][place.key] = claim
        for lease, members in by_lease.items():
            seen = self._renew(lease, attempt)
            renewed = lease.renewed
            if lease.over:
                for claim in members.values():
                    claim.lose("its etcd lease has ended")
                continue
            # The leader alone has answered, and it may be behind, or deposed.
            doubtful = [key for key in members if key not in seen]
            gone = self.absent(doubtful or list(members)[:1], attempt)
            for key, claim in members.items():
                if key in gone:
                    claim.lose()
                else:
                    claim.confirm(renewed, lease.seconds)

    def read(self, folders: Sequence[str], attempt: Attempt) -> list[list[str]]:
        results = self._transact([listing(folder) for folder in folders], attempt)
        return [queue_in(result) for result in results]

    def absent(self, keys: Sequence[str], attempt: Attempt) -> set[str]:
        gone = set()
        for batch in batches(keys):
            counts = [
                {"request_range": {"key": key.encode(), "count_only": True}}
                for key in batch
            ]
            for key, result in zip(batch, self._transact(counts, attempt), strict=True):
                if not result.response_range.count:
                    gone.add(key)
        return gone

    def watch(self, keys: Sequence[str], attempt: Attempt) -> None:
        stream = self.client.watch(list(keys), attempt)
        stream.deleted(self.absent(keys, attempt))

    def notes(self, folder: str | None, attempt: Attempt) -> list[dict[str, bytes]]:
        # Folders are named in hexadecimal, which leaves out the base of the tokens.
        everything = within(self.root) | {"range_end": f"{self.root}/g".encode()}
        request = RANGE.request(**everything if folder is None else within(folder))
        queues: dict[str, dict[str, bytes]] = defaultdict(dict)
        for pair in oldest_first(self.client.call(RANGE, request, attempt).kvs):
            key = pair.key.decode()
            queues[key.rpartition("/")[0]][key] = pair.value
        return list(queues.values())

    def token(self, claim: Claim) -> int | None:
        return self.ask(self._token, claim.state.key)

    def _token(self, key: str, attempt: Attempt) -> int | None:
        # The base carries tokens over a loss of all data, when revisions restart.
        base = f"{self.root}/token-base".encode()
        reads = [{"request_range": {"key": each}} for each in (base, key.encode())]
        results = self._transact(reads, attempt)
        if not results[0].response_range.kvs:
            put = {"key": base, "value": b"%d" % (time_ns() // 1000)}
            request = TXN.request(
                compare=[{"key": base, "target": "VERSION", "version": 0}],
                success=[{"request_put": put}, *reads],
                failure=reads,
            )
            results = self.client.call(TXN, request, attempt).responses[-2:]
        (start,), own = (result.response_range.kvs for result in results)
        return int(start.value) + int(own[0].create_revision) if own else None

    def close(self) -> None:
        self.client.close()

    def before_fork(self) -> None:
        self.client.suspend()

    def after_fork_in_parent(self) -> None:
        self.client.resume()
