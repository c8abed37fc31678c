from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from django.db import transaction
from django.test import override_settings

from tests.faults.nemesis import Nemesis, run_under_faults
from tests.faults.workload import LockWorker, block
from tests.support.locks import switch_off_fence
from tests.support.stores import STORES


@pytest.mark.timeout(1800)
@pytest.mark.stores(*STORES)
def test_nothing_is_lost_under_faults(store, spawn, request):
    run_under_faults(LockWorker, request)


@pytest.mark.stores("redis")
@pytest.mark.parametrize("kind", ["transactions", "autocommit"])
@pytest.mark.parametrize("fault", ["flush", "grant_twice"])
def test_the_checker_catches_a_missing_fence(store, spawn, tmp_path, kind, fault):
    class Unfenced(LockWorker):
        def run(self, seconds):
            switch_off_fence()
            self.count_and_hang_up = self.count
            super().run(seconds)

        def count(self, event):
            while (job := super().count(event))[0] not in getattr(self, kind):
                pass
            return job

    store.configure(LEASE=60, TIMEOUT=3)  # So that no holder learns of the flush.
    nemesis = Nemesis(store, spawn, tmp_path, 1, Unfenced)
    found = nemesis.run(faults=2, commits=10, repertoire=[getattr(nemesis, fault)])
    assert any(violation.startswith("lost update") for violation in found)


@pytest.mark.stores("redis")
def test_the_checker_catches_the_caches_own_lock(store, spawn, tmp_path):
    cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": store.server.url}

    @contextmanager
    def cache_lock(*names, **options):
        from django.core.cache import caches  # The peer's own.
        from redis.exceptions import LockNotOwnedError

        # Its error comes at release, when the transaction has been committed.
        theirs = caches["default"].lock(names[0] == "counter", timeout=30)
        with suppress(LockNotOwnedError), theirs, transaction.atomic():
            yield SimpleNamespace(lost=False)

    class OnTheCache(LockWorker):
        def run(self, seconds):
            self.transactions, self.autocommit = (block(cache_lock),), ()
            self.move = self.call = self.count_and_hang_up = self.count
            with override_settings(CACHES={"default": cache}):
                super().run(seconds)

    nemesis = Nemesis(store, spawn, tmp_path, 1, OnTheCache)
    found = nemesis.run(faults=2, commits=10, repertoire=[nemesis.flush])
    assert any(violation.startswith("lost update") for violation in found)
