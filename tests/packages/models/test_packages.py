"""Versions and counters beside the packages that projects use."""

import pytest
from django.contrib.auth.models import update_last_login
from django.core.management import call_command
from django.db import connection
from djmoney.money import Money
from import_export import fields, resources

from django_distlock import VersionConflict
from tests.models.pages import sent
from tests.packages.models.models import (
    Cafe,
    Customer,
    Jar,
    Note,
    Offer,
    Part,
    Place,
    Priced,
    Product,
    Purse,
    Wallet,
)

pytestmark = pytest.mark.usefixtures("database")


@pytest.mark.stores("sqlite")
def test_the_checks_pass():
    call_command("check", "models")


def test_the_generic_managers_of_model_utils_lock_and_guard():
    stale = Cafe.objects.create()
    assert Place.unnamed.update(name="new") == 1
    with Place.kinds.select_subclasses().locked(name="new") as row:
        assert (type(row), row.version) == (Cafe, 2)
    with pytest.raises(VersionConflict):
        stale.delete()
    place = Place.available_objects.get()
    place.name = "newer"
    assert place.tracker.changed() == {"name": "new"}
    place.delete()
    assert Place.all_objects.get(is_removed=True).version == 3


def test_two_logins_of_a_time_stamped_user_do_not_conflict():
    editor = Customer.objects.create()
    for customer in Customer.objects.get(), Customer.objects.get():
        update_last_login(None, customer)
    editor.save()
    stored = Customer.objects.get()
    assert stored.modified > stored.last_login == customer.last_login


@pytest.mark.parametrize("model", [Priced, Offer])
def test_money_is_understood_by_a_versioned_models_manager(model):
    stale = model.objects.create()
    model.objects.update(price=Money(3, "USD"))
    model.objects.filter(price=Money(3, "USD")).update(price=Money(4, "USD"))
    with model.objects.locked(price=Money(4, "USD")) as row:
        assert (row.price, row.version) == (Money(4, "USD"), 3)
    with pytest.raises(model.DoesNotExist), model.objects.locked(price=Money(4, "EUR")):
        pass
    with pytest.raises(VersionConflict):
        stale.save()


def test_the_admin_keeps_a_price_that_someone_else_changed(admin_client):
    url = f"/admin/models/priced/{Priced.objects.create().pk}/change/"
    page = sent(admin_client.get(url).text)
    Priced.objects.update(price=Money(3, "USD"))
    page = sent(admin_client.post(url, page | {"name": "Mine"}).text)
    assert admin_client.post(url, page).status_code == 302
    row = Priced.objects.get()
    assert (row.name, row.price) == ("Mine", Money(3, "USD"))


@pytest.mark.parametrize(
    ("typed", "balance"),
    [({}, 9), ({"balance-adjust": "2.50"}, "11.50"), ({"balance_0": "20"}, None)],
)
def test_the_admin_edits_a_balance_that_is_money(admin_client, typed, balance):
    purse = Purse.objects.create(balance=Money(10, "USD"))
    url = f"/admin/models/purse/{purse.pk}/change/"
    page = sent(admin_client.get(url).text)
    purse.withdraw(1)
    response = admin_client.post(url, page | typed | {"name": "Mine"})
    if balance is None:
        assert "has become $9.00" in response.text
        admin_client.post(url, sent(response.text))
    row = Purse.objects.get()
    assert (row.name, row.balance) == ("Mine", Money(balance or 20, "USD"))


@pytest.mark.parametrize("model", [Note, Part])
@pytest.mark.parametrize("shared", [False, True])
def test_soft_deleted_rows_stay_hidden(model, shared):
    kept, deleted = model.objects.create(), model.objects.create()
    deleted.delete()
    assert model.objects.update(name="new") == 1
    with model.objects.locked_all(shared=shared) as rows:
        assert rows == [kept]
    with model.all_objects.locked_all(shared=shared) as rows:
        assert rows == [kept, deleted]
    with pytest.raises(model.DoesNotExist), model.objects.locked(pk=deleted.pk):
        pass
    deleted.undelete()
    assert model.objects.count() == 2


def test_a_stale_soft_delete_conflicts():
    stale = Note.objects.create()
    Note.objects.update(name="new")
    with pytest.raises(VersionConflict):
        stale.delete()
    Note.objects.all().delete()
    assert Note.deleted_objects.get().version == 3


@pytest.mark.parametrize("model", [Wallet, Jar])
@pytest.mark.parametrize(
    ("which", "name"), [("latest", "second"), ("earliest", "first")]
)
def test_a_revert_restores_all_but_the_money(model, which, name):
    row = model.objects.create(name="first", balance=10)
    row.name = "second"
    row.save()
    row.withdraw(4)
    reverted = getattr(row.history, which)().instance
    reverted.save()
    assert model.objects.values_list("name", "balance").get() == (name, 6)
    assert row.history.latest().balance == 6
    if model is Wallet:
        with pytest.raises(VersionConflict):
            row.save()
        Wallet.objects.update(name="later")
        with pytest.raises(VersionConflict):
            reverted.save()


def test_a_counter_models_manager_understands_money():
    Purse.objects.create(balance=Money(10, "USD"))
    assert not Purse.objects.filter(balance=Money(10, "EUR"))
    with Purse.objects.locked(balance=Money(10, "USD")) as purse:
        assert purse.balance == Money(10, "USD")


def test_a_revert_brings_back_a_deleted_row():
    Wallet.objects.create(name="first", balance=10).delete()
    Wallet.history.earliest().instance.save()
    assert Wallet.objects.values_list("name", "balance").get() == ("first", 10)


def test_the_admins_revert_page_leaves_the_money(admin_client):
    row = Wallet.objects.create(name="first", balance=10)
    url = f"/admin/models/wallet/{row.pk}/history/{row.history.get().pk}/"
    row.name = "second"
    row.save()
    row.withdraw(4)
    assert admin_client.post(url, sent(admin_client.get(url).text)).status_code == 302
    assert Wallet.objects.values_list("name", "balance", "version").get() == (
        "first",
        6,
        3,
    )


def test_a_history_record_is_not_versioned_itself():
    row = Wallet.objects.create()
    for record in row.history.get(), row.history.get():
        record.history_change_reason = "why"
        record.save()
    row.history.update(history_change_reason="because")
    assert row.history.get().version == 1


@pytest.mark.parametrize("bulk", [False, True])
def test_an_import_does_not_put_sold_stock_back(bulk):
    class Everything(resources.ModelResource):
        class Meta:
            model = Product
            use_bulk = bulk

    class StockForReading(Everything):
        stock = fields.Field(attribute="stock", readonly=True)

    product = Product.objects.create(sku="a", name="Tea", stock=10)
    sheet = Everything().export()
    sheet.dict = [row | {"name": "Green tea"} for row in sheet.dict]
    product.take_stock(4)
    with pytest.raises(Exception, match="Leave out the stock"):
        Everything().import_data(sheet, raise_errors=True)
    assert Product.objects.values_list("name", "stock").get() == ("Tea", 6)
    StockForReading().import_data(sheet, raise_errors=True)
    assert Product.objects.values_list("name", "stock").get() == ("Green tea", 6)
    with pytest.raises(Exception, match="version was 1 and is 2"):
        StockForReading().import_data(sheet, raise_errors=True)


def test_an_upsert_on_a_natural_key_raises_the_version():
    stale = Product.objects.create(sku="a", stock=3)
    target = connection.features.supports_update_conflicts_with_target
    Product.objects.bulk_create(
        [Product(sku=sku, name="imported") for sku in "ab"],
        update_conflicts=True,
        update_fields=["name"],
        unique_fields=["sku"] if target else None,
    )
    stored = Product.objects.order_by("sku").values_list("stock", "version")
    assert list(stored) == [(3, 2), (0, 1)]
    with pytest.raises(VersionConflict):
        stale.save()
