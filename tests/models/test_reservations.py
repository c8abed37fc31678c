"""A reservation ends exactly once, whatever else happens at that moment."""

import os
import pickle
import time
import uuid
from contextlib import nullcontext, suppress
from datetime import date, timedelta
from decimal import Decimal
from functools import partial
from itertools import count

import pytest
from django.db import Error, connection, transaction
from django.db.models import F, ProtectedError, Q
from django.db.models.functions import Now, TruncDay
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from django_distlock import (
    CounterReserved,
    InsufficientStock,
    KeyReused,
    ReservationEnded,
)
from django_distlock.models import AvailableBalance, AvailableStock, Reservation
from django_distlock.models.counters import ledger
from django_distlock.models.tables.counters import ReservedAmount
from tests.app.counter_models import Bin, Crate, Day, Purse, StockRecord, Ticket, Ware
from tests.app.models import Item, Legacy
from tests.support.counters import audit, await_row_waiter, expire, state, stored
from tests.support.locks import together
from tests.support.proxy import Proxy
from tests.support.servers import eventually

on_servers = pytest.mark.stores("postgresql", "mysql")


@pytest.fixture(autouse=True)
def the_journal_adds_up(database):
    yield
    audit()


@pytest.fixture
def ware():
    return Ware.objects.create(stock=5)


def test_a_reservation_takes_its_amount_at_once_and_can_be_found(ware):
    made = ware.reserve_stock(2, key="cart:42", note="Ann")
    found = Reservation.objects.get(key="cart:42", state="held")
    assert ware.stock == 3 == stored(ware)[0]
    assert (found, found.expires, found.amounts) == (made, made.expires, {ware.pk: 2})
    assert (
        abs(made.expires - timezone.now() - timedelta(minutes=15)).total_seconds() < 9
    )
    assert not Reservation.objects.filter(key="CART:42").exists()
    pickle.loads(pickle.dumps(made)).confirm()
    again = ware.reserve_stock(2, key="cart:42", ttl=1)
    assert (again, again.state, ware.stock) == (made, "confirmed", 3)
    with pytest.raises(KeyReused):
        ware.reserve_stock(1, key="cart:42")
    with pytest.raises(TypeError, match="confirm"):
        found.save()
    with pytest.raises(ProtectedError):
        ware.reserve_stock().delete()


def test_keys_that_differ_by_a_final_space_are_told_apart(ware):
    made = {key: ware.reserve_stock(key=key) for key in ("cart", "cart ")}
    for key, reservation in made.items():
        assert Reservation.objects.get(key=key) == reservation
        assert ware.reserve_stock(key=key) == reservation
        assert ware.stock_entries().filter(key=key).count() == 1


@pytest.mark.stores("mysql")
@pytest.mark.parametrize("collation", ["utf8mb4_bin", "utf8mb4_unicode_ci"])
def test_records_are_found_whatever_the_connections_collation(collation):
    record = StockRecord.objects.create(sku="thé", on_hand=5)
    expire(record.reserve_stock(2))
    with connection.cursor() as cursor:
        cursor.execute(f"SET NAMES utf8mb4 COLLATE {collation}")
    assert record.available_stock() == 5


def test_a_change_that_is_for_good_refuses_a_ttl(ware):
    for name in "ttl", "kye":
        with pytest.raises(TypeError, match=f"^Unexpected keyword argument '{name}'"):
            ware.take_stock(**{name: "10m"})
    assert stored(ware) == [5]


def test_deadlines_can_be_compared_and_set_as_datetimes_are(ware):
    soon, later = ware.reserve_stock(ttl="1h"), ware.reserve_stock(2, ttl="5d")
    day, found = timedelta(days=1), Reservation.objects.order_by("pk").filter
    assert not found(expires__lt=Now())
    assert list(found(expires__gte=Now())) == [soon, later]
    assert list(found(expires__range=(Now(), Now() + day))) == [soon]
    assert list(found(expires__gt=F("created") + day)) == [later]
    assert list(found(expires__gt=date.today() + 3 * day)) == [later]
    with pytest.raises(TypeError, match="Use a datetime"):
        found(expires__lt=TruncDay(Now()))
    found(pk=later.pk).update(expires=F("expires") - 6 * day)
    assert found(pk=later.pk).get().expires == later.expires - 6 * day
    assert ware.available_stock() == 4
    found(pk=soon.pk).update(expires=Now())
    assert abs(found(pk=soon.pk).get().expires - timezone.now()) < day
    assert Reservation.objects.sweep() == 2


ENDINGS = {
    "confirm": (lambda r: r.confirm(), "confirmed", 2),
    "confirm less": (lambda r: r.confirm(1), "confirmed", 4),
    "cancel": (lambda r: r.cancel(), "cancelled", 5),
    "expire": (lambda r: (expire(r), Reservation.objects.sweep()), "expired", 5),
}


@pytest.mark.parametrize("first", ENDINGS)
def test_only_the_same_ending_may_be_repeated(ware, first):
    reservation = ware.reserve_stock(3)
    end, ended, left = ENDINGS[first]
    stale = Reservation.objects.get()
    end(reservation)
    attempts = {name: ending[0] for name, ending in ENDINGS.items()}
    with transaction.atomic():
        for name, attempt in (attempts | {"extend": lambda r: r.extend(9)}).items():
            if name in (first, "expire") or (first, name) == ("expire", "cancel"):
                attempt(stale)
                continue
            with pytest.raises(ReservationEnded) as caught:
                attempt(stale)
            assert (caught.value.pk, caught.value.state) == (stale.pk, ended)
    assert (stale.state, state(stale), stored(ware)) == (ended, ended, [left])
    assert not ReservedAmount.objects.exists()


def test_the_deadline_passes_on_the_databases_clock(ware, monkeypatch, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Pacific/Auckland"
    kept, short = ware.reserve_stock(2, ttl="1h"), ware.reserve_stock(3, ttl="50ms")
    assert 59 < (kept.expires - timezone.now()) / timedelta(minutes=1) <= 60
    monkeypatch.setattr(time, "time", lambda: 4e9)
    eventually(lambda: ware.available_stock() == 3)
    for attempt in short.confirm, lambda: short.extend("1h"):
        with pytest.raises(ReservationEnded, match="already expired"):
            attempt()
    kept.confirm()
    short.cancel()
    assert (short.state, stored(ware)) == ("expired", [3])


def test_an_extension_counts_from_now_and_may_be_endless(ware):
    reservation = ware.reserve_stock(5, ttl="1d")
    reservation.extend(None)
    assert reservation.expires is Reservation.objects.get().expires is None
    reservation.extend(timedelta(milliseconds=1))
    assert reservation.expires == Reservation.objects.get().expires
    eventually(lambda: ware.available_stock() == 5)
    endless = ware.reserve_stock(5, ttl=None)
    assert (Reservation.objects.sweep(), ware.available_stock()) == (0, 0)
    endless.confirm()


def test_funds_can_be_confirmed_in_part_passed_on_and_split():
    buyer, seller, platform = (Purse.objects.create(balance=n) for n in (100, 0, 0))
    whole, part, split = (buyer.reserve_funds("25.00") for _ in range(3))
    for _ in range(2):
        whole.confirm(to=seller)
        part.confirm("20.00", to=seller.pk)
        split.confirm(to={seller: "22.50", platform: "2.50"})
    for other in whole.confirm, lambda: whole.confirm(to=platform):
        with pytest.raises(ReservationEnded):
            other()
    assert stored(buyer, seller, platform) == [30, Decimal("67.50"), Decimal("2.50")]
    assert [seller.balance, platform.balance] == stored(seller, platform)


def test_a_bad_confirmation_leaves_the_reservation_held(ware):
    buyer, seller = Purse.objects.create(balance=9), Purse.objects.create()
    full = Purse.objects.create(balance="9999999999999.99")
    funds = buyer.reserve_funds(5)
    for amount in 6, 0, -1, 1.0, "0.001", {seller: 1}:
        with pytest.raises((TypeError, ValueError)):
            funds.confirm(amount)
    for to in buyer, ware, {seller: 4}, {seller: 6, full: -1}, full, "nobody":
        with pytest.raises((TypeError, ValueError)):
            funds.confirm(to=to)
    with pytest.raises(Purse.DoesNotExist):
        funds.confirm(to=Purse().pk)
    assert (funds.state, state(funds), stored(buyer, seller)) == (
        "held",
        "held",
        [4, 0],
    )
    funds.confirm("5.00")
    funds.confirm()


def test_a_basket_is_reserved_whole_and_may_be_confirmed_in_part(ware):
    pot = Ware.objects.create(stock=1)
    with pytest.raises(InsufficientStock):
        Ware.reserve_stock_many({ware: 2, pot: 2})
    basket = Ware.reserve_stock_many({ware: 3, pot.pk: 1})
    with pytest.raises(ValueError, match="several rows"):
        basket.confirm(1)
    basket.confirm({ware: 2})
    Ware.reserve_stock_many({ware: 1, pot: 1}).confirm()
    assert stored(ware, pot) == [2, 0]


def test_a_change_that_falls_short_takes_back_only_its_own_rows(ware):
    pot, cup = Ware.objects.create(stock=1), Ware.objects.create(stock=1)
    old = Ware.reserve_stock_many({ware: 4, pot: 1})
    expire(old)
    free = Ware.objects.annotate(free=AvailableStock()).order_by("pk")
    assert [(row.stock, row.free) for row in free] == [(1, 5), (0, 1), (1, 1)]
    with pytest.raises(InsufficientStock) as caught:
        Ware.take_stock_many({ware: 6, cup: 2})
    assert caught.value.shortages == [(ware.pk, 6, 5), (cup.pk, 2, 1)]
    Ware.reserve_stock_many({ware: 5, cup: 1})
    assert (state(old), stored(ware, pot, cup)) == ("expired", [0, 0, 0])
    assert list(free.filter(free__gt=0)) == [pot]
    Reservation.objects.sweep()
    assert stored(ware, pot, cup) == [0, 1, 0]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Item.objects.create(stock=5),
        lambda n: Ticket.objects.create(stock=5),
        lambda n: StockRecord.objects.create(sku=f"50%, 'é' {n}", on_hand=5),
        lambda n: Bin.objects.create(warehouse="a,1%2C", number=n, stock=5),
        lambda n: Day.objects.create(date=date(2030, 1, n), stock=7),
    ],
    ids=["int", "child", "text", "composite", "date"],
)
def test_any_kind_of_primary_key_will_do(make):
    row, other = make(1), make(2)
    model = type(row)
    expire(row.reserve_stock(2), model.reserve_stock_many({row: 3, other.pk: 1}))
    other.reserve_stock(2).confirm(1, to=row)
    free = model.objects.annotate(free=AvailableStock()).values_list("free", flat=True)
    assert sorted(free.all()) == [4, 6]
    row.take_stock(6)
    Reservation.objects.sweep()
    assert sorted(free.all()) == [row.available_stock(), other.available_stock()]


def test_expired_funds_count_as_free_to_the_cent():
    purse = Purse.objects.create(balance="0.30", credit_limit="0.10")
    expire(purse.reserve_funds("0.10"), purse.reserve_funds("0.20"))
    annotated = Purse.objects.annotate(free=AvailableBalance())
    assert purse.available_balance() == annotated.get().free == Decimal("0.40")
    assert annotated.filter(free=Decimal("0.40")).exists()
    purse.withdraw("0.40")


def test_a_row_may_be_deleted_while_it_is_reserved(ware):
    pot = Ware.objects.create(stock=9)
    sold, cancelled, late = (Ware.reserve_stock_many({ware: 1, pot: 2}) for _ in "abc")
    ware.delete()
    sold.confirm({pot: 1})
    cancelled.cancel()
    expire(late)
    assert Reservation.objects.sweep() == 1
    assert stored(pot) == [8]
    assert not ReservedAmount.objects.exists()


def test_a_new_row_inherits_nothing_from_a_deleted_one_with_its_key():
    old = StockRecord.objects.create(sku="tea", on_hand=5)
    cancelled, late = old.reserve_stock(2), old.reserve_stock(2)
    old.delete()
    new = StockRecord.objects.create(sku="tea", on_hand=1)
    cancelled.cancel()
    expire(late)
    assert (new.available_stock(), Reservation.objects.sweep()) == (1, 1)
    assert [entry.amount for entry in new.stock_entries()] == stored(new) == [1]


def _save_a_copy(model, **values):
    row = model.objects.create(**values | {"pk": None})
    row.pk = values["pk"]
    row.save()


def _insert_or_replace(model, **values):
    named = connection.features.supports_update_conflicts_with_target
    model.objects.bulk_create(
        [model(**values)],
        update_conflicts=True,
        update_fields=["stock"],
        unique_fields=["pk"] if named else None,
    )


INSERTS = {
    "create": lambda model, **values: model.objects.create(**values),
    "save": lambda model, **values: model(**values).save(),
    "copy": _save_a_copy,
    "bulk": lambda model, **values: model.objects.bulk_create([model(**values)]),
    "ignoring": lambda model, **values: model.objects.bulk_create(
        [model(**values)], ignore_conflicts=True
    ),
    "replacing": _insert_or_replace,
}


@pytest.mark.parametrize("way", INSERTS)
def test_a_key_that_is_used_again_inherits_nothing_with_or_without_a_journal(way):
    for model in Crate, Ware:
        old = model.objects.create(stock=5)
        cancelled, late = old.reserve_stock(2), old.reserve_stock(2)
        model.objects.all().delete()
        INSERTS[way](model, pk=old.pk, stock=1)
        old.reserve_stock().cancel()  # The new row's own reservations do come back.
        cancelled.cancel()
        expire(late)
        assert (old.available_stock(), Reservation.objects.sweep()) == (1, 1)
        assert stored(old) == [1]


@pytest.mark.parametrize("way", ["ignoring", "replacing"])
def test_a_row_that_is_not_new_keeps_its_reservations(way):
    row = Crate.objects.create(stock=5)
    held = row.reserve_stock(2)
    with pytest.raises(CounterReserved) if way == "replacing" else nullcontext():
        INSERTS[way](Crate, pk=row.pk, stock=3)
    held.cancel()
    assert stored(row) == [5]


def test_a_deleted_row_that_an_old_copy_brings_back_is_a_new_row():
    for model in Crate, Ware:
        old_copy = model.objects.create(stock=5)
        held = model.reserve_stock_many({old_copy.pk: 2})
        model.objects.all().delete()
        old_copy.save()
        held.cancel()
        assert stored(old_copy) == [5]


@on_servers
@pytest.mark.parametrize("way", ["ignoring", "replacing"])
def test_a_row_that_a_rival_inserts_first_keeps_its_records(spawn, way):
    for model, key in (Crate, uuid.uuid4()), (Ware, 7):
        with transaction.atomic():
            held = model.objects.create(pk=key, stock=5).reserve_stock(2)
            late = spawn(partial(INSERTS[way], model, pk=key, stock=3))
            await_row_waiter()
        with pytest.raises(CounterReserved) if way == "replacing" else nullcontext():
            late.result()
        held.cancel()
        assert model.objects.get().stock == 5
    assert [entry.amount for entry in Ware(pk=7).stock_entries()] == [5, -2, 2]


def test_an_automatic_or_random_key_costs_an_insert_no_query():
    for model in Item, Crate:
        with CaptureQueriesContext(connection) as queries:
            model.objects.create()
            model.objects.bulk_create([model()])
        assert not any("distlock" in query["sql"] for query in queries)


def test_a_backlog_does_not_stall_a_sale(monkeypatch):
    monkeypatch.setattr(ledger, "FIRST_BATCH", 3)
    monkeypatch.setattr(ledger, "BATCH", 7)
    ware = Ware.objects.create(stock=40)
    expire(*(ware.reserve_stock() for _ in range(40)))
    ware.take_stock()
    assert ReservedAmount.objects.count() == 37
    with CaptureQueriesContext(connection) as queries:
        with pytest.raises(InsufficientStock, match="39 of the 40"):
            ware.take_stock(40)
    assert sum(query["sql"].startswith("DELETE") for query in queries) == 1
    ware.take_stock(15)
    assert Reservation.objects.sweep() == 20
    assert stored(ware) == [24]


def test_a_row_that_is_too_full_does_not_stop_a_sweep(ware, caplog):
    full, other = (Legacy.objects.create(quantity=1) for _ in "ab")
    expire(full.reserve_stock(), other.reserve_stock(), ware.reserve_stock())
    full.add_stock(2**63 - 1 if connection.vendor == "sqlite" else 2**15 - 1)
    Reservation.objects.sweep()
    assert stored(other, ware) == [1, 5]
    assert "cannot be given back" in caplog.text


def test_a_rollback_undoes_each_call(ware):
    with transaction.atomic():
        undone = ware.reserve_stock(key="k")
        transaction.set_rollback(True)
    reservation = ware.reserve_stock(3, key="k")
    with pytest.raises(Reservation.DoesNotExist):
        undone.confirm()
    expires = reservation.expires
    for call in [lambda r: r.extend(None)] + [end for end, *_ in ENDINGS.values()]:
        with transaction.atomic():
            call(reservation)
            transaction.set_rollback(True)
        for copy in reservation, Reservation.objects.get():
            assert (copy.state, copy.expires, stored(ware)) == ("held", expires, [2])


@on_servers
@pytest.mark.parametrize("rows", [1, 2])
def test_confirming_in_full_does_not_wait_for_the_row(ware, spawn, rows):
    wares = [ware, Ware.objects.create(stock=5)][:rows]
    mine, theirs = (Ware.reserve_stock_many(dict.fromkeys(wares, 1)) for _ in "ab")
    with transaction.atomic():
        mine.confirm()
        spawn(lambda: ware.reserve_stock().cancel()).result(20)
        ware.take_stock()
        spawn(theirs.confirm).result(20)


@on_servers
@pytest.mark.parametrize("commit", [True, False])
def test_a_confirmation_that_began_in_time_is_not_sold_again(ware, spawn, commit):
    def buy():
        while True:
            yield
            with suppress(InsufficientStock):
                ware.take_stock(5)
                return "bought"
            yield Reservation.objects.sweep()

    buyer = spawn(buy)
    buyer.result()
    reservation = ware.reserve_stock(5, ttl=1)
    with transaction.atomic():
        reservation.confirm()
        eventually(lambda: timezone.now() > reservation.expires)
        assert buyer.step() == 0
        transaction.set_rollback(not commit)
    buyer.step()
    assert buyer.step() == (0 if commit else "bought")


@on_servers
@pytest.mark.parametrize("attempt", ["confirm", "cancel"])
@pytest.mark.parametrize("rows", [1, 2])
def test_what_a_sale_has_taken_back_cannot_be_had_again(ware, spawn, attempt, rows):
    wares = [ware, Ware.objects.create(stock=5)][:rows]
    reservation = Ware.reserve_stock_many(dict.fromkeys(wares, 5))
    # As if the clock passed the deadline between a look at it and the next lock.
    ReservedAmount.objects.update(expires=0)
    holder = spawn(lock_reservation, reservation.pk)
    holder.result()
    with transaction.atomic():
        ware.take_stock(5)
        holder.step()
        late = spawn(getattr(reservation, attempt))
        await_row_waiter()
    with pytest.raises(ReservationEnded) if attempt == "confirm" else nullcontext():
        late.result()
    Reservation.objects.sweep()
    assert (state(reservation), stored(*wares)) == ("expired", [0, 5][:rows])


def lock_reservation(pk):
    with transaction.atomic():
        yield bool(Reservation.objects.select_for_update().get(pk=pk))


def test_rivals_end_each_reservation_exactly_once(spawn):
    a, b = Ware.objects.create(stock=20), Ware.objects.create(stock=20)
    held = [Ware.reserve_stock_many({a: 1, b: 1}) for _ in range(10)]
    held += [row.reserve_stock() for row in (a, b) for _ in range(10)]

    def end(method):
        done = set()
        for reservation in held:
            with suppress(ReservationEnded):
                getattr(reservation, method)()
                done.add(reservation.pk)
        return done

    def buy():
        sold = 0
        for reservation in held:
            with suppress(ReservationEnded):
                reservation.extend("2ms")
            with suppress(InsufficientStock):
                Ware.take_stock_many({b: 1, a: 1})
                sold += 2
        return sold

    jobs = [lambda m=m: end(m) for m in ("confirm", "confirm", "cancel")]
    confirmed, again, cancelled, sold = together(spawn, [*jobs, buy])
    Reservation.objects.sweep()
    assert confirmed == again == {r.pk for r in held if state(r) == "confirmed"}
    assert not confirmed & cancelled
    sold += sum(len(r.amounts) for r in held if r.pk in confirmed)
    assert sum(stored(a, b)) + sold == 40


def checkout(a, b, key):
    a.reserve_funds(5, key=key).confirm(3, to=b)
    a.reserve_funds(1, key=f"{key} again").confirm()
    a.transfer_to(b, 1, key=f"{key} tip")


def crash_after(statements, a, b):
    counted = count(1)

    def count_down(execute, *args):
        result = execute(*args)
        if next(counted) == statements:
            os._exit(1)
        return result

    with connection.execute_wrapper(count_down):
        checkout(a, b, f"{statements}")
    return "finished"


@pytest.mark.slow
def test_a_crash_at_any_statement_is_mended_by_running_it_again(spawn):
    a, b = Purse.objects.create(balance=1000), Purse.objects.create()

    for statements in count(1):
        try:
            finished = spawn(crash_after, statements, a, b).result()
        except EOFError:
            finished = False
        held = sum(each.amount for each in ReservedAmount.objects.all())
        assert 0 <= 1000 - sum(stored(a, b)) - held - (statements - 1) <= 1
        checkout(a, b, f"{statements}")
        assert stored(a, b) == [1000 - 5 * statements, 4 * statements]
        if finished:
            break
    assert statements > 10


@on_servers
@pytest.mark.parametrize("step", range(3))
def test_a_commit_whose_reply_is_lost_can_be_sent_again(store, step):
    a, b = Purse.objects.create(balance=10), Purse.objects.create()
    earlier = a.reserve_funds(1)
    # On PostgreSQL, the first two are one statement that commits itself.
    call, alone = (
        (lambda: a.reserve_funds(2, key="k"), b"WITH changed"),
        (earlier.confirm, b"WITH sold"),
        (transaction.atomic(lambda: a.transfer_to(b, 2, key="k")), b"COMMIT"),
    )[step]
    with Proxy(store.database["PORT"]) as proxy:
        store.configure({"PORT": proxy.port})
        if connection.vendor == "mysql":  # On MariaDB, the first is one as well.
            block = connection.mysql_is_mariadb and step == 0
            alone = b"BEGIN NOT ATOMIC" if block else b"\x03COMMIT"
        proxy.drop_reply_to(alone)
        with pytest.raises(Error):
            call()
        store.configure()
    after = stored(a, b), [r.state for r in Reservation.objects.order_by("pk")]
    assert after != ([9, 0], ["held"])
    call()
    assert after == (
        stored(a, b),
        [r.state for r in Reservation.objects.order_by("pk")],
    )


@pytest.mark.stores("mysql")
def test_a_snapshot_that_is_out_of_date_decides_nothing(store, ware, spawn):
    store.configure({"OPTIONS": {"isolation_level": "repeatable read"}})
    if connection.mysql_is_mariadb and connection.mysql_version >= (11, 6):
        connection.cursor().execute("SET innodb_snapshot_isolation = OFF")
    sold, late = ware.reserve_stock(1), ware.reserve_stock(2)
    expire(late)
    with transaction.atomic():
        assert stored(ware) == [2]
        spawn(lambda: (sold.confirm(), ware.reserve_stock(4, key="k"))).result()
        assert ware.reserve_stock(4, key="k").state == "held"
        sold.confirm()
        late.cancel()
        with pytest.raises(ReservationEnded):
            sold.cancel()
        with pytest.raises(InsufficientStock):
            ware.take_stock()
    assert stored(ware) == [0]


@pytest.mark.stores("postgresql", "pgbouncer")
def test_behind_a_pooler_and_with_server_side_binding(store):
    if store.name == "postgresql" and hasattr(connection.Database, "ClientCursor"):
        store.configure({"OPTIONS": {"server_side_binding": True}})
    a, b = Purse.objects.create(balance=20), Purse.objects.create()
    checkout(a, b, "k")
    expire(a.reserve_funds(15, ttl=None))
    a.withdraw("0.50", key="fee", where=Q(credit_limit=0))
    assert [a.available_balance(), b.available_balance()] == [Decimal("14.50"), 4]


@on_servers
def test_a_confirmation_does_not_deadlock_with_the_sale_that_beats_it(ware, spawn):
    reservation = ware.reserve_stock(5)
    ReservedAmount.objects.update(expires=0)  # The clock passes it, as above.
    late = []

    def confirm_before_the_delete(execute, sql, *args):
        if sql.startswith("DELETE"):
            late.append(spawn(reservation.confirm))
            await_row_waiter()
        return execute(sql, *args)

    with connection.execute_wrapper(confirm_before_the_delete):
        ware.take_stock(5)
    with pytest.raises(ReservationEnded):
        late[0].result()
