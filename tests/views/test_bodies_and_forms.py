"""What works without a key works with one; and a browser's double click."""

import gzip
import hashlib
import tempfile
import threading
import tracemalloc
from io import BytesIO
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server

import pytest
from django.contrib import messages
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse, HttpResponseRedirect
from django.template import engines
from django.test import Client, RequestFactory
from django.test.client import BOUNDARY, MULTIPART_CONTENT, encode_multipart
from django.views.decorators.gzip import gzip_page
from hypothesis import given
from hypothesis import strategies as st
from rest_framework.decorators import api_view
from rest_framework.response import Response

from django_distlock.decorators import idempotent
from django_distlock.views import identity
from tests.app.models import Tally
from tests.support.browser import chromium
from tests.support.locks import await_waiters, in_thread
from tests.support.pages import inputs
from tests.support.servers import HOST
from tests.views.test_idempotent import request
from tests.views.test_request_state import repeatable_read

in_memory = pytest.mark.django_db
guard = idempotent(scope="test")
BROWSER = {"Accept": "text/html"}


@in_memory
@pytest.mark.parametrize("method", ["POST", "PATCH"])
def test_a_large_upload_reaches_an_api_view_whole(method):
    def send(content, boundary=BOUNDARY):
        body = encode_multipart(boundary, {"scan": BytesIO(content)})
        kind = MULTIPART_CONTENT.replace(BOUNDARY, boundary)
        headers = {"Idempotency-Key": "k"}
        return view(RequestFactory().generic(method, "/", body, kind, headers=headers))

    @guard
    @api_view([method])
    def view(request):
        with request.data["scan"] as scan:
            return Response(scan.read() == content)

    content = b"page" * 750_000
    assert send(content).content == b"true"
    assert send(content, "another").has_header("Idempotent-Replayed")
    assert send(content[:-1] + b"!").status_code == 422


@in_memory
@pytest.mark.parametrize("kind", ["text/csv", *identity.FORMS])
def test_a_view_can_stream_any_body_and_it_is_not_held_in_memory(kind):
    @guard
    def view(request):
        return HttpResponse(sum(map(len, iter(lambda: request.read(4096), b""))))

    view(request("warm", kind=kind))
    large = request(body=b"x" * 20_000_000, kind=kind)
    tracemalloc.start()
    try:
        assert view(large).content == b"20000000"
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


@in_memory
@pytest.mark.parametrize("kind", ["application/json", MULTIPART_CONTENT])
def test_a_read_only_file_system_is_in_the_way_only_of_what_django_would_write(
    kind, settings, monkeypatch, caplog
):
    def send(size):
        body = encode_multipart(BOUNDARY, {"scan": BytesIO(b"x" * size)})
        return view(request(str(size), body, kind)).status_code

    monkeypatch.setattr(tempfile, "tempdir", "/proc")  # Not even root can write there.
    view = guard(lambda request: HttpResponse(len(request.body)))
    assert [send(2_000_000), send(2_000_000), send(3_000_000)] == [200, 200, 413]
    assert "FILE_UPLOAD_TEMP_DIR" in caplog.text
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 4_000_000
    assert send(3_000_000) == 200


@given(st.text("ab-", max_size=40), st.text("ab", max_size=4), st.integers(1, 9))
def test_a_body_has_one_digest_however_it_is_read(body, boundary, chunk):
    body, boundary = body.encode(), boundary.encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identity, "CHUNK", chunk)
        found = identity._digest_without(BytesIO(body), boundary)
    assert found == hashlib.sha256(body.replace(boundary, b"")).hexdigest()


@in_memory
def test_a_compressed_reply_is_replayed_as_the_client_can_read_it():
    def send(accepted):
        sent = request()
        sent.META["HTTP_ACCEPT_ENCODING"] = accepted
        vars(sent).pop("headers", None)
        return view(sent)

    text = b"text " * 100
    view = guard(gzip_page(lambda request: HttpResponse(text)))
    for accepted in "gzip", "br, GZIP; q=0.5":
        assert gzip.decompress(send(accepted).content) == text
    for accepted in "", "br", "gzip;q=0":
        response = send(accepted)
        assert (response.content, response.get("Content-Encoding")) == (text, None)
        assert not response.has_header("Content-Length")


PAGE = """{% load distlock %}
<p>{% for message in messages %}{{ message }}{% endfor %}</p>
<form method="post" action="/?buy">{% idempotency_field %}
<input name="count" value="1">
<button>Buy</button></form>"""


def shop(during=lambda: None):
    @idempotent
    def view(request):
        if request.method == "GET":
            page = engines["django"].from_string(PAGE)
            return HttpResponse(page.render({}, request))
        order = Tally.objects.create(value=request.POST["count"])
        request.session["order"] = order.pk
        messages.success(request, f"Order {order.pk} is placed.")
        during()
        return HttpResponseRedirect(f"/?order={order.pk}")

    return view


@pytest.mark.parametrize("storage", ["cookie.CookieStorage", "session.SessionStorage"])
@pytest.mark.parametrize("snapshot", [False, True])
def test_a_double_click_ends_on_the_first_clicks_page(
    store, database, serve, settings, storage, snapshot
):
    def click_again():
        clicks.append(in_thread(lambda: second.post("/", form, headers=BROWSER)))
        await_waiters("idempotent:*")

    settings.MESSAGE_STORAGE = f"django.contrib.messages.storage.{storage}"
    if snapshot:
        repeatable_read(store)
    serve(shop(click_again))
    first, second, clicks = Client(), Client(), []
    form = inputs(first.get("/").text)
    second.cookies.update(first.cookies)
    lost = first.post("/", form, headers=BROWSER)
    order = Tally.objects.get().pk
    assert clicks[0].result(30).url == lost.url == f"/?order={order}"
    assert second.get(lost.url).text.count(f"Order {order} is placed.") == 1
    assert second.session["order"] == order


@in_memory
def test_a_resent_form_has_its_message_once_and_a_changed_one_is_new(serve):
    serve(shop())
    client = Client(headers=BROWSER)
    form = inputs(client.get("/").text)
    pages = [client.post("/", form | {"count": count}).url for count in "1122"]
    assert pages[0] == pages[1] != pages[2] == pages[3]
    assert client.get("/").text.count("is placed") == Tally.objects.count() == 2


@in_memory
def test_a_webhook_that_posts_a_form_is_not_taken_for_a_browser():
    view = idempotent(scope="all", key=lambda r: r.POST["id"])(lambda r: HttpResponse())
    posts = [RequestFactory(headers=BROWSER).post("/", {"id": 1, "n": n}) for n in "12"]
    assert [view(post).status_code for post in posts] == [200, 422]


def test_the_script_of_the_field_has_the_nonce_of_the_page():
    tag = engines["django"].from_string("{% load distlock %}{% idempotency_field %}")
    assert '<script nonce="a&quot;">' in tag.render({"csp_nonce": 'a"'})


@pytest.mark.stores("sqlite")
@pytest.mark.slow
def test_in_a_browser_back_and_a_second_purchase_make_two_orders(database, serve):
    class Server(ThreadingMixIn, WSGIServer):
        daemon_threads = True

    serve(shop())
    with make_server(HOST, 0, WSGIHandler(), Server) as server, chromium() as browser:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page, pages = browser.new_page(), set()
        page.goto(f"http://{HOST}:{server.server_port}/")
        page.reload()  # With its session cookie, so that Back finds it in the cache.
        for _ in "12":
            page.click("button")
            page.wait_for_url("**/?order=*")
            assert "is placed" in page.inner_text("p")
            pages.add(page.url)
            page.go_back()
        server.shutdown()
    assert len(pages) == Tally.objects.count() == 2
