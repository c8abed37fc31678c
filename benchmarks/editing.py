"""Forms and the admin's lists, beside the same pages for a model without a counter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from django.contrib import admin
from django.contrib.auth.models import User
from django.db import connection
from django.test import RequestFactory
from django.test.utils import CaptureQueriesContext

from benchmarks.harness import Action, Result, alone, compare, on
from benchmarks.models import PeerItem
from django_distlock.admin import VersionedAdminMixin
from django_distlock.models import Reservation
from tests.app.models import Item

COLUMNS = {
    "list_display": ["id", "name", "price", "stock"],
    "list_editable": ["name", "price", "stock"],
    "fields": ["name", "price", "stock"],
    "list_per_page": 1000,
}


def show(view: Any, *args: Any) -> None:
    request = RequestFactory().get("/")
    request.user = User(pk=1, is_superuser=True, is_staff=True)
    view(request, *args).render()


def queries(action: Action) -> str:
    with CaptureQueriesContext(connection) as captured:
        action()
    return f"{len(captured)} queries"


def admin_pages() -> Iterator[Result]:
    """The admin's pages on PostgreSQL, with a reservation on every row"""
    ours = type("Ours", (VersionedAdminMixin, admin.ModelAdmin), COLUMNS)
    plain = type("Plain", (admin.ModelAdmin,), COLUMNS)
    pages = [ours(Item, admin.site), plain(PeerItem, admin.site)]
    with on("postgresql"):
        for size in 20, 200:
            for model in Item, PeerItem:
                model.objects.all().delete()
                model.objects.bulk_create(model(pk=n + 1, stock=9) for n in range(size))
            held = [item.reserve_stock() for item in Item.objects.all()]
            mine, other = (partial(show, page.changelist_view) for page in pages)
            title = f"An editable list of {size} rows"
            result = compare(title, mine, "no counter", other)
            yield replace(result, note=queries(mine))
            records = admin.site.get_model_admin(Reservation)
            listing = partial(show, records.changelist_view)
            yield alone(
                f"{size} reservations, 100 to a page", listing, queries(listing)
            )
            if size == 20:
                mine, other = (partial(show, page.change_view, "1") for page in pages)
                result = compare("A change page", mine, "no counter", other)
                yield replace(result, note=queries(mine))
            for reservation in held:
                reservation.cancel()
        Item.objects.all().delete()
