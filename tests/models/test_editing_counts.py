"""Forms and the admin show what is on hand, set it, and add to it exactly once."""

import pickle
from decimal import Decimal

import pytest
from django import forms
from django.contrib.auth.models import Permission, User
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.forms import modelform_factory, modelformset_factory
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone
from django.utils.html import escape
from hypothesis import given, settings
from hypothesis import strategies as st

from django_distlock import VersionConflict
from django_distlock.forms import VersionedFormSetMixin
from django_distlock.models import Reservation
from tests.app.counter_models import Bin, Purse, StockRecord, Ware
from tests.app.models import Item, Shelf
from tests.models.pages import sent
from tests.support.locks import in_thread

pytestmark = pytest.mark.usefixtures("database")
on_sqlite = pytest.mark.stores("sqlite")

ItemForm = modelform_factory(Item, fields=["name", "stock", "version"])
BareForm = modelform_factory(Item, fields=["name", "stock"])
ItemFormSet = modelformset_factory(Item, BareForm, extra=0)
#: A page of the admin, and the prefix of its first item's inputs.
ADMIN = {
    "change": ("/admin/app/item/{item.pk}/change/", ""),
    "list": ("/admin/app/item/", "form-0-"),
    "inline": ("/admin/app/shelf/{item.shelf_id}/change/", "item_set-0-"),
}


@pytest.fixture
def item(database):
    shelf = Shelf.objects.create(name="A")
    return Item.objects.create(name="Tea", stock=10, shelf=shelf)


@pytest.fixture
def admin_client(database, client):
    client.force_login(User.objects.create_superuser("ann"))
    return client


class Editor:
    """Opens a page that edits the item. ``save()`` returns None, or the next page."""

    def __init__(self, kind, item, client):
        self.kind, self.client = kind, client
        url, self.prefix = ADMIN.get(kind, ("", "form-0-" * (kind == "formset")))
        self.url = url.format(item=item)

    def form(self, *data):
        if self.kind == "formset":
            return ItemFormSet(*data)
        form_class = ItemForm if self.kind == "form" else BareForm
        return form_class(*data, instance=Item.objects.get())

    def open(self):
        return self.client.get(self.url).text if self.url else str(self.form())

    def value(self, page, name="stock"):
        return sent(page).get(self.prefix + name)

    def save(self, page, **typed):
        data = sent(page) | {"_save": ""}
        data |= {self.prefix + n.replace("_", "-"): text for n, text in typed.items()}
        if self.url:
            response = self.client.post(self.url, data)
            assert response.status_code in (200, 302)
            return response.text if response.status_code == 200 else None
        if not (form := self.form(data)).is_valid():
            return str(form)
        form.save()
        return None


@pytest.fixture(params=["form", "bare form", "formset", *ADMIN])
def editor(request, item, admin_client):
    return Editor(request.param, item, admin_client)


def levels(row):
    return row.available_stock(), row.reserved_stock()


def expire(reservation):
    Reservation.objects.filter(pk=reservation.pk).update(expires=timezone.now())


def test_a_stocktaking_counts_what_is_reserved(editor, item):
    held = item.reserve_stock(4)
    expire(item.reserve_stock(1))
    page = editor.open()
    assert "10 on hand, 4 reserved, 6 available" in page
    assert "Set on hand" in page
    assert "Add or remove" in page
    assert editor.value(page) == "10"
    item.reserve_stock(2)  # What is on hand has not moved.
    assert editor.save(page, stock="12") is None
    assert levels(item) == (6, 6)
    held.cancel()
    assert levels(item) == (10, 2)


@on_sqlite
def test_what_has_expired_is_shown_as_available_and_left_alone(editor, item):
    expire(item.reserve_stock(10))
    page = editor.open()
    assert "10 on hand, 0 reserved, 10 available" in page
    assert editor.save(page, name="Mine") is None
    assert levels(item) == (10, 0)
    assert editor.save(editor.open(), stock="0") is None
    Reservation.objects.sweep()
    assert levels(item) == (0, 0)


def test_cancelling_is_offered_only_when_too_much_is_reserved(editor, item):
    item.reserve_stock(3)
    newest = item.reserve_stock(4)
    page = editor.open()
    assert "stock-cancel" not in page
    page = editor.save(page, stock="5", name="Mine")
    assert "too little for the 7 reserved" in page
    assert "stock-cancel" in page
    assert (editor.value(page), levels(item)) == ("5", (3, 7))
    assert editor.save(page, stock_cancel="on") is None
    newest.refresh_from_db()
    assert (newest.state, levels(item)) == ("cancelled", (2, 3))
    assert Item.objects.get().name == "Mine"


@on_sqlite
@pytest.mark.parametrize("instead", [{}, {"stock_adjust": "10"}])
def test_after_a_sale_the_second_save_sets_or_adds(editor, item, instead):
    sold = item.reserve_stock(1)
    item.reserve_stock(2)
    page = editor.open()
    sold.confirm()
    page = editor.save(page, stock="20")
    assert "has become 9 meanwhile" in page
    if instead:
        item.take_stock()
    assert editor.save(page, **instead) is None
    assert sum(levels(item)) == (18 if instead else 20)


def test_an_amount_that_is_sent_again_is_added_once(editor, item):
    item.reserve_stock()
    page = editor.open()
    for _ in range(3):
        assert editor.save(page, stock_adjust="+10", name="Mine") is None
    assert levels(item) == (19, 1)
    assert editor.save(editor.open(), stock_adjust="+10") is None
    assert levels(item) == (29, 1)


@on_sqlite
def test_an_old_page_adds_another_amount_only_after_saying_so(editor, item):
    item.reserve_stock()
    page = editor.open()
    editor.save(page, stock_adjust="10")
    page = editor.save(page, stock_adjust="-3")
    assert "saved before, with another amount" in page
    assert editor.save(page) is None
    assert levels(item) == (16, 1)


@on_sqlite
def test_a_resend_that_meets_a_conflict_does_not_offer_its_amount_again(item):
    editor = Editor("form", item, None)
    item.reserve_stock()
    page = editor.open()
    editor.save(page, stock_adjust="10")
    Item.objects.update(name="Theirs")
    page = editor.save(page, stock_adjust="10", name="Mine")
    assert (editor.value(page), editor.value(page, "stock-adjust")) == ("20", "")
    assert editor.save(page, stock_adjust="1") is None
    assert levels(item) == (20, 1)


@on_sqlite
def test_a_form_that_is_shown_again_after_its_save_has_a_new_key(item):
    item.reserve_stock()
    page = sent(BareForm(instance=item))
    for _ in range(2):
        form = BareForm(page | {"stock-adjust": "10"}, instance=Item.objects.get())
        form.save()
        page = sent(form)
    assert levels(item) == (29, 1)


@pytest.mark.parametrize("kind", ADMIN)
def test_clicks_that_overlap_save_the_page_once(item, admin_client, kind):
    editor = Editor(kind, item, admin_client)
    page = editor.open()
    if kind == "inline":
        page += '<input name="item_set-1-name" value="New">'

    def click():
        client = Client()
        client.cookies["sessionid"] = admin_client.cookies["sessionid"].value
        return Editor(kind, item, client).save(page, stock_adjust="10")

    clicks = [in_thread(click) for _ in range(3)]
    assert [each.result(60) for each in clicks] == [None] * 3
    assert levels(item) == (20, 0)
    assert Item.objects.count() == 1 + (kind == "inline")


@on_sqlite
def test_a_page_with_another_file_is_not_taken_for_a_double_click(item, admin_client):
    url = f"/admin/app/item/{item.pk}/change/"
    page = sent(admin_client.get(url).text)

    def is_taken_for_a_repeat(name):
        upload = {"picture": SimpleUploadedFile(name, b"x")}
        return (
            "already saved" in admin_client.post(url, page | upload, follow=True).text
        )

    assert list(map(is_taken_for_a_repeat, "aab")) == [False, True, False]


@on_sqlite
def test_a_page_with_no_key_is_never_taken_for_a_double_click(admin_client):
    for _ in range(2):
        admin_client.post("/admin/app/ware/add/", {"stock": 5})
    assert Ware.objects.count() == 2


@on_sqlite
def test_a_page_that_was_refused_can_be_sent_again(item, admin_client):
    editor = Editor("change", item, admin_client)
    page = editor.open()
    assert "At most 10" in editor.save(page, stock_adjust="-11")
    item.add_stock(1)
    assert editor.save(page, stock_adjust="-11") is None
    assert levels(item) == (0, 0)


@on_sqlite
@pytest.mark.parametrize("kind", ["form", *ADMIN])
def test_a_conflict_mentions_the_stock_and_shows_it_afresh(item, admin_client, kind):
    editor = Editor(kind, item, admin_client)
    page = editor.open()
    item.take_stock(3)
    Item.objects.update(name="Theirs")
    page = editor.save(page, name="Mine")
    assert "Stock is now “7”" in page
    assert editor.value(page) == "7"
    assert editor.save(page) is None
    assert levels(item) == (7, 0)


@pytest.mark.parametrize("reserved_before", [False, True])
def test_a_sale_between_validation_and_saving_is_not_undone(item, reserved_before):
    if reserved_before:
        item.reserve_stock()
    page = sent(BareForm(instance=item)) | {"stock": "12", "name": "Mine"}
    form = BareForm(page, instance=Item.objects.get())
    row = pickle.loads(pickle.dumps(form.save(commit=False)))
    item.reserve_stock(2).confirm()
    with pytest.raises(VersionConflict):
        row.save()
    assert (Item.objects.get().name, sum(levels(item))) == ("Tea", 8)


@on_sqlite
def test_what_was_sent_comes_back_as_text(editor, item):
    item.reserve_stock()
    typed = '"><b>'
    page = editor.open().replace('value="10 ', f'value="10 {escape(typed)}')
    page = editor.save(page, stock_adjust=typed)
    assert typed not in page
    assert editor.value(page, "stock-adjust") == typed


@on_sqlite
def test_a_row_of_a_list_sends_five_inputs_besides_its_columns(item, admin_client):
    """With one more, a hundred rows of four columns would pass Django's limit."""
    page = sent(Editor("list", item, admin_client).open())
    assert sum("form-0-" in name for name in page) == 5 + 3


@on_sqlite
def test_a_disabled_count_is_shown_and_never_stored(item):
    item.reserve_stock(4)
    form = BareForm({"name": "Mine", "stock-adjust": "5"}, instance=item)
    form.fields["stock"].disabled = True
    assert sent(form)["stock"] == "10"
    form.save()
    assert levels(item) == (6, 4)


def test_floors_money_nulls_and_composite_keys():
    def edit(row, name, **typed):
        form_class = modelform_factory(type(row), fields=[name])
        page = str(form_class(instance=row))
        form = form_class(sent(page) | typed, instance=type(row).objects.get())
        return page, form.errors or form.save()

    purse = Purse.objects.create(balance="0.30", credit_limit=5)
    purse.reserve_funds("0.10")
    page, _ = edit(purse, "balance", balance="-1.10")
    assert "0.30 on hand, 0.10 reserved, 5.20 available" in page
    assert purse.available_balance() == Decimal("3.80")
    _, errors = edit(purse, "balance", **{"balance": "-6", "balance-cancel": "on"})
    assert "below its limit" in errors["balance"][0]
    held = Bin.objects.create(warehouse="a,b", number=1, stock=5)
    held.reserve_stock(2)
    edit(held, "stock", stock="7")
    assert levels(held) == (5, 2)
    record = StockRecord.objects.create(sku="a")
    page, _ = edit(record, "on_hand", on_hand="3")
    assert (sent(page)["on_hand"], record.available_stock()) == ("", 3)


@on_sqlite
def test_no_order_of_edits_and_sales_loses_or_invents_a_unit(item):
    steps = st.sampled_from(
        ["open", "set", "add", "resend", "reserve", "sell", "expire"]
    )
    editor = Editor("bare form", item, None)

    @settings(max_examples=12)
    @given(st.lists(st.tuples(steps, st.integers(1, 12)), min_size=4, max_size=10))
    def check(plan):
        item.set_stock(0, cancel=True)
        item.add_stock(on_hand := 10)
        held = [item.reserve_stock()]
        page = editor.open()
        shown, added = on_hand, None
        for step, number in plan:
            if step == "open":
                page = editor.open()
                shown, added = on_hand, None
            elif step == "set" and number != shown:
                if editor.save(page, stock=number) is None:
                    assert on_hand in (shown, number)
                    on_hand = number
            elif step in ("add", "resend") and "stock-adjust" in page:
                assert editor.save(page, stock_adjust=added or number) is None
                on_hand += 0 if added else number
                added = added or number
            elif step == "reserve" and item.available_stock():
                held.append(item.reserve_stock())
            elif step == "sell" and held:
                on_hand -= held.pop().confirm()
            elif step == "expire" and held:
                expire(held.pop())
            assert sum(levels(item)) == on_hand

    check()


@on_sqlite
@pytest.mark.parametrize("kind", ADMIN)
def test_staff_who_may_only_look_see_what_is_on_hand(item, client, kind):
    user = User.objects.create(username="bob", is_staff=True)
    views = Permission.objects.filter(codename__in=["view_item", "view_shelf"])
    user.user_permissions.set(views)
    client.force_login(user)
    expire(item.reserve_stock(10))
    assert "10 on hand, 0 reserved, 10 available" in Editor(kind, item, client).open()


@on_sqlite
def test_an_entry_made_in_the_admin_says_who_made_it(admin_client):
    admin_client.post("/admin/app/ware/add/", {"stock": 5})
    ware = Ware.objects.get()
    url = f"/admin/app/ware/{ware.pk}/change/"
    for typed in {"stock": 6}, {"stock-adjust": 2}, {"stock": 9}:
        admin_client.post(url, sent(admin_client.get(url).text) | typed)
        ware.reserve_stock(note="Cart")
    entries = ware.stock_entries().exclude(note="Cart")
    assert list(entries.values_list("kind", "note")) == [
        ("open", "Opening value by ann"),
        ("edit", "Edited by ann"),
        ("add", "Adjusted by ann"),
        ("set", "Counted by ann"),
    ]
    assert "9 on hand, 3 reserved" in admin_client.get("/admin/app/ware/").text


@on_sqlite
@pytest.mark.parametrize("kind", ["list", "inline", "formset"])
def test_ten_times_the_rows_take_no_more_queries(item, admin_client, kind):
    class Base(VersionedFormSetMixin, forms.BaseModelFormSet):
        pass

    formset = modelformset_factory(Item, ItemForm, formset=Base)

    def show():
        editor = Editor(kind, item, admin_client)
        return editor.open() if editor.url else str(formset())

    show()
    counts = []
    for size in 2, 27:
        for _ in range(size):
            Item.objects.create(stock=5, shelf=item.shelf).reserve_stock()
        with CaptureQueriesContext(connection) as queries:
            show()
        counts.append(len(queries))
    assert counts[0] == counts[1]
