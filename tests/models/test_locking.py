import asyncio
import threading
from contextlib import contextmanager

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connection, transaction
from django.db.models import Count, Exists, F, OuterRef, Q, Subquery
from django.db.models.functions import Coalesce
from django.test.utils import CaptureQueriesContext

from django_distlock import (
    BackendUnavailable,
    Deadlock,
    LockLost,
    LockTimeout,
    VersionConflict,
    retry_on_conflict,
    signals,
    testing,
)
from django_distlock.db import retries
from django_distlock.db.raw import run_raw
from django_distlock.db.retries import row_wait
from tests.app.models import Book, Hold, Item, Legacy, Poster, Shelf, Tally
from tests.support.locks import in_thread, is_free
from tests.support.servers import eventually
from tests.support.stores.databases import sql

pytestmark = pytest.mark.usefixtures("database")


def succeeds(action):
    """Return whether another connection can do something without waiting."""
    try:
        in_thread(action).result(30)
    except LockTimeout:
        return False
    return True


@contextmanager
def incidents():
    heard = []

    def hear(kind, name, template, backend, **more):
        heard.append((kind, name, template, backend))

    signals.incident.connect(hear)
    try:
        yield heard
    finally:
        signals.incident.disconnect(hear)


def can_lock(model, pk, **options):
    def enter():
        with model.objects.locked(pk=pk, **{"timeout": 0} | options):
            pass

    return succeeds(enter)


def can_update(pk):
    def update():
        if connection.vendor == "sqlite":
            connection.cursor().execute("PRAGMA busy_timeout = 0")
        try:
            with transaction.atomic(), row_wait("default", "it", 0.05):
                Item.objects.filter(pk=pk).update(price=1)
        except OperationalError as error:
            assert "database is locked" in str(error)  # noqa: PT017
            raise LockTimeout from error

    return succeeds(update)


@pytest.mark.parametrize("shared", [True, False])
def test_what_a_row_lock_admits(database, shared):
    pk, other = Item.objects.create().pk, Item.objects.create().pk
    by_row = database != "sqlite"
    with Item.objects.locked(pk=pk, shared=shared):
        assert can_lock(Item, pk, shared=True) == (shared and by_row)
        assert not can_lock(Item, pk)
        assert not can_update(pk)
        assert succeeds(lambda: Item.objects.get(pk=pk))
        assert can_lock(Item, other) == by_row
    assert can_lock(Item, pk)
    assert can_update(pk)


@pytest.mark.stores("postgresql", "mysql")
def test_select_for_share_is_the_twin_of_select_for_update():
    pk = Item.objects.create(name=" FOR UPDATE").pk
    rows = Item.objects.select_for_share(nowait=True).filter(name=" FOR UPDATE")
    with transaction.atomic():
        assert rows.get().pk == pk
        assert can_lock(Item, pk, shared=True)
        assert not can_lock(Item, pk)
        rows.select_for_update().get()
        assert not can_lock(Item, pk, shared=True)


@pytest.mark.stores("postgresql")
def test_parent_tables_are_locked_and_joined_ones_are_not():
    book = Book.objects.create(shelf=Shelf.objects.create())
    with Book.objects.select_related("shelf").locked(pk=book.pk):
        assert not can_lock(Item, book.pk)
        assert can_lock(Shelf, book.shelf_id)


@pytest.mark.stores("postgresql", "mysql")
def test_a_timeout_leaves_the_transaction_and_its_settings_as_they_were(database):
    pk, other = Item.objects.create().pk, Item.objects.create().pk
    show = (
        "SHOW lock_timeout"
        if database == "postgresql"
        else "SELECT @@innodb_lock_wait_timeout"
    )

    def wait():
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(show)
            before = cursor.fetchone()
            with pytest.raises(LockTimeout), Item.objects.locked(pk=pk, timeout="0.1"):
                pytest.fail("the body started")
            with Item.objects.locked(pk=other, timeout=3):
                cursor.execute(show)
                assert cursor.fetchone() == before

    with Item.objects.locked(pk=pk):
        in_thread(wait).result(30)


@pytest.mark.stores("postgresql", "mysql")
def test_crossed_locks_are_a_deadlock_for_one():
    keys, both_in = [Item.objects.create().pk for _ in "ab"], threading.Barrier(2)

    def cross(first, second):
        with Item.objects.locked(pk=first):
            both_in.wait(20)
            with Item.objects.locked(pk=second):
                pass

    with incidents() as heard:
        threads = [in_thread(cross, *keys), in_thread(cross, *keys[::-1])]
        errors = [thread.exception(30) for thread in threads]
    (error,) = filter(None, errors)
    assert isinstance(error, Deadlock)
    assert isinstance(error, OperationalError)  # Which code that retries looks for.
    wanted = keys[1 - errors.index(error)]
    deadlocks = [facts for kind, *facts in heard if kind == "deadlock"]
    assert deadlocks == [[f"app.Item:{wanted}", "app.Item", "default"]]


@pytest.mark.parametrize("strategy", ["pessimistic", " Optimistic", "default"])
def test_each_strategy_gives_fresh_rows_in_a_transaction_and_saves_nothing(strategy):
    keys = [Item.objects.create(name=name).pk for name in "abc"]
    with Item.objects.locked(name="a", strategy=strategy) as row:
        assert connection.in_atomic_block
        row.price = 5
    with pytest.raises(KeyError), Item.objects.locked_all(strategy=strategy) as rows:
        assert [(row.pk, row.price) for row in rows] == [(pk, 0) for pk in keys]
        rows[0].delete()
        raise KeyError
    assert Item.objects.count() == 3
    with pytest.raises(Item.DoesNotExist), Item.objects.locked(pk=0, strategy=strategy):
        pass
    with Item.objects.none().locked_all(strategy=strategy) as rows:
        assert rows == []


@pytest.mark.parametrize("strategy", ["pessimistic", "optimistic", "default"])
def test_bump_version_makes_an_optimistic_editor_conflict(strategy):
    editor = Item.objects.create()
    with Item.objects.locked(pk=editor.pk, strategy=strategy, bump_version=True) as row:
        pass
    assert row.version == Item.objects.get().version == 2
    with pytest.raises(VersionConflict):
        editor.save()


def test_the_optimistic_strategy_keeps_nobody_waiting():
    pk = Item.objects.create().pk
    with (
        pytest.raises(VersionConflict),
        Item.objects.locked(pk=pk, strategy="optimistic") as row,
    ):
        assert can_update(pk)
        row.save()


@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize("limit", [2, None])
@pytest.mark.parametrize("shape", ["plain", "aggregate", "distinct"])
def test_skip_locked_shares_out_work(shape, limit):
    keys = [Item.objects.create().pk for _ in range(4)]
    work = {
        "plain": Item.objects.all(),
        "aggregate": Item.objects.annotate(n=Count("hold")),
        "distinct": Item.objects.distinct(),
    }[shape].order_by("pk")

    def take():
        with work[:limit].locked_all(skip_locked=True) as rows:
            assert not any(can_lock(Item, row.pk) for row in rows)
            return [row.pk for row in rows]

    with Item.objects.locked(pk=keys[0]):
        assert in_thread(take).result(30) == keys[1:][:limit]


def test_the_call_outranks_settings_which_outrank_the_manager(settings):
    pk = Legacy.objects.create().pk

    @contextmanager
    def observed(**options):
        with Legacy.objects.filter(quantity=0).locked(pk=pk, **options):
            yield (
                is_free(f"app.legacy:{pk}"),
                can_lock(Legacy, pk, strategy="pessimistic"),
            )

    with observed() as seen:
        assert seen == (True, True)
    settings.DISTLOCK_STRATEGIES = {"App.Legacy ": "default"}
    with observed() as seen:
        assert seen == (False, False)
    with observed(strategy="pessimistic") as seen:
        assert seen == (True, False)


def test_losing_the_named_lock_means_not_committed():
    pk = Item.objects.create().pk
    with pytest.raises(LockLost), Item.objects.locked(pk=pk, strategy="default") as row:
        row.price = 5
        row.save()
        testing.lose(f"app.item:{pk}")
    assert Item.objects.get().price == 0


@pytest.mark.stores("sqlite")
def test_a_strategy_that_cannot_work_is_refused():
    with pytest.raises(ImproperlyConfigured, match="VersionField"):
        Tally.objects.modify(print, pk=1, strategy="optimistic")
    with pytest.raises(ValueError, match="'pesimistic' is no strategy"):
        Tally.objects.modify(print, pk=1, strategy="pesimistic")


def await_row_wait():
    """Return once another connection is waiting for a row."""
    if connection.vendor == "postgresql":
        eventually(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
    elif connection.vendor == "mysql":
        show = "SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'"
        eventually(lambda: int(sql(show)[0][1]))


def holds():
    mine = Hold.objects.filter(item=OuterRef("pk"))
    return Coalesce(
        Subquery(mine.values("item").annotate(n=Count("pk")).values("n")), 0
    )


def enter(block):
    with block as found:
        return found


#: Each gives 1 if it sees what the holder wrote to other tables, and 0 if not.
QUERYSETS = {
    "subquery": lambda pk: enter(Item.objects.annotate(n=holds()).locked(pk=pk)).n,
    "aggregate": lambda pk: enter(Item.objects.annotate(n=Count("hold")).locked()).n,
    "join": lambda pk: int(
        enter(Item.objects.select_related("shelf").locked(Q(pk=pk))).shelf.name
    ),
    "filter": lambda pk: (
        1 - len(enter(Item.objects.filter(~Exists(Hold.objects.all())).locked_all()))
    ),
    "outer join": lambda pk: (
        1 - len(enter(Item.objects.filter(hold=None).locked_all()))
    ),
    "distinct": lambda pk: (
        enter(Item.objects.annotate(n=holds()).distinct().locked()).n
    ),
    "slice": lambda pk: enter(Item.objects.annotate(n=holds())[:1].locked_all())[0].n,
    "values": lambda pk: enter(Item.objects.values(n=holds()).locked())["n"],
    "union": lambda pk: (
        enter(
            Item.objects.annotate(n=holds())
            .order_by()
            .union(Item.objects.annotate(n=holds()).order_by())
            .locked()
        ).n
    ),
    "prefetch": lambda pk: len(
        enter(Item.objects.prefetch_related("hold_set").locked(pk=pk)).hold_set.all()
    ),
    "modify": lambda pk: Item.objects.annotate(n=holds()).modify(id, pk=pk).n,
    "alias": lambda pk: (
        enter(Item.objects.annotate(n=holds()).locked(strategy="default")).n
    ),
}


@pytest.mark.parametrize("kind", QUERYSETS)
def test_all_that_a_block_is_handed_is_as_of_after_the_wait(kind):
    pk = Item.objects.create(shelf=Shelf.objects.create(name="0")).pk
    with Item.objects.locked(pk=pk) as item:
        waiter = in_thread(QUERYSETS[kind], pk)
        await_row_wait()
        Hold.objects.create(item=item)
        Shelf.objects.update(name="1")
    assert waiter.result(30) == 1


def isolate(store, level):
    """Reconnect at another isolation level."""
    if connection.vendor == "postgresql":
        level = {"read committed": 1, "repeatable read": 2}[level]
        level += connection.Database.__name__ == "psycopg"
    if connection.vendor != "sqlite":
        options = store.database.get("OPTIONS", {}) | {"isolation_level": level}
        store.configure({"OPTIONS": options})


@pytest.mark.parametrize("level", ["read committed", "repeatable read"])
def test_ten_buyers_hold_five_of_five_units(store, level):
    isolate(store, level)
    pk, ready = Item.objects.create(stock=5).pk, threading.Barrier(10)

    def buy():
        connection.ensure_connection()
        ready.wait(30)
        with Item.objects.annotate(held=holds()).locked(pk=pk) as item:
            if item.held < item.stock:
                Hold.objects.create(item=item)

    for buyer in [in_thread(buy) for _ in range(10)]:
        buyer.result(60)
    assert Hold.objects.count() == 5


@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize("kind", ["aggregate", "filter", "slice", "values"])
def test_under_repeatable_read_finding_the_row_does_not_fix_the_snapshot(store, kind):
    isolate(store, "repeatable read")
    pk = Item.objects.create().pk
    with Item.objects.locked(pk=pk) as item:
        waiter = in_thread(QUERYSETS[kind], pk)
        await_row_wait()
        Hold.objects.create(item=item)
    assert waiter.result(30) == 1


@pytest.mark.stores("postgresql", "mysql")
def test_a_row_that_appears_between_the_lock_and_the_read_is_not_handed_out():
    def insert_after_the_lock(execute, statement, *args):
        result = execute(statement, *args)
        if "FOR UPDATE" in statement:
            in_thread(Item.objects.bulk_create, [Item(pk=7)]).result(30)
        return result

    with (
        connection.execute_wrapper(insert_after_the_lock),
        pytest.raises(Item.DoesNotExist),
    ):
        enter(Item.objects.annotate(n=holds()).locked(pk=7))


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize(("usual", "statements"), [("0", 2), ("7s", 1)])
def test_limiting_the_wait_takes_no_needless_statement(monkeypatch, usual, statements):
    pk, sent = Item.objects.create().pk, []
    connection.cursor().execute(f"SET lock_timeout = '{usual}'")
    with transaction.atomic(), row_wait("default", "it", 7):
        pass
    monkeypatch.setattr(
        retries, "run_raw", lambda c, s: sent.append(s) or run_raw(c, s)
    )
    with transaction.atomic(), row_wait("default", "it", 7):
        assert run_raw(connection, "SHOW lock_timeout") == ("7s",)
        Item.objects.select_for_update().get(pk=pk)
    assert len(sent) == statements
    assert ("set_config" in sent[0]) == (usual == "0")


@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize("level", ["read committed", "repeatable read"])
def test_a_wait_that_changes_which_row_is_chosen_locks_the_new_one(store, level):
    isolate(store, level)
    first, second = (Item.objects.create(name=name) for name in "ba")

    def take():
        with Item.objects.filter(hold=None)[:1].locked_all() as (row,):
            return row, can_lock(Item, row.pk)

    with Item.objects.locked(pk=first.pk):
        waiter = in_thread(take)
        await_row_wait()
        Hold.objects.create(item=first)
    assert waiter.result(30) == (second, False)


@pytest.mark.parametrize("of", [("self", "shelf"), ("shelf",), ()])
@pytest.mark.parametrize("strategy", ["pessimistic", "optimistic", "default"])
def test_the_querysets_own_select_for_update_locks_the_joined_row(of, strategy):
    shelf = Shelf.objects.create()
    mine, theirs = (Poster.objects.create(shelf=shelf) for _ in "ab")
    rows = Poster.objects.select_related("shelf").select_for_update(of=of)

    def add_a_letter(pk, meanwhile=lambda: None):
        with rows.locked(pk=pk, strategy=strategy) as poster:
            result = meanwhile()
            Shelf.objects.update(name=poster.shelf.name + "x")
        return result

    def start_rival():
        rival = in_thread(add_a_letter, theirs.pk)
        await_row_wait()
        return rival

    add_a_letter(mine.pk, start_rival).result(30)
    assert Shelf.objects.get().name == "xx"


@pytest.mark.stores("postgresql", "mysql")
def test_the_querysets_other_options_are_kept(database):
    one, other = Item.objects.create(), Item.objects.create()
    with Item.objects.locked(pk=one.pk):
        at_once = Item.objects.select_for_update(nowait=True)
        assert not succeeds(lambda: enter(at_once.locked(pk=one.pk, timeout=600)))
        for rows in Item.objects.all(), Item.objects.annotate(n=holds()):
            free = rows.select_for_update(skip_locked=True).order_by("pk")[:1]
            assert in_thread(enter, free.locked_all()).result(30) == [other]
    with Item.objects.select_for_share().locked(pk=one.pk):
        assert can_lock(Item, one.pk, shared=True)
    if database == "postgresql":
        with Item.objects.select_for_update(no_key=True).locked(pk=one.pk):
            in_thread(lambda: Hold.objects.create(item=one)).result(30)


def test_a_plain_row_is_locked_and_read_in_one_statement():
    pk = Item.objects.create().pk
    with CaptureQueriesContext(connection) as queries:
        enter(Item.objects.filter(price__in=[0], stock=F("price")).locked(pk=pk))
    assert sum("app_item" in query["sql"] for query in queries) == 1


@pytest.mark.stores("postgresql", "mysql")
def test_under_repeatable_read_a_conflict_is_a_conflict_and_is_retried(store):
    isolate(store, "repeatable read")
    pk, tries = Item.objects.create().pk, []

    def raise_price(write=Item.save):
        row = Item.objects.get(pk=pk)
        if not tries:
            in_thread(lambda: Item.objects.update(price=F("price") + 1)).result(30)
        tries.append(row)
        row.price += 1
        write(row)

    for write in (
        Item.save,
        Item.delete,
        lambda r: Item.objects.bulk_update([r], ["price"]),
    ):
        with pytest.raises(VersionConflict), transaction.atomic():
            raise_price(write)
        tries.clear()
    retry_on_conflict(raise_price)()
    assert (len(tries), Item.objects.get().price) == (2, 5)


@pytest.mark.stores("mysql")
def test_no_wait_works_in_strict_mode():
    pk = Item.objects.create().pk
    connection.cursor().execute("SET sql_mode = 'STRICT_ALL_TABLES'")
    assert enter(Item.objects.locked(pk=pk, timeout=0)).pk == pk


@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize(
    ("strategy", "shared"),
    [("pessimistic", False), ("pessimistic", True), ("default", False)],
)
def test_a_read_only_server_grants_no_row_lock(database, shared, strategy):
    pk = Item.objects.create().pk
    # A standby makes each of its transactions read-only.
    setting = {
        "postgresql": "default_transaction_read_only",
        "mysql": "GLOBAL read_only",
    }
    connection.cursor().execute(f"SET {setting[database]} = ON")
    try:
        with pytest.raises(BackendUnavailable, match="standby|read.only"):
            enter(Item.objects.locked(pk=pk, shared=shared, strategy=strategy))
    finally:
        connection.cursor().execute(f"SET {setting[database]} = OFF")


def test_waits_timeouts_and_conflicts_reach_the_history():
    stale = Item.objects.create()
    with incidents() as heard:
        with Item.objects.locked(pk=stale.pk) as row:
            heard.clear()  # A busy machine can make any statement slow.
            waiter = in_thread(enter, Item.objects.locked(pk=row.pk))
            await_row_wait()
            assert not can_lock(Item, row.pk, timeout=0.3)
            row.save()
        waiter.result(30)
        with pytest.raises(VersionConflict):
            stale.save()
    facts = f"app.Item:{row.pk}", "app.Item", "default"
    assert set(heard) == {(k, *facts) for k in ("timeout", "row_wait", "conflict")}


@pytest.mark.stores("sqlite")
def test_an_async_change_is_refused_rather_than_skipped():
    async def change(row):
        row.price = 5

    Item.objects.create()
    with pytest.raises(TypeError, match="plain `def`"):
        async_to_sync(Item.objects.all().amodify)(change)
    assert Item.objects.get().version == 1


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("method", ["locked", "locked_all"])
def test_async_with_says_what_to_use_instead(method):
    async def misuse():
        async with getattr(Item.objects, method)():
            pass

    with pytest.raises(TypeError, match="amodify.*sync_to_async"):
        asyncio.run(misuse())
