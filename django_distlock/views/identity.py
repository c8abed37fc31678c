"""What makes two requests the same to ``@idempotent``: key, caller and data.

The digests are stored, so each must stay what earlier releases made of a request.
"""

from __future__ import annotations

import functools
import hashlib
import json
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import IO, Any, Literal
from uuid import UUID

from django.conf import settings
from django.core.exceptions import SuspiciousOperation
from django.core.files import File
from django.core.files.uploadedfile import UploadedFile
from django.core.files.uploadhandler import FileUploadHandler
from django.db.models import Model
from django.http import HttpRequest, QueryDict, UnreadablePostError
from django.http.multipartparser import MultiPartParser, MultiPartParserError
from django.utils.datastructures import MultiValueDict
from django.utils.translation import gettext as _

from django_distlock.compat import views as private
from django_distlock.jobs import tenants
from django_distlock.jobs.results import Result, sha256
from django_distlock.models.tables import StoredResponse
from django_distlock.utils import logger
from django_distlock.utils.keys import to_bytes
from django_distlock.views.calls import ViewCall
from django_distlock.views.responses import Refusal

FIELD = "idempotency_key"
SESSION_KEY = "_distlock_caller"
MAX_KEY_LENGTH = 255
MULTIPART = "multipart/form-data"
FORMS = MULTIPART, "application/x-www-form-urlencoded"
DATA = str, bytes, int, float, UUID, Decimal, date, Model
CHUNK = 64 * 1024

UNKNOWN_CLIENT = (
    "@idempotent refused a request to %r, as it cannot tell its caller, a %s, from"
    " others. Give that object a pk, or give the decorator a callable scope."
)

Callback = Callable[..., object]

_QUOTED = re.compile(r'"((?:[ !#-\[\]-~]|\\["\\])*)"')
_BARE = re.compile(r"[!#-+\--~]*")  # Visible ASCII, but for quotes and commas.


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
    #: A digest of the method, the path, the caller and the key. The same by release
    #: 0.1 may follow, which took an API client for its session.
    ids: list[str]
    #: The tenant and the API client: as they are stored, then as they may have been.
    owners: list[str | None]
    #: Those of the owners that can be nobody else. Only their replies are replayed.
    sure_owners: list[str | None]
    #: A digest of the data. It is empty if the data is not to be compared.
    fingerprint: str
    #: Whether the key came in the field of an HTML form.
    in_form: bool

    @property
    def lock_name(self) -> str:
        name = f"idempotent:{self.ids[0]}"
        return f"{self.owners[0]}/{name}" if self.owners[0] else name

    def has_other_data(self, record: StoredResponse) -> bool:
        compared = self.fingerprint and record.fingerprint
        return bool(compared) and self.fingerprint != record.fingerprint

    def result(self, policy: Policy, *, by_data: bool = False) -> Result:
        """Return the request's record, or with ``by_data`` one for this data alone."""
        plain = [digest(self.ids[0], self.fingerprint)] if by_data else self.ids
        owners = [owner for owner in self.owners if owner is not None]
        owned = [sha256(f"{id}:{owner}") for id in plain for owner in owners]
        # Release 0.2 gave the plain id to whichever owner came first.
        ids = plain + owned
        if self.owners[0]:
            ids = owned + plain
        return Result(policy.using, ids, self.owners, policy.ttl)


class Unidentifiable(Exception):
    """The request cannot be told from others, so the view must not run."""

    def __init__(self, code: str, detail: str, status: int = 400) -> None:
        self.refusal = Refusal(status, code, detail)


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
    caller = _caller(policy, call)
    request = call.http.method, call.http.path
    ids = [digest(*request, caller.login, caller.scope, key)]
    if caller.client and caller.is_guest:  # The same client, with or without a cookie.
        ids.insert(0, digest(*request, None, caller.scope, key))
    fingerprint = ""
    if policy.fingerprint:
        fingerprint = digest(_ask(call, policy.fingerprint))
    elif policy.fingerprint is None:
        fingerprint = digest(content.data())
    owners, sure_owners = _owners(call, caller)
    in_form = not policy.key and "Idempotency-Key" not in call.http.headers
    return Identity(key, ids, owners, sure_owners, fingerprint, in_form)


@dataclass
class Caller:
    #: The user's model and primary key, or a visitor's session.
    login: list[str] | None
    scope: object
    #: A digest of whom an API has authenticated, unless that is the user.
    client: str = ""
    #: What release 0.2 made of that.
    former_client: str = ""

    @property
    def is_guest(self) -> bool:
        return self.login is not None and self.login[0] == "session"


def _caller(policy: Policy, call: ViewCall) -> Caller:
    scope: object = policy.scope
    if callable(scope):
        scope = _ask(call, scope)
    scope = getattr(scope, "pk", scope)  # AnonymousUser's is None.
    caller = Caller(_login(call), scope)
    has_scope = scope not in (None, "")
    own_scope = has_scope and callable(policy.scope)
    if (auth := _authenticated(call, caller)) is not None:
        caller.client = _client(auth)
        if call.in_ninja and auth is not True:
            caller.former_client = caller.client
            if not isinstance(auth, Mapping) and _id_of(auth) is None:
                caller.former_client = digest(auth)
        if not (caller.client or own_scope or caller.login):
            logger.error(UNKNOWN_CLIENT, call.http.path, type(auth).__name__)
            has_scope = False  # A fixed one is the same for all callers.
    if caller.is_guest and own_scope:
        caller.login = None  # The same guest, with or without a cookie.
    if not (caller.login or has_scope or caller.client):
        detail = _("An idempotency key needs a login or a session here.")
        raise Unidentifiable("no_caller", detail)
    return caller


def _owners(call: ViewCall, caller: Caller) -> tuple[list[Any], list[Any]]:
    """Return ``Identity.owners`` and ``sure_owners``."""
    user = getattr(call.request, "user", None)
    # Two databases may each have a user 1.
    routed = [user._meta.model] if isinstance(user, Model) else []
    tenant = tenants.current_tenant(*routed)

    def owners(client: str) -> list[Any]:
        return ["/".join(filter(None, [key, client])) for key in tenant.keys]

    sure = owners(caller.client)
    if not tenant.declared:  # The other keys may have stood for other tenants.
        sure = sure[:1]
    # Release 0.1 stored no owner, which is enough where there can be only one.
    if not (sure[0] or tenants.has_schemas()):
        sure.append(None)
    everyone = [*owners(caller.client), *owners(caller.former_client), None]
    return list(dict.fromkeys(everyone)), sure


def _ask(call: ViewCall, callback: Callback) -> Any:
    try:
        return call.ask(callback)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        logger.info("An @idempotent callback refused a request.", exc_info=error)
        raise Unidentifiable("malformed", _("The request is malformed.")) from error


def _login(call: ViewCall) -> list[str] | None:
    """Return what tells this user or visitor from all others, if anything does."""
    user = getattr(call.request, "user", None)
    if user and user.is_authenticated and getattr(user, "pk", None) is not None:
        kind = user._meta.label if hasattr(user, "_meta") else "user"
        return [kind, str(user.pk)]
    if visitor := _visitor(call.http):
        # A decorator further in may yet authenticate by this header.
        return ["session", visitor, call.http.headers.get("Authorization", "")]
    return None


def _authenticated(call: ViewCall, caller: Caller) -> Any:
    """Return whom an API has authenticated, unless the login stands for that."""
    user = getattr(call.request, "user", None)
    auth = getattr(call.request, "auth", None)
    if call.in_ninja:
        return None if auth is user else auth
    if caller.login and not caller.is_guest:
        return None
    # REST framework's user may be any object, and an API key may come with no user.
    if user and user.is_authenticated and (auth is None or _id_of(user) is not None):
        return user
    return auth


def _client(auth: Any) -> str:
    """Return a digest that is the same only for this client, or "" if none can be."""
    if isinstance(auth, Model) and auth.pk is not None:
        return digest(auth._meta.label, auth.pk)
    if not isinstance(auth, Mapping) and (id := _id_of(auth)) is not None:
        return digest(type(auth).__name__, id)
    if auth.__class__.__eq__ is not object.__eq__:
        # It is compared by its fields, as a dataclass or a Pydantic model is.
        auth = getattr(auth, "__dict__", None) or auth
    if isinstance(auth, Mapping):
        # The claims of a token change each time that it is renewed.
        lasting = auth.keys() - {"exp", "iat", "nbf", "jti"}
        auth = {str(claim): auth[claim] for claim in lasting}
    if auth and auth is not True and _is_data(auth):
        return digest(auth)
    return ""


def _id_of(auth: Any) -> object:
    return getattr(auth, "pk", getattr(auth, "id", None))


def _is_data(value: object) -> bool:
    """Return whether a value's text says all about it, in every process."""
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return value is None or isinstance(value, DATA)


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
        self.request = call.request
        self.http = call.http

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
        if isinstance(data, MultiValueDict):
            data = dict(data.lists())
        return query, data

    @functools.cached_property
    def form(self) -> dict[str, list[Any]] | None:
        """The fields of a posted form, or None if Django would not parse it as one."""
        if self.http.method != "POST" or self.http.content_type not in FORMS:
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
            parser = MultiPartParser(http.META, body, [_Digester()], http.encoding)
            return _fields(*parser.parse())
        limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        text = body.read(-1 if limit is None else limit)
        if body.read(1):
            return None
        return _fields(QueryDict(text, encoding=http.encoding))

    def _body(self) -> IO[bytes] | None:
        try:
            return private.rewindable_body(self.http)
        except UnreadablePostError:
            raise
        except OSError as error:
            logger.error(
                "@idempotent has no room for a body. Set FILE_UPLOAD_TEMP_DIR, or raise"
                " FILE_UPLOAD_MAX_MEMORY_SIZE. %s",
                error,
            )
            detail = _("The request is too large.")
            raise Unidentifiable("too_large", detail, 413) from error


class _Digester(FileUploadHandler):
    """Keeps of each uploaded file only what ``_plain()`` would make of it."""

    def new_file(self, *args: Any, **kwargs: Any) -> None:
        super().new_file(*args, **kwargs)
        self.content = hashlib.sha256()

    def receive_data_chunk(self, raw_data: bytes, start: int) -> None:
        self.content.update(raw_data)

    def file_complete(self, file_size: int) -> Any:
        name = UploadedFile(name=self.file_name).name  # It cleans the name.
        return f"{name}:{self.content.hexdigest()}"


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
    content = hashlib.sha256()
    tail = b""
    while chunk := body.read(CHUNK):
        *pieces, rest = (tail + chunk).split(boundary) if boundary else [chunk]
        # The last bytes may be the beginning of a boundary.
        cut = max(len(rest) - len(boundary), 0)
        content.update(b"".join([*pieces, rest[:cut]]))
        tail = rest[cut:]
    content.update(tail)
    body.seek(0)
    return content.hexdigest()
