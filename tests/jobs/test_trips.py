"""What each decorator costs in round trips, with its locks on the same PostgreSQL."""

import itertools

import pytest

from django_distlock import exactly_once, no_overlap, once
from tests.support.proxy import Proxy

pytestmark = pytest.mark.stores("postgresql")

CALLS = {
    "no_overlap": (no_overlap("sync"), 5),
    "once, due": (once("often", per=1e-6), 5),
    "once, not due": (once("seldom", per="1d"), 1),
    "cron, not due": (once("cron", cron="@yearly"), 1),
    "exactly_once": (exactly_once("task:{key}"), 4),
}


@pytest.mark.parametrize("kind", CALLS)
def test_round_trips(store, database, kind):
    decorator, most = CALLS[kind]
    function, keys = decorator(lambda key: None), itertools.count()

    def round_trips():
        before = proxy.requests
        function(next(keys))
        return proxy.requests - before

    with Proxy(store.server.port) as proxy:
        store.configure({"PORT": proxy.port})
        # The least, since connecting, a purge and a renewal each cost more.
        assert 0 < min(round_trips() for _ in range(8)) <= most
