"""Runs the program of ``distlock_run`` for as long as a lock is held, and no longer.

This process stops the program when it learns that the lock is lost. In case this
process is killed or frozen, a watchdog does so when the lease would have run out.
The watchdog is this file, run as a script, so it imports only the standard library.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from django_distlock.locks import Held

PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
HEARTBEAT = 0.05


class Watchdog(subprocess.Popen[bytes]):
    """The process of ``_watch()``. While it lives, the program may be running."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", __file__]
        super().__init__(
            command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True
        )

    def allow(self, group: int, seconds: float) -> None:
        """Let a process group live this much longer. Group 0 calls off the kill."""
        assert self.stdin
        with suppress(BrokenPipeError):  # It has already killed the group.
            self.stdin.write(f"{group} {max(0, min(seconds, 86_400))}\n".encode())


def supervise(
    command: Sequence[str],
    env: Mapping[str, str],
    held: Held,
    grace: float,
    dog: Watchdog,
) -> int:
    """Return the program's exit code as a shell would report it."""
    from django_distlock.locks import lease_left

    program = None
    early: list[int] = []

    def pass_on(number: int, frame: object = None) -> None:
        if program is None:
            early.append(number)
        else:
            _signal_group(program.pid, number)

    with _handling(pass_on):
        # A session of its own makes it, and its children, one process group.
        program = subprocess.Popen(command, env=env, start_new_session=True)
        for number in early:
            pass_on(number)
        while program.returncode is None and not held.lost:
            dog.allow(program.pid, lease_left(held))
            with suppress(subprocess.TimeoutExpired):
                program.wait(HEARTBEAT)
        if held.lost:
            dog.allow(program.pid, grace)
            _stop(program, grace)
        dog.allow(0, HEARTBEAT)
    code = program.returncode
    return code if code >= 0 else 128 - code


def _stop(program: subprocess.Popen[bytes], grace: float) -> None:
    _signal_group(program.pid, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        program.wait(grace)
    _signal_group(program.pid, signal.SIGKILL)
    program.wait()


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, number)


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    wanted = (getattr(signal, name) for name in PASSED_ON)
    # What nohup has switched off stays off, for the program too.
    numbers = [n for n in wanted if signal.getsignal(n) is not signal.SIG_IGN]
    usual = [signal.signal(number, handler) for number in numbers]
    try:
        yield
    finally:
        for number, old in zip(numbers, usual, strict=True):
            signal.signal(number, old)


def _watch() -> None:
    """Kill a process group when its time is up, or when the input ends.

    Each line of the input comes from ``Watchdog.allow()``, and only the last counts.
    """
    group = 0
    seconds = None
    while select.select([0], [], [], seconds)[0] and (lines := os.read(0, 1 << 16)):
        *_, last_group, last_seconds = lines.split()
        group = int(last_group)
        seconds = float(last_seconds)
    if group:
        _signal_group(group, signal.SIGKILL)


if __name__ == "__main__":
    _watch()
