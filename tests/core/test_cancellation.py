"""Work that a block has started never writes unfenced after the block was cut short."""

import asyncio
import threading
from contextlib import nullcontext, suppress
from contextvars import Context

import pytest
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.db import connection, connections, transaction

from django_distlock import LockLost, LockTimeout, lock
from tests.app.models import Tally
from tests.support.fence import records
from tests.support.locks import in_thread, is_free

pytestmark = pytest.mark.usefixtures("database")


def add_one():
    row = Tally.objects.get()
    row.value += 1
    row.save()


class LateWork:
    """Runs on a thread in two parts, and stops between them until it is told."""

    def __init__(self, first, second):
        self.first = first
        self.second = second
        self.has_stopped = threading.Event()
        self.may_go_on = threading.Event()
        self.has_ended = threading.Event()
        self.error = None

    def run(self):
        try:
            found = self.first()
            self.has_stopped.set()
            assert self.may_go_on.wait(20)
            self.second(found)
        except Exception as error:  # noqa: BLE001 (the test looks at it)
            self.error = error
        finally:
            connection.close()
            self.has_ended.set()

    def finish(self):
        self.may_go_on.set()
        assert self.has_ended.wait(20)


async def by_cancelling(work):
    async def block():
        async with lock("a"):
            await asyncio.to_thread(work.run)

    task = asyncio.create_task(block())
    await asyncio.to_thread(work.has_stopped.wait, 20)
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


async def by_a_failed_gather(work):
    async def fail():
        await asyncio.to_thread(work.has_stopped.wait, 20)
        raise KeyError

    with suppress(KeyError):
        async with lock("a"):
            await asyncio.gather(asyncio.to_thread(work.run), fail())


async def by_a_timeout_that_the_block_catches(work):
    async with lock("a"):
        running = asyncio.ensure_future(asyncio.to_thread(work.run))
        await asyncio.to_thread(work.has_stopped.wait, 20)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(running, 0)


def cut_short(how, work, afterwards):
    async def main():
        await how(work)
        try:
            in_thread(afterwards).result(20)
        finally:
            work.may_go_on.set()

    asyncio.run(main())


@pytest.mark.parametrize("around", [nullcontext, transaction.atomic])
@pytest.mark.parametrize(
    "how", [by_cancelling, by_a_failed_gather, by_a_timeout_that_the_block_catches]
)
def test_a_thread_that_goes_on_cannot_undo_the_next_holders_work(how, around):
    def save(row):
        row.value += 10
        with around():
            row.save()

    Tally.objects.create()
    work = LateWork(Tally.objects.get, save)
    cut_short(how, work, lock("a")(add_one))
    assert isinstance(work.error, LockLost)
    assert Tally.objects.get().value == 1


def test_nor_can_one_that_had_not_yet_used_the_database():
    work = LateWork(lambda: None, lambda _: Tally.objects.create())
    cut_short(by_cancelling, work, lambda: None)
    assert isinstance(work.error, LockLost)
    assert not Tally.objects.exists()


def test_its_late_read_leaves_the_next_holder_alone():
    @lock("a")
    def next_holder():
        add_one()
        work.finish()
        add_one()

    Tally.objects.create()
    work = LateWork(lambda: None, lambda _: Tally.objects.get())
    cut_short(by_cancelling, work, next_holder)
    assert (work.error, Tally.objects.get().value) == (None, 2)


def test_the_caller_itself_writes_as_usual_after_a_failed_block():
    @async_to_sync
    async def main():
        with suppress(KeyError):
            async with lock("a"):
                await Tally.objects.acreate()
                raise KeyError
        await Tally.objects.acreate()

    main()
    assert Tally.objects.count() == 2


def test_work_in_an_empty_context_may_outlive_a_failed_block():
    work = LateWork(lambda: None, lambda _: Tally.objects.create())

    async def main():
        with suppress(KeyError):
            async with lock("a"):
                task = Context().run(asyncio.create_task, asyncio.to_thread(work.run))
                raise KeyError
        work.may_go_on.set()
        await task

    asyncio.run(main())
    assert (work.error, Tally.objects.count()) == (None, 1)


@pytest.mark.parametrize("steps_before_the_write", range(4))
def test_a_write_after_a_break_from_a_generator_that_held_a_lock(
    steps_before_the_write,
):
    async def rows():
        async with lock("a"):
            yield await Tally.objects.acreate()

    @async_to_sync
    async def main():
        for _ in range(5):
            async for _ in rows():
                break
            # The loop closes the generator in a task of its own, at some moment.
            for _ in range(steps_before_the_write):
                await asyncio.sleep(0)
            await Tally.objects.acreate()
            while not await sync_to_async(is_free)("a"):
                await asyncio.sleep(0)

    main()
    assert Tally.objects.count() == 10


def test_and_one_in_the_middle_of_which_the_generator_is_closed():
    async def rows():
        async with lock("a"):
            yield

    @async_to_sync
    async def main():
        abandoned = rows()
        await anext(abandoned)
        writing = asyncio.create_task(asyncio.to_thread(work.run))
        await asyncio.to_thread(work.has_stopped.wait, 20)
        await abandoned.aclose()
        work.may_go_on.set()
        await writing

    work = LateWork(Tally.objects.create, lambda _: Tally.objects.create())
    main()
    assert (work.error, Tally.objects.count()) == (None, 2)


def test_a_caller_that_gave_up_on_a_function_is_not_in_that_functions_block():
    def fail_in_a_block():
        with lock("a"):
            has_entered.set()
            assert may_fail.wait(20)
            raise KeyError

    async def cancel(task):
        await asyncio.to_thread(has_entered.wait, 20)
        task.cancel()
        # Some releases of asgiref wait for the function even so.
        asyncio.get_running_loop().call_later(0.05, may_fail.set)

    async def main():
        cancelling = asyncio.create_task(cancel(asyncio.current_task()))
        async with ThreadSensitiveContext():  # As in a request.
            with suppress(asyncio.CancelledError, KeyError):
                await sync_to_async(fail_in_a_block)()
            await cancelling
            await Tally.objects.acreate()
            await sync_to_async(connections.close_all)()

    has_entered = threading.Event()
    may_fail = threading.Event()
    asyncio.run(main())
    assert Tally.objects.count() == 1


@pytest.mark.stores("sqlite")
def test_the_next_holder_waits_for_a_write_that_was_under_way(store):
    def stop():
        work.has_stopped.set()
        return work.may_go_on.wait(20)

    def write_slowly():
        connection.ensure_connection()
        connection.connection.create_function("stop", 0, stop)
        with connection.cursor() as cursor:
            cursor.execute("UPDATE app_tally SET value = 10 WHERE stop()")

    def next_holder():
        with pytest.raises(LockTimeout, match="still fenced"), lock("a", timeout=0):
            Tally.objects.get()

    Tally.objects.create()
    store.configure({"OPTIONS": {"timeout": 0.1}})
    work = LateWork(write_slowly, lambda _: None)
    cut_short(by_cancelling, work, next_holder)
    assert (work.error, Tally.objects.get().value, records()) == (None, 10, 0)
