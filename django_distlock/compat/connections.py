"""Hooks into Django's database connections, and the router that chooses one."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper

_DJANGOS_COMMIT = BaseDatabaseWrapper._commit  # type: ignore[attr-defined]


def around_transaction_end(
    connection: BaseDatabaseWrapper,
    before: Callable[[bool], bool],
    after: Callable[[bool], None],
) -> None:
    """Call ``before(committing)`` and ``after(committed)`` around each ending.

    ``on_commit`` would miss a rollback, a close and a failed commit. ``before``
    returns True if it has ended the transaction by itself.
    """

    def hook(method: str) -> None:
        original, committing = getattr(connection, method), method == "_commit"

        def hooked() -> None:
            committed = False
            try:
                if not before(committing):
                    original()
                committed = committing
            finally:
                # SQLite keeps a transaction whose commit has failed.
                if committed or not (committing and _sqlite_is_open(connection)):
                    after(committed)

        setattr(connection, method, hooked)

    for method in "_commit", "_rollback", "_close":
        hook(method)


def commits_plainly(connection: Any) -> bool:
    """Return whether a commit only sends COMMIT, with no query log or override."""
    return type(connection)._commit is _DJANGOS_COMMIT and not connection.queries_logged


def _sqlite_is_open(connection: BaseDatabaseWrapper) -> bool:
    return getattr(connection.connection, "in_transaction", False)


def before_call(target: object, method: str, callback: Callable[..., None]) -> None:
    """Call back with a method's arguments, each time that it is about to run."""
    original = getattr(target, method)

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        callback(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(target, method, hooked)


def after_call(target: object, method: str, callback: Callable[..., None]) -> None:
    """Call back with a method's arguments, each time that it has succeeded."""
    original = getattr(target, method)

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        callback(*args, **kwargs)
        return result

    setattr(target, method, hooked)


def after_savepoint(
    connection: BaseDatabaseWrapper, callback: Callable[[str], None]
) -> None:
    """Call back with the id of each new savepoint, ``atomic()``'s or not."""
    after_call(connection, "_savepoint", callback)


def add_execute_wrapper(connection: BaseDatabaseWrapper, wrapper: Any) -> bool:
    """Wrap a connection's statements for good. Return False if it already was."""
    if new := wrapper not in connection.execute_wrappers:
        # First, because execute_wrapper() removes the last when its block ends.
        connection.execute_wrappers.insert(0, wrapper)
    return new


def around_set_autocommit(
    connection: BaseDatabaseWrapper,
    before_off: Callable[[], None],
    after: Callable[[], None],
) -> None:
    """Call ``before_off()`` as a transaction is about to begin, and ``after()``."""
    original = connection.set_autocommit

    @wraps(original)
    def hooked(autocommit: bool, *args: Any, **kwargs: Any) -> None:
        try:
            if not autocommit:
                before_off()
            original(autocommit, *args, **kwargs)
        finally:
            after()

    vars(connection)["set_autocommit"] = hooked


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
    connection: BaseDatabaseWrapper, callback: Callable[[str], None]
) -> None:
    """Call back with a test database's name before the runner drops or copies it."""
    creation: Any = connection.creation
    if "_destroy_test_db" in vars(creation):
        return
    destroy, clone = creation._destroy_test_db, creation._clone_test_db

    def destroying(name: str, *args: Any, **kwargs: Any) -> Any:
        callback(name)
        return destroy(name, *args, **kwargs)

    def cloning(*args: Any, **kwargs: Any) -> Any:
        callback(connection.settings_dict["NAME"])
        return clone(*args, **kwargs)

    creation._destroy_test_db, creation._clone_test_db = destroying, cloning


def read_from_primary_when(condition: Callable[[], bool]) -> None:
    """Have Django's router send reads where it would send writes, at times.

    One more entry in DATABASE_ROUTERS would have to be the first, in every project.
    """
    for_reading: Any = router.db_for_read

    def db_for_read(model: Any, **hints: Any) -> Any:
        usual = for_reading(model, **hints)
        return _primary(model, usual, hints) if condition() else usual

    vars(router)["db_for_read"] = db_for_read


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
    own, other = connections.settings[alias], connections.settings[primary]
    return bool(own["NAME"] == other["NAME"] or own["TEST"]["MIRROR"] == primary)
