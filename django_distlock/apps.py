"""Start-up. It imports little and patches nothing, until the app is used."""

from __future__ import annotations

from importlib import import_module

from django.apps import AppConfig, apps
from django.utils.translation import gettext_lazy as _

from django_distlock import operations
from django_distlock.compat.caches import exclude_our_tables, refuse_unsupported


class DistlockConfig(AppConfig):
    name = "django_distlock"
    verbose_name = _("Distributed locks")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        refuse_unsupported()
        exclude_our_tables()
        operations.install()
        # These need the models to be loaded.
        import_module("django_distlock.checks")
        if apps.is_installed("drf_spectacular"):
            import_module("django_distlock.contrib.spectacular")
