"""Listings show the project's own line, however a lock was reached."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from asgiref.sync import async_to_sync, sync_to_async

from django_distlock import held_locks, lock
from tests.app.models import Item

pytestmark = pytest.mark.stores("sqlite")


def line_above():
    return f"{__file__}:{sys._getframe(1).f_lineno - 1}"


def sites():
    return [record.site for record in held_locks()]


def test_a_shared_lock_object_shows_where_it_is_used(store):
    shared = lock("a")
    with ExitStack() as stack:
        stack.enter_context(shared)
        assert sites() == [line_above()]


def in_a_greenlet(made):
    return pytest.importorskip("gevent").spawn(made.acquire).get()


def on_a_thread(made):
    with ThreadPoolExecutor() as executor:
        return executor.submit(made.acquire).result()


def as_a_task(made):
    return asyncio.run(made.aacquire())


def through_asgiref(made):
    return asyncio.run(sync_to_async(made.acquire)())


@pytest.mark.parametrize(
    "start", [in_a_greenlet, on_a_thread, as_a_task, through_asgiref]
)
def test_a_method_that_is_spawned_shows_where_its_lock_was_made(store, start):
    with start(lock("a")):
        assert sites() == [line_above()]


def test_a_lock_that_is_awaited_with_a_timeout_shows_the_task(store):
    async def main():
        with await asyncio.wait_for(lock("a").aacquire(), 20):
            assert await asyncio.to_thread(sites) == [line_above()]

    asyncio.run(main())


def test_a_managers_methods_show_their_caller(database):
    def look(row):
        seen.extend(sites())

    async def modify():
        await Item.objects.amodify(look, strategy="default")
        assert seen.pop() == line_above()

    seen = []
    Item.objects.create()
    with Item.objects.locked(strategy="default"):
        assert sites() == [line_above()]
    Item.objects.modify(look, strategy="default")
    assert seen.pop() == line_above()
    async_to_sync(modify)()
