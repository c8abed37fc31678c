"""A counter is the column that ``StockMixin`` or ``BalanceMixin`` guards.

``CounterColumn`` knows one such column: its floor, its range, and how to read, lock and
store its rows. Every change runs those two statements, so they are written by hand: the
ORM takes longer to build one than the server takes to run it. ``writes.py`` decides
what is to be written.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal
from typing import Any, NamedTuple

from django.db import connections, models, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Func, Q, QuerySet, Subquery, Sum, Value
from django.db.models.expressions import Combinable
from django.db.models.functions import Cast, Coalesce, Round
from django.db.models.lookups import GreaterThanOrEqual

from django_distlock.compat.querysets import compile_on_own_table
from django_distlock.exceptions import Insufficient
from django_distlock.models.amounts import (
    SQLITE_DIGITS,
    Amount,
    add,
    from_database,
    negate,
    to_amount,
)
from django_distlock.models.counters.primary_keys import PrimaryKey
from django_distlock.models.tables import Clock
from django_distlock.models.tables.counters import ReservedAmount
from django_distlock.utils import batches

#: The least that a counter may hold: a number, an expression on its row, or no limit.
Floor = Amount | Combinable | None
NUMERIC = models.IntegerField, models.DecimalField
#: A piece of SQL, and its parameters.
SQL = tuple[str, Sequence[Any]]
#: The database's clock, read once. PostgreSQL uses no index for a clock that runs.
STATEMENT_TIME = Func(Clock(), template="(SELECT %(expressions)s)")


def lock_clause(connection: BaseDatabaseWrapper) -> str:
    if connection.features.has_select_for_no_key_update:
        return " FOR NO KEY UPDATE"  # It lets others add rows that refer to these.
    return " FOR UPDATE" if connection.features.has_select_for_update else ""


def by_primary_key(connection: BaseDatabaseWrapper, model: type[models.Model]) -> str:
    """Return a model's table, for a statement that names its rows by their keys."""
    table = connection.ops.quote_name(model._meta.db_table)
    # MySQL would rather scan a small table, and so lock rows that were not named.
    if connection.vendor == "mysql" and model._meta.managed:
        return f"{table} FORCE INDEX (PRIMARY)"
    return table


def reads_from_snapshot(connection: BaseDatabaseWrapper) -> bool:
    """Return whether a plain read may show less than a lock has waited for.

    PostgreSQL refuses the lock instead, and SQLite has one writer at a time.
    """
    if connection.vendor != "mysql":
        return False
    level = connection.settings_dict["OPTIONS"].get("isolation_level", "read committed")
    return str(level).lower() != "read committed"


def latest(rows: QuerySet[Any]) -> QuerySet[Any]:
    """Return rows as last committed. Only a lock sees past a snapshot."""
    if reads_from_snapshot(connections[rows.db]):
        return rows.select_for_update()
    return rows


def live(using: str | None = None) -> QuerySet[ReservedAmount]:
    """Return the reserved amounts that have not expired."""
    in_time = Q(expires=None) | Q(expires__gt=STATEMENT_TIME)
    return ReservedAmount.objects.using(using).filter(in_time)


def overdue(using: str | None = None) -> QuerySet[ReservedAmount]:
    """Return the reserved amounts that have expired, and are yet to be given back."""
    return ReservedAmount.objects.using(using).filter(expires__lte=STATEMENT_TIME)


class RowState(NamedTuple):
    """A row as it was read."""

    value: Amount
    floor: Amount | None
    currency: str
    #: The answer to the question that was passed to ``read()``.
    matches: bool


@dataclass(frozen=True)
class Fragments:
    """The parts of a counter's statements, on one kind of database."""

    #: The table, to be searched by primary key.
    table: str
    column: str
    #: The column, with null as zero.
    value: str
    pk: str
    currency: str
    floor: SQL
    #: The range of values, as far as it is the same for all rows.
    least: Amount
    largest: Amount


class CounterColumn:
    """One model's counter. Its proxies and child models share it."""

    def __init__(
        self, field: Any, error: type[Insufficient], floor: Floor, journal: bool
    ) -> None:
        self.field = field
        self.model: Any = field.model
        #: What the app's own tables call it.
        self.label = f"{self.model._meta.label_lower}.{field.name}"
        self.error = error
        self.floor: Any = floor
        self.floor_varies = not isinstance(floor, Amount | None)
        #: The names of the fields that a computed floor reads.
        self.floor_fields = Q(floor).referenced_base_fields if self.floor_varies else ()
        self.journal = journal
        self.pk = PrimaryKey(self.model)
        #: The field in which django-money keeps the currency, if this is its field.
        self.currency: Any = None
        if hasattr(field, "currency_field_name"):
            name = field.currency_field_name or f"{field.name}_currency"
            self.currency = self.model._meta.get_field(name)
        self.decimal = isinstance(field, models.DecimalField)
        self.places: int = field.decimal_places if self.decimal else 0
        self._fragments: dict[str, Fragments] = {}

    def parse_many(
        self, given: Mapping[Any, Any] | Iterable[Any], *, signed: bool = False
    ) -> tuple[dict[Any, Amount], str | None]:
        """Read pairs of a row (or its key) and an amount.

        Return the amounts by primary key, and their currency if they name one.
        """
        amounts: dict[Any, Amount] = {}
        currency = None
        for row, value in given.items() if isinstance(given, Mapping) else given:
            if self.currency and hasattr(value, "currency"):
                if currency not in (None, str(value.currency)):
                    raise ValueError(f"Cannot mix {currency} and {value.currency}.")
                currency = str(value.currency)
                value = value.amount
            amount = to_amount(value, self.field, signed=signed)
            pk = self.pk.of(row)
            amounts[pk] = add(amounts[pk], amount) if pk in amounts else amount
        return amounts, currency

    def rows(self, using: str) -> QuerySet[Any]:
        """Return all rows, whatever the model's managers would hide."""
        return QuerySet(self.model, using=using)

    def records(self, table: QuerySet[Any], pks: Iterable[Any]) -> list[QuerySet[Any]]:
        """Return some rows' records in one of the app's tables, in batches."""
        object_ids = list(map(self.pk.to_object_id, pks))
        ours = table.filter(counter=self.label)
        return [ours.filter(object_id__in=batch) for batch in batches(object_ids)]

    def read(
        self,
        connection: BaseDatabaseWrapper,
        pks: Collection[Any],
        question: SQL | None = None,
        *,
        lock: bool = False,
    ) -> dict[Any, RowState]:
        """Read the rows that exist. Locks are taken in primary-key order."""
        sql = self.sql(connection)
        asked, asked_params = question or ("1", ())
        ending = ""
        groups = batches(list(pks))
        if lock and pks and lock_clause(connection):
            ending = f" ORDER BY {sql.pk}{lock_clause(connection)}"
            # Locks need one statement: only the database knows the order of text keys.
            groups = [list(pks)]
        rows: list[Any] = []
        with connection.cursor() as cursor:
            for group in groups:
                chosen, keys = self.among(connection, group)
                cursor.execute(
                    f"SELECT {sql.pk}, {sql.column}, {sql.floor[0]}, {sql.currency},"
                    f" ({asked}) FROM {sql.table} WHERE {chosen}{ending}",
                    [*sql.floor[1], *asked_params, *keys],
                )
                rows += cursor.fetchall()
        states = (self._state(*row[-4:]) for row in rows)
        return dict(zip(self.pk.from_rows(rows, connection), states, strict=True))

    def _state(self, value: Any, floor: Any, currency: Any, matches: Any) -> RowState:
        if self.floor_varies:
            floor = from_database(floor, self.field, ROUND_CEILING)
        else:
            floor = self.floor
        value = from_database(value, self.field)
        return RowState(value, floor, currency or "", bool(matches))

    def store(
        self, connection: BaseDatabaseWrapper, values: Mapping[Any, Amount]
    ) -> None:
        """Give new values to rows that are locked."""
        sql = self.sql(connection)
        subject = f" {sql.pk}"
        case = " WHEN %s THEN %s"
        if self.pk.composite:
            subject = ""
            case = f" WHEN ({sql.pk}) = {self.pk.placeholder} THEN %s"
        with connection.cursor() as cursor:
            for batch in batches(list(values)):
                cases: list[Any] = []
                for pk in batch:
                    cases += *self.pk.params(pk, connection), values[pk]
                new = f"CASE{subject}{case * len(batch)} END"
                chosen, keys = self.among(connection, batch)
                cursor.execute(
                    f"UPDATE {sql.table} SET {sql.column} = {new} WHERE {chosen}",
                    [*cases, *keys],
                )

    def among(self, connection: BaseDatabaseWrapper, pks: Sequence[Any]) -> SQL:
        """Return the test that a row has one of these keys."""
        marks = ", ".join([self.pk.placeholder] * len(pks))
        if self.pk.composite and connection.vendor == "sqlite":
            marks = f"VALUES {marks}"
        params = [param for pk in pks for param in self.pk.params(pk, connection)]
        test = f"({self.sql(connection).pk}) IN ({marks})"
        if connection.vendor == "mysql":
            # MariaDB would make a join of a long list, and lock in the list's order.
            test = f"({test} OR FALSE)"
        return test, params

    def sql(self, connection: BaseDatabaseWrapper) -> Fragments:
        if connection.vendor not in self._fragments:
            quote = connection.ops.quote_name
            column = quote(self.field.column)
            largest = self._largest(connection)
            floor = None
            if self.floor_varies:
                floor = compile_on_own_table(self.model, self.floor, connection)
            self._fragments[connection.vendor] = Fragments(
                table=by_primary_key(connection, self.model),
                column=column,
                value=f"COALESCE({column}, 0)" if self.field.null else column,
                pk=self.pk.columns(connection),
                currency=quote(self.currency.column) if self.currency else "''",
                floor=floor or ("NULL", ()),
                least=self.floor if isinstance(self.floor, Amount) else negate(largest),
                largest=largest,
            )
        return self._fragments[connection.vendor]

    def _largest(self, connection: BaseDatabaseWrapper) -> Amount:
        """Return how far from zero the column can go, and still be exact."""
        if not self.decimal:
            kind = self.field.get_internal_type()
            return min(connection.ops.integer_field_range(kind)[1], 2**63 - 1)
        digits = self.field.max_digits
        if connection.vendor == "sqlite":
            digits = min(digits, SQLITE_DIGITS)
        return Decimal((0, (9,) * digits, -self.places))

    def sum_for_outer_row(self, records: QuerySet[Any]) -> Any:
        """Return an expression: the ``amount`` of each row's records, in all."""
        records = records.filter(self.pk.is_outer_row(self.label)).values("counter")
        # SQLite adds floats, which is exact only for whole numbers.
        scale = Value(10**self.places)
        units = Sum(Round(self._typed(models.F("amount") * scale)))
        summed = Subquery(records.annotate(total=units).values("total"))
        unit = Value(Decimal(1).scaleb(-self.places) if self.decimal else 1)
        return self._rounded(self._or_zero(summed) * unit)

    def available(self) -> Any:
        """Return an expression for how much can be taken from each row."""
        free = self._typed(count_of(self.field)) + self.sum_for_outer_row(overdue())
        if self.floor is not None:
            floor = self.floor if self.floor_varies else Value(self.floor)
            free = self._typed(free) - self._or_zero(floor)
        return self._rounded(free)

    def reserved(self) -> Any:
        """Return an expression for how much of each row is reserved, and in time."""
        return self.sum_for_outer_row(live())

    def on_hand(self) -> Any:
        """Return an expression for how much of each row is unsold, reserved or not."""
        off = self.sum_for_outer_row(ReservedAmount.objects.all())
        return self._rounded(self._typed(count_of(self.field)) + off)

    def _typed(self, expression: Any) -> Any:
        kind: Any = models.BigIntegerField()
        if self.decimal:
            kind = models.DecimalField(max_digits=1000, decimal_places=self.places)
        return models.ExpressionWrapper(expression, kind)

    def _or_zero(self, expression: Any) -> Any:
        return Coalesce(self._typed(expression), self._typed(Value(0)))

    def _rounded(self, expression: Any) -> Any:
        typed = self._typed(expression)
        return Round(typed, self.places) if self.decimal else typed


def count_of(field: Any) -> Any:
    """Return an expression for a column's value, in which null is zero."""
    value: Any = models.F(field.name)
    if is_unsigned(field):  # On MySQL, a negative result would be an error.
        value = Cast(value, models.BigIntegerField())
    if field.null and isinstance(field, NUMERIC):
        decimal = isinstance(field, models.DecimalField)
        value = Coalesce(value, Value(Decimal(0) if decimal else 0))
    return value


def at_least(field: Any, floor: Any) -> Any:
    """Return the condition that a column is not below a floor."""
    if field.null and floor != 0:
        return GreaterThanOrEqual(count_of(field), floor)
    return models.Q(**{f"{field.name}__gte": floor})


def is_unsigned(field: Any) -> bool:
    return bool(field.get_internal_type().startswith("Positive"))


def database_of(rows: Iterable[Any], expected: str | None = None) -> str | None:
    """Return the one database that the instances among some rows are written to."""
    for row in rows:
        if isinstance(row, models.Model):
            alias = router.db_for_write(type(row), instance=row)
            if alias != (expected := expected or alias):
                raise ValueError("Cannot change rows between two databases.")
    return expected
