"""The admin's pages for reservations and journals. Only "cancel" changes anything."""

from __future__ import annotations

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from django.contrib import admin, messages
from django.db import router, transaction
from django.db.models import BooleanField, ExpressionWrapper, Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse, QueryDict
from django.urls import reverse
from django.utils.html import format_html_join
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from django_distlock.exceptions import ReservationEnded
from django_distlock.models import JournalEntry, Reservation
from django_distlock.models.counters.column import (
    STATEMENT_TIME,
    CounterColumn,
    all_counters,
    counter_databases,
    counter_named,
)
from django_distlock.models.counters.ledger import MAX_NAMED

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin


def _title(counter: CounterColumn) -> str:
    return f"{capfirst(counter.model._meta.verbose_name)} {counter.field.verbose_name}"


def _row_name(label: str, object_id: str) -> str:
    counter = counter_named(label)
    name = capfirst(counter.model._meta.verbose_name) if counter else label
    return f"{name} {object_id}"


class DatabaseFilter(admin.SimpleListFilter):
    """Shown if counters live in several databases. ``get_queryset()`` applies it."""

    title, parameter_name = _("database"), "database"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        aliases = counter_databases()
        return [(alias, alias) for alias in aliases] if len(aliases) > 1 else []

    def choices(self, changelist: Any) -> Iterator[Any]:
        _all, *databases = super().choices(changelist)
        return iter(databases)

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset


class CounterFilter(admin.SimpleListFilter):
    title, parameter_name = _("column"), "counter"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(each.label, _title(each)) for each in model_admin.counters()]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(counter=self.value()) if self.value() else queryset


class RowFilter(admin.SimpleListFilter):
    """Shown once a link has chosen a row, so that the choice can be undone."""

    title, parameter_name = _("row"), "row"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        row = self.value()
        return [(row, _row_name(request.GET.get("counter", ""), row))] if row else []

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        if queryset.model is JournalEntry:
            return queryset.filter(object_id=self.value())
        return queryset.filter(reserved__contains=f"{json.dumps(self.value())}:")


class RecordAdmin(ModelAdmin):
    """A read-only list, newest first."""

    ordering = ("-id",)
    search_fields = ("key__exact",)
    search_help_text = _("Search for a whole key.")
    # Either would count a table that may have millions of rows, once more.
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER

    def counters(self) -> list[CounterColumn]:
        return all_counters()

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        # A record's own page is told the list's filters in this parameter.
        filters = QueryDict(request.GET.get("_changelist_filters")) or request.GET
        using = filters.get("database")
        if using not in counter_databases():
            using = Reservation.objects.all().db
        return super().get_queryset(request).using(using)

    def get_search_results(
        self, request: HttpRequest, queryset: Any, search_term: str
    ) -> tuple[Any, bool]:
        key = search_term.strip()  # Whole, since a key may have spaces in it.
        return queryset.filter(key=key) if key else queryset, False

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        """Stay out of the index in a project that has no use for the page."""
        return super().get_model_perms(request) if self.counters() else {}

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


@admin.register(Reservation)
class ReservationAdmin(RecordAdmin):
    list_display = ("id", "status", "what", "key", "note", "created", "expires")
    list_filter = (DatabaseFilter, "state", CounterFilter, RowFilter)
    fields = readonly_fields = list_display[1:]
    actions = ("cancel",)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        late = ExpressionWrapper(Q(expires__lte=STATEMENT_TIME), BooleanField())
        return super().get_queryset(request).annotate(late=late)

    # One transaction for many cancellations would lock their rows in any order.
    @transaction.non_atomic_requests
    def changelist_view(
        self, request: HttpRequest, extra_context: Any = None
    ) -> HttpResponse:
        return super().changelist_view(request, extra_context)

    @admin.display(description=_("state"), ordering="state")
    def status(self, reservation: Any) -> Any:
        if reservation.state == Reservation.State.HELD and reservation.late:
            return _("held, past its deadline")
        return reservation.get_state_display()

    @admin.display(description=_("reserved"))
    def what(self, reservation: Reservation) -> str:
        amounts = list(json.loads(reservation.reserved).items())
        counter = counter_named(reservation.counter)
        places = counter.places if counter else 0
        parts = [
            f"{Decimal(amount):.{places}f} of {_row_name(reservation.counter, row)}"
            for row, amount in amounts[:MAX_NAMED]
        ]
        return ", ".join(parts) + (", …" if len(amounts) > MAX_NAMED else "")

    def has_cancel_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_distlock.cancel_reservation"))

    @admin.action(description=_("Cancel selected reservations"), permissions=["cancel"])
    def cancel(self, request: HttpRequest, queryset: QuerySet[Reservation]) -> None:
        count, note = 0, f"Cancelled by {request.user.get_username()}"
        for reservation in queryset.filter(state=Reservation.State.HELD):
            try:
                reservation.cancel(note=note)
            except (LookupError, ReservationEnded, ValueError) as error:
                self.message_user(request, str(error), messages.WARNING)
            else:
                self.log_change(request, reservation, "Cancelled.")
                count += 1
        done = ngettext(
            "Cancelled %(count)d reservation that was held.",
            "Cancelled %(count)d reservations that were held.",
            count,
        )
        level = messages.SUCCESS if count else messages.WARNING
        self.message_user(request, done % {"count": count}, level)


@admin.register(JournalEntry)
class JournalEntryAdmin(RecordAdmin):
    list_display = ("at", "row", "change", "value", "key", "note")
    list_filter = (DatabaseFilter, CounterFilter, RowFilter)
    fields = readonly_fields = list_display

    def counters(self) -> list[CounterColumn]:
        return [counter for counter in all_counters() if counter.journal]

    @admin.display(description=_("row"))
    def row(self, entry: JournalEntry) -> str:
        return _row_name(entry.counter, entry.object_id)

    @admin.display(description=_("amount"), ordering="amount")
    def change(self, entry: JournalEntry) -> str:
        return f"{Decimal(entry.amount):+f}"


@admin.display(description=_("records"))
def counter_links(row: Model) -> str:
    """Link to a row's reservations and journal.

    Put it in the ``readonly_fields`` or the ``list_display`` of your ``ModelAdmin``.
    """
    counters = [each for each in all_counters() if isinstance(row, each.model)]
    links = []
    for counter in () if row._state.adding else counters:
        query = {
            "counter": counter.label,
            "row": counter.pk.to_object_id(counter.pk.of(row)),
        }
        if len(counter_databases()) > 1:
            query["database"] = router.db_for_write(type(row), instance=row)
        pages = {"reservation": _("Reservations")}
        if counter.journal:
            pages["journalentry"] = _("Journal")
        which = f" ({counter.field.verbose_name})" if len(counters) > 1 else ""
        for page, title in pages.items():
            url = reverse(f"admin:django_distlock_{page}_changelist")
            links.append((url, urlencode(query), title, which))
    return format_html_join(" · ", '<a href="{}?{}">{}{}</a>', links)
