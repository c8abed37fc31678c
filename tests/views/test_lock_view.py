import pytest
from django.core.exceptions import BadRequest, ImproperlyConfigured
from django.db import transaction
from django.http import HttpResponse
from django.test import RequestFactory
from rest_framework.permissions import IsAuthenticated
from rest_framework.response import Response
from rest_framework.views import APIView

from django_distlock import LockTimeout, held_locks, lock, testing
from django_distlock.decorators import lock_view
from tests.app.models import Tally
from tests.app.urls import KINDS
from tests.support.locks import is_free

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("kind", KINDS)
def test_busy_is_409_and_an_outage_503_and_neither_runs_the_view(caller, kind):
    client = caller("ann", kind)
    url, name = f"/locked/{kind}/7/", f"order:7:{client.user.pk}"
    with testing.busy(name):
        busy = client.post(url)
    with testing.unavailable():
        down = client.post(url, headers={"Accept": "text/html"})
    assert (busy.status_code, busy["Retry-After"], down.status_code) == (409, "1", 503)
    assert b"order" not in busy.content + down.content
    assert not Tally.objects.exists()
    assert client.post(url).status_code == 201
    assert is_free(name)


@pytest.mark.parametrize(
    "name", [lambda request: "x:GET", lambda request, pk: f"x:{request.method}"]
)
def test_a_name_can_be_a_callable(name):
    view = lock_view(name)(lambda request, pk: HttpResponse(held_locks()[0].name))
    assert view(RequestFactory().get("/"), pk=1).content == b"x:GET"


def test_under_atomic_requests_the_lock_lasts_until_the_commit():
    with transaction.atomic():
        lock_view("a")(lambda request: HttpResponse())(RequestFactory().get("/"))
        assert not is_free("a")
    assert is_free("a")


def test_a_timeout_of_the_views_own_lock_is_not_swallowed():
    view = lock_view("a")(lambda request: lock("b").acquire())
    with testing.busy("b"), pytest.raises(LockTimeout):
        view(RequestFactory().get("/"))


@pytest.mark.parametrize("name", ["{pk}", "{request.GET[code]}"])
def test_a_request_that_makes_no_name_is_a_bad_request(name):
    with pytest.raises(BadRequest):
        lock_view(name)(lambda request, pk: 1 / 0)(
            RequestFactory().get("/"), pk="x" * 1001
        )


def test_a_request_patches_no_class_and_a_bypassed_hook_fails_loudly():
    class Orders(APIView):
        def post(self, request):
            return Response(is_free("a"))

    class Unusual(Orders):
        def dispatch(self, request):
            self.headers, request = {}, self.initialize_request(request)
            return self.finalize_response(request, Orders.post(self, request))

    view, before = lock_view("a")(Orders.as_view()), dict(vars(Orders))
    assert view(RequestFactory().post("/")).data is False
    assert vars(Orders) == before
    with pytest.raises(ImproperlyConfigured, match="without its"):
        lock_view("a")(Unusual.as_view())(RequestFactory().post("/"))


@pytest.mark.parametrize("method", ["get", "post"])
@pytest.mark.parametrize("kind", [Response, HttpResponse])
def test_a_bypassed_hook_fails_loudly_whatever_the_method_and_response(method, kind):
    class Unusual(APIView):
        def get(self, request):
            return kind("unlocked")

        post = get

        def dispatch(self, request):
            self.headers, request = {}, self.initialize_request(request)
            self.initial(request)
            return self.finalize_response(request, Unusual.get(self, request))

    with pytest.raises(ImproperlyConfigured, match="without its"):
        lock_view("a")(Unusual.as_view())(RequestFactory().generic(method, "/"))


def test_a_refusal_that_an_api_answers_with_200_is_no_bypass():
    class Orders(APIView):
        permission_classes = [IsAuthenticated]

        def get_exception_handler(self):
            return lambda error, context: Response({"error": "Log in."})

        def post(self, request):
            pytest.fail("It was not refused.")

    response = lock_view("a")(Orders.as_view())(RequestFactory().post("/"))
    assert response.data == {"error": "Log in."}
