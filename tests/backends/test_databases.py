"""What is particular to advisory locks, named locks and lease rows."""

import os
import socket
import threading
import time
from contextlib import contextmanager, suppress

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from django.test import override_settings

from django_distlock import (
    BackendUnavailable,
    LockTimeout,
    atomic_lock,
    held_locks,
    lock,
)
from django_distlock.backends import sessions
from django_distlock.db.fences.postgresql_table import watch_client_sql
from django_distlock.db.transactions import transaction_of
from django_distlock.locks import get_backend
from tests.app.models import Tally
from tests.contract.test_transactions import each_form, race
from tests.faults.worker import skew_clock
from tests.support.locks import await_waiters, hold, in_thread, is_free, listed
from tests.support.proxy import Proxy
from tests.support.servers import (
    HOST,
    Galera,
    PgBouncer,
    PostgreSQL,
    Standby,
    eventually,
    free_port,
    running,
)
from tests.support.stores.databases import sql

ON_SERVERS = ("postgresql", "mysql", "table-postgresql", "table-mysql")


def waiting_connection(name):
    """Return the connection on which someone waits in the server's own queue."""
    return next((record.session for record in listed(name, "waiting")), None)


@pytest.mark.stores("pgbouncer")
@each_form
@pytest.mark.slow
def test_eight_workers_on_a_pool_of_five_all_finish(store, spawn, form, scale):
    turns = scale(15, 50)
    store.configure(running(PgBouncer, 5).database)
    assert race(spawn, [form], Tally.objects.create().pk, turns) == 8 * turns
    assert not sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")


@pytest.mark.stores("pgbouncer")
def test_a_lock_inside_a_transaction_needs_no_second_connection(store):
    store.configure(running(PgBouncer, 1).database)
    with transaction.atomic():
        Tally.objects.count()
        with lock("a", timeout=0) as held:
            assert held.token


@pytest.mark.stores("pgbouncer")
def test_a_caller_with_no_timeout_can_reconnect_to_a_pooler(store):
    for _ in "first", "again":
        with lock("a", timeout=None):
            pass
        get_backend().close()


@pytest.mark.stores("pgbouncer")
def test_pooled_and_direct_processes_exclude_each_other(store, spawn):
    direct = (
        running(PostgreSQL).database,
        {"default": store.entry(KEY_PREFIX=store.prefix)},
    )
    with lock("a"):
        assert not spawn(is_free, "a", where=direct).result()
    spawn(hold, "a", where=direct).result()
    assert not is_free("a")


@pytest.mark.stores("postgresql")
def test_a_wait_ignores_the_users_limits_and_leaves_them_as_they_were(store):
    limits = "-c statement_timeout=400 -c lock_timeout=30"
    store.configure({"OPTIONS": {"options": limits}})
    with lock("b").acquire():
        with transaction.atomic(), lock("a"), connection.cursor() as cursor:
            for attempt in (
                lock("b", timeout=0.6).acquire,
                lock("b", timeout=0.6).__enter__,
            ):
                started = time.monotonic()
                with pytest.raises(LockTimeout):
                    attempt()
                assert time.monotonic() - started >= 0.6
            cursor.execute(
                "SELECT current_setting('statement_timeout'),"
                " current_setting('lock_timeout')"
            )
            assert cursor.fetchone() == ("400ms", "30ms")
            assert not is_free("a")


@pytest.mark.stores("postgresql")
def test_a_held_lock_does_not_hold_back_vacuum(store):
    with lock("a") as held:
        assert held.token
        assert sql(
            "SELECT backend_xid, backend_xmin FROM pg_stat_activity JOIN pg_locks"
            " USING (pid) WHERE locktype = 'advisory'"
        ) == [(None, None)]


@pytest.mark.stores("postgresql", "mysql")
def test_a_crowd_on_one_name_does_not_keep_others_waiting(store):
    store.configure(OPTIONS={"MAX_CONNECTIONS": " 4"})
    with lock("hot"):
        crowd = [in_thread(lambda: lock("hot").acquire().release()) for _ in range(8)]
        await_waiters("hot", 8)
        with lock("other"):
            other = in_thread(lambda: lock("other").acquire().release())
            await_waiters("other")
        other.result(10)
        assert len(get_backend().sessions.all) <= 4
    for thread in crowd:
        thread.result(20)


@pytest.mark.stores("postgresql", "mysql")
def test_a_waiter_with_no_connection_to_wait_on_is_not_overtaken(store):
    store.configure(OPTIONS={"max_connections": 2})
    with lock("a"):
        queued = in_thread(lambda: lock("a").acquire().release())
        eventually(lambda: waiting_connection("a"))
        with lock("b"):
            polling = in_thread(lock("b").acquire)
            await_waiters("b")
        assert not is_free("b")
        polling.result(20).release()
    queued.result(20)


@pytest.mark.stores("mysql")
def test_two_databases_on_one_server_do_not_share_names(store, spawn):
    sql("CREATE DATABASE IF NOT EXISTS other")
    where = (
        store.database | {"NAME": "other"},
        {"default": {"KEY_PREFIX": store.prefix}},
    )
    with lock("a"):
        assert spawn(is_free, "a", where=where).result()


@pytest.mark.stores("mysql")
@pytest.mark.slow
def test_galera_is_refused_and_the_cure_works_there(store):
    store.configure(running(Galera).database)
    with pytest.raises(ImproperlyConfigured, match="Galera.*TableBackend"):
        lock("a").acquire()
    table = "django_distlock.backends.table.TableBackend"
    store.configure(running(Galera).database, BACKEND=table)
    call_command("migrate", "django_distlock", verbosity=0)
    with lock("a"):
        assert not is_free("a")


@pytest.mark.stores("postgresql", "table-postgresql")
@each_form
@pytest.mark.slow
def test_a_standby_is_refused_as_its_locks_would_exclude_nobody(store, form):
    store.configure(running(Standby).database)
    with pytest.raises(BackendUnavailable, match="recovery"), form("a", timeout=0):
        pytest.fail("the body started")


@contextmanager
def read_only():
    sql("SET GLOBAL read_only = ON")
    try:
        yield
    finally:
        sql("SET GLOBAL read_only = OFF")


@pytest.mark.stores("mysql", "table-mysql")
@each_form
def test_a_read_only_server_is_refused_on_old_connections_and_new(store, form):
    with form("a"):
        pass
    with read_only():
        for _ in "old", "new":
            with pytest.raises(BackendUnavailable, match="read_only"):
                with form("a", timeout=0):
                    pytest.fail("the body started")
    assert is_free("b")


@pytest.mark.stores("mysql")
def test_a_demoted_server_costs_the_holder_its_lock_and_admits_no_waiter(store, spawn):
    store.configure(LEASE=3)
    held = lock("a").acquire()
    waiter = spawn(hold, "a", {"timeout": 3})
    await_waiters("a")
    with read_only():
        eventually(lambda: held.lost)
        with pytest.raises(BackendUnavailable, match="read_only"):
            waiter.result()
    held.release()


@pytest.mark.stores("redis+mysql")
def test_a_privileged_reader_writes_no_record_on_a_replica(store):
    before = sql("SELECT id FROM django_distlock_fence")
    with read_only(), lock("a"):
        Tally.objects.count()
        assert sql("SELECT id FROM django_distlock_fence") == before


@pytest.mark.stores("mysql")
def test_an_interrupted_write_leaves_the_callers_idle_timeout(store, monkeypatch):
    def interrupted(*args):
        then_read(*args)
        raise KeyboardInterrupt

    with connection.cursor() as cursor, lock("a"):
        cursor.execute("SET SESSION wait_timeout = 4321")
        Tally.objects.create()
        fence = transaction_of(connections["default"]).fence
        then_read = fence._then_read
        monkeypatch.setattr(fence, "_then_read", interrupted)
        with pytest.raises(KeyboardInterrupt):
            Tally.objects.create()
        cursor.execute("SELECT @@wait_timeout")
        assert cursor.fetchone() == (4321,)


@pytest.mark.stores("mysql")
def test_a_serializable_transaction_does_not_hold_up_other_names(store):
    def use_others():
        for name in "bcdefgh":
            lock(name)(Tally.objects.count)()

    store.configure({"OPTIONS": {"isolation_level": "serializable"}})
    before = sql("SELECT id FROM django_distlock_fence")
    with atomic_lock("a"):
        in_thread(use_others).result(10)
    assert sql("SELECT id FROM django_distlock_fence") == before


def use_every_feature(spawn):
    tokens = []
    for form in lock, atomic_lock, lock:
        with form("a") as held:
            tokens.append(held.token)
    assert tokens == sorted(set(tokens))
    holder = spawn(hold, "a")
    assert holder.result() > tokens[-1]
    with pytest.raises(LockTimeout):
        lock("a", timeout=0.05).acquire()
    waiter = spawn(hold, "a")
    await_waiters("a")
    (record,) = eventually(lambda: listed("a", "held"))
    holder.freeze()
    assert get_backend().force(record)
    waiter.result()


@pytest.fixture
def quick_force(monkeypatch):
    monkeypatch.setattr(sessions, "FORCE_TIMEOUT", 0.1)


@pytest.mark.stores(*ON_SERVERS)
def test_an_ordinary_role_is_enough(store, spawn, quick_force):
    with lock("a") as held:
        earlier = held.token
    store.configure(store.database_server.ordinary_database)
    with lock("a") as held:
        assert held.token > earlier
    use_every_feature(spawn)


@pytest.mark.stores("postgresql", "table-postgresql")
def test_an_assumed_role_is_enough(store, spawn, quick_force):
    database = store.database_server.ordinary_database
    if not sql("SELECT 1 FROM pg_roles WHERE rolname = 'visitor'"):
        sql("CREATE ROLE visitor LOGIN NOINHERIT IN ROLE ordinary")
    options = {"assume_role": "ordinary"}
    store.configure(database | {"USER": "visitor", "OPTIONS": options})
    use_every_feature(spawn)


@pytest.mark.stores("postgresql", "table-postgresql")
@pytest.mark.slow
def test_a_silent_first_host_is_passed_over(store):
    with socket.create_server((HOST, 0)) as silent:
        ports = f"{silent.getsockname()[1]},{store.server.port}"
        options = {"connect_timeout": 2}
        store.configure({"HOST": f"{HOST},{HOST}", "PORT": ports, "OPTIONS": options})
        assert is_free("a")
        store.configure()


@pytest.mark.stores("postgresql", "table-postgresql")
def test_settings_from_unset_environment_variables_are_accepted(store):
    options = {"host": HOST, "connect_timeout": None}
    store.configure({"HOST": None, "PASSWORD": None, "OPTIONS": options})
    assert is_free("a")


@pytest.mark.stores("postgresql", "table-postgresql")
def test_a_search_path_from_a_receiver_applies(store):
    def set_search_path(connection, **kwargs):
        with connection.cursor() as cursor:
            cursor.execute("SET search_path = %s", ["shop"])

    if not sql("SELECT 1 FROM pg_database WHERE datname = 'schemas'"):
        sql("CREATE DATABASE schemas")
    store.configure({"NAME": "schemas"})
    sql("CREATE SCHEMA IF NOT EXISTS shop")
    connection_created.connect(set_search_path)
    try:
        call_command("migrate", "django_distlock", verbosity=0)
        with lock("a") as held:
            assert held.token
            assert listed("a", "held")
    finally:
        store.configure()
        connection_created.disconnect(set_search_path)


@pytest.mark.stores(*ON_SERVERS)
def test_credentials_that_the_engine_adds_apply(store, monkeypatch):
    engine, user = type(connections["default"]), store.database["USER"]
    connect = engine.get_new_connection
    monkeypatch.setattr(
        engine,
        "get_new_connection",
        lambda self, params: connect(self, params | {"user": user}),
    )
    store.configure({"USER": "nobody"})
    with lock("a") as held:
        assert held.token


@pytest.mark.stores("mysql")
def test_listings_work_behind_a_proxy_with_connection_ids_of_its_own(store, spawn):
    class Renumbering(Proxy):
        def _pump(self, source, sink, is_request, doomed):
            if not is_request:
                greeting = source.recv(65536)
                at = greeting.index(b"\0", 5) + 1  # The id follows the version.
                sink.sendall(greeting[:at] + b"\1\2\3\4" + greeting[at + 4 :])
            super()._pump(source, sink, is_request, doomed)

    with Renumbering(store.server.port) as proxy:
        store.configure({"PORT": proxy.port})
        with lock("a"):
            assert listed("a", "held")
            spawn(hold, "a")
            await_waiters("a")
        store.configure()


@pytest.mark.stores("postgresql")
@each_form
def test_server_side_binding_and_prepared_statements_change_nothing(store, spawn, form):
    if connection.Database.__name__ == "psycopg":
        options = {"server_side_binding": True, "prepare_threshold": 0}
        store.configure({"OPTIONS": options})

    def wait():
        with form("a") as held:
            return held.token

    with form("a") as held:
        token, waiter = held.token, spawn(wait)
        await_waiters("a")
    assert waiter.result() > token


@pytest.mark.stores(*ON_SERVERS)
def test_missing_tables_say_to_migrate(store):
    exists = (
        sql("SHOW DATABASES")
        if connection.vendor == "mysql"
        else sql("SELECT datname FROM pg_database")
    )
    if ("bare",) not in exists:
        sql("CREATE DATABASE bare")
    store.configure({"NAME": "bare"})
    with pytest.raises(ImproperlyConfigured, match="migrate"), lock("a") as held:
        _ = held.token
    with pytest.raises(ImproperlyConfigured, match="migrate"):
        held_locks()
    with pytest.raises(CommandError, match="migrate"):
        call_command("distlock_run", "job", "true")


@pytest.mark.stores(*ON_SERVERS)
def test_a_refused_login_or_port_is_an_outage_that_shows_no_password(store):
    for wrong in {"USER": "nobody"}, {"PORT": free_port()}:
        store.configure(wrong | {"PASSWORD": "hunter2"})
        for kind in lock, atomic_lock:
            with pytest.raises(BackendUnavailable) as caught, kind("a"):
                pass
            assert "hunter2" not in str(caught.value)


@pytest.mark.stores(*ON_SERVERS)
def test_a_dropped_reply_leaves_the_lock_held_once_or_not_at_all(store):
    with Proxy(store.server.port) as proxy:
        store.configure({"PORT": proxy.port, "OPTIONS": {}}, TIMEOUT=5)
        assert is_free("warm")
        proxy.drop_reply_to(b"")
        with lock("a"):
            assert proxy.dropped
        assert is_free("a")


@pytest.mark.stores("sqlite", *ON_SERVERS)
def test_leases_do_not_depend_on_a_hosts_clock_or_zone(spawn):
    def ten_minutes_ahead():
        skew_clock(600)
        with override_settings(TIME_ZONE="Pacific/Kiritimati", USE_TZ=False):
            return is_free("a")

    with lock("a"):
        assert not spawn(ten_minutes_ahead).result()


@pytest.mark.stores("postgresql", "mysql")
def test_a_renewal_that_is_answered_late_keeps_the_lock(store):
    store.configure(LEASE=8)
    with lock("a") as held:
        with store.server.frozen():
            get_backend().io_timeout = 0.2
            with pytest.raises(BackendUnavailable):
                get_backend().renew(list(get_backend().sessions.all[0].claims()))
        get_backend().io_timeout = 5
        assert held.token
        assert not is_free("a")


@pytest.mark.stores("postgresql", "mysql")
def test_an_outage_is_not_busy_behind_a_waiter_of_this_process(store, spawn):
    holder = spawn(hold, "a")
    holder.result()
    waiter = in_thread(lambda: lock("a", timeout=60).acquire().release())
    await_waiters("a")
    with store.server.frozen(), pytest.raises(BackendUnavailable):
        lock("a").try_acquire()
    holder.step()
    waiter.result(60)


@pytest.mark.stores("mysql")
def test_a_connection_that_the_server_closed_while_idle_is_no_outage(store):
    with lock("a"):
        waiter = in_thread(lambda: lock("a").acquire().release())
        await_waiters("a")
    waiter.result(20)
    for session in get_backend().sessions.all:
        sql(f"KILL {session.server_id}")
    assert is_free("a")


@pytest.mark.stores("postgresql")
def test_a_waiter_whose_own_connection_ends_is_told(store, spawn):
    def wait():
        with atomic_lock("a", timeout=None):
            pass

    with lock("a"):
        waiter = spawn(wait)
        pid = eventually(lambda: waiting_connection("a"))
        sql(f"SELECT pg_terminate_backend({pid})")
        with pytest.raises(BackendUnavailable):
            waiter.result()


@pytest.mark.stores("postgresql")
def test_a_child_forked_in_a_transaction_does_not_use_it(spawn):
    def fork():
        with atomic_lock("a"):
            if (child := os.fork()) == 0:
                with suppress(LockTimeout), lock("a", timeout=0):
                    os._exit(1)
                os._exit(0)
            status = os.waitpid(child, 0)[1]
        return status, is_free("a")

    assert spawn(fork).result() == (0, True)


@pytest.mark.stores("pgbouncer")
def test_holders_leave_the_pool_a_connection_to_work_with(store, spawn):
    def work(name):
        with lock(name, timeout=2):
            yield
            Tally.objects.count()

    store.configure(running(PgBouncer, 3).database)
    holders = [spawn(work, name) for name in "ab"]
    for holder in holders:
        holder.result()
    with pytest.raises(BackendUnavailable, match="no connection left"):
        spawn(work, "c").result()
    for holder in holders:
        holder.step()


@pytest.mark.stores("pgbouncer")
def test_atomic_lock_waiters_do_not_starve_a_holder_of_connections(store):
    asking = threading.Barrier(6)

    def wait():
        asking.wait(20)
        with atomic_lock("a", timeout=60):
            pass

    store.configure(running(PgBouncer, 3).database)
    with lock("a"):
        waiters = [in_thread(wait) for _ in range(5)]
        asking.wait(20)
        for _ in range(20):
            in_thread(Tally.objects.count).result(30)
    for waiter in waiters:
        waiter.result(60)


@pytest.mark.stores("postgresql")
def test_a_connection_goes_back_to_djangos_pool_without_locks(store):
    if connection.Database.__name__ == "psycopg":
        store.configure({"OPTIONS": {"pool": True}})
    try:
        with transaction.atomic(), lock("a") as held:
            held.release()
            connection.close()
        assert is_free("a")
    finally:
        connection.close_pool()


@pytest.mark.stores("mysql")
def test_perconas_denial_of_named_locks_is_explained(store):
    """Simulated, with the words of Percona XtraDB Cluster."""
    denial = "Percona-XtraDB-Cluster prohibits use of GET_LOCK with pxc_strict_mode"
    connection.ensure_connection()
    with pytest.raises(ImproperlyConfigured, match="PERMISSIVE"):
        transaction_of(connections["default"]).fence._run(
            f"SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1105, MESSAGE_TEXT = '{denial}'"
        )


@pytest.mark.parametrize(
    ("version", "number", "watches"),
    [
        ("PostgreSQL 14.9 on x86_64-pc-linux-gnu", 140009, True),
        ("PostgreSQL 14.9 (Homebrew) on aarch64-apple-darwin22.4.0", 140009, False),
        ("PostgreSQL 15.4 on aarch64-apple-darwin22.4.0", 150004, True),
        ("PostgreSQL 16.1, compiled by Visual C++ build 1937, 64-bit", 160001, False),
        ("PostgreSQL 17.2 on x86_64-windows, compiled by msvc-19.42", 170002, False),
    ],
)
def test_clients_are_watched_only_where_the_server_can(version, number, watches):
    assert bool(watch_client_sql(version, number)) == watches


@pytest.mark.stores("mysql")
def test_autocommit_stays_off_for_a_caller_who_commits_by_hand(store):
    transaction.set_autocommit(False)
    with lock("a"):
        Tally.objects.create()
    transaction.commit()
    undone = Tally.objects.create()
    transaction.rollback()
    transaction.set_autocommit(True)
    assert not Tally.objects.filter(pk=undone.pk).exists()
