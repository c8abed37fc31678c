"""Editing a reservation, repeats that say so, and what is on hand."""

import pickle
from contextlib import ExitStack, suppress
from datetime import timedelta
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ValidationError
from django.db import connection, transaction
from django.db.models import Case, F, ProtectedError, Q, Value, When
from django.db.models.functions import Coalesce

from django_distlock import (
    ConditionFailed,
    CounterReserved,
    InsufficientFunds,
    InsufficientStock,
    KeyReused,
    ReservationEnded,
    VersionConflict,
    testing,
)
from django_distlock.models import Reservation, ReservedFunds, ReservedStock
from django_distlock.models.counters import reservations
from django_distlock.models.tables.counters import ReservedAmount
from django_distlock.signals import reservation_ended
from tests.app.counter_models import Bin, Crate, Purse, StockRecord, Ticket, Ware
from tests.app.models import Item
from tests.support.counters import (
    audit,
    await_row_waiter,
    expire,
    numbers,
    state,
    stored,
)
from tests.support.locks import in_thread, together
from tests.support.servers import eventually
from tests.support.stores.databases import sql

on_servers = pytest.mark.stores("postgresql", "mysql")


@pytest.fixture(autouse=True)
def wares(database):
    return [Ware.objects.create(stock=10) for _ in "abc"]


def story(row):
    return [(entry.kind, entry.amount) for entry in row.stock_entries()][1:]


def test_each_change_says_whether_it_acted(wares):
    tea, pot, _ = wares
    a, b = Purse.objects.create(balance=20), Purse.objects.create()
    sold, basket = tea.reserve_stock(), Ware.reserve_stock_many({tea: 1, pot: 1})
    dropped, funds = tea.reserve_stock(), a.reserve_funds(2)
    calls = [
        lambda: tea.take_stock(key="take"),
        lambda: tea.add_stock(1, key="add"),
        lambda: tea.set_stock(9, key="set"),
        lambda: Ware.take_stock_many({tea: 1, pot: 1}, key="take many"),
        lambda: Ware.add_stock_many({tea: 1, pot: 1}, key="add many"),
        lambda: Ware.set_stock_many({tea: 8, pot: 8}, key="set many"),
        lambda: a.deposit(1, key="deposit"),
        lambda: a.withdraw(1, key="withdraw"),
        lambda: a.set_balance(30, key="set"),
        lambda: a.transfer_to(b, 1, key="to"),
        lambda: Purse.transfer_many({a: -1, b: 1}, key="many"),
        lambda: basket.change({pot: 2}),
        lambda: funds.confirm(1, to=b),
        sold.confirm,
        basket.confirm,
        dropped.cancel,
    ]
    for call in calls:
        with transaction.atomic():
            assert call() is True
            transaction.set_rollback(True)
        assert call() is True
        assert call() is False
    assert Crate.objects.create(stock=1).take_stock() is True
    audit()


def test_of_concurrent_repeats_exactly_one_acts(wares, spawn):
    tea, pot, _ = wares
    held = [tea.reserve_stock() for _ in range(3)]
    held += [Ware.reserve_stock_many({tea: 1, pot: 1}) for _ in range(3)]

    def work():
        acted = []
        for n in range(3):
            acted += pot.add_stock(1, key=f"add {n}"), pot.set_stock(9, key=f"set {n}")
        acted += held[0].change(2), held[1].cancel()
        acted.append(transaction.atomic(held[3].cancel)())
        return acted + [transaction.atomic(held[n].confirm)() for n in (2, 4, 5)]

    answers = together(spawn, [work] * 3)
    assert [sum(each) for each in zip(*answers, strict=True)] == [1] * 12


def test_a_dead_reservation_is_never_handed_out(wares):
    tea = wares[0]
    tea.reserve_stock(key="cancelled").cancel()
    tea.reserve_stock(key="expired")
    with testing.advance("16m"):
        for _ in "before", "after the sweep":
            for key in "cancelled", "expired":
                with pytest.raises(ReservationEnded, match="new key") as caught:
                    tea.reserve_stock(key=key)
                assert (caught.value.key, caught.value.state) == (key, key)
            Reservation.objects.sweep()
    assert stored(tea) == [10]


def test_a_cart_is_edited_by_new_totals(wares):
    tea, pot, cup = wares
    cart = Ware.reserve_stock_many({tea: 2, pot: 1}, key="cart")
    deadline = cart.expires
    assert cart.change({tea: 3, pot.pk: 0, cup: 1}, note="Edited")
    assert [tea.stock, 10, cup.stock] == stored(*wares) == [7, 10, 9]
    again = Ware.reserve_stock_many({tea: 2, pot: 1}, key="cart")
    for copy in cart, again:
        assert (copy.amounts, copy.expires) == ({tea.pk: 3, cup.pk: 1}, deadline)
    assert story(pot) == [("reserve", -1), ("release", 1)]
    entry = cup.stock_entries().last()
    assert (entry.note, entry.key, entry.reservation_id) == ("Edited", "cart", cart.pk)

    assert cart.change({tea: 0, cup: 0})
    with pytest.raises(ValueError, match="nothing to confirm"):
        cart.confirm()
    cart.change({pot: 4}, ttl="1h")
    with testing.advance("59m"):
        assert not cart.change(4, ttl=None)
    with testing.advance("9d"):
        assert pot.reserved_stock() == 4
        assert cart.confirm()
    with pytest.raises(ReservationEnded, match="confirmed"):
        cart.change(1)
    assert stored(*wares) == [10, 6, 10]
    audit()


def test_an_edit_that_is_refused_changes_nothing(wares):
    tea, pot, cup = wares
    Ware.objects.filter(pk=cup.pk).update(on_sale=False)
    cart = Ware.reserve_stock_many({tea: 2, pot: 1})
    before = Reservation.objects.values().get()
    with transaction.atomic():
        with pytest.raises(InsufficientStock) as caught:
            cart.change({tea: 1, pot: 11}, ttl="1d")
        assert caught.value.shortages == [(pot.pk, 10, 9)]
        with pytest.raises(ConditionFailed):
            cart.change({tea: 1, cup: 1}, where=Q(on_sale=True))
        with pytest.raises(Ware.DoesNotExist):
            cart.change({tea: 1, 0: 1})
        for bad in 3, {tea: -1}, {tea: 1.5}, {tea: 1, tea.pk: 2}, {Purse(): 1}, None:
            with pytest.raises((TypeError, ValueError)):
                cart.change(bad)
    assert Reservation.objects.values().get() == before
    assert (cart.amounts, stored(*wares)) == ({tea.pk: 2, pot.pk: 1}, [8, 9, 10])
    with testing.advance("16m"), pytest.raises(ReservationEnded, match="expired"):
        cart.change({tea: 1}, ttl="1h")


def test_an_edit_takes_back_what_has_expired_and_drops_a_deleted_row(wares):
    tea, pot, _ = wares
    cart = Ware.reserve_stock_many({tea: 1, pot.pk: 2})
    expire(tea.reserve_stock(9))
    Ware.objects.filter(pk=pot.pk).delete()
    with pytest.raises(Ware.DoesNotExist):
        cart.change({pot: 3})
    cart.change({tea: 10, pot: 0})
    assert (cart.amounts, stored(tea)) == ({tea.pk: 10}, [0])


@pytest.mark.parametrize("total", [1, 10])
def test_a_deadline_that_passes_during_an_edit_makes_and_loses_nothing(wares, total):
    def pass_the_deadline(execute, sql, *args):
        if "outcome" in sql and sql.startswith("SELECT"):  # It has read the clock.
            later.enter_context(testing.advance("16m"))
        return execute(sql, *args)

    tea = wares[0]
    cart = tea.reserve_stock(5)
    tea.reserve_stock(5)
    with ExitStack() as later:
        with connection.execute_wrapper(pass_the_deadline):
            assert cart.change(total, where=Q(stock__gte=0))
        Reservation.objects.sweep()
    assert stored(tea) == [10]


@pytest.mark.parametrize("unseen", [False, True])
def test_an_old_instance_ends_what_is_held_now(wares, monkeypatch, unseen):
    if unseen:  # As if the edit came just before the lock.
        monkeypatch.setattr(reservations, "_read_amounts_again", lambda _: None)
    tea, pot, _ = wares
    cancelled, part, sold = (tea.reserve_stock() for _ in "abc")
    for each in Reservation.objects.all():
        each.change({tea: 2, pot: 3})
    assert cancelled.cancel()
    assert part.confirm({tea: 1})
    assert sold.confirm()
    assert sold.amounts == {tea.pk: 2, pot.pk: 3}
    assert [tea.available_stock(), pot.available_stock()] == [7, 7]
    assert stored(pot) == [1 if unseen else 7]
    Reservation.objects.sweep()
    assert (stored(tea, pot), state(cancelled)) == ([7, 7], "cancelled")
    audit()


def test_what_is_reserved_and_by_whom(wares):
    tea, pot, _ = wares
    first = tea.reserve_stock(2, ttl=None)
    second = Ware.reserve_stock_many({tea: 1, pot: 4})
    tea.reserve_stock().confirm()
    expire(tea.reserve_stock(3))
    assert (tea.reserved_stock(), list(tea.stock_reservations())) == (
        3,
        [first, second],
    )
    listed = Ware.objects.annotate(held=ReservedStock()).order_by("pk")
    assert [row.held for row in listed] == [3, 4, 0]
    purse = Purse.objects.create(balance=1)
    holds = [purse.reserve_funds("0.10"), purse.reserve_funds("0.20")]
    assert list(purse.balance_reservations()) == holds
    annotated = Purse.objects.annotate(held=ReservedFunds()).get()
    assert annotated.held == purse.reserved_funds() == Decimal("0.30")


def test_a_stocktaking_counts_what_is_reserved(wares):
    tea = wares[0]
    cancelled, late, gone = (tea.reserve_stock(2) for _ in "abc")
    expire(gone)
    tea.set_stock(7)
    assert (tea.stock, tea.available_stock(), tea.reserved_stock()) == (3, 3, 4)
    tea.set_stock(7, note="Counted again")
    cancelled.cancel()
    expire(late)
    Reservation.objects.sweep()
    assert stored(tea) == [7]
    assert story(tea)[3:6] == [("release", 2), ("set", -3), ("set", 0)]
    tea.set_stock(0, key="feed")
    with pytest.raises(KeyReused):
        tea.set_stock(1, key="feed")
    with pytest.raises(ConditionFailed):
        tea.set_stock(1, where=Q(on_sale=False))
    for bad in -1, 1.5, None, "many", 2**63:
        with pytest.raises((TypeError, ValueError)):
            tea.set_stock(bad)
    with pytest.raises(TypeError, match="cancel"):
        tea.set_stock(1, cancel="no")
    audit()


def test_a_count_below_what_is_held_is_refused_or_cancels_the_newest(wares):
    tea, pot, cup = wares
    oldest, other = tea.reserve_stock(3), cup.reserve_stock(1)
    basket, newest = Ware.reserve_stock_many({tea: 2, pot: 5}), tea.reserve_stock(1)
    with pytest.raises(InsufficientStock, match="cancel=True") as caught:
        Ware.set_stock_many({tea: 4, cup: 1})
    assert caught.value.shortages == [(tea.pk, 6, 4)]
    assert stored(*wares) == [4, 5, 9]
    Ware.set_stock_many({tea: 4, cup: 1}, cancel=True, note="Feed")
    states = [state(each) for each in (oldest, other, basket, newest)]
    assert states == ["held", "held", "cancelled", "cancelled"]
    assert stored(*wares) == [1, 10, 0]
    assert pot.stock_entries().last().note == "Feed"
    audit()


def test_what_is_on_hand_respects_each_kind_of_floor():
    purse = Purse.objects.create(balance=5, credit_limit=2)
    held = purse.reserve_funds("4.50")
    purse.set_balance("2.50")
    assert stored(purse) == [-2]
    with pytest.raises(InsufficientFunds, match="floor"):
        purse.set_balance(-3, cancel=True)
    assert state(held) == "held"
    purse.set_balance(-1, cancel=True)
    assert (stored(purse), state(held)) == ([-1], "cancelled")
    shelf = Bin.objects.create(warehouse="a,b", number=1, stock=1, back_orders=2)
    shelf.reserve_stock(3)
    shelf.set_stock(2)
    assert shelf.stock == -1


@on_servers
@pytest.mark.parametrize("way", ["set", "update"])
def test_a_count_that_waited_for_a_reservation_sees_it(wares, spawn, way):
    tea = wares[0]
    with transaction.atomic():
        held = tea.reserve_stock(4)
        if way == "set":
            count = spawn(tea.set_stock, 10)
        else:
            count = spawn(lambda: Ware.objects.update(stock=10))
        await_row_waiter()
    with suppress(CounterReserved):
        count.result()
    held.cancel()
    assert stored(tea) == [10]


@on_servers
def test_a_long_feed_locks_its_rows_in_key_order(spawn):
    with connection.cursor() as cursor:
        rows = f"SELECT n + 1000000, 0, true FROM {numbers(9000)}"
        cursor.execute(f"INSERT INTO app_ware (id, stock, on_sale) {rows}")
        if connection.vendor == "mysql":  # So that it knows the table to be large.
            cursor.execute("ANALYZE TABLE app_ware")
    backwards = range(1_001_200, 1_000_000, -1)
    with transaction.atomic():
        Ware(pk=backwards[-1]).add_stock(1)
        feed = spawn(Ware.add_stock_many, dict.fromkeys(backwards, 1))
        await_row_waiter()
        assert Ware.objects.select_for_update(nowait=True).get(pk=backwards[0])
    assert feed.result()


def upsert(row):
    named = connection.features.supports_update_conflicts_with_target
    type(row).objects.bulk_create(
        [type(row)(pk=row.pk, stock=row.stock)],
        update_conflicts=True,
        update_fields=["stock"],
        unique_fields=["pk"] if named else None,
    )


ASSIGNMENTS = {
    "save": lambda row: row.save(),
    "bulk_update": lambda row: type(row).objects.bulk_update([row], ["stock"]),
    "update": lambda row: type(row).objects.filter(pk=row.pk).update(stock=row.stock),
    "upsert": upsert,
}


@pytest.mark.parametrize("way", ASSIGNMENTS)
def test_a_number_cannot_be_assigned_while_some_is_reserved(way):
    for model in (Item, Crate, Ware) if way == "upsert" else (Item, Crate, Ticket):
        row, other = model.objects.create(stock=10), model.objects.create(stock=10)
        held = model.reserve_stock_many({row.pk: 4})
        row.stock = other.stock = 12
        with transaction.atomic():
            for _ in "held", "expired":
                with pytest.raises(CounterReserved, match="set_stock.*add_stock") as e:
                    ASSIGNMENTS[way](row)
                expire(held)
            ASSIGNMENTS[way](other)
        error = pickle.loads(pickle.dumps(e.value))
        assert isinstance(error, VersionConflict)
        assert (error.pk, error.field, error.reserved) == (row.pk, "stock", 4)
        assert stored(row, other) == [6, 12]
        Reservation.objects.sweep()
        ASSIGNMENTS[way](row)
        assert stored(row) == [12]


def test_saving_a_count_that_nobody_has_reserved_is_one_statement(
    django_assert_num_queries,
):
    row = Item.objects.create(stock=10)
    row.stock = 12
    with django_assert_num_queries(1):
        row.save()
    assert stored(row) == [12]


@pytest.mark.stores("postgresql", "mysql")
def test_a_save_that_waits_for_a_reservation_is_refused(database):
    is_waiting = {
        "postgresql": "SELECT 1 FROM pg_locks WHERE NOT granted",
        "mysql": "SELECT 1 FROM information_schema.processlist"
        " WHERE info LIKE 'UPDATE `app_item`%'",
    }[database]
    row = Item.objects.create(stock=10)
    row.stock = 12
    with transaction.atomic():
        Item.reserve_stock_many({row.pk: 4})
        saving = in_thread(row.save)
        eventually(lambda: sql(is_waiting))
    assert isinstance(saving.exception(20), CounterReserved)
    assert stored(row) == [6]


@pytest.mark.stores("postgresql", "mysql")
def test_a_save_does_not_wait_for_a_sale_that_is_being_confirmed():
    row = Item.objects.create(stock=10)
    reservation = row.reserve_stock(4)
    row.stock = 12
    with transaction.atomic():
        reservation.confirm()
        assert isinstance(in_thread(row.save).exception(10), CounterReserved)


def test_relative_changes_and_other_fields_stay_allowed(wares):
    tea, pot, _ = wares
    tea.reserve_stock(4)
    tea.on_sale = False
    tea.save()
    pot.stock = 3
    Ware.objects.bulk_update([tea, pot], ["stock", "on_sale"])
    tea.stock = F("stock") + 1
    tea.save()
    only_tea = Ware.objects.filter(pk=tea.pk)
    only_tea.update(stock=Coalesce("stock", 0, output_field=Ware.stock.field) + 1)
    assert stored(tea, pot) == [8, 3]
    some = Case(
        When(pk=tea.pk, then=Value(5)),
        default=F("stock"),
        output_field=Ware.stock.field,
    )
    for absolute in Value(5), F("id") + 1, some:
        with pytest.raises(CounterReserved):
            only_tea.update(stock=absolute)


def test_an_expired_reservation_does_not_count_against_a_condition(wares):
    tea, pot, _ = wares
    for take in tea.take_stock, lambda **o: Ware.take_stock_many({tea: 1, pot: 1}, **o):
        expire(tea.reserve_stock(6))
        with pytest.raises(ConditionFailed):
            take(where=Q(stock__lt=5))
        take(where=Q(stock__gte=9))
    assert stored(tea) == [8]
    audit()


@pytest.mark.parametrize("way", ["save", "update", "bulk_update"])
def test_an_expired_reservation_does_not_count_against_a_raised_floor(way):
    record = StockRecord.objects.create(sku="tea", on_hand=5, allocated=0)
    held = record.reserve_stock(4)
    record.allocated = 3
    with pytest.raises(ValidationError):
        record.full_clean()
    expire(held)
    record.full_clean()
    if way == "save":
        record.save()
    elif way == "update":
        StockRecord.objects.update(allocated=3)
    else:
        StockRecord.objects.bulk_update([record], ["allocated", "on_hand"])
    assert (stored(record), record.available_stock()) == ([5], 2)
    audit()


def test_only_a_reservation_that_still_holds_is_protected(wares):
    tea, pot, _ = wares
    first, second, third = (Ware.reserve_stock_many({tea: 3, pot: 1}) for _ in "abc")
    expire(first, second)
    first.delete()
    with pytest.raises(ProtectedError):
        Reservation.objects.all().delete()
    expire(third)
    Reservation.objects.filter(state="held").delete()
    assert list(Reservation.objects.all()) == [second]
    assert (stored(tea, pot), ReservedAmount.objects.count()) == ([10, 10], 0)


def test_the_signal_is_sent_once_for_each_ending_after_its_commit(wares):
    def receiver(sender, reservation, **kwargs):
        heard.append((sender, reservation.note, reservation.state))
        assert reservation.ended

    tea, pot, cup = wares
    heard = []
    reservation_ended.connect(receiver)
    sold, dropped = tea.reserve_stock(note="sold"), tea.reserve_stock(note="dropped")
    with transaction.atomic():
        dropped.confirm()
        transaction.set_rollback(True)
    with transaction.atomic():
        for _ in range(2):
            sold.confirm()
            dropped.cancel()
        assert heard == []
    expire(Ware.reserve_stock_many({tea: 9, pot: 1}, note="taken back"))
    tea.take_stock()
    expire(cup.reserve_stock(note="swept"))
    Reservation.objects.sweep()
    cup.reserve_stock(note="counted")
    cup.set_stock(0, cancel=True)
    reservation_ended.disconnect(receiver)
    assert heard == [
        (Ware, "sold", "confirmed"),
        (Ware, "dropped", "cancelled"),
        (Ware, "taken back", "expired"),
        (Ware, "swept", "expired"),
        (Ware, "counted", "cancelled"),
    ]


def test_advance_moves_the_one_clock_of_entries_and_reservations(wares):
    tea, pot, _ = wares
    opened = tea.stock_entries().get().at
    with testing.advance("1d"), testing.advance(timedelta(days=2)):
        single = tea.reserve_stock()
        basket = Ware.reserve_stock_many({tea: 1, pot: 1})
    times = [entry.at for entry in tea.stock_entries()][1:]
    assert times == [single.created, basket.created]
    assert (single.created - opened).days == 3
    assert (tea.reserve_stock().created - opened).days == 0
    for bad in "soon", -1, float("inf"):
        with pytest.raises(ValueError, match="duration|century"), testing.advance(bad):
            pass


def test_each_cart_method_has_an_async_twin(wares):
    tea, pot, _ = wares
    purse = Purse.objects.create()

    async def main():
        cart = await tea.areserve_stock(2)
        assert await cart.achange({pot: 1}, ttl="1h")
        assert await tea.aset_stock(3)
        assert await Ware.aset_stock_many({pot: 1})
        assert await purse.aset_balance(9)
        assert await Purse.aset_balance_many({purse: 5})
        assert await (await purse.areserve_funds(1)).achange(4)
        return await tea.areserved_stock(), await purse.areserved_funds()

    assert async_to_sync(main)() == (2, 4)
    assert stored(tea, pot, purse) == [1, 0, 1]
