"""Forms, the admin and REST framework compare with what the editor saw."""

from unittest import mock

import pytest
from django import forms
from django.db.models.signals import pre_save
from django.forms import modelform_factory
from django.test import RequestFactory
from rest_framework import serializers, viewsets
from rest_framework.test import APIRequestFactory

from django_distlock import BackendUnavailable, LockTimeout, VersionConflict
from django_distlock.contrib.rest_framework import (
    VersionedSerializerMixin,
    exception_handler,
)
from django_distlock.middleware import ConflictMiddleware
from tests.app.admin import ItemAdmin
from tests.app.models import Account, Item, Shelf
from tests.support.pages import inputs

pytestmark = pytest.mark.django_db

ItemForm = modelform_factory(Item, fields=["name", "price", "stock", "version"])


@pytest.fixture
def item():
    return Item.objects.create(
        name="Tea", stock=5, shelf=Shelf.objects.create(name="A")
    )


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
def test_a_form_without_a_true_version_is_refused(item, version):
    assert submit(ItemForm(instance=item), version=version).non_field_errors()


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


def test_a_customised_count_field_does_not_put_an_old_count_back(item):
    class Declared(ItemForm):
        stock = forms.IntegerField()

    chosen = modelform_factory(
        Item, ItemForm, field_classes={"stock": forms.IntegerField}
    )
    pages = [inputs(form(instance=item)) for form in (Declared, chosen)]
    item.take_stock()
    assert "CountFieldMixin" in str(
        Declared(pages[0], instance=Item.objects.get()).errors
    )
    assert chosen(pages[1], instance=Item.objects.get()).save().stock == 4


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


class ItemSerializer(VersionedSerializerMixin, serializers.ModelSerializer):
    class Meta:
        model = Item
        fields = ["name", "stock"]


class Items(viewsets.ModelViewSet):
    queryset = Item.objects.all()
    serializer_class = ItemSerializer

    def get_exception_handler(self):
        return exception_handler


def api(method, pk=None, **data):
    actions = {
        "get": "retrieve",
        "put": "update",
        "patch": "partial_update",
        "post": "create",
    }
    request = getattr(APIRequestFactory(), method)("/", data, format="json")
    return Items.as_view(actions)(request, pk=pk)


@pytest.mark.parametrize("method", ["put", "patch"])
def test_the_api_demands_the_version_and_leaves_counts_alone(item, method):
    seen = api("get", item.pk).data
    item.take_stock()
    assert api(method, item.pk, name="a").status_code == 400
    saved = api(method, item.pk, **seen | {"name": "First"}).data
    assert saved == {"name": "First", "stock": 4, "version": 2}
    refused = api(method, item.pk, **seen | {"name": "Second"})
    assert (refused.status_code, refused.data["current"]) == (409, saved)
    assert api("post", name="New", stock=3, version=9).data == {
        "name": "New",
        "stock": 3,
        "version": 1,
    }


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (VersionConflict, 409),
        (LockTimeout, 409),
        (BackendUnavailable, 503),
        (KeyError, None),
    ],
)
def test_the_middleware_answers_without_giving_anything_away(error, status):
    response = ConflictMiddleware(print).process_exception(
        RequestFactory().get("/"), error("secret")
    )
    assert getattr(response, "status_code", None) == status
    assert b"secret" not in getattr(response, "content", b"")
