"""Fills the history as a week of trouble would, and reads it as an operator does."""

import json
from io import StringIO

from django.core.management import call_command

from django_distlock.operations.history import ask_history
from django_distlock.operations.recorder import current_recorder
from django_distlock.operations.totals import Totals
from django_distlock.utils.clock import monotonic


def history(*args, period="1h"):
    """Return the JSON's entries by template, with this process's incidents written."""
    current_recorder().flush(20)
    out = StringIO()
    call_command("distlock_status", *args, "--history", period, "--json", stdout=out)
    return {entry["template"]: entry for entry in json.loads(out.getvalue())["history"]}


def happened(ago, template, backend="default", **counts):
    """Write totals as if they were from so many seconds ago."""
    at = monotonic() - ago
    batch = [((backend, template), Totals(first=at, last=at, **counts))]
    ask_history(lambda tables: tables.add(batch)).result(20)


def count_rows():
    return ask_history(lambda tables: tables.rows.count()).result(20)
