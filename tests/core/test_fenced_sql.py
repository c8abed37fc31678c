"""What the fence must not cost, break or leave behind."""

import threading
from contextlib import suppress
from contextvars import copy_context

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.management import call_command
from django.db import IntegrityError, connection, connections, router, transaction
from django.test.utils import CaptureQueriesContext

from django_distlock import LockLost, atomic_lock, lock
from django_distlock.db import raw
from django_distlock.db.fences import base
from django_distlock.db.fences import eraser as erasing
from django_distlock.db.fences.eraser import eraser
from django_distlock.locks import api, fence_records, fence_waits
from tests.app.models import Entry, Tally
from tests.support.fence import delete_records, leave_old_record, overtake, records
from tests.support.locks import in_thread
from tests.support.proxy import Proxy
from tests.support.servers import eventually
from tests.support.stores.databases import sql

pytestmark = pytest.mark.usefixtures("database")


def add_one():
    row = Tally.objects.get()
    row.value += 1
    row.save()


@pytest.mark.stores("redis", "redis+mysql")
def test_the_round_trips_that_it_adds(store, database, monkeypatch):
    def trips(work):
        before = proxy.requests
        work()
        return proxy.requests - before

    monkeypatch.setattr(fence_waits, "LATE", 60)  # That trip would go to the store.
    monkeypatch.setattr(erasing, "ERASED_AT_ONCE", 0)
    monkeypatch.setattr(erasing, "DELAY", 60)
    Tally.objects.create()
    with Proxy(store.database["PORT"]) as proxy:
        store.configure({"PORT": proxy.port})
        lock("a")(add_one)()
        assert trips(add_one) == 2
        assert trips(lock("a")(lambda: None)) == 0
        # On MySQL, one to store the record and one to check it.
        added = 0 if database == "postgresql" else 1
        assert trips(lock("a")(Tally.objects.count)) == 1 + added
        assert trips(lock("a")(add_one)) == 2 + 2 * added
        eraser.flush()
        connection.close()


def test_query_counts_are_unchanged_and_no_record_is_left():
    Tally.objects.create()
    with CaptureQueriesContext(connection) as queries, lock("a", "b"):
        add_one()
        assert records() == 2
    assert (len(queries), records()) == (2, 0)
    with suppress(KeyError), lock("a"):
        add_one()
        raise KeyError
    assert (Tally.objects.get().value, records()) == (2, 0)


def test_writes_give_their_usual_results_and_errors():
    with lock("a"):
        first, second = Tally.objects.create(), Tally.objects.create(value=5)
        assert second.pk > first.pk
        assert Tally.objects.update(value=7) == 2
        assert Tally.objects.filter(value=0).update(value=1) == 0
        Entry.objects.create(id="100%; --", kind="%s")
        with pytest.raises(IntegrityError):
            Entry.objects.create(id="100%; --")
        with connection.cursor() as cursor:
            cursor.execute("UPDATE app_tally SET value = 8 -- 100%")
            assert cursor.rowcount == 2
            cursor.execute("DELETE FROM app_tally WHERE id = %s;", [first.pk])
            assert cursor.rowcount == 1
        # Each is committed at once, and the fence is free between them.
        assert in_thread(lambda: Tally.objects.get().value).result(20) == 8
        assert Entry.objects.get().kind == "%s"
        in_thread(Tally.objects.create).result(20)
    in_thread(atomic_lock("a", timeout=0)(Tally.objects.count)).result(20)


def test_a_transaction_made_by_hand_is_left_to_its_maker():
    with lock("a"), connection.cursor() as cursor:
        Tally.objects.count()
        cursor.execute("BEGIN")
        Tally.objects.create()
        cursor.execute("ROLLBACK")
        assert not Tally.objects.exists()
        Tally.objects.create()


def test_statements_that_refuse_a_transaction_still_run(database):
    statements = {
        "postgresql": [
            "VACUUM app_tally",
            "CREATE INDEX CONCURRENTLY i ON app_tally (value)",
            "DROP INDEX CONCURRENTLY i",
        ],
        "mysql": ["OPTIMIZE TABLE app_tally"],
        "sqlite": ["VACUUM"],
    }
    with lock("a"), connection.cursor() as cursor:
        for statement in statements[database]:
            cursor.execute(statement)
        Tally.objects.create()


@pytest.mark.slow
def test_migrate_runs_under_a_lock_even_as_it_makes_the_fences_table(spawn):
    call_command("migrate", "django_distlock", "0001", verbosity=0)
    with lock("migrate"):
        call_command("migrate", verbosity=0)
        Tally.objects.create()
    with lock("a"):
        Tally.objects.count()
        assert records() == 1


@pytest.mark.stores("redis", "redis+mysql", "sqlite")
@pytest.mark.parametrize("form", [lock, atomic_lock])
def test_a_block_that_only_reads_works_on_a_read_only_connection(database, form):
    read_only = {
        "postgresql": "SET default_transaction_read_only = on",
        "mysql": "SET SESSION TRANSACTION READ ONLY",
        "sqlite": "PRAGMA query_only = on",
    }
    with connection.cursor() as cursor:
        cursor.execute(read_only[database])
    for _ in range(2):
        with form("a"):
            assert not Tally.objects.exists()
            with transaction.atomic():
                assert not Tally.objects.exists()


@pytest.mark.stores("redis")
@pytest.mark.parametrize("form", [lock, atomic_lock])
def test_and_under_a_role_that_may_read_one_table(store, form):
    role = f"reader_{store.prefix}"
    sql(f"CREATE ROLE {role} LOGIN; GRANT SELECT ON app_tally TO {role}")
    store.configure({"USER": role})
    with form("a"):
        assert not Tally.objects.exists()


@pytest.mark.parametrize("form", [lock, atomic_lock])
def test_one_caller_may_hold_one_name_on_two_stores(settings, form):
    memory = {"BACKEND": "django_distlock.backends.locmem.LocMemBackend"}
    prefix = {"KEY_PREFIX": settings.DISTLOCK["default"]["KEY_PREFIX"]}
    settings.DISTLOCK = settings.DISTLOCK | {"new": memory | prefix}
    Tally.objects.create()
    with lock("a"):
        add_one()
        with form("a", backend="new"):
            add_one()
        add_one()
    assert (Tally.objects.get().value, records()) == (3, 0)


@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize("form", [lock, atomic_lock])
def test_a_blocks_other_threads_do_not_wait_for_it(form):
    @async_to_sync
    @sync_to_async(thread_sensitive=False)
    def elsewhere():
        Entry.objects.create(id=str(Entry.objects.count()))
        connection.close()

    with form("a", timeout=0):
        Tally.objects.create()
        elsewhere()
        Tally.objects.create()
    assert (Entry.objects.count(), Tally.objects.count(), records()) == (1, 2, 0)


def stop_before_a_write(sign):
    def stop_here(execute, *args):
        sign.touch()
        threading.Event().wait(60)

    with lock("a"):
        Tally.objects.count()
        with connection.execute_wrapper(stop_here), connection.cursor() as cursor:
            cursor.executemany("UPDATE app_tally SET value = %s", [(1,)])


@pytest.mark.stores("redis", "redis+mysql")
def test_a_holder_frozen_just_before_its_write_is_taken_over(store, spawn, tmp_path):
    store.configure(LEASE=1)
    holder = spawn(stop_before_a_write, tmp_path / "stopped")
    eventually((tmp_path / "stopped").exists)
    holder.freeze()
    with lock("a"):
        Tally.objects.create()


def test_a_killed_holders_record_is_purged_after_a_day():
    leave_old_record()
    eraser._next_purge.clear()
    with lock("a"):
        Tally.objects.count()
    assert records() == 0


def test_a_block_older_than_that_writes_its_record_again(monkeypatch):
    with lock("a"):
        Tally.objects.count()
        delete_records()
        with monkeypatch.context() as patch:
            patch.setattr(base, "RECORD_LIFE", 0)
            Tally.objects.count()
        Tally.objects.create()


@pytest.mark.stores("postgresql")
def test_a_snapshot_from_before_a_successor_does_not_hide_it(store):
    with pytest.raises(LockLost), lock("a"), transaction.atomic():
        with connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        connection.connection.cursor().execute("SELECT 1")  # It fixes the snapshot.
        overtake()
        Tally.objects.create()
    assert not Tally.objects.exists()


def long_query():
    with atomic_lock("a"), connection.cursor() as cursor:
        cursor.execute("SELECT pg_sleep(100)")


@pytest.mark.stores("postgresql", "redis")
def test_a_holder_killed_in_a_long_query_frees_its_atomic_lock(store, spawn):
    store.configure(LEASE=2)
    holder = spawn(long_query)
    eventually(
        lambda: sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
    )
    holder.kill()
    with atomic_lock("a", timeout=20):
        pass


class ToReplica:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return "default"


@pytest.fixture
def stale_replica(database, settings, monkeypatch, tmp_path):
    """A replica that has one row, with the value 0, and never hears of a change."""
    replica = {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "replica"}
    filled = connections.configure_settings({"default": replica})["default"]
    monkeypatch.setitem(connections.settings, "replica", filled)
    with connections["replica"].schema_editor() as editor:
        editor.create_model(Tally)
    Tally.objects.create().save(using="replica")
    settings.DATABASE_ROUTERS = [ToReplica()]
    yield
    connections["replica"].close()
    del connections["replica"]


@pytest.mark.usefixtures("stale_replica")
def test_a_block_reads_from_the_database_that_it_would_write_to():
    @async_to_sync
    async def in_a_task():
        async with lock("a"):
            await sync_to_async(add_one)()

    loaded_before = Tally.objects.get()
    for add in lock("a")(add_one), atomic_lock("a")(add_one), in_a_task:
        add()
        add()
    with lock("a"):
        loaded_before.refresh_from_db()
        assert loaded_before.value == 6
        assert Tally.objects.using("replica").get().value == 0
    assert router.db_for_read(Tally) == "replica"


def test_a_task_that_outlives_its_block_is_not_taken_for_a_late_writer(monkeypatch):
    def erase_and_then_write(block):
        fence_records.erase_records(block)
        task_context.run(Tally.objects.create)

    monkeypatch.setattr(api, "erase_records", erase_and_then_write)
    with lock("a"):
        Tally.objects.create()
        task_context = copy_context()
    assert (Tally.objects.count(), records()) == (2, 0)


FUNCTIONS = {
    "postgresql": "CREATE FUNCTION add_to(n int) RETURNS int LANGUAGE sql"
    " AS 'UPDATE app_tally SET value = value + n RETURNING value'",
    "mysql": "CREATE FUNCTION add_to(n int) RETURNS int DETERMINISTIC"
    " BEGIN UPDATE app_tally SET value = value + n; RETURN n; END",
}


@pytest.mark.stores("postgresql", "mysql")
def test_a_select_of_a_function_that_writes_is_fenced(database):
    calls = [
        "SELECT add_to(%s)",
        "/* x */ select add_to (%s) AS n /* from a view */",
        "SELECT add_to((SELECT %s FROM django_content_type LIMIT 1))",
    ]
    if database == "postgresql":
        calls.append('SELECT * FROM public."add_to"(%s)')
    with connection.cursor() as cursor:
        cursor.execute(FUNCTIONS[database])
        try:
            for call in calls:
                Tally.objects.all().delete()
                Tally.objects.create()
                with pytest.raises(LockLost), lock("a"):
                    cursor.execute(call, [1])
                    assert cursor.fetchone() == (1,)
                    overtake()
                    cursor.execute(call, [10])
                assert Tally.objects.get().value == 1
        finally:
            cursor.execute("DROP FUNCTION add_to")


@pytest.mark.stores("postgresql", "mysql")
def test_an_overtaken_holder_can_still_free_another_librarys_lock(database):
    take, free = {
        "postgresql": (
            "SELECT pg_try_advisory_lock(42)",
            "SELECT pg_advisory_unlock(42)",
        ),
        "mysql": ("SELECT GET_LOCK('old', 0)", "SELECT RELEASE_LOCK('old')"),
    }[database]
    with pytest.raises(LockLost), lock("a"), connection.cursor() as cursor:
        cursor.execute(take)
        try:
            overtake()
            Tally.objects.create()
        finally:
            cursor.execute(free)
            freed = cursor.fetchone()
    assert freed == (True,)


@pytest.mark.stores("mysql")
def test_no_statement_of_ours_comes_before_found_rows():
    Tally.objects.bulk_create(Tally() for _ in range(5))
    with lock("a"), connection.cursor() as cursor:
        cursor.execute("SELECT SQL_CALC_FOUND_ROWS id FROM app_tally LIMIT 2")
        cursor.execute("SELECT FOUND_ROWS()")
        assert cursor.fetchone() == (5,)


@pytest.mark.stores("redis", "redis+mysql")
def test_a_busy_process_erases_in_the_background_and_keeps_no_connection(
    database, monkeypatch
):
    def sessions():
        view = {"postgresql": "pg_stat_activity WHERE backend_type = 'client backend'"}
        view = view.get(database, "information_schema.processlist")
        return raw.run_raw(connection, f"SELECT count(*) FROM {view}")[0]

    def stored():
        return raw.run_raw(connection, "SELECT count(*) FROM django_distlock_fence")[0]

    monkeypatch.setattr(erasing, "ERASED_AT_ONCE", 0)
    before = sessions()
    with monkeypatch.context() as patch:
        patch.setattr(erasing, "DELAY", 60)
        for number in range(30):
            lock(f"name:{number % 10}")(Tally.objects.count)()
        assert stored() == 10
    eventually(lambda: stored() == 0)
    eventually(lambda: sessions() <= before)
