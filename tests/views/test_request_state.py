"""A locked view's user, session and rendering, and ``ATOMIC_REQUESTS``."""

import threading
from contextlib import ExitStack, suppress

import pytest
from django.contrib import messages
from django.contrib.auth import logout
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.http import Http404, HttpResponse
from django.template import engines
from django.template.response import TemplateResponse
from django.test import Client, override_settings
from django.urls import path
from django.utils.deprecation import MiddlewareMixin
from django.views import View
from rest_framework.decorators import api_view
from rest_framework.response import Response

from django_distlock import StaleSnapshot, lock, testing
from django_distlock.decorators import idempotent, lock_view
from tests.app.models import Tally
from tests.core.test_cursor_methods import copy_in
from tests.support.locks import in_thread, is_free

in_memory = pytest.mark.django_db
cart_lock = lock_view("cart:{request.user.pk}")


class Meet(MiddlewareMixin):
    """Holds requests together: once they have loaded, and before they are saved."""

    barrier = None

    def process_request(self, request):
        assert request.user.is_authenticated
        if "Touch" in request.headers:
            request.session["came"] = request.headers["Touch"]
        self.barrier.wait(30)

    def process_response(self, request, response):
        self.barrier.wait(30)
        if "Touch" in request.headers:
            request.session[f"left {request.headers['Touch']}"] = True
        return response


def add_one(request):
    request.session["n"] = request.session.get("n", 0) + 1
    request.user.last_name += "x"
    request.user.save()
    return HttpResponse()


@login_required
@lock_view("cart")
async def add_one_async(request):
    await request.session.aset("n", await request.session.aget("n", 0) + 1)
    user = await request.auser()
    user.last_name += "x"
    await user.asave()
    return HttpResponse()


ADDERS = {
    "function": cart_lock(add_one),
    "async": add_one_async,
    "api": cart_lock(api_view(["POST"])(add_one)),
    "two locks": lock_view("outer", shared=True)(cart_lock(add_one)),
    "idempotent inside": cart_lock(idempotent(add_one)),
    "not atomic inside": cart_lock(idempotent(atomic=False)(add_one)),
    "idempotent outside": idempotent(cart_lock(add_one)),
}


@pytest.fixture
def four_at_once(settings, serve, caller):
    """Post four times in one session, and return the session and the user."""

    def four_at_once(view, touch=False):
        serve(view)
        ann = caller("ann")
        settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.Meet"]
        Meet.barrier = threading.Barrier(4)

        def post(number):
            client = Client()
            client.cookies = ann.cookies
            headers = {"Idempotency-Key": number} | ({"Touch": number} if touch else {})
            return client.post("/", headers=headers).status_code

        posts = [in_thread(post, number) for number in "0123"]
        assert [each.result(60) for each in posts] == [200] * 4
        return ann.session, len(User.objects.get().last_name)

    return four_at_once


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize("kind", ADDERS)
def test_four_requests_that_each_add_one_make_four(database, four_at_once, kind):
    session, count = four_at_once(ADDERS[kind])
    assert (session["n"], count) == (4, 4)


@pytest.mark.stores("postgresql")
@pytest.mark.parametrize("engine", ["db", "cache", "cached_db"])
def test_what_middleware_puts_in_the_session_is_kept_too(
    database, four_at_once, settings, engine
):
    settings.SESSION_ENGINE = f"django.contrib.sessions.backends.{engine}"
    session, _ = four_at_once(ADDERS["function"], touch=True)
    assert (session["n"], "came" in session) == (4, True)
    assert all(session[f"left {number}"] for number in "0123")


def repeatable_read(store, **more):
    level = {"postgresql": 3, "mysql": "repeatable read"}.get(connection.vendor)
    options = {"isolation_level": level} if level else {}
    options = store.database.get("OPTIONS", {}) | options
    store.configure({"ATOMIC_REQUESTS": True, "OPTIONS": options, **more})


@pytest.mark.parametrize("snapshot", [False, True])
def test_they_make_four_under_atomic_requests(
    store, database, four_at_once, settings, snapshot
):
    settings.SESSION_SAVE_EVERY_REQUEST = True
    store.configure({"ATOMIC_REQUESTS": True})
    if snapshot:
        repeatable_read(store)
    session, count = four_at_once(ADDERS["api" if snapshot else "function"])
    assert (session["n"], count) == (4, 4)


@pytest.mark.parametrize(
    "guard", [lock_view("a"), idempotent, lambda view: lock_view("a")(idempotent(view))]
)
def test_under_repeatable_read_a_view_is_still_all_or_nothing(
    store, database, serve, caller, guard
):
    class Page(View):
        @guard
        def post(self, request):
            Tally.objects.create()
            return HttpResponse(1 / int(request.POST["by"]))

    repeatable_read(store)
    serve(login_required(Page.as_view()))
    ann, key = caller("ann"), {"Idempotency-Key": "k"}
    with pytest.raises(ZeroDivisionError):
        ann.post("/", {"by": 0}, headers=key)
    assert ann.post("/", {"by": 1}, headers=key).status_code == 200
    assert Tally.objects.count() == 1


@pytest.mark.parametrize("guard", [lock_view("a"), idempotent(scope="all")])
@pytest.mark.parametrize("before", ["reads", "writes", "defers a write"])
def test_a_failure_outside_the_decorator_undoes_the_whole_request(
    store, database, serve, guard, before
):
    def view(request):
        Tally.objects.count()
        if before == "writes":
            Tally.objects.create()
        elif before == "defers a write":
            transaction.on_commit(Tally.objects.create)
        # A transaction that has done more than read cannot be given a new snapshot.
        with suppress(*([] if before == "reads" else [StaleSnapshot])):
            guard(lambda request: HttpResponse(Tally.objects.create()))(request)
        raise Http404

    repeatable_read(store)
    serve(view)
    assert Client().post("/", headers={"Idempotency-Key": "k"}).status_code == 404
    assert not Tally.objects.exists()


@pytest.mark.stores("postgresql")
def test_a_copy_before_the_decorator_is_not_committed_early(store, database, serve):
    def view(request):
        copy_in(iter(["1\n"]))
        with suppress(StaleSnapshot):
            lock_view("a")(lambda request: HttpResponse())(request)
        raise Http404

    repeatable_read(store)
    serve(view)
    assert Client().post("/").status_code == 404
    assert not Tally.objects.exists()


@pytest.mark.stores("postgresql")
@pytest.mark.slow
@pytest.mark.parametrize("has_locked", [False, True])
def test_nor_is_a_write_from_before_any_view_was_decorated(
    store, database, spawn, has_locked
):
    def first_request():
        from django_distlock.locks import hooks

        def view(request):
            assert not hooks._watchers
            Tally.objects.create()
            with suppress(StaleSnapshot):
                lock_view("a")(lambda request: HttpResponse())(request)
            raise Http404

        if has_locked:
            with lock("b"):
                pass
        urls = type("URLs", (), {"urlpatterns": [path("", view)]})
        with override_settings(ROOT_URLCONF=urls, ALLOWED_HOSTS=["*"]):
            return Client().post("/").status_code

    repeatable_read(store)
    assert spawn(first_request).result() == 404
    assert not Tally.objects.exists()


@pytest.mark.parametrize("kind", ["idempotent inside", "not atomic inside"])
def test_stacked_decorators_make_four_under_repeatable_read(
    store, database, four_at_once, kind
):
    repeatable_read(store)
    session, count = four_at_once(ADDERS[kind])
    assert (session["n"], count) == (4, 4)


@pytest.mark.stores("postgresql")
def test_a_lock_in_the_requests_transaction_is_never_cut_short(store, database, serve):
    inner = idempotent(atomic=False, scope="all")(lambda _: HttpResponse(is_free("a")))
    store.configure({"ATOMIC_REQUESTS": True})
    for key, view in enumerate([inner, lambda request: inner(request)]):
        serve(lock_view("a")(view))
        assert Client().post("/", headers={"Idempotency-Key": str(key)}).text == "False"


@pytest.mark.stores("postgresql")
def test_atomic_false_is_in_no_transaction_under_atomic_requests(
    store, database, serve
):
    class Page(View):
        @idempotent(atomic=False, scope="all")
        def post(self, request):
            return HttpResponse(connection.in_atomic_block)

    store.configure({"ATOMIC_REQUESTS": True})
    serve(Page.as_view())
    assert Client().post("/", headers={"Idempotency-Key": "k"}).content == b"False"
    assert Client().post("/").content == b"True"


@in_memory
def test_a_new_session_gets_its_cookie_and_its_late_changes(serve, settings):
    @lock_view("a")
    def view(request):
        request.session["n"] = request.session.get("n", 0) + 1
        if "missing" in request.POST:
            raise Http404
        messages.info(request, "Added.")
        return HttpResponse(status=int(request.POST["status"]))

    settings.MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"
    serve(view)
    client = Client()
    for data, count in ({"status": 200}, 1), ({"missing": 1}, 2), ({"status": 500}, 2):
        client.post("/", data)
        assert client.session["n"] == count
    assert client.session["_messages"].count("Added.") == 1


@in_memory
@pytest.mark.parametrize("touch", [True, False])
def test_a_request_that_is_refused_does_not_save_its_old_session(
    serve, caller, settings, touch
):
    def name(request):
        assert request.user.is_authenticated
        if touch:
            request.session["came"] = True
        serve(cart_lock(add_one))
        ann.post("/")
        return "busy"

    settings.SESSION_SAVE_EVERY_REQUEST = True
    serve(lock_view(name)(pytest.fail))
    ann = caller("ann")
    with testing.busy("busy"):
        assert ann.post("/").status_code == 409
    assert (ann.session.get("n"), "came" in ann.session) == (1, touch)


@in_memory
def test_a_logout_under_the_lock_stays_a_logout(serve, caller):
    serve(cart_lock(lambda request: logout(request) or HttpResponse()))
    ann = caller("ann")
    ann.post("/")
    assert "_auth_user_id" not in ann.session


@in_memory
def test_a_token_user_is_read_again_and_a_deleted_one_is_refused(serve, caller):
    def name(request):
        change()
        return "cart"

    view = api_view(["POST"])(lambda request: Response(request.user.last_name))
    serve(lock_view(name)(view))
    ann = caller("ann", "api")
    change = lambda: User.objects.update(last_name="new")  # noqa: E731
    assert ann.post("/").json() == "new"
    change = User.objects.all().delete
    assert ann.post("/").status_code == 403


class AddsContext(MiddlewareMixin):
    def process_template_response(self, request, response):
        response.context_data["added"] = "!"
        return response


@in_memory
@pytest.mark.parametrize("added", ["", "!"])
def test_a_template_is_rendered_under_the_lock(serve, settings, added):
    if added:
        settings.MIDDLEWARE = [f"{__name__}.AddsContext"]
    template = engines["django"].from_string("{{ free }}{{ added }}")
    context = {"free": lambda: is_free("a")}
    serve(lock_view("a")(lambda request: TemplateResponse(request, template, context)))
    assert Client().get("/").text == f"False{added}"


@in_memory
def test_a_page_is_not_refused_after_its_view_has_run(serve, settings):
    page = lock_view("a")(lambda request: TemplateResponse(request, template, {}))

    def view(request):
        response = page(request)
        afterwards.enter_context(testing.busy("a"))
        return response

    settings.MIDDLEWARE = [f"{__name__}.AddsContext"]
    template = engines["django"].from_string("{{ added }}")
    serve(view)
    with ExitStack() as afterwards:
        assert Client().get("/").text == "!"


@pytest.mark.stores("sqlite")
@pytest.mark.parametrize("writes", [True, False])
def test_a_lost_lock_is_503_and_saves_nothing(database, serve, caller, writes):
    @lock_view("a")
    def view(request):
        testing.lose("a")
        request.session["n"] = 1
        return HttpResponse(writes and Tally.objects.create())

    serve(view)
    ann = caller("ann")
    response = ann.post("/")
    assert (response.status_code, response.json()["code"]) == (503, "interrupted")
    assert (Tally.objects.count(), ann.session.get("n")) == (0, None)
