"""Projects can translate the messages of the admin and of forms."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from django.contrib.auth.models import User
from django.test import override_settings

from tests.app.counter_models import Ware
from tests.app.models import Item
from tests.models.pages import sent
from tests.support.servers import program

PACKAGE = Path(__file__).parents[1] / "django_distlock"
TEMPLATE = "locale/django.pot"


def messages_in(path):
    text = re.sub(r'"\n"', "", path.read_text())
    return set(re.findall(r'^msg(?:ctxt|id|id_plural) "(.+)"$', text, re.M))


def test_the_template_has_every_message(tmp_path):
    """If this fails, run ``make messages``."""
    program("xgettext")
    shutil.copytree(PACKAGE, copy := tmp_path / "django_distlock")
    (copy / TEMPLATE).unlink()
    command = [sys.executable, "-m", "django", "makemessages", "-l", "en", "--keep-pot"]
    subprocess.run(command, cwd=copy, env={"PATH": os.environ["PATH"]}, check=True)
    assert messages_in(PACKAGE / TEMPLATE) == messages_in(copy / TEMPLATE)


@pytest.mark.stores("sqlite")
def test_a_projects_translation_is_shown(database, client, tmp_path):
    folder = tmp_path / "eo/LC_MESSAGES"
    folder.mkdir(parents=True)
    commands = [
        [program("msgen"), PACKAGE / TEMPLATE],
        [program("msgfilter"), "--keep-header", "sed", "s/^/«/; s/$/»/"],
    ]
    text = b""
    for command in commands:
        text = subprocess.run(
            command, input=text, capture_output=True, check=True
        ).stdout
    text = text.replace(
        b"nplurals=INTEGER; plural=EXPRESSION", b"nplurals=2; plural=n!=1"
    )
    compile_it = [program("msgfmt"), "--use-fuzzy", "-o", folder / "django.mo", "-"]
    subprocess.run(compile_it, input=text, check=True)

    item = Item.objects.create(name="Tea", stock=5)
    item.reserve_stock(2)
    Ware.objects.create(stock=1)
    client.force_login(User.objects.create_superuser("admin"))
    url = f"/admin/app/item/{item.pk}/change/"
    with override_settings(LOCALE_PATHS=[tmp_path], LANGUAGE_CODE="eo"):
        page = sent(client.get(url).text)
        Item.objects.update(price=3)
        conflict = client.post(url, page | {"stock": 1}).text
        reservations = client.get("/admin/django_distlock/reservation/").text
        entries = client.get("/admin/django_distlock/journalentry/").text
    for listing in reservations, entries:
        headings = re.findall(r'<div class="text"><\w+[^>]*>([^<]+)<', listing)
        assert len(headings) == 7
        assert {each for each in headings if each[0] != "«"} <= {"ID"}
    for message in (
        "«Someone else changed this item while you were editing it.»",
        "«Price is now “3”.»",
        "«5 on hand, 2 reserved, 3 available»",
        "«That is too little for the 2 reserved.",
        "«Cancel the newest reservations until the rest fit»",
        "«Add or remove»",
        "«Set on hand»",
    ):
        assert message in conflict
    for message in "«2 of Item", "«held»", "«Cancel selected reservations»":
        assert message in reservations
