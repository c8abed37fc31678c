"""The responses that are given in a view's place: refusals, and replays of old ones.

The view decorators, ``ConflictMiddleware`` and the REST framework exception handler
all refuse from here. A client never learns a lock's name, a host or a figure.
"""

from __future__ import annotations

import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from django.contrib import messages
from django.contrib.messages.storage.cookie import MessageDecoder, MessageEncoder
from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
from django.http import (
    Http404,
    HttpRequest,
    HttpResponse,
    HttpResponseBase,
    JsonResponse,
)
from django.utils.translation import gettext as _

from django_distlock.compat.views import api_status, queued_messages, unread_messages
from django_distlock.exceptions import (
    BackendUnavailable,
    ConditionFailed,
    Deadlock,
    InsufficientFunds,
    InsufficientStock,
    KeyReused,
    LockLost,
    LockTimeout,
    ReservationEnded,
    VersionConflict,
)
from django_distlock.models.tables import StoredResponse

#: What Django answers with a 4xx.
CLIENT_ERRORS = (BadRequest, Http404, PermissionDenied, SuspiciousOperation)
#: The largest body that is kept, in bytes.
MAX_BODY = 1024 * 1024
#: The statuses below 500 after which a client sends its request again.
TRY_AGAIN = {408, 409, 423, 425, 429}
DECOMPRESS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": gzip.decompress,
    "deflate": zlib.decompress,
}


@dataclass(frozen=True)
class Refusal:
    """Why a request was not carried out. ``code`` is for programs to test."""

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


def busy() -> Refusal:
    detail = _("This is busy. Try again in a moment.")
    return Refusal(409, "busy", detail, retry_after=1)


def refusal_for(error: BaseException) -> Refusal | None:
    """Return the answer to one of the library's errors, and None for any other."""
    match error:
        case VersionConflict():
            detail = _("Someone else changed this first. Reload it, and try again.")
            return Refusal(409, "conflict", detail)
        case InsufficientStock():
            detail = _("There is not enough in stock.")
            return Refusal(409, "insufficient_stock", detail)
        case InsufficientFunds():
            return Refusal(409, "insufficient_funds", _("The balance is too low."))
        case ConditionFailed():
            detail = _("A condition of this change is not met.")
            return Refusal(409, "condition_failed", detail)
        case KeyReused():
            detail = _("This key was already used with other data.")
            return Refusal(409, "key_reused", detail)
        case ReservationEnded():
            return Refusal(409, "reservation_ended", _("This reservation has ended."))
        case LockTimeout() | Deadlock():
            return busy()
        case LockLost():
            # No Retry-After: what was committed before the loss is still there.
            detail = _("This was interrupted. Check the result before you try again.")
            return Refusal(503, "interrupted", detail)
        case BackendUnavailable():
            detail = _("This cannot be done right now. Try again shortly.")
            return Refusal(503, "unavailable", detail, retry_after=5)
    return None


def is_a_refusal(error: Exception) -> bool:
    """Return whether an exception is a view's way of saying no."""
    if refusal := refusal_for(error):
        return refusal.status < 500 or bool(refusal.retry_after)
    return isinstance(error, CLIENT_ERRORS) or api_status(error) < 500


def is_final(response: HttpResponseBase) -> bool:
    """Return False for a response after which a client sends its request again."""
    status = response.status_code
    postponed = status >= 400 and response.has_header("Retry-After")
    return status < 500 and status not in TRY_AGAIN and not postponed


def to_columns(response: HttpResponseBase, added: list[Any]) -> dict[str, Any]:
    """Return what is stored of a response, and of the messages that go with it."""
    headers = [pair for pair in response.items() if pair[0].lower() != "set-cookie"]
    return {
        "status": response.status_code,
        "headers": json.dumps(headers),
        "body": _body(response),
        "messages": json.dumps(added, cls=MessageEncoder) if added else None,
    }


def _body(response: Any) -> bytes | None:
    """Return the body if it can be kept, and leave a stream whole for its reader."""
    if not response.streaming:
        return response.content if len(response.content) <= MAX_BODY else None
    endless = response.get("Content-Type", "").startswith("text/event-stream")
    if endless or response.is_async:
        return None
    stream = response.streaming_content
    chunks = []
    size = 0
    for chunk in stream:
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_BODY:
            break
    response.streaming_content = itertools.chain(chunks, stream)
    return b"".join(chunks) if size <= MAX_BODY else None


class Replay(HttpResponse):
    @property
    def url(self) -> str:
        """As on a redirect, for middleware and tests that look for it."""
        if not self.has_header("Location"):
            raise AttributeError("url")
        return self["Location"]


def replay(record: StoredResponse, request: HttpRequest) -> HttpResponse | None:
    """Return the stored response, or None if it cannot be given to this client."""
    if record.body is None:
        return None
    response = Replay(bytes(record.body), status=record.status)
    del response["Content-Type"]
    for name, value in json.loads(record.headers):
        response[name] = value
    response["Idempotent-Replayed"] = "true"
    encoding = response.get("Content-Encoding", "identity").strip().lower()
    if encoding != "identity" and not _accepts(request, encoding):
        if encoding not in DECOMPRESS:
            return None
        response.content = DECOMPRESS[encoding](response.content)
        del response["Content-Encoding"], response["Content-Length"]
    if record.messages:
        _add_messages(request, json.loads(record.messages, cls=MessageDecoder))
    return response


def _accepts(request: HttpRequest, encoding: str) -> bool:
    for item in request.headers.get("Accept-Encoding", "").lower().split(","):
        name, _, weight = item.replace(" ", "").partition(";")
        if name == encoding:
            return not re.fullmatch(r"q=0\.?0*", weight)
    return False


def _add_messages(request: HttpRequest, stored: list[Any]) -> None:
    """Add the messages again, as their cookie may have gone with the first reply."""
    waiting = unread_messages(request) + queued_messages(request)
    for message in stored:
        if message not in waiting:
            messages.add_message(
                request,
                message.level,
                message.message,
                message.extra_tags,
                fail_silently=True,
            )
