"""How a waiter hears that it has been handed the lock.

A waiter subscribes to a channel, and names it when it joins the queue. The script
publishes the grant there. If the channel has lost its subscriber by then, the waiter's
process has ended, and the lock goes to the next in the queue at once.

A thread has a subscription to itself. The tasks of an event loop share one, which the
oldest of them reads for all. Nothing depends on a message arriving: a waiter also asks
the server from time to time, and polls if the script cannot see its subscription.
"""

from __future__ import annotations

import secrets
import threading
from collections import defaultdict
from collections.abc import Generator, Hashable, Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from django_distlock.backends.claims import Claim
from django_distlock.backends.redis.connection import (
    POOL_SIZE,
    Disconnected,
    RedisConnection,
    RedisServer,
)
from django_distlock.backends.redis.script import pack
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import Pause

#: Seconds before a server that refused or ignored a subscription is tried again.
RETRY_AFTER = 1.0


class Subscription:
    """One channel on ``server`` or, without one, on all the servers of a Redlock."""

    def __init__(self, channel: bytes, server: RedisServer | None) -> None:
        self.channel = channel
        self.server = server
        #: By id, oldest first.
        self.waiters: dict[str, Claim[Any]] = {}
        #: The only waiter that touches the connections.
        self.reader: Claim[Any] | None = None
        #: By id: True for a grant, and False for a reason to ask the server again.
        self.news: dict[str, bool] = {}
        self._connections: dict[RedisServer, RedisConnection] = {}
        self._retry_at: dict[RedisServer, float] = {}

    def add(self, claim: Claim[Any]) -> Subscription:
        self.waiters[claim.id] = claim
        self.reader = self.reader or claim
        return self

    def remove(self, claim: Claim[Any]) -> None:
        del self.waiters[claim.id]
        self.news.pop(claim.id, None)
        if claim is self.reader:
            self.reader = next(iter(self.waiters.values()), None)
            if self.reader:
                self.reader.wake()

    def prepare(
        self, claim: Claim[Any], servers: Iterable[RedisServer], io_timeout: float
    ) -> None:
        """Call this just before asking the server, whose answer outdates any news."""
        if claim is self.reader:
            self._read()  # A server may have closed a connection that was spare.
            self._subscribe(servers, io_timeout)
        self.news.pop(claim.id, None)

    def _subscribe(self, servers: Iterable[RedisServer], io_timeout: float) -> None:
        """Subscribe wherever that is missing. A failure only means polling."""
        for server in servers:
            due = self._retry_at.get(server, 0) < monotonic()
            if due and server not in self._connections:
                try:
                    connection = RedisConnection(server.endpoint, io_timeout)
                    connection.ask([pack((b"SUBSCRIBE", self.channel))], io_timeout)
                    self._connections[server] = connection
                except (OSError, Disconnected):
                    self._retry_at[server] = monotonic() + RETRY_AFTER

    def wait(self, claim: Claim[Any], seconds: float) -> Generator[Pause, None, bool]:
        """Pause until there is news or the time is up. Return True for a grant."""
        until = monotonic() + seconds
        while claim.id not in self.news and claim.waiting:
            if (left := until - monotonic()) <= 0:
                break
            if claim is self.reader:
                fds = [connection.fd for connection in self._connections.values()]
                yield claim.pause(left, fds)
                self._read()
            else:
                yield claim.pause(left)
        return self.news.pop(claim.id, False)

    def _read(self) -> None:
        for server, connection in list(self._connections.items()):
            try:
                for message in connection.messages():
                    # An id after "?" is no grant. After a dot comes Redlock's ballot.
                    claim_id = message.removeprefix(b"?").partition(b".")[0].decode()
                    self._tell(claim_id, granted=not message.startswith(b"?"))
            except OSError:
                self._connections.pop(server).close()
                for claim_id in self.waiters.copy():
                    self._tell(claim_id, granted=False)

    def _tell(self, claim_id: str, *, granted: bool) -> None:
        if waiter := self.waiters.get(claim_id):
            self.news[claim_id] = granted
            if waiter is not self.reader:
                waiter.wake()

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def disown(self) -> None:
        for connection in self._connections.values():
            connection.disown()


class Subscriptions:
    """A backend's subscriptions: those in use, and some spares for the next waiters."""

    def __init__(self, root: bytes) -> None:
        self._root = root
        self._spare = defaultdict[RedisServer | None, list[Subscription]](list)
        self._all: WeakSet[Subscription] = WeakSet()
        #: Those that the tasks of a loop are sharing, by loop and server.
        self._shared: dict[Hashable, Subscription] = {}
        # Only tasks need it. Their steps run on worker threads, which get no signals.
        # It is re-entrant, as the collector may close a waiter's generator at any time.
        self._mutex = threading.RLock()

    def join(self, claim: Claim[Any], server: RedisServer | None) -> Subscription:
        """Give a waiter a subscription, which it must ``leave()``."""
        if claim.loop is None:
            return self._spare_or_new(server).add(claim)
        with self._mutex:
            shared = self._shared.get((claim.loop, server))
            subscription = (shared or self._spare_or_new(server)).add(claim)
            self._shared[claim.loop, server] = subscription
            return subscription

    def leave(self, claim: Claim[Any], subscription: Subscription) -> None:
        if claim.loop is None:
            subscription.remove(claim)
        else:
            with self._mutex:
                subscription.remove(claim)
                if subscription.waiters:
                    return
                self._shared.pop((claim.loop, subscription.server), None)
        spare = self._spare[subscription.server]
        # If a wait was cut short, the closed channel has the script pass over it.
        if claim.waiting or len(spare) >= POOL_SIZE:
            subscription.close()
        else:
            spare.append(subscription)

    def _spare_or_new(self, server: RedisServer | None) -> Subscription:
        with suppress(IndexError):
            return self._spare[server].pop()
        subscription = Subscription(self._root + secrets.token_hex(8).encode(), server)
        self._all.add(subscription)
        return subscription

    def close_spares(self) -> None:
        for spares in self._spare.copy().values():
            with suppress(IndexError):
                while True:
                    spares.pop().close()

    def disown(self) -> None:
        for subscription in self._all:
            subscription.disown()
