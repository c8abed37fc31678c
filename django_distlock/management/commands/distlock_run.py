"""``manage.py distlock_run``: a program under a lock, and perhaps on a schedule.

This process stops the program when it learns that the lock is lost. In case this
process is killed or frozen, a watchdog does so when the lease would have run out.
"""

from __future__ import annotations

import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from django.core.management import CommandError, CommandParser
from django.db import connections

from django_distlock.exceptions import LockLost, LockTimeout
from django_distlock.jobs.modes import SYNC, run_sync
from django_distlock.jobs.runs import ScheduledRun, Start
from django_distlock.jobs.schedule import make_schedule
from django_distlock.locks import Held, get_backend, lease_left, lock
from django_distlock.locks.events import expected_wait
from django_distlock.management.base import LockCommand, seconds
from django_distlock.utils import printable
from django_distlock.utils.clock import to_seconds

#: Exit codes from sysexits.h, which ``os`` lacks on Windows.
EX_USAGE = 64
EX_UNAVAILABLE = 69
EX_TEMPFAIL = 75
PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")
HEARTBEAT = 0.05
#: Kills a process group when its time is up, or when the input ends. Each line of the
#: input comes from ``Watchdog.allow()``, and only the last counts.
WATCHDOG = """
import contextlib, os, select, signal

group = 0
seconds = None
while select.select([0], [], [], seconds)[0] and (lines := os.read(0, 1 << 16)):
    *_, group, seconds = map(float, lines.split())
if group:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(int(group), signal.SIGKILL)
"""


class Command(LockCommand):
    help = (
        "Run a program under a lock: NAME [options] -- PROGRAM ARGS... Exits with"
        " the program's code, 0 if it was skipped, 69 in an outage, or 75 if the"
        " lock was lost."
    )
    unavailable = EX_UNAVAILABLE
    #: The program's arguments from the command line.
    arguments: list[str] = []

    def add_arguments(self, parser: CommandParser) -> None:
        add = parser.add_argument
        waiting = parser.add_mutually_exclusive_group()
        add("name", help="the lock's name")
        add("program", nargs="+", help="the program and its arguments, after --")
        add("--per", type=seconds, help="run once in this period, such as 1h")
        add("--cron", help='run once for each tick, such as "0 3 * * *"')
        add("--tz", help="the time zone of --cron; TIME_ZONE by default")
        waiting.add_argument(
            "--timeout", type=seconds, default=0, help="wait this long before skipping"
        )
        waiting.add_argument("--standby", action="store_true", help="wait to take over")
        add("--force", action="store_true", help="run now, and keep the schedule")
        add("--retry-failed", action="store_true", help="run again after a failure")
        add("--grace", type=seconds, default=3, help="seconds from SIGTERM to SIGKILL")
        add("--backend", default="default", help="a DISTLOCK alias")

    def run_from_argv(self, argv: list[str]) -> None:
        # argparse would also swallow a "--" that is meant for the program.
        if "--" in argv:
            cut = argv.index("--") + 2
            self.arguments = argv[cut:]
            argv = argv[:cut]
        super().run_from_argv(argv)

    def handle(self, *args: Any, **options: Any) -> None:
        if not hasattr(os, "killpg"):
            raise CommandError(
                "distlock_run needs process groups to stop its program, and this system"
                " has none. Use @once in a management command instead.",
                returncode=EX_UNAVAILABLE,
            )
        program = options["program"] + self.arguments
        backend = options["backend"]
        try:
            schedule = make_schedule(options["per"], options["cron"], options["tz"])
            timeout = to_seconds(options["timeout"], "--timeout")
            options["timeout"] = math.inf if options["standby"] else timeout
            options["grace"] = to_seconds(options["grace"], "--grace")
            block = lock(
                options["name"],
                backend=backend,
                timeout=options["timeout"],
                label=os.path.basename(program[0])[:255],
            )
        except (TypeError, ValueError) as error:
            raise CommandError(printable(error), returncode=EX_USAGE) from None
        (name,) = block.names
        run = ScheduledRun(
            name,
            [name],
            backend,
            schedule,
            retry_failed=options["retry_failed"],
            force=options["force"],
        )
        block = block.filled({run.lock_name: name}, f"distlock_run {program[0]}")
        waiting = expected_wait() if options["standby"] else nullcontext()
        try:
            with waiting:
                held = block.acquire()
            with held:
                code = self._run(program, run, held, options)
        except LockTimeout as busy:
            self._skip(busy, options)
        except LockLost as loss:
            message = f"{printable(loss)} The program was stopped."
            raise CommandError(message, returncode=EX_TEMPFAIL) from None
        else:
            if code:
                sys.exit(code)

    def _run(
        self, program: list[str], run: ScheduledRun, held: Held, options: Any
    ) -> int:
        code = None
        with Watchdog() as dog:
            # The watchdog outlives the program even if this process does not. And a
            # lease and the grace after the lock is lost, the program has been killed.
            run.pid = dog.pid
            run.silence = get_backend(run.backend).lease + options["grace"]
            try:
                start = run_sync(run.begin(SYNC, held, options["timeout"]))
                if start is not Start.STARTED:
                    self._skip(start.value, options)
                    return 0
                for connection in connections.all(initialized_only=True):
                    if not connection.in_atomic_block:
                        connection.close()  # The program may run for months.
                tick = run.schedule.tick(run.anchor).isoformat()
                environment = os.environ | run.environment | {"DISTLOCK_TICK": tick}
                code = _supervise(program, environment, held, options["grace"], dog)
            except OSError as error:
                status = 127 if isinstance(error, FileNotFoundError) else 126
                raise CommandError(printable(error), returncode=status) from None
            finally:
                run.end(held, succeeded=code == 0)
        return code

    def _skip(self, why: object, options: Any) -> None:
        # Cron mails whatever is printed, and to skip is the usual thing.
        if options["verbosity"] > 1 or options["force"] or self.stdout.isatty():
            self.stdout.write(f"Skipped. {printable(why)}")


class Watchdog(subprocess.Popen[bytes]):
    """While this process lives, the program may be running."""

    def __init__(self) -> None:
        command = [sys.executable, "-I", "-S", "-c", WATCHDOG]
        super().__init__(
            command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True
        )

    def allow(self, group: int, seconds: float) -> None:
        """Let a process group live this much longer. Group 0 calls off the kill."""
        assert self.stdin
        with suppress(BrokenPipeError):  # It has already killed the group.
            self.stdin.write(f"{group} {max(0, min(seconds, 86_400))}\n".encode())


def _supervise(
    command: list[str], env: dict[str, str], held: Held, grace: float, dog: Watchdog
) -> int:
    """Return the program's exit code as a shell would report it."""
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
            _signal_group(program.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                program.wait(grace)
            _signal_group(program.pid, signal.SIGKILL)
            program.wait()
        dog.allow(0, HEARTBEAT)
    code = program.returncode
    return code if code >= 0 else 128 - code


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
