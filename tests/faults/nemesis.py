"""Runs the workers, and does them harm on a seeded schedule."""

import random
import time
from contextlib import ExitStack, contextmanager, suppress

from django.db import connection

from django_distlock import BackendUnavailable
from django_distlock.locks import get_backend, list_records
from tests.faults.worker import History
from tests.support.proxy import Proxy
from tests.support.servers import eventually
from tests.support.sites import current_site

WORKERS = 4
#: No worker outlives this many seconds, whatever becomes of the test.
LONGEST_RUN = 1800
LEASE = 2


def run_under_faults(workload, request, *, faults=(3, 50), commits=(100, 10_000)):
    """Check a workload on the test's store. Sizes are ``(usual, with --full)``."""
    store, spawn, folder, scale = map(
        request.getfixturevalue, ("store", "spawn", "tmp_path", "scale")
    )
    store.configure(LEASE=LEASE, TIMEOUT=3 * LEASE)
    seed = request.config.getoption("seed")
    print(f"To repeat this schedule: --store {store.name} --seed {seed}")
    nemesis = Nemesis(store, spawn, folder, f"{seed}:{store.name}", workload)
    found = nemesis.run(faults=scale(*faults), commits=scale(*commits))
    slowest = max(nemesis.recoveries)
    print(
        f"{workload.__name__} on {store.name}: {nemesis.history.commits} commits,"
        f" {len(nemesis.done)} faults, slowest recovery {slowest[0]} s ({slowest[1]})"
    )
    assert found[:5] == [], nemesis.done
    # A short run shares its cores with other tests, so its times mean little.
    assert slowest[0] <= scale(60, 2 * LEASE)


class Nemesis:
    def __init__(self, store, spawn, folder, seed, workload):
        self.store, self.spawn, self.folder = store, spawn, folder
        self.random = random.Random(seed)
        self.workload = workload
        self.lease = get_backend().lease
        self.history = History(folder)
        self.stack = ExitStack()
        self.peers, self.proxies = {}, {}
        self.done, self.recoveries = [], []

    def repertoire(self):
        store = self.store
        faults = [
            self.kill_holder,
            self.kill_waiter,
            self.freeze_holder,
            self.freeze_waiter,
        ]
        faults += [self.force_release, self.flush, self.grant_twice]
        if self.ports():
            faults += [
                self.cut,
                self.delay,
                self.mute_requests,
                self.mute_replies,
                self.drop_reply,
            ]
        if store.server:
            faults += [self.restart_store, self.freeze_store]
        if store.database_server:
            faults.append(self.crash_database)
        if getattr(store, "fail_over", None):
            faults += [self.fail_over] * 2
        if store.name == "redlock":
            faults.append(self.lose_majority)
        return faults

    def run(self, faults, commits, repertoire=None):
        """Return what the checker finds after so many faults and commits."""
        self.workload.prepare()
        deck = []
        with self.stack:
            for slot in range(WORKERS):
                self.proxies[slot] = [
                    self.stack.enter_context(Proxy(p)) for p in self.ports()
                ]
                self.start(slot)
            for number in range(faults):
                eventually(
                    lambda n=number: (
                        self.history.update().commits > commits * n / faults
                    ),
                    120,
                )
                if not deck:  # Every kind comes once before any comes twice.
                    deck = list(repertoire or self.repertoire())
                    self.random.shuffle(deck)
                self.inject(deck.pop())
            eventually(lambda: self.history.update().commits >= commits, 120)
            (self.folder / "stop").touch()
            for peer in self.peers.values():
                peer.result()
        connection.close()
        events = list(self.history.update().events.values())
        return list(self.workload.violations(events))

    def inject(self, fault):
        self.done.append(fault.__name__)
        (self.folder / "trap").touch()
        (caught,) = eventually(lambda: list(self.folder.glob("caught-*")), 60)
        pid = int(caught.name.partition("-")[2])
        self.holder = next(slot for slot, peer in self.peers.items() if peer.pid == pid)
        self.waiter = self.random.choice(
            [slot for slot in self.peers if slot != self.holder]
        )
        with fault() as leases:
            started = time.monotonic()
            # As long as it takes another to get in, or to be sure that none does.
            until = started + leases * self.lease
            while time.monotonic() < until and self.history.update().progress < started:
                time.sleep(0.02)
            caught.unlink()
            time.sleep(0.05)  # The holder tries to finish while the fault lasts.
        healed = time.monotonic()
        eventually(lambda: self.history.update().progress > healed, 90)
        self.recoveries.append(
            (round(self.history.progress - healed, 2), fault.__name__)
        )

    def ports(self):
        if hasattr(self.store, "settings_through"):
            return [server.port for server in self.store.servers]
        return (
            [self.store.server.port]
            if self.store.server and not self.store.settings()
            else []
        )

    def start(self, slot):
        database, distlock = current_site()
        if ports := [proxy.port for proxy in self.proxies[slot]]:
            if hasattr(self.store, "settings_through"):
                distlock = {
                    "default": distlock["default"] | self.store.settings_through(ports)
                }
            else:
                database["PORT"] = ports[0]
        worker = self.workload(self.folder, self.random.random())
        self.peers[slot] = self.spawn(
            worker.run, LONGEST_RUN, where=(database, distlock)
        )

    def replace(self, slot):
        self.peers[slot].close()
        self.start(slot)

    # Each fault yields the number of leases that it should last.

    @contextmanager
    def kill_holder(self):
        self.replace(self.holder)
        yield 0

    @contextmanager
    def kill_waiter(self):
        self.replace(self.waiter)
        yield 0

    @contextmanager
    def _freeze(self, slot):
        self.peers[slot].freeze()
        yield 1.3
        self.peers[slot].thaw()

    def freeze_holder(self):
        return self._freeze(self.holder)

    def freeze_waiter(self):
        return self._freeze(self.waiter)

    @contextmanager
    def force_release(self):
        with suppress(BackendUnavailable):
            for record in list_records("default"):
                if record.state == "held":
                    get_backend().force(record)
        yield 0.15

    @contextmanager
    def flush(self):
        self.peers[self.waiter].close()  # First, or it might die with the freed lock.
        self.store.forget_locks()
        self.start(self.waiter)  # A newcomer finds the name free at once.
        yield 0.25

    @contextmanager
    def grant_twice(self):
        """Add a worker whose store knows nothing of the others, as in a split brain."""
        database, distlock = current_site()
        alone = {
            key: distlock["default"][key] for key in ("KEY_PREFIX", "LEASE", "TIMEOUT")
        }
        alone["BACKEND"] = "django_distlock.backends.locmem.LocMemBackend"
        worker = self.workload(self.folder, self.random.random())
        worker.split = True
        peer = self.spawn(worker.run, LONGEST_RUN, where=(database, {"default": alone}))
        eventually((self.folder / f"history-{peer.pid}").exists, 60)
        try:
            yield 0.5
            time.sleep(0.3)  # It competes with all of them for a while.
        finally:
            peer.close()

    @contextmanager
    def cut(self):
        for proxy in self.proxies[self.holder] + self.proxies[self.waiter]:
            proxy.cut()
        yield 0.15

    @contextmanager
    def delay(self):
        for proxy in self.proxies[self.holder]:
            proxy.delay = self.lease / 4
        yield 0.6
        for proxy in self.proxies[self.holder]:
            proxy.delay = 0

    @contextmanager
    def _mute(self, direction):
        flows = [getattr(proxy, direction) for proxy in self.proxies[self.holder]]
        for flow in flows:
            flow.clear()
        yield 1.3
        for flow in flows:
            flow.set()

    def mute_requests(self):
        return self._mute("requests_flow")

    def mute_replies(self):
        return self._mute("replies_flow")

    @contextmanager
    def drop_reply(self):
        for proxy in self.proxies[self.holder] + self.proxies[self.waiter]:
            proxy.drop_reply_to(b"")
        yield 0

    @contextmanager
    def _during(self, trouble, leases):
        with trouble:
            yield leases
        connection.close()

    def restart_store(self):
        return self._during(self.store.server.down(), 0.1)

    def freeze_store(self):
        return self._during(self.store.server.frozen(), 1.3)

    def crash_database(self):
        return self._during(self.store.database_server.down(), 0.1)

    def fail_over(self):
        return self._during(self.store.fail_over(), 0.6)

    @contextmanager
    def lose_majority(self):
        first, second = self.random.sample(self.store.servers, 2)
        with first.down():
            time.sleep(self.lease / 2)
            with second.down():
                yield 0.5
