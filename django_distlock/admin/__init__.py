"""Helpers for your own admin pages, and the pages for locks and reservations.

The admin imports this at start-up, so it loads the dashboard only when that is opened.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path

from django_distlock.admin.counters import (
    JournalEntryAdmin,
    ReservationAdmin,
    counter_links,
)
from django_distlock.models.tables import Lock

if TYPE_CHECKING:
    from django_distlock.admin.versioned import VersionedAdminMixin

    ModelAdmin = admin.ModelAdmin[Lock]
else:
    ModelAdmin = admin.ModelAdmin

    def __getattr__(name):
        if name != "VersionedAdminMixin":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from django_distlock.admin.versioned import VersionedAdminMixin

        return VersionedAdminMixin


__all__ = [
    "JournalEntryAdmin",
    "LockAdmin",
    "ReservationAdmin",
    "VersionedAdminMixin",
    "counter_links",
]


@admin.register(Lock)
class LockAdmin(ModelAdmin):
    """The dashboard's URLs and permissions. Its pages are in ``dashboard.py``."""

    list_per_page = 50

    def get_urls(self) -> list[URLPattern]:
        def route(url: str, view: Any, name: str) -> Any:
            view = self.admin_site.admin_view(view)
            # A request's own transaction would stand in the way of what it looks at,
            # and could not begin on a database that is down.
            for alias in connections:
                view = transaction.non_atomic_requests(alias)(view)
            return path(url, view, name=f"django_distlock_lock_{name}")

        return [
            route("", self.changelist_view, "changelist"),
            route("release/", self.release_view, "release"),
        ]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_release_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_distlock.release_lock"))

    def changelist_view(
        self, request: HttpRequest, extra_context: Any = None
    ) -> HttpResponse:
        from django_distlock.admin.dashboard import Pages

        if not self.has_view_permission(request):
            raise PermissionDenied
        may_release = {"may_release": self.has_release_permission(request)}
        return Pages(self, request).dashboard(may_release | (extra_context or {}))

    def release_view(self, request: HttpRequest) -> HttpResponse:
        from django_distlock.admin.dashboard import Pages

        if not self.has_release_permission(request):
            raise PermissionDenied
        return Pages(self, request).release()
