"""Wagtail's snippets and pages, through its own admin."""

from datetime import timedelta

import pytest
from django.core.management import call_command
from django.utils import timezone
from wagtail.models import Locale, Page, Site

from django_distlock import VersionConflict
from tests.models.pages import sent
from tests.packages.models.models import (
    BareSnippet,
    DraftSnippet,
    ProductPage,
    RangePage,
    RevisedSnippet,
    Snippet,
    Variant,
)

pytestmark = [pytest.mark.usefixtures("database"), pytest.mark.stores("sqlite")]
each_model = pytest.mark.parametrize(
    "model", [Snippet, RevisedSnippet, DraftSnippet, ProductPage]
)
PUBLISH = {"action-publish": "Publish"}
AS_JSON = {"Accept": "application/json"}


def create(model):
    """Return a row with a stock of 10, and the address of its edit page."""
    if model is ProductPage:
        Locale.objects.create(language_code="en")
        root = Page.add_root(title="Root")
        Site.objects.create(root_page=root, is_default_site=True)
        row = root.add_child(instance=model(title="Tea", stock=10))
        return row, f"/cms/pages/{row.pk}/edit/"
    row = model.objects.create(stock=10)
    return row, f"/cms/snippets/models/{model._meta.model_name}/edit/{row.pk}/"


def post(client, url, page, **typed):
    assert client.post(url, page | typed).status_code == 302


@each_model
@pytest.mark.parametrize("button", [{}, PUBLISH], ids=["save", "publish"])
def test_a_typed_count_is_stored(admin_client, model, button):
    _, url = create(model)
    for count in 20, 30:
        post(admin_client, url, sent(admin_client.get(url).text) | button, stock=count)
        assert model.objects.get().stock == count


@pytest.mark.parametrize("model", [BareSnippet, DraftSnippet, ProductPage])
def test_a_count_is_set_and_added_to_beside_a_reservation(admin_client, model):
    row, url = create(model)
    post(admin_client, url, sent(admin_client.get(url).text), stock=15)
    assert row.available_stock() == 15
    row.reserve_stock(2)
    post(admin_client, url, sent(admin_client.get(url).text), stock=20)
    assert row.available_stock() == 18
    page = sent(admin_client.get(url).text) | {"stock-adjust": 5}
    post(admin_client, url, page | PUBLISH)
    assert (row.available_stock(), row.reserved_stock()) == (23, 2)


@each_model
def test_publishing_keeps_the_sales_and_outdates_other_editors(admin_client, model):
    row, url = create(model)
    post(admin_client, url, sent(admin_client.get(url).text), name="draft")
    page = sent(admin_client.get(url).text)
    row.take_stock(4)
    post(admin_client, url, page | PUBLISH, name="mine")
    assert model.objects.values_list("name", "stock").get() == ("mine", 6)
    response = admin_client.post(url, page | PUBLISH | {"name": "stale"})
    assert "Someone else changed" in response.text
    post(admin_client, url, sent(response.text) | PUBLISH)
    assert model.objects.values_list("name", "stock").get() == ("stale", 6)


@pytest.mark.parametrize("model", [DraftSnippet, ProductPage])
def test_any_revision_can_be_published(model):
    row, _ = create(model)
    revisions = []
    for row.name in "first", "second":
        revisions.append(row.save_revision())
        revisions[-1].publish()
        row.take_stock()
    assert not model.objects.get().has_unpublished_changes
    revisions[0].publish()
    stored = model.objects.values_list("name", "stock", "version")
    assert stored.get() == ("first", 8, 4)
    with pytest.raises(VersionConflict):
        row.save()


@pytest.mark.parametrize("model", [RevisedSnippet, DraftSnippet, ProductPage])
@pytest.mark.parametrize("live", [False, True])
def test_an_editor_does_not_conflict_with_her_own_autosaves(admin_client, model, live):
    row, url = create(model)
    if model is not RevisedSnippet:
        model.objects.update(live=live)
    page = sent(admin_client.get(url).text)

    def autosave(**typed):
        page.update(typed)
        answer = admin_client.post(url, page, headers=AS_JSON).json()
        assert answer["success"], answer
        page.update(answer["field_updates"])  # As the editor's script does.
        page["overwrite_revision_id"] = answer["revision_id"]

    autosave(name="first", stock=20)
    autosave(name="second", stock=30)
    row.take_stock(4)
    autosave(name="third")
    post(admin_client, url, page | PUBLISH)
    assert model.objects.values_list("name", "stock").get() == ("third", 26)


def test_a_page_is_added_and_then_autosaved(admin_client):
    row, _ = create(ProductPage)
    url = f"/cms/pages/add/models/productpage/{row.pk}/"
    page = sent(admin_client.get(url).text) | {"title": "Pot", "slug": "pot"}
    for name in "first", "second":
        page["name"] = name
        answer = admin_client.post(url, page, headers=AS_JSON).json()
        assert answer["success"], answer
        page.update(answer["field_updates"])
        url = answer.get("url", url)
    assert ProductPage.objects.get(slug="pot").name == "second"


def test_a_page_goes_through_the_rest_of_wagtails_actions(admin_client):
    row, url = create(ProductPage)
    root = row.get_parent()
    post(admin_client, url, sent(admin_client.get(url).text) | PUBLISH, name="first")
    first = ProductPage.objects.get().latest_revision
    row.take_stock(4)
    copy = ProductPage.objects.get().copy(update_attrs={"slug": "copy"})
    alias = ProductPage.objects.get(pk=row.pk).create_alias(update_slug="alias")
    for name in "second", "third":
        post(admin_client, url, sent(admin_client.get(url).text) | PUBLISH, name=name)
    assert ProductPage.objects.get(pk=alias.pk).name == "third"
    for action in "lock", "unlock", "unpublish", f"move/{copy.pk}/confirm":
        post(admin_client, f"/cms/pages/{row.pk}/{action}/", {})
    revert = f"/cms/pages/{row.pk}/revisions/{first.pk}/revert/"
    post(admin_client, revert, sent(admin_client.get(revert).text) | PUBLISH)
    row = ProductPage.objects.get(pk=row.pk)
    assert (row.name, row.stock, row.live) == ("first", 6, True)
    assert row.get_parent().pk == copy.pk
    post(admin_client, f"/cms/pages/{copy.pk}/delete/", {})
    assert [page.pk for page in root.get_descendants()] == [alias.pk]


@pytest.mark.parametrize("model", [DraftSnippet, ProductPage])
def test_a_scheduled_revision_is_published_after_later_changes(model):
    row, _ = create(model)
    row.name = "scheduled"
    row.save_revision(approved_go_live_at=timezone.now() - timedelta(minutes=1))
    model.objects.update(name="meanwhile")
    row.take_stock(4)
    call_command("publish_scheduled", verbosity=0)
    assert model.objects.values_list("name", "stock").get() == ("scheduled", 6)


def test_the_rows_of_an_inline_panel_are_guarded_too(admin_client):
    parent, _ = create(ProductPage)
    page = parent.add_child(instance=RangePage(title="Teas"))
    green = Variant.objects.create(page=page, name="green", stock=10)
    first = RangePage.objects.get().save_revision()
    url = f"/cms/pages/{page.pk}/edit/"
    stored = Variant.objects.values_list("name", "stock")
    for name, count in ("white", 20), ("black", 30):
        inputs = sent(admin_client.get(url).text) | PUBLISH
        typed = {"variants-0-name": name, "variants-0-stock": count}
        post(admin_client, url, inputs | typed)
        assert stored.get() == (name, count)
    stale = inputs | {"variants-0-name": "stale"}
    assert "Someone else changed" in admin_client.post(url, stale).text
    green.take_stock(4)
    first.publish()
    assert stored.get() == ("green", 26)
    Variant.objects.get().delete()
    type(first).objects.get(pk=first.pk).publish()
    assert stored.get() == ("green", 10)
