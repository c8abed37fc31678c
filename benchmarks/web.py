"""A checkout through real web servers, written in five ways."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from typing import Any, NamedTuple

from django.conf import settings
from django.db import transaction
from django.db.models import Sum
from django.http import HttpRequest, HttpResponse
from django.urls import path

from benchmarks import peers
from benchmarks.harness import Result, in_turns, on
from django_distlock import atomic_lock
from django_distlock.decorators import lock_view
from tests.app.models import Entry, Item, Tally
from tests.support.programs import await_port, python
from tests.support.servers import HOST, free_port

CLIENTS, SECONDS, ROUNDS, PRODUCTS, STOCK = 16, 1.5, 3, 200, 10**6


def _order(pk: int) -> HttpResponse:
    Entry.objects.create(id=f"{pk}-{random.getrandbits(96):x}", kind="order")
    return HttpResponse("Ordered.")


def _sell(row: Any) -> HttpResponse:
    row.value -= 1
    row.save()
    return _order(row.pk)


def with_take_stock(request: HttpRequest, pk: int) -> HttpResponse:
    item = Item.objects.get(pk=pk)
    with transaction.atomic():
        response = _order(pk)
        item.take_stock()
    return response


@lock_view("product:{pk}")
@transaction.atomic
def with_lock_view(request: HttpRequest, pk: int) -> HttpResponse:
    return _sell(Tally.objects.get(pk=pk))


def with_atomic_lock(request: HttpRequest, pk: int) -> HttpResponse:
    with atomic_lock(f"product:{pk}"):
        return _sell(Tally.objects.get(pk=pk))


def with_django_redis(request: HttpRequest, pk: int) -> HttpResponse:
    make = peers.django_redis(settings.DISTLOCK["default"]["LOCATION"])
    with make(f"product:{pk}"), transaction.atomic():
        return _sell(Tally.objects.get(pk=pk))


@transaction.atomic
def with_select_for_update(request: HttpRequest, pk: int) -> HttpResponse:
    return _sell(Tally.objects.select_for_update().get(pk=pk))


VIEWS: dict[str, Callable[..., HttpResponse]] = {
    "take_stock": with_take_stock,
    "@lock_view": with_lock_view,
    "atomic_lock": with_atomic_lock,
    "django-redis": with_django_redis,
    "select_for_update": with_select_for_update,
}
urlpatterns = [path(f"{name}/<int:pk>", view) for name, view in VIEWS.items()]


class Round(NamedTuple):
    per_request: float
    p99: float
    #: Sales that were acknowledged, less those that the stock shows.
    lost: int


def _left() -> int:
    items, tallies = (
        Item.objects.aggregate(n=Sum("stock")),
        Tally.objects.aggregate(n=Sum("value")),
    )
    return int(items["n"] + tallies["n"])


def _load(port: int, view: str, products: int) -> Round:
    def client(seed: int) -> list[float]:
        times, choose = [], random.Random(seed)
        with closing(HTTPConnection(HOST, port, timeout=60)) as connection:
            while (sent := time.monotonic()) < started + SECONDS:
                connection.request("POST", f"/{view}/{choose.randint(1, products)}")
                response = connection.getresponse()
                if response.read() != b"Ordered.":
                    raise AssertionError(f"{view} answered {response.status}.")
                times.append(time.monotonic() - sent)
        return times

    before, started = _left(), time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        times = sorted(t for some in pool.map(client, range(CLIENTS)) for t in some)
    elapsed, lost = time.monotonic() - started, len(times) - (before - _left())
    return Round(elapsed / len(times), times[len(times) * 99 // 100], lost)


def _describe(rounds: list[Round]) -> str:
    rate = 1 / statistics.median(r.per_request for r in rounds)
    p99 = statistics.median(r.p99 for r in rounds)
    return f"{rate:.0f}/s, p99 {p99 * 1000:.0f} ms, {sum(r.lost for r in rounds)} lost"


def _command(server: str, port: int) -> list[object]:
    if server == "uvicorn":
        options = "--workers 2 --log-level warning --lifespan off"
        return [
            "uvicorn",
            "tests.app.web:asgi",
            "--host",
            HOST,
            "--port",
            port,
            *options.split(),
        ]
    options = "--workers 2 --threads 8 --no-control-socket --log-level warning"
    return [
        "gunicorn",
        "tests.app.web:wsgi",
        "--bind",
        f"{HOST}:{port}",
        *options.split(),
    ]


def web_checkouts() -> Iterator[Result]:
    """One checkout through a web server, with 16 clients"""
    for server in "gunicorn", "uvicorn":
        with on("redis"):
            # Django cannot keep its connections under ASGI.
            age = "60" if server == "gunicorn" else "0"
            env = {
                "DJANGO_SETTINGS_MODULE": "benchmarks.settings",
                "BENCH_CONN_MAX_AGE": age,
            }
            for model, column in (Item, "stock"), (Tally, "value"):
                model.objects.all().delete()
                rows: Any = [
                    model(pk=n + 1, **{column: STOCK}) for n in range(PRODUCTS)
                ]
                model.objects.bulk_create(rows)
            port = free_port()
            with python(*_command(server, port), env=env) as process:
                await_port(process, port)
                for view in VIEWS:
                    _load(port, view, PRODUCTS)
                for title, products in (
                    ("one product", 1),
                    (f"{PRODUCTS} products", PRODUCTS),
                ):
                    loads = [partial(_load, port, view, products) for view in VIEWS]
                    rounds = dict(
                        zip(VIEWS, in_turns(*loads, rounds=ROUNDS), strict=True)
                    )
                    for ours, peer in (
                        ("take_stock", "select_for_update"),
                        ("atomic_lock", "django-redis"),
                        ("@lock_view", "django-redis"),
                    ):
                        yield Result(
                            f"{server}, {title}, {ours}",
                            [r.per_request for r in rounds[ours]],
                            peer,
                            [r.per_request for r in rounds[peer]],
                            "; against ".join(
                                _describe(rounds[v]) for v in (ours, peer)
                            ),
                        )
