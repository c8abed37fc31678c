"""What operators see and do, through the commands and the dashboard.

``listing`` asks the stores and databases who holds and who waits right now.
``recorder`` notes what goes badly, as ``totals``, and ``history`` stores that.
``report`` gathers all of it for display, and ``release`` takes a lock by force.

Start-up loads only this module. The recorder is loaded by the first incident.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from django_distlock.signals import incident

#: The databases as they were before any test runner replaced them.
_configured: set[tuple[str, ...]] = set()


def install() -> None:
    """Start listening. It opens no connection, and starts no thread."""
    history_is_on()  # So that a wrong setting is refused at start-up.
    _configured.update(_databases())
    incident.connect(_record)


def _record(**facts: Any) -> None:
    if history_is_on():
        from django_distlock.operations.recorder import record

        record(**facts)


def history_is_on() -> bool:
    value = getattr(settings, "DISTLOCK_HISTORY", True)
    text = str(value).strip().lower()
    if text in {"true", "1", "yes", "on"}:
        return True
    if text in {"false", "0", "no", "off"}:
        return False
    raise ImproperlyConfigured(
        f"DISTLOCK_HISTORY must be True or False, not {value!r}."
    )


def address(alias: str, entry: Mapping[str, Any]) -> tuple[str, ...]:
    """Return what a test runner changes of an entry of ``DATABASES``."""
    return alias, *(str(entry.get(key)) for key in ("NAME", "HOST", "PORT"))


def replaced_databases() -> set[tuple[str, ...]]:
    """Return the address of each database that was put in place after start-up."""
    return _databases() - _configured


def _databases() -> set[tuple[str, ...]]:
    return {address(*item) for item in list(connections.settings.items())}
