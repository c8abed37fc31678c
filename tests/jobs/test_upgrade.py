"""What the releases stored, made by their own code, still counts."""

import inspect
import textwrap

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from django_distlock import testing
from django_distlock.models.tables import Job
from tests.support.released import released

pytestmark = [pytest.mark.stores("postgresql"), pytest.mark.slow]

RELEASE_0_1, RELEASE_0_2 = "e3a1f7f", "866c116"


def calls(answer):
    """Return calls that any release can make, whose work returns ``answer``."""
    from datetime import datetime
    from decimal import Decimal

    from django.contrib.auth.models import User
    from django.http import HttpResponse
    from django.test import RequestFactory

    import django_distlock
    from django_distlock.decorators import idempotent

    def send(method):
        body = (
            b'--x\r\nContent-Disposition: form-data; name="scan"; filename="a"\r\n'
            b'\r\npage\r\n--x\r\nContent-Disposition: form-data; name="scan"\r\n'
            b"\r\ntext\r\n--x--\r\n"
        )
        kind, headers = "multipart/form-data; boundary=x", {"Idempotency-Key": "k"}
        request = RequestFactory().generic(method, "/?a=1", body, kind, headers=headers)
        request.user = User(pk=7)
        response = idempotent(lambda request: HttpResponse(answer))(request)
        return response.text if response.status_code == 200 else response.status_code

    def decorated(decorator, name, **options):
        guard = getattr(django_distlock, decorator)(name, **options)
        at = datetime.fromisoformat("2027-01-02 13:00+01:00")
        return guard(lambda at, amount: answer)(at, Decimal("10.50"))

    return {
        "post": lambda: send("POST"),
        "put": lambda: send("PUT"),
        "per": lambda: decorated("once", "job", per="1h"),
        "per, filled": lambda: decorated("once", "job:{at}:{amount}", per="1h"),
        "cron": lambda: decorated("once", "yearly", cron="@yearly"),
        "per, by day": lambda: decorated("once", "job:{at:%Y-%m-%d %H}", per="1h"),
        "task, by day": lambda: decorated("exactly_once", "task:{at:%Y-%m-%d %H}"),
        "task": lambda: decorated("exactly_once", "task"),
        "task, filled": lambda: decorated("exactly_once", "task:{at}:{amount}"),
    }


def store_by(release, names, prelude="", contexts=(None,)):
    script = f"""{inspect.getsource(calls)}\n{textwrap.dedent(prelude)}
for context in {contexts!r}:
    [calls(str(context or "old"))[name]() for name in {list(names)!r}]
say()
"""
    with released(script, release) as old:
        old.result()


def answers(names):
    return [calls("new")[name]() for name in names]


def test_release_0_1(database):
    names = "post", "put", "per", "per, filled"
    store_by(RELEASE_0_1, names)
    assert answers(names) == ["old", "old", None, None]
    with testing.advance("1h"):
        assert answers(names[2:] * 2) == ["new", "new", None, None]


def test_release_0_2(database):
    store_by(RELEASE_0_2, names := list(calls("")))
    assert answers(names) == ["old", "old", *[None] * 4, *["old"] * 3]
    with testing.advance("367d"):  # Its cron job is not new, and so may be late.
        assert answers(names) == ["new"] * 9
    assert Job.objects.count() == 6


#: A project whose router sends its own models to the database of the context.
ROUTED = """
    import threading
    from django.db import connections, router

    class ByContext:
        def db_for_write(self, model, **hints):
            on_main = threading.current_thread() is threading.main_thread()
            return context if on_main and model._meta.app_label == "app" else None

    connections.settings["other"] = connections.settings["default"]
    router.routers = [ByContext()]
"""


@pytest.mark.parametrize("contexts", [("other", "default"), ("default", "other")])
def test_the_tenants_of_release_0_2(database, settings, monkeypatch, contexts):
    names = "post", "task", "per"
    store_by(RELEASE_0_2, names, ROUTED, contexts)
    project = {"context": "other"}
    monkeypatch.setitem(connections.settings, "other", connections.settings["default"])
    settings.DATABASE_ROUTERS = []  # So that they are put back.
    exec(textwrap.dedent(ROUTED), project)

    with pytest.raises(ImproperlyConfigured, match="DISTLOCK_TENANT"):
        answers(["per"])
    assert answers(["post"]) != ["other"]  # That may be another tenant's reply.
    for prefix in "", "customer-":
        settings.DISTLOCK_TENANT = lambda prefix=prefix: prefix + project["context"]
        for project["context"] in contexts:
            assert answers(names) == [*[project["context"]] * 2, None]
    settings.DISTLOCK_TENANT = None
    assert "new" not in answers(names)
    del connections["other"]
