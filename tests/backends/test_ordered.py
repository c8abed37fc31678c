"""What ZooKeeper and etcd have in common."""

import itertools
import os
import random
import signal
import sys
import threading
from contextlib import ExitStack
from datetime import datetime, timezone

import psutil
import pytest
from django.core.exceptions import ImproperlyConfigured

from django_distlock import BackendUnavailable, held_locks, lock
from django_distlock.backends import ordered
from django_distlock.backends.ordered import WAITING
from django_distlock.locks import get_backend
from tests.support.locks import await_waiters, hold, in_thread, is_free, listed
from tests.support.released import released
from tests.support.servers import eventually, free_port
from tests.support.stores.proxied import proxied

pytestmark = pytest.mark.stores("zookeeper", "etcd")
in_a_group = pytest.mark.stores("zookeeper-ensemble", "etcd-cluster")

#: Per store: its port, a scheme, and its counts of requests and of watches.
PORT = {"zookeeper": 2181, "etcd": 2379}
SCHEME = {"zookeeper": "zk", "etcd": "http"}
REQUESTS = {"zookeeper": "packets_received", "etcd": "grpc_server_msg_received_total"}
WATCHES = {"zookeeper": "watch_count", "etcd": "etcd_debugging_mvcc_watcher_total"}


def await_watches(store, count):
    eventually(lambda: store.server.metric(WATCHES[store.name]) == count)


def marked_waiters(name):
    backend = get_backend()
    queues = backend.list_queues(backend.folder(name))
    return sum(note.startswith(WAITING) for queue in queues for note in queue.values())


def claims_of(held):
    return list(held._acquisition.claims.values())


@pytest.fixture
def marks_at_once(monkeypatch):
    monkeypatch.setattr(ordered, "MARK_AFTER", 0)
    monkeypatch.setattr(ordered, "MARK_AFTER_EACH", 0)


def hold_and_mark_at_once(*args):
    ordered.MARK_AFTER = 0
    yield from hold(*args)


@pytest.fixture
def proxy(store):
    with proxied(store, LEASE=60) as (proxy,):
        assert is_free("warm")
        yield proxy


def test_locations_as_people_type_them(store):
    port, scheme = PORT[store.name], SCHEME[store.name]
    for typed, understood in [
        (" a:1 , B:2 ,", "a:1,b:2"),
        ("a:1 b:2;a:1", "a:1,b:2"),
        (["a:1", " b"], f"a:1,b:{port}"),
        (("[::1]:7",), "[::1]:7"),
        (f"{scheme.upper()}://a:1/, {scheme}://b:2/", "a:1,b:2"),
        ("a:1,b:2/apps//shop/", "a:1,b:2/apps/shop"),
        (f"{scheme}://me:s3cret, /#@a:1,b:2/x", "a:1,b:2/x"),
        (f"{scheme}://me:s3cret@a:1,{scheme}://me:s3cret@b:2", "a:1,b:2"),
    ]:
        store.configure(LOCATION=typed)
        assert get_backend().location == understood


def test_bad_settings_are_explained_without_their_secrets(store):
    for location, options, problem in [
        (None, {}, "must list servers"),
        (" , ", {}, "must list servers"),
        ([("a", 1)], {}, "must list servers"),
        ("a:0", {}, "must list servers"),
        ("a:1?timeout=5", {}, "must list servers"),
        ("a:99999", {}, "must list servers"),
        ("a:1/x/../y", {}, "must list servers"),
        ("me:s3cret", {}, "must list servers"),
        ("me:s3cret@x@a:1", {}, "percent-encode"),
        ("redis://me:s3cret@a:1", {}, "scheme must be"),
        ("a:1/x,b:2/y", {}, "must agree"),
        ("a:1", {"password": "s3cret"}, "both a user and a password"),
        ("a:1", {"pasword": "s3cret"}, "unknown OPTIONS"),
    ]:
        store.configure(LOCATION=location, OPTIONS=options)
        with pytest.raises(ImproperlyConfigured, match=problem) as caught:
            get_backend()
        assert "s3cret" not in str(caught.value)


def test_a_path_keeps_projects_apart(store, settings):
    location = store.settings()["LOCATION"]
    settings.DISTLOCK = {
        "default": store.entry(LOCATION=f"{location}/{store.prefix}/a"),
        "other": store.entry(LOCATION=f"{location}/{store.prefix}/b"),
    }
    with lock("a"):
        assert is_free("a", backend="other")
        assert [record.backend for record in held_locks()] == ["default"]


def test_a_dead_server_is_reported_at_once_and_a_live_one_beside_it_is_found(store):
    dead = [free_port(), free_port()]
    store.configure(**store.settings_through(dead))
    get_backend().io_timeout = 600  # Whoever keeps on trying does so for minutes.
    with pytest.raises(BackendUnavailable, match="refused"):
        lock("a", timeout=None).acquire()
    for _ in range(5):  # The first to be tried is drawn by lot.
        store.configure(**store.settings_through([*dead, store.server.port]))
        assert is_free("a")


@pytest.mark.parametrize("others", [0, 1])
def test_a_claim_whose_reply_is_lost_is_queued_once(proxy, others):
    with ExitStack() as stack:
        for _ in range(others):
            stack.enter_context(lock("a", limit=2).acquire())
            assert is_free("a", limit=2)
        proxy.drop_reply_to(b"unanswered")
        with lock("a", limit=others + 1, label="unanswered", timeout=5):
            assert proxy.dropped
            assert len(held_locks()) == others + 1
    assert not held_locks()


def test_a_release_whose_reply_is_lost_is_no_loss(proxy):
    with lock("a") as held:
        proxy.drop_reply_to(get_backend().folder("a").encode())
    assert proxy.dropped
    assert not held.lost
    assert not held_locks()


def test_a_release_that_fails_is_retried_though_the_session_lives_on(store, proxy):
    with lock("other") as other:
        with lock("a"):
            get_backend().io_timeout = 0.2
            proxy.target_port = free_port()
            proxy.cut()
        get_backend().io_timeout = 5
        proxy.target_port = store.server.port
        eventually(lambda: is_free("a"))
        assert not other.lost


def test_a_second_release_spares_the_next_claim(store):
    with lock("a") as first:
        claims = claims_of(first)
    with lock("a"):
        assert get_backend().release(claims) == claims
        assert not is_free("a")


def test_a_cut_connection_costs_neither_a_lock_nor_a_wake_up(store, proxy):
    with lock("a"):
        waiter = in_thread(lock("a").acquire)
        await_watches(store, 1)
        (before,) = listed("a", "waiting")
        proxy.cut()
        assert not is_free("a")
    with waiter.result(10):
        assert listed("a", "held")[0].id == before.id


def test_a_waiter_stays_out_when_those_just_ahead_leave(store, spawn):
    with lock("a"):
        quitters = []
        for count in 1, 2:
            quitters.append(spawn(hold, "a", {"timeout": None}))
            await_waiters("a", count)
        last = in_thread(lock("a", timeout=60).acquire)
        await_watches(store, 3)
        for quitter in quitters:
            quitter.signal(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                quitter.result()
            quitter.kill()  # And its watches with it.
        await_watches(store, 1)
        assert not last.done()
    last.result(10).release()


def test_a_waiter_whose_own_key_is_gone_does_not_enter_without_one(store):
    store.configure(LEASE=60)
    with lock("a"):
        waiter = in_thread(lock("a").acquire)
        await_watches(store, 1)
        assert get_backend().force(*listed("a", "waiting"))
    with waiter.result(10):
        assert not is_free("a")


def test_readers_wait_only_for_writers_ahead_of_them(store):
    with lock("a"):
        readers = [in_thread(lock("a", shared=True).acquire) for _ in range(5)]
        await_waiters("a", 5)
        writer = in_thread(lock("a").acquire)
        await_waiters("a", 6)
    for held in [reader.result(10) for reader in readers]:
        assert not writer.done()
        held.release()
    writer.result(10).release()


def test_a_release_just_before_the_watch_begins_is_not_missed(store):
    def release_first(keys, retry):
        held.release()
        watch(keys, retry)

    backend, held = get_backend(), lock("a").acquire()
    watch, backend.watch = backend.watch, release_first
    lock("a", timeout=10).acquire().release()


def test_in_any_mix_of_modes_just_those_whose_turn_it_is_are_inside(store):
    store.configure(LEASE=60)
    dice, claims = random.Random(7), {}
    modes = [{}, {"shared": True}, {"shared": True}, {"limit": 2}, {"limit": 4}]

    def settled():
        records = held_locks()
        holders = {record.label for record in records if record.state == "held"}
        inside = {label for label, future in claims.items() if future.done()}
        assert inside <= holders
        return len(records) == len(claims) and inside == holders

    for step in range(150):
        if step < 100 and (len(claims) < 12 or dice.random() < 0.4):
            asked = lock("a", label=str(step), timeout=60, **dice.choice(modes))
            claims[str(step)] = in_thread(asked.acquire)
            eventually(lambda: len(held_locks()) == len(claims))
        elif claims:
            holder = dice.choice([label for label in claims if claims[label].done()])
            claims.pop(holder).result().release()
        eventually(settled)
    assert not claims


def test_a_hand_over_takes_few_requests_however_many_wait(store, marks_at_once):
    store.configure(LEASE=60, TIMEOUT=60)
    with lock("a"):
        waiters = [in_thread(lambda: lock("a").acquire().release()) for _ in range(200)]
        eventually(lambda: marked_waiters("a") == 200)
        before = store.server.metric(REQUESTS[store.name])
    for waiter in waiters:
        waiter.result(30)
    assert store.server.metric(REQUESTS[store.name]) - before < 8 * 200
    await_watches(store, 0)


def test_thousands_of_locks_are_taken_renewed_and_listed_in_batches(store):
    def usage():
        return threading.active_count(), psutil.Process().num_fds()

    store.configure(LEASE=60)
    with lock("warm"), ExitStack() as stack:
        idle, before = usage(), store.server.metric(REQUESTS[store.name])
        for call in range(5):
            held = stack.enter_context(lock(*(f"{call}:{n}" for n in range(1000))))
            get_backend().renew(claims_of(held))
        assert store.server.metric(REQUESTS[store.name]) - before < 500
        assert len(held_locks()) == 5001
        assert all(now <= then + 2 for now, then in zip(usage(), idle, strict=True))


def test_a_thousand_names_take_three_requests(store):
    def counted(method):
        def count(*args):
            requests.append(len(args[0]) if store.name == "zookeeper" else 1)
            return method(*args)

        return count

    backend, requests = get_backend(), []
    backend.publish = lambda claims: None  # Count nothing from the background.
    backend.renew = lambda claims: None
    assert is_free("warm")
    if store.name == "zookeeper":
        backend.session().run = counted(backend.session().run)
    else:
        backend.client.call = counted(backend.client.call)
    with lock(*map(str, range(1000))):
        pass
    assert sum(requests) == 3


def test_a_holder_that_waited_tells_other_processes_since_when_it_holds(store, spawn):
    with lock("a"):
        waiter = spawn(hold_and_mark_at_once, "a")
        eventually(lambda: marked_waiters("a"))
        released_at = datetime.now(timezone.utc)
    waiter.result()
    eventually(lambda: listed("a", "held")[0].held_since >= released_at)
    assert listed("a", "held")[0].since < released_at


def test_a_renewal_finds_the_one_key_that_is_gone(store):
    store.configure(LEASE=60)
    held = lock(*(f"{n:03}" for n in range(300))).acquire()
    assert get_backend().force(*listed("123", "held"))
    get_backend().renew(claims_of(held))
    assert [claim.name for claim in claims_of(held) if claim.lost] == ["123"]
    held.release()


@pytest.mark.parametrize("successor", ["waits", "tries"])
def test_killed_waiters_do_not_keep_a_free_lock_for_a_lease(store, spawn, successor):
    def wait_in_threads():
        for _ in range(30):
            in_thread(lock("a", timeout=60).acquire)

    store.configure(LEASE=100)
    with lock("a"):
        doomed = spawn(wait_in_threads)
        eventually(lambda: marked_waiters("a") == 30)
        doomed.kill()
    if successor == "waits":
        lock("a", timeout=20).acquire().release()
    else:
        eventually(lambda: is_free("a"))


def test_a_waiter_that_was_taken_for_dead_queues_again(store, spawn):
    store.configure(LEASE=100)
    with lock("a"):
        sleeper = spawn(hold_and_mark_at_once, "a", {"timeout": 60})
        eventually(lambda: marked_waiters("a"))
        sleeper.freeze()
    with lock("a", timeout=20):
        sleeper.thaw()
        eventually(lambda: sleeper.has_result() or listed("a", "waiting"))
        assert not sleeper.has_result()
    sleeper.result()


def test_a_waiter_is_not_removed_once_it_has_entered(store, marks_at_once):
    backend = get_backend()
    backend.publish = lambda claims: None  # It would replace the note as well.
    with lock("a"):
        waiter = in_thread(lock("a").acquire)
        eventually(lambda: marked_waiters("a"))
        (_, key) = backend.list_queues(backend.folder("a"))[0]
        marked = backend.request(backend.read_notes, [key])[key]
    with waiter.result(10) as held:
        assert not marked_waiters("a")
        # Another process saw the mark, and a copy of the mark was delayed.
        assert not backend.request(backend.delete, key, marked.version)
        entry = claims_of(held)[0].state
        assert not backend.request(backend.write_note, entry, marked.data, True)
        assert not is_free("a")


def test_the_released_code_lists_a_marked_waiter_and_queues_behind_it(
    store, marks_at_once
):
    script = """
        from django_distlock import held_locks, lock
        say([record.label for record in held_locks()])
        with lock("a", timeout=60):
            say("entered")
    """
    first = lock("a", label="first").acquire()
    waiter = in_thread(lock("a", label="second", timeout=60).acquire)
    eventually(lambda: marked_waiters("a"))
    with released(script) as old:
        assert old.result() == ["first", "second"]
        old.resume()
        await_waiters("a", 2)
        first.release()
        with waiter.result(10):
            assert len(listed("a", "waiting")) == 1
        assert old.result() == "entered"
        assert not is_free("a")


def test_a_signal_handler_can_lock_and_release_anywhere_in_the_backend(store):
    def handler(frame, event, argument):
        in_backend = "/backends/" in frame.f_code.co_filename
        if event in ("call", "c_return") and in_backend and next(steps) == point:
            unrelated.release()
            nested.extend(
                [lock("busy").try_acquire(), lock("a", limit=2).try_acquire()]
            )

    store.configure(LEASE=60)
    with lock("busy").acquire():
        for point in itertools.count():
            unrelated, steps, nested = lock("b").acquire(), itertools.count(), []
            sys.setprofile(handler)
            try:
                outer = lock("a", limit=2).acquire()
                outer.release()
            finally:
                sys.setprofile(None)
            if not nested:
                break
            assert nested[0] is None
            assert sorted(record.name for record in held_locks()) == ["a", "busy"], (
                point
            )
            nested[1].release()
        unrelated.release()
    assert point > 50


def test_the_main_thread_runs_no_code_of_the_client(store):
    """Only there can a signal interrupt it, and leave one of its locks locked."""

    def note_file(frame, event, argument):
        files.add(frame.f_code.co_filename)

    files, other = set(), lock("a").acquire()
    in_thread(lambda: (await_waiters("a"), other.release()))
    sys.setprofile(note_file)
    try:
        with lock("a") as held:
            assert held.token
    finally:
        sys.setprofile(None)
    assert any("/backends/ordered/" in file for file in files)
    # Reading the value of a finished request takes no lock.
    clients = [file for file in files if "/grpc/" in file or "/kazoo/" in file]
    assert [file for file in clients if not file.endswith("handlers/utils.py")] == []


def test_the_longest_names_fit_in_a_request(store):
    names = [f"{n:03}{'𝄞' * 997}" for n in range(130)]
    with lock(*names, label="𝄞" * 1000):
        assert [record.name for record in held_locks()] == names


def test_many_names_under_a_long_prefix_are_listed_and_released(store):
    store.configure(KEY_PREFIX=store.prefix + "é" * 130, LEASE=60)
    with lock(*map(str, range(1000))):
        assert len(held_locks()) == 1000
    assert not held_locks()


def test_tokens_rise_across_a_loss_of_all_data(store):
    for _ in range(5):
        with lock("a") as held:
            token = held.token
    store.configure()
    with store.server.down():
        store.server.wipe()
    with lock("a") as held:
        assert held.token > token


def test_forking_while_other_threads_hold_and_wait(spawn):
    def fork_among_threads():
        def work():
            rounds = 0
            while not done.is_set() and rounds < 10_000:
                with lock("busy"):
                    rounds += 1

        done, statuses = threading.Event(), []
        with lock("mine"):
            workers = [in_thread(work) for _ in range(3)]
            for _ in range(15):
                with lock("busy"):
                    pass
                if (child := os.fork()) == 0:
                    try:
                        signal.alarm(20)
                        with lock("busy"):
                            verdict = not is_free("mine")
                        os._exit(0 if verdict else 1)
                    finally:
                        os._exit(2)
                statuses.append(os.waitpid(child, 0)[1])
            done.set()
        for worker in workers:
            worker.result(20)
        return statuses

    assert spawn(fork_among_threads).result() == [0] * 15


@in_a_group
def test_a_holder_and_a_waiter_outlast_the_leader(store, spawn):
    with ExitStack() as outage:
        with lock("a") as held:
            token = held.token
            waiter = spawn(hold, "a", {"timeout": 60})
            await_waiters("a")
            outage.enter_context(store.fail_over())
            with lock("b"):
                assert not is_free("a")
            assert not waiter.has_result()
        assert waiter.result() > token


@in_a_group
def test_a_silent_member_is_left_for_another(store):
    with proxied(store, LEASE=9) as proxies:
        with lock("a"):
            waiter = in_thread(lock("a").acquire)
            await_waiters("a")
            max(proxies, key=lambda each: each.requests).requests_flow.clear()
            lock("b").acquire().release()
        waiter.result(10).release()
