"""Forms and the admin compare with what the editor saw, and store what she changed."""

import re
from datetime import datetime, timezone
from decimal import Decimal
from unittest import mock

import pytest
from django import forms
from django.contrib.auth.models import User
from django.db.models.signals import pre_save
from django.forms import modelform_factory

from tests.app.admin import ItemAdmin
from tests.app.models import Account, Item, Poster, Shelf, Tag
from tests.models.pages import sent as inputs

pytestmark = pytest.mark.usefixtures("database")

ItemForm = modelform_factory(Item, fields=["name", "price", "stock", "version"])


@pytest.fixture
def item():
    return Item.objects.create(
        name="Tea", stock=5, shelf=Shelf.objects.create(name="A")
    )


@pytest.fixture
def admin_client(database, client):
    client.force_login(User.objects.create_superuser("admin"))
    return client


def submit(page, **typed):
    return ItemForm(inputs(page) | typed, instance=Item.objects.get())


def test_a_form_says_what_changed_keeps_what_was_typed_and_can_be_sent_again(item):
    page = str(ItemForm(instance=item))
    Item.objects.update(price=7)
    form = submit(page, name="<Mine>")
    assert not form.is_valid()
    assert "Someone else changed this item" in form.non_field_errors()[0]
    assert list(form.non_field_errors())[1:] == ["Price is now “7”."]
    submit(form).save()
    assert Item.objects.get().name == "<Mine>"


@pytest.mark.parametrize("version", ["", "x", "9" * 30, "-1"])
@pytest.mark.stores("sqlite")
def test_a_form_without_a_true_version_is_refused(item, version):
    assert submit(ItemForm(instance=item), version=version).non_field_errors()


@pytest.mark.stores("sqlite")
def test_a_new_row_needs_no_version():
    assert ItemForm({"name": "a", "price": 1, "stock": 2}).save().version == 1


def test_a_sale_neither_blocks_an_edit_nor_is_undone_by_it(item):
    page = str(ItemForm(instance=item))
    item.take_stock()
    row = submit(page, name="Green tea").save()
    row.refresh_from_db()
    assert (row.name, row.stock) == ("Green tea", 4)


def test_a_typed_count_is_stored_only_if_the_editor_knew_the_old_one():
    account = Account.objects.create(balance=5)
    form_class = modelform_factory(Account, fields=["balance"])
    page = inputs(form_class(instance=account))
    account.withdraw(1)
    assert form_class({"balance": "5"}, instance=Account.objects.get()).errors
    form = form_class(page | {"balance": "9"}, instance=Account.objects.get())
    assert "has become 4.00" in form.errors["balance"][0]
    form_class(inputs(form), instance=Account.objects.get()).save()
    assert Account.objects.get().balance == 9


@pytest.mark.stores("sqlite")
def test_a_customised_count_field_does_not_put_an_old_count_back(item):
    class Declared(ItemForm):
        stock = forms.IntegerField()

    chosen = modelform_factory(
        Item, ItemForm, field_classes={"stock": forms.IntegerField}
    )
    pages = [inputs(form(instance=item)) for form in (Declared, chosen)]
    item.take_stock()
    typed = Declared(pages[0] | {"stock": 9}, instance=Item.objects.get())
    assert "CountFieldMixin" in str(typed.errors)
    left_alone = Declared(pages[0], instance=Item.objects.get())
    assert left_alone.is_valid()
    assert left_alone.instance.stock == 4
    assert chosen(pages[1], instance=Item.objects.get()).save().stock == 4


@pytest.mark.stores("sqlite")
def test_a_row_from_before_the_version_field_can_be_edited_after_a_refusal(item):
    Item.objects.update(version=0)
    submit(submit(ItemForm(instance=item), version="")).save()


def test_an_admin_action_that_conflicts_is_undone_whole(admin_client, item):
    stale = Item.objects.create(name="Stale")
    Item.objects.filter(pk=stale.pk).update(price=1)
    selected = {"action": "delete_selected", "post": "yes", "_selected_action": item.pk}

    def action(*args):
        item.delete()
        stale.save()

    with mock.patch.object(ItemAdmin, "delete_queryset", action):
        assert admin_client.post("/admin/app/item/", selected).status_code == 302
    assert Item.objects.count() == 2


PAGES = {
    "change": ("/admin/app/item/{item.pk}/change/", "name"),
    "list": ("/admin/app/item/", "form-0-name"),
    "inline": ("/admin/app/shelf/{item.shelf_id}/change/", "item_set-0-name"),
}


@pytest.fixture(params=PAGES)
def edit(request, admin_client, item):
    """Open a page, and return a function that sends it with a new name."""
    url, field = PAGES[request.param]
    url = url.format(item=item)
    page = inputs(admin_client.get(url).text)

    def send(keep=lambda name: True):
        data = {name: value for name, value in page.items() if keep(name)}
        response = admin_client.post(url, data | {field: "Mine", "_save": ""})
        if response.status_code == 200:
            page.update(inputs(response.text))
            assert page[field] == "Mine"
        return response

    return send


def test_the_admin_shows_a_conflict_and_then_lets_the_editor_decide(edit):
    Item.objects.update(name="Theirs")
    assert "Name is now “Theirs”" in edit().text
    assert Item.objects.get().name == "Theirs"
    assert edit().status_code == 302
    assert Item.objects.get().name == "Mine"


def test_the_admin_leaves_a_sale_alone(edit, item):
    item.take_stock()
    assert edit().status_code == 302
    assert Item.objects.values_list("name", "stock").get() == ("Mine", 4)


@pytest.mark.stores("sqlite")
def test_the_admin_refuses_an_edit_with_no_version(edit):
    assert "which version" in edit(keep=lambda name: "version" not in name).text
    assert Item.objects.get().name == "Tea"


def test_a_conflict_after_validation_is_no_server_error(edit):
    def overtake(**kwargs):
        Item.objects.update(price=1)

    pre_save.connect(overtake, Item)
    try:
        assert edit().status_code == 302
    finally:
        pre_save.disconnect(overtake, Item)
    assert Item.objects.get().name == "Tea"


def test_an_inline_does_not_delete_a_row_that_changed(admin_client, item):
    url = f"/admin/app/shelf/{item.shelf_id}/change/"
    page = inputs(admin_client.get(url).text)
    item.save()
    response = admin_client.post(url, page | {"item_set-0-DELETE": "on"}, follow=True)
    assert "Someone else changed" in response.text
    assert Item.objects.exists()


LIST = "/admin/app/item/"


def save(client, url, page, **typed):
    """Send a page, and return the one that comes back; None if it was stored."""
    typed = {name.replace("__", "-"): value for name, value in typed.items()}
    response = client.post(url, inputs(page) | typed | {"_save": ""})
    assert response.status_code in (200, 302)
    return response.text if response.status_code == 200 else None


def prices():
    return dict(Item.objects.values_list("name", "price"))


def test_a_second_save_keeps_what_the_other_editor_changed(item):
    page = str(ItemForm(instance=item))
    Item.objects.update(name="Theirs")
    form = submit(page, price="13")
    assert not form.is_valid()
    submit(form).save()
    assert prices() == {"Theirs": 13}


def test_fields_of_every_kind_are_told_to_be_untouched(admin_client, item):
    def values(n):
        return {
            "shelf": Shelf.objects.create(),
            "text": f" line\nnumber {n} ",
            "data": {"b": [n], "a": None},
            "shown": n == 1,
            "price": Decimal(n),
            "until": datetime(2030, 1, n, 1, 2, 3, 456, timezone.utc),
        }

    poster, theirs = Poster.objects.create(**values(1)), values(2)
    url = f"/admin/app/poster/{poster.pk}/change/"
    page = admin_client.get(url).text
    Poster.objects.update(**theirs)
    page = save(admin_client, url, page, title="Mine")
    assert save(admin_client, url, page) is None
    poster.refresh_from_db()
    theirs |= {
        "title": "Mine",
        "text": "line\r\nnumber 2",
        "until": theirs["until"].replace(microsecond=0),
    }
    assert {name: getattr(poster, name) for name in theirs} == theirs


@pytest.mark.parametrize("hers", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_many_to_many_keeps_what_others_added_and_removed(item, hers, order):
    kept, removed, added, mine = (Tag.objects.create(name=name) for name in "abcd")
    poster = Poster.objects.create(shelf=item.shelf)
    poster.tags.set([kept, removed])
    form_class = modelform_factory(Poster, fields=["title", "tags", "version"][::order])
    page = inputs(form_class(instance=poster))
    poster.tags.set([kept, added])
    page["tags"] += [str(mine.pk)] * hers
    form_class(page, instance=Poster.objects.get()).save()
    assert set(poster.tags.all()) == {kept, added, *[mine] * hers}


@pytest.mark.stores("sqlite")
def test_a_value_that_the_view_suggested_is_stored(item):
    page = ItemForm(instance=item, initial={"name": "Suggested"})
    assert submit(page).save().name == "Suggested"


@pytest.mark.parametrize("seen", ["", "[]", "{", '{"name": []}', "[" * 100_000])
@pytest.mark.stores("sqlite")
def test_a_page_with_damaged_digests_still_conflicts(item, seen):
    page = str(ItemForm(instance=item))
    Item.objects.update(name="Theirs")
    assert submit(page, **{"version-seen": seen}).non_field_errors()


def test_the_list_leaves_alone_a_row_that_she_never_touched(admin_client, item):
    Item.objects.create(name="Notebook")
    page = admin_client.get(LIST).text
    Item.objects.filter(name="Tea").update(price=7)
    assert save(admin_client, LIST, page, form__0__price=13) is None
    assert prices() == {"Notebook": 13, "Tea": 7}
    assert Item.objects.get(name="Tea").version == 2


def test_the_lists_conflict_page_keeps_each_value_beside_its_row(admin_client, item):
    notebook = Item.objects.create(name="Notebook")
    page = admin_client.get(LIST).text
    Item.objects.create(name="New")
    Item.objects.filter(name="Notebook").update(price=7)
    page = save(admin_client, LIST, page, form__0__price=13)
    links = re.findall(r'field-id"><a href="/admin/app/item/(\d+)/', page)
    assert links == [inputs(page)[f"form-{n}-id"] for n in (0, 1)]
    assert links[0] == str(notebook.pk)
    assert save(admin_client, LIST, page) is None
    assert prices() == {"New": 0, "Notebook": 13, "Tea": 0}


@pytest.mark.parametrize("inline", [False, True])
def test_a_deleted_row_is_explained_once_and_leaves_the_page(
    admin_client, item, inline
):
    gone = Item.objects.create(name="Zebra", shelf=item.shelf)
    url = f"/admin/app/shelf/{item.shelf_id}/change/" if inline else LIST
    page = admin_client.get(url).text
    gone.delete()
    typed = {"item_set-1-name" if inline else "form-1-name": "Mine"}
    page = save(admin_client, url, page, **typed)
    assert "Someone else removed one item" in page
    assert save(admin_client, url, page) is None
    assert prices() == {"Mine": 0}


@pytest.mark.stores("sqlite")
def test_a_list_whose_rows_are_all_gone_says_so(admin_client, item):
    page = admin_client.get(LIST).text
    item.delete()
    assert save(admin_client, LIST, page, form__0__price=13) is None
    assert "Someone else changed" in admin_client.get(LIST).text


@pytest.mark.parametrize("changed", [False, True])
def test_the_delete_page_spares_a_row_that_changed(admin_client, item, changed):
    url = f"{LIST}{item.pk}/delete/"
    page = admin_client.get(url).text
    item.save() if changed else item.take_stock()
    response = admin_client.post(url, inputs(page), follow=True)
    assert ("Someone else changed" in response.text) == changed
    assert Item.objects.exists() == changed


@pytest.mark.parametrize("across", ["0", "1"])
@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "changed_at"),
    [
        ("give_away", 0),
        ("give_away", None),
        *(
            (a, at)
            for a in ("delete_selected", "give_away_if_sure")
            for at in (0, 1, None)
        ),
    ],
)
def test_an_action_spares_rows_that_changed(admin_client, action, changed_at, across):
    item = Item.objects.create(name="Tea", price=5)
    choice = {"action": action, "index": 0, "_selected_action": item.pk}
    data = inputs(admin_client.get(LIST).text) | choice | {"select_across": across}
    for step in 0, 1:
        if step == changed_at:
            item.save()
        if (response := admin_client.post(LIST, data)).status_code == 302:
            break
        data = inputs(response.text)
    assert (prices() == {"Tea": 5}) == (changed_at is not None)


@pytest.mark.parametrize("where", PAGES)
def test_an_amount_can_be_added_to_a_product_that_is_selling(admin_client, item, where):
    url, name = PAGES[where]
    url, box = url.format(item=item), name.replace("name", "stock-adjust")
    page = admin_client.get(url).text
    assert inputs(page)[box] == ""
    item.take_stock()
    page = save(admin_client, url, page, **{box: "-5"})
    assert "At most 4 can be removed" in page
    item.take_stock()
    assert save(admin_client, url, page, **{box: " +10"}) is None
    assert Item.objects.get().stock == 13


def test_a_form_offers_to_add_an_amount_after_a_conflict():
    account = Account.objects.create(balance=5)
    form_class = modelform_factory(Account, fields=["balance"])

    def send(page, **typed):
        account.withdraw("0.50")
        return form_class(inputs(page) | typed, instance=Account.objects.get())

    form = form_class(instance=account)
    assert "balance-adjust" not in inputs(form)
    form = send(form, balance="9")
    assert inputs(form)["balance-adjust"] == ""
    form = send(form, balance="8", **{"balance-adjust": "4.25"})
    assert form.has_error("balance", "count_and_amount")
    row = send(form).save()
    row.save()  # It is added once.
    assert row.balance == Account.objects.get().balance == Decimal("7.75")


@pytest.mark.parametrize("amount", ["x", "1.5", "9" * 30, "NaN"])
@pytest.mark.stores("sqlite")
def test_an_amount_that_cannot_be_added_is_an_error_of_its_field(item, amount):
    form = submit(ItemForm(instance=item), **{"stock-adjust": amount})
    assert list(form.errors) == ["stock"]
