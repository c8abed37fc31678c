"""Blocks beside SQLite's one write lock, which all writers share."""

import threading
from contextlib import contextmanager, nullcontext

import pytest
from django.db import transaction

from django_distlock import Deadlock, atomic_lock, lock
from django_distlock.locks import deadlocks
from tests.app.models import Tally
from tests.support.locks import await_waiters, in_thread, together
from tests.support.stores.databases import sql

pytestmark = [pytest.mark.usefixtures("database"), pytest.mark.stores("sqlite")]
IMMEDIATE = {"OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 30}}


def test_a_block_that_only_reads_neither_waits_for_a_writer_nor_stops_one(
    store, tmp_path
):
    sql(f"VACUUM INTO '{tmp_path / 'copy'}'")
    options = {"timeout": 0, "init_command": "PRAGMA journal_mode = WAL"}
    store.configure({"NAME": str(tmp_path / "copy"), "OPTIONS": options})
    read = lock("a", timeout=0)(Tally.objects.count)
    with transaction.atomic():
        Tally.objects.create()
        assert in_thread(read).result(20) == 0
    # A transaction that has read cannot write if anyone has written since.
    with transaction.atomic():
        Tally.objects.count()
        assert in_thread(read).result(20) == 1
        Tally.objects.create()


def add_ones(form):
    for _ in range(15):
        with form():
            row = Tally.objects.get()
            row.value += 1
            row.save()


@contextmanager
def lock_in_a_transaction():
    with transaction.atomic(), lock("a", timeout=60):
        yield


def test_atomic_lock_and_a_lock_in_a_transaction_never_wait_for_each_other(
    store, spawn
):
    def in_a_transaction():
        add_ones(lock_in_a_transaction)

    def with_atomic_lock():
        add_ones(lambda: atomic_lock("a", timeout=60))

    store.configure(IMMEDIATE)
    Tally.objects.create()
    together(spawn, [in_a_transaction, with_atomic_lock] * 2)
    assert Tally.objects.get().value == 60


@pytest.mark.parametrize("mode", ["DEFERRED", "IMMEDIATE"])
def test_atomic_lock_waits_for_the_write_lock_without_its_name(
    store, monkeypatch, mode
):
    def wait_to_begin(*args):
        is_waiting.set()
        return original(*args)

    store.configure({"OPTIONS": {"transaction_mode": mode}})
    is_waiting = threading.Event()
    original = atomic_lock._wait_to_begin
    monkeypatch.setattr(atomic_lock, "_wait_to_begin", wait_to_begin)
    with atomic_lock("b"):
        other = in_thread(atomic_lock("a", timeout=60)(Tally.objects.count))
        assert is_waiting.wait(20)
        with lock("a", timeout=0):
            Tally.objects.create()
    assert other.result(20) == 1


@pytest.mark.parametrize("around", [transaction.atomic, nullcontext])
def test_a_real_cycle_is_broken_without_the_monitor(store, monkeypatch, around):
    def writer():
        with lock_in_a_transaction():
            Tally.objects.create()

    store.configure(IMMEDIATE)
    monkeypatch.setattr(deadlocks, "SUSPECT_AFTER", 600)
    with pytest.raises(Deadlock, match="write lock"), lock("a", timeout=10):
        other = in_thread(writer)
        await_waiters("a")
        with around():
            Tally.objects.create()
    other.result(20)
    assert Tally.objects.count() == 1
