"""Wagtail's snippets and pages, through its own admin."""

import pytest
from wagtail.models import Locale, Page, Site

from django_distlock import VersionConflict
from tests.models.pages import sent
from tests.packages.models.models import (
    DraftSnippet,
    ProductPage,
    RevisedSnippet,
    Snippet,
)

pytestmark = [pytest.mark.usefixtures("database"), pytest.mark.stores("sqlite")]
each_model = pytest.mark.parametrize(
    "model", [Snippet, RevisedSnippet, DraftSnippet, ProductPage]
)
PUBLISH = {"action-publish": "Publish"}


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
