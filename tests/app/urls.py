"""Every kind of view, with each decorator in every place that it can stand."""

import os
import signal

from django.contrib import admin
from django.http import JsonResponse
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework.decorators import api_view
from rest_framework.response import Response
from rest_framework.views import APIView
from rest_framework.viewsets import ViewSet

from django_distlock import atomic_lock
from django_distlock.decorators import idempotent, lock_view
from tests.app.models import Tally


def order(request):
    made = Tally.objects.create()
    if request.headers.get("X-Die"):
        os.kill(os.getpid(), signal.SIGKILL)
    return {"order": made.pk}


async def aorder():
    return JsonResponse({"order": (await Tally.objects.acreate()).pk}, status=201)


def views(guard):
    @guard
    def function(request, pk):
        return JsonResponse(order(request), status=201)

    @guard
    async def async_function(request, pk):
        return await aorder()

    class Plain(View):
        def post(self, request, pk):
            return JsonResponse(order(request), status=201)

    class Async(View):
        async def post(self, request, pk):
            return await aorder()

    def api(self, request, pk):
        return Response(order(request) | {"data": dict(request.data)}, status=201)

    class API(APIView):
        post = api

    class Orders(ViewSet):
        create = api

    def variants(name, base):
        def subclass(**attributes):
            return type(name, (base,), attributes)

        on = method_decorator
        return {
            f"{name}-method": subclass(post=guard(base.post)).as_view(),
            f"{name}-method_decorator": on(guard, "post")(subclass()).as_view(),
            f"{name}-dispatch": on(guard, "dispatch")(subclass()).as_view(),
            f"{name}-class": guard(subclass()).as_view(),
            f"{name}-as_view": guard(base.as_view()),
        }

    def api_function(request, pk):
        return api(None, request, pk)

    return {
        "function": function,
        "async-function": async_function,
        **variants("view", Plain),
        **variants("async", Async),
        **variants("api", API),
        "api-inside": api_view(["POST"])(guard(api_function)),
        "api-outside": guard(api_view(["POST"])(api_function)),
        "api-viewset": guard(Orders.as_view({"post": "create"})),
    }


def add_one(request, pk):
    with atomic_lock("tally"):
        Tally.objects.filter(pk=pk).update(value=Tally.objects.get(pk=pk).value + 1)
    return JsonResponse({})


GUARDS = {
    "idempotent": idempotent,
    "scoped": idempotent(scope="everyone"),
    "locked": lock_view("order:{pk}:{request.user.pk}", timeout=0),
}
KINDS = list(views(idempotent))

urlpatterns = [
    path("admin/", admin.site.urls),
    path("add/<int:pk>/", add_one),
    *(
        path(f"{guard}/{kind}/<int:pk>/", view)
        for guard in GUARDS
        for kind, view in views(GUARDS[guard]).items()
    ),
]
