"""Bad arguments and settings, and good ones as people type them."""

import asyncio
import enum
import gc
import pickle
import sys
import uuid
from datetime import timedelta

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.utils.duration import duration_iso_string, duration_string
from hypothesis import given
from hypothesis import strategies as st

import django_distlock
from django_distlock import LockTimeout, atomic_lock, held_locks, lock
from django_distlock.conf import read_config
from django_distlock.utils.clock import to_seconds
from tests.app.models import Tally

REDIS = "django_distlock.backends.redis.RedisBackend"


@pytest.mark.parametrize(
    ("names", "options", "error", "says"),
    [
        ((), {}, TypeError, "name"),
        (("",), {}, ValueError, "1 to 1000"),
        (("x" * 1001,), {}, ValueError, "1 to 1000"),
        ((7,), {}, TypeError, "not int"),
        ((["a", "b"],), {}, TypeError, "not list"),
        ((print,), {}, TypeError, "with a name"),
        (tuple(map(str, range(1001))), {}, ValueError, "At most 1000"),
        ("a", {"timeout": -1}, ValueError, "timeout"),
        ("a", {"timeout": float("nan")}, ValueError, "timeout"),
        ("a", {"timeout": True}, TypeError, "timeout"),
        ("a", {"timeout": "soon"}, ValueError, "timeout"),
        ("a", {"limit": 0}, ValueError, "limit"),
        ("a", {"limit": 1001}, ValueError, "limit"),
        ("a", {"limit": 1.5}, TypeError, "limit"),
        ("a", {"limit": True}, TypeError, "limit"),
        ("a", {"limit": 2, "shared": True}, ValueError, "not both"),
        ("a", {"shared": "False"}, TypeError, "shared"),
        ("a", {"max_hold": 0}, ValueError, "max_hold"),
        ("a", {"on_lost": "callback"}, TypeError, "on_lost"),
        ("a", {"label": "x" * 1001}, ValueError, "label"),
        ("a", {"backend": None}, TypeError, "backend"),
    ],
)
@pytest.mark.parametrize("kind", [lock, atomic_lock])
def test_a_bad_argument_is_refused_at_once(kind, names, options, error, says):
    with pytest.raises(error, match=says):
        kind(*names, **options)


def test_an_unknown_alias_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'redis'.*\['default'\]"):
        lock("a", backend="redis").acquire()
    with pytest.raises(ValueError, match="DATABASES"):
        atomic_lock("a", using="other")


@pytest.mark.parametrize(
    "written",
    [
        90,
        90.0,
        "90",
        " 90.0 ",
        "90s",
        "1m30s",
        "1.5 M",
        "90000ms",
        timedelta(seconds=90),
    ],
)
def test_durations_as_people_write_them(written):
    assert to_seconds(written, "x") == 90


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99))
def test_units_add_up(days, hours, seconds):
    expected = timedelta(days=days, hours=hours, seconds=seconds).total_seconds()
    assert to_seconds(f"{days}d{hours}h{seconds}s", "x") == expected


def test_settings_as_people_type_them(settings):
    settings.DISTLOCK = {"Default ": {"timeout ": "2.5", "Lease": timedelta(minutes=1)}}
    config = read_config("default")
    assert (config.timeout, config.lease) == (2.5, 60)


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ("redis://", "dict of aliases"),
        ({"BACKEND": REDIS}, "must be a dict"),
        ({"default": {"TIMOUT": 1}}, "TIMOUT"),
        ({"default": {"TIMEOUT": "long"}}, "TIMEOUT"),
        ({"default": {"LEASE": 0}}, "LEASE"),
        ({"default": {"LEASE": None}}, "LEASE"),
        ({"default": {"KEY_PREFIX": 1}}, "KEY_PREFIX"),
        ({"default": {"BACKEND": "no.such.Backend"}}, "cannot import.*full path"),
        ({"default": {"BACKEND": "json.JSONDecoder"}}, "not a lock backend"),
        ({"default": {"LOCATION": "redis://:hunter2@x"}}, "set BACKEND too"),
        (
            {"default": {"BACKEND": "django_distlock.backends.mysql.MySQLBackend"}},
            "sqlite",
        ),
    ],
)
def test_a_bad_setting_is_an_error_and_a_check(settings, setting, says):
    settings.DISTLOCK = setting
    with pytest.raises(ImproperlyConfigured, match=says) as caught:
        held_locks()
    assert "hunter2" not in str(caught.value)
    (message,) = checks.run_checks(tags=["distlock"])
    assert (message.id, message.msg) == ("distlock.E001", str(caught.value))


@pytest.mark.parametrize(
    ("name", "value", "ids"),
    [
        ("DISTLOCK", {"defualt": {}}, ["distlock.W009"]),
        ("DISTLOCK", {"default": {}, "default2": {}}, []),
        ("DISTLOCK", {"cache": {}}, []),
        ("DIST_LOCK", {}, ["distlock.W009"]),
        ("DISTLOCK_STRATEGY", {}, ["distlock.W009"]),
    ],
)
def test_a_typo_that_would_go_unnoticed_is_flagged(settings, name, value, ids):
    setattr(settings, name, value)
    assert [message.id for message in checks.run_checks(tags=["distlock"])] == ids


def test_a_database_with_no_fence_is_flagged(monkeypatch):
    monkeypatch.setattr(connections["default"], "vendor", "oracle")
    assert [m.id for m in checks.run_checks(tags=["distlock"])] == ["distlock.W010"]


def test_a_missing_client_names_its_extra_and_disturbs_no_other(settings, monkeypatch):
    for module in [m for m in sys.modules if m.startswith(REDIS.rpartition(".")[0])]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, "hiredis", None)
    settings.DISTLOCK = {"cache": {"BACKEND": REDIS, "LOCATION": "redis://127.0.0.1:1"}}
    with pytest.raises(ImproperlyConfigured, match=r"django-distlock\[redis\]"):
        lock("a", backend="cache").acquire()
    assert [m.id for m in checks.run_checks(tags=["distlock"])] == ["distlock.W001"]
    lock("a").acquire().release()


def test_errors_pickle_with_their_facts():
    with lock("a", label="first").acquire(), pytest.raises(LockTimeout) as caught:
        lock("a", timeout=0).acquire()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.name, copy.backend) == (str(caught.value), "a", "default")
    assert copy.holders[0].label == "first"
    for name in django_distlock.__all__:
        kind = getattr(django_distlock, name)
        if isinstance(kind, type) and issubclass(kind, Exception):
            assert str(pickle.loads(pickle.dumps(kind("why")))) == "why"


class Colour(str, enum.Enum):
    RED = "red"


def names_held():
    return [record.name for record in held_locks()]


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (7, "x:7"),
        ("{oops}", "x:{oops}"),
        (uuid.UUID(int=1), "x:00000000-0000-0000-0000-000000000001"),
        (Tally(pk=3), "x:3"),
    ],
)
def test_a_decorator_fills_its_name_from_the_call(value, name):
    assert lock("x:{value}")(lambda value: names_held())(value) == [name]


def test_defaults_attributes_and_keywords_fill_too():
    @lock("{tally.pk}:{kind}", "{extra}")
    def work(tally, kind="usual", **rest):
        return names_held()

    assert work(Tally(pk=1), extra="z") == ["1:usual", "z"]


@pytest.mark.parametrize("value", [None, object(), {1, 2}, Tally(), (1, None), print])
def test_a_placeholder_with_no_stable_text_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="{value}"):
        lock("x:{value}")(lambda value: pytest.fail("it ran"))(value)


def test_only_a_decorator_fills_names_and_an_enum_is_its_value():
    with lock("{plain}", Colour.RED):
        assert names_held() == ["red", "{plain}"]


def test_what_cannot_be_decorated_is_refused_when_it_is_defined():
    async def coroutine():
        pass

    with pytest.raises(ValueError, match="{typo}"):
        lock("{typo}")(lambda value: None)
    with pytest.raises(TypeError, match="generator"):
        lock("a")(lambda: (yield))
    with pytest.raises(TypeError, match="async"):
        atomic_lock("a")(coroutine)


@given(st.timedeltas(timedelta(0), timedelta(days=999)))
def test_djangos_and_pythons_own_text_for_a_duration(length):
    for text in duration_string(length), duration_iso_string(length), str(length):
        assert to_seconds(text, "x") == length.total_seconds()


def test_a_space_between_digits_is_not_dropped():
    assert to_seconds("1 00:00:00", "x") == 86_400
    assert to_seconds("1 h  30 m", "x") == 5400
    with pytest.raises(ValueError, match="must be like"):
        to_seconds("1 30", "x")


def test_a_project_that_has_not_installed_the_app_is_told(settings):
    settings.DISTLOCK = {}
    settings.INSTALLED_APPS = ["django.contrib.contenttypes"]
    with pytest.raises(ImproperlyConfigured, match="INSTALLED_APPS"), lock("a"):
        pytest.fail("the body started")


def test_atomic_lock_says_what_to_use_in_async_code():
    async def main():
        async with atomic_lock("a"):
            pass

    with pytest.raises(TypeError, match="sync_to_async"):
        asyncio.run(main())


def test_a_handle_shows_only_its_public_names():
    with lock("a") as held:
        assert {name for name in dir(held) if name[0] != "_"} == {
            *("names", "lost", "check", "token", "tokens", "atoken", "unguarded"),
            *("release", "arelease"),
        }


def files_of_a_free_lock():
    files = set()
    lock("a")(lambda: None)()
    gc.disable()  # Finalizers would count too.
    sys.setprofile(lambda frame, event, arg: files.add(frame.f_code.co_filename))
    with lock("a"):
        pass
    sys.setprofile(None)
    return {name.partition("django_distlock/")[2] for name in files} - {""}


@pytest.mark.stores("redis", "postgresql")
def test_a_free_lock_passes_through_few_files(store, spawn):
    # In a process of its own, where no other thread has a transaction open.
    files = spawn(files_of_a_free_lock).result()
    assert len(files) <= {"redis": 15, "postgresql": 19}[store.name], " ".join(files)
