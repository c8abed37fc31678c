"""The admin's lists of reservations and journal entries."""

import html
import re

import pytest
from django.contrib.auth.models import Permission, User
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_distlock.admin import counter_links
from django_distlock.models import Reservation
from tests.app.counter_models import Bin, Purse, Ware

pytestmark = pytest.mark.usefixtures("database")

RESERVATIONS = "/admin/django_distlock/reservation/"
ENTRIES = "/admin/django_distlock/journalentry/"


def allow(client, *permissions):
    user, _ = User.objects.get_or_create(username="staff", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    client.force_login(user)


@pytest.fixture
def staff(database, client):
    allow(client, "view_reservation", "view_journalentry")
    return client


def links(page):
    return [html.unescape(url) for url in re.findall(r'href="([^"]*\?[^"]*)"', page)]


def listed(client, url, **query):
    return list(client.get(url, query or None).context["cl"].result_list)


def test_records_are_read_only_and_cancelled_only_with_permission(client):
    ware, other = Ware.objects.create(stock=9), Ware.objects.create(stock=9)
    held = ware.reserve_stock(2, key="cart 1", note="<b>Ann</b>")
    (sold := ware.reserve_stock(3)).confirm()
    late = other.reserve_stock(4)
    Reservation.objects.filter(pk=late.pk).update(expires=timezone.now())
    cancel = {"action": "cancel", "_selected_action": [held.pk, sold.pk, late.pk]}
    allow(client)
    assert [client.get(url).status_code for url in (RESERVATIONS, ENTRIES)] == [403] * 2

    allow(client, "view_reservation", "view_journalentry")
    page = client.get(RESERVATIONS).text
    assert f"2 of Ware {ware.pk}" in page
    assert "&lt;b&gt;Ann" in page
    assert "past its deadline" in page
    client.post(RESERVATIONS, cancel)
    assert ware.available_stock() == 4

    allow(client, "view_reservation", "cancel_reservation")
    assert "Cancelled 1 " in client.post(RESERVATIONS, cancel, follow=True).text
    assert ware.available_stock() == 6
    assert ware.stock_entries().last().note == "Cancelled by staff"

    User.objects.update(is_superuser=True)
    for url, pk in (RESERVATIONS, held.pk), (ENTRIES, ware.stock_entries()[0].pk):
        assert client.get(f"{url}{pk}/change/").status_code == 200
        for action in f"{pk}/change/", f"{pk}/delete/", "add/":
            assert client.post(url + action).status_code == 403


def test_a_row_with_any_kind_of_key_links_to_its_own_records(staff):
    rows = []
    for number in 1, 11:
        rows.append(Ware.objects.create(pk=number, stock=9))
        rows.append(Bin.objects.create(warehouse='é"a,b', number=number, stock=9))
        rows.append(Purse.objects.create(balance=9))
    for row in rows:
        reserve = getattr(row, "reserve_funds", None) or row.reserve_stock
        row.held = reserve(2)
    for row in rows:
        reservations, entries = links(counter_links(row))
        assert listed(staff, reservations) == [row.held]
        assert [entry.amount for entry in listed(staff, entries)] == [-2, 9]


@pytest.mark.stores("sqlite")
def test_every_link_of_a_filtered_list_works(staff):
    ware = Ware.objects.create(stock=9)
    ware.reserve_stock()
    Ware.objects.create(stock=9).reserve_stock()
    for url in links(counter_links(ware)):
        path = url.partition("?")[0]
        response = staff.get(url)
        for link in links(response.text):
            assert staff.get(path + link if link[0] == "?" else link).status_code == 200
        page = response.context["cl"]
        (by_column,) = (each for each in page.filter_specs if each.title == "column")
        assert next(by_column.choices(page))["query_string"] == "?"
        for counter in "", "x", "app.gone.stock", "app.purse.balance":
            assert staff.get(path, {"counter": counter, "row": "x"}).status_code < 400


def test_a_key_or_part_of_a_note_can_be_searched_for(staff):
    ware = Ware.objects.create(stock=9)
    held = ware.reserve_stock(key="cart 1", note="For Mrs Smith")
    ware.reserve_stock(key="cart 11", note="100%")
    for text in " cart 1 ", "mrs smi":
        assert listed(staff, RESERVATIONS, q=text) == [held]
        assert [each.key for each in listed(staff, ENTRIES, q=text)] == ["cart 1"]
    assert len(listed(staff, ENTRIES, q="%")) == 1
    assert len(listed(staff, ENTRIES, kind__exact="reserve")) == 2


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("url", [RESERVATIONS, ENTRIES])
def test_rows_are_shown_by_name_with_no_query_for_each(staff, monkeypatch, url):
    monkeypatch.setattr(Ware, "__str__", lambda ware: f"<Tea {ware.pk}>")
    counts = []
    for size in 2, 20:
        for _ in range(size):
            ware = Ware.objects.create(stock=9)
            ware.reserve_stock()
        with CaptureQueriesContext(connection) as queries:
            assert f"&lt;Tea {ware.pk}&gt;" in staff.get(url).text
        counts.append(len(queries))
    assert counts[0] == counts[1]
    Ware.objects.filter(pk=ware.pk).delete()
    assert f"Ware {ware.pk}" in staff.get(url).text
