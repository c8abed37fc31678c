"""``LockingQuerySet`` and ``LockingManager``: row locks, and guarded bulk writes.

``locking`` takes the locks, and ``bulk`` does the guarding.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

from asgiref.sync import sync_to_async
from django.db import models, router, transaction
from django.db.models import Q, QuerySet
from django.db.models.base import ModelBase

from django_distlock.compat import querysets as private
from django_distlock.compat.caches import fresh_reads
from django_distlock.compat.models import has_bulk_add
from django_distlock.db.retries import Try, retry
from django_distlock.locks.arguments import Timeout, Unset, site_for_threads
from django_distlock.models.fields import counter_fields, version_field
from django_distlock.models.rows import loaded, locking
from django_distlock.models.rows.locking import (
    OPTIMISTIC,
    PESSIMISTIC,
    Selection,
    in_key_order,
)
from django_distlock.models.versions import bulk
from django_distlock.models.versions.bulk import bump

if TYPE_CHECKING:
    from typing_extensions import Self

M = TypeVar("M", bound=models.Model)

#: ``modify()`` queues for the row after some optimistic tries, so as not to starve.
OPTIMISTIC_TRIES = 3
TRIES = 12
#: Where a manager notes its strategy on a query.
STRATEGY = "distlock_strategy"


class _Block:
    """What ``locked()`` and ``locked_all()`` return. It refuses ``async with``."""

    def __init__(self, block: AbstractContextManager[Any], method: str) -> None:
        self._block = block
        self._method = method

    def __enter__(self) -> Any:
        return self._block.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._block.__exit__(*error)

    async def __aenter__(self) -> NoReturn:
        raise TypeError(
            f"{self._method}() opens a transaction, which Django cannot do in async"
            " code. Use `await Model.objects.amodify(change, ...)`, or put the `with`"
            " block in a function and call that through sync_to_async()."
        )

    async def __aexit__(self, *error: Any) -> None:
        """Python looks for it before it calls ``__aenter__``."""


# By this name, mypy's Django plugin adds no ``as_manager()`` to our class. It would
# report those that it adds to subclasses as wrong overrides.
_QuerySet = QuerySet


class LockingQuerySet(_QuerySet[M]):
    """Locks rows, and keeps a ``VersionField`` true through bulk changes."""

    def locked(
        self,
        *conditions: Q,
        strategy: str | None = None,
        timeout: Timeout = Unset.TIMEOUT,
        shared: bool = False,
        bump_version: bool = False,
        **lookups: Any,
    ) -> AbstractContextManager[M]:
        """Open a transaction, and give the one matching row, fresh and locked."""
        if conditions or lookups:
            rows = self.filter(*conditions, **lookups)
        else:  # A union has no filter().
            rows = self.all()
        selection = Selection(
            rows.using(private.for_writing(rows)),
            single=True,
            shared=shared,
            pk=lookups.get("pk", lookups.get(self.model._meta.pk.attname)),
        )
        block = self._hold(selection, self._strategy(strategy), timeout, bump_version)
        return _Block(block, "locked")

    def locked_all(
        self,
        *,
        strategy: str | None = None,
        timeout: Timeout = Unset.TIMEOUT,
        shared: bool = False,
        bump_version: bool = False,
        skip_locked: bool = False,
    ) -> AbstractContextManager[list[M]]:
        """Open a transaction, and give all rows, locked in primary-key order.

        A slice keeps its own order, since that is what chooses its rows.
        """
        rows = self._on_primary()
        if not private.needs_its_order(rows):
            rows = in_key_order(rows)
        selection = Selection(rows, shared=shared, skip_locked=skip_locked)
        block = self._hold(selection, self._strategy(strategy), timeout, bump_version)
        return _Block(block, "locked_all")

    def modify(
        self,
        change: Callable[[M], object],
        /,
        *conditions: Q,
        strategy: str | None = None,
        timeout: Timeout = Unset.TIMEOUT,
        **lookups: Any,
    ) -> M:
        """Call ``change(row)`` and save the row; after a conflict, start again."""

        def attempt(this: Try) -> M:
            chosen = self._strategy(strategy)
            if chosen == OPTIMISTIC and this.failures >= OPTIMISTIC_TRIES:
                chosen = PESSIMISTIC
            block = self.locked(
                *conditions, strategy=chosen, timeout=timeout, **lookups
            )
            with block as row:
                this.began()
                if inspect.iscoroutine(result := change(row)):
                    result.close()  # It would never run, and the row be saved as it is.
                    raise TypeError(
                        "The change runs in a transaction, so it cannot be async, even"
                        " for amodify(). Define it with a plain `def`."
                    )
                row.save(using=row._state.db)
            return row

        return retry(attempt, TRIES, private.for_writing(self))

    async def amodify(
        self, change: Callable[[M], object], /, *conditions: Q, **options: Any
    ) -> M:
        """Call ``modify()``, with the same arguments, from async code."""
        with site_for_threads():
            return await sync_to_async(self.modify)(change, *conditions, **options)

    def select_for_share(
        self, nowait: bool = False, skip_locked: bool = False, of: Sequence[str] = ()
    ) -> Self:
        """Like ``select_for_update()``, but admit others who only share the rows."""
        rows = self.select_for_update(nowait, skip_locked, of)
        private.set_sharing(rows, True)
        return rows

    def select_for_update(self, *args: Any, **kwargs: Any) -> Self:
        rows = super().select_for_update(*args, **kwargs)
        private.set_sharing(rows, False)
        return rows

    def update(self, **kwargs: Any) -> int:
        if not kwargs or not self._is_guarded():
            return super().update(**kwargs)

        def run(rows: Any, /, **values: Any) -> int:
            return super(LockingQuerySet, rows).update(**values)

        return bulk.update(self, private.for_writing(self), kwargs, run)

    def bulk_create(
        self,
        objs: Iterable[M],
        batch_size: int | None = None,
        ignore_conflicts: bool = False,
        update_conflicts: bool = False,
        update_fields: Collection[str] | None = None,
        unique_fields: Collection[str] | None = None,
    ) -> list[M]:
        objs = list(objs)
        options: dict[str, Any] = {
            "batch_size": batch_size,
            "ignore_conflicts": ignore_conflicts,
            "update_conflicts": update_conflicts,
            "update_fields": update_fields,
            "unique_fields": unique_fields,
        }
        if not objs or not self._is_guarded():
            return super().bulk_create(objs, **options)
        bulk.create(self._on_primary(), objs, options, super().bulk_create)
        return objs

    def bulk_update(
        self, objs: Iterable[M], fields: Iterable[str], batch_size: int | None = None
    ) -> int:
        objs = list(objs)
        fields = list(fields)
        valid = objs and fields and all(obj.pk is not None for obj in objs)
        if not valid or not self._is_guarded():
            return super().bulk_update(objs, fields, batch_size)
        rows = self._on_primary()
        run = partial(super(LockingQuerySet, rows).bulk_update, batch_size=batch_size)
        return bulk.update_each(rows, objs, fields, run)

    def only(self, *fields: Any) -> Self:
        return _with_version(super().only(*fields))

    def defer(self, *fields: Any) -> Self:
        return _with_version(super().defer(*fields))

    modify.alters_data = amodify.alters_data = True  # type: ignore[attr-defined]

    def _is_guarded(self) -> bool:
        return bool(version_field(self.model) or counter_fields(self.model))

    def _strategy(self, asked: str | None) -> str:
        usual = private.query_notes(self).get(STRATEGY, PESSIMISTIC)
        return locking.choose(self.model, asked, usual)

    def _on_primary(self) -> Self:
        rows = self.all()
        return rows.using(private.for_writing(rows))

    @contextmanager
    def _hold(
        self, selection: Selection, strategy: str, timeout: Timeout, bumping: bool
    ) -> Iterator[Any]:
        """Yield the rows. With ``bumping``, raise the versions of those not saved."""
        version = None
        if bumping and not (version := version_field(self.model)):
            label = self.model._meta.label
            raise ValueError(f"bump_version needs a VersionField on {label}.")
        with fresh_reads(), locking.hold(selection, strategy, timeout) as found:
            before = [(row, getattr(row, version.attname)) for row in found if version]
            yield found[0] if selection.single else found
            if version is None:
                return
            unsaved = [
                row
                for row, seen in before
                if row.pk is not None and getattr(row, version.attname) == seen
            ]
            if strategy == OPTIMISTIC:  # The rows are not locked, so check them too.
                rows: QuerySet[M] = LockingQuerySet(self.model, using=selection.using)
                rows.bulk_update(unsaved, [version.name])
            else:
                bump(unsaved, version, selection.using)


def _with_version(rows: private.Rows) -> private.Rows:
    """Always load the version: if fetched later, it could be newer than the data."""
    if version := version_field(rows.model):
        private.also_load(rows, version.name)
    return rows


if TYPE_CHECKING:
    # What from_queryset() makes, spelled out for type checkers.
    class _Manager(models.Manager[M]):
        def locked(
            self,
            *conditions: Q,
            strategy: str | None = ...,
            timeout: Timeout = ...,
            shared: bool = ...,
            bump_version: bool = ...,
            **lookups: Any,
        ) -> AbstractContextManager[M]: ...
        def locked_all(
            self,
            *,
            strategy: str | None = ...,
            timeout: Timeout = ...,
            shared: bool = ...,
            bump_version: bool = ...,
            skip_locked: bool = ...,
        ) -> AbstractContextManager[list[M]]: ...
        def modify(
            self, change: Callable[[M], object], /, *conditions: Q, **options: Any
        ) -> M: ...
        async def amodify(
            self, change: Callable[[M], object], /, *conditions: Q, **options: Any
        ) -> M: ...
        def select_for_share(
            self, nowait: bool = ..., skip_locked: bool = ..., of: Sequence[str] = ...
        ) -> LockingQuerySet[M]: ...
        def all(self) -> LockingQuerySet[M]: ...
        def filter(self, *args: Any, **kwargs: Any) -> LockingQuerySet[M]: ...
        def exclude(self, *args: Any, **kwargs: Any) -> LockingQuerySet[M]: ...
        def order_by(self, *fields: Any) -> LockingQuerySet[M]: ...
        def select_related(self, *fields: Any) -> LockingQuerySet[M]: ...
        def using(self, alias: str | None) -> LockingQuerySet[M]: ...
        def annotate(self, *args: Any, **kwargs: Any) -> LockingQuerySet[M]: ...
        def prefetch_related(self, *lookups: Any) -> LockingQuerySet[M]: ...
        def select_for_update(
            self, *args: Any, **kwargs: Any
        ) -> LockingQuerySet[M]: ...
        def only(self, *fields: Any) -> LockingQuerySet[M]: ...
        def defer(self, *fields: Any) -> LockingQuerySet[M]: ...

    # A declared ``objects`` would forbid a model to have a manager of its own. Each
    # checker has one way to know of it otherwise. mypy takes ``MYPY`` for true.
    MYPY = False

    class _Objects:
        def __get__(self, row: None, model: type[M]) -> LockingManager[M]: ...

    class _WithObjects(ModelBase):
        def __getattr__(  # type: ignore[misc]
            cls: type[M], name: Literal["objects"]
        ) -> LockingManager[M]: ...

    if MYPY:  # noqa: SIM108
        _Metaclass = _WithObjects
    else:
        _Metaclass = ModelBase

    class HasObjects(metaclass=_Metaclass):
        if not MYPY:
            objects = _Objects()

else:
    _Manager = models.Manager.from_queryset(LockingQuerySet)


class LockingManager(_Manager[M]):
    """Has the methods of ``LockingQuerySet``, and a strategy for them."""

    strategy: str | None = None

    def __init__(self, strategy: str | None = None) -> None:
        super().__init__()
        self.strategy = strategy

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Django makes a relation's manager by subclassing the model's default one.
        super().__init_subclass__(**kwargs)
        if has_bulk_add(cls):
            cls.add = _raising_versions(cls.add)  # type: ignore[attr-defined]

    def get_queryset(self) -> LockingQuerySet[M]:
        rows: Any = super().get_queryset()
        # A related manager is made without the default one's arguments.
        usual = self.model._default_manager if hasattr(self, "instance") else self
        if strategy := getattr(usual, "strategy", None):
            private.query_notes(rows)[STRATEGY] = strategy
        return rows  # type: ignore[no-any-return]


def _raising_versions(add: Callable[..., None]) -> Callable[..., None]:
    """Make a reverse foreign key's ``add()`` raise versions, as ``update()`` does."""

    @wraps(add)
    def adding(manager: Any, *objs: Any, bulk: bool = True) -> None:
        model = manager.model
        if not (bulk and (version := version_field(model))):
            add(manager, *objs, bulk=bulk)
            return
        using = router.db_for_write(model, instance=manager.instance)
        with transaction.atomic(using):
            add(manager, *objs)
            # It updates through the base manager, which raises versions only if ours.
            if isinstance(model._base_manager, LockingManager):
                loaded.Write(using).bumped(objs, version)
            else:
                bump(objs, version, using)

    return adding
