import re
from concurrent.futures import wait
from zoneinfo import ZoneInfo

import pytest
from django.contrib import admin
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.core.handlers.base import BaseHandler
from django.db import connection, connections
from django.test import Client
from django.urls import reverse
from django.utils.formats import date_format
from django.utils.html import escape

from django_distlock import lock, testing
from django_distlock.admin import LockAdmin
from django_distlock.models.tables import Lock
from django_distlock.operations.history import ask_history
from django_distlock.records import Holder
from tests.operations.test_commands import HOSTILE, LOCMEM
from tests.support.history import happened
from tests.support.locks import await_waiters, in_thread
from tests.support.pages import inputs, release_link

pytestmark = pytest.mark.django_db

URL = "/admin/django_distlock/lock/"
RELEASE = f"{URL}release/?backend=default&name={b'a'.hex()}"


def staff(*permissions):
    user = User.objects.create(username="-".join(permissions), is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    client = Client(enforce_csrf_checks=True)
    client.force_login(user)
    return client


def test_viewing_and_releasing_are_separate_permissions():
    assert reverse("admin:django_distlock_lock_changelist") == URL
    nobody, viewer = staff(), staff("view_lock")
    with lock("a"):
        assert [c.get(URL).status_code for c in (Client(), nobody, viewer)] == [
            302,
            403,
            200,
        ]
        assert "release/" not in viewer.get(URL).text
        assert viewer.get(RELEASE).status_code == 403


def test_release_takes_a_confirmed_post_and_is_logged():
    operator, held = staff("view_lock", "release_lock"), lock("a").acquire()
    form = inputs(operator.get(RELEASE).text)
    assert operator.post(RELEASE, {"holder": form["holder"]}).status_code == 403
    assert (
        "Nothing was released"
        in operator.post(RELEASE, form | {"holder": "other"}, follow=True).text
    )
    assert not held.lost
    assert "Released “a”" in operator.post(RELEASE, form, follow=True).text
    assert held.lost
    assert LogEntry.objects.get().object_repr == "a"
    held.release()
    assert operator.get(f"{URL}release/?name=zz").status_code == 400


def test_it_opens_no_request_transaction_on_any_database(monkeypatch, rf, admin_user):
    # One that cannot be reached, as an operator may well find it.
    down = {"NAME": "/nowhere/down.sqlite3", "ATOMIC_REQUESTS": True}
    monkeypatch.setitem(connections.settings, "down", connection.settings_dict | down)
    request = rf.get(URL)
    request.user = admin_user
    view = LockAdmin(Lock, admin.site).get_urls()[0].callback
    try:
        assert BaseHandler().make_view_atomic(view)(request).status_code == 200
    finally:
        del connections["down"]


def test_names_stay_text_and_nothing_is_inline(admin_client):
    with lock(HOSTILE, label="<img src=x>"):
        page = admin_client.get(URL).text
        for html in page, admin_client.get(release_link(page)).text:
            assert escape("<script>alert(1)</script>\\x1b") in html
            assert "<img src=x>" not in html
            assert not re.search(
                r"<style|\sstyle=|<script(?![^>]*src=)|(src|href)=\"https?:", html
            )


def test_search_filters_and_pages(admin_client):
    def names(query):
        return [
            status.name for status in admin_client.get(f"{URL}?{query}").context["page"]
        ]

    with lock(*(f"n{n:02}" for n in range(60))), lock("other", label="Nightly"):
        assert [len(names(f"p={page}")) for page in (1, 2, "junk")] == [50, 11, 50]
        assert names("q=nightly") == names("q=OTH") == names("q=o*r") == ["other"]
        assert names("show=waiting") == names("backend=redis") == []
        assert names("q=OTH*") == names("q=night*") == ["other"]
        assert names("q=p*") == []
        assert 'href="?q=n&amp;p=2"' in admin_client.get(f"{URL}?q=n").text


def test_an_empty_list_says_why(admin_client, settings):
    settings.DISTLOCK = {"default": LOCMEM, "spare": LOCMEM | {"KEY_PREFIX": "spare"}}

    def why(query=""):
        response = admin_client.get(f"{URL}?{query}")
        assert response.context["why_empty"] in response.text
        return response.context["why_empty"]

    assert why() == "No lock is held."
    with lock("a"):
        assert why("q=absent") == why("backend=spare") == "No lock matches."
        assert why("backend=typo") == "There is no backend “typo”."
        with testing.unavailable(backend="spare"):
            assert "“spare” is down" in why("backend=spare")
            assert "a backend is down" in why("q=absent")
            assert why("q=absent&backend=default") == "No lock matches."


def test_a_long_queue_says_how_many_are_not_shown(admin_client):
    with lock("a"):
        waiters = [in_thread(lambda: lock("a").acquire().release()) for _ in range(55)]
        await_waiters("a", 55)
        page = admin_client.get(URL).text
    wait(waiters)
    locks = page.partition("distlock-locks")[2].partition("</section>")[0]
    assert (locks.count("<li "), "and 5 more" in locks) == (50, True)


def test_one_holder_of_a_semaphore_is_released_and_the_filter_kept(no_history):
    operator = staff("view_lock", "release_lock")
    with lock("a", limit=2).acquire() as kept:
        taken = lock("a", limit=2, label="stuck").acquire()
        link = release_link(operator.get(f"{URL}?q=A&history=7d").text)
        page = operator.get(link).text
        assert "on backend <strong>default</strong>" in page
        assert len(re.findall(r"held for \d", page)) == 2
        assert f'href="{URL}?q=A&amp;history=7d"' in page
        assert "Choose at least one" in operator.post(link, inputs(page)).text
        _, second = re.findall(r'name="holder" value="([^"]+)"', page)
        response = operator.post(link, inputs(page) | {"holder": second})
        assert response.url == f"{URL}?q=A&history=7d"
        assert (kept.lost, taken.lost) == (False, True)
    taken.release()
    releases = staff("view_lock").get(URL).text.partition("distlock-releases")[2]
    assert "ago by view_lock-release_lock" in releases
    assert "stuck" in releases


def test_times_are_local_without_time_zone_support(admin_client, no_history, settings):
    holders = [Holder("a", "web", 7, "", "a.py:1", None, 1)]
    ask_history(lambda tables: tables.add_releases("default", "ada", holders)).result()
    settings.USE_TZ = False
    response = admin_client.get(URL)
    (release,) = response.context["report"].history.releases
    local = release.at.astimezone(ZoneInfo(settings.TIME_ZONE))
    assert local.utcoffset()
    assert date_format(local, "SHORT_DATETIME_FORMAT") in response.text


def test_the_history_is_ranked_searched_and_stays_text(admin_client, no_history):
    def templates(query=""):
        context = admin_client.get(f"{URL}?{query}").context
        return [row["trouble"].template for row in context["troubles"]]

    holder = Holder(HOSTILE, HOSTILE, 7, HOSTILE, HOSTILE, None, 1)
    happened(0, HOSTILE, timeouts=9, holder=holder)
    happened(7200, "Order:{pk}", losses=99)
    for number in range(1, 22):
        happened(0, f"n{number}", waits=1, waited=number)
    assert templates()[:3] == templates("history=junk")[:3] == [HOSTILE, "n21", "n20"]
    page = admin_client.get(URL).text
    assert ("and 2 more" in page, "<script>alert" in page) == (True, False)
    assert templates("history=6H")[0] == "Order:{pk}"
    assert templates("history=1d&q=order:7") == ["Order:{pk}"]
    assert templates("q=alert") == [HOSTILE]
    happened(0, "n3", waits=1, holder=Holder("n3", "web", 7, "Import", "", None, 1))
    assert templates("q=import") == templates("q=n3") == ["n3"]
    assert templates("backend=other") == []
