"""The admin's pages for reservations and journals. Only "cancel" changes anything."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from django.contrib import admin, messages
from django.db import router, transaction
from django.db.models import BooleanField, ExpressionWrapper, Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse, QueryDict
from django.urls import reverse
from django.utils.formats import localize
from django.utils.html import format_html, format_html_join
from django.utils.text import capfirst
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from django_distlock.exceptions import ReservationEnded
from django_distlock.models import JournalEntry, Reservation
from django_distlock.models.counters import (
    all_counters,
    counter_databases,
    counter_named,
    counters_of,
)
from django_distlock.models.tables import Clock

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

#: The most rows that one reservation shows.
MAX_SHOWN = 10


def _row_names(label: str, object_ids: Iterable[str], using: str) -> dict[str, str]:
    """Return what to call some rows of a counter. A deleted one has only its key."""
    if "." not in label or (counter := counter_named(label)) is None:
        return {object_id: f"{label} {object_id}" for object_id in object_ids}
    kind = capfirst(counter.model._meta.verbose_name)
    names = {object_id: f"{kind} {object_id}" for object_id in object_ids}
    if counter.model.__str__ is Model.__str__:
        return names
    keys = []
    for object_id in names:
        with suppress(ValueError):  # A URL may say anything.
            keys.append(counter.pk.from_object_id(object_id))
    rows = counter.rows(using).filter(pk__in=keys)
    for field in counter.model._meta.concrete_fields:
        if field.is_relation:  # A row's name often comes from its owner.
            rows = rows.select_related(field.name)
    for row in rows:
        names[counter.pk.to_object_id(row.pk)] = str(row)
    return names


def _name_rows(records: Iterable[Any]) -> None:
    """Give each record the ``names`` of its rows, with one query for each counter."""
    wanted = defaultdict(set)
    for record in records:
        wanted[record.counter, record._state.db].update(_object_ids(record))
    names = {}
    for (label, using), object_ids in wanted.items():
        names[label] = _row_names(label, object_ids, using)
    for record in records:
        record.names = names[record.counter]


def _object_ids(record: Any) -> list[str]:
    if isinstance(record, JournalEntry):
        return [record.object_id]
    return list(json.loads(record.reserved))[:MAX_SHOWN]


def _database(request: HttpRequest) -> str:
    # A record's own page is told the list's filters in this parameter.
    filters = QueryDict(request.GET.get("_changelist_filters")) or request.GET
    if (using := filters.get("database")) in counter_databases():
        return str(using)
    return Reservation.objects.all().db


def _list_url(model_name: str, using: str, **filters: Any) -> str:
    if len(counter_databases()) > 1:
        filters["database"] = using
    url = reverse(f"admin:django_distlock_{model_name}_changelist")
    return f"{url}?{urlencode(filters)}"


class DatabaseFilter(admin.SimpleListFilter):
    """Shown if counters live in several databases. ``get_queryset()`` applies it."""

    title = _("database")
    parameter_name = "database"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        aliases = counter_databases()
        return [(alias, alias) for alias in aliases] if len(aliases) > 1 else []

    def choices(self, changelist: Any) -> Iterator[Any]:
        _all, *databases = super().choices(changelist)
        return iter(databases)

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset


class CounterFilter(admin.SimpleListFilter):
    title = _("column")
    parameter_name = "counter"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        choices = []
        for counter in model_admin.counters():
            model = capfirst(counter.model._meta.verbose_name)
            choices.append((counter.label, f"{model}: {counter.field.verbose_name}"))
        return choices

    def choices(self, changelist: Any) -> Iterator[Any]:
        # In another column, the chosen key would be another row's.
        labels = [None, *(label for label, _title in self.lookup_choices)]
        for label, choice in zip(labels, super().choices(changelist), strict=True):
            query = changelist.get_query_string({"counter": label}, remove=["row"])
            yield {**choice, "query_string": query}

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return queryset.filter(counter=self.value()) if self.value() else queryset


class RowFilter(admin.SimpleListFilter):
    """Shown once a link has chosen a row, so that the choice can be undone."""

    title = _("row")
    parameter_name = "row"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        if not (row := self.value()):
            return []
        label = request.GET.get("counter", "")
        return list(_row_names(label, [row], _database(request)).items())

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        if queryset.model is JournalEntry:
            return queryset.filter(object_id=self.value())
        return queryset.filter(reserved__contains=f"{json.dumps(self.value())}:")


class RecordAdmin(ModelAdmin):
    """A read-only list, newest first."""

    ordering = ("-id",)
    search_fields = ("key", "note")
    search_help_text = _("Search for a whole key, or for part of a note.")
    # Either would count a table that may have millions of rows, once more.
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER

    def counters(self) -> list[Any]:
        return all_counters()

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).using(_database(request))

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        page = super().get_changelist_instance(request)
        _name_rows(page.result_list)
        return page

    def get_object(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if record := super().get_object(request, *args, **kwargs):
            _name_rows([record])
        return record

    def get_search_results(
        self, request: HttpRequest, queryset: Any, search_term: str
    ) -> tuple[Any, bool]:
        if text := search_term.strip():  # Whole, since a key may have spaces in it.
            queryset = queryset.filter(Q(key=text) | Q(note__icontains=text))
        return queryset, False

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
        late = ExpressionWrapper(Q(expires__lte=Clock()), BooleanField())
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
    def what(self, reservation: Any) -> str:
        amounts = json.loads(reservation.reserved)
        counter = counter_named(reservation.counter)
        places = counter.places if counter else 0
        parts = []
        for row in _object_ids(reservation):
            amount = localize(Decimal(f"{Decimal(amounts[row]):.{places}f}"))
            facts = {"amount": amount, "row": reservation.names[row]}
            parts.append(_("%(amount)s of %(row)s") % facts)
        if len(amounts) > MAX_SHOWN:
            parts.append("…")
        return ", ".join(parts)

    def has_cancel_permission(self, request: Any) -> bool:
        return bool(request.user.has_perm("django_distlock.cancel_reservation"))

    @admin.action(description=_("Cancel selected reservations"), permissions=["cancel"])
    def cancel(self, request: HttpRequest, queryset: QuerySet[Reservation]) -> None:
        note = f"Cancelled by {request.user.get_username()}"
        count = 0
        for reservation in queryset.filter(state=Reservation.State.HELD):
            try:
                if reservation.cancel(note=note):
                    self.log_change(request, reservation, gettext("Cancelled."))
                    count += 1
            except ReservationEnded:
                problem = _("%(reservation)s has been confirmed meanwhile.")
                messages.warning(request, problem % {"reservation": reservation})
            except (LookupError, ValueError) as error:
                problem = _("%(reservation)s cannot be cancelled: %(reason)s")
                facts = {"reservation": reservation, "reason": error}
                messages.warning(request, problem % facts)
        done = ngettext(
            "Cancelled %(count)d reservation that was held.",
            "Cancelled %(count)d reservations that were held.",
            count,
        )
        level = messages.SUCCESS if count else messages.WARNING
        self.message_user(request, done % {"count": count}, level)


@admin.register(JournalEntry)
class JournalEntryAdmin(RecordAdmin):
    list_display = ("at", "row", "change", "value", "kind", "note", "made_by")
    list_filter = (DatabaseFilter, CounterFilter, RowFilter, "kind")
    # In the list, a long key would leave no room for the note.
    fields = readonly_fields = (*list_display, "key")

    def counters(self) -> list[Any]:
        return [counter for counter in all_counters() if counter.journal]

    @admin.display(description=_("row"))
    def row(self, entry: Any) -> Any:
        return entry.names[entry.object_id]

    @admin.display(description=_("amount"), ordering="amount")
    def change(self, entry: JournalEntry) -> str:
        sign = "+" if entry.amount > 0 else ""
        return f"{sign}{localize(entry.amount)}"

    @admin.display(description=_("reservation"))
    def made_by(self, entry: Any) -> str | None:
        if entry.reservation_id is None:
            return None
        url = _list_url("reservation", entry._state.db, id=entry.reservation_id)
        return format_html('<a href="{}">{}</a>', url, str(entry.reservation_id))


@admin.display(description=_("records"))
def counter_links(row: Model) -> str:
    """Link to a row's reservations and journal.

    Put it in the ``readonly_fields`` or the ``list_display`` of your ``ModelAdmin``.
    """
    if row._state.adding:
        return ""
    using = router.db_for_write(type(row), instance=row)
    counters = counters_of(type(row)).values()
    links = []
    for counter in counters:
        object_id = counter.pk.to_object_id(counter.pk.of(row))
        pages = {"reservation": _("Reservations")}
        if counter.journal:
            pages["journalentry"] = _("Journal")
        which = f" ({counter.field.verbose_name})" if len(counters) > 1 else ""
        for page, title in pages.items():
            url = _list_url(page, using, counter=counter.label, row=object_id)
            links.append((url, title, which))
    return format_html_join(" · ", '<a href="{}">{}{}</a>', links)
