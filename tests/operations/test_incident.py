"""Trouble with known holders and waits, and what the operator is then told of it."""

import json
import socket
import sys
import time
from datetime import datetime

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.test import Client

from django_distlock import LockTimeout, atomic_lock, lock
from django_distlock.locks.events import HolderWatch, expected_wait
from django_distlock.operations.recorder import current_recorder
from django_distlock.operations.release import Release
from django_distlock.utils.clock import monotonic
from tests.app.models import Tally
from tests.operations.test_commands import command
from tests.operations.test_dashboard import RELEASE, URL
from tests.support.history import history
from tests.support.locks import await_waiters, hold, in_thread, is_free, listed
from tests.support.pages import inputs
from tests.support.servers import eventually

pytestmark = pytest.mark.usefixtures("no_history")


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def take_turn(label):
    """For a peer: wait for the lock, keep it until told, and say when all that was."""
    lock("warm-up").acquire().release()
    yield
    asked = time.time()
    held, line = lock("order:7", label=label).acquire(), sys._getframe().f_lineno
    got = time.time()
    if label == "slow":
        yield
    held.release()
    released = time.time()
    current_recorder().flush(20)
    return {"asked": asked, "got": got, "released": released, "line": line}


@pytest.mark.slow
@pytest.mark.stores("sqlite", "postgresql", "mysql", "redis")
def test_every_figure_and_name_is_what_really_happened(store, spawn):
    peers = [spawn(take_turn, label) for label in ("slow", "quick", "quick")]
    slow = peers[0]
    for peer in peers:
        peer.result()
    # All of them find an innocent holder in their way, and the slow one gets in next.
    with lock("order:7", label="innocent").acquire():
        for place, peer in enumerate(peers, 1):
            peer.resume()
            await_waiters("order:7", place)
        all_queued = time.time()
        with pytest.raises(LockTimeout):
            in_thread(lock("order:7", timeout=0.6).acquire).result(20)
        innocent_let_go = time.time()
    slow.result()

    def blames_the_slow_one():
        entry = history().get("order:7")
        return entry and (entry["holder"] or {}).get("label") == "slow" and entry

    during = eventually(blames_the_slow_one)
    assert len(listed("order:7", "waiting")) == 2
    assert seconds(during["first"]) < all_queued
    assert seconds(during["last"]) > innocent_let_go
    slow_let_go = time.time()
    slow.resume()
    turns = [peer.result() for peer in peers]

    entry = history()["order:7"]
    counts = "waits", "timeouts", "losses", "deadlocks", "forced", "conflicts"
    assert [entry[count] for count in counts] == [4, 1, 0, 0, 0, 0]
    waits = [turn["got"] - turn["asked"] for turn in turns]
    timed_out_after = innocent_let_go - all_queued
    assert sum(waits) < entry["waited"] < sum(waits) + timed_out_after
    assert entry["longest"] == pytest.approx(max(waits), abs=0.2)
    assert seconds(entry["first"]) == pytest.approx(turns[0]["asked"], abs=0.3)
    assert seconds(entry["last"]) == pytest.approx(turns[-1]["got"], abs=0.3)
    blocked = entry["holder"].pop("seconds")
    assert 0.7 * (slow_let_go - turns[0]["got"]) - 0.5 < blocked
    assert blocked < turns[0]["released"] - innocent_let_go
    del entry["holder"]["session"]
    assert entry["holder"] == {
        "name": "order:7",
        "host": socket.gethostname(),
        "pid": slow.pid,
        "label": "slow",
        "site": f"{__file__}:{turns[0]['line']}",
        "blocking": True,
    }


def take_turns(label, seconds):
    """For a peer: come back for the lock as soon as it has let go."""
    yield
    for _ in range(2):
        with lock("order:7", label=label, timeout=None):
            time.sleep(seconds)
    current_recorder().flush(20)


@pytest.mark.slow
@pytest.mark.stores("sqlite", "postgresql", "redis")
def test_the_slow_holder_is_blamed_among_quick_ones_that_keep_coming(store, spawn):
    peers = [spawn(take_turns, "slow", 0.8)]
    peers += [spawn(take_turns, "quick", 0.005) for _ in range(3)]
    for peer in peers:
        peer.result()
    peers[0].resume()
    eventually(lambda: listed("order:7", "held"))
    for peer in peers[1:]:
        peer.resume()
    for peer in peers:
        peer.result()
    holder = history()["order:7"]["holder"]
    assert (holder["label"], holder["pid"]) == ("slow", peers[0].pid)


@pytest.mark.stores("locmem")
def test_a_holder_that_outlasts_many_timeouts_is_charged_for_them_all(store):
    def time_out(seconds):
        with pytest.raises(LockTimeout):
            lock("a", timeout=seconds).acquire()

    with lock("a", label="brief").acquire():
        began = time.time()
        time_out(0.2)
        one_long_wait = time.time() - began
    with lock("a", label="stuck").acquire():
        began = time.time()
        for _ in range(int(one_long_wait / 0.05) + 3):
            time_out(0.05)
        many_short_waits = time.time() - began
    holder = history()["a"]["holder"]
    assert holder["label"] == "stuck"
    assert one_long_wait < holder["seconds"] < many_short_waits


@pytest.mark.stores("locmem")
def test_a_slow_answer_adds_nothing_to_a_holders_time(store):
    watch = HolderWatch()
    looked = monotonic() - 5
    before = monotonic()
    with lock("a"):
        watch.see(listed("a", "held"), looked, waiting_since=looked - 5)
        holder = watch.see(listed("a", "held"), monotonic(), waiting_since=looked - 5)
    assert holder.seconds <= monotonic() - before


@pytest.mark.stores("locmem")
def test_only_the_time_for_which_others_waited_counts_against_a_holder(store):
    def wait_behind(held):
        waiter = in_thread(lambda: lock("a").acquire().release())
        eventually(lambda: "a" in history())
        held.release()
        waiter.result(20)

    began = time.time()
    alone = lock("a", label="alone").acquire()
    time.sleep(0.5)
    alone_for = time.time() - began
    wait_behind(alone)
    entry = history()["a"]
    assert entry["waits"] == 1
    assert 0 < entry["holder"]["seconds"] <= entry["waited"]
    assert entry["waited"] < time.time() - began - alone_for


@pytest.mark.stores("locmem")
def test_a_call_with_two_names_counts_each_second_once(store):
    first, second = lock("a").acquire(), lock("b").acquire()
    asked = time.time()
    waiter = in_thread(lock("a", "b", timeout=1).acquire)
    await_waiters("a")
    time.sleep(0.3)
    first.release()
    with pytest.raises(LockTimeout):
        waiter.result(20)
    took = time.time() - asked
    second.release()
    found = history()
    assert 0.85 < sum(entry["waited"] for entry in found.values()) < took


@pytest.mark.stores("sqlite", "redis", "redis+mysql")
def test_a_wait_for_a_released_holders_transaction_is_shown_while_it_lasts(spawn):
    def write():
        with atomic_lock("a", timeout=None):
            Tally.objects.create()
            yield

    holder = spawn(write)
    holder.result()
    command("distlock_release", "a", "--noinput")
    successor = in_thread(list, write())
    eventually(lambda: history()["a"]["waited"])
    assert not successor.done()
    holder.kill()
    successor.result(20)
    entry = history()["a"]
    assert (entry["waits"], entry["holder"]["pid"]) == (1, holder.pid)


@pytest.mark.stores("locmem")
def test_an_expected_wait_is_no_trouble(store):
    def stand_by():
        with expected_wait(), lock("a"):
            pass

    with lock("a").acquire():
        waiter = in_thread(stand_by)
        await_waiters("a")
        time.sleep(0.2)
    waiter.result(20)
    assert history() == {}


@pytest.mark.stores("postgresql", "mysql")
def test_a_holder_too_new_to_be_described_is_still_released(store, spawn):
    holder = spawn(hold, "a")
    holder.result()
    shown = {record.id for record in Release("default", "a").holders}
    eventually(lambda: listed("a", "held"))  # While the operator reads the page.
    assert Release("default", "a").carry_out(shown, by="ada").released
    eventually(lambda: is_free("a"))


@pytest.fixture
def operator(database):
    client = Client()
    client.force_login(User.objects.create_superuser("ada"))
    return client


@pytest.mark.stores("sqlite")
def test_a_release_that_did_nothing_says_only_what_is_known(operator):
    first = lock("a").acquire()
    form = inputs(operator.get(RELEASE).text)
    assert "Released “a”" in operator.post(RELEASE, form, follow=True).text
    resent = operator.post(RELEASE, form, follow=True).text
    assert "nobody holds “a” now" in resent
    assert "by itself" not in resent
    with lock("a", label="next").acquire():
        resent = operator.post(RELEASE, form, follow=True).text
    assert "“a” is still held" in resent
    assert "(&#x27;next&#x27;)" in resent
    first.release()


@pytest.mark.stores("sqlite", "redis+sqlite")
@pytest.mark.parametrize("began", ["before", "just after"])
def test_a_release_on_sqlite_is_logged_though_the_holder_writes(
    store, operator, spawn, began, monkeypatch
):
    def write():
        with atomic_lock("a"):
            Tally.objects.create()
            yield

    store.configure({"OPTIONS": {"timeout": 0.1}})
    holder = spawn(write)
    holder.result()
    if began == "just after":
        monkeypatch.setattr(Release, "_fencing", lambda self: (set(), []))
    form = inputs(operator.get(RELEASE).text)
    answer = operator.post(RELEASE, form, follow=True)
    assert answer.redirect_chain == [(URL, 302)]
    assert "Released “a”" in answer.text
    assert "as soon as the database is free" in answer.text
    status = json.loads(command("distlock_status", "--history", "1h", "--json")[0])
    assert [release["by"] for release in status["releases"]] == ["ada"]
    holder.kill()
    (entry,) = eventually(lambda: list(LogEntry.objects.all()))
    assert (entry.user.username, entry.object_repr) == ("ada", "a")
