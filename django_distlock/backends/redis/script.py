"""Commands for ``queue.lua``, and the keys that it works on."""

from __future__ import annotations

import hashlib
from binascii import crc32
from importlib.resources import files
from urllib.parse import quote

from django_distlock.keys import to_bytes

SOURCE = (files("django_distlock.backends.redis") / "queue.lua").read_bytes()
SHA = hashlib.sha1(SOURCE, usedforsecurity=False).hexdigest().encode()

#: Names are spread over this many Cluster hash tags. It is stored state.
TAGS = 64

Command = tuple[bytes | str | int, ...]


def script(key: bytes, *arguments: bytes | str | int) -> Command:
    return (b"EVALSHA", SHA, b"1", key, *arguments)


class Keys:
    """``distlock:<prefix>:{<tag>}:<name>:L``, and the keys that go with it."""

    def __init__(self, prefix: str) -> None:
        # Quoted, so that it holds no colon, brace or glob character.
        self.root = f"distlock:{quote(to_bytes(prefix), safe='')}:".encode()
        self.pattern = self.root + b"{*:L"

    def lock(self, name: str) -> bytes:
        text = to_bytes(name)
        return b"%b{%d}:%b:L" % (self.root, crc32(text) % TAGS, text)

    def beside(self, lock: bytes, suffix: str, *, same_slot: bool) -> bytes:
        """Return a key that many names share, as far as their slots allow."""
        stem = lock[: lock.index(b"}") + 2] if same_slot else self.root
        return stem + suffix.encode()
