"""The shop as ``make serve`` runs it, in a real browser: shoppers, and then staff."""

import re
import sqlite3
from contextlib import closing, contextmanager

import pytest

from tests.example.conftest import QUICK_SETTINGS, copy_of, manage
from tests.support.browser import (
    accessibility_faults,
    check_every_screen,
    chromium,
    each_screen,
    log_in,
)
from tests.support.programs import await_port, python
from tests.support.servers import HOST, free_port

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 320, "height": 640}, "color_scheme": "dark"}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextmanager
def serving(shop, *options):
    port = free_port()
    with python("manage", "serve", "--port", port, *options, env=shop) as server:
        yield f"http://{HOST}:{await_port(server, port)}/"


class Site:
    """One running shop, which goes back to its first state for each test."""

    def __init__(self, env, url, browser):
        self.env = env
        self.url = url
        self.database = sqlite3.connect(env["SHOP_DATABASE"], 20, isolation_level=None)
        self.contexts = {}
        self.cookies = {}
        for name in "ann", "bob", "admin":  # Each keeps a cache of the static files.
            self.contexts[name] = browser.new_context()
            page = self.open(name)
            sign_in(page, name)
            self.cookies[name] = page.context.cookies()
            page.close()

    def open(self, name, path=""):
        page = self.contexts[name].new_page()
        page.goto(self.url + path)
        return page

    def close_pages(self):
        for name, context in self.contexts.items():
            for page in context.pages:
                page.close()
            context.clear_cookies()
            context.add_cookies(self.cookies[name])

    def edit(self, product):
        pk = self.sql("SELECT id FROM shop_product WHERE name = ?", product)
        return self.open("admin", f"admin/shop/product/{pk}/change/")

    def sql(self, statement, *params):
        rows = self.database.execute(statement, params).fetchall()
        return rows[0][0] if rows else None

    def stock(self, product):
        return self.sql("SELECT stock FROM shop_product WHERE name = ?", product)

    def expire_carts(self):
        self.sql("UPDATE django_distlock_reservation SET expires = 0")
        self.sql("UPDATE django_distlock_reservedamount SET expires = 0")


@pytest.fixture(scope="module")
def running(shop_file, tmp_path_factory, browser):
    env = copy_of(shop_file, tmp_path_factory.mktemp("running"))
    with serving(env, "--buyers", 0, "--settings", QUICK_SETTINGS) as url:
        site = Site(env, url, browser)
        with closing(site.database):
            yield site


@pytest.fixture
def site(running):
    with closing(sqlite3.connect(":memory:")) as first_state:
        running.database.backup(first_state)
        yield running
        running.close_pages()
        first_state.backup(running.database)


def press(page, button):
    """Send a form, and return what the next page says."""
    with page.expect_navigation():
        page.click(button)
    said = page.locator(".message, .messagelist, .errorlist").all_inner_texts()
    return " ".join(said)


def sign_in(page, name):
    page.fill("#id_username", name)
    page.fill("#id_password", name)
    press(page, "input[type=submit]")


def add(page, product, quantity=1):
    page.fill(f"[aria-label='How many of {product}']", str(quantity))
    return press(page, f"[aria-label='Add {product}']")


def pay(page, method):
    page.select_option("[name=method]", method)
    return press(page, ".pay button")


def save(page):
    return press(page, "[name=_save]")


def check_list(page):
    """The admin lets a wide table scroll by itself, but the page must still fit."""
    for screen in each_screen(page):
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert not accessibility_faults(page, "#changelist-form"), screen


def click_twice(page, button):
    """Click again while the first request is under way, as an impatient hand does."""
    network, posts = page.context.new_cdp_session(page), []
    slow = {"offline": False, "downloadThroughput": -1, "uploadThroughput": -1}
    network.send("Network.enable")
    network.send("Network.emulateNetworkConditions", slow | {"latency": 500})
    page.on("request", lambda request: posts.append(request.method == "POST"))
    with page.expect_event("load"):
        twice = "button => { button.click(); setTimeout(() => button.click(), 150) }"
        page.locator(button).evaluate(twice)
    network.detach()
    assert sum(posts) == 2
    return page.locator(".message, .messagelist li").all_inner_texts()


def test_each_double_click_counts_once_and_says_so(site):
    page = site.open("ann")
    page.fill("[name=code]", "welcome")
    said = click_twice(page, "#wallet button")
    assert set(said) == {"Redeemed. 100.00 is in your wallet."}
    assert page.inner_text("#balance") == "100.00"
    click_twice(page, ".product:has-text('Teapot') button")
    assert set(click_twice(page, ".pay button")) == {"Thank you! You have paid 24.00."}
    assert page.locator("#payments .line").count() == 1
    assert "99 left" in page.inner_text(".product:has-text('Teapot')")
    manage(site.env, "distlock_audit")


def test_a_cart_is_edited_and_keeps_its_way_of_paying(site):
    page = site.open("ann")
    add(page, "Teapot", 2)
    add(page, "Signed guitar")
    page.select_option("[name=method]", "wallet")
    page.fill("[aria-label='How many of Teapot in your cart']", "5")
    press(page, "[aria-label='Update Teapot']")
    page.fill("[aria-label='How many of Signed guitar in your cart']", "2")
    assert "no more of Signed guitar" in press(
        page, "[aria-label='Update Signed guitar']"
    )
    check_every_screen(page)
    press(page, "[aria-label='Remove Signed guitar']")
    assert (site.stock("Teapot"), site.stock("Signed guitar")) == (95, 1)
    assert "wallet is 120.00 short" in press(page, ".pay button")
    assert page.input_value("[name=method]") == "wallet"


def test_the_countdown_on_a_phone_ends_and_frees_the_last_one(site, browser):
    phone = browser.new_context(**PHONE)  # Its clock is changed for good.
    phone.add_cookies(site.cookies["ann"])
    ann = phone.new_page()
    ann.goto(site.url)
    bob = site.open("bob")
    errors = []
    ann.on("pageerror", errors.append)
    ann.clock.install()
    add(ann, "Signed guitar")
    ann.wait_for_selector("[role=timer]:text-matches('^[45]:..$')")
    assert ann.evaluate("document.documentElement.scrollWidth") <= 320
    assert ann.locator("#cart").bounding_box()["y"] < 320
    background = ann.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(map(int, re.findall(r"\d+", background))) < 50
    bob.reload()
    assert "Sold out" in bob.inner_text(".product:has-text('guitar')")
    ann.clock.fast_forward("05:01")
    site.expire_carts()
    bob.reload()
    ann.wait_for_selector("text=No longer kept for you")
    assert "updated" in add(bob, "Signed guitar")
    assert "You have not been charged" in pay(ann, "good")
    assert not errors
    phone.close()


def test_payments_are_shown_as_they_are(site):
    ann = site.open("ann")
    for product in "Signed guitar", "Teapot":
        add(ann, product)
        pay(ann, "silent")
    staff = site.edit("Signed guitar")
    staff.fill("#id_stock", "0")
    assert "too little for the 1 reserved" in save(staff)
    check_every_screen(staff, ".field-stock")
    staff.get_by_label("Cancel the newest reservations").check()
    assert "changed successfully" in save(staff)
    assert "refunded 80.00" in press(ann, "#payments .line:has-text('guitar') button")
    assert "declined" not in ann.inner_text("#payments")
    add(ann, "Notebook")
    assert "declined" in pay(ann, "declined")
    site.sql("DELETE FROM shop_order WHERE name = 'Notebook'")
    for _ in range(5):
        site.sql(
            "INSERT INTO shop_payment (wallet_id, total, by_card, state, started)"
            " SELECT wallet_id, total, by_card, state, started FROM shop_payment"
            " ORDER BY id DESC LIMIT 1"
        )
    ann.reload()
    check_every_screen(ann, "#payments")
    assert "paid 24.00" in press(ann, "text=Ask again")


def test_signing_in_from_a_form_and_a_huge_voucher(site):
    ann = site.open("ann")
    ann.context.clear_cookies(name="sessionid")
    add(ann, "Teapot")
    check_every_screen(ann)
    sign_in(ann, "ann")
    assert ann.url == site.url
    site.sql("UPDATE shop_wallet SET balance = 9999999999999")
    ann.fill("[name=code]", "welcome")
    assert "cannot hold that much" in press(ann, "#wallet button")


def test_ten_units_are_received_in_one_save_while_the_product_sells(site):
    staff, ann = site.edit("Teapot"), site.open("ann")
    staff.get_by_label("Add or remove: Stock").fill("10")
    add(ann, "Teapot", 3)
    pay(ann, "good")
    assert "already saved" in " ".join(click_twice(staff, "[name=_save]"))
    assert site.stock("Teapot") == 107


def test_two_editors_and_a_sale(site):
    first, second, ann = site.edit("Teapot"), site.edit("Teapot"), site.open("ann")
    add(ann, "Teapot")
    pay(ann, "good")
    add(ann, "Teapot", 4)
    first.fill("#id_price", "7")
    assert "changed successfully" in save(first)
    second.fill("#id_price", "9")
    said = save(second)
    assert "Price is now “7.00”" in said
    assert "Stock is now “99 on hand, 4 reserved, 95 available”" in said
    assert second.input_value("#id_price") == "9"
    assert second.input_value("#id_stock") == "99"
    check_every_screen(second, "#product_form")
    assert "changed successfully" in save(second)
    assert site.stock("Teapot") == 95
    site.expire_carts()
    second.reload()
    assert "99 on hand, 0 reserved, 99 available" in second.inner_text("#result_list")


def test_an_old_page_of_a_wallet_does_not_undo_a_new_limit(site):
    pk = site.sql("SELECT min(id) FROM shop_wallet")
    first, second = (site.open("admin", f"admin/shop/wallet/{pk}/") for _ in range(2))
    first.fill("#id_credit_limit", "50")
    save(first)
    second.get_by_label("Add or remove: Balance").fill("2.50")
    assert "Credit limit is now “50.00”" in save(second)
    assert "changed successfully" in save(second)
    stored = "SELECT credit_limit || ' ' || balance FROM shop_wallet WHERE id = ?"
    assert site.sql(stored, pk) == "50 2.5"


def test_staff_follow_the_records_and_delete_a_product(site):
    ann = site.open("ann")
    add(ann, "Teapot", 2)
    pay(ann, "good")
    add(ann, "Teapot")
    staff = site.edit("Teapot")
    staff.get_by_label("Add or remove: Stock").fill("-1")
    save(staff)
    check_list(staff)
    press(staff, "tr:has-text('Teapot') >> text=Journal")
    newest = staff.inner_text("#result_list tbody tr")
    assert "Teapot" in newest
    assert "Adjusted by admin" in newest
    check_list(staff)
    press(staff, "[data-filter-title=column] >> text=All")
    staff.fill("#searchbar", "by admin")
    press(staff, "#changelist-search [type=submit]")
    assert staff.locator("#result_list tbody tr").count() == 1
    staff.goto(f"{site.url}admin/shop/wallet/")
    press(staff, "tr:has-text('ann') >> text=Reservations")
    assert staff.locator(".field-what").all_inner_texts() == [
        "1 of Teapot",
        "2 of Teapot",
    ]
    check_list(staff)
    staff = site.edit("Teapot")
    press(staff, ".deletelink")
    assert "deleted successfully" in press(staff, "#content [type=submit]")
    ann.reload()
    assert "Teapot" in ann.inner_text("#payments")
    assert "Teapot" not in ann.inner_text("#cart")


def test_the_buyers_show_on_the_dashboard(shop, browser):
    with serving(shop, "--buyers", 1) as url:
        page = log_in(browser, f"{url}admin/django_distlock/lock/")
        page.wait_for_selector(":text('checkout by buyer')")
