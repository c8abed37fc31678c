"""The dashboard in a real browser."""

import asyncio
import json
import threading
import time
from contextlib import ExitStack

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.test import Client
from django.test.testcases import LiveServerThread

from django_distlock import atomic_lock, lock, once
from django_distlock.models.tables import Job
from django_distlock.records import Holder
from tests.app.models import Tally
from tests.support.browser import check_every_screen, chromium, each_screen, overflowing
from tests.support.history import happened, history
from tests.support.locks import await_waiters, in_thread, listed
from tests.support.servers import HOST, eventually

pytestmark = [pytest.mark.stores("sqlite"), pytest.mark.slow]

LONG = "x" * 300
HOUR = 3600 * 10**6


def aside(function, *args):
    """Playwright keeps an event loop running on the test's thread."""
    return in_thread(function, *args).result(20)


@pytest.fixture
def hold(store):
    with ExitStack() as stack:

        def hold(name, **options):
            held = aside(lambda: lock(name, **options).acquire())
            stack.callback(held.release)
            return held

        yield hold


@pytest.fixture(scope="module")
def one_browser():
    """Starting it takes longer than most tests, so they share it."""
    with chromium() as browser:
        # Django would refuse the other fixtures' queries beside Playwright's loop.
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        yield browser, loop
        asyncio._set_running_loop(loop)


@pytest.fixture
def dashboard_url(database):
    server = LiveServerThread(HOST, StaticFilesHandler)
    server.daemon = True
    server.start()
    assert server.is_ready.wait(20)
    yield f"http://{HOST}:{server.port}/admin/django_distlock/lock/"
    server.terminate()


@pytest.fixture
def page(one_browser, dashboard_url, no_history, hold):
    client = Client()
    client.force_login(User.objects.create_superuser("admin"))
    session = {"name": "sessionid", "value": client.session.session_key}
    browser, loop = one_browser
    errors = []
    with ExitStack() as stack:
        asyncio._set_running_loop(loop)
        stack.callback(asyncio._set_running_loop, None)
        context = stack.enter_context(browser.new_context())
        context.add_cookies([session | {"domain": HOST, "path": "/"}])
        page = context.new_page()
        page.on("pageerror", errors.append)
        # The page refreshes only when a test tells it to.
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        page.goto(dashboard_url)
        yield page
    assert not errors


def refresh(page):
    """Have the page refresh at once, and wait until it has dealt with the answer."""
    page.evaluate("""() => {
        const original = window.setTimeout;
        window.refreshed = new Promise((resolve) => {
            window.setTimeout = (...args) => {
                window.setTimeout = original;
                resolve();
                return original(...args);
            };
        });
    }""")
    page.clock.fast_forward(2000)
    page.evaluate("window.refreshed")


def show(page, *names):
    """Refresh until these are the locks, which may take a moment to be listed."""
    for _ in range(200):
        refresh(page)
        cells = page.locator("#distlock-locks tbody th").all_inner_texts()
        if (shown := tuple(cell.split()[0] for cell in cells)) == names:
            break
    assert shown == names


def check_screens(page):
    """The accessibility check needs timers, so the page is paused in their stead."""
    for button in page.locator("#distlock-pause").all():
        button.click()
    page.clock.resume()
    check_every_screen(page, "#distlock")


def notice(page):
    """Return the notice's text, provided that it can be seen."""
    (visible,) = page.locator("#distlock-notice p:visible").all()
    box = visible.bounding_box()
    assert 0 <= box["y"] <= page.viewport_size["height"] - box["height"]
    return visible.inner_text()


def test_focus_and_an_open_queue_survive_rows_that_move(page, hold):
    hold("first")
    second = hold("second")
    show(page, "first", "second")
    page.focus("#distlock-pause")
    page.keyboard.press("Tab")
    waiter = in_thread(lambda: lock("second").acquire().release())
    aside(await_waiters, "second")
    show(page, "second", "first")
    page.evaluate("document.querySelector('#distlock-locks details').open = true")
    hold("third")
    show(page, "second", "first", "third")
    assert page.locator("#distlock-locks details li").is_visible()
    aside(second.release)
    waiter.result(20)
    show(page, "first", "third")
    page.keyboard.press("Enter")
    page.wait_for_selector("legend:has-text('first')")
    page.press("text=Yes, release it", "Enter")
    assert "Released “first”" in page.inner_text(".messagelist")


def test_a_refresh_does_not_swallow_a_click(page, hold):
    first, _ = hold("first"), hold("second")
    show(page, "first", "second")
    page.hover("[aria-label='Release second']")
    page.mouse.down()
    aside(first.release)
    refresh(page)
    page.mouse.up()
    page.wait_for_selector("legend:has-text('second')")


def test_it_says_when_and_why_it_is_not_live(page, hold):
    for number in range(30):
        hold(f"n{number:02}")
    show(page, *(f"n{number:02}" for number in range(30)))
    assert not page.locator("#distlock-notice p:visible").count()
    page.locator("#distlock-locks tbody th").last.select_text()
    shown = page.inner_html("#distlock-live")
    refresh(page)
    assert notice(page) == "Paused while text is selected."
    assert page.inner_html("#distlock-live") == shown
    page.evaluate("getSelection().removeAllRanges()")
    page.click("#distlock-pause")
    refresh(page)
    assert (notice(page), page.inner_html("#distlock-live")) == ("Paused.", shown)
    page.click("#distlock-pause")
    page.locator("#distlock-backends").scroll_into_view_if_needed()
    page.context.set_offline(True)
    refresh(page)
    assert "the last refresh failed" in notice(page)
    page.context.set_offline(False)
    aside(lambda: Session.objects.all().delete())
    refresh(page)
    assert "signed out" in notice(page)
    page.click("text=Sign in again")
    page.wait_for_selector("#id_password")


def test_the_history_has_a_chart_and_periods(page):
    holder = Holder("order:7", "web-2", 7, "export", "/srv/shop/tasks.py:41", None, 20)
    happened(1800, "order:{pk}", waits=1, waited=5)
    happened(0, "order:{pk}", waits=1, waited=20, timeouts=1, holder=holder)
    happened(2 * 86_400, "report", losses=9)
    refresh(page)
    (row,) = page.locator("#distlock-history tbody tr").all()
    for text in "order:{pk}", "25.0s", "1 timeout", "export", "shop/tasks.py:41":
        assert text in row.inner_text()
    chart, wait, timeout = (p.bounding_box() for p in row.locator("svg, rect").all())
    assert (wait["x"] - chart["x"]) / chart["width"] == pytest.approx(0.5, abs=0.03)
    assert (timeout["x"] - chart["x"]) / chart["width"] == pytest.approx(1, abs=0.04)
    assert timeout["height"] > 4 * wait["height"] > 0
    # The bars' times are there for a keyboard, and for a finger.
    for _ in each_screen(page):
        assert row.locator(".distlock-axis").is_visible()
        assert not row.locator("li:visible").count()
        row.locator("summary").press("Enter")
        latest, earliest = row.locator("li:visible").all_inner_texts()
        assert latest.endswith(": waited 20.0s, failed 1")
        assert earliest.endswith(": waited 5.0s, failed 0")
        row.locator("summary").click()
    page.click("text=7 days")
    page.wait_for_selector(
        "#distlock-history tbody tr:first-child:has-text('9 losses')"
    )


def test_both_pages_fit_a_phone(page, hold):
    page.set_viewport_size({"width": 320, "height": 640})
    happened(
        0, LONG, timeouts=1, holder=Holder(f"{LONG}y", LONG, 7, LONG, LONG, None, 1)
    )
    for _ in range(2):
        hold(LONG, limit=2, label=LONG)
    show(page, LONG)
    assert not overflowing(page, "#content")
    page.click("#distlock-locks a")
    page.check("[name=holder] >> nth=0")
    assert not overflowing(page, "#content")
    page.click("text=Yes, release it")
    page.wait_for_selector("#distlock-releases")
    assert not overflowing(page, "#content")
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_a_stall_is_shown_while_it_lasts_with_the_holder_that_causes_it(page, hold):
    def take_turn(pk, label):
        with lock(f"order:{pk}", label=label, timeout=None):
            if label == "import":
                handed_over.append(time.time())
                assert done.wait(60)

    def row_text():
        aside(history)
        refresh(page)
        return page.inner_text("#distlock-history tbody")

    done, handed_over = threading.Event(), []
    first = hold("order:7", label="checkout")
    waiters = []
    for place, label in enumerate(["import", "checkout", "checkout"], 1):
        waiters.append(in_thread(take_turn, 7, label))
        aside(await_waiters, "order:7", place)
    aside(first.release)
    eventually(lambda: "import" in row_text())
    assert len(aside(listed, "order:7", "waiting")) == 2
    happened(0, "shop.Item", conflicts=2, losses=1)
    refresh(page)
    held_for = page.inner_text("#distlock-locks [data-label='Held for']")
    assert float(held_for.strip(" s\n")) < time.time() - handed_over[0] + 0.2
    page.locator("details").evaluate_all("(all) => all.forEach((d) => d.open = true)")
    for _ in each_screen(page):
        worst = page.locator("[data-label='Worst holder']", has_text="import")
        assert "while others waited" in worst.inner_text()
    check_screens(page)
    done.set()
    for waiter in waiters:
        waiter.result(20)


def test_a_double_click_releases_a_writing_holder_and_is_logged(page, spawn):
    def write():
        with atomic_lock("a"):
            Tally.objects.create()
            yield

    holder = spawn(write)
    holder.result()
    show(page, "a")
    with page.expect_navigation():
        page.click("#distlock-locks a")
    check_screens(page)
    # As a hand does it: the second click comes while the first is being answered.
    page.locator("#distlock button").evaluate(
        "(button) => { button.click(); setTimeout(() => button.click(), 100); }"
    )
    page.wait_for_selector("#distlock-releases")
    messages = page.inner_text(".messagelist")
    assert "Released “a”" in messages
    assert "Nothing was released" not in messages
    holder.kill()
    assert eventually(lambda: aside(LogEntry.objects.count)) == 1
    check_every_screen(page, "#distlock")


def test_the_search_finds_history_and_any_of_many_jobs(page):
    def search(text):
        page.fill("#distlock [name=q]", text)
        with page.expect_navigation():
            page.press("#distlock [name=q]", "Enter")

    def names(table):
        cells = page.locator(f"#distlock-{table} tbody th").all_inner_texts()
        return [cell.split()[0] for cell in cells]

    def add_jobs():
        once("digest", per="1h")(lambda: None)()
        job = Job.objects.values().get()
        Job.objects.update(anchor=job["anchor"] - 2 * HOUR, started=1)
        Job.objects.bulk_create(
            Job(**job | {"id": str(n), "name": json.dumps(f"sync:{n}"), "started": n})
            for n in range(2, 252)
        )

    aside(add_jobs)
    happened(0, "order:{id}", timeouts=1)
    happened(0, "invoice:{id}", timeouts=1)
    refresh(page)
    assert names("jobs")[:2] == ["digest", "sync:251"]
    assert "overdue by 1h" in page.inner_text("#distlock-jobs tbody tr")
    assert page.locator("#distlock-jobs thead th").count() == 5
    with page.expect_navigation():
        page.click("#distlock-jobs nav >> text=13")
    assert names("jobs")[-1] == "sync:2"
    check_screens(page)
    search("order:7")
    assert (names("history"), names("jobs")) == (["order:{id}"], [])
    search("SYNC:25")
    assert names("jobs") == ["sync:251", "sync:250", "sync:25"]


def test_a_refresh_leaves_in_place_what_is_being_read(page, hold):
    def top_of(selector):
        return round(page.locator(selector).bounding_box()["y"])

    held = {f"n{number:02}": hold(f"n{number:02}") for number in range(16)}
    for number in range(16):
        happened(0, f"template{number}", timeouts=1)
    show(page, *held)
    for screen in each_screen(page):
        if "dark" in screen:
            continue
        # The row at the top of the window goes to the end of the table.
        name = list(held)[4]
        row = page.locator(f"#distlock-locks [data-key='default {name}']")
        row.evaluate("(row) => row.scrollIntoView()")
        before = top_of("#distlock-locks")
        aside(held.pop(name).release)
        held[name] = hold(name)
        show(page, *held)
        assert top_of("#distlock-locks") == before < 0

        # The table above the one in view gains a row, and then loses it.
        page.locator("#distlock-history tbody tr").nth(1).evaluate(
            "(row) => row.scrollIntoView()"
        )
        before = top_of("#distlock-history")
        extra = hold("extra")
        show(page, *held, "extra")
        assert top_of("#distlock-history") == pytest.approx(before, abs=1)
        aside(extra.release)
        show(page, *held)
        assert top_of("#distlock-history") == pytest.approx(before, abs=1)
