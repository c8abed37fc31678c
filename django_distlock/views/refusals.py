"""What a client is told when it loses a race. It never learns names or hosts."""

from __future__ import annotations

from dataclasses import dataclass
from http import HTTPStatus

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.translation import gettext as _

from django_distlock.exceptions import (
    BackendUnavailable,
    Deadlock,
    LockTimeout,
    VersionConflict,
)


@dataclass(frozen=True)
class Refusal:
    status: int
    code: str
    detail: str
    retry_after: int | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": str(self.retry_after)} if self.retry_after else {}

    def response(self, request: HttpRequest) -> HttpResponse:
        """Answer a browser in plain text, and a program as RFC 9457 has it."""
        headers = self.headers | {"Cache-Control": "no-store"}
        if "text/html" in request.headers.get("Accept", ""):
            text = "text/plain; charset=utf-8"
            return HttpResponse(self.detail, text, self.status, headers=headers)
        problem = {
            "title": HTTPStatus(self.status).phrase,
            "status": self.status,
            "code": self.code,
            "detail": self.detail,
        }
        return JsonResponse(
            problem,
            status=self.status,
            content_type="application/problem+json",
            headers=headers,
        )


def refusal_for(error: BaseException) -> Refusal | None:
    if isinstance(error, VersionConflict):
        detail = _("Someone else changed this first. Reload it, and try again.")
        return Refusal(409, "conflict", detail)
    if isinstance(error, LockTimeout | Deadlock):
        detail = _("This is busy. Try again in a moment.")
        return Refusal(409, "busy", detail, retry_after=1)
    if isinstance(error, BackendUnavailable):
        detail = _("This cannot be done right now. Try again shortly.")
        return Refusal(503, "unavailable", detail, retry_after=5)
    return None
