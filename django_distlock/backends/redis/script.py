"""The keys of a lock, the commands that run ``queue.lua``, and what they answer.

``RedisBackend`` sends these commands to one server, and ``RedlockBackend`` to several.
Each declares every key that it may touch, and those share a hash tag, because a
sharded server routes a script by its keys.
"""

from __future__ import annotations

import hashlib
import math
from binascii import crc32
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import hiredis

from django_distlock.backends.claims import Claim, read_note
from django_distlock.records import LockRecord
from django_distlock.utils.keys import ENCODING

SOURCE = (files("django_distlock.backends.redis") / "queue.lua").read_bytes()
SHA = hashlib.sha1(SOURCE, usedforsecurity=False).hexdigest().encode()

#: Names are spread over this many hash tags. The keys depend on it: never change it.
TAGS = 64

#: The script's answers. A waiter's is minus the milliseconds until it should ask again.
GONE = 0
HELD = 1
HAS_QUEUE = 2
#: What a lock's key holds once an exclusive holder has company.
COUNTED = b"*c"

#: A command as it is sent, which ``pack()`` makes from a tuple of its words.
Command = bytes
pack: Callable[[Any], Command] = hiredis.pack_command
PING = pack((b"PING",))
LOAD = pack((b"SCRIPT", b"LOAD", SOURCE))


class ReleaseCommand(Command):
    """The one kind of command whose answer differs if it is run a second time."""

    __slots__ = ()


def run(key: bytes, *arguments: bytes | str | int) -> Command:
    """Return a call of the script on a lock and its queue."""
    start = key[:-1]
    # The last key never exists. That makes a Cluster refuse the call while the slot
    # is being moved, rather than fail halfway through its writes.
    keys = key, start + b"Q", start + b"E", start + b"N", start + b"-"
    return pack((b"EVALSHA", SHA, b"5", *keys, *arguments))


def release(key: bytes, claim_id: str | bytes) -> ReleaseCommand:
    return ReleaseCommand(run(key, b"release", claim_id))


def release_alone(key: bytes, claim_id: str) -> ReleaseCommand:
    """Return a quicker release, which only answers ``HAS_QUEUE`` if there is one."""
    return ReleaseCommand(pack((b"EVALSHA", SHA, b"1", key, b"release", claim_id)))


def count_up(counter: bytes, at_least: int = 0) -> Command:
    """Return a command that draws the next token."""
    return pack((b"EVALSHA", SHA, b"1", counter, b"count", at_least))


def tag_of(command: Command) -> bytes:
    """Return the hash tag, with its braces, by which a Cluster routes a command.

    No brace comes before its first key's.
    """
    return command[command.index(b"{") : command.index(b"}") + 1]


def is_grant(reply: object, note: bytes) -> bool:
    """Read the reply to ``Commands.take()``. A repeated SET finds its own note."""
    return reply in (None, HELD, note)


def after_repeat(commands: Sequence[Command], replies: list[Any]) -> list[Any]:
    """Correct the replies to commands that the same server may have run before.

    A release that finds nothing then does not show that the lock had been lost.
    """
    for index, command in enumerate(commands):
        if isinstance(command, ReleaseCommand) and replies[index] == GONE:
            replies[index] = HELD
    return replies


def records_of(
    backend: str, holders: Iterable[tuple[bytes, int]], waiters: Iterable[bytes]
) -> list[LockRecord]:
    """Read a listing. A holder's note comes with the time of its grant, or with 0."""
    records = []
    for note, granted in holders:
        record = read_note(note, backend, held=True)
        if granted:
            moment = datetime.fromtimestamp(granted / 1000, timezone.utc)
            # The server's clock may be behind the holder's.
            record = replace(record, held_since=max(moment, record.since))
        records.append(record)
    return records + [read_note(note, backend, held=False) for note in waiters]


class Commands:
    """The keys and commands that depend on a backend's KEY_PREFIX and LEASE."""

    def __init__(self, prefix: str, lease: float) -> None:
        # Quoted, so that it holds no colon, brace or glob character.
        self.root = f"distlock:{quote(prefix.encode(*ENCODING), safe='')}:".encode()
        self._tagged = [b"%b{%d}:" % (self.root, tag) for tag in range(TAGS)]
        self._lease = b"%d" % math.ceil(lease * 1000)

    def key(self, name: str) -> bytes:
        """Return ``distlock:<prefix>:{<tag>}:<name>:L``."""
        text = name.encode(*ENCODING)
        return self._tagged[crc32(text) % TAGS] + text + b":L"

    def counter(self, beside: bytes | None = None) -> bytes:
        """Return the key of the token counter: the only one, or a lock's tag's."""
        if beside:
            return self.root + tag_of(beside) + b":token"
        return self.root + b"token"

    def take(self, claim: Claim[Any], key: bytes, id_: str, note: bytes) -> Command:
        """Ask for a lock without queueing."""
        if claim.limit == 1 and not claim.shared:
            return pack((b"SET", key, note, b"NX", b"GET", b"PX", self._lease))
        return self.queue(key, id_, note)

    def queue(
        self,
        key: bytes,
        id_: str,
        note: bytes,
        channel: bytes = b"",
        waited: float = 0,
        *place: int | str,
    ) -> Command:
        """Join the queue. The grant is published on ``channel``.

        Redlock adds a ``place``: a ticket, and perhaps the id of a claim to replace.
        """
        elapsed = int(waited * 1000)
        return run(key, b"claim", id_, self._lease, channel, elapsed, note, *place)

    def renew(
        self, key: bytes, id_: str, channel: bytes = b"", waited: float = 0
    ) -> Command:
        return run(key, b"renew", id_, self._lease, channel, int(waited * 1000))

    def scan(self, cursor: bytes) -> Command:
        return pack((b"SCAN", cursor, b"MATCH", self.root + b"{*:L", b"COUNT", 1000))
