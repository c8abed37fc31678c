import os
import signal
import threading
import time
from contextlib import suppress
from datetime import date, datetime, timezone
from decimal import Decimal
from enum import Enum
from functools import partial
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.db import DatabaseError, connection, transaction
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st

from django_distlock import (
    KeyReused,
    LockTimeout,
    exactly_once,
    held_locks,
    lock,
    once,
    testing,
)
from django_distlock.models.tables import StoredResponse
from tests.app.models import Tally
from tests.support.locks import await_waiters, in_thread, together
from tests.support.proxy import Proxy

in_memory = pytest.mark.django_db


def refunds(then=lambda: None, **options):
    @exactly_once("refund:{pk}", **options)
    def refund(pk, amount=5, **more):
        made = Tally.objects.create()
        then()
        return made.pk, amount

    return refund


def test_a_repeat_gets_just_what_the_first_call_got(database):
    refund, amount = refunds(), {"sum": Decimal("1.50"), 1: date(2027, 1, 2)}
    first = refund("é\0", amount)
    assert first[1] == {"sum": "1.50", "1": "2027-01-02"}
    assert refund(amount=dict(reversed(amount.items())), pk="é\0") == first
    with pytest.raises(KeyReused) as caught:
        refund("é\0", 6)
    assert caught.value.key == "refund:é\0"
    assert refund(2) == refund(2, 5) != first
    assert Tally.objects.count() == 2


@in_memory
def test_any_json_is_stored_and_a_falsy_result_counts():
    leaves = st.none() | st.booleans() | st.integers() | st.text()
    runs = []

    @given(st.recursive(leaves, lambda s: st.lists(s) | st.dictionaries(st.text(), s)))
    def check(value):
        StoredResponse.objects.all().delete()
        runs.clear()
        echo = exactly_once("echo")(lambda value: runs.append(1) or value)
        assert [echo(value), echo(value), runs] == [value, value, [1]]

    check()


@in_memory
def test_an_exception_or_a_rollback_stores_nothing():
    with pytest.raises(ZeroDivisionError):
        refunds(lambda: 1 / 0)(1)
    with transaction.atomic():
        refunds()(1, 6)
        transaction.set_rollback(True)
    assert not Tally.objects.exists()
    assert refunds()(1, 7)[1] == 7


@in_memory
def test_what_is_not_json_is_refused_and_leaves_nothing():
    with pytest.raises(TypeError, match="Argument 'amount'"):
        refunds(pytest.fail)(1, object())
    with pytest.raises(TypeError, match="The result of 'a'"):
        exactly_once("a")(lambda: Tally.objects.create())()
    assert not Tally.objects.exists()


@in_memory
def test_a_method_needs_no_json_for_its_instance():
    class Service:
        @exactly_once("call:{id}")
        def handle(self, id):
            return Tally.objects.create().pk

    assert Service().handle(1) == Service().handle(1)


def test_it_is_sync_only():
    async def task():
        pass

    with pytest.raises(TypeError, match="async"):
        exactly_once("a")(task)


@in_memory
@pytest.mark.parametrize(("options", "days"), [({}, 30), ({"ttl": "2d"}, 2)])
def test_a_result_lasts_for_its_ttl_or_for_good(set_clock, options, days):
    for seconds, count in (0, 2), (days * 86400 - 1, 2), (days * 86400 + 1, 3):
        set_clock(1e9 + seconds)
        refunds(**options)(1), refunds(ttl=None)(2)
        assert Tally.objects.count() == count


def test_a_repeat_in_flight_waits_for_the_result(database):
    def repeat():
        with pytest.raises(LockTimeout):
            in_thread(refunds(timeout=0), 1).result(30)
        waiting.append(in_thread(refunds(), 1))
        await_waiters("refund:1")

    waiting = []
    assert refunds(repeat)(1) == waiting[0].result(30)
    assert Tally.objects.count() == 1


@pytest.mark.stores("postgresql", "mysql")
@pytest.mark.parametrize("tenant", [None, "a"])
def test_with_no_lock_between_them_one_of_two_commits(database, settings, tenant):
    def insert_together(execute, sql, *args):
        if sql.startswith("INSERT") and StoredResponse._meta.db_table in sql:
            both.wait(30)
        return execute(sql, *args)

    def call(backend):
        with connection.execute_wrapper(insert_together):
            return refunds(backend=backend)(1)

    locmem = "django_distlock.backends.locmem.LocMemBackend"
    settings.DISTLOCK = {"other": {"BACKEND": locmem, "KEY_PREFIX": "other"}}
    # A tenant's result is inserted after the work, and any other before it.
    settings.DISTLOCK_TENANT = tenant and (lambda: tenant)
    both = threading.Barrier(2)
    calls = [in_thread(call, backend) for backend in ("default", "other")]
    assert calls[0].result(30) == calls[1].result(30)
    assert Tally.objects.count() == 1


@pytest.mark.parametrize("raw", [False, True])
def test_a_task_that_swallows_a_fatal_error_does_not_pass_for_done(database, raw):
    @exactly_once("task")
    def task():
        made = Tally.objects.create()
        with suppress(DatabaseError):
            if raw and database == "postgresql":
                connection.cursor().execute("SELECT 1 / 0")
            Tally.objects.create(pk=made.pk)

    with pytest.raises(DatabaseError):
        task()
    assert not StoredResponse.objects.exists()


@in_memory
def test_the_ttl_counts_from_the_end_of_a_long_task(set_clock):
    @exactly_once("task", ttl=1)
    def task():
        Tally.objects.create()
        time.sleep(0.01)
        set_clock(1e9 + 5)

    set_clock(1e9)
    task(), task()
    assert Tally.objects.count() == 1


@pytest.mark.slow
def test_a_crash_leaves_neither_the_work_nor_a_result(store, database, spawn):
    store.configure(LEASE=1)
    crash = spawn(lambda: refunds(lambda: os.kill(os.getpid(), signal.SIGKILL))(1))
    with pytest.raises(EOFError):
        crash.result()
    results = together(spawn, [lambda: refunds()(1)] * 3)
    assert results == [[Tally.objects.get().pk, 5]] * 3


@pytest.mark.stores("postgresql")
def test_it_adds_at_most_two_statements(database):
    echo = exactly_once("task:{pk}")(lambda pk: pk or None)
    echo(-1)
    for pk, expected in (0, "INSERT"), (1, "INSERT UPDATE"), (1, "INSERT SELECT"):
        with CaptureQueriesContext(connection) as queries:
            echo(pk)
        verbs = [query["sql"].split()[0] for query in queries]
        assert verbs == ["BEGIN", *expected.split(), "COMMIT"]


@pytest.mark.stores("postgresql")
def test_it_adds_three_round_trips_to_the_functions_own_transaction(store, database):
    def round_trips(function):
        counts = []
        for pk in range(5):  # The least, since a first call and a purge cost more.
            before = proxy.requests
            function(pk)
            counts.append(proxy.requests - before)
        return min(counts)

    def work(pk):
        return Tally.objects.create().pk

    with Proxy(store.server.port) as proxy:
        store.configure({"PORT": proxy.port})
        alone = round_trips(transaction.atomic(work))
        assert alone < round_trips(exactly_once("task:{pk}")(work)) <= alone + 3


@pytest.mark.django_db
def test_a_default_that_comes_back_from_a_queue_as_json_is_the_same_argument():
    @exactly_once("task")
    def task(sizes=(1, 2), flag=1, clock=object()):  # noqa: B008
        return Tally.objects.create().pk

    assert task() == task([1, 2])
    with pytest.raises(KeyReused):
        task(flag=True)


NOON = datetime(2027, 1, 2, 12, tzinfo=timezone.utc)
Color = Enum("Color", {"RED": "red"}, type=str)
EQUAL = [
    (NOON, NOON.astimezone(ZoneInfo("Pacific/Auckland"))),
    (Decimal("10.5"), Decimal("10.50")),
    (Decimal("1E+2"), Decimal("100.00")),
    (Decimal("-0.0"), 0),
    (10, 10.0),
    (UUID(int=7), str(UUID(int=7))),
    (Color.RED, "red"),
    ((1, Decimal("1.50")), [1.0, Decimal("1.5")]),
    (Decimal("10.50"), "10.50"),  # As a queue hands it back.
]


@in_memory
@pytest.mark.parametrize("pair", EQUAL + [pair[::-1] for pair in EQUAL], ids=str)
def test_equal_arguments_are_one_call(pair):
    charge = exactly_once("charge:{value}")(
        lambda value, more: Tally.objects.create().pk
    )
    first, second = (charge(value, {"nested": [value]}) for value in pair)
    assert first == second


@in_memory
def test_numbers_have_one_name_exactly_if_they_are_equal():
    name = lock("{n}")(lambda n: held_locks()[0].name)
    numbers = st.decimals(-(10**40), 10**40, allow_nan=False, places=4)

    @given(numbers, numbers, st.integers(0, 9))
    def check(a, b, zeros):
        assert name(Decimal(f"{a:f}{'0' * zeros}")) == name(a)
        assert (name(a) == name(b)) == (a == b)

    check()


@in_memory
def test_a_day_in_a_name_is_the_projects_own(settings):
    settings.TIME_ZONE = "Pacific/Auckland"
    name = lock("{at:%d}")(lambda at: held_locks()[0].name)
    assert [name(at) for at in EQUAL[0]] == ["03", "03"]


def test_a_test_can_move_the_clock_past_a_ttl(database):
    first = refunds()(1)
    for days, same in ("29d", True), ("31d", False):
        with testing.advance(days):
            assert (refunds()(1) == first) == same


@in_memory
@pytest.mark.parametrize("zone", ["America/Chicago", "Pacific/Auckland"])
@pytest.mark.parametrize("hour", [2, 22])
@pytest.mark.parametrize("decorator", [exactly_once, partial(once, per="30d")])
def test_a_day_in_the_callers_zone_is_not_taken_for_the_projects(
    settings, zone, hour, decorator
):
    settings.TIME_ZONE = zone
    runs = []
    report = decorator("report:{at:%Y-%m-%d}")(lambda at: runs.append(at))
    days = [NOON.replace(day=day, hour=hour) for day in (2, 3, 4)]
    for at in days:
        report(at)
    assert runs == days
    for at in days:
        report(at.astimezone(ZoneInfo("Asia/Tokyo")))
    assert runs == days
