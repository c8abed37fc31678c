"""Conditions, keys, floors, transfers between many rows, and the signal."""

import pickle
import re
from contextlib import nullcontext, suppress
from datetime import date
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import FieldError, ImproperlyConfigured, ValidationError
from django.db import DatabaseError, connection, models, transaction
from django.db.migrations.writer import MigrationWriter
from django.db.models import Exists, F, OuterRef, Q, Sum
from django.forms import modelform_factory
from django.template import engines
from django.test.utils import CaptureQueriesContext, isolate_apps

from django_distlock import (
    ConditionFailed,
    InsufficientFunds,
    InsufficientStock,
    KeyReused,
    lock,
)
from django_distlock.models import BalanceMixin, Reservation, StockMixin
from django_distlock.signals import counter_changed
from tests.app.counter_models import Bin, Day, Escrow, Purse, StockRecord, Ticket, Ware
from tests.app.models import Account, Item, Legacy, Shelf
from tests.support.counters import await_row_waiter, stored
from tests.support.locks import together

on_each_database = pytest.mark.usefixtures("database")
on_servers = pytest.mark.stores("postgresql", "mysql")


@on_each_database
def test_a_condition_must_hold_for_every_row():
    yes, no = Ware.objects.create(stock=5), Ware.objects.create(stock=0, on_sale=False)
    yes.take_stock(2, where=Q(on_sale=True))
    with transaction.atomic():
        for change in (
            lambda where: no.take_stock(where=where),
            lambda where: no.add_stock(1, where=where),
            lambda where: no.reserve_stock(where=where),
            lambda where: Ware.add_stock_many({yes: 1, no: 1}, where=where),
        ):
            for where in Q(on_sale=True), Q(pk__in=Ware.objects.filter(on_sale=True)):
                with pytest.raises(ConditionFailed) as caught:
                    change(where)
                assert pickle.loads(pickle.dumps(caught.value)).pks == [no.pk]
        with pytest.raises(ConditionFailed):
            yes.take_stock(where=Q(pk__in=[]))
        with pytest.raises(InsufficientStock):
            yes.take_stock(4, where=Q(on_sale=True))
        yes.take_stock(where=~Q(pk__in=[]))
        yes.take_stock(where=Q())
    assert stored(yes, no) == [1, 0]


@on_each_database
def test_a_condition_may_read_a_child_or_another_table():
    shelf = Shelf.objects.create(name="50% off")
    ticket = Ticket.objects.create(stock=9, shelf=shelf)
    named = Exists(Shelf.objects.filter(pk=OuterRef("shelf"), name__contains="%"))
    for where in Q(seated=True), Q(on_sale=True), Q(shelf__name="50% off"), named:
        ticket.take_stock(where=where)
        with pytest.raises(ConditionFailed):
            ticket.take_stock(where=~where)
    assert stored(ticket) == [5]


@on_each_database
def test_a_condition_on_the_row_itself_is_still_one_update():
    item = Item.objects.create(stock=5, price=3)
    with CaptureQueriesContext(connection) as queries:
        item.take_stock(where=Q(price=3) | Q(name="x"), note="No journal keeps it.")
    assert [query["sql"].split()[0] for query in queries] == ["UPDATE"]


@on_servers
@pytest.mark.parametrize("where", [Q(on_sale=True), Q(shelf__name="open")], ids=str)
def test_a_condition_is_judged_after_the_wait_for_the_row(database, spawn, where):
    ware = Ware.objects.create(stock=5, shelf=Shelf.objects.create(name="open"))
    with transaction.atomic():
        Ware.objects.update(on_sale=False)
        Shelf.objects.update(name="closed")
        buyer = spawn(lambda: ware.take_stock(where=where))
        await_row_waiter()
    with pytest.raises(ConditionFailed):
        buyer.result()


@on_each_database
@pytest.mark.parametrize("model", [Account, Purse])
def test_a_repeated_key_does_nothing(model):
    a, b = model.objects.create(balance=10), model.objects.create()
    for amount in "5.00", 5, Decimal("5.0"):
        a.withdraw(amount, key="fee", note=f"Spelled {amount}")
        with transaction.atomic():
            a.transfer_to(b, amount, key="move")
        model.transfer_many({str(b.pk): amount, a: "-5"}, key="move")
    assert stored(a, b) == [a.balance, b.balance] == [0, 5]
    with transaction.atomic():
        for other in (
            lambda: a.withdraw(4, key="fee"),
            lambda: b.withdraw(5, key="fee"),
            lambda: a.deposit(5, key="fee"),
            lambda: a.reserve_funds(5, key="fee"),
            lambda: b.transfer_to(a, 5, key="move"),
        ):
            with pytest.raises(KeyReused) as caught:
                other()
            assert caught.value.key in ("fee", "move")
        assert stored(a, b) == [0, 5]
    model.objects.all().delete()
    a.withdraw(5, key="fee", where=Q(balance=-1))


@on_each_database
def test_keys_are_exact_and_each_model_has_its_own():
    item, legacy = Item.objects.create(), Legacy.objects.create()
    keys = ["a", "A", "a ", "á", "🎫" * 255, "'; --%s", 7]
    for key in keys * 2:
        item.add_stock(1, key=key)
        legacy.add_stock(1, key=key)
    assert item.stock == legacy.quantity == len(keys)
    with pytest.raises(KeyReused):
        legacy.deposit(1, key="a")


@on_each_database
def test_a_refusal_or_a_rollback_does_not_use_up_a_key():
    ware = Ware.objects.create(stock=1)
    with transaction.atomic():
        with pytest.raises(InsufficientStock):
            ware.take_stock(2, key="k")
        with pytest.raises(ConditionFailed):
            ware.take_stock(key="k", where=Q(on_sale=False))
    with pytest.raises(InsufficientStock):
        ware.take_stock(3, key="k")
    with transaction.atomic():
        ware.add_stock(4, key="k")
        transaction.set_rollback(True)
    ware.take_stock(key="k")
    assert stored(ware) == [0]


@on_each_database
def test_processes_that_race_with_the_same_keys_make_each_change_once(spawn):
    a, b = Purse.objects.create(balance=100), Purse.objects.create()

    def work():
        made = []
        for n in range(10):
            a.withdraw(1, key=f"fee:{n}")
            with transaction.atomic():
                a.transfer_to(b, 2, key=f"move:{n}")
            made.append(a.reserve_funds(7, key=f"hold:{n}").pk)
        return made

    first, *others = together(spawn, [work] * 4)
    assert others == [first] * 3
    assert stored(a, b) == [0, 20]


@on_servers
def test_a_repeat_waits_for_the_change_in_flight(database, spawn):
    ware = Ware.objects.create(stock=5)
    with transaction.atomic():
        made = ware.reserve_stock(2, key="k")
        repeat = spawn(lambda: ware.reserve_stock(2, key="k").pk)
        await_row_waiter()
    assert repeat.result() == made.pk
    assert stored(ware) == [3]


@on_each_database
def test_bad_options_are_refused_and_change_nothing():
    ware = Ware.objects.create(stock=5)
    bad = [
        {"key": key} for key in ("", " ", "k" * 256, "\0", "\ud800", 1.5, True, b"k")
    ]
    bad += [{"note": note} for note in (5, "\0")]
    bad += [{"where": where} for where in ("on_sale", {"on_sale": True}, True, F("pk"))]
    bad += [{"where": Q(nothing=1)}, {"kye": "k"}]
    for options in bad:
        for change in ware.take_stock, ware.reserve_stock:
            with pytest.raises((TypeError, ValueError, FieldError)):
                change(**options)
    for ttl in 0, -1, "soon", float("inf"), float("nan"), "99999d", True:
        with pytest.raises((TypeError, ValueError), match="ttl"):
            ware.reserve_stock(ttl=ttl)
    for basket in {}, [ware], {ware: 0}, {"x": 1}, {Purse(): 1}:
        with pytest.raises((TypeError, ValueError)):
            Ware.reserve_stock_many(basket)
    assert stored(ware) == [5]
    assert not Reservation.objects.exists()


@on_each_database
def test_a_transfer_between_many_rows_adds_up_and_is_all_or_nothing():
    buyer, seller, platform = (Purse.objects.create(balance=n) for n in (100, 0, 0))
    Purse.transfer_many({buyer: "-100.00", seller: "90.00", platform.pk: "10.00"})
    Purse.transfer_many({seller: -1, buyer: 1, platform: "0.00"})
    for legs in {seller: -2, buyer: 1}, {}, {seller: 0}, {seller: 1, seller.pk: -1}:
        with pytest.raises(ValueError, match="add up to zero|nothing to transfer"):
            Purse.transfer_many(legs)
    with pytest.raises(InsufficientFunds) as caught:
        Purse.transfer_many({buyer: -2, seller: -1, platform: 3})
    assert caught.value.shortages == [(buyer.pk, 2, 1)]
    with pytest.raises(Purse.DoesNotExist):
        Purse.transfer_many({buyer: -1, Purse().pk: 1})
    assert stored(buyer, seller, platform) == [1, 89, 10]


@on_servers
def test_split_payments_in_every_order_never_deadlock(database, spawn):
    purses = [Purse.objects.create(balance=1000) for _ in range(3)]

    def work(n):
        payer, one, other = purses[n:] + purses[:n]
        for _ in range(15):
            Purse.transfer_many({other: 1, one: 2, payer: -3})
            payer.reserve_funds(5).confirm(3, to={one: 1, other: 2})

    together(spawn, [lambda n=n: work(n) for n in (0, 1, 2, 0, 1, 2)])
    assert stored(*purses) == [1000] * 3


@pytest.mark.stores("postgresql")
def test_transfers_do_not_deadlock_beside_the_locks_of_foreign_keys(database, spawn):
    pks = [Purse.objects.create(balance=1000).pk for _ in range(3)]

    def work(n):
        payer, payee = pks[n % 3], pks[(n + 1) % 3]
        for _ in range(60):
            Purse.transfer_many({payer: -1, payee: 1})

    with transaction.atomic(), connection.cursor() as cursor:
        # The insert of a row that refers to them would do the same.
        cursor.execute("SELECT FROM app_purse FOR KEY SHARE")
        together(spawn, [lambda n=n: work(n) for n in range(6)])
    assert [purse.balance for purse in Purse.objects.all()] == [1000] * 3


def take_from_both(one, other, in_transaction):
    if connection.vendor == "postgresql":  # It then meets the rows as they were made.
        connection.cursor().execute("SET enable_indexscan = off")
    with transaction.atomic() if in_transaction else nullcontext():
        Ware.take_stock_many({one: 1, other: 1})


@on_servers
@pytest.mark.parametrize("in_transaction", [False, True])
def test_rows_are_locked_in_key_order_however_they_lie(database, spawn, in_transaction):
    high, low = (Ware.objects.create(pk=pk, stock=5) for pk in (2, 1))

    with transaction.atomic():
        low.take_stock()
        buyer = spawn(take_from_both, high, low, in_transaction)
        await_row_waiter()
        assert Ware.objects.select_for_update(nowait=True).get(pk=high.pk)
    buyer.result()


@on_each_database
def test_changes_work_inside_a_lock():
    a, b = Purse.objects.create(balance=9), Purse.objects.create()
    with lock("a"):
        a.transfer_to(b, 1, key="k")
        a.reserve_funds(2).confirm()
        a.reserve_funds(3).cancel()
    assert stored(a, b) == [a.balance + 3, b.balance] == [6, 1]


@pytest.mark.stores("postgresql")
def test_a_transfer_that_waited_for_its_rows_changes_all_of_them(database, spawn):
    a, b = (Purse.objects.create(balance=5) for _ in "ab")
    for expected in [2, 6], [1, 5]:
        with transaction.atomic():
            b.withdraw(1)
            a.withdraw(1)
            payer = spawn(lambda: a.transfer_to(b, 2))
            await_row_waiter()
        with suppress(InsufficientFunds):
            payer.result()
        assert stored(a, b) == expected


@on_each_database
def test_an_overdraft_follows_the_row_and_so_does_the_constraint():
    purse, other = Purse.objects.create(credit_limit="0.30"), Purse.objects.create()
    purse.withdraw("0.10")
    assert purse.available_balance() == Decimal("0.20")
    for change in purse.withdraw, lambda amount: purse.transfer_to(other, amount):
        with pytest.raises(InsufficientFunds, match="0.20 of the 0.21"):
            change("0.21")
    purse.transfer_to(other, "0.20")
    assert stored(purse) == [Decimal("-0.30")]
    purse.full_clean()
    purse.credit_limit = 0
    with pytest.raises(ValidationError):
        purse.full_clean()
    with pytest.raises(DatabaseError):
        purse.save()


@on_each_database
def test_on_hand_less_allocated_where_null_is_zero():
    record = StockRecord.objects.create(sku="tea")
    with pytest.raises(InsufficientStock, match="0 of the 1"):
        record.take_stock()
    with pytest.raises(DatabaseError):
        StockRecord.objects.update(allocated=1)
    record.add_stock(5)
    record.take_stock()
    StockRecord.objects.update(allocated=3)
    assert record.available_stock() == 1
    with pytest.raises(InsufficientStock, match="1 of the 2"):
        record.take_stock(2)
    StockRecord.objects.update(allocated=-9)
    with pytest.raises(InsufficientStock, match="4 of the 5"):
        record.take_stock(5)


@on_each_database
def test_a_floor_may_be_negative_positive_or_absent():
    shelf = Bin.objects.create(warehouse="north", number=1, back_orders=2)
    shelf.take_stock(2)
    day = Day.objects.create(date=date(2030, 1, 1), stock=3)
    day.take_stock()
    day.withdraw("9999999999999.99")
    assert (shelf.stock, day.stock, day.available_balance()) == (-2, 2, day.balance)
    for row in shelf, day:
        with pytest.raises(InsufficientStock, match="0 of the 1"):
            row.take_stock()
        with pytest.raises(DatabaseError):
            type(row).objects.update(stock=F("stock") - 1)
    with pytest.raises(ValueError, match="cannot pass -9999999999999.99"):
        day.withdraw("0.01")


@on_each_database
def test_a_floor_that_is_a_sum_is_exact():
    escrow = Escrow.objects.create(balance=1, disputed="0.10")
    assert escrow.available_balance() == Decimal("0.90")
    Escrow.objects.update(pending="0.20")
    escrow.withdraw("0.70")
    with pytest.raises(InsufficientFunds):
        escrow.withdraw("0.01")


@on_each_database
def test_a_form_that_has_only_one_side_of_a_floor_explains_it():
    purse = Purse.objects.create(balance=-5, credit_limit=5)
    record = StockRecord.objects.create(sku="tea")
    for row, name, bad in (purse, "credit_limit", 4), (record, "allocated", 1):
        form = modelform_factory(type(row), fields=[name])
        assert "below its limit" in str(form({name: bad}, instance=row).errors)
        assert form({name: 5 if row is purse else 0}, instance=row).is_valid()


@pytest.mark.parametrize("model", [Purse, StockRecord, Bin, Day, Escrow])
def test_a_floors_constraint_survives_a_migration_file(model):
    for constraint in model._meta.constraints:
        code, imports = MigrationWriter.serialize(constraint)
        exec("\n".join(imports), names := {})
        assert eval(code, names) == constraint


def declare(*bases, **attributes):
    with isolate_apps("tests.app"):
        return type("Thing", bases, {"__module__": "tests.app.models", **attributes})


@pytest.mark.parametrize(
    "floor",
    [
        1.5,
        "low",
        True,
        "0.001",
        F("nothing"),
        F("balance"),
        F("id") * 0.5,
        Q(id=1),
        Sum("id"),
        models.Subquery(Item.objects.values("pk")),
    ],
    ids=lambda floor: str(floor)[:20].partition(" at ")[0],
)
def test_a_bad_floor_is_refused_when_the_model_is_declared(floor):
    with pytest.raises(ImproperlyConfigured, match="Thing.balance_floor must be"):
        declare(BalanceMixin, balance_floor=floor)


def test_settings_that_could_not_be_kept_are_refused():
    unsigned = models.PositiveIntegerField()
    with pytest.raises(ImproperlyConfigured, match="cannot go below zero"):
        declare(StockMixin, stock=unsigned, stock_floor=-1)
    with pytest.raises(ImproperlyConfigured, match="must be a bool"):
        declare(StockMixin, stock_journal="False")
    with pytest.raises(ImproperlyConfigured, match="Set stock_journal on the model"):
        declare(declare(StockMixin), stock_journal=True)


def test_a_model_that_uses_nothing_new_keeps_its_columns_and_constraints():
    def described(model):
        return [(each.name, each.condition) for each in model._meta.constraints]

    assert described(Item) == described(Ware) == []
    assert described(Account) == [("app_account_balance_gte_0", Q(balance__gte=0))]
    assert described(Legacy) == [
        ("app_legacy_qty_gte_0", Q(quantity__gte=0)),
        ("app_legacy_credit_gte_0", Q(credit__gte=0)),
    ]
    assert repr(described(Account)[0][1]) == "<Q: (AND: ('balance__gte', 0))>"
    assert type(Item._meta.get_field("stock")) is models.PositiveBigIntegerField


@pytest.fixture
def heard():
    events = []

    def receiver(sender, pk, field, amount, value, **kwargs):
        events.append((sender, pk, field, amount, value))

    counter_changed.connect(receiver)
    yield events
    counter_changed.disconnect(receiver)


@on_each_database
@pytest.mark.parametrize("model", [Item, Ware])
def test_the_signal_follows_each_commit(heard, model):
    row = model.objects.create(stock=9)
    with transaction.atomic():
        row.take_stock(key="k")
        with transaction.atomic():
            row.take_stock(5)
            transaction.set_rollback(True)
        assert heard == []
    row.take_stock(key="k")
    row.reserve_stock(2).cancel()
    row.reserve_stock(3).confirm()
    row.refresh_from_db()
    row.stock = 7
    row.save()
    changes = (-1, 8), (-2, 6), (2, 8), (-3, 5), (2, 7)
    assert heard == [(model, row.pk, "stock", *change) for change in changes]


@on_servers
def test_the_signal_waits_for_a_commit_by_hand(database, heard):
    item = Item.objects.create(stock=1)
    transaction.set_autocommit(False)
    item.take_stock()
    assert heard == []
    transaction.commit()
    transaction.set_autocommit(True)
    assert heard == [(Item, item.pk, "stock", -1, 0)]


@pytest.mark.stores("sqlite")
def test_a_receivers_error_does_not_pass_for_a_failed_change(database, caplog):
    def broken(**kwargs):
        raise KeyError("broken")

    item = Item.objects.create(stock=1)
    counter_changed.connect(broken)
    item.take_stock()
    counter_changed.disconnect(broken)
    assert (item.stock, "broken" in caplog.text) == (0, True)


@pytest.mark.stores("sqlite")
def test_a_template_cannot_change_anything(database):
    ware = Ware.objects.create(stock=5)
    reservation = ware.reserve_stock()
    engines["django"].from_string(
        "{% if ware.take_stock %}{% endif %}{{ ware.reserve_stock }}"
        "{{ r.confirm }}{{ r.cancel }}{{ r.acancel }}"
    ).render({"ware": ware, "r": reservation})
    assert (stored(ware), Reservation.objects.get().state) == ([4], "held")
    for mixin in StockMixin, BalanceMixin:
        methods = [
            n for n in vars(mixin) if n[0] != "_" and callable(getattr(mixin, n))
        ]
        for name in set(methods) - {"Meta"}:
            reads = re.search("available|entries|reserved|reservations", name)
            assert getattr(getattr(mixin, name), "alters_data", False) != bool(reads), (
                name
            )


@on_each_database
def test_each_new_method_has_an_async_twin():
    ware, a, b = Ware.objects.create(), Purse.objects.create(), Purse.objects.create()

    async def main():
        await Ware.aadd_stock_many({ware: 9}, key="k")
        await ware.aadd_stock(9, key="k")
        await (await ware.areserve_stock(2, ttl=60)).aconfirm(1)
        await (basket := await Ware.areserve_stock_many({ware: 3})).aextend(None)
        await basket.acancel()
        await a.adeposit(9, note="Gift")
        await Purse.atransfer_many({a: -2, b: 2})
        await (await a.areserve_funds(3)).aconfirm(to=b)
        assert await Reservation.objects.asweep() == 0
        notes = [entry.note async for entry in a.balance_entries()]
        return await ware.aavailable_stock(), await b.aavailable_balance(), notes[0]

    assert async_to_sync(main)() == (8, 5, "Gift")
