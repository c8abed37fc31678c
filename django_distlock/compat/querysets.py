"""Every use of the private parts of Django's querysets."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from django.core.exceptions import EmptyResultSet, FullResultSet
from django.db import router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import BigIntegerField, Lookup, Model, Q, QuerySet
from django.db.models.expressions import Col
from django.db.models.sql import Query

from django_distlock.compat.models import combine, copy_as

Rows = TypeVar("Rows", bound="QuerySet[Any]")


class LockOptions(NamedTuple):
    """The arguments of ``select_for_update()`` or ``select_for_share()``."""

    nowait: bool = False
    skip_locked: bool = False
    no_key: bool = False
    shared: bool = False
    #: The tables to lock. Empty means all, and None that neither method was called.
    of: tuple[str, ...] | None = None


def take_lock_options(queryset: QuerySet[Any]) -> LockOptions:
    """Take ``select_for_update()`` off a queryset, and return what it asked for."""
    query: Any = queryset.query
    if not query.select_for_update:
        return LockOptions()
    query.select_for_update = False
    return LockOptions(
        query.select_for_update_nowait,
        query.select_for_update_skip_locked,
        query.select_for_no_key_update,
        getattr(query, "shares_rows", False),
        tuple(query.select_for_update_of),
    )


def reads_only_its_rows(queryset: QuerySet[Any]) -> bool:
    """Return whether a query surely looks at nothing but the rows that it returns."""
    query: Any = queryset.query
    ordering = query.order_by if query.is_sliced else ()
    return not (
        query.select_related
        or query.annotations
        or query.extra
        or query.distinct
        or query.combinator
        or sum(map(bool, query.alias_refcount.values())) > 1
        or any(not isinstance(name, str) or "__" in name for name in ordering)
        or not all(map(_compares_a_column, query.where.leaves()))
    )


def _compares_a_column(condition: Any) -> bool:
    if not isinstance(condition, Lookup):
        return False
    sides = condition.get_source_expressions()
    if isinstance(condition.rhs, list | tuple):
        sides += [item for item in condition.rhs if hasattr(item, "resolve_expression")]
    return all(isinstance(side, Col) for side in sides)


class _IsInteger(Lookup):
    """Compares a resolved column with an ``int``, in far fewer steps than "exact"."""

    lookup_name = "exact"
    prepare_rhs = False

    def resolve_expression(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        if abs(self.rhs) >= BigIntegerField.MAX_BIGINT:
            raise EmptyResultSet
        column, params = compiler.compile(self.lhs)
        return f"{column} = %s", (*params, self.rhs)


def require_version(queryset: QuerySet[Any], field: Any, version: int) -> None:
    """Filter in place, as every save does, on a column of the queryset's own table."""
    queryset.query.where.add(_IsInteger(field.cached_col, version), "AND")


def compile_on_own_table(
    model: type[Model], expression: Any, connection: BaseDatabaseWrapper
) -> tuple[str, Sequence[Any]] | None:
    """Return the SQL of a ``Q`` or an expression that reads only the row itself.

    Return ``None`` if it needs a join or a subquery.
    """
    query: Any = Query(model)
    if isinstance(expression, Q):
        query.add_q(expression)
        resolved = query.where
    else:
        resolved = expression.resolve_expression(query)
    try:
        sql, params = query.get_compiler(connection=connection).compile(resolved)
    except EmptyResultSet:
        return "1 = 0", ()
    except FullResultSet:
        return "1 = 1", ()
    if query.count_active_tables() > 1 or re.search(r"\bSELECT\s", sql, re.I):
        return None
    return sql, params


def without_slice(queryset: Rows) -> Rows:
    clone = queryset.all()
    clone.query.clear_limits()
    return clone


def excluding(queryset: Rows, keys: Collection[Any]) -> Rows:
    """Leave out some rows, even from a slice, which others then fill."""
    rows = without_slice(queryset).exclude(pk__in=keys)
    rows.query.set_limits(queryset.query.low_mark, queryset.query.high_mark)
    return rows


def merges_rows(queryset: QuerySet[Any]) -> bool:
    """Return whether a query has a clause with which PostgreSQL refuses FOR UPDATE."""
    query: Any = queryset.query
    windows = (each.contains_over_clause for each in query.annotations.values())
    return bool(query.group_by or query.distinct or any(windows))


def is_combined(queryset: QuerySet[Any]) -> bool:
    return bool(queryset.query.combinator)


def needs_its_order(queryset: QuerySet[Any]) -> bool:
    """Return whether the order is what chooses the rows."""
    return queryset.query.is_sliced or bool(queryset.query.distinct_fields)


def query_notes(queryset: QuerySet[Any]) -> dict[str, Any]:
    """Return a place for facts about a queryset, which its clones keep."""
    return queryset.query.__dict__


def is_sliced(queryset: QuerySet[Any]) -> bool:
    return queryset.query.is_sliced


def for_writing(queryset: QuerySet[Any]) -> str:
    """Return the database that a queryset would write to."""
    rows: Any = queryset
    return str(rows._db or router.db_for_write(rows.model, **rows._hints))


def also_load(queryset: QuerySet[Any], name: str) -> None:
    """Take a field out of what ``only()`` or ``defer()`` would leave unread."""
    names, deferring = queryset.query.deferred_loading
    if deferring:
        queryset.query.deferred_loading = frozenset(names) - {name}, True
    else:
        queryset.query.deferred_loading = frozenset(names) | {name}, False


class _SharingQuery:
    """Mixed into a ``Query``, it can turn FOR UPDATE into FOR SHARE."""

    shares_rows = False

    def get_compiler(self: Any, *args: Any, **kwargs: Any) -> Any:
        compiler = super().get_compiler(*args, **kwargs)  # type: ignore[misc]
        as_sql = compiler.as_sql
        connection = compiler.connection
        mariadb = getattr(connection, "mysql_is_mariadb", False)
        clause = " LOCK IN SHARE MODE" if mariadb else " FOR SHARE"

        def as_shared_sql(*args: Any, **kwargs: Any) -> Any:
            sql, params = as_sql(*args, **kwargs)
            if self.select_for_update and connection.features.has_select_for_update:
                sql = clause.join(sql.rsplit(" FOR UPDATE", 1))
            return sql, params

        if self.shares_rows:
            compiler.as_sql = as_shared_sql
        return compiler


def set_sharing(queryset: QuerySet[Any], shared: bool) -> None:
    """Make a queryset's FOR UPDATE a FOR SHARE, or the other way round."""
    query: Any = queryset.query
    if shared and not isinstance(query, _SharingQuery):
        # Its own class stays among the bases: a soft-delete filter may live there.
        sharing = combine(_SharingQuery, type(query), named_after=type(query))
        query = queryset.query = copy_as(sharing, query)
    query.shares_rows = shared
