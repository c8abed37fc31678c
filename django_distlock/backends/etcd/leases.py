"""The one lease that all of a process's keys are tied to."""

from __future__ import annotations

import math
from time import monotonic

from django_distlock.backends.etcd import api
from django_distlock.backends.etcd.client import Client
from django_distlock.backends.ordered.attempts import Attempt


class Lease:
    def __init__(self, client: Client, seconds: float, attempt: Attempt) -> None:
        self._client = client
        #: When the request that last restarted its time was sent.
        self.renewed = monotonic()
        request = api.GRANT.request(TTL=math.ceil(seconds))
        granted = client.call(api.GRANT, request, attempt)
        self.id: int = granted.ID
        self.seconds: int = granted.TTL
        #: The keys that should exist, or are about to.
        self.keys: set[str] = set()

    @property
    def age(self) -> float:
        return monotonic() - self.renewed

    @property
    def over(self) -> bool:
        """A restart revives a lease, but its holders have given it up by then."""
        return self.age > self.seconds

    def end(self) -> None:
        self.renewed = -math.inf

    def renew(self, attempt: Attempt) -> set[str]:
        """Restart its time, and return the keys that the leader has for it."""
        sent, call = monotonic(), self._client.call
        if self.over:
            return set()
        if call(api.KEEP_ALIVE, api.KEEP_ALIVE.request(ID=self.id), attempt).TTL <= 0:
            self.end()
            return set()
        found = call(api.INSPECT, api.INSPECT.request(ID=self.id, keys=True), attempt)
        keys = {key.decode() for key in found.keys}
        self.renewed = max(self.renewed, sent)
        return keys
