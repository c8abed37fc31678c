import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from django_tenants.utils import schema_context

from django_distlock import exactly_once, lock, no_overlap, once
from django_distlock.decorators import idempotent
from django_distlock.models import Reservation
from django_distlock.models.tables import Job, StoredResponse
from django_distlock.utils import keys
from django_distlock.views.identity import digest
from tests.packages.tenants.customers.models import Customer, Domain
from tests.packages.tenants.shop.models import Order, Product
from tests.support.locks import in_thread

SHARED = "django_distlock" not in settings.TENANT_APPS
#: Called by the next piece of work, while it holds its lock.
meanwhile = []


@pytest.fixture(scope="module", autouse=True)
def tenants(django_db_blocker):
    with django_db_blocker.unblock():
        call_command("migrate_schemas", shared=True, run_syncdb=True, verbosity=0)
        for name in "a", "b":
            customer = Customer.objects.create(schema_name=name)
            Domain.objects.create(tenant=customer, domain=f"{name}.test")
            connection.cursor().execute(f"CREATE SCHEMA {name}")
        call_command("migrate_schemas", tenant=True, run_syncdb=True, verbosity=0)
        yield
        connection.close()


@pytest.fixture(autouse=True)
def no_rows():
    for name in "a", "b":
        with schema_context(name):
            for model in Order, Job, StoredResponse:
                model.objects.all().delete()


def work():
    Order.objects.create()
    if meanwhile:
        in_thread(meanwhile.pop()).result(30)
    return connection.schema_name


def view(request, atomic):
    request.user = User(pk=1)
    return idempotent(atomic=bool(atomic))(lambda request: HttpResponse(work()))(
        request
    )


urlpatterns = [path("<int:atomic>/", view)]


def post(tenant, atomic=1, key="k"):
    headers = {"Host": f"{tenant}.test", "Idempotency-Key": key}
    return Client().post(f"/{atomic}/", headers=headers).content.decode()


def of_tenant(function):
    def call(tenant):
        with schema_context(tenant):
            return function()

    return call


async def async_work():
    return await sync_to_async(work)()


orders = of_tenant(Order.objects.count)
KINDS = {
    "request": post,
    "request, not atomic": lambda tenant: post(tenant, 0),
    "exactly_once": of_tenant(exactly_once("task")(work)),
    "once": of_tenant(once("job", per="1h")(work)),
    "once, async": of_tenant(async_to_sync(once("job", per="1h")(async_work))),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("together", [False, True])
def test_each_tenant_has_its_own_run(kind, together):
    call = KINDS[kind]
    if together:
        meanwhile.append(lambda: call("b"))
    assert call("a") == "a"
    assert (orders("a"), orders("b")) == (1, together)
    for tenant in "bab":
        assert call(tenant) in (tenant, None)
    assert (orders("a"), orders("b")) == (1, 1)


@pytest.mark.parametrize("first", ["public", "a"])
def test_the_public_schema_and_a_tenant_both_run_at_once(first):
    def run(tenants):
        def job():
            return [tenants[0], *(in_thread(run, tenants[1:]).result(30) or [])]

        with schema_context(tenants[0] if tenants else first):
            return once("nested", per=0.001)(job)()

    with schema_context("public"):
        Job.objects.all().delete()
    order = [first, *{"public", "a", "b"} - {first}]
    assert run(order) == order


def test_a_repeat_is_busy_though_another_tenant_came_first():
    answers = []
    meanwhile.append(lambda: answers.extend([post("b"), post("a")]))
    meanwhile.append(lambda: answers.append(post("b")))
    assert post("a") == "a"
    assert ["busy" in answer for answer in answers] == [True, True, False]


def test_a_job_outside_any_tenant_waits_for_a_plain_lock_of_its_name():
    job = once("plain", per=0.001)(lambda: "ran")
    with lock("plain").acquire():
        assert [of_tenant(job)(name) for name in ("public", "a")] == [None, "ran"]


def test_one_tenants_run_does_not_hold_up_anothers():
    call = of_tenant(no_overlap("sync")(work))
    meanwhile.append(lambda: call("b"))
    assert (call("a"), orders("a"), orders("b")) == ("a", 1, 1)


def test_a_rolled_back_run_is_recorded_for_its_tenant():
    with schema_context("b"), transaction.atomic():
        KINDS["once"]("b")
        transaction.set_rollback(True)
    assert [KINDS["once"](tenant) for tenant in "ba"] == [None, "a"]


def as_the_first_tenant_of_an_earlier_release(tenant):
    """Store a request and a run as they were: under the ids that have no tenant."""
    post("a"), KINDS["once"]("a")
    with schema_context("a"):
        plain = digest("POST", "/1/", ["auth.User", "1"], None, "k")
        StoredResponse.objects.update(id=plain, owner=tenant)
        Job.objects.update(id=keys.digest("", "job", b"job").hex(), tenant=tenant)


def test_what_release_0_2_stored_counts_for_its_tenant_alone():
    as_the_first_tenant_of_an_earlier_release("a")
    assert [post(tenant) for tenant in "bab"] == list("bab")
    assert [KINDS["once"](tenant) for tenant in "bab"] == ["b", None, None]
    assert (orders("a"), orders("b")) == (2, 2)


def test_what_release_0_1_stored_is_not_run_again_or_shown_to_a_stranger():
    as_the_first_tenant_of_an_earlier_release(None)
    if SHARED:  # Its rows do not say whose they are.
        assert all("already_done" in post(tenant) for tenant in "ba")
        assert [KINDS["once"](tenant) for tenant in "ba"] == [None, None]
    else:
        assert (post("b"), "already_done" in post("a")) == ("b", True)
        assert [KINDS["once"](tenant) for tenant in "ba"] == ["b", None]
    assert orders("a") == 2


def test_each_tenant_has_its_own_reservations_keys_and_journal():
    for name, stock in ("a", 5), ("b", 1):
        with schema_context(name):
            product = Product.objects.create(pk=1, stock=stock)
            assert product.available_stock() == stock
            product.reserve_stock(stock, key="cart")
            assert Reservation.objects.update(expires=0) == 1
            assert product.stock_entries().count() == 2
