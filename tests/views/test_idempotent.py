import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from io import BytesIO

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.template import engines
from django.template.response import TemplateResponse
from django.test import Client, RequestFactory
from django.test.client import encode_multipart
from hypothesis import given
from hypothesis import strategies as st
from rest_framework.authentication import BaseAuthentication
from rest_framework.decorators import api_view, authentication_classes
from rest_framework.exceptions import ValidationError

from django_distlock import held_locks, testing
from django_distlock.decorators import idempotent
from django_distlock.models.tables import StoredResponse
from django_distlock.views.responses import MAX_BODY
from tests.app.models import Tally
from tests.app.urls import KINDS
from tests.support.locks import in_thread
from tests.support.pages import inputs
from tests.support.programs import post, web_server
from tests.support.servers import eventually

in_memory = pytest.mark.django_db


def send(client, url, key="k", data=None):
    headers = {} if key is None else {"Idempotency-Key": key}
    return client.post(url, data or {"n": 1}, "application/json", headers=headers)


def request(key="k", body=b"{}", kind="application/json"):
    headers = {} if key is None else {"Idempotency-Key": key}
    return RequestFactory().generic("POST", "/", body, kind, headers=headers)


def counted(answer=HttpResponse, **options):
    @idempotent(**{"scope": "test"} | options)
    def view(request):
        Tally.objects.create()
        return answer()

    return view


@in_memory
@pytest.mark.parametrize("kind", KINDS)
def test_a_key_belongs_to_one_caller_one_endpoint_and_its_data(caller, kind):
    ann, bob, url = caller("ann", kind), caller("bob", kind), f"/idempotent/{kind}/7/"
    first, repeat = send(ann, url), send(ann, url, '"k"')
    assert (repeat.status_code, repeat.content) == (201, first.content)
    assert repeat["Content-Type"] == first["Content-Type"]
    assert repeat["Idempotent-Replayed"] == "true"
    assert send(ann, url, data={"n": 2}).status_code == 422
    assert send(Client(), url).status_code == 400
    assert Tally.objects.count() == 1
    others = send(bob, url), send(ann, url.replace("7", "8")), send(ann, url, None)
    assert len({response.json()["order"] for response in (first, *others)}) == 4


@in_memory
@pytest.mark.parametrize("kind", ["api-method", "api-as_view", "api-dispatch"])
@pytest.mark.parametrize("form", [True, False])
def test_an_api_still_reads_the_data_of_a_session_user(caller, kind, form):
    client = caller("ann")
    options = {} if form else {"content_type": "application/json"}
    first, repeat = (
        client.post(
            f"/idempotent/{kind}/7/",
            {"n": "1"},
            headers={"Idempotency-Key": "k"},
            **options,
        )
        for _ in "12"
    )
    assert first.json()["data"] == {"n": ["1"] if form else "1"}
    assert repeat.content == first.content


@in_memory
def test_a_form_field_tells_anonymous_visitors_apart():
    def visitor():
        client, page = Client(), RequestFactory().get("/")
        page.session = session = client.session
        tag = engines["django"].from_string(
            "{% load distlock %}{% idempotency_field %}"
        )
        client.form = inputs(tag.render({}, page))
        session.save()
        return client

    ann, bob = visitor(), visitor()
    assert ann.form != bob.form
    answers = [
        c.post("/idempotent/function/1/", ann.form).content for c in (ann, ann, bob)
    ]
    assert answers[0] == answers[1] != answers[2]


@in_memory
def test_a_resent_form_is_the_same_despite_its_boundary_and_csrf_token():
    def form(boundary, upload):
        file = BytesIO(upload)
        file.name = "scan.txt"
        data = {"idempotency_key": "k", "csrfmiddlewaretoken": boundary, "scan": file}
        return request(
            None,
            encode_multipart(boundary, data),
            f"multipart/form-data; boundary={boundary}",
        )

    view = idempotent(scope="test")(
        lambda request: HttpResponse(request.FILES["scan"].read())
    )
    assert view(form("one", b"page")).content == b"page"
    assert view(form("two", b"page")).has_header("Idempotent-Replayed")
    assert view(form("one", b"other")).status_code == 422


@in_memory
def test_any_key_is_the_same_quoted_or_bare():
    view = counted()

    @given(st.from_regex(r"[A-Za-z0-9_:+/=\\-]{1,255}", fullmatch=True))
    def check(key):
        view(request(key))
        assert view(request(json.dumps(key))).has_header("Idempotent-Replayed")

    check()


@in_memory
@pytest.mark.parametrize(
    "key", [None, "", '""', "x" * 256, '"open', "a, b", "é", "a\x01"]
)
def test_a_missing_or_malformed_key_is_400(key):
    assert counted(required=True)(request(key)).status_code == 400
    assert not Tally.objects.exists()


@in_memory
def test_an_outage_is_503_and_a_safe_method_needs_no_key():
    view = counted(required=True)
    with testing.unavailable():
        assert view(request()).status_code == 503
        assert not Tally.objects.exists()
        assert view(RequestFactory().get("/")).status_code == 200


@in_memory
def test_callables_find_the_key_and_the_data():
    view = counted(key=lambda r: json.loads(r.body)["id"], fingerprint=lambda r: "any")
    statuses = [
        view(request(None, body)).status_code
        for body in (b'{"id": 1}', b'{"id":1}', b"{}", b"?")
    ]
    assert (statuses, Tally.objects.count()) == ([200, 200, 400, 400], 1)


def test_a_webhook_that_is_resent_for_years_with_an_attempt_count_runs_once(database):
    def deliver(attempt, **options):
        view = counted(key=lambda r: json.loads(r.body)["id"], ttl=None, **options)
        return view(request(None, json.dumps({"id": 1, "attempt": attempt})))

    assert [deliver(1).status_code, deliver(2).status_code] == [200, 422]
    with testing.advance("3650d"):
        assert deliver(3, fingerprint=False).has_header("Idempotent-Replayed")
    assert Tally.objects.count() == 1


@in_memory
@pytest.mark.parametrize("status", [500, 503, 409, 429, None])
def test_a_failure_is_neither_recorded_nor_kept(status):
    failing = counted(lambda: HttpResponse(status=status) if status else 1 / 0)
    if status:
        assert failing(request()).status_code == status
    else:
        with pytest.raises(ZeroDivisionError):
            failing(request())
    assert counted()(request()).status_code == 200
    assert Tally.objects.count() == 1


@in_memory
def test_a_replay_has_the_headers_but_no_cookies():
    def answer():
        response = HttpResponse("hi", status=404, headers={"X-Order": "7"})
        response.set_cookie("secret", "1")
        return response

    first, repeat = counted(answer)(request()), counted(answer)(request())
    assert first.cookies
    assert (repeat.status_code, repeat["X-Order"], repeat.cookies) == (404, "7", {})


@in_memory
@pytest.mark.parametrize(
    "answer",
    [
        lambda: StreamingHttpResponse(iter([b"h", b"i"])),
        lambda: FileResponse(BytesIO(b"hi")),
        lambda: TemplateResponse(None, engines["django"].from_string("hi")),
    ],
)
def test_a_replay_is_never_empty(answer):
    assert [counted(answer)(request()).getvalue() for _ in "12"] == [b"hi", b"hi"]


@in_memory
@pytest.mark.parametrize("kind", [HttpResponse, StreamingHttpResponse])
def test_past_the_size_limit_the_view_still_runs_once(kind):
    view = counted(lambda: kind([b"x" * MAX_BODY, b"y", b"z"]))
    assert len(view(request()).getvalue()) == MAX_BODY + 2
    assert view(request()).status_code == 409
    assert Tally.objects.count() == 1


def test_records_expire_and_are_purged(database):
    view = counted(ttl=0.001)
    for key in "abc":
        view(request(key, b"\xff"))
    assert eventually(
        lambda: not view(request("a", b"\xff")).has_header("Idempotent-Replayed")
    )
    assert eventually(
        lambda: view(request("d")) and StoredResponse.objects.count() <= 1
    )
    for _ in "12":
        assert (
            counted(lambda: HttpResponse(b"\0\xff"))(request("e")).content == b"\0\xff"
        )


@pytest.mark.parametrize("atomic", [True, False])
def test_a_repeat_in_flight_is_409(database, atomic):
    view = counted(
        lambda: HttpResponse(in_thread(view, request()).result(30).status_code),
        atomic=atomic,
    )
    assert view(request()).content == b"409"


@in_memory
def test_work_that_cannot_be_undone_is_recorded_though_the_lock_was_lost():
    view = counted(
        lambda: testing.lose(held_locks()[0].name) and HttpResponse(), atomic=False
    )
    assert [view(request()).status_code for _ in "12"] == [200, 200]
    assert Tally.objects.count() == 1


@pytest.mark.parametrize(
    ("server", "kind", "atomic_requests"),
    [
        ("gthread", "api-method", False),
        ("gthread", "function", True),
        ("uvicorn", "async-function", False),
    ],
)
@pytest.mark.slow
def test_fifty_requests_at_once_make_one_order(
    store, database, launch, server, kind, atomic_requests
):
    store.configure({"ATOMIC_REQUESTS": atomic_requests})
    port = web_server(launch, server)

    def order(_=None):
        return post(
            port,
            f"/scoped/{kind}/1/",
            Idempotency_Key="k",
            Content_Type="application/json",
        )

    with ThreadPoolExecutor(50) as pool:
        answers = list(pool.map(order, range(50)))
    assert Tally.objects.count() == 1
    assert {answer for answer in answers if answer[0] != 409} == {order()}


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize("server", ["gthread", "uvicorn"])
@pytest.mark.slow
def test_a_real_server_keeps_callers_of_one_key_apart(database, launch, caller, server):
    port = web_server(launch, server)

    def order(**headers):
        url = "/idempotent/api-outside/1/"
        return post(
            port, url, Idempotency_Key="k", Content_Type="application/json", **headers
        )

    tokens = [f"Token {caller(name, 'api').user.auth_token}" for name in ("ann", "bob")]
    ann, bob, ann_again = (order(Authorization=tokens[n]) for n in (0, 1, 0))
    assert ann == ann_again != bob
    assert (ann[0], bob[0], order()[0], Tally.objects.count()) == (201, 201, 400, 2)


@pytest.mark.stores("sqlite", "postgresql", "redis")
@pytest.mark.slow
def test_a_killed_worker_leaves_neither_the_order_nor_a_stuck_key(
    store, database, launch
):
    store.configure(LEASE=2)
    port, url = web_server(launch, "gthread"), "/scoped/function/1/"
    with pytest.raises((HTTPException, ConnectionError)):
        post(port, url, Idempotency_Key="k", X_Die="now")
    assert not Tally.objects.exists()
    eventually(lambda: post(port, url, Idempotency_Key="k")[0] == 201)
    assert Tally.objects.count() == 1


@in_memory
def test_an_async_view_is_seen_through_when_its_client_hangs_up():
    async def main():
        written, go_on = asyncio.Event(), asyncio.Event()

        @idempotent(scope="test")
        async def view(request):
            await Tally.objects.acreate()
            written.set()
            await go_on.wait()
            return HttpResponse()

        first = asyncio.create_task(view(request()))
        await written.wait()
        first.cancel()
        await asyncio.sleep(0)
        go_on.set()
        await asyncio.wait([first])
        return await view(request())

    assert async_to_sync(main)().has_header("Idempotent-Replayed")
    assert Tally.objects.count() == 1


@in_memory
def test_an_api_exception_is_undone_even_with_the_decorator_outside():
    @idempotent(scope="test")
    @api_view(["POST"])
    def view(request):
        Tally.objects.create()
        raise ValidationError

    assert view(request()).status_code == 400
    assert not Tally.objects.exists()
    assert not StoredResponse.objects.exists()


@in_memory
def test_an_anonymous_scope_is_none_and_nested_decorators_are_one():
    assert counted(scope=lambda request: AnonymousUser())(request()).status_code == 400
    nested = idempotent(scope="test")(counted())
    assert [nested(request()).status_code for _ in "12"] == [200, 200]
    assert Tally.objects.count() == 1


@in_memory
@pytest.mark.parametrize("as_user", [True, False])
@pytest.mark.parametrize("known", [True, False])
def test_api_clients_with_no_users_never_share_a_fixed_scope(as_user, known):
    class Partner:
        is_authenticated = True

    class ByHeader(BaseAuthentication):
        def authenticate(self, request):
            partner = Partner()
            partner.id = request.headers["X-Key"] if known else None
            return (partner, None) if as_user else (AnonymousUser(), partner)

    @idempotent(scope="partners")
    @api_view(["POST"])
    @authentication_classes([ByHeader])
    def view(request):
        return HttpResponse(request.headers["X-Key"], status=201 + len(replies))

    replies = []
    for name in "aba":
        headers = {"Idempotency-Key": "k", "X-Key": name}
        replies.append(view(RequestFactory().post("/", headers=headers)).status_code)
    assert replies == ([201, 202, 201] if known else [400] * 3)
