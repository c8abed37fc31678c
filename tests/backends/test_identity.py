"""Which database and server the locks are in is the server's to say."""

import time
from contextlib import contextmanager

import pytest
from django.core.management import call_command
from django.db import connection, connections
from django.test import override_settings

from django_distlock import LockTimeout, atomic_lock, held_locks, lock
from django_distlock.locks import get_backend
from tests.backends.test_own_transaction import advisory_locks, later_lock
from tests.support.locks import await_waiters, hold, in_thread, is_free, listed
from tests.support.proxy import Proxy
from tests.support.servers import HOST, MySQL, Pgpool, Replica, eventually
from tests.support.stores.databases import sql


def directly(store):
    return store.database, {"default": store.entry(KEY_PREFIX=store.prefix)}


@pytest.mark.stores("mysql")
def test_a_database_that_an_option_file_names_is_the_same_one(store, spawn, tmp_path):
    (tmp_path / "my.cnf").write_text(f"[client]\ndatabase={store.database['NAME']}\n")
    options = {"read_default_file": str(tmp_path / "my.cnf")}
    spawn(hold, "a").result()
    store.configure({"NAME": "", "OPTIONS": options})
    assert get_backend().holders("a")
    assert not is_free("a")


@pytest.mark.stores("postgresql", "table-postgresql")
def test_a_database_that_a_service_names_is_the_same_one(
    store, spawn, tmp_path, monkeypatch
):
    (tmp_path / "services").write_text(
        f"[shop]\nhost={HOST}\nport={store.server.port}\ndbname=postgres\n"
    )
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    spawn(hold, "a").result()
    store.configure(
        {"NAME": "", "HOST": "", "PORT": "", "OPTIONS": {"service": "shop"}}
    )
    assert not is_free("a")
    assert is_free("b")


@pytest.mark.stores("postgresql", "table-postgresql")
@pytest.mark.slow
def test_two_projects_in_one_database_each_use_their_own_tables(store):
    def rows(project):
        table = "lease" if store.name == "table-postgresql" else "notice"
        return sql(f"SELECT count(*) FROM {project}.django_distlock_{table}")[0][0]

    database = store.name.replace("-", "_") + "_projects"
    sql(f"CREATE DATABASE {database}")
    for project, other in ("one", "two"), ("two", "one"):
        options = {"options": f"-c search_path={project}"}
        store.configure({"NAME": database, "OPTIONS": options})
        sql(f"CREATE SCHEMA {project}")
        call_command("migrate", "django_distlock", verbosity=0)
        with lock("a").acquire() as held:
            assert held.token
            assert [record.name for record in held_locks()] == ["a"]
            assert rows(project) == 1
            assert project == "one" or rows(other) == 0
        eventually(lambda: rows(project) == 0)  # noqa: B023


@pytest.mark.stores("postgresql", "mysql", "table-postgresql", "table-mysql", "sqlite")
def test_two_aliases_of_one_database_share_their_locks(store, monkeypatch, tmp_path):
    twin = connections.settings["default"] | {"HOST": "localhost"}
    if store.name == "sqlite":
        (tmp_path / "link").symlink_to(twin["NAME"])
        twin["NAME"] = tmp_path / "link"
    elif store.name.endswith("mysql"):  # To its client, "localhost" means a socket.
        twin["HOST"] = str(store.server.folder / "socket")
    monkeypatch.setitem(connections.settings, "twin", twin)
    entry = store.entry(KEY_PREFIX=store.prefix)
    with override_settings(
        DISTLOCK={"default": entry, "twin": entry | {"LOCATION": "twin"}}
    ):
        with atomic_lock("a"):
            assert not is_free("a", backend="twin")
        with lock("a", backend="twin").acquire():
            assert not is_free("a")


@pytest.mark.stores("mysql")
def test_mariadb_is_known_whatever_version_a_proxy_reports(store):
    class Disguising(Proxy):
        def _pump(self, source, sink, is_request, doomed):
            class Rewriting:
                def __getattr__(self, name):
                    return getattr(sink, name)

                def sendall(self, data):
                    sink.sendall(data.replace(b"MariaDB", b"Percona"))

            super()._pump(
                source, sink if is_request else Rewriting(), is_request, doomed
            )

    with Disguising(store.server.port) as proxy:
        store.configure({"PORT": proxy.port})
        assert not connection.mysql_is_mariadb
        with lock("a").acquire():
            (session,) = get_backend().sessions.all
            assert session.connection.mariadb == MySQL.is_mariadb()
            with pytest.raises(LockTimeout):
                lock("a", timeout=0.05).acquire()
        store.configure()


@pytest.fixture(scope="module")
def replica():
    server = Replica().start()
    yield server
    server.remove()


@pytest.mark.stores("postgresql", "table-postgresql")
def test_target_session_attrs_leads_past_a_standby(store, spawn, replica):
    spawn(hold, "a").result()
    ports = f"{replica.port},{store.server.port}"
    options = {"target_session_attrs": "read-write"}
    store.configure({"HOST": f"{HOST},{HOST}", "PORT": ports, "OPTIONS": options})
    assert not is_free("a")
    assert is_free("b")


@contextmanager
def behind_pgpool(store, replica, balancing="on", **entry):
    # With a list of the functions that write, Pgpool takes all others for reads.
    settings = {"write_function_list": "nextval,setval", "load_balance_mode": balancing}
    pgpool = Pgpool(replica, **settings).start()
    try:
        store.configure(pgpool.database, **entry)
        yield
    finally:
        store.configure()
        pgpool.remove()


@pytest.mark.stores("postgresql", "table-postgresql")
@pytest.mark.slow
def test_behind_pgpool_a_lock_outlasts_its_lease(store, spawn, replica):
    with behind_pgpool(store, replica, LEASE=1):
        assert is_free("warm")
        with lock("a").acquire() as held, lock("b").acquire():
            time.sleep(1.5)
            for name in "ab":
                assert not spawn(is_free, name, where=directly(store)).result()
            assert held.token
            assert listed("a", "held")
        holder = spawn(hold, "a", where=directly(store))
        holder.result()
        waiter = in_thread(lock("a").acquire)
        await_waiters("a")
        holder.step()
        with waiter.result(20):
            assert not spawn(is_free, "a", where=directly(store)).result()


@pytest.mark.stores("postgresql")
@pytest.mark.slow
def test_behind_pgpool_each_form_waits_on_the_primary(store, spawn, replica):
    def enter(form):
        with form("a") as held:
            assert not spawn(is_free, "a", where=directly(store)).result()
            return held.token

    # A block's own reads must not go to a standby.
    with behind_pgpool(store, replica, balancing="off"):
        for form in lock, atomic_lock, later_lock:
            token = enter(form)
            holder = spawn(hold, "a", where=directly(store))
            assert holder.result() > token
            waiter = in_thread(enter, form)
            await_waiters("a")
            holder.step()
            assert waiter.result(20) > token
        assert advisory_locks() == 0
