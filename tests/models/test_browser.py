"""Two editors in the admin, in a real browser."""

import pytest
from django.contrib.auth.models import User

from tests.app.models import Item, Poster, Shelf, Tag
from tests.support.browser import chromium, log_in
from tests.support.locks import in_thread
from tests.support.programs import await_port
from tests.support.servers import HOST, free_port

pytestmark = [pytest.mark.slow, pytest.mark.stores("sqlite")]


def run(function):
    """Use the ORM, which refuses the thread that has Playwright's event loop."""
    return in_thread(function).result(30)


def stored(*names):
    return run(lambda: list(Item.objects.order_by("pk").values_list(*names)))


def save(page):
    with page.expect_navigation():
        page.click("[name=_save]")
    return page.inner_text("#main")


def box(page, row, column):
    return page.locator(
        f"tr:has(th a:text-is('{row.pk}')) .field-{column} input:visible"
    )


def edit_the_list(page, url, tea, notebook):
    page.goto(url)
    box(page, notebook, "price").fill("13")
    new = run(lambda: Item.objects.create(name="New"))
    run(lambda: Item.objects.filter(pk=notebook.pk).update(name="Pad", price=7))
    run(lambda: Item.objects.filter(pk=tea.pk).update(price=3))
    assert "Price is now “7”" in save(page)
    assert box(page, notebook, "price").input_value() == "13"
    assert box(page, notebook, "name").input_value() == "Pad"
    assert "1 item was changed" in save(page)
    assert stored("name", "price") == [("Tea", 3), ("Pad", 13), ("New", 0)]

    run(new.delete)
    box(page, tea, "price").fill("4")
    assert "Someone else removed one item" in save(page)
    assert "1 item was changed" in save(page)
    assert stored("name", "price") == [("Tea", 4), ("Pad", 13)]


def restock_while_selling(page, url, tea):
    page.goto(f"{url}{tea.pk}/change/")
    page.get_by_label("Add or remove: Stock").fill("10")
    run(tea.take_stock)
    assert "changed successfully" in save(page)
    assert stored("stock")[0] == (14,)


def delete_what_changed(page, url, notebook):
    page.goto(url)
    page.check(f".action-select[value='{notebook.pk}']")
    page.select_option("[name=action]", "delete_selected")
    page.click("button[name=index]")
    page.wait_for_selector("text=Are you sure")
    run(lambda: Item.objects.update(price=1))
    page.click("#content input[type=submit]")
    assert "Someone else changed" in page.inner_text(".messagelist")
    assert len(stored("name")) == 2


def lose_an_inline(page, url, notebook):
    page.goto(url)
    page.fill("#id_item_set-0-name", "Green tea")
    run(lambda: Item.objects.filter(pk=notebook.pk).delete())
    assert "Someone else removed one item" in save(page)
    assert "changed successfully" in save(page)
    assert stored("name") == [("Green tea",)]


def keep_their_fields(page, url, poster, tag):
    page.goto(url)
    page.fill("#id_title", "Mine")
    run(lambda: poster.tags.add(tag))
    run(lambda: Poster.objects.update(text="Theirs", data={"b": 2}))
    assert "Text is now “Theirs”" in save(page)
    assert "changed successfully" in save(page)
    now = run(lambda: Poster.objects.values_list("title", "text", "data", "tags").get())
    assert now == ("Mine", "Theirs", {"b": 2}, tag.pk)


def test_editors_store_only_what_they_changed(database, launch):
    User.objects.create_superuser("admin", password="admin")
    shelf, tag = Shelf.objects.create(name="A"), Tag.objects.create(name="new")
    tea = Item.objects.create(name="Tea", stock=5, shelf=shelf)
    notebook = Item.objects.create(name="Notebook", shelf=shelf)
    poster = Poster.objects.create(shelf=shelf, text="two\nlines", data={"a": 1})
    port = free_port()
    server = launch("django", "runserver", f"{HOST}:{port}", "--noreload", "--insecure")
    site = f"http://{HOST}:{await_port(server, port)}/admin/app"
    with chromium() as browser:
        page = log_in(browser, f"{site}/item/")
        edit_the_list(page, f"{site}/item/", tea, notebook)
        restock_while_selling(page, f"{site}/item/", tea)
        delete_what_changed(page, f"{site}/item/", notebook)
        lose_an_inline(page, f"{site}/shelf/{shelf.pk}/change/", notebook)
        keep_their_fields(page, f"{site}/poster/{poster.pk}/change/", poster, tag)
