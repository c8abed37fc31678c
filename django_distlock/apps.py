from __future__ import annotations

from importlib import import_module

from django.apps import AppConfig, apps
from django.db import connections
from django.utils.translation import gettext_lazy as _

from django_distlock.locks import watch_connection


class DistlockConfig(AppConfig):
    name = "django_distlock"
    verbose_name = _("Distributed locks")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        for connection in connections.all(initialized_only=True):
            watch_connection(connection)
        # These need the models to be loaded.
        import_module("django_distlock.checks")
        import_module("django_distlock.operations").install()
        if apps.is_installed("drf_spectacular"):
            import_module("django_distlock.contrib.spectacular")
