"""What happens when transactions meet on a row.

``row_wait()`` bounds a wait for row locks. It and ``snapshot_conflicts()`` explain the
database's refusals, and ``retry()`` runs the work again after one.
"""

from __future__ import annotations

import asyncio
import functools
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar, overload

from asgiref.sync import iscoroutinefunction
from django.db import (
    DEFAULT_DB_ALIAS,
    DatabaseError,
    OperationalError,
    connections,
    transaction,
)
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock import signals
from django_distlock.compat.caches import fresh_reads
from django_distlock.db.raw import (
    DEADLOCK_DETECTED,
    LOCK_NOT_AVAILABLE,
    run_raw,
    sqlstate,
)
from django_distlock.db.transactions import writing
from django_distlock.exceptions import (
    BackendUnavailable,
    Deadlock,
    LockError,
    LockTimeout,
    VersionConflict,
)
from django_distlock.utils.clock import monotonic
from django_distlock.utils.waiting import backoff

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

# Unlike the global generator, it cannot be seeded alike in every worker.
_random = random.SystemRandom()

# PostgreSQL's codes, and then MySQL's.
TIMED_OUT = {LOCK_NOT_AVAILABLE, 1205, 3572}
DEADLOCKED = {DEADLOCK_DETECTED, 1213}
SNAPSHOT_TOO_OLD = {"40001", 1020}
READ_ONLY = {"25006", 1290, 1792}

#: The longest wait that the servers accept, in seconds.
LONGEST = 2_000_000
#: The shortest wait that the history is told of.
WORTH_REPORTING = 0.1

#: By database, the ``lock_timeout`` that PostgreSQL had when it was last asked.
_last_lock_timeout: dict[str, str] = {}


# Code that repeats transactions looks for Django's error, caused by the driver's.
class _SnapshotConflict(VersionConflict, OperationalError):
    """The database itself refused to write a row that had changed."""


class _RowDeadlock(Deadlock, OperationalError):
    """The database itself ended a wait for rows."""


@contextmanager
def row_wait(
    using: str, label: str, timeout: float, pk: object = None
) -> Iterator[bool]:
    """Limit the wait for a model's rows. Use it inside an ``atomic()`` of its own.

    It yields True under PostgreSQL's REPEATABLE READ, where every read shows the
    database as it was before the wait.
    """
    connection = connections[using]
    started = monotonic()
    limit: AbstractContextManager[bool] = nullcontext(False)
    if connection.vendor == "postgresql":
        limit = _postgresql_limit(connection, min(timeout, LONGEST))
    elif connection.vendor == "mysql":
        limit = _mysql_limit(connection, min(timeout, LONGEST))
    try:
        with limit as has_old_snapshot:
            yield has_old_snapshot
    except DatabaseError as error:
        code = error_code(error)
        waited = monotonic() - started
        if code in SNAPSHOT_TOO_OLD:
            raise _snapshot_conflict(using, label, pk) from error.__cause__
        if code in TIMED_OUT:
            report("timeout", using, label, waited, pk)
            message = (
                f"Another transaction still had {label} locked after {timeout:g} s."
            )
            raise LockTimeout(message, name=label, timeout=timeout) from error
        if code in DEADLOCKED:
            report("deadlock", using, label, waited, pk)
            raise _RowDeadlock(
                f"Waiting for {label} closed a cycle of transactions. Lock rows in one"
                " locked_all(), or always in the same order.",
                name=label,
            ) from error.__cause__
        if code in READ_ONLY:
            raise _read_only(using) from error
        raise
    if (waited := monotonic() - started) >= WORTH_REPORTING:
        report("row_wait", using, label, waited, pk)


@contextmanager
def _postgresql_limit(
    connection: BaseDatabaseWrapper, seconds: float
) -> Iterator[bool]:
    # 0 would mean no limit. With no time to wait, the query itself says NOWAIT.
    ms = max(math.ceil(seconds * 100), 1) * 10
    wanted = f"{ms}ms", f"{ms / 1000:g}s", f"{ms / 60_000:g}min"  # As it may be shown.
    # Some proxies stop sharing a connection once a setting changes, so change it only
    # if it differs. If it did last time, read and change it in one statement.
    expect_change = _last_lock_timeout.get(connection.alias, wanted[0]) not in wanted
    change = f", set_config('lock_timeout', '{ms}', true)" if expect_change else ""
    usual, isolation, *_ = run_raw(
        connection,
        "SELECT current_setting('lock_timeout'),"
        f" current_setting('transaction_isolation'){change}",
    )
    _last_lock_timeout[connection.alias] = usual
    if usual not in wanted and not expect_change:
        run_raw(connection, f"SET LOCAL lock_timeout = {ms}")
    yield isolation == "repeatable read"  # After an error, the rollback restores it.
    if usual not in wanted:
        run_raw(connection, f"SET LOCAL lock_timeout = '{usual}'")


@contextmanager
def _mysql_limit(connection: BaseDatabaseWrapper, seconds: float) -> Iterator[bool]:
    setting = "@@innodb_lock_wait_timeout"
    usual, read_only = run_raw(connection, f"SELECT {setting}, @@read_only")
    if read_only not in (0, "OFF"):  # It would still grant some row locks.
        raise _read_only(connection.alias)
    # MySQL refuses 0. With no time to wait, the query itself says NOWAIT.
    wanted = math.ceil(seconds) or usual
    if wanted == usual:
        yield False
        return
    run_raw(connection, f"SET {setting} = {wanted}")
    try:
        yield False
    finally:
        run_raw(connection, f"SET {setting} = {usual}")


@contextmanager
def snapshot_conflicts(using: str, label: str, pk: object = None) -> Iterator[None]:
    """Under REPEATABLE READ, the database itself refuses to write a changed row.

    Turn that into ``VersionConflict``.
    """
    try:
        yield
    except OperationalError as error:
        if type(error) is OperationalError and error_code(error) in SNAPSHOT_TOO_OLD:
            raise _snapshot_conflict(using, label, pk) from error.__cause__
        raise


def _snapshot_conflict(using: str, label: str, pk: object) -> VersionConflict:
    report("conflict", using, label, pk=pk)
    return _SnapshotConflict(
        f"A row of {label} has changed since this transaction took its snapshot."
        " Run the whole transaction again.",
        model=label,
        pk=pk,
    )


def _read_only(using: str) -> BackendUnavailable:
    return BackendUnavailable(
        f"The database {using!r} is a standby, or is read-only, so locking its rows"
        " would keep no writer out. Point it at the primary.",
        backend=using,
    )


def error_code(error: BaseException) -> object:
    """Return PostgreSQL's or MySQL's code for one of Django's database errors."""
    return sqlstate(error.__cause__) or next(iter(error.args), None)


def report(
    kind: str, using: str, label: str, seconds: float = 0, pk: object = None
) -> None:
    """Tell the history of a wait, a timeout, a deadlock or a conflict on some rows."""
    signals.incident.send_robust(
        None,
        kind=kind,
        name=label if pk is None else f"{label}:{pk}",
        template=label,
        backend=using,
        seconds=seconds,
        holders=[],
    )


def _pause(failures: int) -> float:
    """Return a random pause that grows with each failure, so rivals stop colliding."""
    return _random.uniform(0, next(islice(backoff(0.02, 0.5), failures, None)))


@dataclass
class Try:
    """What ``retry()`` and the transaction that it repeats tell each other."""

    using: str
    #: Whether each try is a whole transaction, rather than a savepoint in one.
    outermost: bool
    failures: int = 0
    committed: bool = False

    def began(self) -> None:
        """Call it first in the transaction, to tell later errors from the commit's."""
        if self.outermost:
            transaction.on_commit(self._note_commit, self.using)

    def _note_commit(self) -> None:
        self.committed = True  # A later error is that of an on_commit callback.

    def can_repeat(self, error: Exception) -> bool:
        if self.committed:
            return False
        if not isinstance(error, OperationalError):
            return self.outermost or isinstance(error, VersionConflict)
        # After a deadlock or an outdated snapshot, only a new transaction can succeed.
        # On MySQL, rivals that have each added a child row meet as a deadlock.
        if isinstance(error, VersionConflict | LockError):
            return self.outermost and isinstance(error, VersionConflict | Deadlock)
        return self.outermost and error_code(error) in DEADLOCKED | SNAPSHOT_TOO_OLD


def retry(attempt: Callable[[Try], R], attempts: int, using: str) -> R:
    """Call ``attempt``, a transaction, until it wins its race."""
    this = Try(using, outermost=transaction.get_autocommit(using))
    while True:
        try:
            return attempt(this)
        except (VersionConflict, Deadlock, OperationalError) as error:
            if this.failures == attempts - 1 or not this.can_repeat(error):
                raise
            time.sleep(_pause(this.failures))
            this.failures += 1


@overload
def retry_on_conflict(function: F, /) -> F: ...
@overload
def retry_on_conflict(*, attempts: int = ..., using: str = ...) -> Callable[[F], F]: ...
def retry_on_conflict(
    function: Any = None, /, *, attempts: int = 25, using: str = DEFAULT_DB_ALIAS
) -> Any:
    """Rerun a function that raises ``VersionConflict``. It must read its rows itself.

    Each try of a sync function has a savepoint of its own on ``using``.
    """
    if type(attempts) is not int or attempts < 1:
        raise ValueError(f"attempts must be 1 or more, not {attempts!r}.")
    if function is None:
        return functools.partial(retry_on_conflict, attempts=attempts, using=using)
    if not callable(function):
        raise TypeError("Write @retry_on_conflict or @retry_on_conflict(attempts=...).")

    @functools.wraps(function)
    def retrying(*args: Any, **kwargs: Any) -> Any:
        def attempt(this: Try) -> Any:
            with fresh_reads(), writing(using, "the database"):
                this.began()
                return function(*args, **kwargs)

        return retry(attempt, attempts, using)

    @functools.wraps(function)
    async def aretrying(*args: Any, **kwargs: Any) -> Any:
        failures = 0
        while True:
            try:
                with fresh_reads():
                    return await function(*args, **kwargs)
            except VersionConflict:
                if failures == attempts - 1:
                    raise
                await asyncio.sleep(_pause(failures))
                failures += 1

    return aretrying if iscoroutinefunction(function) else retrying
