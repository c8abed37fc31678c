"""The backend interface, as commands."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import Claim, read_note
from django_distlock.backends.redis.inbox import Inboxes
from django_distlock.backends.redis.locations import describe, node_for, pool_for
from django_distlock.backends.redis.script import Command, Keys, script
from django_distlock.conf import BackendConfig
from django_distlock.process import this_process
from django_distlock.records import LockRecord
from django_distlock.waiting import Pause

GONE, HELD = 0, 1
#: Commands sent before their replies are read, and keys asked of one SCAN.
BATCH = 1000


class RedisBackend(BaseBackend):
    def __init__(self, config: BackendConfig) -> None:
        super().__init__(config)
        pool = pool_for(config, config.location)
        self.location = describe(pool)
        self.node = node_for(pool)
        self.keys = Keys(self.prefix)
        self.inboxes = Inboxes(self.patience)
        self.milliseconds = b"%d" % math.ceil(self.lease * 1000)

    def call(self, commands: Sequence[Command], patience: float) -> list[Any]:
        try:
            return self.node.call(commands, patience)
        except OSError as error:
            raise self.unavailable(error) from error

    def take(self, claims: Sequence[Claim]) -> None:
        first = claims[0]
        exclusive = first.limit == 1 and not first.shared
        commands: list[Command] = []
        for claim in claims:
            key = claim.state = self.keys.lock(claim.name)
            commands.append(
                # With GET, a repeat after a lost reply finds its own note.
                (b"SET", key, claim.note(), b"NX", b"GET", b"PX", self.milliseconds)
                if exclusive
                else script(
                    key, b"claim", claim.id, self.milliseconds, claim.note(), b""
                )
            )
        sent = monotonic()
        replies = self.call(commands, self.patience_for(first))
        blocked, surplus = False, []
        for claim, reply in zip(claims, replies, strict=True):
            if reply is not None and reply not in (HELD, claim.note()):
                blocked, claim.state = True, None
            elif blocked:
                surplus.append(claim)
            else:
                claim.grant(sent, self.lease)
        if surplus:
            self.release(surplus)

    def wait(self, claim: Claim) -> Iterator[Pause]:
        key = claim.state = self.keys.lock(claim.name)
        listener = (
            f"{this_process.token}-{id(claim.loop):x}" if claim.loop else claim.id
        )
        address = self.keys.beside(key, f"{listener}:inbox", same_slot=False)
        ask = script(key, b"claim", claim.id, self.milliseconds, claim.note(), address)
        look_again = 0.0
        claim.confirm(monotonic(), self.lease)  # A grant can outrun the answer.
        try:
            with self.inboxes.join(address, self.node, claim) as inbox:
                while claim.waiting:
                    if (sent := monotonic()) < look_again:
                        yield from self.inboxes.listen(inbox, claim, look_again - sent)
                        continue
                    (answer,) = self.call([ask], self.patience_for(claim))
                    self._settle(claim, answer, sent)
                    # Nobody is told when a lease runs out, so look when one could.
                    look_again = monotonic() + min(-answer / 1000, self.lease / 4)
                    ask = script(key, b"renew", claim.id, self.milliseconds)
        except OSError as error:
            raise self.unavailable(error) from error

    def _settle(self, claim: Claim, answer: int, sent: float) -> None:
        if answer == GONE:
            claim.lose()
        elif answer == HELD and not claim.granted:
            claim.grant(sent, self.lease)
        else:
            claim.confirm(sent, self.lease)

    def renew(self, claims: Sequence[Claim]) -> None:
        for start in range(0, len(claims), BATCH):
            # A waiter renews itself, each time that it looks.
            batch = [claim for claim in claims[start : start + BATCH] if claim.granted]
            commands = [
                script(c.state, b"renew", c.id, self.milliseconds) for c in batch
            ]
            sent = monotonic()
            for claim, answer in zip(
                batch, self.call(commands, self.patience), strict=True
            ):
                self._settle(claim, answer, sent)

    def release(self, claims: Sequence[Claim]) -> Sequence[Claim]:
        commands = [script(claim.state, b"release", claim.id) for claim in claims]
        found = self.call(commands, self.patience)
        return (
            [c for c, there in zip(claims, found, strict=True) if not there]
            if 0 in found
            else ()
        )

    def token(self, claim: Claim) -> int | None:
        counter = self.keys.beside(claim.state, "token", same_slot=False)
        command = script(claim.state, b"token", claim.id, counter)
        return int(self.call([command], self.patience)[0]) or None

    def records(self, name: str | None = None) -> list[LockRecord]:
        if name is not None:
            return self._list([self.keys.lock(name)])
        records, seen, cursor = [], set[bytes](), b"0"
        while True:
            scan = (b"SCAN", cursor, b"MATCH", self.keys.pattern, b"COUNT", BATCH)
            ((cursor, keys),) = self.call([scan], self.patience)
            records += self._list(list(set(keys) - seen))
            seen.update(keys)
            if cursor == b"0":
                return records

    def holders(self, name: str) -> list[LockRecord]:
        return self._list([self.keys.lock(name)], b"holders")

    def _list(self, keys: list[bytes], whom: bytes = b"all") -> list[LockRecord]:
        replies = self.call([script(key, b"list", whom) for key in keys], self.patience)
        return [
            read_note(note, self.alias, held=held)
            for holders, waiters in replies
            for held, notes in ((True, holders), (False, waiters))
            for note in notes
        ]

    def force(self, record: LockRecord) -> bool:
        command = script(self.keys.lock(record.name), b"release", record.id)
        return bool(self.call([command], self.patience)[0])

    def ping(self) -> None:
        self.call([(b"PING",)], self.patience)

    def rest(self) -> None:
        self.node.close_idle(keep=1)

    def close(self) -> None:
        self.node.close_idle()

    def after_fork_in_child(self) -> None:
        self.node.disown()
