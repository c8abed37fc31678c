"""Answers the library's errors that a view lets through."""

from __future__ import annotations

from django.http import HttpRequest, HttpResponse
from django.utils.deprecation import MiddlewareMixin

from django_distlock.views.responses import refusal_for


class ConflictMiddleware(MiddlewareMixin):
    """Answer a conflict, shortage or timeout with 409, and an outage with 503."""

    def process_exception(
        self, request: HttpRequest, exception: Exception
    ) -> HttpResponse | None:
        refusal = refusal_for(exception)
        return refusal.response(request) if refusal else None
