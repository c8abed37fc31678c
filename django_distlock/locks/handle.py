"""``Held``: the handle that users get of an acquisition."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import TracebackType
from weakref import ref

from django_distlock.locks.acquisition import Acquisition
from django_distlock.locks.blocks import unguarded
from django_distlock.utils.clock import monotonic


class Held:
    """What ``with lock(...)`` and ``acquire()`` give."""

    __slots__ = ("__weakref__", "_acquisition")

    def __init__(self, acquisition: Acquisition) -> None:
        self._acquisition = acquisition
        if acquisition.on_lost:
            acquisition.handle = ref(self)

    @property
    def names(self) -> tuple[str, ...]:
        return self._acquisition.names

    @property
    def lost(self) -> bool:
        """Whether someone else may now hold the lock."""
        return self._acquisition.lost

    def check(self) -> None:
        """Raise ``LockLost`` if the lock is lost."""
        self._acquisition.check()

    @property
    def tokens(self) -> dict[str, int]:
        """The fencing token of each name."""
        return {name: self._acquisition.token(name) for name in self.names}

    @property
    def token(self) -> int:
        """A number above every earlier holder's. The first read asks the store."""
        return max(self.tokens.values())

    async def atoken(self) -> int:
        workers = self._acquisition.runtime.backend.workers
        return await workers.call(lambda: self.token)

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        """Let writes through though the lock is lost, to record that it was."""
        before = unguarded.set((*unguarded.get(), self._acquisition))
        try:
            yield
        finally:
            unguarded.reset(before)

    def release(self) -> None:
        """Let go of the lock, from any thread. A second call does nothing."""
        self._acquisition.release()

    async def arelease(self) -> None:
        await self._acquisition.arelease()

    def __enter__(self) -> Held:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._acquisition.release()
        if kind is None:
            self._acquisition.check_at_exit()

    async def __aenter__(self) -> Held:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._acquisition.arelease()
        self.__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        state = "released"
        if self.lost:
            state = "lost"
        elif self._acquisition.kept_by:
            state = "held"
        return f"<Held {', '.join(map(repr, self.names))}: {state}>"


def call_on_lost(acquisition: Acquisition) -> None:
    """Call the ``on_lost`` option, with the caller's own handle if it still has it."""
    held = acquisition.handle and acquisition.handle()
    if callback := acquisition.options.on_lost:
        callback(held or Held(acquisition))


def lease_left(held: Held) -> float:
    """Return the seconds for which a lock is sure to last with no more renewals."""
    claims = held._acquisition.claims.values()  # noqa: SLF001
    return min(claim.expires for claim in claims) - monotonic()
