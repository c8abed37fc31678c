"""How a waiter hears that the lock was handed to it.

The script pushes the claim's id to a list, which cannot miss a wake-up. A thread
blocks on a list of its own. The tasks of an event loop share one list and one
connection: the oldest reads for all.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from django_distlock.backends.claims import Claim
from django_distlock.backends.redis.node import Node
from django_distlock.backends.redis.wire import Wire
from django_distlock.waiting import Pause, wait_for_socket


class Inbox:
    def __init__(self, key: bytes, node: Node, patience: float) -> None:
        self.key = key
        self.waiters: dict[bytes, Claim] = {}
        self._node = node
        self._patience = patience
        #: A connection whose BLPOP has not been answered yet.
        self._wire: Wire | None = None

    def pause(self, claim: Claim, seconds: float, *, reading: bool) -> Pause:
        if not reading:
            return claim.pause(seconds)
        if self._wire is None:
            self._wire = self._node.lend(self._patience)
            self._wire.send([(b"BLPOP", self.key, b"0")], self._patience)
        return claim.pause(seconds, self._wire.fd)

    def read(self) -> Claim | None:
        """Return the waiter that has been handed its lock, if one has."""
        if self._wire is None or not wait_for_socket(self._wire.fd, 0):
            return None
        reply = self._wire.read()
        wire, self._wire = self._wire, None
        self._node.take_back(wire, reusable=True)
        return self.waiters.get(reply[1])

    def hang_up(self) -> None:
        if wire := self._wire:
            self._wire = None
            self._node.take_back(wire, reusable=False)


class Inboxes:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._open: dict[bytes, Inbox] = {}
        self._mutex = threading.Lock()

    @contextmanager
    def join(self, key: bytes, node: Node, claim: Claim) -> Iterator[Inbox]:
        with self._mutex:
            inbox = self._open.setdefault(key, Inbox(key, node, self._patience))
            inbox.waiters[claim.id.encode()] = claim
        try:
            yield inbox
        finally:
            with self._mutex:
                was_reading = self._reader(inbox) is claim
                del inbox.waiters[claim.id.encode()]
                successor = self._reader(inbox)
                if successor is None:
                    del self._open[key]
                    inbox.hang_up()
            if successor and was_reading:
                successor.bell.ring()

    def listen(self, inbox: Inbox, claim: Claim, seconds: float) -> Iterator[Pause]:
        """Pause once, and pass on any grant that arrives."""
        with self._mutex:
            reading = self._reader(inbox) is claim
        try:
            yield inbox.pause(claim, seconds, reading=reading)
            chosen = inbox.read() if reading else None
        except OSError:
            inbox.hang_up()
            raise
        if chosen:
            chosen.grant(chosen.confirmed, chosen.expires - chosen.confirmed)
            if chosen is not claim:
                chosen.bell.ring()

    @staticmethod
    def _reader(inbox: Inbox) -> Claim | None:
        return next(iter(inbox.waiters.values()), None)
