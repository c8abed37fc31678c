"""Forms and the admin's lists, beside the same pages for a model without a counter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from django.contrib import admin
from django.contrib.auth.models import User
from django.db import connection
from django.forms import BaseModelFormSet, modelform_factory, modelformset_factory
from django.test import RequestFactory
from django.test.utils import CaptureQueriesContext

from benchmarks.harness import Action, Result, alone, compare, on
from benchmarks.models import PlainItem
from django_distlock.admin import VersionedAdminMixin
from django_distlock.forms import VersionedFormSetMixin
from django_distlock.models import Reservation
from tests.app.models import Item
from tests.models.pages import sent

COLUMNS: dict[str, Any] = {
    "list_display": ["id", "name", "price", "stock"],
    "list_editable": ["name", "price", "stock"],
    "fields": ["name", "price", "stock"],
    "list_per_page": 1000,
}
BaseFormSet: Any = type("BaseFormSet", (VersionedFormSetMixin, BaseModelFormSet), {})
FIELDS = ["name", "price", "stock"]
FORMS = {
    Item: modelform_factory(Item, fields=[*FIELDS, "version"]),
    PlainItem: modelform_factory(PlainItem, fields=FIELDS),
}
FORMSETS = {
    Item: modelformset_factory(Item, FORMS[Item], formset=BaseFormSet, extra=0),
    PlainItem: modelformset_factory(PlainItem, FORMS[PlainItem], extra=0),
}

admin.site.register(PlainItem, **COLUMNS)  # Before the URLs are read.


def show(view: Any, *args: Any) -> None:
    request = RequestFactory().get("/")
    request.user = User(pk=1, is_superuser=True, is_staff=True)
    view(request, *args).render()


def queries(action: Action) -> str:
    with CaptureQueriesContext(connection) as captured:
        action()
    return f"{len(captured)} queries"


def save(form_class: Any, **rows: Any) -> Action:
    """Return an action that sends a page back with a new price in its first row."""
    page = sent(form_class(**{name: read() for name, read in rows.items()}))
    price = next(name for name in page if name.endswith("price"))
    version = price.replace("price", "version")

    def action() -> None:
        page[price] = int(page[price]) + 1
        form_class(page, **{name: read() for name, read in rows.items()}).save()
        if version in page:
            page[version] = int(page[version]) + 1

    return action


def beside_plain(title: str, ours: Action, plain: Action) -> Result:
    return replace(compare(title, ours, "a plain model", plain), note=queries(ours))


def admin_pages() -> Iterator[Result]:
    """Forms and the admin's pages on PostgreSQL, with a reservation on every row"""
    ours = type("Ours", (VersionedAdminMixin, admin.ModelAdmin), COLUMNS)
    pages = [ours(Item, admin.site), admin.site.get_model_admin(PlainItem)]
    records = partial(show, admin.site.get_model_admin(Reservation).changelist_view)
    with on("postgresql"):
        for size in 20, 200:
            for model in Item, PlainItem:
                model.objects.bulk_create(
                    model(pk=n + 1, name="a", stock=9) for n in range(size)
                )
            held = [item.reserve_stock() for item in Item.objects.all()]
            if size == 20:
                edits = [
                    save(form, instance=model.objects.order_by("pk").first)
                    for model, form in FORMS.items()
                ]
                yield beside_plain("Saving a form", *edits)
                views = [partial(show, page.change_view, "1") for page in pages]
                yield beside_plain("A change page", *views)
            edits = [
                save(formset, queryset=model.objects.order_by("pk").all)
                for model, formset in FORMSETS.items()
            ]
            yield beside_plain(f"Saving a formset of {size} rows", *edits)
            views = [partial(show, page.changelist_view) for page in pages]
            yield beside_plain(f"An editable list of {size} rows", *views)
            title = f"A list of {size} reservations, 100 to a page"
            yield alone(title, records, queries(records))
            for reservation in held:
                reservation.cancel()
            Reservation.objects.all().delete()
            for model in Item, PlainItem:
                model.objects.all().delete()
