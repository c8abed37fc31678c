"""Every example in the README and the manual runs, and its tables are true."""

import inspect
import json
import re
import shlex
import textwrap
from io import StringIO
from pathlib import Path

import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connection, models
from django.template import engines
from django.test import RequestFactory, override_settings
from django.utils.module_loading import import_string

from django_distlock import held_locks, lock, once, testing
from django_distlock.locks import get_backend
from django_distlock.models import StockMixin, VersionedMixin
from tests.models.pages import sent
from tests.support.servers import Redis, running

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT).with_suffix("")): path.read_text()
    for path in [ROOT / "README.rst", *sorted(ROOT.glob("docs/**/*.rst"))]
}


def blocks(page, language):
    pattern = rf"^( *)\.\. code-block:: {re.escape(language)}\n((?:\n|\1 +.*\n)+)"
    return [textwrap.dedent(body) for _, body in re.findall(pattern, PAGES[page], re.M)]


def create_tables():
    known = connection.introspection.table_names()
    with connection.schema_editor() as editor:
        for model in apps.get_app_config("app").get_models():
            if model._meta.db_table not in known and not model._meta.proxy:
                editor.create_model(model)


def a_product_to_work_on():
    class Product(StockMixin, VersionedMixin):
        __module__ = "tests.app.models"
        price = models.IntegerField(default=0)

    create_tables()
    Product.objects.create(pk=7, stock=5)
    return Product


def run_python(page):
    """Run a page's Python, and return the names that it defines."""
    names = {"__name__": "tests.app.models"}
    if "Product" in PAGES[page] and "class Product(" not in PAGES[page]:
        names["Product"] = a_product_to_work_on()
    for block in blocks(page, "python"):
        # A model must have its table before the rest of its block uses it.
        for part in re.split(r"\n\n\n(?=\S)", block):
            exec(part, names)
            create_tables()
        settings = {k: names.pop(k) for k in ("DISTLOCK", "CACHES") if k in names}
        with override_settings(**settings):
            for alias in settings.get("DISTLOCK", ()):
                # Other stores' examples name hosts that are not ours to call.
                if get_backend(alias).database:
                    lock("a", backend=alias).acquire().release()
    return names


def run_page(page, redis_url):
    call_command("migrate", run_syncdb=True, verbosity=0)
    names = run_python(page)
    for block in blocks(page, "html+django"):
        assert "idempotency_key" in engines["django"].from_string(block).render(
            {"csrf_token": "x"}
        )
    given = names | {"redis_url": redis_url}
    for name, use in globals().items():
        if name.partition("_for_")[0] == f"use_{Path(page).name}".replace("-", "_"):
            use(*(given[argument] for argument in inspect.signature(use).parameters))


def post(body=b"{}"):
    request = RequestFactory().post(
        "/", body, "application/json", headers={"Idempotency-Key": "k"}
    )
    request.user = apps.get_model("auth.User")(pk=1)
    return request


def use_README(product, restock):
    restock(1, 4)
    restock(1, 4)
    product.refresh_from_db()
    assert (product.price, product.stock) == (1, 5 - 2 + 4)


def use_start(rebuild_report):
    assert rebuild_report(post(), pk=1).content == b"Rebuilt."


def use_admin(tea, ProductForm, ShelfForm):
    page = sent(ShelfForm(instance=tea))
    ShelfForm(page | {"stock": 12}, instance=tea).save()
    assert tea.available_stock() == 8
    assert "Someone else" in str(ProductForm({"version": 0}, instance=tea).errors)


def use_rest_framework(Product, ProductSerializer, REST_FRAMEWORK):
    tea = Product.objects.create(name="Tea")
    assert ProductSerializer(tea).data["version"] == tea.version
    assert callable(import_string(REST_FRAMEWORK["EXCEPTION_HANDLER"]))


def use_views_for_payments(pay):
    def unreachable():
        raise ConnectionRefusedError

    def status(charge):
        request = post()
        request.path = "/pay/"
        return pay(request, charge).status_code

    assert [status(unreachable), status(int), status(unreachable)] == [502, 200, 200]


def use_views(Product, cancel, checkout, webhook):
    assert cancel(post(), pk=1).status_code == 200
    assert [checkout(post()).status_code for _ in "12"] == [201, 201]
    assert Product.objects.get().stock == 4
    replays = [
        webhook(post(b'{"id": 1}')).has_header("Idempotent-Replayed") for _ in "12"
    ]
    assert replays == [False, True]


def use_jobs(Product, sync, send_invoices):
    assert Product.objects.get().stock == 8
    assert sync(3) == "Synced 3."
    send_invoices()
    testing.next_period()
    assert [send_invoices()[:9], send_invoices()] == ["Sent for ", None]


def use_tenants(current, send_all_digests):
    with override_settings(DISTLOCK_TENANT=current):
        assert send_all_digests() == ["Sent for acme.", "Sent for globex."]
        assert send_all_digests() == [None, None]


def use_views_for_api_keys(create_order):
    def is_replayed(api_key):
        headers = {"Idempotency-Key": "k", "X-API-Key": api_key}
        response = create_order(RequestFactory().post("/orders/", headers=headers))
        return response.has_header("Idempotent-Replayed")

    assert [is_replayed(api_key) for api_key in "aba"] == [False, False, True]


def use_recipes_for_stock(Product, StockLevel, reserve_anywhere):
    product = Product.objects.get(pk=7)
    a, b = (StockLevel.objects.create(product=product, stock=n) for n in (2, 3))
    assert reserve_anywhere(product, 4).amounts == {b.pk: 3, a.pk: 1}
    assert reserve_anywhere(product, 2) is None


def use_recipes(sync_customer, call_partner, lead):
    from prometheus_client import REGISTRY

    assert sync_customer.apply([3]).get() == "Synced 3."
    assert call_partner(lambda: held_locks()[0].limit) == 5
    leaders = []
    lead([lambda: leaders.extend(record.name for record in held_locks())])
    assert leaders == ["scheduler"]
    label = {"lock": "customer:{customer_id}"}
    assert REGISTRY.get_sample_value("distlock_wait_seconds_count", label) == 1


def use_moving(during_the_move, redis_url):
    cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": redis_url}
    with override_settings(CACHES={"default": cache}):
        assert during_the_move(held_locks)[0].name == "report"


#: The pages whose examples are for one database.
VENDORS = {"docs/stores/postgresql": "postgresql", "docs/stores/mysql": "mysql"}


@pytest.mark.stores(*VENDORS.values())
def test_the_examples_for_one_database_run(store, spawn):
    (page,) = [page for page in VENDORS if VENDORS[page] == store.name]
    spawn(run_page, page, None).result()


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p not in VENDORS]
)
def test_the_examples_run(store, spawn, tmp_path, page):
    redis_url = running(Redis).url if page == "docs/moving" else None
    where = store.database | {"NAME": str(tmp_path / "db")}, {}
    spawn(run_page, page, redis_url, where=where).result()


@pytest.mark.django_db
def test_the_commands_run():
    lines = [
        line
        for page in PAGES
        for block in blocks(page, "console")
        for line in block.splitlines()
    ]
    commands = [
        shlex.split(line, comments=True)[3:]
        for line in lines
        if line.startswith("$ python manage.py distlock_")
    ]
    assert len(commands) > 5
    for name, *arguments in commands:
        if "--" in arguments:  # The program is the reader's own.
            arguments = [*arguments[: arguments.index("--") + 1], "true"]
        held = lock("order:7").acquire()
        extra = ["--noinput"] if name == "distlock_release" else []
        call_command(name, *arguments, *extra, stdout=StringIO())
        assert held.lost == bool(extra)
        held.release()


def test_the_table_of_stores_matches_the_flags():
    row = r"^``([\w.]+Backend)`` +(yes|no) +(yes|no) +(yes|no) "
    rows = re.findall(row, PAGES["docs/stores/index"], re.M)
    assert len(rows) == 8
    for path, *claims in rows:
        backend = import_string(f"django_distlock.backends.{path}")
        flags = (
            backend.supports_shared,
            backend.supports_fairness,
            backend.supports_push,
        )
        assert [claim == "yes" for claim in claims] == list(flags), path


def test_every_check_id_is_listed():
    source = "".join(path.read_text() for path in ROOT.glob("django_distlock/**/*.py"))
    ids = r"distlock\.[EW]\d{3}"
    assert set(re.findall(ids, source)) == set(re.findall(ids, PAGES["docs/settings"]))


@pytest.mark.django_db
def test_the_json_has_the_keys_that_are_listed():
    out = StringIO()
    once("job", per=1)(lambda: call_command("distlock_status", "--json", stdout=out))()
    status = json.loads(out.getvalue())
    keys = {
        *status,
        *(key for part in ("backends", "locks", "jobs") for key in status[part][0]),
    }
    assert {
        key for key in keys if f"``{key}``" not in PAGES["docs/operations"]
    } == set()
