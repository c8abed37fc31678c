import inspect
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured
from django.test import Client
from ninja import Router, Schema
from ninja.testing import TestClient

from django_distlock import testing
from django_distlock.decorators import idempotent, lock_view
from django_distlock.models.tables import StoredResponse
from django_distlock.views.identity import digest
from tests.app.models import Tally
from tests.packages.ninja.urls import PLACES, Bearer, Order
from tests.support.released import released

SETTINGS = {"DJANGO_SETTINGS_MODULE": "tests.settings"}
pytestmark = pytest.mark.django_db
kinds = pytest.mark.parametrize("kind", ["sync", "async"])
places = pytest.mark.parametrize("place", PLACES)


@pytest.fixture(autouse=True)
def users():
    return [User.objects.create(username=name) for name in ("ann", "bob")]


def send(url, token="ann", value=1):
    headers = {"Idempotency-Key": "k", "Authorization": f"Bearer {token}"}
    return Client().post(url, {"value": value}, "application/json", headers=headers)


@kinds
@places
@pytest.mark.parametrize("guard", ["idempotent", "scoped"])
def test_a_reply_is_replayed_to_its_own_caller_alone(guard, place, kind):
    url = f"/{guard}/{place}/{kind}/7"
    first, repeat = send(url), send(url)
    assert (first.status_code, first.json()) == (201, {"id": Tally.objects.get().pk})
    assert (repeat.status_code, repeat.content) == (201, first.content)
    assert repeat["X-Locks"] == first["X-Locks"]
    assert send(url, "nobody").status_code == 401
    assert send(url, value=2).status_code == 422
    others = [send(url, token).content for token in ["bob", "key1", "key2"] * 2]
    assert others[:3] == others[3:]
    assert len({first.content, *others}) == Tally.objects.count() == 4


@places
def test_an_error_undoes_the_operation(place):
    assert send(f"/idempotent/{place}/sync/7", value=-1).status_code == 400
    assert not Tally.objects.exists()


@kinds
@places
def test_a_lock_is_taken_after_authentication(place, kind):
    url = f"/locked/{place}/{kind}/7"
    with testing.busy("order:7:key1"):
        assert [send(url, t).status_code for t in ("key1", "nobody")] == [409, 401]
    assert send(url, "key1")["X-Locks"] == "order:7:key1"


def test_an_operation_may_return_a_dict():
    replies = [send("/plain/dict").json() for _ in "123"]
    assert replies == [{"id": Tally.objects.get().pk}] * 3


def test_a_reply_of_release_0_1_is_neither_shown_nor_run_again():
    send("/plain/dict")
    plain = digest("POST", "/plain/dict", None, None, "k")
    StoredResponse.objects.update(id=plain, owner=None)
    assert send("/plain/dict", "bob").json()["code"] == "already_done"


class Opaque:
    def __init__(self, token):
        self.token = token


class Named(Opaque):
    def __str__(self):
        return "API client"


@dataclass
class Secretive:
    token: str = field(repr=False)


class Claims(Schema):
    token: str


def callers_of(auth, **options):
    """Return what two callers get for one key, and then for a repeat of it."""
    router = Router()

    @router.post("/", auth=lambda request: auth(request.headers["X-Key"]))
    @idempotent(**options)
    def create(request):
        return {"for": request.headers["X-Key"], "id": Tally.objects.create().pk}

    client = TestClient(router)
    return [
        client.post("/", headers={"Idempotency-Key": "k", "X-Key": token}).json()
        for token in ["ann", "bob"] * 2
    ]


UNKNOWN = [Opaque, Named, bool, lambda token: {"client": Named(token)}]


@pytest.mark.parametrize("auth", UNKNOWN)
def test_a_caller_who_cannot_be_told_from_others_is_refused(auth, caplog):
    assert {reply["code"] for reply in callers_of(auth, scope="api")} == {"no_caller"}
    assert "callable scope" in caplog.text
    assert not Tally.objects.exists()


@pytest.mark.parametrize(
    ("auth", "scope"),
    [
        (Secretive, "api"),
        (lambda token: Claims(token=token), "api"),
        (lambda token: SimpleNamespace(id=token, at=object()), "api"),
        (lambda token: {"sub": token, "exp": time.time()}, None),
        *((auth, lambda request: request.headers["X-Key"]) for auth in UNKNOWN),
    ],
)
def test_any_other_caller_has_a_scope_of_its_own(auth, scope):
    replies = callers_of(auth, scope=scope)
    assert [reply["for"] for reply in replies] == ["ann", "bob"] * 2
    assert (replies[:2], Tally.objects.count()) == (replies[2:], 2)


def replies_to_clients(answer):
    """Send one key as each kind of client. Any release can run this."""
    from dataclasses import make_dataclass
    from types import SimpleNamespace

    from ninja import Router
    from ninja.testing import TestClient

    from django_distlock.decorators import idempotent

    clients = {
        "text": "text",
        "claims": {"sub": "ann", "exp": answer},
        "id": SimpleNamespace(id=7),
        "fields": make_dataclass("Client", ["name"])("ann"),
    }
    router = Router()
    post = router.post("/", auth=lambda request: clients[request.headers["X-Key"]])
    post(idempotent(scope="api")(lambda request: {"code": answer}))
    client = TestClient(router)
    headers = [{"Idempotency-Key": "k", "X-Key": kind} for kind in clients]
    return [client.post("/", headers=each).json()["code"] for each in headers]


@pytest.mark.stores("postgresql")
def test_what_release_0_2_stored_for_each_kind_of_client_counts(database):
    script = f"{inspect.getsource(replies_to_clients)}\nsay(replies_to_clients('old'))"
    with released(script, "866c116") as old:
        old.result()
    # It knew the last by its text alone, which two clients may share.
    assert replies_to_clients("new") == ["old", "old", "old", "already_done"]


def test_ninja_is_patched_only_once_an_operation_is_decorated():
    script = """if True:
        import sys, django
        django.setup()
        from django_distlock.decorators import idempotent, lock_view

        view = lock_view("a")(idempotent(lambda request: None))
        assert "ninja" not in sys.modules
        from ninja import Router
        from ninja.operation import Operation

        before = dict(vars(Operation))
        Router().post("/")(lambda request: None)
        idempotent(lambda request: None)
        assert vars(Operation) == before
        Router().post("/")(view)
        assert vars(Operation) != before
    """
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | SETTINGS
    )


def test_a_decorator_that_cannot_get_past_authentication_fails_loudly():
    with pytest.raises(ImproperlyConfigured, match="authentication"):
        send("/plain/7")
    assert not Tally.objects.exists()


def test_with_ninjas_own_test_client():
    router = Router()

    @router.post("/{pk}", auth=Bearer())
    @lock_view("order:{pk}")
    @idempotent(scope=lambda request, pk: pk)
    def create(request, pk: int, data: Order):
        return {"id": Tally.objects.create().pk}

    client = TestClient(router)
    headers = {"Idempotency-Key": "k", "Authorization": "Bearer ann"}
    replies = [client.post("/7", json={"value": 1}, headers=headers) for _ in "12"]
    assert [reply.json() for reply in replies] == [{"id": Tally.objects.get().pk}] * 2
