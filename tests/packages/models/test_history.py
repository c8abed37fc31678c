"""Packages that record changes, revert them, or repeat a transaction."""

import pickle
import threading

import pgtransaction
import pgtrigger
import pytest
import reversion
from auditlog.models import LogEntry
from pghistory.models import Context
from reversion.models import Version

from django_distlock import StaleSnapshot, VersionConflict, lock
from tests.models.pages import sent
from tests.packages.models.models import (
    Audited,
    Product,
    Reverted,
    RevertedChild,
    Tracked,
)
from tests.support.locks import in_thread

pytestmark = pytest.mark.usefixtures("database")


def test_auditlog_records_no_change_that_was_refused():
    stale = Audited.objects.create(name="first")
    fresh = Audited.objects.get()
    fresh.name, stale.name = "stored", "refused"
    fresh.save()
    with pytest.raises(VersionConflict):
        stale.save()
    entries = LogEntry.objects.order_by("pk")
    assert [entry.changes["name"][1] for entry in entries] == ["first", "stored"]


def edit_and_sell(model):
    with reversion.create_revision():
        row = model.objects.create(name="first", stock=10)
    stale = model.objects.get()
    row.name = "second"
    row.save()
    row.take_stock(4)
    return row, stale


def assert_reverted(*old_copies):
    row = type(old_copies[0]).objects.get()
    assert (row.name, row.stock) == ("first", 6)
    for old in old_copies:
        assert row.version > old.version
        with pytest.raises(VersionConflict):
            old.save()


@pytest.mark.parametrize("model", [Reverted, RevertedChild])
def test_reversion_restores_all_but_the_stock(model):
    row, stale = edit_and_sell(model)
    version = Version.objects.get_for_object(row).get()
    version.revision.revert()
    assert_reverted(row, stale)
    row.refresh_from_db()
    version.revert()  # For the child, this writes only its own table.
    assert_reverted(row)
    assert version.field_dict["stock"] == 10


def test_reversion_brings_back_a_deleted_row():
    row, _ = edit_and_sell(Reverted)
    row.delete()
    Version.objects.get_deleted(Reverted).get().revert()
    row = Reverted.objects.get()
    assert (row.name, row.stock) == ("first", 10)
    assert sum(entry.amount for entry in row.stock_entries()) == 10


def test_reversions_admin_page_leaves_the_stock(admin_client):
    row, stale = edit_and_sell(Reverted)
    url = f"/admin/models/reverted/{row.pk}/history/{Version.objects.get().pk}/"
    assert admin_client.post(url, sent(admin_client.get(url).text)).status_code == 302
    assert_reverted(row, stale)


@pytest.mark.stores("postgresql")
def test_pghistory_restores_all_but_the_stock():
    Context.install_pgh_attach_context_func()  # Its migrations would do both.
    pgtrigger.install()
    row, stale = edit_and_sell(Tracked)
    events = row.events.order_by("pgh_id")
    events.update(pgh_label="seen")
    assert [event.version for event in events] == [1, 2, 2]
    assert events[0].revert().stock == 6
    assert_reverted(row, stale)


def save(row):
    row.save()


def lock_row(row):
    with Product.objects.locked(pk=row.pk):
        pass


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize("write", [save, lock_row, Product.delete])
def test_pgtransaction_retries_a_serialization_failure(write):
    Product.objects.create()
    tries = []

    def work():
        tries.append(row := Product.objects.get())
        if len(tries) < 3:
            in_thread(lambda: Product.objects.update(name="theirs")).result(30)
        write(row)

    with pytest.raises(VersionConflict) as caught:
        pgtransaction.atomic(isolation_level="REPEATABLE READ")(work)()
    assert pickle.loads(pickle.dumps(caught.value)).model == "models.Product"
    pgtransaction.atomic(isolation_level="REPEATABLE READ", retry=1)(work)()
    assert len(tries) == 3


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_pgtransaction_retries_a_lock_that_came_after_the_snapshot(level):
    Product.objects.create()
    cached, tries = [], []

    def work():
        tries.append(len(tries))
        if not cached:  # So only a first try reads before it locks.
            cached.append(Product.objects.get().pk)
        with lock(f"product:{cached[0]}"):
            Product.objects.update(name="stored")

    with pytest.raises(StaleSnapshot):
        pgtransaction.atomic(isolation_level=level)(work)()
    cached.clear()
    pgtransaction.atomic(isolation_level=level, retry=3)(work)()
    assert (len(tries), Product.objects.get().name) == (3, "stored")


@pytest.mark.stores("postgresql")
def test_pgtransaction_retries_a_deadlock_between_locked_rows():
    keys = [Product.objects.create(sku=sku).pk for sku in "ab"]
    both_in, one_won, tries = threading.Barrier(2), threading.Event(), []

    @pgtransaction.atomic(retry=1)
    def cross(first, second):
        is_retry = first in tries
        tries.append(first)
        assert not is_retry or one_won.wait(30)
        with Product.objects.locked(pk=first):
            if not is_retry:
                both_in.wait(30)
            Product.objects.modify(id, pk=second)
        one_won.set()

    for thread in in_thread(cross, *keys), in_thread(cross, *reversed(keys)):
        thread.result(60)
    assert len(tries) == 3
    assert [product.version for product in Product.objects.all()] == [2, 2]
