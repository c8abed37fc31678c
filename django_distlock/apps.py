from __future__ import annotations

from django.apps import AppConfig
from django.core import checks
from django.utils.translation import gettext_lazy as _

from django_distlock.checks import check_backends
from django_distlock.core import hooks


class DistlockConfig(AppConfig):
    name = "django_distlock"
    verbose_name = _("Distributed locks")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        hooks.install()
        checks.register(check_backends, "distlock")
