"""Hooks into Django's database connections, and the router that chooses one."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, Protocol

from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.creation import BaseDatabaseCreation

from django_distlock.compat.hooks import Hook, wrap

_DJANGOS_COMMIT = BaseDatabaseWrapper._commit  # type: ignore[attr-defined]


class Listener(Protocol):
    """What hears of one connection's transactions."""

    def ending(self, committing: bool) -> bool:
        """Return True if the commit has been sent already."""

    def ended(self, committed: bool) -> None: ...
    def setting_autocommit(self, autocommit: bool) -> None: ...
    def autocommit_set(self) -> None: ...
    def savepoint_made(self, sid: str) -> None: ...
    def savepoint_released(self, sid: str) -> None: ...
    def rolling_back_to(self, sid: str) -> None: ...


class ConnectionMixin:
    """Methods that take the place of one connection's own, and tell a listener.

    ``on_commit`` would miss a rollback, a close and a failed commit. The methods are
    set on the object, because engines override them without calling the base class.
    """

    METHODS = (
        "_commit",
        "_rollback",
        "_close",
        "_savepoint",
        "_savepoint_commit",
        "_savepoint_rollback",
    )

    def __init__(self, connection: BaseDatabaseWrapper, listener: Listener) -> None:
        self._connection = connection
        self._listener = listener
        self._originals = {name: getattr(connection, name) for name in self.METHODS}
        for name in self.METHODS:
            setattr(connection, name, getattr(self, name))

    def _commit(self) -> None:
        committed = False
        try:
            if not self._listener.ending(committing=True):
                self._originals["_commit"]()
            committed = True
        finally:
            # SQLite keeps a transaction whose commit has failed.
            still_open = getattr(self._connection.connection, "in_transaction", False)
            if committed or not still_open:
                self._listener.ended(committed)

    def _rollback(self) -> None:
        self._end_without_commit("_rollback")

    def _close(self) -> None:
        self._end_without_commit("_close")

    def _end_without_commit(self, method: str) -> None:
        try:
            self._listener.ending(committing=False)
            self._originals[method]()
        finally:
            self._listener.ended(committed=False)

    def _savepoint(self, sid: str) -> None:
        self._originals["_savepoint"](sid)
        self._listener.savepoint_made(sid)

    def _savepoint_commit(self, sid: str) -> None:
        self._originals["_savepoint_commit"](sid)
        self._listener.savepoint_released(sid)

    def _savepoint_rollback(self, sid: str) -> None:
        self._listener.rolling_back_to(sid)
        self._originals["_savepoint_rollback"](sid)


@cache
def hook_autocommit(listener_of: Callable[[BaseDatabaseWrapper], Listener]) -> None:
    """Hear of each new connection or transaction, on whichever thread it begins."""

    def wrapper(original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def hooked(
            connection: Any, autocommit: bool, *args: Any, **kwargs: Any
        ) -> None:
            listener = listener_of(connection)
            try:
                listener.setting_autocommit(autocommit)
                original(connection, autocommit, *args, **kwargs)
            finally:
                listener.autocommit_set()

        return hooked

    wrap(Hook.TRANSACTIONS, BaseDatabaseWrapper, "set_autocommit", wrapper)


def commits_plainly(connection: Any) -> bool:
    """Return whether a commit only sends COMMIT, with no query log or override."""
    return type(connection)._commit is _DJANGOS_COMMIT and not connection.queries_logged


def is_of_this_thread(connection: Any) -> bool:
    return bool(connection._thread_ident == threading.get_ident())


def in_own_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Return whether a transaction is open, other than that of a ``TestCase``."""
    blocks: list[Any] = connection.atomic_blocks
    return not (
        connection.autocommit
        or connection.connection is None
        or connection.closed_in_transaction
        or (blocks and blocks[-1]._from_testcase)
    )


def cannot_commit(connection: BaseDatabaseWrapper) -> bool:
    return connection.needs_rollback or in_test_case(connection)


def is_manual(connection: BaseDatabaseWrapper) -> bool:
    """Return whether the caller commits by itself, and no ``atomic()`` does."""
    return not (connection.in_atomic_block and connection.commit_on_exit)


def must_roll_back(connection: BaseDatabaseWrapper) -> bool:
    """Like ``get_rollback()``, which refuses a transaction that is not ``atomic()``."""
    return connection.needs_rollback


def in_test_case(connection: BaseDatabaseWrapper) -> bool:
    """Return whether the transaction is one that ``TestCase`` will roll back."""
    blocks: list[Any] = connection.atomic_blocks
    return bool(blocks and blocks[0]._from_testcase)


def only_in_test_case(connection: BaseDatabaseWrapper) -> bool:
    blocks: list[Any] = connection.atomic_blocks
    return bool(blocks and blocks[-1]._from_testcase)


class _WatchedBlocks(list[Any]):
    on_pop: Callable[[], None]

    def pop(self, index: Any = -1) -> Any:
        block = super().pop(index)
        self.on_pop()
        return block


def after_atomic_block(
    connection: BaseDatabaseWrapper, callback: Callable[[], None]
) -> None:
    """Call back as each ``atomic()`` ends, even one that has no savepoint."""
    if not isinstance(connection.atomic_blocks, _WatchedBlocks):
        blocks = connection.atomic_blocks = _WatchedBlocks(connection.atomic_blocks)
        blocks.on_pop = callback


def before_test_database_goes(
    callback: Callable[[BaseDatabaseWrapper, str], None],
) -> None:
    """Call back, with its name, before the test runner drops or makes a database."""

    def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def hooked(creation: BaseDatabaseCreation, *args: Any, **kwargs: Any) -> Any:
            settings = creation.connection.settings_dict
            if suffix := kwargs.get("suffix"):  # It is a parallel worker's copy.
                settings = creation.get_test_db_clone_settings(suffix)
            callback(creation.connection, settings["NAME"])
            return original(creation, *args, **kwargs)

        return hooked

    for method in "destroy_test_db", "clone_test_db":
        wrap(Hook.TEST_DATABASES, BaseDatabaseCreation, method, wrapper)


def read_from_primary_when(condition: Callable[[], bool]) -> None:
    """Have Django's router send reads where it would send writes, at times.

    One more entry in DATABASE_ROUTERS would have to be the first, in every project.
    """

    def wrapper(original: Callable[..., str]) -> Callable[..., str]:
        def db_for_read(model: Any, **hints: Any) -> str:
            usual = original(model, **hints)
            if router.routers and condition():
                return _primary(model, usual, hints)
            return usual

        return db_for_read

    wrap(Hook.ROUTER, router, "db_for_read", wrapper)


def _primary(model: Any, usual: str, hints: dict[str, Any]) -> str:
    """Return where a model is written, unless it is one that is only ever read."""
    try:
        primary = router.db_for_write(model, **hints)
    except Exception:  # noqa: BLE001 (that is how a router forbids writes)
        return usual
    if primary == usual or _is_replica(usual, primary):
        return primary
    # With no db_for_write() for a legacy database, Django falls back on "default".
    has_table = model._meta.managed and router.allow_migrate_model(primary, model)
    return primary if has_table else usual


def _is_replica(alias: str, primary: str) -> bool:
    own = connections.settings[alias]
    has_same_name = own["NAME"] == connections.settings[primary]["NAME"]
    return bool(has_same_name or own["TEST"]["MIRROR"] == primary)
