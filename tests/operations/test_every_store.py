"""Real trouble on each store, as the dashboard and the history then show it."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest
from django.contrib.auth.models import User
from django.test import Client

from django_distlock import Deadlock, LockLost, LockTimeout, lock, testing
from django_distlock.locks import list_records
from tests.operations.test_commands import command
from tests.operations.test_dashboard import URL
from tests.support.history import history
from tests.support.locks import await_waiters, in_thread, listed
from tests.support.pages import inputs, release_link
from tests.support.servers import eventually

pytestmark = pytest.mark.usefixtures("no_history")


@pytest.mark.slow
def test_the_dashboard_times_releases_and_remembers(store):
    client, staff = Client(), {"is_staff": True, "is_superuser": True}
    client.force_login(User.objects.get_or_create(username="ada", **staff)[0])
    entered = threading.Event()
    done = threading.Event()

    def order(pk):
        entered.set()
        assert done.wait(20)

    first = lock("order:7", label="first").acquire()
    with pytest.raises(LockTimeout):
        lock("order:{pk}", timeout=0.2)(order)(7)
    waiter = in_thread(lock("order:{pk}", label="second")(order), 7)
    await_waiters("order:7")
    time.sleep(0.1)  # For a wait that is long enough to count.
    page = client.get(URL).text
    (status,) = client.get(URL).context["page"]
    assert [record.label for record in status.records] == ["first", "second"]
    link, before = release_link(page), datetime.now(timezone.utc)
    answer = client.post(link, inputs(client.get(link).text), follow=True)
    assert "Released “order:7”" in answer.text

    # Until the new holder says when it got the lock, it is listed as just granted.
    assert entered.wait(20)
    after = datetime.now(timezone.utc)
    eventually(lambda: [r for r in listed("order:7", "held") if r.held_since < after])
    report = client.get(URL).context["report"]
    granted = report.now - timedelta(seconds=report.locks[0].held)
    assert before < granted < after
    done.set()
    waiter.result(20)
    first.release()
    entry = history()["order:{pk}"]
    assert (entry["waits"], entry["timeouts"]) == (2, 1)
    assert entry["waited"] > entry["longest"] >= 0.2
    assert entry["holder"]["label"] == "first"
    page = client.get(URL).text
    assert all(text in page for text in ("1 timeout", "1 forced release", "ago by ada"))


@pytest.mark.stores("sqlite", "postgresql", "mysql", "redis")
def test_a_frozen_waiter_that_is_handed_the_lock_is_not_charged_its_wait(store, spawn):
    def queue_up():
        in_thread(lock("a", timeout=None).acquire)
        await_waiters("a")
        time.sleep(0.3)  # A younger claim has not been described again.
        listed("a", "waiting")
        yield

    with lock("a").acquire():
        waiter = spawn(queue_up)
        waiter.result()
        waiter.freeze()
        let_go = datetime.now(timezone.utc)
    (holder,) = eventually(lambda: listed("a", "held"))
    assert holder.held_since > let_go - timedelta(milliseconds=10)


@pytest.mark.stores("locmem")
def test_older_than_goes_by_the_time_held(store, monkeypatch):
    def earlier(*fields):
        def records(alias):
            (record,) = list_records(alias)
            gap = timedelta(hours=2, seconds=1)
            return [replace(record, **{f: getattr(record, f) - gap for f in fields})]

        monkeypatch.setattr("django_distlock.operations.report.list_records", records)

    with lock("a"):
        earlier("since")
        assert command("distlock_status", "--older-than", "1h")[1] == 0
        assert re.search(r" held +[\d.]+s +2h ", command("distlock_status")[0])
        earlier("since", "held_since")
        assert command("distlock_status", "--older-than", "1h")[1] == 1


@pytest.mark.stores("redis")
def test_deadlocks_and_losses_are_counted(store):
    both_hold = threading.Barrier(2)

    def cross(first, second):
        with suppress(Deadlock), lock(first):
            both_hold.wait(20)
            with lock(second):
                pass

    for future in in_thread(cross, "a", "b"), in_thread(cross, "b", "a"):
        future.result(20)
    with suppress(LockLost), lock("c", label="loser"):
        testing.lose("c")
    found = history()
    assert found["a"]["deadlocks"] + found["b"]["deadlocks"] == 1
    assert (found["c"]["losses"], found["c"]["holder"]["label"]) == (1, "loser")


SCRIPT = """
from django_distlock import LockTimeout, lock
for _ in range(3):
    try:
        lock("a", timeout=0.1).acquire()
    except LockTimeout:
        pass
"""


@pytest.mark.slow
def test_a_short_lived_process_is_heard(database, launch):
    with lock("a").acquire():
        assert launch("django", "shell", "-v0", "-c", SCRIPT).wait(60) == 0
    assert history()["a"]["timeouts"] == 3
