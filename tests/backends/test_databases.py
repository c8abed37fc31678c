"""What is particular to advisory locks, named locks and lease rows."""

import time

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction

from django_distlock import (
    BackendUnavailable,
    LockTimeout,
    atomic_lock,
    held_locks,
    keys,
    lock,
)
from django_distlock.core.registry import get_backend
from django_distlock.db.raw import mysql_name
from tests.app.models import Tally
from tests.contract.test_transactions import each_form, race
from tests.support.locks import await_waiters, hold, in_thread, is_free
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer, PostgreSQL, free_port, running
from tests.support.stores.databases import sql

ON_SERVERS = ("postgresql", "mysql", "table-postgresql", "table-mysql")


def test_keys_never_change():
    assert keys.digest("shop", "order:7").hex() == "556facb4c22b61fab51b915ca79410e4"
    assert keys.number("shop", "order:7") == 3078164553995235581
    assert keys.number("shop", "order:7", b"fence") == -1564094497888675291
    assert (
        mysql_name(keys.number("db/shop", "order:7")) == "'distlock:29847c58ae497ca6'"
    )


@pytest.mark.stores("postgresql", "mysql", "sqlite")
def test_the_stores_use_those_keys(store):
    store.configure(KEY_PREFIX="shop")
    with atomic_lock("order:7"):
        if connection.vendor == "postgresql":
            found = sql(
                "SELECT classid::bigint << 32 | objid::bigint FROM pg_locks"
                " WHERE locktype = 'advisory'"
            )
            assert {key for (key,) in found} == {
                3078164553995235581,
                -1564094497888675291,
            }
        elif connection.vendor == "mysql":
            names = "'distlock:2e87ee5da71f043a'", "'distlock:c30edf69dfca7808'"
            assert all(sql(f"SELECT IS_USED_LOCK({name})")[0][0] for name in names)
        else:
            assert store.sql("SELECT digest FROM django_distlock_lease") == [
                ("556facb4c22b61fab51b915ca79410e4",)
            ]


@pytest.mark.stores("pgbouncer")
@each_form
@pytest.mark.slow
def test_eight_workers_on_a_pool_of_five_all_finish(store, spawn, form):
    store.configure(running(PgBouncer, 5).database)
    assert race(spawn, form, Tally.objects.create().pk) == 400
    assert not sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")


@pytest.mark.stores("pgbouncer")
def test_a_lock_inside_a_transaction_needs_no_second_connection(store):
    store.configure(running(PgBouncer, 1).database)
    with transaction.atomic():
        Tally.objects.count()
        with lock("a", timeout=0) as held:
            assert held.token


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


@pytest.mark.stores("postgresql")
@pytest.mark.slow
def test_running_out_of_lock_memory_names_the_setting(store):
    held = []
    with pytest.raises(BackendUnavailable, match="max_locks_per_transaction"):
        for batch in range(200):
            held.append(lock(*(f"{batch}:{n}" for n in range(1000))).acquire())
    for handle in held:
        handle.release()
    assert not any(handle.lost for handle in held)
    assert not sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")


@pytest.mark.stores("postgresql", "mysql")
def test_a_crowd_on_one_name_does_not_keep_others_waiting(store):
    store.configure(OPTIONS={"max_connections": "4"})
    with lock("hot"):
        crowd = [in_thread(lambda: lock("hot").acquire().release()) for _ in range(8)]
        await_waiters("hot", 8)
        with lock("other"):
            other = in_thread(lambda: lock("other").acquire().release())
            await_waiters("other")
        other.result(10)
        assert len(get_backend().pool.sessions) <= 4
    for thread in crowd:
        thread.result(20)


@pytest.mark.stores("mysql")
def test_two_databases_on_one_server_do_not_share_names(store, spawn):
    sql("CREATE DATABASE IF NOT EXISTS other")
    where = (
        store.database | {"NAME": "other"},
        {"default": {"KEY_PREFIX": store.prefix}},
    )
    with lock("a"):
        assert spawn(is_free, "a", where=where).result()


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


@pytest.mark.stores("table-postgresql", "table-mysql")
def test_leases_do_not_depend_on_time_zones(store, spawn):
    def in_another_zone():
        from django.test import override_settings

        with override_settings(TIME_ZONE="Pacific/Kiritimati", USE_TZ=False):
            return is_free("a")

    with lock("a"):
        assert not spawn(in_another_zone).result()
