"""Deletes the records of blocks that have ended, off their callers' path.

A record that is left protects nothing and harms nothing, as the next holder evicts it.
So a busy process collects them, and a thread deletes those that no later block has
replaced. It connects for each batch, so that it never ties up a connection.
"""

from __future__ import annotations

import atexit
import math
import threading
from contextlib import closing, suppress
from typing import NamedTuple

from django.core.exceptions import SynchronousOnlyOperation
from django.db import Error

from django_distlock.db.fences import fence_for
from django_distlock.db.fences.base import Fence, FenceRecord, NoRecords, Records, Route
from django_distlock.utils import batches, logger
from django_distlock.utils.background import UpkeepThread, in_background
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import at_fork, is_uwsgi_master

#: Seconds for which a record is left in place.
DELAY = 1.0
#: After a pause that long, so many blocks erase their own records. A command, a forked
#: job or a quiet site then needs no thread, and leaves nothing behind.
ERASED_AT_ONCE = 20
#: Seconds after which a record that stays locked is left to the purge.
GIVE_UP_AFTER = 600
PURGE_EVERY = 3600
#: Seconds that an exit waits for the database.
EXIT_TIME = 2.0


class Pending(NamedTuple):
    sent: float
    holder: str
    ended: float


class Eraser:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: By database and key. A later record has replaced the earlier ones.
        self._pending: dict[Route, dict[int, Pending]] = {}
        self._next_purge: dict[Route, float] = {}
        self._last_block = -math.inf
        self._blocks_in_a_row = 0
        self._erasing = threading.RLock()
        self._thread = UpkeepThread("distlock-eraser", DELAY, self._tick)

    def erase(self, record: FenceRecord, fence: Fence, *, is_free: bool) -> None:
        """``is_free`` says that this thread could use the connection in autocommit."""
        now = monotonic()
        if now - self._last_block > DELAY:
            self._blocks_in_a_row = 0
        self._last_block = now
        self._blocks_in_a_row += 1
        is_quiet = self._blocks_in_a_row <= ERASED_AT_ONCE
        if not fence.erases_by_sql or (is_free and is_quiet):
            # The block's work is committed, and an error would suggest otherwise.
            with suppress(Error, NoRecords, SynchronousOnlyOperation):
                if not self._erase(fence, record.as_stored):
                    return

        own = Pending(record.sent, record.holder, now)
        pending = self._pending.setdefault(record.route, {})
        for key in record.names:
            pending[key] = max(own, pending.get(key, own))
        if is_uwsgi_master():  # No thread may stay there.
            self._erase_older(now)
        else:
            with suppress(RuntimeError):  # No thread can start while Python exits.
                self._thread.start()

    def _erase(self, fence: Fence, records: Records) -> Records:
        left = fence.erase(records)
        if monotonic() >= self._next_purge.get(fence.route, 0):
            self._next_purge[fence.route] = monotonic() + PURGE_EVERY
            fence.purge()
        return left

    def flush(self) -> None:
        """Erase all that is pending, or else leave it to the purge."""
        if self._has_work():
            try:
                # On a thread, as the database may not answer.
                erasing = in_background(self._erase_older, math.inf)
            except RuntimeError:  # No thread can start while Python exits.
                self._erase_older(math.inf)
            else:
                with suppress(Exception):
                    erasing.result(EXIT_TIME)
            self._pending.clear()

    def _has_work(self) -> bool:
        return any(self._pending.copy().values())

    def _tick(self) -> bool:
        self._erase_older(monotonic() - DELAY)
        return self._has_work()

    def _erase_older(self, latest: float) -> None:
        """Erase the records of the blocks that had ended by a certain time."""
        with self._erasing:
            for route, pending in self._pending.copy().items():
                due = {k: p for k, p in pending.copy().items() if p.ended <= latest}
                left = self._erase_on(route, due)
                for key, each in due.items():
                    is_hopeless = monotonic() > each.ended + GIVE_UP_AFTER
                    is_done = is_hopeless or (key, each.holder) not in left
                    if is_done and pending.get(key) is each:
                        del pending[key]

    def _erase_on(self, route: Route, due: dict[int, Pending]) -> Records:
        """Return the records that were locked, and are worth another try."""
        left: Records = set()
        if not due:
            return left
        try:
            with closing(route.connect()) as connection:
                fence = fence_for(connection)
                for batch in batches([(key, due[key].holder) for key in due]):
                    left |= self._erase(fence, set(batch))
        except Exception as error:  # noqa: BLE001 (the purge gets them in a day)
            logger.debug("Some fence records were not erased. %s", error)
        return left


eraser = Eraser()
at_fork(after_in_child=eraser.reset)
atexit.register(eraser.flush)
