"""System checks. Their ids are listed in the docs, and never change meaning."""

from __future__ import annotations

from typing import Any

from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from django_distlock.conf import configured_backends
from django_distlock.core.registry import get_backend
from django_distlock.exceptions import ClientMissing


def check_backends(**kwargs: Any) -> list[checks.CheckMessage]:
    try:
        aliases = configured_backends()
    except ImproperlyConfigured as error:
        return [checks.Error(str(error), id="distlock.E001")]
    messages: list[checks.CheckMessage] = []
    for alias in aliases:
        try:
            messages += get_backend(alias).check(connect=False)
        except ClientMissing as error:
            # An error would stop every command, though the other backends work.
            messages.append(checks.Warning(str(error), id="distlock.W001"))
        except ImproperlyConfigured as error:
            messages.append(checks.Error(str(error), id="distlock.E001"))
    return messages
