"""The shop as ``make serve`` runs it, in a real browser."""

import pytest

from tests.example.conftest import manage
from tests.support.browser import chromium, log_in
from tests.support.programs import await_port, python
from tests.support.servers import HOST, free_port


@pytest.fixture
def admin_url(shop):
    port = free_port()
    with python("manage", "serve", "--port", port, env=shop) as server:
        yield f"http://{HOST}:{await_port(server, port)}/admin/"


def test_two_editors_and_a_sale(shop, admin_url):
    def shell(script):
        script = f"from shop.models import Product; rows = Product.objects; {script}"
        return manage(shop, "shell", "-v0", "-c", script).strip()

    def product(action):
        return shell(f"p = rows.get(name='Own'); {action}")

    pk = shell("print(rows.create(name='Own', stock=5).pk)")
    url = f"{admin_url}shop/product/{pk}/change/"
    with chromium() as browser:
        first, second = log_in(browser, url), log_in(browser, url)
        product("p.take_stock()")
        first.fill("#id_price", "7")
        first.click("[name=_save]")
        first.wait_for_selector(".messagelist .success")
        second.fill("#id_price", "9")
        second.click("[name=_save]")
        assert "Price is now “7.00”" in second.inner_text(".errorlist")
        assert second.input_value("#id_price") == "9"
        assert product("print(p.price, p.stock)") == "7.00 4"
        second.click("[name=_save]")
        second.wait_for_selector(".messagelist .success")
    assert product("print(p.price, p.stock)") == "9.00 4"


def test_the_dashboard_lives_pauses_fits_a_phone_and_releases(shop, admin_url):
    command = "manage", "distlock_run", "stuck", "--", "sleep", 100
    with chromium() as browser:
        phone = {"viewport": {"width": 375, "height": 700}, "color_scheme": "dark"}
        page = log_in(browser, f"{admin_url}django_distlock/lock/", **phone)
        errors = []
        page.on("pageerror", errors.append)
        page.wait_for_selector("#distlock-locks :text('checkout by buyer')")
        with python(*command, env=shop | {"SHOP_LEASE": "3"}) as holder:
            page.wait_for_selector("#distlock-locks th:has-text('stuck')")
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
            page.click("#distlock-pause")
            shown = page.inner_html("#distlock-live")
            page.wait_for_timeout(2500)  # Longer than a refresh takes to come.
            assert page.inner_html("#distlock-live") == shown
            page.click("#distlock-locks tr:has(th:has-text('stuck')) a")
            page.click("text=Yes, release it")
            assert "Released “stuck”" in page.inner_text(".messagelist")
            assert holder.wait(20) == 75
        assert not errors
