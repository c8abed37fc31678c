"""What a task of one UPDATE costs in round trips, with locks on the same PostgreSQL."""

import itertools
import math

import pytest

from django_distlock import exactly_once, no_overlap, once
from django_distlock.db.fences import eraser
from django_distlock.locks import fence_waits
from tests.app.models import Tally
from tests.support.proxy import Proxy

pytestmark = pytest.mark.stores("postgresql")

CALLS = {
    "no_overlap": (no_overlap("sync"), 6),
    "once, due": (once("often", per=1e-6), 6),
    "once, not due": (once("seldom", per="1d"), 1),
    "cron, not due": (once("cron", cron="@yearly"), 1),
    "exactly_once": (exactly_once("task:{key}"), 5),
}


@pytest.mark.parametrize("kind", CALLS)
def test_round_trips(store, database, monkeypatch, kind):
    def task(key):
        Tally.objects.update(value=key)

    def round_trips():
        before = proxy.requests
        function(next(keys))
        return proxy.requests - before

    # As in a worker that has run for a while, and is not starved of CPU.
    monkeypatch.setattr(eraser, "ERASED_AT_ONCE", 0)
    monkeypatch.setattr(fence_waits, "LATE", math.inf)
    decorator, most = CALLS[kind]
    function = decorator(task)
    keys = itertools.count()
    with Proxy(store.server.port) as proxy:
        # With server_side_binding, the fence's SQL could not go along with the task's.
        options = {"server_side_binding": False}
        store.configure({"PORT": proxy.port, "OPTIONS": options})
        # The least, since connecting, a purge and a renewal each cost more.
        trips = min(round_trips() for _ in range(8))
        eraser.eraser.flush()
    assert 0 < trips <= most
