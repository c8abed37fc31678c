import getpass
import json
import re
import signal
import socket
import subprocess
import threading
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial
from io import StringIO
from types import SimpleNamespace

import pytest
from django.core.management import CommandError, call_command
from django.db import connections, transaction

from django_distlock import LockLost, atomic_lock, lock, once
from django_distlock.management.commands import distlock_status
from django_distlock.operations.report import gather
from django_distlock.testing import advance
from tests.app.models import Tally
from tests.support.history import history
from tests.support.locks import await_waiters, hold, in_thread, is_free, listed
from tests.support.servers import Redis, eventually, running
from tests.support.stores.databases import sql

LOCMEM = {"BACKEND": "django_distlock.backends.locmem.LocMemBackend"}
HOSTILE = "<script>alert(1)</script>\x1b[2J\n\ud800"


def command(*args, **options):
    """Return what a command printed, and its exit code."""
    out = StringIO()
    try:
        call_command(*args, stdout=out, **options)
    except CommandError as error:
        return out.getvalue(), error.returncode
    return out.getvalue(), 0


@contextmanager
def row_wait():
    """Keep another connection waiting for a row, and yield how that is listed."""
    with transaction.atomic():
        Tally.objects.update(value=1)
        waiter = in_thread(lambda: Tally.objects.update(value=2))
        # InnoDB refreshes its tables only if they are left unread for a moment.
        (blocker,) = eventually(
            lambda: gather().blockers or threading.Event().wait(0.2)
        )
        yield blocker
    waiter.result(20)


def test_status_and_release_work_across_processes(store, spawn):
    store.configure(LEASE=3)

    def hold_until_told():
        told = threading.Event()
        with pytest.raises(LockLost), lock("order:7", on_lost=lambda _: told.set()):
            yield
            assert told.wait(20)

    holder = spawn(hold_until_told)
    holder.result()
    waiter = spawn(hold, "order:7")
    await_waiters("order:7")
    eventually(lambda: listed("order:7", "held"))
    status = json.loads(command("distlock_status", "order:*", "--json")[0])
    assert [(b["alias"], b["ok"]) for b in status["backends"]] == [("default", True)]
    assert [(r["name"], r["state"], r["pid"]) for r in status["locks"]] == [
        ("order:7", "held", holder.pid),
        ("order:7", "waiting", waiter.pid),
    ]
    text, code = command("distlock_release", "order:7", "--noinput")
    assert (f"pid {holder.pid}" in text, code) == (True, 0)
    waiter.result()
    holder.step()


@pytest.mark.django_db
def test_the_table_is_aligned_plain_and_most_troubled_first():
    once("digest", per=60)(lambda: None)()
    once("invoices", cron="* * * * *")(lambda: None)()
    with lock("calm"), lock(HOSTILE, label="\x1b]0;x\x07").acquire():
        waiter = in_thread(lambda: lock(HOSTILE).acquire().release())
        await_waiters(HOSTILE)
        text, code = command("distlock_status")
        assert "\x1b[" in command("distlock_status", force_color=True)[0]
        assert "calm" not in command("distlock_status", "<*")[0]
    waiter.result(20)
    assert code == 0
    assert text.replace("\n", "").isprintable()
    heading, held, waiting, calm = text.split("\n\n")[1].splitlines()
    assert held.startswith(r"<script>alert(1)</script>\x1b[2J\n\ud800")
    column = heading.index("STATE")
    assert [row[column:].split("  ")[0] for row in (held, waiting, calm)] == [
        "held",
        "waiting #1",
        "held",
    ]
    assert re.search("digest +1m ", text)
    assert "invoices  * * * * *" in text


@pytest.mark.django_db
def test_older_than_sets_the_exit_code():
    with lock("a"):
        assert command("distlock_status", "--older-than", "1h")[1] == 0
        assert command("distlock_status", "--older-than", "0")[1] == 1
    assert command("distlock_status", "--backend", "typo")[1] == 2


@pytest.mark.stores("sqlite")
def test_watch_repeats_until_interrupted(launch):
    watch = launch(
        "django", "distlock_status", "--watch", "--json", stdout=subprocess.PIPE
    )
    assert json.loads(watch.stdout.readline())["locks"] == []
    with lock("a"):
        eventually(lambda: json.loads(watch.stdout.readline())["locks"])
    watch.send_signal(signal.SIGINT)
    assert watch.wait(20) == 0


@pytest.mark.stores("redis")
def test_watch_lists_jobs_again_after_its_connection_was_ended(database, monkeypatch):
    def between_rounds(seconds):
        if len(rounds) == 2:
            raise KeyboardInterrupt
        if not rounds:
            pid = connections["default"].connection.info.backend_pid
            in_thread(sql, f"SELECT pg_terminate_backend({pid}, 5000)").result(20)
        rounds.append(seconds)

    rounds = []
    once("digest", per=60)(lambda: None)()
    clock = SimpleNamespace(sleep=between_rounds)
    monkeypatch.setattr(distlock_status, "time", clock)
    last = command("distlock_status", "--watch", "--json")[0].splitlines()[-1]
    assert [job["name"] for job in json.loads(last)["jobs"]] == ["digest"]


@pytest.mark.django_db
def test_every_job_is_listed_and_the_overdue_come_first():
    def jobs(*args):
        return json.loads(command("distlock_status", "--json", *args)[0])["jobs"]

    once("daily", per="1d")(lambda: None)()
    once("hourly", per="1h")(lambda: None)()
    far = (datetime.now().month + 5) % 12 + 1
    once("yearly", cron=f"0 0 1 {far} *")(lambda: None)()
    assert (jobs("yearly")[0]["started"], jobs("yearly")[0]["outcome"]) == (None, "")
    assert "not run yet" in command("distlock_status", "yearly")[0]
    for number in range(250):
        once(f"sync:{number}", per="1d")(lambda: None)()
    assert not any(job["overdue"] for job in jobs())
    with advance("61m"):
        assert not jobs("hourly")[0]["overdue"]
    with advance("66m"):
        first, second, *rest = jobs()
        assert (first["name"], first["overdue"]) == ("hourly", True)
        assert (second["name"][:5], second["overdue"]) == ("sync:", False)
        assert len(rest) == 251
        assert command("distlock_status")[0].count("overdue by") == 1
    (daily,) = jobs("dai*")
    started, due = map(datetime.fromisoformat, (daily["started"], daily["due"]))
    assert (due - started).total_seconds() == pytest.approx(86_400, abs=1)
    with advance("367d"):
        assert jobs("yearly")[0]["overdue"]


@pytest.mark.stores("redis+sqlite")
@pytest.mark.parametrize("fault", ["down", "frozen"])
def test_a_dead_backend_shows_as_such_while_the_others_list(store, settings, fault):
    location = running(Redis).url.replace("//", "//:hunter2@")
    settings.DISTLOCK = {
        "default": LOCMEM,
        "redis": store.entry(LOCATION=location, LEASE=600),
    }
    with getattr(store.server, fault)(), lock("a"):
        text, code = command("distlock_status", "--json")
    status = json.loads(text)
    assert ([b["ok"] for b in status["backends"]], code) == ([True, False], 2)
    assert [record["name"] for record in status["locks"]] == ["a"]
    assert "hunter2" not in text


@pytest.mark.stores("redis")
def test_a_deadlock_across_backends_is_named(store, settings, spawn):
    settings.DISTLOCK = settings.DISTLOCK | {"db": {"KEY_PREFIX": store.prefix}}

    def cross(first, second):
        with lock("a", backend=first):
            yield
            with lock("a", backend=second, timeout=60):
                pass

    peers = [spawn(cross, "default", "db"), spawn(cross, "db", "default")]
    for peer in peers:
        peer.result()
    peers[0].resume()
    spawn(hold, "a", {"timeout": 60})
    await_waiters("a", 2)
    assert not gather().deadlocks
    peers[1].resume()
    (cycle,) = eventually(lambda: gather().deadlocks)
    assert {waiter.pid for waiter in cycle} == {peer.pid for peer in peers}
    assert "Deadlock" in command("distlock_status")[0]


@pytest.mark.stores("postgresql", "mysql")
def test_a_wait_for_a_row_is_shown(database):
    Tally.objects.create()
    with row_wait() as blocker:
        assert "app_tally" in command("distlock_status")[0]
    assert 0 <= blocker.waited <= blocker.transaction_age < 60
    assert "app_tally" in blocker.table
    assert blocker.waiting != blocker.blocking
    assert blocker.state.startswith("idle in transaction")


@pytest.mark.stores("postgresql")
def test_a_wait_for_a_row_is_shown_to_an_ordinary_or_assumed_role(store, database):
    sql("CREATE ROLE shop; GRANT pg_read_all_data, pg_write_all_data TO shop")
    sql("CREATE ROLE web LOGIN NOINHERIT IN ROLE shop")
    Tally.objects.create()
    stranger = connections.create_connection("default")
    store.configure({"USER": "web", "OPTIONS": {"assume_role": "shop"}})
    with row_wait() as blocker:
        assert (blocker.table, blocker.transaction_age > 0) == ("app_tally", True)
        assert blocker.state.startswith("idle in transaction")
    with closing(stranger):
        stranger.cursor().execute("BEGIN; UPDATE app_tally SET value = 3")
        waiter = in_thread(lambda: Tally.objects.update(value=2))
        (blocker,) = eventually(lambda: gather().blockers)
        assert (blocker.transaction_age, blocker.state) == (None, "role postgres")
        assert "role postgres" in command("distlock_status")[0]
    waiter.result(20)


@pytest.mark.stores("mysql")
def test_an_ordinary_mysql_user_is_told_what_to_grant(store, database):
    once("digest", per=60)(lambda: None)()
    Tally.objects.create()
    with closing(connections.create_connection("default")) as root:
        grant = root.cursor().execute
        grant("CREATE USER shop@localhost")
        grant("GRANT SELECT, INSERT, UPDATE, DELETE ON distlock.* TO shop@localhost")
        store.configure({"USER": "shop"})
        report = gather()
        assert (len(report.problems), len(report.jobs)) == (1, 1)
        for _ in range(2):
            for problem in gather().problems:
                grant(re.search(r"GRANT .*\*", problem)[0] + " TO shop@localhost")
    with row_wait() as blocker:
        assert "app_tally" in blocker.table


def test_release_asks_and_takes_only_the_holder_that_it_showed(database, monkeypatch):
    handles = [lock("a").acquire()]
    eventually(lambda: listed("a", "held"))
    monkeypatch.setattr("builtins.input", lambda prompt: "no")
    assert command("distlock_release", "a")[1] == 1

    def hand_over(prompt):
        handles.pop().release()
        handles.append(lock("a", label="next").acquire())
        eventually(lambda: [r.label for r in listed("a", "held")] == ["next"])
        return " Yes"

    monkeypatch.setattr("builtins.input", hand_over)
    assert command("distlock_release", "a")[1] == 1
    with handles[0]:
        assert not is_free("a")
    assert command("distlock_release", "a")[1] == 1


@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize("case", ["answers", "frozen", "in its transaction"])
def test_release_says_truly_when_other_locks_go_too(store, spawn, case):
    store.configure(LEASE=60)

    def hold_two():
        with (atomic_lock if case == "in its transaction" else lock)("a", "b"):
            yield

    holder = spawn(hold_two)
    holder.result()
    eventually(lambda: listed("a", "held") and listed("b", "held"))
    if case == "frozen":
        holder.freeze()
    text, _ = command("distlock_release", "a", "--noinput")
    assert "Only then would these locks go too: “b”." in text
    eventually(lambda: is_free("a"))
    # On MySQL, not even atomic_lock is held by the caller's own transaction.
    own = case == "in its transaction" and store.name == "postgresql"
    assert is_free("b") == (own or case == "frozen")


@pytest.mark.django_db
def test_release_takes_one_of_several_holders_and_is_remembered(no_history):
    with lock("partner:7", limit=2).acquire() as kept:
        taken = lock("partner:7", limit=2, label="stuck").acquire()
        stuck = listed("partner:7", "held")[1].id
        release = partial(command, "distlock_release", "partner:7", "--noinput")
        assert release("--holder", "nobody")[1] == 1
        text, code = release("--holder", stuck)
        assert (stuck in text, code, kept.lost, taken.lost) == (True, 0, False, True)
    taken.release()
    assert history()["partner:7"]["forced"] == 1
    status = json.loads(command("distlock_status", "--history", "1h", "--json")[0])
    (entry,) = status["releases"]
    assert (entry["name"], entry["holder"]["label"]) == ("partner:7", "stuck")
    assert entry["by"] == f"{getpass.getuser()}@{socket.gethostname()}"
    assert entry["by"] in command("distlock_status", "--history", "1h")[0]


@pytest.mark.stores("redis", "redis+mysql", "redis+sqlite")
def test_release_says_whether_a_transaction_still_blocks(spawn):
    def in_a_transaction():
        with atomic_lock("a"):
            yield

    spawn(hold, "b").result()
    assert "No open transaction" in command("distlock_release", "b", "--noinput")[0]
    spawn(in_a_transaction).result()
    assert "still blocks" in command("distlock_release", "a", "--noinput")[0]


@pytest.mark.stores("redis")
def test_release_works_though_the_database_is_silent(store, spawn):
    spawn(hold, "a").result()
    with store.database_server.frozen():
        text, code = command("distlock_release", "a", "--noinput")
    assert ("could not be asked" in text, code) == (True, 0)
    assert is_free("a")
