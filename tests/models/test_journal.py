"""The journal, its audit, the admin's pages, and the databases that they live in."""

from datetime import timedelta
from decimal import Decimal
from io import StringIO
from uuid import UUID

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, connections, transaction
from django.db.models import F, Sum
from django.utils import timezone

from django_distlock import InsufficientFunds, InsufficientStock
from django_distlock.checks import check_counters
from django_distlock.models import JournalEntry, Reservation
from django_distlock.models.tables.counters import UsedKey
from tests.app.counter_models import Bin, Purse, StockRecord, Ticket, Ware
from tests.app.models import Item
from tests.support.counters import audit, expire, stored
from tests.support.locks import together

pytestmark = pytest.mark.usefixtures("database")
on_sqlite = pytest.mark.stores("sqlite")


def test_entries_tell_a_rows_whole_story():
    purse, other = Purse.objects.create(balance="10.10"), Purse.objects.create()
    purse.withdraw("0.10", key="fee", note="January")
    purse.transfer_to(other, 1, note="50% 🎫")
    with pytest.raises(InsufficientFunds):
        purse.withdraw(99)
    with transaction.atomic():
        purse.deposit(1)
        transaction.set_rollback(True)
    purse.reserve_funds(4, key="hold").confirm(3)
    purse.refresh_from_db()
    purse.save()
    purse.balance += 2
    purse.save()
    entries = purse.balance_entries()
    assert [(str(e.amount), str(e.value), e.key, e.note[:11]) for e in entries] == [
        ("10.10", "10.10", None, "Opening val"),
        ("-0.10", "10.00", "fee", "January"),
        ("-1.00", "9.00", None, "50% 🎫"),
        ("-4.00", "5.00", "hold", ""),
        ("1.00", "6.00", "hold", "Reservation"),
        ("2.00", "8.00", None, "Edited"),
    ]
    assert entries.aggregate(sum=Sum("amount"))["sum"] == 8
    assert entries.filter(amount=Decimal("-0.10")).count() == 1
    assert all(abs(e.at - timezone.now()) < timedelta(seconds=30) for e in entries)
    assert [entry.amount for entry in other.balance_entries()] == [1]
    assert audit() == "Every journal adds up.\n"


def test_an_entry_says_its_kind_and_keeps_every_note():
    purse, other = Purse.objects.create(balance=50), Purse.objects.create()
    purse.deposit(1, note="a")
    purse.withdraw(1, note="b")
    purse.transfer_to(other, 1, note="c")
    purse.set_balance(49, note="d")
    whole, part, paid, dropped = (purse.reserve_funds(4, note="e") for _ in range(4))
    whole.confirm(note="f")
    part.confirm(1, note="g")
    paid.confirm(to=other, note="h")
    dropped.cancel(note="i")
    facts = "kind", "amount", "note", "reservation_id"
    assert list(purse.balance_entries().values_list(*facts))[1:] == [
        ("add", 1, "a", None),
        ("take", -1, "b", None),
        ("transfer", -1, "c", None),
        ("set", 0, "d", None),
        *(("reserve", -4, "e", each.pk) for each in (whole, part, paid, dropped)),
        ("confirm", 0, "f", whole.pk),
        ("release", 3, "g", part.pk),
        ("confirm", 0, "h", paid.pk),
        ("release", 4, "i", dropped.pk),
    ]
    received = other.balance_entries().values_list(*facts).last()
    assert received == ("confirm", 4, "h", paid.pk)
    purse.balance = F("balance") + 1
    purse.save()
    entries = purse.balance_entries()
    assert (entries.first().kind, entries.last().kind) == ("open", "edit")


@pytest.mark.stores("postgresql", "mysql")
def test_a_confirmation_with_a_note_does_not_wait_for_the_row(spawn):
    ware = Ware.objects.create(stock=5)
    held = ware.reserve_stock()
    with transaction.atomic():
        ware.take_stock()
        assert spawn(lambda: held.confirm(note="Order 7")).result(20)
    assert ware.stock_entries().get(kind="confirm").note == "Order 7"


def test_entries_cannot_be_changed_or_deleted():
    entries = Ware.objects.create(stock=5).stock_entries()
    entry = entries.get()
    entry.note = "Changed"
    for attempt in (
        entry.save,
        entry.delete,
        entries.delete,
        lambda: entries.update(note=""),
        lambda: JournalEntry.objects.bulk_update([entry], ["note"]),
    ):
        with pytest.raises(TypeError, match="cannot be changed or deleted"):
            attempt()
    assert entries.get().note == "Opening value"


def test_entries_are_indexed_by_key():
    table = JournalEntry._meta.db_table
    with connection.cursor() as cursor:
        indexes = connection.introspection.get_constraints(cursor, table)
    assert ["key"] in [each["columns"] for each in indexes.values() if each["index"]]


def test_every_way_of_saving_is_covered():
    ticket = Ticket.objects.create(stock=2**62)
    ticket.stock = F("stock") - 1
    ticket.save(update_fields=["stock"])
    assert [e.value for e in ticket.stock_entries()] == [2**62, 2**62 - 1]
    assert type(ticket.stock_entries()[0].amount) is int
    (record,) = StockRecord.objects.bulk_create([StockRecord(sku="a", on_hand=3)])
    for count in None, 4:
        record.on_hand = count
        record.save()
    record.on_hand = 6
    StockRecord.objects.bulk_update([record], ["on_hand"])
    assert [entry.amount for entry in record.stock_entries()] == [3, -3, 4, 2]
    ticket.delete()
    assert JournalEntry.objects.count() == 6
    Item.objects.create(stock=1).take_stock()
    assert JournalEntry.objects.count() == 6


def test_the_audit_lists_what_went_round_the_journal_and_can_accept_it():
    good, bad = (Purse.objects.create(balance="0.10") for _ in "ab")
    for purse in good, bad:
        purse.deposit("0.20")
    Purse.objects.filter(pk=bad.pk).update(balance="0.31")
    call_command("distlock_audit", "app.ware", stdout=(out := StringIO()))
    with pytest.raises(CommandError) as caught:
        call_command("distlock_audit", stdout=out)
    assert caught.value.returncode == 1
    assert out.getvalue().splitlines()[1:] == [
        f"app.Purse {bad.pk}: its balance is 0.31, but its entries add up to 0.30"
        " (+0.01)."
    ]
    audit("--reconcile", "Counted")
    assert bad.balance_entries().last().note == "Counted"
    assert audit() == "Every journal adds up.\n"
    for label in "app.Item", "nothing":
        with pytest.raises(CommandError, match="no journal|no model") as caught:
            audit(label)
        assert caught.value.returncode == 2


def test_entries_stay_in_order_and_the_audit_true_while_processes_race(spawn):
    ware = Ware.objects.create(stock=100)

    def sell():
        for _ in range(15):
            ware.take_stock()
            ware.reserve_stock(2).cancel()
            with transaction.atomic():
                ware.stock = F("stock") + 1
                ware.save()

    together(spawn, [sell, sell, lambda: [audit() for _ in range(5)]])
    value = 0
    for entry in ware.stock_entries():
        value += entry.amount
        assert entry.value == value
    assert value == 100


@on_sqlite
def test_a_dump_can_be_loaded_again(tmp_path):
    ware = Ware.objects.create(stock=5)
    ware.reserve_stock(2, key="k")
    models = "Reservation", "ReservedAmount", "UsedKey", "JournalEntry"
    labels = ["app.Ware", *(f"django_distlock.{name}" for name in models)]
    call_command("dumpdata", *labels, output=(path := str(tmp_path / "dump.json")))
    call_command("flush", interactive=False)
    call_command("loaddata", path, verbosity=0)
    ware.reserve_stock(2, key="k").cancel()
    assert (stored(ware), audit()) == ([5], "Every journal adds up.\n")


class ShopRouter:
    """Knows nothing of this library's tables, and keeps them to the default."""

    def db_for_write(self, model, **hints):
        return "shop" if model._meta.app_label == "app" else "default"

    db_for_read = db_for_write

    def allow_migrate(self, db, app_label, **hints):
        return (db == "shop") == (app_label == "app")


@pytest.fixture
def shop_database(settings, monkeypatch, tmp_path):
    second = connections.settings["default"] | {"NAME": str(tmp_path / "shop")}
    monkeypatch.setitem(connections.settings, "shop", second)
    settings.DATABASE_ROUTERS = [ShopRouter()]
    yield lambda: call_command("migrate", database="shop", run_syncdb=True, verbosity=0)
    connections["shop"].close()
    del connections["shop"]


@on_sqlite
def test_the_tables_are_beside_the_rows_whatever_the_router_says(shop_database):
    shop_database()
    with connection.execute_wrapper(lambda *args: pytest.fail("asked the default")):
        ware = Ware.objects.create(stock=5)
        late = ware.reserve_stock(3, key="late")
        ware.reserve_stock(2, key="k")
        Reservation.objects.get(key="k").confirm()
        expire(late)
        ware.take_stock()
        late.refresh_from_db()
        assert (late.state, ware.stock_entries().count()) == ("expired", 5)
        assert (Reservation.objects.sweep(), audit()) == (0, "Every journal adds up.\n")


@on_sqlite
def test_a_reservation_is_found_in_whichever_database_has_it(shop_database, settings):
    class PursesStayBehind:
        def db_for_write(self, model, **hints):
            return "default" if model is Purse else None

    shop_database()
    settings.DATABASE_ROUTERS = [PursesStayBehind(), ShopRouter()]
    ware, purse = Ware.objects.create(stock=5), Purse.objects.create(balance=5)
    ware.reserve_stock(2, key="cart"), purse.reserve_funds(3, key="card")
    assert Reservation.objects.get(key="cart").amounts == {ware.pk: 2}
    assert Reservation.objects.filter(key="card").get().amounts == {purse.pk: 3}
    with pytest.raises(Reservation.DoesNotExist):
        Reservation.objects.get(key="neither")
    with pytest.raises(Reservation.MultipleObjectsReturned, match="using"):
        Reservation.objects.get(state="held")
    assert Reservation.objects.using("shop").get(state="held").key == "cart"


@on_sqlite
def test_a_database_without_the_tables_sells_as_ever_and_is_mended(shop_database):
    shop_database()
    with connections["shop"].schema_editor() as editor:
        for table in "reservedamount", "reservation", "usedkey", "journalentry":
            editor.execute(f"DROP TABLE django_distlock_{table}")
    item = Item.objects.create(stock=1)
    for take in item.take_stock, lambda n: Item.take_stock_many({item: n}):
        with pytest.raises(InsufficientStock):
            take(2)
    shop_database()
    item.reserve_stock().confirm()


def test_a_field_too_wide_for_mysqls_records_is_reported(database, monkeypatch):
    def warnings():
        return [each.id for each in check_counters(databases=["default"])]

    assert warnings() == []
    monkeypatch.setattr(Purse._meta.get_field("balance"), "max_digits", 44)
    assert warnings() == ["distlock.W016"] * (database == "mysql")


def test_what_is_stored_keeps_its_spelling():
    """Were any of this to change, keys would be used twice, and amounts lost."""
    purse = Purse.objects.create(pk=UUID(int=255), balance=9)
    purse.reserve_funds("2.50", key="cart:42")
    Bin.objects.create(warehouse="a,b%", number=7).add_stock(10, key="é")
    assert list(UsedKey.objects.order_by("pk").values_list("id", "fingerprint")) == [
        ("dc74b9c8e772848f63ebbd243228ec61", "9c4ee73f41100a8afba182b6102ebe43"),
        ("fc9e77b4e24a2055238ffa98d8ffd921", "22af30b734aa20fd5c84b96be01df116"),
    ]
    assert Reservation.objects.values_list("counter", "reserved").get() == (
        "app.purse.balance",
        '{"000000000000000000000000000000ff": "2.5"}',
    )
    assert JournalEntry.objects.latest("pk").object_id == "a%2Cb%25,7"
