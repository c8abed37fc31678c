"""Processes of release 0.1 and of today, on one database."""

import pytest
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.test import RequestFactory

from django_distlock import once, testing
from django_distlock.decorators import idempotent
from django_distlock.jobs import rows, tenants
from tests.support.released import released

pytestmark = [pytest.mark.stores("redis"), pytest.mark.slow]

OLD = """
    from django.contrib.auth.models import User
    from django.http import HttpResponse
    from django.test import RequestFactory
    from django_distlock import once
    from django_distlock.decorators import idempotent

    def send(key, method):
        request = RequestFactory().generic(
            method, "/?a=1", BODY, KIND, headers={"Idempotency-Key": key}
        )
        request.user = User(pk=7)
        response = idempotent(lambda request: HttpResponse("old"))(request)
        return response.content.decode() if response.status_code == 200 else 409
"""
KIND = "multipart/form-data; boundary=xyz"
BODY = (
    b'--xyz\r\nContent-Disposition: form-data; name="scan"; filename="a"\r\n'
    b"\r\npage\r\n"
    b'--xyz\r\nContent-Disposition: form-data; name="scan"\r\n\r\ntext\r\n--xyz--\r\n'
)


def send(key, method, view=lambda request: HttpResponse("new"), **options):
    request = RequestFactory().generic(
        method, "/?a=1", BODY, KIND, headers={"Idempotency-Key": key}
    )
    request.user = User(pk=7)
    return idempotent(**options)(view)(request).content.decode()


def test_neither_runs_a_request_that_the_other_has(store, database):
    script = f"""{OLD}
    BODY, KIND = {BODY!r}, {KIND!r}
    say([send("a", method) for method in ("POST", "PUT")])
    say([send("b", method) for method in ("POST", "PUT")])
    say(send("c", "PUT"))
    say(send("c", "PUT"))
    """

    def overtaken(request):
        answers.append(old.step())
        store.forget_locks()
        answers.append(old.step())
        return HttpResponse()

    with released(script) as old:
        assert old.result() == [send("a", "POST"), send("a", "PUT")] == ["old"] * 2
        assert [send("b", "POST"), send("b", "PUT")] == old.step() == ["new"] * 2
        answers = []
        send("c", "PUT", overtaken, atomic=False)
        assert answers == [409, 409]


def test_neither_runs_a_period_that_the_other_has(store, database):
    script = f"""{OLD}
    job = once("job", per="1h")(lambda: "old")
    say(job())
    say(job())
    say(job())
    once("job", per="1h")(lambda: say("inside"))()
    """
    job = once("job", per="1h", retry_failed=True)(lambda: "new")
    with released(script) as old:
        assert (old.result(), job()) == ("old", None)
        testing.next_period()
        assert (job(), old.step()) == ("new", None)
        testing.next_period()
        assert (once("job", cron="0 0 1 1 *")(lambda: "new")(), old.step()) == (
            "new",
            None,
        )
        testing.next_period()
        assert old.step() == "inside"
        store.forget_locks()
        assert job() is None
    store.forget_locks()
    assert job() == "new"


@pytest.fixture
def work_for(monkeypatch):
    """Say whose turn it is. Real tenants are in tests/packages."""
    monkeypatch.setattr(rows, "this_machine", lambda: "elsewhere")
    return lambda name: monkeypatch.setattr(tenants, "_current_schema", lambda: name)


def test_a_tenants_request_and_an_old_one_exclude_each_other(database, work_for):
    script = f"""{OLD}
    BODY, KIND = {BODY!r}, {KIND!r}
    say()
    say(send("a", "PUT"))
    request = RequestFactory().put("/", headers={{"Idempotency-Key": "b"}})
    request.user = User(pk=7)
    idempotent(atomic=False)(lambda request: say("inside"))(request)
    """
    work_for("a")
    with released(script) as old:
        old.result()
        view = lambda request: HttpResponse(old.step())  # noqa: E731
        assert send("a", "PUT", view, atomic=False, allow_retry=True) == "409"
        assert old.step() == "inside"
        assert "busy" in send("b", "PUT")


def test_a_tenants_job_and_an_old_one_exclude_each_other(store, database, work_for):
    script = f"""{OLD}
    job = once("job", per=0.001)
    say()
    say(job(lambda: "old")())
    job(lambda: say("inside"))()
    say("done")
    """
    store.configure(LEASE=1)
    job = once("job", per=0.001)
    with released(script) as old:
        old.result()
        work_for("a")
        job(lambda: None)()
        work_for("b")  # Its row is one that the old process does not read.
        assert job(lambda: [old.step()])() == [None]
        assert old.step() == "inside"
        for tenant in "ab":
            work_for(tenant)
            assert job(lambda: "new")() is None
        assert old.step() == "done"
        assert job(lambda: "new")() == "new"
