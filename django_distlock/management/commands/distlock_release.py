"""Takes a lock from its holders, after showing them and asking."""

from __future__ import annotations

import getpass
import socket
from typing import Any

from django.core.management import CommandError, CommandParser

from django_distlock.management.base import LockCommand
from django_distlock.operations.release import Release
from django_distlock.utils import brief, printable

ALL_CLEAR = "No open transaction blocks the waiters."


class Command(LockCommand):
    help = "Show who holds a lock, ask, and take it from them."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name", help="the lock's exact name")
        parser.add_argument("--backend", default="default", help="a DISTLOCK alias")
        parser.add_argument(
            "--holder", metavar="ID", help="only this one of several holders"
        )
        parser.add_argument(
            "--noinput",
            "--no-input",
            action="store_false",
            dest="interactive",
            help="do not ask",
        )

    def handle(self, *args: Any, name: str, backend: str, **options: Any) -> None:
        release = Release(backend, name)
        if not release.holders:
            raise CommandError(f"Nobody holds {name!r} on backend {backend!r}.")
        if options["holder"] is not None:
            wanted = options["holder"].strip().lower()
            release.holders = [h for h in release.holders if h.id == wanted]
            if not release.holders:
                raise CommandError(f"No holder of {name!r} has the id {wanted!r}.")
        self._describe(release)
        if options["interactive"] and not self._confirmed():
            raise CommandError("Nothing was released.")
        outcome = release.carry_out({h.id for h in release.holders}, by=_operator())
        if not outcome.released:
            raise CommandError(printable(release.why_nothing_was_released()))
        self.stdout.write(self.style.SUCCESS("Released."))
        for line in list(outcome.warnings()) or [ALL_CLEAR]:
            self._say(line)
        if not outcome.recorded:
            self._say("The release could not be written to the history.")

    def _describe(self, release: Release) -> None:
        for holder in release.holders:
            held = brief(holder.seconds_held(release.now))
            self._say(
                f"{release.name!r} on {holder.backend!r} has been held for {held}"
                f" by {holder.who} (id {holder.id})."
            )
        if len(release.holders) > 1:
            self._say("To release only one of them, pass --holder ID.")
        for line in release.consequences():
            self._say(line)

    def _confirmed(self) -> bool:
        self.stdout.flush()
        try:
            return input("Release it? [y/N] ").strip().lower() in {"y", "yes"}
        except EOFError:
            return False

    def _say(self, text: str) -> None:
        self.stdout.write(printable(text))


def _operator() -> str:
    try:
        user = getpass.getuser()
    except (ImportError, KeyError, OSError):  # A container's user may have no name.
        user = "someone"
    return f"{user}@{socket.gethostname()}"
