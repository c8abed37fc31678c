"""Counters through the years: upgrades, renames, removal, pruning and large tables."""

import secrets
import sys
import threading
import time
from contextlib import contextmanager
from decimal import Decimal
from io import StringIO
from itertools import count

import pytest
from django.apps import apps
from django.core.management import CommandError, call_command
from django.db import IntegrityError, connection, migrations, models, transaction
from django.db.migrations.autodetector import MigrationAutodetector
from django.db.migrations.recorder import MigrationRecorder
from django.db.migrations.state import ModelState, ProjectState
from django.test import override_settings

from django_distlock import CounterReserved, KeyReused, ReservationEnded, testing
from django_distlock.management.commands import distlock_audit, distlock_prune
from django_distlock.models import BalanceMixin, JournalEntry, Reservation
from django_distlock.models.tables.counters import UsedKey
from tests.app.counter_models import Bin, Day, Purse, StockRecord, Ware
from tests.support.counters import audit, expire, numbers, state, stored
from tests.support.released import released
from tests.support.stores.databases import sql
from tests.test_docs import blocks

on_each_database = pytest.mark.stores("sqlite", "postgresql", "mysql")


@pytest.fixture
def empty_database(store, tmp_path):
    """Move to a database of this test's own, which has no tables."""
    if connection.vendor == "sqlite":
        yield store.configure({"NAME": str(tmp_path / "db")})
        return
    name = f"upkeep_{secrets.token_hex(4)}"
    connection.cursor().execute(f"CREATE DATABASE {name}")
    yield store.configure({"NAME": name})
    store.configure()
    force = " WITH (FORCE)" if connection.vendor == "postgresql" else ""
    connection.cursor().execute(f"DROP DATABASE {name}{force}")


def migrate(*arguments):
    call_command("migrate", *arguments, verbosity=0, skip_checks=True)


def prune(*arguments):
    call_command("distlock_prune", *arguments, stdout=(out := StringIO()))
    return out.getvalue()


def storage(table):
    """Return something that changes if a table is rewritten."""
    query = {
        "postgresql": f"SELECT pg_relation_filenode('{table}')",
        "sqlite": f"SELECT rootpage FROM sqlite_master WHERE name = '{table}'",
        "mysql": "SELECT table_id FROM information_schema.innodb_sys_tables"
        f" WHERE name = CONCAT(DATABASE(), '/{table}')",
    }[connection.vendor]
    if connection.vendor == "mysql" and not connection.mysql_is_mariadb:
        query = query.replace("_sys", "")
    ((identity,),) = sql(query)
    return identity


RELEASED_SHOP = """
    from django.apps import apps
    from django.core.management import call_command
    from django.db import connection
    from tests.app.counter_models import Purse, Ware

    call_command("migrate", "django_distlock", verbosity=0, skip_checks=True)
    with connection.schema_editor() as editor:
        for model in apps.get_model("app.Shelf"), Ware, Purse:
            editor.create_model(model)
    tea, pot = Ware.objects.create(pk=1, stock=20), Ware.objects.create(pk=2, stock=20)
    purse = Purse.objects.create(balance="10.50")
    Ware.reserve_stock_many({tea: 2, pot: 1}, key="cart", ttl=None)
    tea.reserve_stock(3, key="sold").confirm(1)
    tea.reserve_stock(4, key="dropped").cancel()
    tea.reserve_stock(5, key="late", ttl="1ms")
    purse.reserve_funds("2.25", key="card")
    say()
    purse.withdraw("0.25", key="fee", note="January")
    say()
"""


@pytest.mark.slow
@on_each_database
def test_what_the_release_stored_opens_whole(empty_database):
    tables = [model._meta.db_table for model in (JournalEntry, Reservation, UsedKey)]
    with released(RELEASED_SHOP, "866c116") as old:
        old.result()
        before = list(map(storage, tables))
        migrate("django_distlock")
        assert list(map(storage, tables)) == before
        old.step()  # A process that has not been restarted yet.

    tea, pot = Ware.objects.order_by("pk")
    purse = Purse.objects.get()
    assert set(JournalEntry.objects.values_list("kind", "reservation_id")) == {
        ("", None)
    }
    assert (tea.available_stock(), tea.reserved_stock()) == (17, 2)
    assert purse.withdraw("0.25", key="fee") is False
    assert purse.balance_entries().get(key="fee").note == "January"
    with pytest.raises(KeyReused):
        purse.withdraw(1, key="fee")
    for n, key in (4, "dropped"), (5, "late"):
        with pytest.raises(ReservationEnded):
            tea.reserve_stock(n, key=key)
    assert tea.reserve_stock(3, key="sold").confirm(1) is False
    with pytest.raises(CounterReserved):
        Ware.objects.update(stock=1)
    cart = Ware.reserve_stock_many({tea: 2, pot: 1}, key="cart")
    assert cart.change({tea: 18, pot: 0})
    assert purse.reserve_funds("2.25", key="card").cancel()
    assert stored(tea, pot, purse) == [1, 20, Decimal("10.25")]
    audit("app.Ware", "app.Purse")


@pytest.mark.slow
@on_each_database
def test_the_tables_are_dropped_only_once_nothing_is_held(empty_database):
    migrate("django_distlock")
    with connection.schema_editor() as editor:
        editor.create_model(Purse)
    purse = Purse.objects.create(balance=10)
    held = purse.reserve_funds(3)
    expire(purse.reserve_funds(4))
    with pytest.raises(CommandError, match="1 reservations still hold"):
        migrate("django_distlock", "zero")
    assert held.cancel()
    migrate("django_distlock", "zero")
    assert stored(purse) == [10]
    assert Reservation._meta.db_table not in connection.introspection.table_names()


def define(name, column):
    attributes = {
        "__module__": "tests.app.models",
        "balance_field": column,
        "balance_journal": True,
        column: models.DecimalField(max_digits=9, decimal_places=2),
    }
    return type(name, (BalanceMixin,), attributes)


MIGRATION = """
from django.db import migrations, models

class Migration(migrations.Migration):
    dependencies = {}
    operations = [{}]
"""
STEPS = [
    "migrations.CreateModel('Till', [('id', models.BigAutoField(primary_key=True)),"
    " ('cash', models.DecimalField(max_digits=9, decimal_places=2))])",
    "migrations.RenameModel('Till', 'Safe')",
    "migrations.RenameField('Safe', 'cash', 'funds')",
    "migrations.RenameField('Safe', 'funds', 'gold'),"
    " migrations.RenameModel('Safe', 'Vault')",
]


def rename_back_and_forth(folder):
    sys.path.insert(0, str(folder))
    (folder / "steps").mkdir()
    (folder / "steps/__init__.py").touch()
    for number, operations in enumerate(STEPS):
        before = [("app", f"step{number - 1}")] if number else []
        text = MIGRATION.format(before, operations)
        (folder / f"steps/step{number}.py").write_text(text)
    names = [("Till", "cash"), ("Safe", "cash"), ("Safe", "funds"), ("Vault", "gold")]
    migrate("django_distlock")
    with override_settings(MIGRATION_MODULES={"app": "steps"}):
        for visits, number in enumerate([0, 1, 2, 3, 0]):
            migrate("app", f"step{number}")
            name, column = names[number]
            model = define(name, column)
            row, _ = model.objects.get_or_create(pk=1, defaults={column: 100})
            for earlier in range(visits):
                assert row.withdraw(1, key=f"fee {earlier}") is False
                with pytest.raises(KeyReused):
                    row.withdraw(2, key=f"fee {earlier}")
            assert row.withdraw(1, key=f"fee {visits}") is True
            held = row.reserve_funds(5, key="card")
            held.change(10 + visits)
            assert row.reserved_funds() == 10 + visits
            assert row.balance_entries().count() == 4 + 2 * visits
            audit(f"app.{name}")
            free = row.available_balance()
            del apps.all_models["app"][name.lower()]
            apps.clear_cache()
    return free


@pytest.mark.slow
@on_each_database
def test_renames_carry_records_and_keys_along(empty_database, spawn, tmp_path):
    assert spawn(rename_back_and_forth, tmp_path).result() == 100 - 5 - 14


def test_pruning_deletes_only_what_ended_long_ago(database, monkeypatch):
    monkeypatch.setattr(distlock_prune, "BATCH", 2)
    tea = Ware.objects.create(stock=20)
    tea.take_stock(key="old")
    tea.reserve_stock(key="sold").confirm()
    tea.reserve_stock(key="dropped").cancel()
    tea.reserve_stock(key="never swept")
    held = tea.reserve_stock(key="held", ttl=None)
    lately = tea.reserve_stock(key="lately", ttl=None)
    with testing.advance("100d"):
        lately.confirm()
        tea.take_stock(key="new")
        entries = JournalEntry.objects.count()
        dry = prune("--older-than", "90d", "--keys", "--dry-run")
        assert dry == "Would delete 3 reservations and 4 keys.\n"
        assert (Reservation.objects.count(), UsedKey.objects.count()) == (5, 7)

        assert prune("--older-than", "90d") == "Deleted 3 reservations and 0 keys.\n"
        assert set(Reservation.objects.all()) == {held, lately}
        assert (stored(tea), JournalEntry.objects.count()) == ([15], entries + 1)
        with pytest.raises(KeyReused, match="deleted"):
            tea.reserve_stock(key="sold")

        assert "0 reservations and 4 keys" in prune("--older-than", "90d", "--keys")
        assert [tea.take_stock(key=key) for key in ("old", "new")] == [True, False]
        assert tea.reserve_stock(key="held") == held
        assert tea.reserve_stock(key="lately") == lately
    for bad in [], ["--older-than", "soon"], ["--older-than=-1d"]:
        with pytest.raises(CommandError, match="older-than"):
            prune(*bad)


def test_undated_records_are_pruned_once_they_must_be_old(database):
    tea = Ware.objects.create(stock=5)
    with testing.advance("1d"):  # Whenever this database was migrated, it was earlier.
        tea.reserve_stock(key="brief").confirm()
        tea.reserve_stock(key="endless", ttl=None).confirm()
    Reservation.objects.update(ended=None)
    UsedKey.objects.update(used=None)
    upgrade = MigrationRecorder(connection).migration_qs.filter(name="0006_carts")
    with transaction.atomic():
        with testing.advance("100d"):
            upgrade.update(applied=tea.reserve_stock(ttl=None).created)
            assert "1 reservations and 0 keys" in prune("--older-than=90d", "--keys")
        with testing.advance("191d"):
            assert "1 reservations and 2 keys" in prune("--older-than=90d", "--keys")
        transaction.set_rollback(True)


def prune_beside_orders():
    class Receipt(models.Model):
        __module__ = "tests.app.models"
        reservation = models.ForeignKey(Reservation, models.CASCADE)

    migrate("django_distlock")
    with connection.schema_editor() as editor:
        editor.create_model(Purse)
        editor.create_model(Receipt)
    purse = Purse.objects.create(balance=5)
    ordered = purse.reserve_funds(1)
    ordered.confirm()
    Receipt.objects.create(reservation=ordered)
    purse.reserve_funds(1).confirm()
    with testing.advance("2d"):
        assert "Deleted 1 reservations" in prune("--older-than", "1d")
    return Receipt.objects.count(), state(ordered)


@pytest.mark.stores("sqlite")
def test_pruning_keeps_what_the_project_refers_to(empty_database, spawn):
    assert spawn(prune_beside_orders).result() == (1, "confirmed")


@pytest.mark.stores("postgresql", "mysql")
def test_pruning_does_not_wait_for_a_checkout(database, spawn):
    tea = Ware.objects.create(stock=5)
    tea.reserve_stock(key="old").cancel()
    with transaction.atomic():
        tea.reserve_stock(key="new").confirm()
        pruner = spawn(prune, "--older-than", "1ms", "--keys")
        assert pruner.result(20) == "Deleted 1 reservations and 1 keys.\n"


def test_reconciling_takes_a_few_statements_for_each_window(database, monkeypatch):
    monkeypatch.setattr(distlock_audit, "WINDOW", 10)
    for n in range(1, 26):
        StockRecord.objects.create(sku=f"Tea {n}", on_hand=n)
        Bin.objects.create(warehouse=f"a,{n % 2}%", number=n, stock=n)
        Day.objects.create(date=f"2027-01-{n:02}", stock=n + 2)
        Purse.objects.create(balance=Decimal(n) / 10)
    connection.cursor().execute("DELETE FROM django_distlock_journalentry")
    statements = count()
    with connection.execute_wrapper(lambda run, *a: (next(statements), run(*a))[1]):
        assert "100" in audit("--reconcile", "Opening value")
    assert next(statements) < 100
    assert set(JournalEntry.objects.values_list("kind", "note")) == {
        ("reconcile", "Opening value")
    }
    assert Bin.objects.get(number=7).stock_entries().get().amount == 7
    assert audit() == "Every journal adds up.\n"


@contextmanager
def writing_all_along(table):
    """Yield a list of how long each of another connection's writes took."""
    waits = []
    done = threading.Event()

    def write():
        while not done.wait(0.005):
            started = time.monotonic()
            connection.cursor().execute(f"UPDATE {table} SET n = n + 1 WHERE id = 1")
            waits.append(time.monotonic() - started)
        connection.close()

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield waits
    finally:
        done.set()
        writer.join()


def follow_the_guide(size):
    guide = {"__name__": "tests.app.models"}
    for block in blocks("docs/large_tables", "python"):
        exec(block.replace("shop_", "app_"), guide)
    Article = guide["Article"]
    project = ProjectState()

    def apply(migration):
        with connection.schema_editor(atomic=migration.atomic) as editor:
            migration("step", "app").apply(project, editor)

    class Before(migrations.Migration):
        fields = ("id", Article._meta.pk.clone()), ("n", models.IntegerField(null=True))
        operations = (migrations.CreateModel("Article", list(fields)),)

    migrate("django_distlock")
    apply(Before)
    fill = f"INSERT INTO app_article (id, n) SELECT n, 0 FROM {numbers(size)}"
    connection.cursor().execute(fill)
    before = storage("app_article")
    with writing_all_along("app_article") as waits:
        apply(guide["AddQuantity"])
    connection.cursor().execute("UPDATE app_article SET quantity = 5")
    with writing_all_along("app_article") as later_waits:
        apply(guide[f"On{connection.display_name}"])
        audit("app.Article", "--reconcile", "Opening value")
    assert storage("app_article") == before

    wanted = ProjectState({("app", "article"): ModelState.from_model(Article)})
    project.remove_field("app", "article", "n")
    assert MigrationAutodetector(project, wanted)._detect_changes() == {}
    with pytest.raises(IntegrityError):
        Article.objects.filter(pk=2).update(quantity=-1)
    Article(pk=2).reserve_stock(5).confirm()
    assert JournalEntry.objects.count() == size + 1
    audit("app.Article")
    return max(waits + later_waits)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.stores("postgresql", "mysql")
def test_the_guide_to_large_tables_rewrites_nothing(empty_database, spawn, scale):
    if connection.display_name == "MySQL":
        pytest.skip("MySQL cannot add a check without copying the table")
    size = scale(6000, 1_000_000)
    longest = spawn(follow_the_guide, size).result(800)
    print(f"With {size:,} rows, the slowest write took {longest:.3f} s.")
