"""The base class of the commands, which turns an outage into an exit code."""

from __future__ import annotations

from argparse import ArgumentTypeError
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, CommandError
from django.db import Error

from django_distlock.exceptions import BackendUnavailable
from django_distlock.utils import describe_error, printable
from django_distlock.utils.clock import to_seconds


def seconds(text: object) -> float:
    """Read an argument that is a length of time."""
    try:
        return to_seconds(text, "It")
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


class LockCommand(BaseCommand):
    # They are run from cron, and in emergencies: quickly, whatever else is wrong.
    requires_system_checks: list[str] = []
    #: The exit code for a store or database that cannot be used.
    unavailable = 2

    def execute(self, *args: Any, **options: Any) -> Any:
        try:
            return super().execute(*args, **options)
        except (BackendUnavailable, ImproperlyConfigured, Error) as error:
            problem = printable(describe_error(error))
            raise CommandError(problem, returncode=self.unavailable) from error
