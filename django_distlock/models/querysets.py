"""``LockingQuerySet`` and ``LockingManager``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from asgiref.sync import sync_to_async
from django.db import models
from django.db.models import F, Q

from django_distlock.core.options import Timeout, Unset
from django_distlock.db import private
from django_distlock.db.waits import writing
from django_distlock.models import bulk, strategies
from django_distlock.models.fields import counter_fields, version_field
from django_distlock.models.memory import Checkpoint
from django_distlock.models.strategies import OPTIMISTIC, PESSIMISTIC
from django_distlock.retries import Try, retry

if TYPE_CHECKING:
    from typing_extensions import Self

M = TypeVar("M", bound=models.Model)

#: ``modify()`` queues for the row after some optimistic tries, so as not to starve.
OPTIMISTIC_TRIES, TRIES = 3, 12


class LockingQuerySet(models.QuerySet[M]):
    """Locks rows, and keeps a ``VersionField`` true through bulk changes."""

    @contextmanager
    def locked(
        self,
        *conditions: Q,
        strategy: str | None = None,
        timeout: Timeout = Unset.TIMEOUT,
        shared: bool = False,
        bump_version: bool = False,
        **lookups: Any,
    ) -> Iterator[M]:
        """Open a transaction, and give the one matching row, fresh and locked."""
        strategy = self._strategy(strategy)
        with (
            strategies.hold(
                self._on_primary().filter(*conditions, **lookups),
                lambda rows: [rows.get()],
                strategy,
                timeout,
                shared=shared,
                pk=lookups.get("pk"),
            ) as found,
            self._bumping(found, strategy, bump_version),
        ):
            yield found[0]

    @contextmanager
    def locked_all(
        self,
        *,
        strategy: str | None = None,
        timeout: Timeout = Unset.TIMEOUT,
        shared: bool = False,
        bump_version: bool = False,
        skip_locked: bool = False,
    ) -> Iterator[list[M]]:
        """Open a transaction, and give all rows, locked in primary-key order.

        A slice keeps its own order, since that is what chooses its rows.
        """
        rows, strategy = self._on_primary(), self._strategy(strategy)
        if not rows.query.is_sliced:
            rows = rows.order_by(*(f.attname for f in self.model._meta.pk_fields))
        with (
            strategies.hold(
                rows, list, strategy, timeout, shared=shared, skip_locked=skip_locked
            ) as found,
            self._bumping(found, strategy, bump_version),
        ):
            yield found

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
            starving = chosen == OPTIMISTIC and this.failures >= OPTIMISTIC_TRIES
            with self.locked(
                *conditions,
                strategy=PESSIMISTIC if starving else chosen,
                timeout=timeout,
                **lookups,
            ) as row:
                change(row)
                row.save(using=row._state.db)
                this.finished = True
            return row

        chosen = self._strategy(strategy)
        return retry(attempt, TRIES, private.for_writing(self))

    async def amodify(
        self, change: Callable[[M], object], /, *conditions: Q, **options: Any
    ) -> M:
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
        if not kwargs or not (version := version_field(self.model)):
            return super().update(**kwargs)
        kwargs.setdefault(version.name, F(version.name) + 1)
        if version.model is self.model._meta.concrete_model:
            return super().update(**kwargs)
        # To update two tables Django first reads the keys, and so drops the filter.
        using = private.for_writing(self)
        with writing(using, self.model._meta.label):
            rows = LockingQuerySet[M](self.model, using=using).filter(
                pk__in=self.values("pk")
            )
            list(strategies.for_update(rows.order_by("pk")).values("pk", version.name))
            return super().update(**kwargs)

    def bulk_update(
        self, objs: Iterable[M], fields: Iterable[str], batch_size: int | None = None
    ) -> int:
        objs, fields = list(objs), list(fields)
        guarded = version_field(self.model) or counter_fields(self.model)
        if not (guarded and objs and fields) or any(obj.pk is None for obj in objs):
            return super().bulk_update(objs, fields, batch_size)
        with bulk.checked(self._on_primary(), objs, fields) as fields:
            return super().bulk_update(objs, fields, batch_size)

    def only(self, *fields: Any) -> Self:
        return super().only(*fields)._with_version()

    def defer(self, *fields: Any) -> Self:
        return super().defer(*fields)._with_version()

    update.alters_data = bulk_update.alters_data = modify.alters_data = True  # type: ignore[attr-defined]

    def _with_version(self) -> Self:
        # Read later, it would vouch for data that was read earlier.
        if version := version_field(self.model):
            private.also_load(self, version.name)
        return self

    def _strategy(self, asked: str | None) -> str:
        usual = getattr(self.query, "distlock_strategy", PESSIMISTIC)
        return strategies.choose(self.model, asked, usual)

    def _on_primary(self) -> Self:
        return self.using(private.for_writing(self))

    @contextmanager
    def _bumping(self, found: list[M], strategy: str, wanted: bool) -> Iterator[None]:
        if not wanted:
            yield
            return
        if not (version := version_field(self.model)):
            raise ValueError(
                f"bump_version needs a VersionField on {self.model._meta.label}."
            )
        before = [(row, getattr(row, version.attname)) for row in found]
        yield
        unsaved = [
            row
            for row, seen in before
            if row.pk is not None and getattr(row, version.attname) == seen
        ]
        everything = LockingQuerySet[M](self.model, using=private.for_writing(self))
        if strategy == OPTIMISTIC:
            everything.bulk_update(unsaved, [version.name])
            return
        everything.filter(pk__in=[row.pk for row in unsaved]).update(
            **{version.name: F(version.name) + 1}
        )
        for row in unsaved:
            Checkpoint(row).restore_on_rollback(everything.db)
            vars(row)[version.attname] += 1


if TYPE_CHECKING:
    # What from_queryset() makes, spelled out for type checkers.
    class _Manager(models.Manager[M]):
        def locked(
            self, *conditions: Q, **options: Any
        ) -> AbstractContextManager[M]: ...
        def locked_all(self, **options: Any) -> AbstractContextManager[list[M]]: ...
        def modify(
            self, change: Callable[[M], object], /, *conditions: Q, **options: Any
        ) -> M: ...
        async def amodify(
            self, change: Callable[[M], object], /, *conditions: Q, **options: Any
        ) -> M: ...
        def select_for_share(self, **options: Any) -> LockingQuerySet[M]: ...
        def all(self) -> LockingQuerySet[M]: ...
        def filter(self, *args: Any, **kwargs: Any) -> LockingQuerySet[M]: ...
        def exclude(self, *args: Any, **kwargs: Any) -> LockingQuerySet[M]: ...

else:
    _Manager = models.Manager.from_queryset(LockingQuerySet)


class LockingManager(_Manager[M]):
    def __init__(self, strategy: str | None = None) -> None:
        super().__init__()
        self.strategy = strategy

    def get_queryset(self) -> Any:
        rows = super().get_queryset()
        # Related managers subclass the default one, without its arguments.
        usual = self.model._default_manager if hasattr(self, "instance") else self
        if strategy := getattr(usual, "strategy", None):
            vars(rows.query)["distlock_strategy"] = (
                strategy  # A query's clones keep it.
            )
        return rows
