import multiprocessing
import os
import re
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from random import Random
from time import sleep, time

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st

from django_distlock import VersionConflict, lock
from django_distlock.checks import check_spelling
from django_distlock.operations import install, recorder
from django_distlock.operations.history import HOUR, WEEK, ask_history
from django_distlock.operations.listing import Search
from django_distlock.operations.recorder import current_recorder
from django_distlock.operations.report import gather
from django_distlock.operations.totals import MAX_TEMPLATES, Totals, admit, fits
from django_distlock.records import Holder
from django_distlock.signals import incident
from django_distlock.utils import background
from tests.app.models import Item, Tally
from tests.operations.test_commands import HOSTILE, command
from tests.support.history import count_rows, happened, history
from tests.support.locks import in_thread, together
from tests.support.released import released
from tests.support.servers import eventually
from tests.support.stores.databases import sql

pytestmark = pytest.mark.usefixtures("no_history")


def report(kind, template, seconds=1.0, name=None, site=None):
    """Send an incident with exact figures, which a real one would not have."""
    name = name or template
    holder = Holder(name, "web", 7, "job", site, None, seconds, kind != "loss")
    incident.send(
        None,
        kind=kind,
        name=name,
        template=template,
        backend="default",
        seconds=0 if kind == "loss" else seconds,
        holder=holder if site else None,
    )


def writer_is_running():
    return current_recorder().thread.running


def test_incidents_add_up_by_template_and_the_worst_comes_first(database):
    report("wait", "calm", 0.5)
    report("wait", "Calm", 0.25)
    report("wait", "short", 0.099)
    report("timeout", "order:{pk}", 2, "order:1", site="slow.py:1")
    report("wait", "order:{pk}", 3, "order:2")
    history()  # So that the rest is added to rows that exist.
    report("deadlock", "order:{pk}", 1, "order:3", site="quick.py:1")
    report("timeout", "order:{pk}", 0, "order:4")
    report("loss", HOSTILE, 30, site=HOSTILE)
    report("row_wait", "app.Tally", 1.5)
    report("conflict", "app.Tally", 0)
    for period in "1h", "7d":
        found = history(period=period)
        assert list(found) == ["order:{pk}", HOSTILE, "app.Tally", "calm", "Calm"]
        keys = "waits", "waited", "longest", "timeouts", "losses", "deadlocks"
        assert [found["order:{pk}"][key] for key in keys] == [3, 6, 3, 2, 0, 1]
        assert [found[HOSTILE][key] for key in keys] == [0, 0, 0, 0, 1, 0]
        assert found["order:{pk}"]["holder"] == vars(
            Holder("order:1", "web", 7, "job", "slow.py:1", None, 2, True)
        )
        rows = found["app.Tally"]
        assert (rows["waits"], rows["row_waits"], rows["conflicts"]) == (1, 1, 1)
    report("wait", "order:{pk}", 9, "order:5", site="slowest.py:1")
    report("loss", "order:{pk}", 99, "order:6", site="kept-nobody-waiting.py:1")
    assert history()["order:{pk}"]["holder"]["site"] == "slowest.py:1"
    assert list(history("order:*")) == list(history("order:7")) == ["order:{pk}"]
    text, code = command("distlock_status", history="1h")
    assert (text.replace("\n", "").isprintable(), code) == (True, 0)
    assert (
        text.index("order:{pk}") < text.index("slowest.py:1 job") < text.index("calm")
    )


def test_a_period_covers_only_its_own_incidents_and_old_rows_go(database):
    for ago, template in (30, "now"), (2 * HOUR, "today"), (WEEK - HOUR, "this week"):
        happened(ago, template, timeouts=1)
    happened(30, "only just made")
    assert [sorted(history(period=p)) for p in ("10s", "1h", " 3H", "7d", "30d")] == [
        [],
        ["now"],
        ["now", "today"],
        *2 * [["now", "this week", "today"]],
    ]
    rows = count_rows()
    happened(WEEK + HOUR, "last week", timeouts=1)
    assert count_rows() == rows == 7


def test_a_long_wait_is_counted_in_each_interval_that_it_ran_through(database):
    ended = time()
    report("row_wait", "app.Tally", 3 * HOUR)
    for period in "6h", "7d":
        entry = history(period=period)["app.Tally"]
        assert (entry["waits"], entry["longest"]) == (1, 3 * HOUR)
        assert entry["waited"] == pytest.approx(3 * HOUR)
        first = datetime.fromisoformat(entry["first"]).timestamp()
        assert first == pytest.approx(ended - 3 * HOUR, abs=5)
    assert history(period="1h")["app.Tally"]["waited"] == pytest.approx(HOUR, abs=65)
    (trouble,) = gather(history=6 * HOUR).history.troubles
    assert len(trouble.bars) in (30, 31)
    assert max(bar.waited for bar in trouble.bars.values()) == pytest.approx(360)


@pytest.mark.django_db
def test_splitting_a_wait_keeps_its_seconds_and_its_counts():
    @given(st.floats(1e9, 2e9), st.floats(0, 500))
    def check(first, waited):
        whole = Totals(1, waited, waited, timeouts=1, first=first, last=first + waited)
        total = Totals()
        for part in whole.split(60):
            assert 0 <= part.waited <= 60.001
            total.add(part)
        assert total.waited == pytest.approx(waited)
        assert replace(total, waited=waited) == whole

    check()


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("order:{id}", "order:7"),
        ("order:{order.id}:pdf", "order:7:pdf"),
        ("{tenant}/order-{id}", "acme/order-7"),
        ("order:*", "order:7"),
        ("shop.Order", "shop.Order:7"),
    ],
)
def test_a_name_finds_the_template_that_it_was_counted_under(template, name):
    happened(0, template, timeouts=1)
    happened(0, "invoice:{id}", timeouts=1)
    assert list(history(name)) == [template]
    for text in name, name.upper(), re.search("order.7", name, re.I)[0]:
        found = gather(history=HOUR, search=Search(text=text)).history.troubles
        assert [trouble.template for trouble in found] == [template]


@pytest.mark.slow
def test_the_history_that_version_0_2_stored_still_opens(database):
    old = "866c116"
    with released(STORES_HISTORY, old) as process:
        stored = process.result()
    for entry in stored:
        entry["holder"]["blocking"] = False
    assert [(entry["timeouts"], entry["forced"]) for entry in stored] == [(1, 1)]
    assert list(history("order:{pk}").values()) == stored
    # It named whoever a waiter saw first, so a holder that was timed counts for more.
    report("wait", "order:{pk}", 0.3, "order:8", site="slow.py:1")
    assert history()["order:{pk}"]["holder"]["site"] == "slow.py:1"


STORES_HISTORY = """
import io
from django.core.management import call_command
from django_distlock import LockTimeout, lock
from django_distlock.operations.recorder import current_recorder

held = lock("order:7", label="first").acquire()
try:
    lock("order:{pk}", timeout=0.2)(lambda pk: None)(7)
except LockTimeout:
    call_command("distlock_release", "order:7", "--noinput", stdout=io.StringIO())
current_recorder().flush(20)
out = io.StringIO()
call_command("distlock_status", "order:{pk}", history="1h", json=True, stdout=out)
say(json.loads(out.getvalue())["history"])
"""


@pytest.mark.django_db
def test_a_forced_release_counts_for_the_template_that_fits_its_name():
    for template in "order:{pk}", "order:{pk}:pdf":
        happened(0, template, timeouts=1)
    names = "order:7", "order:7:pdf", "order:8:pdf", "other"
    holders = [Holder(name, "web", 7, "", "a.py:1", None, 60) for name in names]
    ask_history(lambda tables: tables.add_releases("default", "ada", holders)).result()
    assert [(template, entry["forced"]) for template, entry in history().items()] == [
        ("order:{pk}:pdf", 2),
        ("order:{pk}", 1),
        ("other", 1),
    ]


@pytest.mark.stores("postgresql", "mysql")
def test_real_row_waits_and_conflicts_are_counted(database):
    first = Item.objects.create()
    stale = Item.objects.get()
    first.save()
    with pytest.raises(VersionConflict):
        stale.save()

    def wait_for_it():
        with Item.objects.locked(pk=first.pk):
            pass

    with Item.objects.locked(pk=first.pk):
        waiter = in_thread(wait_for_it)
        eventually(lambda: [b for b in gather().blockers if b.waited] or sleep(0.2))
        sleep(0.1)  # For a wait that is long enough to count.
    waiter.result(20)
    entry = history()["app.Item"]
    assert (entry["waits"], entry["row_waits"], entry["conflicts"]) == (1, 1, 1)


@pytest.mark.stores("postgresql")
def test_it_takes_no_place_in_the_applications_pool(store):
    pytest.importorskip("psycopg_pool")
    store.configure({"OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}})
    try:
        connection.ensure_connection()
        report("timeout", "a")
        assert history()["a"]["timeouts"] == 1
    finally:
        connection.close()
        connection.close_pool()


def test_processes_that_write_at_once_lose_nothing(database, spawn):
    def storm():
        for _ in range(5):
            for template in "abc":
                report("timeout", template)
            current_recorder().flush(20)

    together(spawn, [storm] * 3)
    assert [entry["timeouts"] for entry in history().values()] == [15] * 3


def test_a_storm_of_names_writes_few_rows_and_hides_no_template(database):
    for number in range(3000):
        report("timeout", f"order:{number}")
        if number % 1000 == 0:
            current_recorder().flush(20)
    report("wait", "cart:{pk}")
    report("wait", "nightly")
    found = history()
    assert sum(entry["timeouts"] for entry in found.values()) == 3000
    assert next(iter(found)) == "order:*"
    assert {"cart:{pk}", "nightly"} <= found.keys()
    # An interval of each length, or two if the test ran across a boundary.
    assert count_rows() <= 4 * 53


@pytest.mark.django_db
def test_any_names_are_counted_under_a_bounded_number():
    @given(st.integers().map(Random))
    def check(random):
        admitted = set()
        for _ in range(1000):
            name = "".join(random.choices("ab1:{}", k=random.randrange(9)))
            admitted.add(admit(("default", name), admitted))
        assert len(admitted) <= MAX_TEMPLATES + 1

    check()


@pytest.mark.django_db
def test_a_name_fits_the_template_that_made_it():
    @given(st.lists(st.text("ab:.*", max_size=3), min_size=2, max_size=4), st.text())
    def check(parts, value):
        assert fits(value.join(parts), "{pk}".join(parts))

    check()
    assert not any(fits(name, "a:{pk}:b") for name in ("a:b", "a:1:c", "b:1:b"))


def test_it_stays_out_of_the_callers_transaction(database):
    Tally.objects.create()
    with transaction.atomic(), CaptureQueriesContext(connection) as queries:
        tally = Tally.objects.get()
        report("timeout", "a")
        current_recorder().flush(20)
        assert count_rows()
        tally.save()  # On SQLite, a write in between would fail this one.
        transaction.set_rollback(True)
    assert len(queries) == 2
    assert history()["a"]["timeouts"] == 1


def test_an_uncontended_lock_starts_and_writes_nothing(database, monkeypatch):
    monkeypatch.setattr(recorder, "_recorders", {})
    with lock("a"):
        pass
    assert not writer_is_running()
    assert count_rows() == 0


@pytest.mark.stores("postgresql")
def test_it_writes_unasked_and_then_keeps_no_thread_or_connection(store, monkeypatch):
    monkeypatch.setattr(recorder, "_recorders", {})
    monkeypatch.setattr(background, "IDLE", 0.05)
    store.configure({"OPTIONS": {"application_name": "watched"}})
    for _ in range(2):
        report("timeout", "a")
    eventually(lambda: not writer_is_running())
    mine = "SELECT COUNT(*) FROM pg_stat_activity WHERE application_name = 'watched'"
    eventually(lambda: sql(mine) == [(1,)])
    assert sql("SELECT SUM(timeouts) FROM django_distlock_historyrow") == [(4,)]


@pytest.mark.stores("postgresql")
def test_what_a_server_refuses_is_written_later_and_once(store, caplog):
    sql("CREATE ROLE crowded LOGIN CONNECTION LIMIT 0 IN ROLE pg_write_all_data")
    sql("GRANT pg_read_all_data TO crowded")
    store.configure({"USER": "crowded"})
    with caplog.at_level("DEBUG", "django_distlock"):
        report("timeout", "a")
        current_recorder().flush(20)
    assert "History was not written" in caplog.text
    store.configure()
    report("timeout", "a")
    assert history()["a"]["timeouts"] == 2


@pytest.mark.stores("postgresql")
def test_only_the_latest_incidents_wait_for_a_server_that_is_down(store, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_QUEUED", 3)
    monkeypatch.setattr(recorder, "_recorders", {})
    with store.server.down():
        for template in "abcde":
            report("timeout", template)
        current_recorder().flush(20)
    eventually(count_rows)  # With no further incident to prompt it.
    assert sorted(history()) == ["c", "d", "e"]


@pytest.mark.stores("postgresql", "mysql")
def test_it_is_quiet_before_migrate(database, caplog):
    sql("ALTER TABLE django_distlock_historyrow RENAME TO django_distlock_hidden")
    try:
        report("timeout", "a")
        current_recorder().flush(20)
        text, code = command("distlock_status", "--history", "1h")
    finally:
        sql("ALTER TABLE django_distlock_hidden RENAME TO django_distlock_historyrow")
    assert not caplog.records
    assert ("Has migrate been run?" in text, code) == (True, 2)


def test_a_forked_child_writes_its_own_incidents_as_it_ends(database, spawn):
    def leave_one_unwritten(template):
        rows = count_rows()
        report("timeout", template)
        eventually(lambda: count_rows() > rows)
        report("timeout", template)  # The next write is seconds away.

    def parent():
        leave_one_unwritten("parent")
        fork = multiprocessing.get_context("fork")
        process = fork.Process(target=leave_one_unwritten, args=["child"])
        process.start()
        process.join()
        current_recorder().flush(20)
        return process.exitcode

    assert spawn(parent).result() == 0
    assert {t: e["timeouts"] for t, e in history().items()} == {"child": 2, "parent": 2}


@pytest.mark.django_db
@pytest.mark.parametrize("off", [False, " False ", "0", "off"])
def test_it_can_be_switched_off(settings, admin_client, off):
    settings.DISTLOCK_HISTORY = off
    report("timeout", "a")
    assert history() == {}
    assert "is off" in command("distlock_status", "--history", "1h")[0]
    assert "went badly" not in admin_client.get("/admin/django_distlock/lock/").text
    settings.DISTLOCK_HISTORY = True
    report("timeout", "a")
    assert list(history()) == ["a"]
    settings.DISTLOCK_HISTORY = "1h"
    with pytest.raises(ImproperlyConfigured, match="DISTLOCK_HISTORY"):
        install()


@pytest.mark.django_db
def test_a_typo_of_the_setting_is_pointed_out(settings):
    settings.DISTLOCK_HISTROY = False
    assert [message.id for message in check_spelling()] == ["distlock.W009"]


USERS_TESTS = """
from django.contrib.auth.models import User
from django.test import SimpleTestCase, TestCase
from django_distlock import LockTimeout, lock
from django_distlock.operations.recorder import current_recorder
from tests.support.history import history
from tests.support.servers import eventually

def time_out(test):
    with lock("in a test").acquire(), test.assertRaises(LockTimeout):
        lock("in a test", timeout=0).acquire()

def leave_one_unwritten(test):
    time_out(test)
    eventually(lambda: not current_recorder().queue)
    time_out(test)  # The next write is seconds away, after the tests have ended.

class WithDatabase(TestCase):
    def test_it(self):
        with self.assertNumQueries(1):
            User.objects.count()
            time_out(self)
        self.assertIn("in a test", history())
        self.client.force_login(User.objects.create_superuser("admin"))
        page = self.client.get("/admin/django_distlock/lock/")
        self.assertContains(page, "in a test")
        leave_one_unwritten(self)

class Without(SimpleTestCase):
    def test_it(self):
        leave_one_unwritten(self)
"""


@pytest.mark.slow
def test_a_users_tests_leave_nothing_in_the_real_database(store, database, tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    (tmp_path / "mine.py").write_text(
        "from tests.settings import *\n"
        f"DATABASES = {{'default': {store.database!r}}}\n"
        f"DATABASES['forbidden'] = {store.database!r}\n"
        "DISTLOCK = {'default': {'BACKEND': "
        "'django_distlock.backends.locmem.LocMemBackend'}}\n"
    )
    paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
    for label in "test_mine.WithDatabase", "test_mine.Without":
        subprocess.run(
            [sys.executable, "-m", "django", "test", label, "--settings=mine"],
            env=os.environ | {"PYTHONPATH": paths},
            check=True,
        )
    assert history() == {}
