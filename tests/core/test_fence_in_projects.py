"""Blocks among what real projects have: more aliases, routers, threads and raw SQL."""

import asyncio
import threading
from contextlib import closing, nullcontext, suppress
from contextvars import copy_context
from unittest.mock import patch

import pytest
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.core.management import call_command
from django.db import (
    IntegrityError,
    connection,
    connections,
    router,
    transaction,
)

from django_distlock import LockLost, StaleSnapshot, atomic_lock, lock
from django_distlock.db import raw
from django_distlock.db.fences import fence_for, sqlite
from django_distlock.db.fences.eraser import eraser
from django_distlock.locks import fence_waits
from tests.app.models import Entry, Tally
from tests.support.fence import leave_old_record, overtake, records
from tests.support.locks import in_thread
from tests.support.proxy import Proxy
from tests.support.servers import eventually
from tests.support.sites import alias
from tests.support.stores.databases import sql

pytestmark = pytest.mark.usefixtures("database")


@pytest.mark.stores("postgresql", "mysql")
def test_one_database_at_two_addresses_does_not_fence_itself(store):
    with Proxy(store.database["PORT"]) as proxy, alias("direct", PORT=proxy.port):
        with atomic_lock("a", timeout=0):
            Tally.objects.using("direct").create()
            with transaction.atomic("direct"):
                Tally.objects.using("direct").create()
        with lock("a", timeout=0):
            Tally.objects.using("direct").create()
            with transaction.atomic():
                Tally.objects.create()
                Tally.objects.using("direct").create()
        assert (Tally.objects.count(), records()) == (5, 0)


@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize("form", [lock, atomic_lock])
def test_a_second_alias_can_log_a_savepoints_rollback(form):
    with alias("audit"), form("a", timeout=0), transaction.atomic():
        Tally.objects.create()
        with suppress(KeyError), transaction.atomic():
            raise KeyError
        Entry.objects.using("audit").create(id="it failed")
    assert (Entry.objects.count(), Tally.objects.count(), records()) == (1, 1, 0)


@pytest.mark.stores("postgresql", "mysql")
def test_a_slow_write_by_one_of_a_blocks_threads_is_no_successor(database, monkeypatch):
    sleep, is_sleeping = {
        "postgresql": (
            "length(pg_sleep(1.5)::text)",
            "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'",
        ),
        "mysql": (
            "SLEEP(1.5)",
            "SELECT 1 FROM information_schema.processlist WHERE state = 'User sleep'",
        ),
    }[database]

    def write_slowly():
        with connection.cursor() as cursor:
            cursor.execute(f"UPDATE app_tally SET value = {sleep}")

    monkeypatch.setattr(fence_waits, "OVERTAKEN_AFTER", 0.1)
    with lock("a", timeout=0):
        Tally.objects.create()
        slow = in_thread(copy_context().run, write_slowly)
        eventually(lambda: sql(is_sleeping))
        with transaction.atomic():
            Entry.objects.create(id="meanwhile")
        slow.result(20)


@pytest.mark.stores("postgresql", "mysql")
def test_a_later_holders_open_transaction_means_lost_even_with_no_timeout(
    store, monkeypatch
):
    monkeypatch.setattr(fence_waits, "OVERTAKEN_AFTER", 0.1)
    with closing(connections.create_connection("default")) as successor:
        successor.set_autocommit(False)
        with pytest.raises(LockLost), lock("a", timeout=0):
            Tally.objects.count()
            fence = fence_for(successor)
            key = fence.key(store.prefix, "a")
            fence.try_lock([(key, False)], untouched=True)
            with transaction.atomic():
                Tally.objects.create()


def test_a_block_that_closes_its_connection_leaves_it_closed():
    with lock("a"):
        Tally.objects.create()
        connection.close()
    assert (connection.connection, records()) == (None, 0)


def test_a_plain_with_in_a_coroutine_can_use_the_async_orm():
    async def main():
        async with ThreadSensitiveContext():  # As in a request.
            with lock("a"):
                await Tally.objects.acreate()
            await sync_to_async(connections.close_all)()

    asyncio.run(main())
    assert (Tally.objects.count(), records()) == (1, 0)


def test_a_first_transaction_made_by_hand_can_be_rolled_back():
    with lock("a"), connection.cursor() as cursor:
        cursor.execute("BEGIN")
        Tally.objects.create()
        cursor.execute("ROLLBACK")
        Tally.objects.create()
    assert (Tally.objects.count(), records()) == (1, 0)


@pytest.mark.stores("postgresql")
def test_sql_that_is_no_str_is_told_apart_too():
    from django.db.backends.postgresql.psycopg_any import sql as composing

    def run(template):
        cursor.execute(
            composing.SQL(template).format(composing.Identifier("app_tally"))
        )

    with pytest.raises(LockLost), lock("a"), connection.cursor() as cursor:
        Tally.objects.create()
        run("UPDATE {} SET value = value + 1")
        cursor.execute(b"UPDATE app_tally SET value = value + 1")
        overtake()
        run("SELECT value FROM {}")
        read = cursor.fetchall()
        with pytest.raises(LockLost):
            run("DELETE FROM {}")
        cursor.execute(b"DELETE FROM app_tally")
    assert (read, Tally.objects.get().value) == ([(2,)], 2)


@pytest.mark.stores("postgresql")
def test_a_server_side_cursor_may_run_a_query_that_looks_like_a_write():
    with lock("a"), connection.chunked_cursor() as cursor:
        cursor.execute("WITH x AS (SELECT 'delete') SELECT * FROM x")
        assert cursor.fetchall() == [("delete",)]


def five_rows_on_sqlite(store, folder, journal):
    sql(f"VACUUM INTO '{folder / 'copy'}'")
    options = {"timeout": 1, "init_command": f"PRAGMA journal_mode = {journal}"}
    store.configure({"NAME": str(folder / "copy"), "OPTIONS": options})
    Tally.objects.bulk_create(Tally(value=n) for n in range(5))


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
def test_two_sqlite_iterators_can_each_read_under_a_lock_for_every_row(
    store, tmp_path, journal
):
    def read_all(me):
        values = []
        for row in Tally.objects.iterator(chunk_size=1):
            both_reading.wait(20)
            with lock(f"{me}:{row.pk}", timeout=0):
                values.append(Tally.objects.get(pk=row.pk).value)
        return values

    five_rows_on_sqlite(store, tmp_path, journal)
    both_reading = threading.Barrier(2)
    for thread in [in_thread(read_all, me) for me in "ab"]:
        assert thread.result(30) == [0, 1, 2, 3, 4]


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("finished", [False, True])
def test_what_was_read_on_an_iterators_old_snapshot_is_not_written(
    store, tmp_path, finished
):
    five_rows_on_sqlite(store, tmp_path, "WAL")
    rows = Tally.objects.iterator(chunk_size=1)
    next(rows)
    in_thread(lock("a")(lambda: Tally.objects.update(value=10))).result(20)
    with lock("a"):
        row = Tally.objects.first()
        if finished:
            list(rows)
        with pytest.raises(StaleSnapshot, match="iterator"):
            row.save()
    rows.close()
    assert Tally.objects.first().value == 10


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("at", ["= 20", "= 5000"])
def test_an_interrupt_leaves_sqlites_busy_timeout_as_it_was(monkeypatch, at):
    def run_raw(connection, statement):
        if not statement.endswith(at):
            return raw.run_raw(connection, statement)
        if at == "= 20":  # Just after it is shortened, or before it is put back.
            raw.run_raw(connection, statement)
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(sqlite, "run_raw", run_raw)
    with pytest.raises(KeyboardInterrupt), lock("a"):
        Tally.objects.create()
    assert raw.run_raw(connection, "PRAGMA busy_timeout") == (5000,)


@pytest.mark.stores("sqlite")
def test_a_sqlite_without_returning_is_fenced_too(monkeypatch):
    statements = []
    monkeypatch.setattr(connection.features, "can_return_columns_from_insert", False)
    connection.connection.set_trace_callback(statements.append)
    with pytest.raises(LockLost), lock("a"):
        Tally.objects.create()
        assert in_thread(Tally.objects.count).result(20) == 1
        overtake()
        Tally.objects.create()
    assert not any("RETURNING" in statement for statement in statements)
    assert Tally.objects.count() == 1


class ToLegacy:
    def db_for_read(self, model, **hints):
        return "legacy"


class NeverWritten(ToLegacy):
    def db_for_write(self, model, **hints):
        raise PermissionError


class NeverMigrated(ToLegacy):
    def allow_migrate(self, db, app_label, **hints):
        return False


@pytest.mark.stores("sqlite")
def test_a_model_that_is_only_ever_read_stays_on_its_database(settings, monkeypatch):
    def read_from(routers, **changes):
        settings.DATABASE_ROUTERS = routers
        with alias("legacy", **changes), lock("a"):
            return router.db_for_read(Tally)

    assert read_from([NeverWritten()]) == "legacy"
    assert read_from([NeverMigrated()], NAME="other") == "legacy"
    assert read_from([ToLegacy()], NAME="other") == "default"
    monkeypatch.setattr(Tally._meta, "managed", False)
    assert read_from([ToLegacy()], NAME="other") == "legacy"
    # These two are replicas.
    assert read_from([ToLegacy()]) == "default"
    assert (
        read_from([ToLegacy()], NAME="other", TEST={"MIRROR": "default"}) == "default"
    )


@pytest.mark.stores("postgresql", "mysql")
def test_the_purge_neither_waits_for_nor_undoes_a_manual_transaction():
    def add(name):
        transaction.set_autocommit(False)
        with lock(name):
            Entry.objects.create(id=name)
            all_in.wait(20)
        if name == "a":
            assert purged.wait(20)
        transaction.commit()

    class AlwaysDue(dict):
        def get(self, *args):
            return 0

    all_in, purged = threading.Barrier(3), threading.Event()
    leave_old_record()
    with patch.object(eraser, "_next_purge", AlwaysDue()):
        threads = [in_thread(add, name) for name in "ab"]
        all_in.wait(20)
        threads[1].result(20)
        in_thread(lock("c")(Tally.objects.count)).result(10)
        eraser.flush()
        purged.set()
        threads[0].result(20)
    assert (Entry.objects.count(), records()) == (2, 0)


@pytest.mark.stores("redis")
def test_a_record_that_cannot_be_erased_leaves_the_callers_transaction_alone(store):
    role = f"no_delete_{store.prefix}"
    sql(
        f"CREATE ROLE {role} LOGIN; GRANT SELECT, INSERT, UPDATE"
        f" ON app_entry, django_distlock_fence TO {role}"
    )
    store.configure({"USER": role, "AUTOCOMMIT": False})
    with lock("a"):
        Entry.objects.create(id="kept")
    transaction.commit()
    assert sql("SELECT id FROM app_entry") == [("kept",)]
    with pytest.raises(IntegrityError), lock("a"), connection.cursor() as cursor:
        Entry.objects.create(id="x")
        cursor.execute("INSERT INTO app_entry VALUES ('x', '')")


@pytest.fixture
def second_database(store):
    name = f"second_{store.prefix}"
    sql(f"CREATE DATABASE {name}")
    with alias("second", NAME=name) as second:
        call_command("migrate", "django_distlock", database="second", verbosity=0)
        with second.schema_editor() as editor:
            editor.create_model(Tally)
        yield Tally.objects.using("second")


@pytest.mark.stores("postgresql")
def test_erasing_one_blocks_record_spares_the_next_in_its_transaction(
    second_database, monkeypatch
):
    monkeypatch.setattr("django_distlock.db.fences.eraser.ERASED_AT_ONCE", 0)
    with transaction.atomic():
        with lock("a"):
            second_database.create()
        with lock("a"):
            second_database.create()
            eraser.flush()
            second_database.create()
    assert second_database.count() == 3


@pytest.mark.stores("postgresql")
def test_a_block_needs_no_second_connection_of_a_pool(store, second_database):
    pytest.importorskip("psycopg_pool")
    store.configure({"OPTIONS": {"pool": {"min_size": 1, "max_size": 1, "timeout": 3}}})
    try:
        with lock("a"), transaction.atomic():
            second_database.create()
    finally:
        connection.close()
        connection.close_pool()
    assert second_database.count() == 1


@pytest.mark.stores("postgresql")
def test_a_block_can_end_while_a_stream_is_unfinished():
    def stream():
        with connection.cursor() as cursor:
            with lock("a"):
                rows = cursor.stream("SELECT generate_series(1, 3)")
                next(rows)
            return list(rows)

    pytest.importorskip("psycopg")
    assert in_thread(stream).result(20) == [(2,), (3,)]


@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize("around", [nullcontext, transaction.atomic])
def test_a_threads_own_block_is_checked_while_the_outer_has_a_transaction(around):
    def write_late():
        with pytest.raises(LockLost), lock("b"):
            Tally.objects.count()
            overtake()
            with around():
                Tally.objects.create()

    with atomic_lock("a"):
        in_thread(copy_context().run, write_late).result(20)
    assert not Tally.objects.exists()


@pytest.mark.stores("redis", "redis+mysql")
@pytest.mark.parametrize("is_overtaken", [False, True])
def test_a_threads_transaction_that_outlasts_the_fenced_one_is_checked_at_commit(
    store, is_overtaken
):
    @transaction.atomic
    def write_and_wait():
        Tally.objects.create()
        transaction.on_commit(committed.set)
        has_written.set()
        assert may_commit.wait(20)

    has_written, may_commit, committed = (threading.Event() for _ in range(3))
    store.configure(LEASE=60)  # So that only the fence finds the loss.
    with suppress(LockLost), lock("a"):
        with transaction.atomic():
            Tally.objects.count()
            thread = in_thread(copy_context().run, write_and_wait)
            assert has_written.wait(20)
        if is_overtaken:
            store.forget_locks()
            in_thread(lock("a")(Tally.objects.count)).result(20)
        may_commit.set()
        error = thread.exception(20)
    assert isinstance(error, LockLost) == is_overtaken
    assert Tally.objects.exists() == committed.is_set() == (not is_overtaken)
