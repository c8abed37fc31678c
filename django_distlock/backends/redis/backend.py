"""The backend interface, as commands to the one primary that has each name.

``take()`` and ``release()`` have twins for event loops. Each pair shares the code that
makes its commands and reads the replies, and differs only in how they are sent: by
``call()``, or by the loop's own client in ``aio.py``.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.core.checks import CheckMessage

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import Claim
from django_distlock.backends.redis.aio import LoopClient
from django_distlock.backends.redis.discovery import ClusterServers
from django_distlock.backends.redis.script import (
    COUNTED,
    GONE,
    HAS_QUEUE,
    HELD,
    PING,
    Command,
    Commands,
    count_up,
    record_of,
    release,
    release_alone,
    run,
)
from django_distlock.backends.redis.settings import check_settings, servers_for
from django_distlock.backends.redis.subscriptions import Subscriptions
from django_distlock.conf import BackendConfig
from django_distlock.exceptions import BackendUnavailable
from django_distlock.records import LockRecord
from django_distlock.utils import batches
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import Pause


@dataclass(slots=True)
class RedisState:
    key: bytes
    #: ``release_alone()``, until the lock is known to have a queue.
    release: Command
    #: Whether the server knows when the claim got the lock, as it does for a waiter.
    timed: bool = False


RedisClaim = Claim[RedisState]


def _state(claim: RedisClaim) -> RedisState:
    assert claim.state, "take() comes before all else"
    return claim.state


def _forget(claims: Sequence[RedisClaim]) -> None:
    for claim in claims:
        claim.state = None


def _note_queue(claim: RedisClaim) -> None:
    state = _state(claim)
    state.release = release(state.key, claim.id)


class RedisBackend(BaseBackend[RedisState]):
    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        self.servers = servers_for(config)
        self.location = str(self.servers)
        self.commands = Commands(self.prefix, self.lease)
        self._loops = LoopClient(self, self.servers)
        self._subscriptions = Subscriptions(self.commands.root)

    def call(self, commands: Sequence[Command], io_timeout: float) -> list[Any]:
        try:
            return self.servers.call(commands, io_timeout)
        except OSError as error:
            raise self.unavailable(error) from error

    def take(self, claims: Sequence[RedisClaim]) -> None:
        sent, io_timeout = monotonic(), self.io_timeout_for(claims[0])
        replies = self.call(self._takes(claims), io_timeout)
        if surplus := self._grant(claims, replies, sent):
            self.release(surplus)
            _forget(surplus)

    async def atake(self, claims: Sequence[RedisClaim]) -> None:
        sent, io_timeout = monotonic(), self.io_timeout_for(claims[0])
        replies = await self._loops.call(self._takes(claims), io_timeout)
        if surplus := self._grant(claims, replies, sent):
            await self.arelease(surplus)
            _forget(surplus)

    def _takes(self, claims: Sequence[RedisClaim]) -> list[Command]:
        commands = []
        for claim in claims:
            key = self.commands.key(claim.name)
            claim.state = RedisState(key, release_alone(key, claim.id))
            commands.append(self.commands.take(claim, key, claim.id, claim.note()))
        return commands

    def _grant(
        self, claims: Sequence[RedisClaim], replies: list[Any], sent: float
    ) -> Sequence[RedisClaim]:
        """Grant up to the first refusal. Return those after it, to be released."""
        if replies == [None]:  # One free name, as in most calls.
            claims[0].grant(sent, self.lease)
            return ()
        refused, surplus = False, []
        for claim, reply in zip(claims, replies, strict=True):
            won = reply in (None, HELD, claim.note())
            if reply in (HELD, COUNTED):
                # COUNTED is a refusal. But if the SET was sent twice and won the first
                # time, a waiter has listed this claim as the holder since.
                _note_queue(claim)
            if not won and reply != COUNTED:
                claim.state = None
            elif refused:
                surplus.append(claim)
            elif won:
                claim.grant(sent, self.lease)
            refused = refused or not won
        return surplus

    def release(self, claims: Sequence[RedisClaim]) -> Sequence[RedisClaim]:
        commands = [_state(claim).release for claim in claims]
        answers = self.call(commands, self.io_timeout)
        gone, again = self._sort_releases(claims, answers)
        return [*gone, *self.release(again)] if again else gone

    async def arelease(self, claims: Sequence[RedisClaim]) -> Sequence[RedisClaim]:
        commands = [_state(claim).release for claim in claims]
        answers = await self._loops.call(commands, self.io_timeout)
        gone, again = self._sort_releases(claims, answers)
        return [*gone, *await self.arelease(again)] if again else gone

    def _sort_releases(
        self, claims: Sequence[RedisClaim], answers: list[int]
    ) -> tuple[Sequence[RedisClaim], Sequence[RedisClaim]]:
        """Return the claims that were gone, and those to be released again."""
        if answers == [HELD]:
            return (), ()
        gone, again = [], []
        for claim, answer in zip(claims, answers, strict=True):
            if answer == GONE:
                gone.append(claim)
            elif answer == HAS_QUEUE:
                _note_queue(claim)
                again.append(claim)
        return gone, again

    def wait(self, claim: RedisClaim) -> Iterator[Pause]:
        key, started, queued = self.commands.key(claim.name), monotonic(), False
        claim.state = RedisState(key, release(key, claim.id), timed=True)
        any_command = [claim.state.release]
        while claim.waiting:
            server = self.servers.route(any_command)
            subscription = self._subscriptions.join(claim, server)
            channel = subscription.channel
            try:
                # A failover means a subscription on the new primary.
                while claim.waiting and server is self.servers.route(any_command):
                    io_timeout = self.io_timeout_for(claim)
                    subscription.prepare(claim, filter(None, [server]), io_timeout / 4)
                    sent = monotonic()
                    ask = (
                        self.commands.renew(key, claim.id, channel, sent - started)
                        if queued
                        else self.commands.queue(key, claim.id, claim.note(), channel)
                    )
                    (answer,) = self.call([ask], io_timeout)
                    queued = True
                    self._settle(claim, answer, sent)
                    seconds = min(-answer / 1000, self.lease / 4)
                    if answer < 0 and (yield from subscription.wait(claim, seconds)):
                        claim.grant(sent, self.lease)
                        return
            finally:
                self._subscriptions.leave(claim, subscription)

    def _settle(self, claim: RedisClaim, answer: int, sent: float) -> None:
        if answer == GONE:
            claim.lose()
        elif answer == HELD and not claim.granted:
            claim.grant(sent, self.lease)
        else:
            claim.confirm(sent, self.lease)

    def renew(self, claims: Sequence[RedisClaim]) -> None:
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

    def _renew(self, commands: dict[RedisClaim, Command]) -> None:
        sent = monotonic()
        answers = self.call(list(commands.values()), self.io_timeout)
        for claim, answer in zip(commands, answers, strict=True):
            # Queued again means that a promoted replica had not heard of the grant.
            self._settle(claim, max(answer, GONE), sent)

    def token(self, claim: RedisClaim) -> int | None:
        key = _state(claim).key
        on_cluster = isinstance(self.servers, ClusterServers)
        counter = self.commands.counter(key if on_cluster else None)
        # The counter may be on another shard, so no one script can do both. A claim
        # that holds before and after drawing has drawn in its own turn.
        token: int = self.call([count_up(counter)], self.io_timeout)[0]
        (answer,) = self.call([run(key, b"holds", claim.id)], self.io_timeout)
        return token if answer == HELD else None

    def records(self, name: str | None = None) -> list[LockRecord]:
        keys = list(self._scan()) if name is None else [self.commands.key(name)]
        return [record for some in batches(keys) for record in self._list(some, b"all")]

    def holders(self, name: str) -> list[LockRecord]:
        return self._list([self.commands.key(name)], b"holders")

    def _scan(self) -> set[bytes]:
        found = set()
        try:
            for server in self.servers.primaries(self.io_timeout):
                cursor = None
                while cursor != b"0":
                    scan = self.commands.scan(cursor or b"0")
                    ((cursor, keys),) = server.call([scan], self.io_timeout)
                    found.update(keys)
        except OSError as error:
            raise self.unavailable(error) from error
        return found

    def _list(self, keys: Sequence[bytes], whom: bytes) -> list[LockRecord]:
        records = []
        commands = [run(key, b"list", whom) for key in keys]
        for holders, waiters in self.call(commands, self.io_timeout):
            records += [record_of(note, self.alias, time) for note, time in holders]
            records += [record_of(note, self.alias, None) for note in waiters]
        return records

    def force(self, record: LockRecord) -> bool:
        command = release(self.commands.key(record.name), record.id)
        return bool(self.call([command], self.io_timeout)[0])

    def ping(self) -> None:
        try:
            for server in self.servers.primaries(self.io_timeout):
                server.call([PING], self.io_timeout)
        except OSError as error:
            raise self.unavailable(error) from error

    def check(self, *, connect: bool) -> list[CheckMessage]:
        try:
            primaries = self.servers.primaries(self.io_timeout) if connect else []
        except OSError:
            primaries = []  # An outage is for ping() to report.
        return check_settings(
            self.config, self.servers.endpoints, primaries, self.io_timeout
        )

    def publish(self, claims: Sequence[RedisClaim]) -> None:
        self.servers.watch()
        # These names were free, but their callers had waited for others.
        late = {c: _state(c) for c in claims if c.waited and not _state(c).timed}
        for batch in batches(list(late)):
            commands = [run(late[c].key, b"describe", c.id, c.note()) for c in batch]
            self.call(commands, self.io_timeout)
            for claim in batch:
                late[claim].timed = True

    def rest(self) -> None:
        self._close_idle(keep=1)

    def close(self) -> None:
        self._close_idle(keep=0)

    def _close_idle(self, keep: int) -> None:
        self._loops.reclaim()
        self._subscriptions.close_spares()
        self.servers.close_idle(keep)

    def after_fork_in_child(self) -> None:
        self.servers.disown()
        self._subscriptions.disown()
