"""What makes two requests the same to ``@idempotent``: key, caller and data.

The digests are stored, so each must stay what release 0.1 made of the same request.
"""

from __future__ import annotations

import functools
import hashlib
import json
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from io import BytesIO
from typing import IO, Any, Literal

from django.conf import settings
from django.core.exceptions import SuspiciousOperation
from django.core.files import File
from django.core.files.uploadhandler import load_handler
from django.http import HttpRequest, QueryDict
from django.http.multipartparser import MultiPartParser, MultiPartParserError
from django.utils.datastructures import MultiValueDict
from django.utils.translation import gettext as _

from django_distlock.compat import requests as private
from django_distlock.compat.apis import in_ninja
from django_distlock.jobs import tenants
from django_distlock.jobs.results import sha256
from django_distlock.models.tables import StoredResponse
from django_distlock.utils import logger
from django_distlock.utils.keys import to_bytes
from django_distlock.views.calls import ViewCall
from django_distlock.views.responses import Refusal

FIELD = "idempotency_key"
SESSION_KEY = "_distlock_caller"
MAX_KEY_LENGTH = 255
MULTIPART, URLENCODED = "multipart/form-data", "application/x-www-form-urlencoded"
CHUNK = 64 * 1024

Callback = Callable[..., object]

_QUOTED = re.compile(r'"((?:[ !#-\[\]-~]|\\["\\])*)"')
_BARE = re.compile(r"[!#-+\--~]*")  # Visible ASCII, but for quotes and commas.
_UUID4 = re.compile(r"[0-9a-f]{12}4[0-9a-f]{3}[89ab][0-9a-f]{15}")


def digest(*parts: object) -> str:
    return sha256(json.dumps(parts, sort_keys=True, default=_plain))


def _plain(value: object) -> str:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, File):
        content = hashlib.sha256()
        for chunk in value.chunks():
            content.update(chunk)
        value.seek(0)
        return f"{value.name}:{content.hexdigest()}"
    return str(getattr(value, "pk", value))


@dataclass(frozen=True)
class Policy:
    """The arguments of ``@idempotent``."""

    required: bool
    atomic: bool
    allow_retry: bool
    key: Callback | None
    scope: Callback | str | None
    fingerprint: Callback | Literal[False] | None
    ttl: float
    backend: str
    using: str


@dataclass(frozen=True)
class Identity:
    """What a request with a key is compared by."""

    key: str
    #: A digest of the method, the path, the caller and the key.
    id: str
    #: The same in release 0.1, which took a Ninja client for its session.
    old_id: str
    #: A digest of the data. It is empty if the data is not to be compared.
    fingerprint: str
    #: The tenant and the Ninja client, if any. Release 0.1 did not tell those apart.
    owner: str
    #: Whether no other owner can have sent a request with this ``old_id``.
    unambiguous: bool
    #: Whether the key came in the field of an HTML form.
    in_form: bool

    def has_other_data(self, record: StoredResponse) -> bool:
        compared = self.fingerprint and record.fingerprint
        return bool(compared) and self.fingerprint != record.fingerprint

    @property
    def lock_names(self) -> list[str]:
        """Return the names to lock. The last is the one that keeps out a repeat.

        Release 0.1 locks one name for all owners of an id, so an owner takes that too,
        to exclude old processes. The first name shows that a new process has it. If
        that one is busy, no old process can be running, and the last name is enough.
        """
        name = f"idempotent:{self.old_id}"
        if not self.owner:
            return [name]
        own = tenants.for_tenant(f"idempotent:{self.id}", self.owner)
        # Names are locked in sorted order, and "-" comes before ":".
        return [f"idempotent-owned:{self.old_id}", name, own]


class Unidentifiable(Exception):
    """The request cannot be told from others, so the view must not run."""

    def __init__(self, code: str, detail: str) -> None:
        self.refusal = Refusal(400, code, detail)


def identify(policy: Policy, call: ViewCall) -> Identity | None:
    """Return what a request is compared by, or None if it is to run unrecorded."""
    content = Content(call)
    key = _ask(call, policy.key) if policy.key else content.key()
    if key is None:
        if not policy.required:
            return None
        raise Unidentifiable("no_key", _("This request needs an Idempotency-Key."))
    if not 0 < len(key := str(key)) <= MAX_KEY_LENGTH:
        detail = _("The idempotency key is malformed, or over 255 characters.")
        raise Unidentifiable("bad_key", detail)
    return _identity(policy, call, key, content)


def _identity(policy: Policy, call: ViewCall, key: str, content: Content) -> Identity:
    who, client = _caller(call), _api_client(call)
    scope = _ask(call, policy.scope) if callable(policy.scope) else policy.scope
    scope = getattr(scope, "pk", scope)  # AnonymousUser has none.
    has_scope = scope not in (None, "")
    own_scope = has_scope and callable(policy.scope)
    by_session = who is not None and who[0] == "session"
    if by_session and own_scope:
        who, by_session = None, False  # The same guest, with or without a cookie.
    if not (who or has_scope or client):
        detail = _("An idempotency key needs a login or a session here.")
        raise Unidentifiable("no_caller", detail)
    method, path = call.http.method, call.http.path
    id = old_id = digest(method, path, who, scope, key)
    if by_session and client:  # The same client, with or without a cookie.
        id = digest(method, path, None, scope, key)
    tenant = tenants.current_tenant()
    # Release 0.1 stored no owner. Could another's request have had the same old_id?
    if tenants.shares_table(tenant, StoredResponse, policy.using):
        unambiguous = by_session  # Each tenant may have a user 1.
    else:
        # Not unless it is a Ninja client that nothing else tells from the others.
        unambiguous = bool(who or own_scope or not client)
    fingerprint = ""
    if policy.fingerprint:
        fingerprint = digest(_ask(call, policy.fingerprint))
    elif policy.fingerprint is None:
        fingerprint = digest(content.data())
    return Identity(
        key=key,
        id=id,
        old_id=old_id,
        fingerprint=fingerprint,
        owner="/".join(filter(None, [tenant, client])),
        # A key from a callback may be an event's id, which two tenants can get.
        unambiguous=unambiguous or (not policy.key and _is_random(key)),
        in_form=not policy.key and "Idempotency-Key" not in call.http.headers,
    )


def _ask(call: ViewCall, callback: Callback) -> Any:
    try:
        return call.ask(callback)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        logger.info("An @idempotent callback refused a request.", exc_info=error)
        raise Unidentifiable("malformed", _("The request is malformed.")) from error


def _caller(call: ViewCall) -> list[str] | None:
    """Return what tells this user or visitor from all others, if anything does."""
    user = getattr(call.request, "user", None)
    if user and user.is_authenticated and getattr(user, "pk", None) is not None:
        kind = user._meta.label if hasattr(user, "_meta") else "user"
        return [kind, str(user.pk)]
    if visitor := _visitor(call.http):
        # A decorator further in may yet authenticate by this header.
        return ["session", visitor, call.http.headers.get("Authorization", "")]
    return None


def _is_random(key: str) -> bool:
    """Return whether a key is a random UUID, which no other client would pick."""
    return bool(_UUID4.fullmatch(key.replace("-", "").lower()))


def _api_client(call: ViewCall) -> str:
    """Return a digest of whom Ninja has authenticated, unless that is the user."""
    auth: Any = getattr(call.http, "auth", None) if in_ninja(call.http) else None
    if auth is None or auth is True or auth is getattr(call.http, "user", None):
        return ""
    if hasattr(auth, "_meta"):
        return digest(auth._meta.label, auth.pk)
    if isinstance(auth, Mapping):
        # The claims of a token change each time that it is renewed.
        lasting = auth.keys() - {"exp", "iat", "nbf", "jti"}
        return digest({str(claim): auth[claim] for claim in lasting})
    if (pk := getattr(auth, "pk", getattr(auth, "id", None))) is not None:
        return digest(type(auth).__name__, pk)
    # An object whose text is its address would be another caller each time.
    return "" if " at 0x" in str(auth) else digest(auth)


def _visitor(request: HttpRequest) -> str | None:
    if not hasattr(request, "session"):
        return None
    # Reading also drops the key of a session that does not exist.
    marked: str | None = request.session.get(SESSION_KEY)
    key = getattr(request.session, "session_key", None)  # A test may give a dict.
    return marked or (digest(key) if key else None)


def mark_visitor(request: HttpRequest) -> None:
    """Give an anonymous visitor a session, and a name that outlasts its key."""
    if hasattr(request, "session") and SESSION_KEY not in request.session:
        request.session[SESSION_KEY] = _visitor(request) or secrets.token_hex(16)


class Content:
    """Reads a request's key and data, and leaves the body for the view to read."""

    def __init__(self, call: ViewCall) -> None:
        self.request, self.http = call.request, call.http

    @property
    def is_form(self) -> bool:
        http = self.http
        return http.method == "POST" and http.content_type in (MULTIPART, URLENCODED)

    def key(self) -> str | None:
        """Return the key of the header or the form field. A bad one comes out empty."""
        text = self.http.headers.get("Idempotency-Key")
        if text is None and self.form and (values := self.form.get(FIELD)):
            text = values[-1] or None
        if text is None:
            return None
        if quoted := _QUOTED.fullmatch(text := str(text).strip()):
            return re.sub(r"\\(.)", r"\1", quoted[1])
        return text if _BARE.fullmatch(text) else ""

    def data(self) -> object:
        """Return the request's data, less what differs each time that it is sent."""
        query = sorted(self.http.GET.lists())
        if self.form is not None:
            ignored = FIELD, "csrfmiddlewaretoken"
            return query, {k: v for k, v in self.form.items() if k not in ignored}
        if (body := self._body()) is not None:
            boundary = (self.http.content_params or {}).get("boundary", "")
            return query, _digest_without(body, to_bytes(boundary))
        # Something has consumed the body, so all that is left is what it parsed.
        if self.request is self.http:
            return query, _fields(self.http.POST, self.http.FILES)
        data = self.request.data
        return query, dict(data.lists()) if isinstance(data, MultiValueDict) else data

    @functools.cached_property
    def form(self) -> dict[str, list[Any]] | None:
        """The fields of a posted form, or None if Django would not parse it as one."""
        if not self.is_form:
            return None
        # Once REST framework has parsed a form, it puts it on Django's request too.
        if private.form_is_parsed(self.http) or (body := self._body()) is None:
            return _fields(self.http.POST, self.http.FILES)
        # Apart from the request, since the view may have a parser or limits of its own.
        try:
            return self._parse(body)
        except (MultiPartParserError, SuspiciousOperation):
            return None
        finally:
            body.seek(0)

    def _parse(self, body: Any) -> dict[str, list[Any]] | None:
        http = self.http
        if http.content_type == MULTIPART:
            path = "django.core.files.uploadhandler.{}FileUploadHandler".format
            handlers = [load_handler(path(kind)) for kind in ("Memory", "Temporary")]
            parser = MultiPartParser(http.META, body, handlers, http.encoding)
            values, files = parser.parse()
            with ExitStack() as stack:
                for name in files:
                    for upload in files.getlist(name):
                        stack.callback(upload.close)
                return _fields(values, files)
        limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        text = body.read(-1 if limit is None else limit)
        return (
            None if body.read(1) else _fields(QueryDict(text, encoding=http.encoding))
        )

    def _body(self) -> IO[bytes] | None:
        if (cached := private.cached_body(self.http)) is not None:
            return BytesIO(cached)
        return private.rewindable_body(self.http)


def _fields(*parts: MultiValueDict[str, Any]) -> dict[str, list[Any]]:
    """Return a form's values by name, with each file as its name and digest."""
    fields: dict[str, list[Any]] = {}
    for part in parts:
        for name, values in part.lists():
            plain = [_plain(v) if isinstance(v, File) else v for v in values]
            fields.setdefault(name, []).extend(plain)
    return fields


def _digest_without(body: IO[bytes], boundary: bytes) -> str:
    """Hash a body, less its multipart boundary, a chunk at a time. Then rewind it."""
    content, tail = hashlib.sha256(), b""
    while chunk := body.read(CHUNK):
        *pieces, rest = (tail + chunk).split(boundary) if boundary else [chunk]
        # The last bytes may be the beginning of a boundary.
        cut = max(len(rest) - len(boundary), 0)
        content.update(b"".join([*pieces, rest[:cut]]))
        tail = rest[cut:]
    content.update(tail)
    body.seek(0)
    return content.hexdigest()
