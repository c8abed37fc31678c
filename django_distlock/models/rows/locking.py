"""Keeps other writers off some rows, as each database allows it.

``hold()`` does so by one of three strategies. "pessimistic" takes row locks.
"optimistic" takes none, and relies on the version. The alias of a lock backend queues
on a named lock, and then takes the row locks.

``Selection`` locks and reads the rows, inside the transaction that ``hold()`` opens.
The functions above it serve saves and bulk writes too.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any
from uuid import UUID

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import F, Model, QuerySet
from django.dispatch import receiver

from django_distlock.compat import querysets as private
from django_distlock.compat.caches import fresh_reads
from django_distlock.conf import configured_backends, read_config
from django_distlock.db.retries import WORTH_REPORTING, report, row_wait
from django_distlock.db.transactions import writing
from django_distlock.exceptions import LockTimeout, UnknownBackend, VersionConflict
from django_distlock.locks import atomic_lock
from django_distlock.locks.arguments import MAX_NAMES, Timeout, Unset
from django_distlock.models.fields import version_field
from django_distlock.utils import batches
from django_distlock.utils.clock import monotonic, to_timeout

PESSIMISTIC = "pessimistic"
OPTIMISTIC = "optimistic"
#: How often to lock again when the wait has changed which rows a queryset chooses.
MAX_ROUNDS = 20


def all_rows(model: type[Model], using: str) -> QuerySet[Any]:
    """Return all rows of a model, whatever its managers would hide or add."""
    return QuerySet(model, using=using)


def in_key_order(rows: QuerySet[Any]) -> Any:
    """Order rows as everyone locks them, so that no two callers deadlock."""
    return rows.order_by(*(field.attname for field in rows.model._meta.pk_fields))


@fresh_reads()
def read_locked(
    rows: QuerySet[Any], keys: Iterable[Any], names: Iterable[str]
) -> dict[Any, dict[str, Any]]:
    """Lock the rows that have these keys, and return some of their values by key."""
    # The weaker lock lets others go on adding rows that refer to these.
    no_key = connections[rows.db].features.has_select_for_no_key_update
    # With "pk" first, Django fails to lock a row that has a composite key.
    locking = for_update(in_key_order(rows), no_key=no_key).values(*names, "pk")
    return {
        row["pk"]: row
        for batch in batches(sorted(keys))
        for row in locking.filter(pk__in=batch)
    }


def for_update(
    rows: QuerySet[Any], also: Iterable[str] = (), **options: bool
) -> QuerySet[Any]:
    """Lock the model's own tables, and the joined ones in ``also``.

    MariaDB cannot choose, and locks every table of the query.
    """
    if connections[rows.db].features.has_select_for_update_of:
        own = ["self", *_parent_links(rows.model._meta.concrete_model)]
        return rows.select_for_update(of=list(dict.fromkeys([*own, *also])), **options)
    return rows.select_for_update(**options)  # type: ignore[arg-type]


def _parent_links(model: Any, path: str = "") -> Iterator[str]:
    for parent, link in model._meta.parents.items():
        yield path + link.name
        yield from _parent_links(parent._meta.concrete_model, f"{path}{link.name}__")


class Selection:
    """The rows that ``locked()`` or ``locked_all()`` was asked for, and how to lock."""

    def __init__(
        self,
        rows: QuerySet[Any],
        *,
        single: bool = False,
        shared: bool = False,
        skip_locked: bool = False,
        pk: Any = None,
    ) -> None:
        own = private.take_lock_options(rows)
        #: A copy on the database that takes writes, less its ``select_for_update()``.
        self.rows = rows
        self.using = rows.db
        self.label = rows.model._meta.label
        #: Whether exactly one row must match, as for ``get()``.
        self.single = single
        #: The queryset's own options, together with the call's.
        self.options = own._replace(
            shared=shared or own.shared, skip_locked=skip_locked or own.skip_locked
        )
        #: The one row's primary key, if the caller gave it.
        self.pk = None
        if isinstance(pk, int | str | UUID):
            self.pk = rows.model._meta.pk.to_python(pk)

    @cached_property
    def connection(self) -> BaseDatabaseWrapper:
        return connections[self.using]

    def read(self, rows: QuerySet[Any]) -> list[Any]:
        if self.single:
            return [rows.get()]
        return list(rows.all())

    def keys(self, limit: int | None = None) -> list[Any]:
        """Return the keys of the rows that match now, without locking them."""
        if self.pk is not None:
            return [self.pk]
        names = [field.attname for field in self.rows.model._meta.pk_fields]
        # Not "pk", which Django gets wrong for a composite key under distinct().
        keys = self.rows.values_list(*names, flat=len(names) == 1)
        if self.single:  # A second row is enough for get() to refuse.
            limit = 2
        return list(keys[:limit])

    def keys_before_snapshot(self) -> list[Any] | None:
        """Return the keys to lock, if they must be read before the transaction begins.

        Under MySQL's REPEATABLE READ, the first plain read decides what all later ones
        see, so none may come before the wait.
        """
        if self.pk is not None or self.options.skip_locked:
            return None
        takes_snapshot = self._has_mysql_snapshot() and self.connection.get_autocommit()
        if takes_snapshot and not private.reads_only_its_rows(self.rows):
            return self.keys()
        return None

    def lock_and_read(self, early_keys: list[Any] | None) -> list[Any]:
        """Lock the rows, and return them as they are after any wait.

        A statement that waited for a row sees that row anew, but everything else as
        it was before. So a queryset with a join, a subquery or an annotation takes
        its locks in one statement, and is read in the next. ``early_keys`` is what
        ``keys_before_snapshot()`` gave.
        """
        if self.connection.vendor == "sqlite":  # All of it is locked already.
            return self.read(self.rows)
        if private.reads_only_its_rows(self.rows):
            return self.read(self._locking(self.rows))
        if self.options.skip_locked:
            return self._read_unless_locked()
        if self.pk is not None:
            if self._lock([self.pk]):
                return self.read(self._current(self.rows))
            return self.read(self.rows.none())  # A row that comes later is not locked.
        return self._lock_until_settled(early_keys)

    def _lock_until_settled(self, early_keys: list[Any] | None) -> list[Any]:
        """Lock the matching rows, and again if the wait has changed which they are."""
        unsettled = f"The matching rows of {self.label} kept changing."
        locked: set[Any] = set()
        wanted = set(self.keys() if early_keys is None else early_keys)
        for _round in range(MAX_ROUNDS):
            locked |= self._lock(wanted)
            found = self.read(self._current(self.rows))
            if not all(isinstance(row, Model) for row in found):  # From values().
                wanted = set(self.keys()) - locked
            elif self.single or private.is_sliced(self.rows):
                wanted = {row.pk for row in found} - locked
            else:  # Like any FOR UPDATE, leave out rows that came during the wait.
                return [row for row in found if row.pk in locked]
            if not wanted:
                return found
            if early_keys is not None:  # Only a new transaction may wait again.
                raise VersionConflict(unsettled, model=self.label)
        raise LockTimeout(unsettled, name=self.label)

    def _read_unless_locked(self) -> list[Any]:
        if self.options.of is None and private.merges_rows(self.rows):
            return self._read_free_keys()
        # The query itself passes over locked rows, and still fills its slice.
        taken = self.read(self._locking(self.rows.prefetch_related(None), joined=True))
        if not all(isinstance(row, Model) for row in taken):
            return taken
        rows = private.without_slice(self.rows)
        return self.read(self._current(rows.filter(pk__in=[row.pk for row in taken])))

    def _read_free_keys(self) -> list[Any]:
        """Skip locked rows by key, for a query that cannot take locks itself."""
        taken: set[Any] = set()
        while wanted := set(self.keys()) - taken:
            taken |= self._lock(wanted)
            if wanted <= taken or not private.is_sliced(self.rows):
                break
            self.rows = private.excluding(self.rows, wanted - taken)  # Fill the slice.
        rows = private.without_slice(self.rows).filter(pk__in=taken)
        return self.read(self._current(rows))

    def _lock(self, keys: Collection[Any]) -> set[Any]:
        """Lock rows by key, and return the keys of those that were locked."""
        table = all_rows(self.rows.model, self.using)
        locked = set()
        for batch in batches(sorted(keys)):
            own = in_key_order(table.filter(pk__in=batch))
            # Whole rows, since values() would leave a parent's table unlocked.
            locked |= {row.pk for row in self._locking(own)}
            if self.options.of not in (None, ("self",)):
                # Now that the foreign keys cannot change, lock what they point to.
                chosen = private.without_slice(self.rows).filter(pk__in=batch)
                chosen = in_key_order(chosen.prefetch_related(None))
                list(self._locking(chosen, joined=True))
        return locked

    def _locking(self, rows: QuerySet[Any], joined: bool = False) -> QuerySet[Any]:
        asked = self.options
        features = self.connection.features
        no_key = asked.no_key and features.has_select_for_no_key_update
        options = {
            "nowait": asked.nowait,
            "skip_locked": asked.skip_locked,
            "no_key": no_key and not asked.shared,
        }
        if joined and asked.of == ():  # A bare select_for_update() locks every table.
            rows = rows.select_for_update(**options)  # type: ignore[arg-type]
        else:
            also = asked.of if joined and asked.of else ()
            rows = for_update(rows, also, **options)
        private.set_sharing(rows, asked.shared)
        return rows

    def _current(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        """Under MySQL's REPEATABLE READ, only a locking read shows the newest row."""
        if self._has_mysql_snapshot() and not private.is_combined(rows):
            return self._locking(rows, joined=True)
        return rows

    def _has_mysql_snapshot(self) -> bool:
        level = getattr(self.connection, "isolation_level", None)
        return self.connection.vendor == "mysql" and level != "read committed"

    def mark_as_written(self, found: list[Any]) -> None:
        """Rewrite the rows unchanged, so that PostgreSQL refuses an older snapshot.

        Under REPEATABLE READ, whoever waited for a row that was only locked would go
        on without seeing what its holder wrote to other tables.
        """
        if not found:
            return
        meta = self.rows.model._meta
        table = [meta.concrete_model, *meta.all_parents][-1]
        keys = [row.pk for row in found if isinstance(row, Model)] or self.keys()
        name = table._meta.pk_fields[0].attname
        for batch in batches(keys):
            all_rows(table, self.using).filter(pk__in=batch).update(**{name: F(name)})


@cache
def configured_strategies() -> dict[str, Any]:
    """Return ``DISTLOCK_STRATEGIES`` by lower-case model label."""
    strategies = getattr(settings, "DISTLOCK_STRATEGIES", {})
    if not isinstance(strategies, Mapping):
        raise ImproperlyConfigured(
            'DISTLOCK_STRATEGIES must be like {"app.Model": "optimistic"}.'
        )
    return {str(label).strip().lower(): value for label, value in strategies.items()}


@cache
def _usual_timeout(strategy: str) -> float:
    alias = "default" if strategy in {PESSIMISTIC, OPTIMISTIC} else strategy
    return to_timeout(read_config(alias).timeout)


@receiver(setting_changed)
def _forget_settings(**kwargs: Any) -> None:
    configured_strategies.cache_clear()
    _usual_timeout.cache_clear()


def choose(model: type[Model], asked: str | None, usual: str) -> str:
    if asked is None:
        strategies = configured_strategies()
        concrete = model._meta.concrete_model or model
        inherited = strategies.get(concrete._meta.label_lower, usual)
        asked = strategies.get(model._meta.label_lower, inherited)  # It may be a proxy.
    name = str(asked).strip()
    strategy = name.lower()
    if strategy == OPTIMISTIC and not version_field(model):
        raise ImproperlyConfigured(
            f"The optimistic strategy needs a VersionField on {model._meta.label}."
        )
    if strategy in {PESSIMISTIC, OPTIMISTIC}:
        return strategy
    if name not in configured_backends():
        raise UnknownBackend(
            f"{asked!r} is no strategy for {model._meta.label}. Use {PESSIMISTIC!r},"
            f" {OPTIMISTIC!r} or a DISTLOCK alias: {list(configured_backends())}."
        )
    return name


@contextmanager
def hold(selection: Selection, strategy: str, timeout: Timeout) -> Iterator[list[Any]]:
    """Yield the selected rows, in a transaction."""
    options = selection.options
    if timeout is Unset.TIMEOUT:
        seconds = _usual_timeout(strategy)
    else:
        seconds = to_timeout(timeout)
    # A queryset's own select_for_update() asks for row locks under any strategy.
    if strategy == OPTIMISTIC and options.of is None:
        if options.skip_locked:
            raise ValueError("skip_locked needs a strategy that locks rows.")
        found = selection.read(selection.rows)  # First, so that SQLite can still wait.
        with transaction.atomic(selection.using):
            yield found
        return
    if options.nowait:
        seconds = 0
    deadline = monotonic() + seconds
    granted = False
    while not granted:
        early_keys = selection.keys_before_snapshot()
        try:
            with (
                _queue(selection, strategy, deadline),
                _transaction(selection, deadline),
            ):
                found = _lock(selection, max(0, deadline - monotonic()), early_keys)
                granted = True
                yield found
        except VersionConflict:
            # Under REPEATABLE READ, the wait may have outdated the transaction's
            # snapshot. Start again, unless the transaction is the caller's.
            if granted or not selection.connection.autocommit or monotonic() > deadline:
                raise


def _queue(
    selection: Selection, strategy: str, deadline: float
) -> AbstractContextManager[object]:
    """Return the named locks to wait on; none if there are too many to be worth it."""
    if strategy in {PESSIMISTIC, OPTIMISTIC} or selection.options.skip_locked:
        return nullcontext()
    keys = selection.keys(MAX_NAMES + 1)
    if not 0 < len(keys) <= MAX_NAMES:
        return nullcontext()
    label = selection.rows.model._meta.pk.model._meta.label_lower
    return atomic_lock(
        *(f"{label}:{key}" for key in keys),
        using=selection.using,
        backend=strategy,
        timeout=max(0, deadline - monotonic()),
        shared=selection.options.shared,
    )


@contextmanager
def _transaction(selection: Selection, deadline: float) -> Iterator[None]:
    """Begin a transaction. SQLite has one write lock, so there the caller waits now."""
    using = selection.using
    if selection.connection.vendor != "sqlite":
        with transaction.atomic(using):
            yield
        return
    label = selection.label
    started = monotonic()
    begun = False
    try:
        with writing(using, label, max(0, deadline - started)):
            begun = True
            if (waited := monotonic() - started) >= WORTH_REPORTING:
                report("row_wait", using, label, waited, selection.pk)
            yield
    except LockTimeout:
        if not begun:
            report("timeout", using, label, monotonic() - started, selection.pk)
        raise


def _lock(selection: Selection, seconds: float, keys: list[Any] | None) -> list[Any]:
    if not seconds:
        nowait = not selection.options.skip_locked  # SQL allows only one of the two.
        selection.options = selection.options._replace(nowait=nowait)
    with row_wait(selection.using, selection.label, seconds, selection.pk) as snapshot:
        found = selection.lock_and_read(keys)
        if snapshot and not selection.options.shared:
            selection.mark_as_written(found)
    return found
