"""Runs a backend's blocking steps for event loops, on a few shared threads."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, TypeVar

from django_distlock.exceptions import BackendUnavailable
from django_distlock.waiting import Pause

MAX_WORKERS = 4

T = TypeVar("T")
Steps = Generator[Pause, None, None]


class Workers:
    """No job waits for a lock, so the holder always finds a thread to release on."""

    def __init__(self, alias: str) -> None:
        self._pool = ThreadPoolExecutor(MAX_WORKERS, f"distlock-worker-{alias}")
        self.submit = self._pool.submit
        self._outage = (-math.inf, BackendUnavailable())

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function on a worker. A cancellation waits for it to finish."""
        job = asyncio.wrap_future(self.submit(function, *args))
        try:
            return await asyncio.shield(job)
        except asyncio.CancelledError:
            await asyncio.wait([job])
            job.exception()  # Seen, so that asyncio does not log it.
            raise

    async def drive(self, steps: Steps, deadline: float) -> None:
        """Run the steps on workers, and sit out their pauses on the loop."""
        # A second cancellation leaves a step running, which close() must follow.
        turn = threading.Lock()

        def step(submitted: float) -> Pause | None:
            with turn:
                failed, error = self._outage
                if submitted < failed and deadline < monotonic():
                    # Out of time behind others that found the store silent.
                    raise BackendUnavailable(str(error), backend=error.backend)
                try:
                    return next(steps, None)
                except BackendUnavailable as outage:
                    self._outage = monotonic(), outage
                    raise

        def close() -> None:
            with turn:
                steps.close()

        try:
            while pause := await self.call(step, monotonic()):
                await pause.await_()
        except GeneratorExit:
            self.submit(close)
            raise
        except BaseException:
            await self.call(close)
            raise
