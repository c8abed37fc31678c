"""Side connections under whatever wraps or steers the database's driver."""

import pytest
from django.db import connections

from django_distlock import BackendUnavailable, lock
from django_distlock.locks import get_backend
from tests.support.locks import is_free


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
