"""Whatever locks, checks or changes a row must ask the primary."""

import pytest
from django.db import OperationalError, connections

from django_distlock import InsufficientStock, VersionConflict, once
from django_distlock.operations.report import gather
from tests.app.models import Book, Item

pytestmark = pytest.mark.stores("sqlite")


class Router:
    def db_for_read(self, model, **hints):
        return "replica"

    def db_for_write(self, model, **hints):
        return "default"


@pytest.fixture(autouse=True)
def replica(database, settings, monkeypatch):
    """A replica that lags so far that it has no tables."""
    empty = connections.settings["default"] | {"NAME": ":memory:"}
    monkeypatch.setitem(connections.settings, "replica", empty)
    settings.DATABASE_ROUTERS = [Router()]
    with pytest.raises(OperationalError):
        Item.objects.count()
    yield
    del connections["replica"]


@pytest.mark.parametrize("strategy", ["pessimistic", "optimistic", "default"])
def test_row_locks(strategy):
    pk = Item.objects.create().pk
    with Item.objects.locked(strategy=strategy, bump_version=True) as item:
        assert item.pk == pk
    with Item.objects.locked_all(strategy=strategy) as items:
        assert items == [item]
    assert Item.objects.modify(lambda row: None, strategy=strategy).version == 3


def test_versions():
    stale = Book.objects.create()
    assert Book.objects.update(author="new") == 1
    for write in stale.save, stale.delete:
        with pytest.raises(VersionConflict, match="was 1 and is 2"):
            write()
    with pytest.raises(VersionConflict):
        Book.objects.bulk_update([stale], ["author"])


def test_counters():
    item = Item.objects.create(stock=2)
    Item.take_stock_many({item.pk: 1})
    with pytest.raises(InsufficientStock, match="has 1 of the 2"):
        item.take_stock(2)


def test_jobs():
    job = once("job", per=60)(lambda: "ran")
    assert [job(), job()] == ["ran", None]
    assert [run.outcome for run in gather().jobs] == ["succeeded"]
