"""The fence on servers as teams set them up: schemas, proxies, replicas and options."""

import json
from contextlib import closing, contextmanager

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import connection, connections

from django_distlock import LockLost, atomic_lock, lock
from django_distlock.db.fences import eraser as erasing
from django_distlock.db.fences import postgresql_table
from django_distlock.db.transactions import transaction_of
from django_distlock.locks import fence_waits
from tests.app.models import Tally
from tests.support.fence import records
from tests.support.locks import in_thread
from tests.support.proxy import Proxy
from tests.support.servers import HOST, MySQL, Pgpool, Replica, eventually
from tests.support.sites import alias
from tests.support.stores.databases import sql

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture(autouse=True)
def only_the_fence_finds_a_loss(monkeypatch):
    monkeypatch.setattr(fence_waits, "LATE", 60)


@contextmanager
def started(server):
    try:
        yield server.start()
    finally:
        server.remove()


def assert_a_late_write_is_refused(store, read_on="default", write_on="default"):
    pk = Tally.objects.create().pk
    row = Tally.objects.filter(pk=pk)
    with pytest.raises(LockLost), lock("a"):
        row.using(read_on).get()
        store.forget_locks()
        in_thread(lock("a")(lambda: row.update(value=10))).result(20)
        row.using(write_on).update(value=1)
    assert row.get().value == 10


@pytest.mark.stores("redis")
def test_each_project_in_a_database_uses_the_table_of_its_own_schema(store):
    schema = f"project_{store.prefix}"
    sql(
        f"CREATE SCHEMA {schema};"
        f"CREATE TABLE {schema}.django_distlock_fence"
        " (LIKE public.django_distlock_fence INCLUDING ALL)"
    )
    count = f"SELECT count(*) FROM {schema}.django_distlock_fence"
    options = {"options": f"-c search_path={schema},public"}
    try:
        with alias("other", OPTIONS=options), lock("a"):
            Tally.objects.using("other").count()
            assert (sql(count), records()) == ([(1,)], 0)
            Tally.objects.count()
            assert (sql(count), records()) == ([(1,)], 1)
        assert (records(), sql(count)) == (0, [(0,)])
    finally:
        sql(f"DROP SCHEMA {schema} CASCADE")


@pytest.mark.stores("redis", "redis+mysql")
@pytest.mark.parametrize("aliases", [("default", "other"), ("other", "default")])
def test_a_holder_cannot_escape_through_another_address_of_the_database(store, aliases):
    with Proxy(store.database["PORT"]) as proxy, alias("other", PORT=proxy.port):
        assert_a_late_write_is_refused(store, *aliases)
        records()


@pytest.mark.stores("redis")
def test_two_databases_with_one_host_port_and_name_are_told_apart(
    store, tmp_path, monkeypatch
):
    name = f"second_{store.prefix}"
    sql(f"CREATE DATABASE {name}")
    services = tmp_path / "services"
    services.write_text(f"[one]\ndbname=postgres\n[two]\ndbname={name}\n")
    monkeypatch.setenv("PGSERVICEFILE", str(services))
    with (
        alias("one", NAME="", OPTIONS={"service": "one"}),
        alias("two", NAME="", OPTIONS={"service": "two"}) as two,
    ):
        call_command("migrate", "django_distlock", "0002", database="two", verbosity=0)
        with lock("a"), two.cursor() as cursor:
            cursor.execute("CREATE TABLE own (n int)")
            Tally.objects.using("one").create()
            cursor.execute("INSERT INTO own VALUES (1)")
            assert records() == 1
        assert_a_late_write_is_refused(store, "one", "one")
        assert records() == 0


@pytest.mark.slow
@pytest.mark.stores("redis")
def test_pgpool_is_refused_if_it_would_send_a_blocks_reads_to_a_standby(store):
    with started(Replica()) as replica:
        with started(Pgpool(replica)) as pgpool:
            store.configure(pgpool.database)
            for form in lock, atomic_lock:
                with pytest.raises(ImproperlyConfigured, match="load_balance_mode"):
                    form("a")(Tally.objects.count)()
        with started(Pgpool(replica, load_balance_mode="off")) as pgpool:
            store.configure(pgpool.database)
            assert_a_late_write_is_refused(store)
            assert records() == 0
            store.configure()


@pytest.mark.stores("redis")
def test_a_records_cost_does_not_grow_under_an_old_snapshot(store, monkeypatch):
    def buffers():
        fence = transaction_of(connection).fence
        table = postgresql_table.find(connection, fence.route)
        read = table.read([fence.key(store.prefix, "a")])
        ((plan,),) = sql(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT {read}")
        plan = json.loads(plan) if isinstance(plan, str) else plan
        return plan[0]["Plan"]["Shared Hit Blocks"]

    monkeypatch.setattr(erasing, "DELAY", 60)
    with closing(connections.create_connection("default")) as report:
        report.cursor().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        for _ in range(3000):
            lock("a")(Tally.objects.exists)()
        # The planner may read a small table whole, so the table must outgrow that.
        ((size,),) = sql("SELECT pg_relation_size('django_distlock_fence')")
        assert 0 < buffers() <= 14 < size / 8192 / 2


@pytest.mark.slow
@pytest.mark.stores("redis+mysql")
def test_a_block_stores_nothing_on_a_replica_that_lacks_read_only(store):
    def replica_has(count):
        return Tally.objects.using("replica").count() == count

    primary = MySQL("--log-bin=log", "--server-id=1", "--binlog-format=ROW")
    with started(primary), started(MySQL("--server-id=2")) as replica:
        if not MySQL.is_mariadb():
            replica.sql("SET GLOBAL read_only = ON")  # MySQL would not say otherwise.
        primary.sql(
            "CREATE TABLE distlock.app_tally (id SERIAL, value int);"
            "CREATE TABLE distlock.django_distlock_fence"
            " (id bigint PRIMARY KEY, holder text, since bigint)"
        )
        replica.sql(
            f"CHANGE MASTER TO MASTER_HOST = '{HOST}', MASTER_PORT = {primary.port},"
            " MASTER_USER = 'root'; START SLAVE"
        )
        store.configure(primary.database)
        with alias("replica", PORT=replica.port) as other:
            eventually(lambda: len(other.introspection.table_names()) == 2)
            for count, form in enumerate([lock, atomic_lock], 1):
                with form("a"):
                    assert replica_has(count - 1)
                    Tally.objects.create()
                eventually(lambda count=count: replica_has(count))
        records()
        store.configure()


@pytest.mark.slow
@pytest.mark.stores("redis+mysql")
def test_mysql_with_safe_updates_and_a_log_of_statements(store):
    # InnoDB allows that log only with REPEATABLE READ.
    options = {
        "isolation_level": "repeatable read",
        "init_command": "SET sql_safe_updates = 1",
    }
    with started(MySQL("--log-bin=log", "--binlog-format=STATEMENT")) as server:
        server.sql(
            "CREATE TABLE distlock.app_tally (id SERIAL, value int);"
            "CREATE TABLE distlock.django_distlock_fence"
            " (id bigint PRIMARY KEY, holder text, since bigint)"
        )
        store.configure(server.database | {"OPTIONS": options})
        assert_a_late_write_is_refused(store)
        with pytest.raises(LockLost), lock("a"):
            Tally.objects.count()
            assert records() == 1
            server.sql("DELETE FROM distlock.django_distlock_fence")
            Tally.objects.create()
        assert records() == 0
        # Nothing of ours makes a replica differ from its primary.
        assert "Unsafe statement" not in (server.folder / "log").read_text()
        store.configure()
