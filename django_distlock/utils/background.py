"""Daemon threads: for one call, for upkeep, and for the blocking calls of event loops.

Write ``threading.Thread``, and do not import the class: gevent may replace it later,
and then waits in vain for the end of a thread of the old class.
"""

from __future__ import annotations

import asyncio
import math
import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeVar, cast

from django_distlock.exceptions import BackendUnavailable
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import Pause

T = TypeVar("T")
#: Blocking code that yields whenever it has to wait for another holder.
Steps = Generator[Pause, None, None]

#: Seconds without work after which an ``UpkeepThread`` ends.
IDLE = 3.0
#: The same for a worker.
WORKER_IDLE = 10.0
MAX_WORKERS = 4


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

    ``tick()`` returns whether there is still work. Whoever brings new work calls
    ``start()``, which takes no mutex and wakes no thread if it is running already.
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
        self.used = True
        if self.running:
            return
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
                # start() sets `used` and then reads `running`, and we do the reverse.
                # So either it starts a new thread, or this one goes on.
                self.running = False
                if not self.used:
                    return
                self.running = True


class Workers:
    """A small thread pool. An executor's futures would cost more than a round trip.

    No job waits for a lock, so a holder always finds a thread to release on.
    """

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._mutex = threading.Lock()
        self._threads = 0
        self._unfinished = 0
        #: When a job last found the store unavailable, and what it was told.
        self._outage = -math.inf, ""

    def submit(self, job: Callable[[], object]) -> None:
        """Run a job that raises nothing, and do not wait for it."""
        with self._mutex:
            self._unfinished += 1
            if self._threads < min(self._unfinished, MAX_WORKERS):
                name = f"distlock-worker-{self._alias}"
                threading.Thread(target=self._work, name=name, daemon=True).start()
                self._threads += 1
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=WORKER_IDLE)()
            except queue.Empty:
                with self._mutex:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
            else:
                with self._mutex:
                    self._unfinished -= 1

    async def call(self, function: Callable[[], T], deadline: float = math.inf) -> T:
        """Call a function on a worker, with the task's context variables.

        A thread cannot be stopped, so a cancellation waits for the function to end.
        """
        loop = asyncio.get_running_loop()
        finished = asyncio.Event()
        context = copy_context()
        submitted = monotonic()
        result: Any = None
        failure: BaseException | None = None

        def job() -> None:
            nonlocal result, failure
            try:
                result = context.run(self._run, function, submitted, deadline)
            except BaseException as error:  # noqa: BLE001 (the task raises it)
                failure = error
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(finished.set)

        self.submit(job)
        cancellation = None
        while not finished.is_set():
            try:
                await finished.wait()
            except asyncio.CancelledError as error:
                cancellation = error
        try:
            if cancellation:
                raise cancellation
            if failure is not None:
                raise failure
            return cast(T, result)
        finally:
            # Or the error and this frame would keep each other alive.
            cancellation = failure = None

    def _run(self, function: Callable[[], T], submitted: float, deadline: float) -> T:
        failed, message = self._outage
        if submitted < failed and deadline < monotonic():
            # Its time ran out in the queue, behind jobs that found the store silent.
            raise BackendUnavailable(message, backend=self._alias)
        try:
            return function()
        except BackendUnavailable as outage:
            self._outage = monotonic(), str(outage)
            raise

    async def drive(self, steps: Steps, deadline: float) -> None:
        """Run the steps on workers, and wait out their pauses on the loop."""

        def close() -> None:
            # ValueError: a step is still running, and the collector will close it.
            with suppress(BackendUnavailable, ValueError):
                steps.close()

        try:
            while pause := await self.call(lambda: next(steps, None), deadline):
                await pause.await_()
        except GeneratorExit:  # The task was dropped, and can await nothing more.
            self.submit(close)
            raise
        except BaseException:
            await self.call(close)
            raise
