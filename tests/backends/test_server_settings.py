"""The database backends on servers whose settings are stricter than the defaults."""

import pytest
from django.apps import apps
from django.core.checks import run_checks
from django.db import connection, transaction

from django_distlock import LockTimeout, lock
from django_distlock.backends import table
from django_distlock.locks import get_backend
from tests.app.models import Tally
from tests.support.locks import await_waiters, in_thread, is_free, listed
from tests.support.servers import MySQL, eventually, running
from tests.support.sites import migrate_once
from tests.support.stores.databases import sql

pytestmark = pytest.mark.stores("mysql", "table-mysql")


def use_handles(spawn):
    """Send each kind of statement that a backend has. Handles need no fence."""
    holder = spawn(hold_handle, "a")
    token = holder.result()
    with pytest.raises(LockTimeout):
        lock("a", timeout=0.05).acquire()
    with lock("b", "c").acquire():
        eventually(lambda: listed("b", "held") and listed("c", "held"))
    waiter = spawn(hold_handle, "a")
    await_waiters("a")
    assert get_backend().force(*eventually(lambda: listed("a", "held")))
    assert waiter.result() > token
    waiter.step()
    get_backend().rest()
    assert is_free("a")


def hold_handle(name):
    with lock(name).acquire() as held:
        yield held.token


@pytest.fixture
def logs_statements(store):
    server = running(MySQL, "--log-bin=binlog", "--binlog-format=STATEMENT")
    # Django's own default, READ COMMITTED, cannot write on such a server.
    options = {"isolation_level": "repeatable read"}
    store.configure(server.database | {"OPTIONS": options})
    migrate_once()


def test_limits_for_people_at_a_prompt_do_not_apply(store, spawn):
    limits = "SET sql_safe_updates = 1, sql_select_limit = 1"
    store.configure({"OPTIONS": {"init_command": limits}})
    use_handles(spawn)


@pytest.mark.slow
def test_a_server_may_log_statements(logs_statements, spawn):
    use_handles(spawn)


@pytest.mark.stores("table-mysql")
def test_a_claim_that_the_server_rolls_back_for_a_deadlock_is_made_again(store):
    """Gap locks and Galera lead to that too, though not at a moment that we choose."""
    count_up = get_backend().db.count_up
    lock_waits = "SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'"
    with transaction.atomic(), connection.cursor() as cursor:
        # The server rolls back the transaction that has done less.
        Tally.objects.bulk_create(Tally() for _ in range(100))
        cursor.execute(count_up([table.STRIPES]))
        caller = in_thread(lock(*map(str, range(100))).acquire)
        eventually(lambda: sql(lock_waits)[0][1] == "1")
        cursor.execute(count_up(range(1, table.STRIPES)))
        transaction.set_rollback(True)
    caller.result(20).release()


@pytest.mark.stores("sqlite", "postgresql", "mysql")
def test_our_tables_draw_no_warning_from_the_database(store):
    app = apps.get_app_config("django_distlock")
    assert run_checks([app], tags=["models"], databases=["default"]) == []
