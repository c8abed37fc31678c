"""Deletes the records of blocks that have ended, off their callers' path.

A record that is left protects nothing and harms nothing, as the next holder evicts it.
So a process collects them, and a thread deletes those that no later block has replaced.
"""

from __future__ import annotations

import atexit
import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from django.core.exceptions import SynchronousOnlyOperation
from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.db.fences import fence_for
from django_distlock.db.fences.base import Fence, FenceRecord, NoRecords, Records, Route
from django_distlock.utils import batches, logger
from django_distlock.utils.background import UpkeepThread, in_background
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import at_fork, is_uwsgi_master

#: So many of a process's first blocks erase by themselves, where their connection is
#: free. A command or a forked job then needs no thread, and leaves nothing behind.
ERASED_AT_ONCE = 20
#: Seconds for which a record is left in place.
DELAY = 1.0
#: Seconds after which a record that cannot be deleted is left to the purge.
GIVE_UP_AFTER = 600
PURGE_EVERY = 3600
#: Seconds that an exit waits for the database.
EXIT_TIME = 2.0


class Pending(NamedTuple):
    sent: float
    holder: str
    due: float


class Eraser:
    def __init__(self) -> None:
        #: Kept from the collector, whose finalizers would talk on a parent's sockets.
        self._inherited: list[object] = []
        self._connections: dict[Route, BaseDatabaseWrapper] = {}
        self.reset()

    def reset(self) -> None:
        self._inherited += self._connections.values()
        self._connections = {}
        #: By database and key. A later record has replaced the earlier ones.
        self._pending: dict[tuple[Route, int], Pending] = {}
        self._next_purge: dict[Route, float] = {}
        self._blocks = itertools.count()
        self._erasing = threading.RLock()
        self._thread = UpkeepThread(
            "distlock-eraser", DELAY / 2, self._tick, self._rest
        )

    def erase(self, record: FenceRecord, fence: Fence, *, is_free: bool) -> None:
        """``is_free`` says that this thread could use the connection in autocommit."""
        is_early = next(self._blocks) < ERASED_AT_ONCE
        if not fence.erases_by_sql or (is_free and is_early):
            # The block's work is committed, and an error would suggest otherwise.
            with suppress(Error, NoRecords, SynchronousOnlyOperation):
                if not self._erase(fence, record.as_stored):
                    return
        pending = Pending(record.sent, record.holder, monotonic() + DELAY)
        for key in record.names:
            other = self._pending.get((record.route, key), pending)
            self._pending[record.route, key] = max(pending, other)
        if is_uwsgi_master():  # No thread or connection may stay there.
            self._erase_all()
            return
        self._thread.used = True
        if not self._thread.running:
            with suppress(RuntimeError):  # No thread can start while Python exits.
                self._thread.start()

    def _erase(self, fence: Fence, records: Records) -> Records:
        left = fence.erase(records)
        if monotonic() >= self._next_purge.get(fence.route, 0):
            self._next_purge[fence.route] = monotonic() + PURGE_EVERY
            fence.purge()
        return left

    def flush(self) -> None:
        """Erase all that is pending, and close the connections that it took."""
        if self._pending or self._connections:
            try:
                erasing = in_background(self._erase_all)  # The database may not answer.
            except RuntimeError:  # No thread can start while Python exits.
                self._erase_all()
            else:
                with suppress(Exception):
                    erasing.result(EXIT_TIME)

    def _erase_all(self) -> None:
        self._erase_where(lambda pending: True)
        self._pending.clear()
        self._rest()

    def _tick(self) -> bool:
        now = monotonic()
        self._erase_where(lambda pending: pending.due <= now)
        return bool(self._pending)

    def _erase_where(self, is_due: Callable[[Pending], bool]) -> None:
        with self._erasing:
            due: dict[Route, list[tuple[int, Pending]]] = {}
            for (route, key), pending in self._pending.copy().items():
                if is_due(pending):
                    due.setdefault(route, []).append((key, pending))
            for route, entries in due.items():
                for batch in batches(entries):
                    self._erase_batch(route, dict(batch))

    def _erase_batch(self, route: Route, batch: dict[int, Pending]) -> None:
        records = {(key, pending.holder) for key, pending in batch.items()}
        try:
            if route not in self._connections:
                self._connections[route] = route.connect()
                self._connections[route].inc_thread_sharing()
            left = self._erase(fence_for(self._connections[route]), records)
        except Exception as error:  # noqa: BLE001 (the purge gets them in a day)
            logger.debug("Some fence records were not erased. %s", error)
            self._rest()
            left = set()
        for key, pending in batch.items():
            is_hopeless = monotonic() > pending.due + GIVE_UP_AFTER
            is_done = is_hopeless or (key, pending.holder) not in left
            if is_done and self._pending.get((route, key)) is pending:
                self._pending.pop((route, key), None)

    def _rest(self) -> None:
        with self._erasing:
            while self._connections:
                _, connection = self._connections.popitem()
                with suppress(Error):
                    connection.close()


eraser = Eraser()
at_fork(after_in_child=eraser.reset)
atexit.register(eraser.flush)
