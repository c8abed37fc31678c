"""The dashboard in the admin, and its page for forced release.

The page asks for itself again every two seconds, gets only ``live.html``, and
``dashboard.js`` merges that into what is there.

To add a column, add its ``<th>`` and ``<td>`` to the table's own template in
``templates/admin/django_distlock/``, such as ``locks.html``. A row there is one of the
dataclasses of ``operations/report.py``, which is where a new fact is gathered.
"""

from __future__ import annotations

import time
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlencode

from django.contrib import admin, messages
from django.contrib.admin.models import DELETION, LogEntry
from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import BadRequest, ImproperlyConfigured
from django.core.paginator import Paginator
from django.db import OperationalError, connections, router
from django.http import HttpResponse, HttpResponseRedirect, QueryDict
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.formats import date_format
from django.utils.html import format_html_join
from django.utils.timezone import localtime
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_distlock.conf import configured_backends
from django_distlock.exceptions import BackendUnavailable
from django_distlock.locks.arguments import clean_name
from django_distlock.operations import history_is_on
from django_distlock.operations.history import HOUR, WEEK, History, Trouble, to_datetime
from django_distlock.operations.listing import Search
from django_distlock.operations.release import Release, ReleaseOutcome
from django_distlock.operations.report import LockStatus, Report, gather
from django_distlock.utils import brief, logger, printable
from django_distlock.utils.background import in_background
from django_distlock.utils.keys import to_bytes, to_text

#: Carries the dashboard's filter to the release page and back, as in the admin's lists.
FILTERS = "_changelist_filters"
#: The history's periods, by their key in the URL: their seconds, and their label.
PERIODS = {
    "1h": (HOUR, gettext_lazy("1 hour")),
    "6h": (6 * HOUR, gettext_lazy("6 hours")),
    "1d": (24 * HOUR, gettext_lazy("1 day")),
    "7d": (WEEK, gettext_lazy("7 days")),
}
MAX_TEMPLATES = 20
JOBS_PER_PAGE = 20
CHART_HEIGHT = 24
#: How often an entry is offered to a database that is busy, with a second in between.
LOG_ATTEMPTS = 3600


class Pages:
    """The answer to one request, whose permissions ``LockAdmin`` has checked."""

    def __init__(self, model_admin: admin.ModelAdmin[Any], request: Any) -> None:
        self.admin = model_admin
        self.request = request

    def dashboard(self, extra_context: dict[str, Any]) -> HttpResponse:
        query = {key: value.strip() for key, value in self.request.GET.items()}
        search = Search(query.get("backend") or None, text=query.get("q", ""))
        show = query.get("show", "").lower()
        period = query.get("history", "").lower()
        if period not in PERIODS:
            period = "1h"
        seconds = PERIODS[period][0] if history_is_on() else None
        report = gather(history=seconds, search=search, limit=MAX_TEMPLATES)

        locks = report.locks_found_by(search)
        if show == "waiting":
            locks = [status for status in locks if status.waiters]
        elif show == "deadlocked":
            locks = [status for status in locks if status.deadlocked]
        page = Paginator(locks, self.admin.list_per_page).get_page(query.get("p"))
        all_jobs = Paginator(report.jobs_found_by(search), JOBS_PER_PAGE)
        jobs = all_jobs.get_page(query.get("jobs"))
        context = {
            "title": _("Locks"),
            "report": report,
            "search": search,
            "show": show,
            "period": period,
            "periods": PERIODS,
            "page": page,
            "lock_pages": page.paginator.get_elided_page_range(page.number),
            "rows": [(status, self._release_url(status)) for status in page],
            "why_empty": _why_empty(report, search.backend),
            "jobs": jobs,
            "job_pages": all_jobs.get_elided_page_range(jobs.number),
            **_figures(report),
        }
        if report.history:
            context |= _history_context(report.history)
        if self.request.headers.get("X-Distlock-Refresh"):
            return self._render("live.html", context | extra_context)
        return self._render("dashboard.html", context | extra_context)

    def release(self) -> HttpResponse:
        request = self.request
        try:
            # As hex, since a name can hold what a URL or a form cannot.
            name = clean_name(to_text(bytes.fromhex(request.GET.get("name", ""))))
        except ValueError:
            raise BadRequest("No such lock.") from None
        back = self._url("changelist")
        if filters := QueryDict(request.GET.get(FILTERS)).urlencode():
            back += f"?{filters}"
        try:
            release = Release(request.GET.get("backend", "default"), name)
            chosen = request.POST.getlist("holder")
            if release.holders and not chosen:
                return self._confirmation(release, back)
            outcome = release.carry_out(chosen, by=request.user.get_username())
            if outcome.released:
                self._announce(outcome)
            else:
                self._say(release.why_nothing_was_released(), messages.WARNING)
        except (BackendUnavailable, ImproperlyConfigured) as error:
            self._say(str(error), messages.ERROR)
        return HttpResponseRedirect(back)

    def _confirmation(self, release: Release, back: str) -> HttpResponse:
        context = {
            "title": _("Release this lock?"),
            "release": release,
            "holders": [(h, h.seconds_held(release.now)) for h in release.holders],
            "consequences": list(release.consequences()),
            "none_chosen": self.request.method == "POST",
            "back": back,
        }
        return self._render("release.html", context)

    def _announce(self, outcome: ReleaseOutcome) -> None:
        """Tell the operator what a release did, and write it to the admin's log."""
        kind = ContentType.objects.get_for_model(self.admin.model, False)
        entries = []
        for holder in outcome.released:
            facts = {"name": printable(holder.name), "holder": printable(holder.who)}
            message = _("Released “%(name)s” from %(holder)s.") % facts
            self._say(message, messages.SUCCESS)
            entry = LogEntry(
                user_id=self.request.user.pk,
                content_type=kind,
                object_id=holder.id,
                object_repr=facts["name"][:200],
                action_flag=DELETION,
                change_message=message,
            )
            entries.append(entry)
        for warning in outcome.warnings():
            self._say(warning, messages.WARNING)
        using = router.db_for_write(LogEntry)
        # SQLite has one writer at a time, and that may be the very holder. Inside a
        # transaction it is this request instead.
        busy = (using, 0) in outcome.still_open
        if not busy or connections[using].in_atomic_block:
            _log(entries, using)
        if entries:
            in_background(_log_when_free, entries, using)
            later = _("The log will get its entry as soon as the database is free.")
            self._say(later, messages.WARNING)

    def _say(self, text: str, level: int) -> None:
        self.admin.message_user(self.request, printable(text), level)

    def _url(self, name: str) -> str:
        site = self.admin.admin_site
        return reverse(f"admin:django_distlock_lock_{name}", current_app=site.name)

    def _release_url(self, status: LockStatus) -> str:
        query = {"backend": status.backend, "name": to_bytes(status.name).hex()}
        if self.request.GET:
            query[FILTERS] = self.request.GET.urlencode()
        return f"{self._url('release')}?{urlencode(query)}"

    def _render(self, template: str, context: dict[str, Any]) -> HttpResponse:
        site = self.admin.admin_site
        self.request.current_app = site.name
        context = site.each_context(self.request) | {"opts": self.admin.opts} | context
        template = f"admin/django_distlock/{template}"
        return TemplateResponse(self.request, template, context)


def _log(entries: list[LogEntry], using: str) -> None:
    """Save the entries, and leave in the list those that the database refused."""
    with suppress(OperationalError):
        while entries:
            entries[0].save(using=using)
            del entries[0]


def _log_when_free(entries: list[LogEntry], using: str) -> None:
    for _attempt in range(LOG_ATTEMPTS):
        with closing(connections[using]):
            _log(entries, using)
        if not entries:
            return
        time.sleep(1)
    logger.warning("A forced release was not written to the admin's log.")


def _figures(report: Report) -> dict[str, float]:
    return {
        "held": sum(bool(status.holders) for status in report.locks),
        "waiting": sum(len(status.waiters) for status in report.locks),
        "down": sum(not status.ok for status in report.backends),
        "overdue": sum(job.overdue for job in report.jobs),
        "longest_hold": max((status.held for status in report.locks), default=0),
        "longest_queue": max((len(s.waiters) for s in report.locks), default=0),
    }


def _why_empty(report: Report, backend: str | None) -> str:
    """Say why no lock is listed, which may be that nobody could tell."""
    down = [status.alias for status in report.backends if not status.ok]
    if backend and backend not in configured_backends():
        return _("There is no backend “%s”.") % printable(backend)
    if backend in down:
        return _("Backend “%s” is down, so its locks are unknown.") % backend
    if down and not backend:
        return _("Nothing to show, but a backend is down, and its locks are unknown.")
    return _("No lock matches.") if report.locks else _("No lock is held.")


def _history_context(history: History) -> dict[str, Any]:
    time_only = history.end - history.start < 12 * HOUR
    style = "TIME_FORMAT" if time_only else "SHORT_DATETIME_FORMAT"
    starts = [
        date_format(localtime(history.start_of_bar(number)), style)
        for number in range(history.bar_at(history.end) + 1)
    ]
    return {
        "history_end": to_datetime(history.end),
        "bar_starts": starts,
        "chart_height": CHART_HEIGHT,
        "troubles": [
            {
                "trouble": trouble,
                "first": to_datetime(trouble.totals.first),
                "last": to_datetime(trouble.totals.last),
                **_chart(trouble, starts),
            }
            for trouble in history.troubles
        ],
    }


def _chart(trouble: Trouble, starts: list[str]) -> dict[str, str]:
    """Draw the bars and list them, since a template is slow over a thousand."""
    highest = max((bar.harm for bar in trouble.bars.values()), default=0) or 1
    caption = _("%(start)s: waited %(waited)s, failed %(failures)s")
    bars = []
    for number, start in enumerate(starts):
        if bar := trouble.bars.get(number):
            height = max(2, round(CHART_HEIGHT * bar.harm / highest))
            failures = bar.failures + bar.conflicts
            facts = {"start": start, "waited": brief(bar.waited), "failures": failures}
            colour = "distlock-bad" if bar.failures else ""
            top = CHART_HEIGHT - height
            bars.append((colour, number, top, height, caption % facts))
    rect = (
        '<rect class="{}" x="{}" y="{}" width=".8" height="{}"><title>{}</title></rect>'
    )
    return {
        "bars": format_html_join("", rect, bars),
        "times": format_html_join("", '<li data-key="{1}">{4}</li>', reversed(bars)),
    }
