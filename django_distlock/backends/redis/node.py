"""One Redis server, and a pool of connections to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from django_distlock.backends.redis.script import Command
from django_distlock.backends.redis.wire import Wire
from django_distlock.pool import Pool

#: Connections for commands, however many threads or greenlets there are.
MAX_WIRES = 16


class Node:
    """Raises ``OSError``, whatever went wrong."""

    def __init__(self, make_connection: Callable[[float], Any]) -> None:
        self._make_connection = make_connection
        self._pool = Pool(self._open, MAX_WIRES)
        # Waiters block theirs, so they cannot be taken from the bounded pool.
        self._listening: set[Wire] = set()
        self._spare: list[Wire] = []

    def call(self, commands: Sequence[Command], patience: float) -> list[Any]:
        """Send commands that are safe to repeat, and return their replies."""
        return self._pool.use(Wire.call, commands, patience)

    def _open(self, patience: float) -> Wire:
        return Wire(self._make_connection(patience), patience)

    def lend(self, patience: float) -> Wire:
        """Return a connection to block on."""
        try:
            wire = self._spare.pop()
        except IndexError:
            wire = self._open(patience)
        self._listening.add(wire)
        return wire

    def take_back(self, wire: Wire, *, reusable: bool) -> None:
        self._listening.discard(wire)
        if reusable:
            self._spare.append(wire)
        else:
            wire.close()

    def close_idle(self, keep: int = 0) -> None:
        self._pool.close_idle(keep)
        with suppress(IndexError):
            while True:
                self._spare.pop().close()

    def disown(self) -> None:
        self._pool.disown()
        for wire in *self._listening, *self._spare:
            wire.disown()
