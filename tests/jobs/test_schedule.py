import inspect
import random
from datetime import datetime, timedelta, timezone
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from asgiref.sync import async_to_sync
from hypothesis import example, given
from hypothesis import strategies as st

from django_distlock import once, testing
from django_distlock.jobs.schedule import next_due
from django_distlock.models.tables import Job

pytestmark = pytest.mark.django_db

HOUR, START = 3600, 1_800_000_000


@pytest.fixture
def runs(set_clock):
    """Call a job at each of some moments, and return which of the calls ran it."""

    def runs(moments, **schedule):
        job = once("job", **schedule)(lambda: True)
        return [set_clock(moment) or bool(job()) for moment in moments]

    return runs


def test_a_run_up_to_half_a_period_late_does_not_cost_the_next(runs):
    @given(st.lists(st.one_of(st.none(), st.floats(0, 0.5)), max_size=8))
    @example([0.25, 0, 0])
    @example([0.5, 0.5, 0])
    @example([None, None, 0.4, 0])
    def check(delays):
        Job.objects.all().delete()
        hours = [n + d for n, d in enumerate([0, *delays]) if d is not None]
        assert all(runs([START + hour * HOUR for hour in hours], per="1h"))

    check()


def test_hosts_a_tenth_apart_get_one_run_whichever_minute_the_first_run_had(runs):
    spreads = st.lists(st.floats(0, 0.099), min_size=1, max_size=3).map(sorted)

    @given(st.floats(0, 1), st.lists(spreads, min_size=3, max_size=6))
    def check(first, periods):
        Job.objects.all().delete()
        runs([START - (1 + first) * HOUR], per="1h")
        counts = [
            sum(runs([START + (n + offset) * HOUR for offset in offsets], per="1h"))
            for n, offsets in enumerate(periods)
        ]
        assert set(counts[1:]) == {1}

    check()


@pytest.mark.parametrize("schedule", [{"per": "1h"}, {"cron": "0 * * * *"}])
def test_a_run_while_the_clock_was_a_year_ahead_does_not_stop_the_job(runs, schedule):
    moments = [START + hours * HOUR for hours in (0, 365 * 24, 1, 1.1, 2)]
    assert runs(moments, **schedule) == [True, True, True, False, True]


@pytest.mark.parametrize("schedule", [{"per": "1h"}, {"cron": "0 * * * *"}])
def test_a_small_step_back_of_the_clock_makes_no_second_run(runs, schedule):
    moments = [START, START - 120, START + 1, START + HOUR]
    assert runs(moments, **schedule) == [True, False, False, True]


def test_a_monthly_job_has_every_month(runs):
    firsts = [f"{y}-{m:02}-01 03:00+00:00" for y in (2027, 2028) for m in range(1, 13)]
    twice = [moment for moment in firsts for _ in "12"]
    assert runs(twice, cron="0 3 1 * *", tz="UTC") == [True, False] * 24


def test_each_tick_has_one_run_by_the_first_call_for_it(runs):
    calls = {
        "01 12:00:00": False,  # A job's very first call, out of hours.
        "02 02:59:29": False,
        "02 02:59:31": True,
        "02 03:00:01": False,
        "03 15:00:00": True,
        "04 03:00:00": True,
        "09 04:00:00": True,  # For five ticks.
        "09 04:00:01": False,
    }
    moments = [f"2027-01-{call}+00:00" for call in calls]
    assert runs(moments, cron="0 3 * * *", tz="UTC") == list(calls.values())
    testing.next_period()
    assert runs(moments[-1:], cron="0 3 * * *", tz="UTC") == [True]


@pytest.mark.parametrize(
    ("day", "cron", "expected"),
    [
        ("03-28", "30 2 * * *", ["03:00+0200"]),  # That night has no 2:30.
        ("10-31", "30 2 * * *", ["02:30+0200"]),  # That night has two.
        ("03-28", "0 * * * *", ["01:00+0100", "03:00+0200", "04:00+0200"]),
        ("10-31", "0 * * * *", ["02:00+0200", "02:00+0100", "03:00+0100"]),
    ],
)
@pytest.mark.parametrize("by_setting", [True, False])
def test_both_changes_of_daylight_saving(
    runs, settings, day, cron, expected, by_setting
):
    settings.TIME_ZONE = "Europe/Paris" if by_setting else "Asia/Tokyo"
    start = datetime.fromisoformat(f"2027-{day} 00:00+00:00") - timedelta(minutes=10)
    moments = [start + timedelta(minutes=10 * n) for n in range(17)]
    tz = None if by_setting else "Europe/Paris"
    ran = runs([moment.timestamp() for moment in moments], cron=cron, tz=tz)
    ran[0] = False  # The first call only starts the record.
    local = [f"{m.astimezone(ZoneInfo('Europe/Paris')):%H:%M%z}" for m in moments]
    assert [at for at, yes in zip(local, ran, strict=True) if yes] == expected


def test_a_run_in_the_repeated_hour_does_not_bring_its_tick_back(runs):
    moments = [f"2027-10-31 {time}+01:00" for time in ("02:10", "02:20", "02:40")]
    assert runs(moments, cron="30 2 * * *", tz="Europe/Paris") == [True, False, False]


def test_a_job_that_moves_from_per_to_cron_keeps_its_last_run(runs):
    assert runs([START - 600, START + HOUR - 5], per="1h") == [True, True]
    assert runs([START + HOUR, START + 2 * HOUR], cron="0 * * * *") == [False, True]


@pytest.mark.parametrize("cron", ["  0  0 * *\t* ", "@Daily", "0 0 * * sun-sat"])
@pytest.mark.parametrize("tz", [timezone.utc, " utc"])
def test_expressions_as_people_type_them(runs, cron, tz):
    moments = [f"2027-01-{day}+00:00" for day in ("01 00:10", "01 23:00", "02 00:00")]
    assert runs(moments, cron=cron, tz=tz) == [True, False, True]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({}, "how often"),
        ({"per": 1, "cron": "* * * * *"}, "not both"),
        ({"per": 1, "tz": "UTC"}, "needs cron"),
        ({"cron": "61 * * * *"}, "minute"),
        ({"cron": "0 3 * * * *"}, "five fields"),
        ({"cron": "0 3 * *"}, "five fields"),
        ({"per": 1, "pass_tick": True}, "must take tick"),
        ({"cron": "0 0 30 2 *"}, "cannot be used"),
        ({"cron": "* * * * *", "tz": "Mars/Olympus"}, "Mars"),
    ],
)
def test_a_bad_schedule_is_refused_at_once(schedule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        once("job", **schedule)(lambda: None)


MONTHLY = {"cron": "0 3 1 * *", "tz": "UTC"}


def utc(*moments):
    return [f"2027-{moment}+00:00" for moment in moments]


@pytest.mark.parametrize("retry_failed", [False, True])
@pytest.mark.parametrize(
    ("first", "ran"),
    [
        ("01-17 11:00:00", False),
        ("01-01 04:00:01", False),
        ("01-01 04:00:00", True),
        ("01-01 02:59:30", True),
    ],
)
def test_a_new_cron_job_runs_only_near_a_tick_and_serves_the_next_however_late(
    runs, first, ran, retry_failed
):
    moments = utc(first, first, "01-31 03:00:00", "02-20 12:00:00")
    found = runs(moments, **MONTHLY, retry_failed=retry_failed)
    assert found == [ran, False, False, True]


def test_a_first_call_that_is_a_second_too_early_leaves_the_tick_to_a_later_one(runs):
    assert runs(utc("01-01 02:59:29", "01-09 00:00"), **MONTHLY) == [False, True]


@pytest.mark.parametrize("change", [{"cron": "0 4 1 * *"}, {"tz": "America/Lima"}])
def test_a_changed_schedule_makes_no_run_for_a_month_that_was_served(runs, change):
    assert runs(utc("01-01 03:00"), **MONTHLY) == [True]
    assert runs(utc("01-17 11:00", "02-03 00:00"), **MONTHLY | change) == [False, True]


@pytest.mark.parametrize("served", ["01-01 02:59:40", "01-01 03:20"])
def test_a_changed_expression_does_not_serve_a_tick_again(runs, served):
    assert runs(utc(served), **MONTHLY) == [True]
    assert runs(utc("01-01 03:30"), cron="0 3 * * *", tz="UTC") == [False]


def test_a_failure_is_not_retried_out_of_hours_under_another_expression(runs):
    runs(utc("01-01 03:00"), **MONTHLY)
    Job.objects.update(outcome=Job.FAILED)
    moments = utc("01-17 11:00", "01-17 12:00")
    assert not any(runs(moments, cron="0 4 1 * *", retry_failed=True))


@pytest.mark.parametrize("day", [25, 40])
def test_a_shortened_period_counts_from_the_last_run(runs, day):
    last = START + day * 24 * HOUR
    assert runs([START, last], per="30d") == [True, True]
    moments = [last + 600, last + HOUR, last + 2 * HOUR]
    assert runs(moments, per="1h") == [False, True, True]


def test_a_job_that_moves_from_cron_to_per_keeps_its_last_run(runs):
    assert runs(utc("01-17 11:00"), **MONTHLY) == [False]
    assert runs(utc("01-17 11:01"), per="1d") == [True]
    assert runs(utc("01-17 12:00", "02-01 03:00"), **MONTHLY) == [False, True]
    assert runs(utc("02-01 12:00", "02-02 03:00"), per="1d") == [False, True]


@pytest.mark.parametrize(
    ("weekdays", "expected"),
    [
        ("sat-sun", "Sat Sun"),
        ("MON-SUN", "Mon Tue Wed Thu Fri Sat Sun"),
        ("wed,5-0", "Wed Fri Sat Sun"),
        ("sun-sun", "Sun"),
        ("0-0", "Sun"),
        ("Sun-Tue", "Mon Tue Sun"),
    ],
)
def test_a_range_of_weekdays_may_end_on_sunday(runs, weekdays, expected):
    week = [datetime(2027, 1, day, 9, tzinfo=timezone.utc) for day in range(4, 11)]
    ran = runs([day.timestamp() for day in week], cron=f"0 9 * * {weekdays}", tz="UTC")
    assert [
        f"{d:%a}" for d, yes in zip(week, ran, strict=True) if yes
    ] == expected.split()


@pytest.mark.parametrize("use_tz", [True, False])
def test_an_early_call_and_its_retry_are_told_their_tick(set_clock, settings, use_tz):
    @once("bill", cron="@monthly", tz="Europe/Paris", pass_tick=True, retry_failed=True)
    async def bill(fails, tick):
        ticks.append(tick.isoformat())
        assert not fails

    settings.USE_TZ, ticks = use_tz, []
    set_clock("2027-01-31 23:59:40+01:00")
    with pytest.raises(AssertionError):
        async_to_sync(bill)(True)
    for moment in "02-09", "06-20":
        set_clock(f"2027-{moment} 12:00+01:00")
        async_to_sync(bill)(False)
    assert ticks == [*["2027-02-01T00:00:00+01:00"] * 2, "2027-06-01T00:00:00+02:00"]
    assert list(inspect.signature(bill).parameters) == ["fails"]


def test_the_tick_of_a_period_is_its_start(set_clock):
    job = once("job", per="1h", pass_tick=True)(lambda tick: tick.timestamp())
    ticks = [set_clock(START + hours * HOUR) or job() for hours in (0, 0.9, 2.3)]
    assert ticks == [START, START + HOUR, START + 2 * HOUR]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"per": "1h"}, "01-17 12:00"),
        (MONTHLY, "02-01 03:00"),
        (MONTHLY | {"tz": timezone(timedelta(hours=2))}, "02-01 01:00"),
    ],
)
def test_a_row_tells_when_its_job_is_next_due(runs, schedule, expected):
    runs(utc("01-17 11:00"), **schedule)
    due = datetime.fromisoformat(*utc(expected))
    assert next_due(Job.objects.get()) == due.timestamp() * 1e6
    assert next_due(Job(started=1)) is None
    assert next_due(Job(started=1, cron="0 3 * * * * UTC")) is None


def test_a_test_can_move_the_clock_on():
    jobs = [once("a", per="1d")(lambda: 1), once("b", cron="@daily")(lambda: 1)]
    for job in jobs:
        job()
    with testing.advance("25h"):
        assert [job() for job in jobs * 2] == [1, 1, None, None]


#: Each expression, and which hours of the wall clock it means.
EXPRESSIONS = {
    "0 3 * * *": lambda at: at.hour == 3,
    "0 4 * * *": lambda at: at.hour == 4,
    "0 3,4 * * *": lambda at: at.hour in (3, 4),
    "0 3 * * mon-sun": lambda at: at.hour == 3,
    "0 9 * * sat-sun": lambda at: at.hour == 9 and at.weekday() >= 5,
    "0 0 1 * *": lambda at: (at.day, at.hour) == (1, 0),
    "0 6,18 * * mon": lambda at: at.hour in (6, 18) and at.weekday() == 0,
}


def a_year_of_calls(chance):
    """Yield each call's time, its expression, and the ticks of that expression.

    Three hosts call at each tick by their own clocks, unless they are down or late.
    Each calls on starting up too, and a deploy may change the expression.
    """
    start = datetime(2027, 1, 1, tzinfo=timezone.utc).timestamp()
    hours = range(int(start) - 40 * 24 * HOUR, int(start) + 367 * 24 * HOUR, HOUR)
    wall = {at: datetime.fromtimestamp(at, ZoneInfo("Europe/Paris")) for at in hours}
    ticks = {
        c: [at for at in hours if fits(wall[at])] for c, fits in EXPRESSIONS.items()
    }
    deploys = [start + chance.uniform(0, 365 * 24 * HOUR) for _ in range(40)]
    # Others come just after a tick, which the next expression may have too.
    nights = chance.sample(ticks["0 3 * * *"][40:-2], 40)
    deploys += [night + chance.uniform(0, 2 * HOUR) for night in nights]
    cron = "0 0 1 * *"
    for begin, end in pairwise(sorted(deploys)):
        skews = [chance.uniform(-29, 300) for _ in range(3)]
        calls = [begin + chance.uniform(0, 60) for _ in skews]
        for tick in ticks[cron]:
            for skew in skews:
                delay = chance.choice([0] * 8 + [chance.uniform(0, 5 * HOUR)])
                if chance.random() < 0.7:
                    calls.append(tick + skew + delay)
        for call in sorted(call for call in calls if begin <= call < end):
            yield call, cron, ticks[cron]
        cron = chance.choice([cron, *EXPRESSIONS])


def test_a_year_on_three_hosts_with_skewed_clocks_and_deploys(set_clock, scale):
    for seed in range(scale(3, 100)):
        Job.objects.all().delete()
        served, last_run, in_force, since = [], 0, None, 0
        for now, cron, ticks in a_year_of_calls(random.Random(seed)):
            latest = max(tick for tick in ticks if tick <= now + 30)
            if cron == in_force:
                due = latest > since + 30
            else:
                due = now - latest <= HOUR and last_run + 30 < latest
            job = once("job", cron=cron, tz="Europe/Paris", pass_tick=True)
            set_clock(now)
            assert job(lambda tick: tick.timestamp())() == (latest if due else None)
            if due:
                served.append(latest)
                last_run = now
            in_force, since = cron, now
        assert served == sorted(set(served))
        assert len(served) > 60
