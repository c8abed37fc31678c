"""Who this process is, and what it must drop when it is a fork of another.

Python's fork hooks are not enough, because servers such as uWSGI fork in C and run
none of them. So a child also notices by its pid: ``notice_fork()`` comes before any use
of state that a parent may have left.
"""

from __future__ import annotations

import os
import secrets
import socket
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple


class Identity(NamedTuple):
    pid: int
    host: str
    #: Unique across hosts and restarts, which a pid is not. Only the copies of one
    #: memory snapshot share it, so it must never be all that makes an id unique.
    token: str


def _identify() -> Identity:
    return Identity(os.getpid(), socket.gethostname(), secrets.token_hex(8))


_identity = _identify()
#: The pid of the last process that has finished starting afresh.
_settled_pid = _identity.pid
_child_callbacks: list[Callable[[], object]] = []
#: One for each pid, since a parent's may have been locked at the moment of the fork.
_mutexes: dict[int, threading.RLock] = {}


def notice_fork() -> None:
    """Start afresh if this is a forked child that has not done so yet."""
    pid = os.getpid()
    if pid != _settled_pid:
        # Other threads wait here, so that none of them sees half of the old state.
        with _mutexes.setdefault(pid, threading.RLock()):
            if pid != _identity.pid:
                _start_afresh()


def _start_afresh() -> None:
    global _identity, _settled_pid
    _identity = _identify()
    try:
        for callback in _child_callbacks:
            callback()
    finally:
        _settled_pid = _identity.pid


def identity() -> Identity:
    """Return who this process is. Ask each time, for a fork changes the answer."""
    notice_fork()
    return _identity


def at_fork(
    *,
    after_in_child: Callable[[], object],
    before: Callable[[], object] | None = None,
    after_in_parent: Callable[[], object] | None = None,
) -> None:
    """Like ``os.register_at_fork()``, but ``after_in_child`` follows every fork.

    After a fork that ran no hooks it is called late, on whichever thread notices, and
    without the other two.
    """
    notice_fork()  # A module that a child imports has nothing of its parent's.
    _child_callbacks.append(after_in_child)
    if before and after_in_parent and hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after_in_parent)
        os.register_at_fork(before=notice_fork)  # The last one is called first.


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_start_afresh)


def is_uwsgi_master() -> bool:
    """Return whether uWSGI may fork this process at any moment, without warning.

    Leave no thread running there. A worker hangs if one had the GIL as it was forked.
    """
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "worker_id"):  # Users have a uwsgi.py too.
        return False
    return not (uwsgi.worker_id() or uwsgi.mule_id() or uwsgi.i_am_the_spooler())


def disown_socket(fd: int) -> None:
    """Cut an inherited socket loose without a word to the server.

    Closing it through its client would say goodbye in the parent's name, and
    keeping it would keep the parent's locks alive after the parent has died.
    """
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, fd, inheritable=False)
    os.close(nowhere)
