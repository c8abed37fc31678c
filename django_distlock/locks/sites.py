"""The place in a project's code that listings show for a lock."""

import asyncio
import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Literal

import asgiref
import django


def _within(file: str, *names: str) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.dirname(file), name) for name in names)


#: Files that only pass a call on, such as the one with a manager's methods.
_RELAYS = (
    *_within(os.path.dirname(__file__), ""),
    *_within(django.__file__, "db", "dispatch", "forms", "shortcuts.py", "utils"),
    *_within(contextlib.__file__, "contextlib.py", "functools.py"),
    *_within(asyncio.__file__, "tasks.py"),
)
#: Files that start threads and tasks. What called them has nothing to do with a lock.
_STARTERS = (
    *_within(asgiref.__file__, ""),
    *_within(asyncio.__file__, ""),
    *_within(contextlib.__file__, "concurrent", "threading.py"),
)
_site_of_task = ContextVar("distlock_site", default="")


def calling_site() -> str:
    """Return the caller's file and line for listings, or "" if it is not on the stack.

    It is not when a lock's own method was handed to a thread, task or greenlet.
    """
    frame = sys._getframe(1).f_back
    while frame and (role := _role_of(frame.f_code.co_filename)) != "starter":
        if role == "caller":
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return _site_of_task.get()


@lru_cache(maxsize=1000)
def _role_of(filename: str) -> Literal["caller", "relay", "starter"]:
    if filename.startswith(_RELAYS):
        return "relay"
    return "starter" if filename.startswith(_STARTERS) else "caller"


@contextlib.contextmanager
def site_for_threads() -> Iterator[None]:
    """Have locks that ``sync_to_async()`` takes for this task show the task's line."""
    before = _site_of_task.set(calling_site())
    try:
        yield
    finally:
        _site_of_task.reset(before)


def defining_site(function: Callable[..., Any]) -> str:
    """Return the file and line that listings show for a decorated function."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
