"""The ``DISTLOCK`` setting, read and validated."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.forms import NullBooleanField

from django_distlock.exceptions import UnknownBackend
from django_distlock.utils.clock import to_period, to_timeout

DEFAULTS: dict[str, Any] = {
    "BACKEND": "django_distlock.backends.database.DatabaseBackend",
    "LOCATION": None,
    "TIMEOUT": 20,
    "LEASE": 15,
    "KEY_PREFIX": "",
    "OPTIONS": {},
}
MIN_LEASE = 0.1
MAX_LEASE = 86_400


@dataclass(frozen=True)
class BackendConfig:
    """One entry of ``DISTLOCK``, with its defaults filled in."""

    alias: str
    backend: str
    timeout: float
    lease: float
    key_prefix: str
    location: Any = field(repr=False)
    #: With its keys in lower case.
    options: dict[str, Any] = field(repr=False)

    def error(self, problem: str) -> ImproperlyConfigured:
        return _error(self.alias, problem)

    def flag(self, option: str) -> bool:
        """Read an option that is on or off, perhaps as text from the environment."""
        text = str(self.options.get(option) or False).strip().lower()
        if (value := NullBooleanField().to_python(text)) is None:
            raise self.error(f"OPTIONS[{option!r}] must be True or False.")
        return value


def split_location(location: object) -> list[object]:
    """Return the servers of a LOCATION: a list, or URLs with commas between them."""
    if isinstance(location, list | tuple):
        return [item for listed in location for item in split_location(listed)]
    if isinstance(location, str):
        # Only before a scheme, since a password may hold a comma.
        return list(re.split(r"[\s,;]+(?=[\w+]+://)", location.strip(" \n,")))
    return [location]


def configured_backends() -> dict[str, Any]:
    """Return the entries by alias. There is always a ``"default"``."""
    entries = getattr(settings, "DISTLOCK", {})
    if not isinstance(entries, Mapping):
        raise ImproperlyConfigured("DISTLOCK must be a dict of aliases, like CACHES.")
    aliases: dict[str, Any] = {"default": {}}
    for alias, entry in entries.items():
        # Passing over "Default" would quietly put the locks in another store.
        if str(alias).strip().lower() == "default":
            alias = "default"
        aliases[alias] = entry
    return aliases


def read_config(alias: str) -> BackendConfig:
    entries = configured_backends()
    if alias not in entries:
        raise UnknownBackend(
            f"There is no lock backend {alias!r}. DISTLOCK has {list(entries)}."
        )
    entry = entries[alias]
    if not isinstance(entry, Mapping):
        raise _error(alias, 'it must be a dict: {"default": {"BACKEND": ...}}.')
    values = DEFAULTS | {str(key).strip().upper(): entry[key] for key in entry}
    if unknown := sorted(values.keys() - DEFAULTS.keys()):
        raise _error(alias, f"unknown {unknown}. The keys are {list(DEFAULTS)}.")
    try:
        return _parse(alias, values)
    except (TypeError, ValueError) as error:
        raise _error(alias, str(error)) from None


def _parse(alias: str, values: dict[str, Any]) -> BackendConfig:
    for key, kind in ("BACKEND", str), ("KEY_PREFIX", str), ("OPTIONS", dict):
        if not isinstance(values[key], kind):
            raise TypeError(f"{key} must be a {kind.__name__}.")
    lease = to_period(values["LEASE"], "LEASE")
    if not MIN_LEASE <= lease <= MAX_LEASE:
        raise ValueError(f"LEASE must be {MIN_LEASE} to {MAX_LEASE} seconds.")
    location = values["LOCATION"]
    if isinstance(location, str):
        location = location.strip()
    return BackendConfig(
        alias=alias,
        backend=values["BACKEND"].strip(),
        timeout=to_timeout(values["TIMEOUT"], "TIMEOUT"),
        lease=lease,
        key_prefix=values["KEY_PREFIX"].strip(),
        location=location,
        options={str(k).strip().lower(): v for k, v in values["OPTIONS"].items()},
    )


def _error(alias: str, problem: str) -> ImproperlyConfigured:
    return ImproperlyConfigured(f"DISTLOCK[{alias!r}]: {problem}")
