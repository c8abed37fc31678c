"""No update is lost, wherever the transaction stands and whatever the store forgets."""

import time
from contextlib import contextmanager, suppress

import pytest
from django.db import Error, connection, transaction

from django_distlock import LockLost, atomic_lock, lock
from tests.app.models import Tally
from tests.support.locks import is_free, switch_off_fence
from tests.support.servers import eventually
from tests.support.stores import STORES

pytestmark = pytest.mark.stores(*STORES)


@contextmanager
def lock_inside(*names, **options):
    with transaction.atomic(), lock(*names, **options) as held:
        yield held


@contextmanager
def lock_outside(*names, **options):
    with lock(*names, **options) as held, transaction.atomic():
        yield held


FORMS = atomic_lock, lock_inside, lock_outside
each_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture
def pk(store):
    return Tally.objects.create().pk


def value(pk):
    return Tally.objects.get(pk=pk).value


def write(pk, number):
    Tally.objects.filter(pk=pk).update(value=number)


def race(spawn, forms, pk, turns=50):
    def add(first):
        yield
        for turn in range(first, first + turns):
            with forms[turn % len(forms)]("tally", timeout=60):
                number = value(pk)
                time.sleep(0.001)  # The work, during which another could read.
                write(pk, number + 1)

    peers = [spawn(add, first) for first in range(8)]
    for peer in peers:
        peer.result()
    for peer in peers:
        peer.resume()
    for peer in peers:
        peer.result()
    return value(pk)


def test_eight_processes_that_mix_the_forms_lose_none_of_400_increments(spawn, pk):
    assert race(spawn, FORMS, pk) == 400


@pytest.mark.stores("postgresql")
def test_the_race_loses_increments_if_one_form_has_no_lock(spawn, pk):
    forms = *FORMS[:2], lambda name, timeout: transaction.atomic()
    assert race(spawn, forms, pk) < 400


def add_one(form, pk):
    """Add one in steps, and return whether it was committed."""
    committed = []
    with suppress(LockLost, Error), form("tally"):
        yield "inside"
        transaction.on_commit(lambda: committed.append(1))
        number = value(pk)
        yield "read"
        write(pk, number + 1)
    return len(committed)


def finish(peer):
    while isinstance(outcome := peer.result(), str):
        peer.resume()
    return outcome


def overtake(spawn, form, pk, fault, heal, chance):
    """Let a second holder in while the first is between its read and its write."""
    first = spawn(add_one, form, pk)
    first.result()
    assert first.step() == "read"
    fault(first)
    second = spawn(add_one, form, pk)
    # Nothing happens when the fence works, so this can only be given time.
    has_read = False
    while not has_read and second.has_result(timeout=chance):
        has_read = second.result() == "read"
        if not has_read:
            second.resume()
    heal(first)
    first.resume()
    commits = finish(first)
    if has_read:
        second.resume()
    return commits + finish(second)


@each_form
def test_no_update_is_lost_to_a_holder_frozen_past_its_lease(store, spawn, form, pk):
    store.configure(LEASE=2)
    commits = overtake(spawn, form, pk, lambda p: p.freeze(), lambda p: p.thaw(), 2.5)
    assert value(pk) == commits >= 1


@each_form
def test_no_update_is_lost_when_the_store_forgets_the_lock(store, spawn, form, pk):
    store.configure(LEASE=60)  # So that the first holder does not find out.
    commits = overtake(
        spawn, form, pk, lambda _: store.forget_locks(), lambda _: None, 0.5
    )
    assert value(pk) == commits >= 1


@pytest.mark.stores("redis", "redis+mysql")
def test_that_update_is_lost_without_the_fence(store, spawn, pk):
    def unfenced(name):
        switch_off_fence()
        return lock_outside(name)

    store.configure(LEASE=60)
    commits = overtake(
        spawn, unfenced, pk, lambda _: store.forget_locks(), lambda _: None, 30
    )
    assert (value(pk), commits) == (1, 2)


@pytest.mark.parametrize("ending", ["commit", "rollback", "close"])
def test_a_lock_is_kept_until_the_outermost_transaction_ends(store, ending):
    seen = []
    with suppress(KeyError), transaction.atomic():
        transaction.on_commit(lambda: seen.append(is_free("a")))
        with suppress(KeyError), transaction.atomic():
            with lock("a"):
                pass
            raise KeyError
        assert not is_free("a")
        with lock("a", timeout=0):
            pass
        assert not is_free("a")
        if ending == "rollback":
            raise KeyError
        if ending == "close":
            connection.close()
            eventually(lambda: is_free("a"))
    assert is_free("a")
    assert seen == ([True] if ending == "commit" else [])
