import asyncio
import copy
import gc
import pickle
import tracemalloc
from contextlib import ExitStack, nullcontext
from decimal import Decimal

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import update_last_login
from django.core import serializers
from django.db import connection, migrations, models, transaction
from django.db.migrations.state import ProjectState
from django.db.models.signals import post_save, pre_save
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st

from django_distlock import VersionConflict, retry_on_conflict
from django_distlock.models import VersionField
from tests.app.models import (
    Bargain,
    Book,
    Foreign,
    ForeignProxy,
    Item,
    Label,
    Legacy,
    Member,
    Node,
    Poster,
    Receipt,
    Shelf,
    Tally,
)
from tests.support.locks import in_thread, together
from tests.support.servers import eventually
from tests.support.stores.databases import sql

pytestmark = pytest.mark.usefixtures("database")
each_model = pytest.mark.parametrize("model", [Item, Book, Bargain])


def two_copies(model=Item):
    pk = model.objects.create(name="old").pk
    return model.objects.get(pk=pk), model.objects.get(pk=pk)


CHANGES = {
    "save": lambda row: row.save(),
    "update_fields": lambda row: row.save(update_fields=["name"]),
    "update": lambda row: type(row).objects.filter(pk=row.pk).update(name="new"),
    "bulk_update": lambda row: type(row).objects.bulk_update([row], ["name"]),
    "add": lambda row: Shelf.objects.create().item_set.add(row),
    "delete": lambda row: row.delete(),
}


@each_model
def test_every_change_makes_every_stale_write_conflict(model):
    for first in CHANGES.values():
        for name, second in CHANGES.items():
            if name in {"update", "add"}:  # They check nothing.
                continue
            fresh, stale = two_copies(model)
            first(fresh)
            stale.name = "stale"
            with transaction.atomic():
                with pytest.raises(VersionConflict):
                    second(stale)
                assert not Item.objects.filter(name="stale").exists()
            assert stale.version == 1


@pytest.mark.parametrize("model", [Item, Label])
def test_a_row_that_was_added_to_a_relation_is_as_current_as_it_was(model):
    fresh, stale = model.objects.create(), model.objects.get()
    related = getattr(Shelf.objects.create(), f"{model._meta.model_name}_set")
    related.set([fresh, fresh])
    fresh.save()
    related.add(stale)
    with pytest.raises(VersionConflict):
        stale.save()


def test_a_conflict_carries_its_facts():
    fresh, stale = two_copies()
    fresh.save(update_fields=["name"])
    fresh.save()
    with pytest.raises(VersionConflict) as caught:
        stale.save()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.model, error.pk, error.expected, error.found) == (
        "app.Item",
        stale.pk,
        1,
        3,
    )
    fresh.delete()
    with pytest.raises(VersionConflict, match="deleted"):
        stale.save()
    assert not Item.objects.exists()


@pytest.mark.parametrize("version", [2**63 - 1, 10**30, -(10**30)])
def test_a_version_that_no_column_could_hold_is_a_conflict(version):
    row, _ = two_copies()
    row.version = version
    with pytest.raises(VersionConflict):
        row.save()


def test_a_versioned_save_is_one_statement():
    row, _ = two_copies()
    with CaptureQueriesContext(connection) as queries:
        row.save()
    assert len(queries) == 1


def test_a_change_to_a_child_table_alone_raises_the_parents_version():
    book, _ = two_copies(Book)
    stale = Item.objects.get(pk=book.pk)
    book.save(update_fields=["author"])
    with pytest.raises(VersionConflict):
        stale.save()
    Book.objects.update(author="x")
    with pytest.raises(VersionConflict):
        book.save()


@each_model
def test_a_new_object_with_its_key_set_is_inserted_once(model):
    row = model(pk=900, name="first")
    row.save()
    row.save()
    with pytest.raises(VersionConflict):
        model(pk=900, name="blind").save()
    model(pk=900, name="informed", version=row.version).save()
    assert model.objects.get().name == "informed"


def test_deferred_fields_neither_hide_nor_invent_a_conflict():
    fresh, _ = two_copies()
    partial = [
        Item.objects.only("name").get(),
        Item.objects.defer("version", "price").get(),
    ]
    fresh.save()
    for row in partial:
        assert row.price == 0
        with pytest.raises(VersionConflict):
            row.save()
    Item.objects.only("name").get().save()
    with pytest.raises(ValueError, match="defer"):
        models.QuerySet(Item).only("name").get().save()


def test_bulk_update_is_all_or_nothing_and_can_be_repeated():
    rows = Item.objects.bulk_create(Item(pk=n, name="a") for n in range(1, 4))
    Item.objects.bulk_update(rows, ["name"])
    Item.objects.filter(pk=3).update(price=1)
    for row in rows:
        row.name = "b"
    with pytest.raises(VersionConflict):
        Item.objects.bulk_update(rows, ["name"])
    assert not Item.objects.filter(name="b").exists()
    assert Item.objects.bulk_update(rows[:2], ["name"]) == 2
    rows[0].save()


def test_a_fixture_is_stored_as_it_is():
    row, _ = two_copies()
    dump = serializers.serialize("json", [row])
    row.save()
    next(serializers.deserialize("json", dump)).save()
    assert Item.objects.get().version == 1


def test_a_write_succeeds_exactly_when_its_copy_is_current():
    @given(
        st.lists(
            st.tuples(st.integers(0, 2), st.sampled_from(["read", "save", "sell"]))
        )
    )
    def check(moves):
        row = Item.objects.create(stock=100)
        copies, current, sold = [copy.copy(row) for _ in range(3)], {0, 1, 2}, 0
        for who, move in moves:
            if move == "read":
                copies[who].refresh_from_db()
                current.add(who)
            elif move == "sell":
                copies[who].take_stock()
                sold += 1
            elif who in current:
                copies[who].save()
                current = {who}
            else:
                with pytest.raises(VersionConflict):
                    copies[who].save()
        assert Item.objects.get(pk=row.pk).stock == 100 - sold

    check()


def test_the_field_can_be_added_to_rows_or_adopt_a_column():
    state = ProjectState()
    for operation in (
        migrations.CreateModel("Old", [("id", models.AutoField(primary_key=True))]),
        migrations.RunSQL("INSERT INTO old_old (id) VALUES (1)"),
        migrations.AddField("Old", "version", VersionField()),
        migrations.RunSQL("INSERT INTO old_old VALUES (2, 1798000000000000)"),
    ):
        before, state = state, state.clone()
        operation.state_forwards("old", state)
        with connection.schema_editor() as editor:
            operation.database_forwards("old", editor, before, state)
    model = state.apps.get_model("old", "Old")
    try:
        for fresh, stale in zip(model.objects.all(), model.objects.all(), strict=True):
            fresh.save()
            with pytest.raises(VersionConflict):
                stale.save()
    finally:
        with connection.schema_editor() as editor:
            editor.delete_model(model)
    assert VersionField().deconstruct()[1] == "django_distlock.models.VersionField"


def test_a_retry_undoes_the_failed_try_and_gives_up_in_the_end():
    _, stale = two_copies()
    Item.objects.update(price=1)
    tries = []

    def work(succeed_at):
        tries.append(Tally.objects.create())
        (Item.objects.get() if len(tries) == succeed_at else stale).save()

    with transaction.atomic():
        retry_on_conflict(work)(3)
        assert (len(tries), Tally.objects.count()) == (3, 1)
        with pytest.raises(VersionConflict):
            retry_on_conflict(attempts=2)(work)(0)
        assert (len(tries), Tally.objects.count()) == (5, 1)


@pytest.mark.stores("sqlite")
def test_an_async_function_is_retried_too():
    outcomes = [VersionConflict(), VersionConflict()]

    @retry_on_conflict
    async def work():
        if outcomes:
            raise outcomes.pop()
        return "done"

    assert asyncio.run(work()) == "done"


def test_workers_with_different_strategies_lose_nothing(spawn):
    pk = Item.objects.create().pk

    def raise_price(row):
        row.price += 1

    def using(strategy):
        return lambda: [
            Item.objects.modify(raise_price, pk=pk, strategy=strategy).pk
            for _ in range(25)
        ]

    @retry_on_conflict
    def by_hand():
        row = Item.objects.get(pk=pk)
        raise_price(row)
        row.save()

    jobs = [using(name) for name in ("pessimistic", "optimistic", "default") * 2]
    together(spawn, [*jobs, lambda: [by_hand() for _ in range(25)]])
    assert Item.objects.get().price == 175


def test_a_field_of_any_name_works_without_the_mixin():
    row = Legacy.objects.create(credit=Decimal(1))
    Legacy.objects.update(quantity=1)
    with pytest.raises(VersionConflict) as caught:
        row.save()
    assert caught.value.field == "revision"


@pytest.mark.parametrize("change", ["save", "bulk_update"])
@pytest.mark.parametrize("outer", [nullcontext, transaction.atomic])
def test_a_rollback_puts_the_instances_version_back(change, outer):
    mine, theirs = two_copies()
    with outer():
        with pytest.raises(KeyError), transaction.atomic():
            CHANGES[change](mine)
            raise KeyError
        theirs.save()
    with pytest.raises(VersionConflict):
        mine.save()


def test_a_savepoint_made_by_hand_undoes_only_what_followed_it():
    mine, _ = two_copies()
    with transaction.atomic():
        mine.save()
        savepoint = connection.savepoint()
        for _ in range(2):
            mine.save()
            transaction.savepoint_rollback(savepoint)
            assert mine.version == Item.objects.get().version == 2


@pytest.mark.stores("postgresql")
def test_a_conditional_update_of_a_child_table_has_one_winner():
    Book.objects.create()
    unclaimed = Book.objects.filter(author="")
    with transaction.atomic():
        assert unclaimed.update(author="mine") == 1
        rival = in_thread(lambda: unclaimed.update(author="theirs"))
        eventually(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
    assert rival.result(20) == 0


@pytest.mark.stores("postgresql")
def test_bulk_update_waits_for_an_open_change_and_then_conflicts():
    mine, theirs = two_copies()
    with transaction.atomic():
        mine.save()
        rival = in_thread(Item.objects.bulk_update, [theirs], ["name"])
        eventually(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
    assert isinstance(rival.exception(20), VersionConflict)


def test_a_conflict_in_a_commit_callback_does_not_repeat_the_work():
    _, stale = two_copies()

    def change(row):
        row.price += 1
        transaction.on_commit(stale.save)

    with pytest.raises(VersionConflict):
        Item.objects.modify(change, pk=stale.pk)
    assert Item.objects.get().price == 1


def test_a_version_that_was_fetched_late_is_not_trusted():
    two_copies()
    row = models.QuerySet(Item).only("name").get()
    assert row.version == 1
    with pytest.raises(ValueError, match="defer"):
        row.save()


def upsert(objs, fields):
    target = connection.features.supports_update_conflicts_with_target
    return Item.objects.bulk_create(
        objs,
        update_conflicts=True,
        update_fields=fields,
        unique_fields=["pk"] if target else None,
    )


@pytest.mark.parametrize("fields", [["name"], ["name", "version"]])
def test_an_upsert_raises_the_versions_of_the_rows_it_replaces(fields):
    stale, bystander = Item.objects.create(pk=1), Item.objects.create(pk=2)
    replacing, new = upsert([Item(pk=1, name="imported"), Item(pk=3)], fields)
    assert dict(Item.objects.values_list("pk", "version")) == {1: 2, 2: 1, 3: 1}
    for row in stale, replacing:  # The second has never seen the rest of its row.
        with pytest.raises(VersionConflict):
            row.save()
    upsert([bystander], fields)
    bystander.save()
    new.save()


READS = {
    "refresh": lambda row: row.refresh_from_db() or row,
    "get": lambda row: type(row).objects.get(pk=row.pk),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("write", ["save", "bulk_update", "delete"])
@pytest.mark.parametrize("outer", [nullcontext, transaction.atomic])
def test_a_version_that_was_read_and_rolled_back_is_not_trusted(read, write, outer):
    mine, theirs = two_copies()
    with outer():
        with pytest.raises(KeyError), transaction.atomic():
            Item.objects.update(name="undone")
            with transaction.atomic():
                mine = READS[read](mine)
            raise KeyError
        theirs.save()
    assert mine.version == theirs.version
    with pytest.raises(VersionConflict, match="rolled back"):
        CHANGES[write](mine)


def test_a_rollback_does_not_outdate_a_row_that_it_left_alone():
    changed, other = (Poster.objects.create(shelf=Shelf.objects.create()) for _ in "ab")
    with pytest.raises(KeyError), transaction.atomic():
        changed.save()
        other = Poster.objects.get(pk=other.pk)
        raise KeyError
    other.data["failed"] = True
    pickle.loads(pickle.dumps(other))
    other.save()
    assert Poster.objects.get(pk=other.pk).data == {"failed": True}


@pytest.mark.parametrize("model", [Foreign, ForeignProxy])
def test_a_version_that_came_by_add_to_class_guards_as_any_other(model):
    for change in "save", "update", "bulk_update":
        fresh, stale = two_copies(model)
        CHANGES[change](fresh)
        with pytest.raises(VersionConflict):
            stale.save()


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("around", [nullcontext, transaction.atomic])
def test_saves_in_one_transaction_do_not_grow_memory(around):
    row, _ = two_copies()

    def save(times):
        for _ in range(times):
            with around():
                row.save()
                Item.objects.get().save()
                row.refresh_from_db()
        gc.collect()

    only_ours = [tracemalloc.Filter(True, "*/django_distlock/*")]
    with transaction.atomic():
        save(5)
        tracemalloc.start()
        try:
            save(200)
            kept = tracemalloc.take_snapshot().filter_traces(only_ours)
        finally:
            tracemalloc.stop()
    assert len(kept.traces) < 100


@each_model
def test_a_receiver_may_update_the_row_that_was_just_saved(model):
    def stamp(instance, **kwargs):
        model.objects.filter(pk=instance.pk).update(price=models.F("price") + 1)
        model.objects.exclude(pk=instance.pk).update(name="other")

    post_save.connect(stamp, model)
    try:
        row = model.objects.create()
        stale = model.objects.get()
        row.save()
        row.save()
    finally:
        post_save.disconnect(stamp, model)
    assert row.price == model.objects.get().price == 3
    with pytest.raises(VersionConflict):
        stale.save()
    model.objects.update(price=0)  # The save is over, so this is anyone's change.
    with pytest.raises(VersionConflict):
        row.save()


@pytest.mark.stores("postgresql", "mysql")
def test_a_receivers_update_does_not_hide_someone_elses_change():
    row, _ = two_copies()

    def stamp(instance, **kwargs):
        in_thread(lambda: Item.objects.update(name="theirs")).result(30)
        Item.objects.update(price=1)

    post_save.connect(stamp, Item)
    try:
        row.save()
    finally:
        post_save.disconnect(stamp, Item)
    with pytest.raises(VersionConflict):
        row.save()


def test_setting_the_order_of_related_rows_is_a_change_like_update():
    shelf = Shelf.objects.create()
    first, second = (Poster.objects.create(shelf=shelf) for _ in "ab")
    shelf.set_poster_order([second.pk, first.pk])
    assert list(shelf.poster_set.all()) == [second, first]
    with pytest.raises(VersionConflict):
        first.save()  # It would put its old place back.


@pytest.mark.parametrize("by_key", [False, True])
def test_a_child_can_be_added_to_a_parent_that_exists(by_key):
    item = Item.objects.create(name="Dune", price=9, stock=5)
    Item.objects.get().take_stock()
    link = {"item_ptr_id": item.pk} if by_key else {"item_ptr": item}
    Book.objects.create(author="Herbert", price=0, **link).save()
    stored = Book.objects.values_list("name", "author", "price", "stock", "version")
    assert stored.get() == ("Dune", "Herbert", 0, 4, 3)


def test_a_child_cannot_be_added_to_a_stale_parent():
    fresh, stale = two_copies()
    fresh.save()
    with pytest.raises(VersionConflict, match="was 1 and is 2"):
        Book.objects.create(item_ptr=stale)
    assert not Book.objects.exists()


@pytest.mark.parametrize("write", ["save", "bulk_update"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_count_that_comes_with_a_version_does_not_undo_a_sale(write, by_hand):
    item = Item.objects.create(stock=10)
    item.take_stock(4)

    def store(stock):
        row = Item(pk=item.pk) if by_hand else Item.objects.get()
        row.name, row.stock, row.version = "new", stock, 1
        row.save() if write == "save" else Item.objects.bulk_update([row], ["stock"])

    with pytest.raises(VersionConflict, match="Leave out the stock"):
        store(10)
    store(6)
    item.refresh_from_db()
    item.stock, item.name = 20, "counted"
    item.full_clean()
    item.save()
    assert Item.objects.get().stock == 20


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    "method", ["save_base", "_save_table", "_do_update", "_do_insert"]
)
def test_a_django_that_bypasses_a_hook_is_noticed(monkeypatch, method):
    row, _ = two_copies()
    monkeypatch.setattr(Item, method, getattr(models.Model, method))
    with pytest.raises(RuntimeError, match=method):
        (Item() if method == "_do_insert" else row).save()


def test_closing_a_connection_undoes_nothing_of_its_first_save():
    def create_and_close():
        row = Item.objects.create()
        connection.close()
        return row

    assert in_thread(create_and_close).result(30).version == 1


def test_a_save_of_the_models_own_may_update_its_row():
    node = Node.objects.create()
    node.save()
    assert (node.path, node.version) == (f"/{node.pk}", 4)
    Node.objects.update(path="theirs")
    with pytest.raises(VersionConflict):
        node.save()


@pytest.mark.skipif(not hasattr(models, "FETCH_PEERS"), reason="new in Django 6.1")
def test_a_version_that_was_fetched_for_many_rows_is_not_trusted():
    two_copies(), two_copies()
    rows = list(models.QuerySet(Item).fetch_mode(models.FETCH_PEERS).only("name"))
    assert rows[0].version == 1
    for row in rows:
        with pytest.raises(ValueError, match="defer"):
            row.save()


def test_a_delete_of_the_models_own_is_checked_before_it_starts():
    stale = Node.objects.create()
    Node.objects.get().save()
    with pytest.raises(VersionConflict):
        stale.delete()
    assert Node.objects.get().path != "deleted"
    Node.objects.get().delete()
    assert Node.objects.get().path == "deleted"


COPIES = {
    "pickle": lambda row: pickle.loads(pickle.dumps(row)),
    "twice": lambda row: COPIES["pickle"](COPIES["pickle"](row)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}
WRITES = {
    "save": CHANGES["save"],
    "bulk_update": CHANGES["bulk_update"],
    "add": CHANGES["add"],
    "read": lambda row: (CHANGES["update"](row), row.refresh_from_db()),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_from_a_transaction_is_current_only_if_that_commits(how):
    for write in WRITES.values():
        mine, theirs = two_copies()
        mine.name, mine.price = "mine", "7"  # The row will hold a number.
        with pytest.raises(KeyError), transaction.atomic():
            write(mine)
            undone = COPIES[how](mine)
            raise KeyError
        theirs.price = 1
        theirs.save()
        assert undone.version == theirs.version
        with pytest.raises(VersionConflict, match="rolled back"):
            undone.save()
        theirs.price = "7"
        with transaction.atomic():
            write(theirs)
            kept = COPIES[how](theirs)
        kept.save()


@pytest.mark.stores("sqlite")
def test_pickling_asks_the_database_only_while_a_write_is_uncommitted():
    row, _ = two_copies()
    with transaction.atomic():
        row.save()
        read = Item.objects.get()
        with CaptureQueriesContext(connection) as queries:
            pickle.dumps(read)
    with CaptureQueriesContext(connection) as later:
        pickle.dumps(row)
    assert not [*queries, *later]


@pytest.fixture
def receive():
    """Connect receivers for the length of a test."""
    with ExitStack() as stack:

        def receive(signal, model, function):
            signal.connect(function, model, weak=False)
            stack.callback(signal.disconnect, function, model)

        yield receive


@pytest.mark.parametrize("outer", [nullcontext, transaction.atomic])
@pytest.mark.parametrize("model", [Item, Book, Receipt])
def test_a_refused_save_leaves_nothing_behind(receive, outer, model):
    stale = model.objects.create()
    fresh = model.objects.get()
    if model is Receipt:  # It has no version, and a save() that adds a tally.
        fresh.add_stock(1)
        stale.stock = 5
    else:
        fresh.save()
        receive(pre_save, model, lambda **kwargs: Tally.objects.create())
    Tally.objects.all().delete()
    with outer():
        with pytest.raises(VersionConflict):
            stale.save()
        assert not Tally.objects.exists()
        fresh.save()
    assert Tally.objects.count() == 1


@pytest.mark.parametrize("model", [Item, Node])
def test_the_row_is_committed_before_post_save(receive, model):
    row, seen = model.objects.create(), []
    receive(pre_save, model, lambda **kwargs: seen.append(connection.in_atomic_block))
    receive(post_save, model, lambda **kwargs: seen.append(connection.in_atomic_block))
    row.save()
    model.objects.create()  # A new row cannot be refused.
    assert seen == [True, False, False, False]


def test_two_logins_at_once_do_not_conflict():
    editor = Member.objects.create()
    for member in Member.objects.get(), Member.objects.get():
        update_last_login(None, member)
    editor.name = "edited"
    editor.save()
    stored = Member.objects.values_list("name", "last_login", "version")
    assert stored.get() == ("edited", member.last_login, 2)


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("meanwhile", ["login", "new password"])
def test_two_logins_that_upgrade_the_passwords_hash(settings, is_async, meanwhile):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
    weak = make_password("secret", salt="short")
    first = Member.objects.create(password=weak)
    second = Member.objects.get()
    if meanwhile == "login":
        assert first.check_password("secret")
    else:
        first.set_password("another")
        first.save()
    check = async_to_sync(second.acheck_password) if is_async else second.check_password
    assert check("secret") == (meanwhile == "login")
    assert Member.objects.get().password == second.password == first.password != weak


NOTING = {
    "save": lambda row: row.save(update_fields=["visits", "shelf"]),
    "update": lambda row: Member.objects.update(
        visits=row.visits, shelf_id=row.shelf_id
    ),
    "bulk_update": lambda row: Member.objects.bulk_update([row], ["visits", "shelf"]),
}


@pytest.mark.parametrize("write", NOTING)
def test_exempt_fields_neither_check_nor_raise_the_version(write):
    stale = Member.objects.create()
    Member.objects.update(name="new")
    editors = Member.objects.get(), Member.objects.defer("password").get()
    stale.visits, stale.shelf = [1], Shelf.objects.create()
    NOTING[write](stale)
    for editor in editors:
        editor.save()
        stored = Member.objects.values_list("visits", "shelf", "version")
        assert stored.get() == ([1], stale.shelf_id, 3)
        Member.objects.update(version=2)
    with pytest.raises(VersionConflict):
        stale.save(update_fields=["visits", "name"])


def test_an_exempt_field_is_written_when_it_is_edited_or_named():
    row = Member.objects.create()
    with pytest.raises(KeyError), transaction.atomic():
        row.visits.append(1)
        row.save()
        raise KeyError
    row.save()
    assert Member.objects.get().visits == [1]
    Member.objects.update(visits=[2])
    row.save()
    assert Member.objects.get().visits == [2]
    row.save(update_fields=["visits", "name"])
    assert Member.objects.get().visits == [1]
    row.refresh_from_db()
    Member.objects.update(visits=[3])
    row.save()
    assert Member.objects.get().visits == [3]
