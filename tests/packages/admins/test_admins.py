"""Our pages under the packages that restyle the admin."""

from subprocess import DEVNULL

import pytest
from django.conf import settings
from django.contrib.auth.models import User

from django_distlock import lock, once
from django_distlock.records import Holder
from tests.app.models import Item, Shelf
from tests.models.test_editing_counts import ADMIN, Editor
from tests.support.browser import (
    accessibility_faults,
    check_every_screen,
    chromium,
    log_in,
)
from tests.support.history import happened
from tests.support.locks import await_waiters, in_thread
from tests.support.programs import await_port
from tests.support.servers import HOST, free_port


@pytest.mark.stores("sqlite")
def test_an_operator_sees_the_trouble_and_releases_a_lock(database, launch):
    User.objects.create_superuser("admin", password="admin")
    once("digest", per="1h")(lambda: None)()
    holder = Holder("order:7", "web-2", 7, "export", "shop/tasks.py:41", None, 20, True)
    happened(600, "order:{pk}", waits=1, waited=20, timeouts=1, holder=holder)
    held = lock("order:7").acquire()
    waiter = in_thread(lambda: lock("order:7", timeout=100).acquire().release())
    await_waiters("order:7")
    port = free_port()
    command = "django", "runserver", f"{HOST}:{port}", "--noreload", "--insecure"
    command += ("--settings=tests.packages.admins.settings",)
    await_port(launch(*command, stdout=DEVNULL, stderr=DEVNULL), port)
    errors = []
    with chromium() as browser:
        page = log_in(browser, f"http://{HOST}:{port}/admin/django_distlock/lock/")
        page.on("pageerror", errors.append)
        assert page.locator(f"link[href*='{settings.THEME}']").count()
        assert "1 waiter" in page.inner_text("#distlock-locks")
        assert "shop/tasks.py:41" in page.inner_text("#distlock-history")
        happened(0, "since the page was loaded", losses=1)
        page.wait_for_selector("text=since the page was loaded")
        page.click("#distlock-pause")
        check_every_screen(page, "#distlock")
        page.click("[aria-label='Release order:7']")
        page.wait_for_selector("text=Yes, release it")
        check_every_screen(page, "#distlock")
        page.click("text=Yes, release it")
        page.wait_for_selector("text=Released “order:7”")
        # Some choose their colours only as a page loads, and by now they are dark.
        assert not accessibility_faults(page, "#distlock")
    assert not errors
    waiter.result(20)
    held.release()


@pytest.mark.django_db
@pytest.mark.parametrize("page", ["", "lock/", "reservation/", "journalentry/"])
def test_each_of_our_pages_opens(admin_client, page):
    assert admin_client.get(f"/admin/django_distlock/{page}").status_code == 200


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("kind", ADMIN)
def test_staff_add_to_a_stock_and_count_it(database, client, kind):
    client.force_login(User.objects.create_superuser("admin"))
    shelf = Shelf.objects.create(name="A")
    item = Item.objects.create(name="Tea", stock=10, shelf=shelf)
    item.reserve_stock(4)
    editor = Editor(kind, item, client)
    assert editor.save(editor.open(), stock_adjust="5") is None
    page = editor.open()
    assert "15 on hand, 4 reserved, 11 available" in page
    assert editor.save(page, stock="6") is None
    assert item.available_stock() == 2
