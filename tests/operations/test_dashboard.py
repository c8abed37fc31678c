import re

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.test import Client
from django.urls import reverse
from django.utils.html import escape

from django_distlock import lock
from tests.operations.test_commands import HOSTILE
from tests.support.pages import inputs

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


def test_names_stay_text_and_nothing_is_inline(admin_client):
    with lock(HOSTILE, label="<img src=x>"):
        page = admin_client.get(URL).text
        link = re.search(r'href="([^"]*release/[^"]*)"', page)[1].replace("&amp;", "&")
        for html in page, admin_client.get(link).text:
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
