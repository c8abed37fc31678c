"""Forced release: first what it would do, then just that."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import dataclass

from django.db import Error, connections

from django_distlock.backends.base import BaseBackend
from django_distlock.core.registry import get_backend
from django_distlock.core.tenure import logger
from django_distlock.db.fences import fence_for
from django_distlock.records import LockRecord


@dataclass(frozen=True)
class Outcome:
    released: list[LockRecord]
    #: The open transactions that still keep successors waiting, as ``(database alias,
    #: connection)``. SQLite has no number for a connection, and gives 0.
    still_open: list[tuple[str, int]]


class Release:
    """The holders of a name at this moment, and what would go with them."""

    def __init__(self, alias: str, name: str) -> None:
        self.backend: BaseBackend = get_backend(alias)
        self.name = name
        self.holders = self.backend.holders(name)
        #: Database connections that would be ended, and their transactions with them.
        self.sessions = {holder.session for holder in self.holders if holder.session}
        self.also_lost = [
            record
            for record in (self.backend.records() if self.sessions else ())
            if record.session in self.sessions and record.name != name
        ]

    def carry_out(self, shown: Collection[str]) -> Outcome:
        """Release the holders with these ids, and nobody who came after them."""
        before = self._fencing()
        released = [h for h in self.holders if h.id in shown and self.backend.force(h)]
        for holder in released:
            logger.warning("Lock %r was taken by force from %s.", self.name, holder.who)
        # One that was not there before is the successor's own.
        return Outcome(released, sorted(before & self._fencing()) if released else [])

    def _fencing(self) -> set[tuple[str, int]]:
        found = set()
        for alias in connections:
            with suppress(Error), closing(connections.create_connection(alias)) as side:
                side.ensure_connection()
                fence = fence_for(side)
                key = fence.key(self.backend.prefix, self.name)
                found |= {(alias, session) for session in fence.holders(key)}
        return found
