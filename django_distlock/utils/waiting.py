"""The one way to wait, for threads and event loops alike.

Code that has to wait yields a ``Pause``. A thread blocks on it and a task awaits
it, so the code around the pause is written once.
"""

from __future__ import annotations

import asyncio
import select
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress

LONGEST_PAUSE = 3600.0
#: Seconds between looks at a socket, on an event loop that cannot watch one.
SOCKET_POLL = 0.005


def ready_sockets(
    reading: Iterable[int], seconds: float, writing: Iterable[int] = ()
) -> list[int]:
    """Wait for any of some sockets to become ready, and return those that are."""
    seconds = max(0.0, min(seconds, LONGEST_PAUSE))
    # select() refuses high descriptors, but is all that Windows and eventlet have.
    if not hasattr(select, "poll"):
        writers = list(writing)
        groups = select.select(list(reading), writers, writers, seconds)
        return list({fd for group in groups for fd in group})
    poller = select.poll()
    for fd in reading:
        poller.register(fd, select.POLLIN)
    for fd in writing:
        poller.register(fd, select.POLLOUT)
    return [fd for fd, _ in poller.poll(seconds * 1000)]


def wait_for_socket(fd: int, seconds: float, *, writing: bool = False) -> bool:
    """Return whether a socket became ready in time."""
    if writing:
        return bool(ready_sockets([], seconds, [fd]))
    return bool(ready_sockets([fd], seconds))


def backoff(first: float, longest: float) -> Iterator[float]:
    """Yield ever longer gaps between polls."""
    gap = first
    while True:
        yield gap
        gap = min(gap * 1.5, longest)


class Wakeup:
    """Wakes one thread or task, from any thread.

    If it is set while nobody waits, the next wait ends at once.
    """

    def __init__(self) -> None:
        # It is unlocked while set. An Event has a mutex inside, which an interrupt
        # could leave locked, so that whoever sets it would hang.
        self._unset = threading.Lock()
        self._unset.acquire()
        self._wake_task: Callable[[], object] | None = None

    def set(self) -> None:
        with suppress(RuntimeError):  # It is set already.
            self._unset.release()
        if wake_task := self._wake_task:
            with suppress(RuntimeError):  # The task's loop has closed.
                wake_task()

    def wait(self, seconds: float) -> None:
        self._unset.acquire(timeout=seconds)

    async def await_(self, over: asyncio.Event) -> None:
        """Wait until this is set, or ``over`` is."""
        loop = asyncio.get_running_loop()
        self._wake_task = lambda: loop.call_soon_threadsafe(over.set)
        try:
            if not self._unset.acquire(blocking=False):
                await over.wait()
                self._unset.acquire(blocking=False)
        finally:
            self._wake_task = None


class Pause:
    """A wait of at most ``seconds`` for a ``Wakeup``, or for any of some sockets.

    It may end early, so look again at whatever you were waiting for.
    """

    def __init__(self, until: Wakeup | Sequence[int], seconds: float) -> None:
        self.until = until
        self.seconds = max(0.0, min(seconds, LONGEST_PAUSE))

    def wait(self) -> None:
        if isinstance(self.until, Wakeup):
            self.until.wait(self.seconds)
        else:
            ready_sockets(self.until, self.seconds)

    async def await_(self) -> None:
        over = asyncio.Event()
        timer = asyncio.get_running_loop().call_later(self.seconds, over.set)
        try:
            if isinstance(self.until, Wakeup):
                await self.until.await_(over)
            else:
                await _readable(self.until, over)
        finally:
            timer.cancel()


def run_steps(steps: Generator[Pause, None, None]) -> None:
    """Run a generator on this thread, and block on each of its pauses."""
    try:
        for pause in steps:
            pause.wait()
    finally:
        steps.close()


async def _readable(fds: Sequence[int], over: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()
    watched = []
    try:
        for fd in fds:
            loop.add_reader(fd, over.set)
            watched.append(fd)
        await over.wait()
    except NotImplementedError:  # The default loop on Windows.
        while not (over.is_set() or ready_sockets(fds, 0)):
            await asyncio.sleep(SOCKET_POLL)
    finally:
        for fd in watched:
            loop.remove_reader(fd)
