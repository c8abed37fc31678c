"""Brings a request's user and session under the view's lock.

Django loads both when they are first read, which may be before the wait. It saves
the session in middleware, which is after the release. Either would lose an update.
"""

from __future__ import annotations

import copy
import secrets
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from django.conf import settings
from django.contrib.sessions.backends import signed_cookies
from django.contrib.sessions.backends.base import SessionBase, UpdateError
from django.core.exceptions import ObjectDoesNotExist, PermissionDenied
from django.db import router
from django.db.models import Model
from django.http import HttpRequest

from django_distlock.compat import views as private
from django_distlock.compat.connections import must_roll_back
from django_distlock.db.transactions import open_transactions
from django_distlock.exceptions import LockError
from django_distlock.utils import logger

#: In the session: a random stamp for each of the last keys that locked views changed.
STAMPS = "_distlock_stamps"
MAX_STAMPS = 50

Data = dict[str, Any]
_MISSING = object()


def reload_user(request: HttpRequest) -> None:
    """Read again, in place, the user and the credentials that are already loaded."""
    for row in {id(row): row for row in private.loaded_users(request)}.values():
        if isinstance(row, Model) and not row._state.adding:
            try:
                row.refresh_from_db(router.db_for_write(type(row), instance=row))
            except ObjectDoesNotExist:
                raise PermissionDenied("The caller has been deleted.") from None
            private.forget_permissions(row)


class LockedSession:
    """A request's session, for as long as a view holds its lock."""

    def __init__(
        self, request: HttpRequest, lock: AbstractContextManager[Any] | None = None
    ) -> None:
        session = getattr(request, "session", None)
        # Of a session in a cookie, the server has no copy that could be newer.
        in_cookie = isinstance(session, signed_cookies.SessionStore)
        on_server = isinstance(session, SessionBase) and not in_cookie
        self.session: Any = session if on_server else None
        #: Taken again if the session changes after the release.
        self.lock = lock or nullcontext()
        #: What the store held when this request last read or wrote it.
        self.stored: Data | None = None

    @property
    def data(self) -> Data | None:
        return private.loaded_session_data(self.session)

    @property
    def needs_saving(self) -> bool:
        session = self.session
        if session is None:
            return False
        is_due = session.modified or settings.SESSION_SAVE_EVERY_REQUEST
        return is_due and not session.is_empty()

    def reload(self) -> None:
        """Take over what was saved since the session was loaded."""
        if (data := self.data) is None or (stored := self._read()) is None:
            return
        if self.session.modified:
            # What middleware has set stays, but for keys that a locked view has
            # changed since. The stamps show which those are.
            ours = data.get(STAMPS, {})
            theirs = stored.get(STAMPS, {})
            keys = {STAMPS, *(key for key in theirs if theirs[key] != ours.get(key))}
        else:
            keys = data.keys() | stored.keys()
        _copy_keys(keys, stored, data)
        self.stored = copy.deepcopy(stored)

    def save(self) -> None:
        """Do now what the middleware would do later."""
        session = self.session
        if not self.needs_saving:
            return
        if any(must_roll_back(each.connection) for each in open_transactions()):
            return
        # If the session was deleted, the middleware will meet that too, and say so.
        with suppress(UpdateError):
            if session.modified and not self._saves_are_deferred():
                self._stamp(self._changes())
            session.save()
            self.stored = copy.deepcopy(self.data)

    def defer_later_saves(self, *, view_ran: bool) -> None:
        """Keep the middleware's save from undoing the work of the next holder."""
        if self.data is None or self._saves_are_deferred():
            return
        if self.stored is None and not self.session.modified:
            self.stored = copy.deepcopy(self.data)
        save = self.session.save
        # A request that was refused the lock does not wait for it twice.
        lock = self.lock if view_ran else nullcontext()

        def save_changes(must_create: bool = False) -> None:
            if must_create or not self.session.session_key:
                save(must_create=must_create)
                return
            if self.stored is None and not view_ran:
                self.reload()
            if changes := self._changes():
                try:
                    with lock:
                        self._merge(changes)
                        save()
                    self.stored = copy.deepcopy(self.data)
                except LockError as error:
                    logger.warning("A late change to a session was dropped. %s", error)

        self.session.save = save_changes

    def _saves_are_deferred(self) -> bool:
        """Return whether a decorator further in has taken over later saves."""
        return "save" in self.session.__dict__

    def _merge(self, changes: set[str]) -> None:
        data = self.data or {}
        if (stored := self._read()) is not None:
            _copy_keys((data.keys() | stored.keys()) - changes, stored, data)
        self._stamp(changes)

    def _read(self) -> Data | None:
        """Return what the store has now, or None if it has no such session."""
        # On a copy, because load() drops the key of a session that is gone.
        reader = copy.copy(self.session)
        if not reader.session_key:
            return None
        stored: Data = reader.load()
        return stored if reader.session_key else None

    def _changes(self) -> set[str]:
        if self.stored is None:
            self.stored = self._read() or {}
        data = self.data or {}
        stored = self.stored
        keys = (data.keys() | stored.keys()) - {STAMPS}
        return {k for k in keys if data.get(k, _MISSING) != stored.get(k, _MISSING)}

    def _stamp(self, keys: set[str]) -> None:
        if keys and (data := self.data):
            stamps = data.get(STAMPS, {})
            kept = [(key, stamps[key]) for key in stamps if key not in keys]
            new = [(key, secrets.token_hex(4)) for key in keys]
            data[STAMPS] = dict((kept + new)[-MAX_STAMPS:])


def _copy_keys(keys: set[str], source: Data, target: Data) -> None:
    for key in keys:
        if key in source:
            target[key] = source[key]
        else:
            target.pop(key, None)
