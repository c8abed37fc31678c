"""Daemon threads: for one call, and for upkeep that goes on while it is needed.

Write ``threading.Thread``, and do not import the class: gevent may replace it later,
and then waits in vain for the end of a thread of the old class.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from django_distlock.utils.clock import monotonic

T = TypeVar("T")

#: Seconds without work after which an ``UpkeepThread`` ends.
IDLE = 3.0


def in_background(function: Callable[..., T], *args: Any) -> Future[T]:
    """Ask a server that may hang. Unlike an executor, it lets the process exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except Exception as error:  # noqa: BLE001 (the future raises it)
            future.set_exception(error)

    threading.Thread(target=run, name="distlock-errand", daemon=True).start()
    return future


class UpkeepThread:
    """Calls ``tick()`` every ``interval`` seconds, until it has been idle for a while.

    ``tick()`` returns whether there is still work. Whoever brings new work sets
    ``used``, and then calls ``start()`` unless ``running``. So it takes no mutex, and
    wakes no thread.
    """

    def __init__(
        self,
        name: str,
        interval: float,
        tick: Callable[[], bool],
        before_end: Callable[[], None] = lambda: None,
    ) -> None:
        self.used = False
        self.running = False
        self._name = name
        self._interval = interval
        self._tick = tick
        self._before_end = before_end
        # Re-entrant, as a signal handler or a finalizer may take a lock at any point.
        self._mutex = threading.RLock()
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._mutex:
            if not self.running and not self._stopped.is_set():
                self._thread = threading.Thread(
                    target=self._run, name=self._name, daemon=True
                )
                self._thread.start()
                self.running = True

    def stop(self, timeout: float) -> None:
        """End it for good, and wait for a ``tick()`` that is under way."""
        self._stopped.set()
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        last_used = monotonic()
        while not self._stopped.wait(self._interval):
            if self._thread is not threading.current_thread():
                return  # An interrupt in start() has led to a second thread.
            used = self.used
            self.used = False
            if self._tick() or used:
                last_used = monotonic()
            elif monotonic() - last_used > IDLE:
                self._before_end()
                # A caller sets `used` and then reads `running`, and we do the reverse.
                # So either it starts a new thread, or this one goes on.
                self.running = False
                if not self.used:
                    return
                self.running = True
