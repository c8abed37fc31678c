"""All use of Django's private API. Each function is tested on each Django."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper


def around_transaction_end(
    connection: BaseDatabaseWrapper,
    before: Callable[[bool], None],
    after: Callable[[], None],
) -> None:
    """Call ``before(committing)`` and ``after()`` around commit, rollback and close.

    ``on_commit`` would miss a rollback, a close and a failed commit.
    """

    def hook(method: str) -> None:
        original = getattr(connection, method)

        def hooked() -> Any:
            try:
                before(method == "_commit")
                return original()
            finally:
                after()

        setattr(connection, method, hooked)

    for method in "_commit", "_rollback", "_close":
        hook(method)


def after_call(target: object, method: str, callback: Callable[[], None]) -> None:
    original = getattr(target, method)

    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            callback()

    setattr(target, method, hooked)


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
    connection: BaseDatabaseWrapper, callback: Callable[[], None]
) -> None:
    """Call back before the test runner drops or copies the database."""

    def hook(method: str) -> None:
        original = getattr(connection.creation, method)

        def hooked(*args: Any, **kwargs: Any) -> Any:
            callback()
            return original(*args, **kwargs)

        setattr(connection.creation, method, hooked)

    for method in "_destroy_test_db", "_clone_test_db":
        hook(method)
