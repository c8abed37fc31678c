"""Locks in this process's memory. They do not exclude other processes."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from itertools import islice
from time import time_ns

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import Claim, count_granted, read_note
from django_distlock.conf import BackendConfig
from django_distlock.records import LockRecord
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import identity
from django_distlock.utils.waiting import Pause


class _Memory:
    def __init__(self) -> None:
        # Re-entrant, as a signal handler or a finalizer may take a lock at any point.
        self.mutex = threading.RLock()
        self.queues: dict[str, dict[str, Claim]] = {}
        self.token = 0


# Like a server, the memory outlives a change of settings; unlike one, not a fork.
_memories: dict[tuple[str, str], _Memory] = {}


class LocMemBackend(BaseBackend):
    location = "this process"

    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.memory = _memories.setdefault((identity().token, self.prefix), _Memory())

    def take(self, claims: Sequence[Claim]) -> None:
        with self.memory.mutex:
            for claim in claims:
                queue = self.memory.queues.setdefault(claim.name, {})
                claim.state = queue
                queue[claim.id] = claim
                self._advance(queue)
                if not claim.granted:
                    return

    def wait(self, claim: Claim) -> Iterator[Pause]:
        while claim.waiting:
            yield claim.pause()

    def renew(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            claim.confirm(monotonic(), self.lease)

    def release(self, claims: Sequence[Claim]) -> Sequence[Claim]:
        return [claim for claim in claims if not self._remove(claim.name, claim.id)]

    def token(self, claim: Claim) -> int | None:
        with self.memory.mutex:
            self.memory.token = max(self.memory.token + 1, time_ns() // 1000)
            return self.memory.token if claim.id in (claim.state or ()) else None

    def records(self, name: str | None = None) -> list[LockRecord]:
        with self.memory.mutex:
            queues = list(self.memory.queues.values())
            if name is not None:
                queues = [self.memory.queues.get(name, {})]
            return [
                read_note(claim.note(), self.alias, held=claim.granted)
                for queue in queues
                for claim in queue.values()
            ]

    def force(self, record: LockRecord) -> bool:
        if claim := self._remove(record.name, record.id):
            claim.lose()
        return claim is not None

    def ping(self) -> None:
        """Memory always answers."""

    def _remove(self, name: str, claim_id: str) -> Claim | None:
        with self.memory.mutex:
            queue = self.memory.queues.get(name, {})
            claim = queue.pop(claim_id, None)
            self._advance(queue)
            if not queue:
                self.memory.queues.pop(name, None)
            return claim

    def _advance(self, queue: dict[str, Claim]) -> None:
        for claim in islice(queue.values(), count_granted(queue.values())):
            if not claim.granted:
                claim.grant(monotonic(), self.lease)
                claim.wake()
