"""The dashboard in the admin, and its page for forced release.

``operations.report`` gathers what is shown. The page asks for itself again every two
seconds, gets only ``live.html``, and ``dashboard.js`` merges that into what is there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlencode

from django.contrib import admin, messages
from django.contrib.admin.models import DELETION, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import BadRequest, ImproperlyConfigured, PermissionDenied
from django.core.paginator import Paginator
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.formats import date_format
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.timezone import get_current_timezone
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_distlock.conf import configured_backends
from django_distlock.exceptions import BackendUnavailable
from django_distlock.locks.arguments import clean_name
from django_distlock.models.tables import Lock
from django_distlock.operations.history import HOUR, WEEK, History, Trouble, to_datetime
from django_distlock.operations.listing import seconds_held
from django_distlock.operations.recorder import history_is_on
from django_distlock.operations.release import Release, ReleaseOutcome
from django_distlock.operations.report import HistoryQuery, LockStatus, Report, gather
from django_distlock.operations.totals import fits
from django_distlock.utils.keys import to_bytes, to_text
from django_distlock.utils.text import brief, printable

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Lock]
else:
    ModelAdmin = admin.ModelAdmin

URL_NAME = "django_distlock_lock"
TEMPLATES = "admin/django_distlock"
#: Carries the dashboard's filter to the release page and back, as in the admin's lists.
FILTERS = "_changelist_filters"
PERIODS = {
    "1h": (HOUR, gettext_lazy("1 hour")),
    "6h": (6 * HOUR, gettext_lazy("6 hours")),
    "1d": (24 * HOUR, gettext_lazy("1 day")),
    "7d": (WEEK, gettext_lazy("7 days")),
}
MAX_TEMPLATES = 20
CHART_HEIGHT = 24


@dataclass(frozen=True)
class Filter:
    """What the operator has asked to see."""

    search: str
    backend: str
    show: str
    period: str

    @classmethod
    def read(cls, query: QueryDict) -> Filter:
        search, backend, show, period = (
            query.get(key, "").strip() for key in ("q", "backend", "show", "history")
        )
        period = period.lower() if period.lower() in PERIODS else "1h"
        return cls(search, backend, show.lower(), period)

    def wants_lock(self, status: LockStatus) -> bool:
        states = {"waiting": bool(status.waiters), "deadlocked": status.deadlocked}
        return (
            self.backend in ("", status.backend)
            and states.get(self.show, True)
            and any(map(self._finds, _searchable(status)))
        )

    def wants_history(self, backend: str, template: str) -> bool:
        return self.backend in ("", backend) and (
            self._finds(template) or fits(self.search.casefold(), template.casefold())
        )

    def _finds(self, text: str) -> bool:
        search, text = self.search.casefold(), text.casefold()
        return search in text or fnmatchcase(text, search)


@admin.register(Lock)
class LockAdmin(ModelAdmin):
    list_per_page = 50

    def get_urls(self) -> list[URLPattern]:
        def route(url: str, view: Any, name: str) -> URLPattern:
            view = self.admin_site.admin_view(view)
            # A request's own transaction would stand in the way of what it looks at,
            # and could not begin on a database that is down.
            for alias in connections:
                view = transaction.non_atomic_requests(alias)(view)
            return cast(URLPattern, path(url, view, name=f"{URL_NAME}_{name}"))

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
        if not self.has_view_permission(request):
            raise PermissionDenied
        wanted, query = Filter.read(request.GET), None
        if history_is_on():
            period = PERIODS[wanted.period][0]
            query = HistoryQuery(period, wanted.wants_history, MAX_TEMPLATES)
        report = gather(history=query)
        found = [status for status in report.locks if wanted.wants_lock(status)]
        page = Paginator(found, self.list_per_page).get_page(request.GET.get("p"))
        context = {
            "title": _("Locks"),
            "report": report,
            "filter": wanted,
            "page": page,
            "rows": [(status, self._release_url(request, status)) for status in page],
            "pages": list(page.paginator.get_elided_page_range(page.number)),
            "why_empty": "" if found else _why_empty(report, wanted),
            "may_release": self.has_release_permission(request),
            **_figures(report),
            **(_history_context(report.history) if report.history else {}),
            **(extra_context or {}),
        }
        live = request.headers.get("X-Distlock-Refresh")
        return self._render(request, "live.html" if live else "dashboard.html", context)

    def release_view(self, request: HttpRequest) -> HttpResponse:
        if not self.has_release_permission(request):
            raise PermissionDenied
        try:
            # As hex, since a name can hold what a URL or a form cannot.
            name = clean_name(to_text(bytes.fromhex(request.GET.get("name", ""))))
        except ValueError:
            raise BadRequest("No such lock.") from None
        filters = QueryDict(request.GET.get(FILTERS)).urlencode()
        back = self._url("changelist") + (f"?{filters}" if filters else "")
        try:
            release = Release(request.GET.get("backend", "default"), name)
            chosen = request.POST.getlist("holder")
            if release.holders and not chosen:
                return self._confirmation(request, release, back)
            by = request.user.get_username()
            self._announce(request, release.carry_out(chosen, by))
        except (BackendUnavailable, ImproperlyConfigured) as error:
            self.message_user(request, printable(error), messages.ERROR)
        return HttpResponseRedirect(back)

    def _confirmation(
        self, request: HttpRequest, release: Release, back: str
    ) -> HttpResponse:
        context = {
            "title": _("Release this lock?"),
            "release": release,
            "holders": [(h, seconds_held(h, release.now)) for h in release.holders],
            "consequences": list(release.consequences()),
            "none_chosen": request.method == "POST",
            "back": back,
        }
        return self._render(request, "release.html", context)

    def _announce(self, request: Any, outcome: ReleaseOutcome) -> None:
        """Tell the operator what a release did, and write it to the admin's log."""
        kind = ContentType.objects.get_for_model(Lock, for_concrete_model=False)
        for holder in outcome.released:
            facts = {"name": printable(holder.name), "holder": printable(holder.who)}
            message = _("Released “%(name)s” from %(holder)s.") % facts
            LogEntry.objects.create(
                user_id=request.user.pk,
                content_type=kind,
                object_id=holder.id,
                object_repr=facts["name"][:200],
                action_flag=DELETION,
                change_message=message,
            )
            self.message_user(request, message, messages.SUCCESS)
        if not outcome.released:
            gone = _("That holder has gone by itself. Nothing was released.")
            self.message_user(request, gone, messages.WARNING)
        for warning in outcome.warnings():
            self.message_user(request, warning, messages.WARNING)

    def _url(self, name: str) -> str:
        return reverse(f"admin:{URL_NAME}_{name}", current_app=self.admin_site.name)

    def _release_url(self, request: HttpRequest, status: LockStatus) -> str:
        query = {"backend": status.backend, "name": to_bytes(status.name).hex()}
        if request.GET:
            query[FILTERS] = request.GET.urlencode()
        return f"{self._url('release')}?{urlencode(query)}"

    def _render(
        self, request: Any, template: str, context: dict[str, Any]
    ) -> HttpResponse:
        request.current_app = self.admin_site.name
        context = self.admin_site.each_context(request) | context
        context |= {"opts": self.opts, "cl": {"opts": self.opts}}
        return TemplateResponse(request, f"{TEMPLATES}/{template}", context)


def _searchable(status: LockStatus) -> Iterator[str]:
    yield status.name
    for record in status.records:
        yield from (record.host, record.label, record.site, str(record.pid))


def _figures(report: Report) -> dict[str, float]:
    return {
        "held": sum(bool(status.holders) for status in report.locks),
        "waiting": sum(len(status.waiters) for status in report.locks),
        "down": sum(not status.ok for status in report.backends),
        "longest_hold": max((status.held for status in report.locks), default=0),
        "longest_queue": max((len(s.waiters) for s in report.locks), default=0),
    }


def _why_empty(report: Report, wanted: Filter) -> str:
    """Say why no lock is listed, which may be that nobody could tell."""
    down = [status.alias for status in report.backends if not status.ok]
    if wanted.backend and wanted.backend not in configured_backends():
        return _("There is no backend “%s”.") % printable(wanted.backend)
    if wanted.backend in down:
        return _("Backend “%s” is down, so its locks are unknown.") % wanted.backend
    if down and not wanted.backend:
        return _("Nothing to show, but a backend is down, and its locks are unknown.")
    return _("No lock matches.") if report.locks else _("No lock is held.")


def _history_context(history: History) -> dict[str, Any]:
    zone = get_current_timezone()
    starts = [
        date_format(history.start_of_bar(n).astimezone(zone), "SHORT_DATETIME_FORMAT")
        for n in range(history.bar_at(history.end) + 1)
    ]
    return {
        "periods": [(key, label) for key, (_seconds, label) in PERIODS.items()],
        "history_start": to_datetime(history.start),
        "history_end": to_datetime(history.end),
        "troubles": [
            {
                "trouble": trouble,
                "first": to_datetime(trouble.totals.first),
                "last": to_datetime(trouble.totals.last),
                "chart": _chart(trouble, starts),
            }
            for trouble in history.troubles
        ],
    }


def _chart(trouble: Trouble, starts: list[str]) -> SafeString:
    """Draw the bars here, as a template is slow over a thousand of them."""
    highest = max((bar.harm for bar in trouble.bars.values()), default=0) or 1
    caption = _("From %(start)s: waited %(waited)s, failed %(failures)s")
    bars = []
    for number, start in enumerate(starts):
        if bar := trouble.bars.get(number):
            height = max(2, round(CHART_HEIGHT * bar.harm / highest))
            failures = bar.failures + bar.conflicts
            facts = {"start": start, "waited": brief(bar.waited), "failures": failures}
            colour = "distlock-bad" if bar.failures else ""
            bars.append(
                (colour, number, CHART_HEIGHT - height, height, caption % facts)
            )
    rect = (
        '<rect class="{}" x="{}" y="{}" width=".8" height="{}"><title>{}</title></rect>'
    )
    return format_html(
        '<svg viewBox="0 0 {} {}" preserveAspectRatio="none" aria-hidden="true">'
        "{}</svg>",
        len(starts),
        CHART_HEIGHT,
        format_html_join("", rect, bars),
    )
