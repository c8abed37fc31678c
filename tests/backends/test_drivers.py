"""Side connections under whatever wraps or steers the database's driver."""

from contextlib import ExitStack, nullcontext, suppress

import pytest
from django.db import connection, connections

from django_distlock import BackendUnavailable, atomic_lock, lock
from django_distlock.locks import get_backend
from tests.backends.test_own_transaction import advisory_locks, later_lock
from tests.support.locks import await_waiters, is_free


class Traced:
    """Stands for an object and passes every call on, as tracers' proxies do."""

    def __init__(self, wrapped):
        object.__setattr__(self, "wrapped", wrapped)

    def __getattr__(self, name):
        return getattr(self.wrapped, name)

    def __setattr__(self, name, value):
        setattr(self.wrapped, name, value)


@pytest.mark.stores("postgresql", "table-postgresql", "mysql")
def test_a_proxy_around_the_drivers_connection_changes_nothing(store, monkeypatch):
    engine = type(connections["default"])
    connect = engine.get_new_connection
    monkeypatch.setattr(
        engine, "get_new_connection", lambda *args: Traced(connect(*args))
    )
    with lock("a") as held:
        assert held.token
        assert not is_free("a")
    assert is_free("a")


@pytest.mark.stores("postgresql")
def test_a_failed_statement_is_reported_in_the_servers_words(store):
    with pytest.raises(BackendUnavailable, match="unavailable: division by zero"):
        get_backend().db.transact("SELECT 1 / 0")


def pipeline():
    """Enter psycopg 3's pipeline mode. psycopg2 has none."""
    connection.ensure_connection()
    return getattr(connection.connection, "pipeline", nullcontext)()


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize("form", [lock, atomic_lock, later_lock])
def test_a_lock_is_taken_and_waited_for_in_pipeline_mode(store, spawn, form):
    def enter():
        with pipeline(), form("a", timeout=60) as held:
            yield held.token
        yield

    with lock("a").acquire() as held:
        token = held.token
        waiter = spawn(enter)
        await_waiters("a")
    assert waiter.result() > token
    assert not is_free("a")
    waiter.step()
    assert advisory_locks() == 0


@pytest.mark.stores("postgresql")
def test_a_transaction_that_has_locks_may_end_in_pipeline_mode(store):
    for fails in False, True:
        with ExitStack() as later, suppress(KeyError), later_lock("a"):
            later.enter_context(pipeline())
            assert not is_free("a")
            if fails:
                raise KeyError
        assert advisory_locks() == 0
        assert connection.is_usable()
