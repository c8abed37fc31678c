"""Decorators keep the exact types of what they decorate."""

from datetime import timedelta

from django.http import HttpRequest, HttpResponse
from typing_extensions import assert_type

from django_distlock import (
    Held,
    LockTimeout,
    atomic_lock,
    exactly_once,
    held_locks,
    lock,
    no_overlap,
    once,
    retry_on_conflict,
)
from django_distlock.decorators import idempotent, lock_view


@lock("a:{number}")
@atomic_lock("b")
@retry_on_conflict
def guarded(number: int) -> str:
    return str(number)


@once("a", per=60)
def job(number: int) -> str:
    return str(number)


@once("a", per=60)
async def async_job() -> int:
    return 1


@no_overlap("a")
def alone() -> int:
    return 1


@exactly_once("charge:{pk}")
def charge(pk: int) -> str:
    return ""


@lock_view("a")
@idempotent(required=True)
def view(request: HttpRequest, pk: int) -> HttpResponse:
    return HttpResponse()


async def use() -> None:
    assert_type(guarded(1), str)
    guarded("one")  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    assert_type(job(1), str | None)
    assert_type(await async_job(), int | None)
    assert_type(view(HttpRequest(), 1), HttpResponse)
    assert_type(lock("a").try_acquire(), Held | None)
    assert_type(alone(), int | None)
    charge(1)
    charge("one")  # type: ignore[arg-type]  # pyright: ignore[reportArgumentType]
    try:
        with lock("a", "b", timeout=timedelta(seconds=1)) as held:
            assert_type(held, Held)
        async with lock("a", shared=True) as held:
            assert_type(held, Held)
        with atomic_lock("a", timeout=None):
            print([record.name for record in held_locks()])
    except LockTimeout as error:
        print(error.name, error.holders)
    await (await lock("a").aacquire()).arelease()
