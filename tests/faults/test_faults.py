from contextlib import contextmanager, suppress

import pytest
from django.db import transaction
from django.test import override_settings

from django_distlock.db import fences
from tests.faults.nemesis import Nemesis
from tests.faults.workload import Worker
from tests.support.stores import STORES

LEASE = 2


@pytest.mark.timeout(1800)
@pytest.mark.stores(*STORES)
def test_nothing_is_lost_under_faults(store, spawn, tmp_path, scale, request):
    store.configure(LEASE=LEASE, TIMEOUT=3 * LEASE)
    seed = f"{request.config.getoption('seed')}:{store.name}"
    print(
        f"To repeat this schedule: --store {store.name} --seed {seed.partition(':')[0]}"
    )
    nemesis = Nemesis(store, spawn, tmp_path, seed)
    found = nemesis.run(faults=scale(3, 50), commits=scale(100, 10_000))
    slowest = max(nemesis.recoveries)
    print(
        f"{store.name}: {nemesis.history.commits} commits, {len(nemesis.done)} faults,"
        f" slowest recovery {slowest[0]} s ({slowest[1]})"
    )
    assert found[:5] == [], nemesis.done
    # A short run shares its cores with other tests, so its times mean little.
    assert slowest[0] <= scale(60, 2 * LEASE)


@pytest.mark.stores("redis")
def test_the_checker_catches_a_missing_fence(store, spawn, tmp_path):
    class Unfenced(Worker):
        def run(self, seconds):
            fences._FENCES.clear()
            super().run(seconds)

    store.configure(LEASE=60, TIMEOUT=3)  # So that no holder learns of the flush.
    nemesis = Nemesis(store, spawn, tmp_path, 1, Unfenced)
    found = nemesis.run(faults=2, commits=10, repertoire=[nemesis.flush])
    assert any(violation.startswith("lost update") for violation in found)


@pytest.mark.stores("redis")
def test_the_checker_catches_the_caches_own_lock(store, spawn, tmp_path):
    cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": store.server.url}

    @contextmanager
    def cache_lock(*names, **options):
        from django.core.cache import caches  # The peer's own.
        from redis.exceptions import LockNotOwnedError

        # Its error comes at release, when the transaction has been committed.
        theirs = caches["default"].lock(names[0] == "counter", 30)
        with suppress(LockNotOwnedError), theirs, transaction.atomic():
            yield object()

    class OnTheCache(Worker):
        def run(self, seconds):
            self.forms, self.move = [cache_lock], self.count
            with override_settings(CACHES={"default": cache}):
                super().run(seconds)

    nemesis = Nemesis(store, spawn, tmp_path, 1, OnTheCache)
    found = nemesis.run(faults=2, commits=10, repertoire=[nemesis.flush])
    assert any(violation.startswith("lost update") for violation in found)
