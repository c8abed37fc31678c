"""Lets a decorator be written once for both sync and async functions.

Its logic is a coroutine that does all of its waiting through a ``Mode``. ``ASYNC``
really waits. ``SYNC`` blocks instead and never suspends, so ``run_sync()`` can run
the same coroutine to its end with no event loop.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, TypeVar, cast

from asgiref.sync import sync_to_async

from django_distlock.locks import Held

T = TypeVar("T")


class Mode:
    """How to wait in sync code."""

    is_async = False

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function of ours that may block, such as a query."""
        return function(*args)

    async def run(self, function: Callable[[], Any]) -> Any:
        """Call the decorated function."""
        return function()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def holding(self, block: Any) -> AbstractAsyncContextManager[Held]:
        """Return what ``async with`` needs in order to enter a lock."""
        return _SyncBlock(block)


class AsyncMode(Mode):
    """How to wait in a task."""

    is_async = True

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        return await sync_to_async(function)(*args)

    async def run(self, function: Callable[[], Any]) -> Any:
        return await function()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def holding(self, block: Any) -> AbstractAsyncContextManager[Held]:
        return cast(AbstractAsyncContextManager[Held], block)


class _SyncBlock:
    def __init__(self, block: AbstractContextManager[Held]) -> None:
        self.block = block

    async def __aenter__(self) -> Held:
        return self.block.__enter__()

    async def __aexit__(self, *outcome: Any) -> None:
        self.block.__exit__(*outcome)


SYNC = Mode()
ASYNC = AsyncMode()


def run_sync(steps: Coroutine[Any, Any, T]) -> T:
    """Return the result of a coroutine that waits only through ``SYNC``."""
    try:
        steps.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    except RuntimeError as error:
        # Python turns a StopIteration that leaves a coroutine into this error.
        if error.args == ("coroutine raised StopIteration",) and error.__cause__:
            raise error.__cause__ from None
        raise
    raise RuntimeError("A step of a sync call tried to wait for an event loop.")
