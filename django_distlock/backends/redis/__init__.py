"""Locks on Redis: one server, Sentinel or Cluster.

This module turns claims into the commands of ``script.py``, which run ``queue.lua``.
Threads send them through ``connection.py`` and event loops through ``aio.py``.
Waiters hear of their turn through ``subscriptions.py``. ``settings.py`` reads LOCATION,
and ``discovery.py`` finds the primaries of a Sentinel or a Cluster.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.core.checks import CheckMessage

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import Claim
from django_distlock.backends.redis import script
from django_distlock.backends.redis.aio import LoopClient
from django_distlock.backends.redis.discovery import ClusterServers
from django_distlock.backends.redis.script import GONE, HELD, Command
from django_distlock.backends.redis.settings import check_settings, servers_for
from django_distlock.backends.redis.subscriptions import Subscription, Subscriptions
from django_distlock.conf import BackendConfig
from django_distlock.exceptions import BackendUnavailable
from django_distlock.records import LockRecord
from django_distlock.utils import batches
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import Pause


@dataclass(slots=True)
class RedisState:
    key: bytes
    #: Whether the lock is known to have a queue. Without one, a release is quicker.
    has_queue: bool = False


Claims = Sequence[Claim[RedisState]]


def _state(claim: Claim[RedisState]) -> RedisState:
    assert claim.state, "take() comes before all else"
    return claim.state


class RedisBackend(BaseBackend[RedisState]):
    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.servers = servers_for(config)
        self.location = str(self.servers)
        self.commands = script.Commands(self.prefix, self.lease)
        self._loops = LoopClient(self, self.servers)
        self._subscriptions = Subscriptions(self.commands.root)

    def call(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        try:
            return self.servers.call(commands, io_timeout)
        except OSError as error:
            raise self.unavailable(error) from error

    def take(self, claims: Claims) -> None:
        sent = monotonic()
        replies = self.call(self._takes(claims), self.io_timeout_for(claims[0]))
        if surplus := self._grant(claims, replies, sent):
            self.release(surplus)
            _forget(surplus)

    async def atake(self, claims: Claims) -> None:
        sent = monotonic()
        io_timeout = self.io_timeout_for(claims[0])
        replies = await self._loops.call(self._takes(claims), io_timeout)
        if surplus := self._grant(claims, replies, sent):
            await self.arelease(surplus)
            _forget(surplus)

    def _takes(self, claims: Claims) -> list[Command]:
        commands = []
        for claim in claims:
            key = self.commands.key(claim.name)
            claim.state = RedisState(key)
            commands.append(self.commands.take(claim, key, claim.id, claim.note()))
        return commands

    def _grant(self, claims: Claims, replies: list[Any], sent: float) -> Claims:
        """Grant up to the first refusal. Return those after it, to be released."""
        refused = False
        surplus = []
        for claim, reply in zip(claims, replies, strict=True):
            won = reply is None or script.is_grant(reply, claim.note())
            if reply in (HELD, script.COUNTED):
                # COUNTED is a refusal. But if the SET was sent twice and won the first
                # time, a waiter has listed this claim as the holder since.
                _state(claim).has_queue = True
            elif not won:
                claim.state = None
            if refused and claim.state:
                surplus.append(claim)
            elif won:
                claim.grant(sent, self.lease)
            else:
                refused = True
        return surplus

    def release(self, claims: Claims) -> Claims:
        answers = self.call(_releases(claims), self.io_timeout)
        gone, again = _sort_releases(claims, answers)
        if again:
            gone += self.release(again)
        return gone

    async def arelease(self, claims: Claims) -> Claims:
        answers = await self._loops.call(_releases(claims), self.io_timeout)
        gone, again = _sort_releases(claims, answers)
        if again:
            gone += await self.arelease(again)
        return gone

    def wait(self, claim: Claim[RedisState]) -> Iterator[Pause]:
        key = self.commands.key(claim.name)
        claim.state = RedisState(key, has_queue=True)
        find_primary = partial(self.servers.route, [script.run(key)])
        started = monotonic()
        while claim.waiting:
            server = find_primary()
            subscription = self._subscriptions.join(claim, server)
            try:
                # A failover means a subscription on the new primary.
                while claim.waiting and server is find_primary():
                    io_timeout = self.io_timeout_for(claim)
                    subscription.prepare(claim, filter(None, [server]), io_timeout / 4)
                    yield from self._ask_and_pause(claim, subscription, started)
            finally:
                self._subscriptions.leave(claim, subscription)

    def _ask_and_pause(
        self, claim: Claim[RedisState], subscription: Subscription, started: float
    ) -> Generator[Pause, None, None]:
        """Join or stay in the queue, and pause for as long as the server says."""
        state = _state(claim)
        channel = subscription.channel
        sent = monotonic()
        if claim.confirmed < sent:  # The server has queued it before.
            ask = self.commands.renew(state.key, claim.id, channel, sent - started)
        else:
            ask = self.commands.queue(state.key, claim.id, claim.note(), channel)
        (answer,) = self.call([ask], self.io_timeout_for(claim))
        self._settle(claim, answer, sent)
        if answer < 0:
            seconds = min(-answer / 1000, self.lease / 4)
            handed_over = yield from subscription.wait(claim, seconds)
            if handed_over:
                claim.grant(sent, self.lease)

    def _settle(self, claim: Claim[RedisState], answer: int, sent: float) -> None:
        if answer == GONE:
            claim.lose()
        elif answer == HELD and not claim.granted:
            claim.grant(sent, self.lease)
        else:
            claim.confirm(sent, self.lease)

    def renew(self, claims: Claims) -> None:
        # By server, so that one that has failed costs no other's locks.
        shards = defaultdict(list)
        for claim in claims:
            if claim.granted:  # A waiter renews itself, each time that it asks.
                command = self.commands.renew(_state(claim).key, claim.id)
                shards[self.servers.route([command])].append((claim, command))
        outage = None
        for shard in shards.values():
            try:
                for batch in batches(shard):
                    self._renew(dict(batch))
            except BackendUnavailable as error:
                outage = error
        if outage:
            raise outage

    def _renew(self, commands: dict[Claim[RedisState], Command]) -> None:
        sent = monotonic()
        answers = self.call(list(commands.values()), self.io_timeout)
        for claim, answer in zip(commands, answers, strict=True):
            # Queued again means that a promoted replica had not heard of the grant.
            self._settle(claim, max(answer, GONE), sent)

    def token(self, claim: Claim[RedisState]) -> int | None:
        key = _state(claim).key
        counter = self.commands.counter()
        if isinstance(self.servers, ClusterServers):
            counter = self.commands.counter(beside=key)
        # The counter may be on another shard, so no one script can do both. A claim
        # that holds before and after drawing has drawn in its own turn.
        token: int = self.call([script.count_up(counter)], self.io_timeout)[0]
        (answer,) = self.call([script.run(key, b"holds", claim.id)], self.io_timeout)
        return token if answer == HELD else None

    def records(self, name: str | None = None) -> list[LockRecord]:
        keys = self._scan() if name is None else [self.commands.key(name)]
        return [record for some in batches(keys) for record in self._list(some, b"all")]

    def holders(self, name: str) -> list[LockRecord]:
        return self._list([self.commands.key(name)], b"holders")

    def _scan(self) -> list[bytes]:
        found = set()
        try:
            for server in self.servers.primaries(self.io_timeout):
                cursor = None
                while cursor != b"0":
                    scan = self.commands.scan(cursor or b"0")
                    cursor, keys = server.call([scan], self.io_timeout)[0]
                    found.update(keys)
        except OSError as error:
            raise self.unavailable(error) from error
        return list(found)

    def _list(self, keys: Sequence[bytes], whom: bytes) -> list[LockRecord]:
        records = []
        commands = [script.run(key, b"list", whom) for key in keys]
        for holders, waiters in self.call(commands, self.io_timeout):
            records += script.records_of(self.alias, holders, waiters)
        return records

    def force(self, record: LockRecord) -> bool:
        command = script.release(self.commands.key(record.name), record.id)
        return bool(self.call([command], self.io_timeout)[0])

    def ping(self) -> None:
        try:
            for server in self.servers.primaries(self.io_timeout):
                server.call([script.PING], self.io_timeout)
        except OSError as error:
            raise self.unavailable(error) from error

    def check(self, *, connect: bool) -> list[CheckMessage]:
        primaries = []
        if connect:
            with suppress(OSError):  # An outage is for ping() to report.
                primaries = self.servers.primaries(self.io_timeout)
        return check_settings(self, self.servers.endpoints, primaries)

    def publish(self, claims: Claims) -> None:
        self.servers.watch()

    def rest(self, keep: int = 1) -> None:
        self._loops.reclaim()
        self._subscriptions.close_spares()
        self.servers.close_idle(keep)

    def close(self) -> None:
        self.rest(keep=0)

    def after_fork_in_child(self) -> None:
        self.servers.disown()
        self._subscriptions.disown()


def _forget(claims: Claims) -> None:
    for claim in claims:
        claim.state = None


def _releases(claims: Claims) -> list[Command]:
    commands: list[Command] = []
    for claim in claims:
        state = _state(claim)
        if state.has_queue:
            commands.append(script.release(state.key, claim.id))
        else:
            commands.append(script.release_alone(state.key, claim.id))
    return commands


def _sort_releases(
    claims: Claims, answers: list[int]
) -> tuple[list[Claim[RedisState]], Claims]:
    """Return the claims that were gone, and those to be released again."""
    gone = []
    again = []
    for claim, answer in zip(claims, answers, strict=True):
        if answer == GONE:
            gone.append(claim)
        elif answer == script.HAS_QUEUE:
            _state(claim).has_queue = True
            again.append(claim)
    return gone, again
