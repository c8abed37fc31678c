"""Checked by mypy, not run: decorators and managers keep their exact types."""

from django.http import HttpRequest, HttpResponse
from typing_extensions import assert_type

from django_distlock import Held, atomic_lock, lock, once, retry_on_conflict
from django_distlock.decorators import idempotent, lock_view
from shop.models import Product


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


@lock_view("a")
@idempotent(required=True)
def view(request: HttpRequest, pk: int) -> HttpResponse:
    return HttpResponse()


async def use() -> None:
    assert_type(guarded(1), str)
    guarded("one")  # type: ignore[arg-type]
    assert_type(job(1), str | None)
    assert_type(await async_job(), int | None)
    assert_type(view(HttpRequest(), 1), HttpResponse)
    assert_type(lock("a").try_acquire(), Held | None)
    with Product.objects.filter(stock=0).locked(pk=1) as product:
        assert_type(product, Product)
