"""What every deployment is asked to do, as views or as tasks."""

import asyncio
import os
import time
import traceback
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from asgiref.sync import async_to_sync
from django.db import transaction
from django.http import JsonResponse
from django.urls import path

from django_distlock import atomic_lock, lock, no_overlap
from tests.app.counter_models import Ware
from tests.app.models import Item, Tally
from tests.deployments import cached

FOLDER = Path(os.environ["TEST_FOLDER"])


@contextmanager
def alone():
    """Raise if another holder is inside. A count would not show it: the fence helps."""
    (FOLDER / "inside").touch(exist_ok=False)
    try:
        yield
    finally:
        (FOLDER / "inside").unlink()


def increment():
    with alone():
        tally = Tally.objects.get()
        time.sleep(0.005)  # The work, during which another could read.
        tally.value += 1
        tally.save()


def add_in_a_block():
    with lock("tally", timeout=60):
        increment()


def add_in_a_transaction():
    with atomic_lock("tally", timeout=60):
        increment()


def add_inside_atomic():
    with transaction.atomic(), lock("tally", timeout=60):
        increment()


async def add_in_a_task():
    async with lock("tally", timeout=60):
        with alone():
            tally = await Tally.objects.aget()
            await asyncio.sleep(0.005)
            tally.value += 1
            await tally.asave()


def sell():
    Item.objects.get().take_stock()


def stay(name):
    """Tell the test which process this is, and go on when it removes the file."""
    flag = FOLDER / name
    (FOLDER / "pid").write_text(str(os.getpid()))
    (FOLDER / "pid").rename(flag)
    deadline = time.monotonic() + 60
    while flag.exists() and time.monotonic() < deadline:
        time.sleep(0.02)


def hold():
    with lock("held") as held:
        stay("holding")
        Tally.objects.update(value=0)
        return held.token > 0


def is_free():
    if held := lock("held").try_acquire():
        held.release()
    return held is not None


@no_overlap("job", when_busy="skip")
def job():
    if (FOLDER / "hang").exists():
        stay("working")
    return "ran"


def write_while_read_only():
    """Return the writes that django-read-only has let through."""
    import django_read_only

    def update_in(block, read_first):
        with block("tally"):
            assert not read_first or Tally.objects.exists()
            Tally.objects.update(value=-1)

    ware = Ware.objects.create(stock=10)
    reservation = ware.reserve_stock(1)
    item = Item.objects.get()
    writes = [
        partial(update_in, block, read_first)
        for block in (lock, atomic_lock)
        for read_first in (False, True)
    ]
    writes += [item.save, item.take_stock, ware.take_stock]
    writes += [partial(ware.reserve_stock, 1), reservation.confirm, reservation.cancel]
    let_through = []
    django_read_only.disable_writes()
    try:
        with lock("tally"), atomic_lock("other"):
            Tally.objects.get()  # A block that only reads must still work.
        for write in writes:
            with suppress(django_read_only.DjangoReadOnlyError):
                write()
                let_through.append(str(write))
    finally:
        django_read_only.enable_writes()
    return let_through


def perform(name):
    """Call a function of this module, or of ``cached``. An error comes back as text."""
    function = globals().get(name) or getattr(cached, name)
    if name == "add_in_a_task":
        function = async_to_sync(function)  # Under ASGI, on the server's own loop.
    try:
        return {"result": function()}
    except Exception:  # noqa: BLE001
        return {"error": traceback.format_exc()}


def view(request, name):
    request.read()  # Or uWSGI resets the connection.
    return JsonResponse(perform(name))


urlpatterns = [path("<name>", view)]
