"""The abstract models that bring a version, a stock or a balance.

The last two differ only in their words. Each method passes its arguments on to
``writes.py``, where there is one mechanism for all of them. ``registration.py`` sets up
each model that inherits from one of these.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ClassVar

from asgiref.sync import sync_to_async
from django.db import models
from django.utils.translation import gettext_lazy as _

from django_distlock.compat.caches import fresh_reads
from django_distlock.models.amounts import AmountLike, add, from_database, negate, total
from django_distlock.models.counters import (
    Reservation,
    alters_data,
    async_twin,
    counters_of,
)
from django_distlock.models.counters.changes import (
    ChangeOptions,
    ReserveOptions,
    SetOptions,
)
from django_distlock.models.counters.column import (
    CounterColumn,
    Floor,
    at_least,
    live,
    overdue,
)
from django_distlock.models.counters.writes import change_row, change_rows, reserve
from django_distlock.models.fields import VersionField
from django_distlock.models.rows.loaded import is_expression
from django_distlock.models.tables.counters import JournalEntry, has_reservations
from django_distlock.models.versions.save import GuardedModel, database_for

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from django_distlock.models.querysets import HasObjects
else:
    HasObjects = object

#: Rows, or their primary keys, each with an amount.
Basket = Mapping[Any, AmountLike]


def _pairs(basket: Basket) -> list[tuple[Any, Any]]:
    if not isinstance(basket, Mapping):
        raise TypeError(f"Pass {{row or primary key: amount}}, not {basket!r}.")
    return list(basket.items())


@fresh_reads()
def _read(counter: CounterColumn, instance: models.Model, expression: Any) -> Any:
    row = counter.rows(database_for(instance)).filter(pk=counter.pk.of(instance))
    if not counter.currency:
        return from_database(row.values_list(expression).get()[0], counter.field)
    from djmoney.money import Money

    amount, currency = row.values_list(expression, counter.currency.name).get()
    amount = from_database(amount, counter.field)
    return Money(amount, currency, decimal_places=counter.places)


def _entries(
    counter: CounterColumn, row: models.Model
) -> models.QuerySet[JournalEntry]:
    everyones = JournalEntry.objects.using(database_for(row))
    (entries,) = counter.records(everyones, [counter.pk.of(row)])
    return entries.order_by("id")


def _holders(counter: CounterColumn, row: models.Model) -> models.QuerySet[Reservation]:
    using = database_for(row)
    (shares,) = counter.records(live(using), [counter.pk.of(row)])
    holders = Reservation.objects.using(using).order_by("id")
    return holders.filter(pk__in=shares.values("reservation"))


class VersionedMixin(GuardedModel, HasObjects):
    """A ``version`` that makes a stale ``save()`` or ``delete()`` raise."""

    version = VersionField(_("version"))

    if not TYPE_CHECKING:

        class Meta:
            abstract = True


class Counted(GuardedModel):
    """What ``StockMixin`` and ``BalanceMixin`` share."""

    if not TYPE_CHECKING:

        class Meta:
            abstract = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Leave out ``stock`` or ``balance`` if a model names a column of its own."""
        super().__init_subclass__(**kwargs)
        for usual in "stock", "balance":
            renamed = vars(cls).get(f"{usual}_field", usual) != usual
            if renamed and usual not in vars(cls):
                setattr(cls, usual, None)  # Django's way to drop an inherited field.

    def validate_constraints(self, exclude: Collection[str] | None = None) -> None:
        """Check a computed floor even if a form has only some of its fields."""
        row = self
        for field, counter in counters_of(type(self)).items():
            if not counter.floor_varies:
                continue
            condition = at_least(field, counter.floor)
            if {field.name, *counter.floor_fields} <= set(exclude or ()):
                continue
            row = _with_expired_back(counter, row)
            problem = _("This would leave the %(name)s below its limit.")
            check = models.CheckConstraint(
                condition=condition,
                name=field.verbose_name,
                violation_error_code="below_floor",
                violation_error_message=problem,
            )
            check.validate(field.model, row, using=database_for(self))
        super(Counted, row).validate_constraints(exclude)


@fresh_reads()
def _with_expired_back(counter: CounterColumn, row: Counted) -> Counted:
    """Return a copy that has what its ``save()`` is going to take back."""
    using = database_for(row)
    value = getattr(row, counter.field.attname)
    if row._state.adding or is_expression(value) or not has_reservations(using):
        return row
    (expired,) = counter.records(overdue(using), [counter.pk.of(row)])
    if back := total(expired.values_list("amount", flat=True)):
        row = copy.copy(row)
        value = from_database(counter.field.to_python(value), counter.field)
        setattr(row, counter.field.attname, add(value, back))
    return row


class StockMixin(Counted):
    """A ``stock`` that cannot be oversold."""

    #: Name a column of your own here, and ``stock`` is left out.
    stock_field: ClassVar[str] = "stock"
    #: The least that may be left: a number, an expression on the row, or ``None``.
    stock_floor: ClassVar[Floor | str] = 0
    #: Whether to keep an entry for every change.
    stock_journal: ClassVar[bool] = False
    _stock: ClassVar[CounterColumn]

    stock: models.PositiveBigIntegerField[int, int] = models.PositiveBigIntegerField(
        _("stock"), default=0
    )

    if not TYPE_CHECKING:

        class Meta:
            abstract = True

    @alters_data
    def take_stock(self, n: AmountLike = 1, **options: Unpack[ChangeOptions]) -> bool:
        """Take ``n`` units, or raise ``InsufficientStock``."""
        return change_row(self, self._stock, "take", n, **options)

    @alters_data
    def add_stock(self, n: AmountLike, **options: Unpack[ChangeOptions]) -> bool:
        """Add ``n`` units."""
        return change_row(self, self._stock, "add", n, **options)

    @alters_data
    def set_stock(self, n: AmountLike, **options: Unpack[SetOptions]) -> bool:
        """Say that ``n`` units are on hand and unsold, whether reserved or not."""
        return change_row(self, self._stock, "set", n, **options)

    @alters_data
    def reserve_stock(
        self, n: AmountLike = 1, **options: Unpack[ReserveOptions]
    ) -> Reservation:
        """Take ``n`` units, which come back unless they are confirmed in time."""
        return reserve(type(self), self._stock, [(self, n)], **options)

    @classmethod
    @alters_data
    def take_stock_many(cls, wanted: Basket, **options: Unpack[ChangeOptions]) -> bool:
        """Take ``{instance or primary key: n}``, all or nothing."""
        return change_rows(cls, cls._stock, "take", _pairs(wanted), **options).acted

    @classmethod
    @alters_data
    def add_stock_many(cls, added: Basket, **options: Unpack[ChangeOptions]) -> bool:
        """Add ``{instance or primary key: n}``, all or nothing."""
        return change_rows(cls, cls._stock, "add", _pairs(added), **options).acted

    @classmethod
    @alters_data
    def set_stock_many(cls, on_hand: Basket, **options: Unpack[SetOptions]) -> bool:
        """Say what is on hand, ``{instance or primary key: n}``, all or nothing."""
        return change_rows(cls, cls._stock, "set", _pairs(on_hand), **options).acted

    @classmethod
    @alters_data
    def reserve_stock_many(
        cls, wanted: Basket, **options: Unpack[ReserveOptions]
    ) -> Reservation:
        """Make one reservation of ``{instance or primary key: n}``, all or nothing."""
        return reserve(cls, cls._stock, _pairs(wanted), **options)

    def available_stock(self) -> Any:
        """Return how much can be taken now. Expired reservations count as free."""
        return _read(self._stock, self, self._stock.available())

    def reserved_stock(self) -> Any:
        """Return how much reservations hold now."""
        return _read(self._stock, self, self._stock.reserved())

    def stock_reservations(self) -> models.QuerySet[Reservation]:
        """Return the reservations that hold some of the row now, oldest first."""
        return _holders(self._stock, self)

    def stock_entries(self) -> models.QuerySet[JournalEntry]:
        """Return the row's journal, oldest first."""
        return _entries(self._stock, self)

    atake_stock = async_twin(take_stock)
    aadd_stock = async_twin(add_stock)
    aset_stock = async_twin(set_stock)
    areserve_stock = async_twin(reserve_stock)
    aavailable_stock = async_twin(available_stock)
    areserved_stock = async_twin(reserved_stock)

    @classmethod
    @alters_data
    async def atake_stock_many(cls, wanted: Basket, **options: Any) -> bool:
        return await sync_to_async(cls.take_stock_many)(wanted, **options)

    @classmethod
    @alters_data
    async def aadd_stock_many(cls, added: Basket, **options: Any) -> bool:
        return await sync_to_async(cls.add_stock_many)(added, **options)

    @classmethod
    @alters_data
    async def aset_stock_many(cls, on_hand: Basket, **options: Any) -> bool:
        return await sync_to_async(cls.set_stock_many)(on_hand, **options)

    @classmethod
    @alters_data
    async def areserve_stock_many(cls, wanted: Basket, **options: Any) -> Reservation:
        return await sync_to_async(cls.reserve_stock_many)(wanted, **options)


class BalanceMixin(Counted):
    """A ``balance`` that cannot be overdrawn."""

    #: Name a column of your own here, and ``balance`` is left out.
    balance_field: ClassVar[str] = "balance"
    #: The least that may be left: a number, an expression on the row, or ``None``.
    balance_floor: ClassVar[Floor | str] = 0
    #: Whether to keep an entry for every change.
    balance_journal: ClassVar[bool] = False
    _balance: ClassVar[CounterColumn]

    balance: models.DecimalField[Decimal | int | str, Decimal] = models.DecimalField(
        _("balance"),
        max_digits=15,
        decimal_places=2,
        default=Decimal(0),
    )

    if not TYPE_CHECKING:

        class Meta:
            abstract = True

    @alters_data
    def deposit(self, amount: AmountLike, **options: Unpack[ChangeOptions]) -> bool:
        """Put an amount in."""
        return change_row(self, self._balance, "add", amount, **options)

    @alters_data
    def withdraw(self, amount: AmountLike, **options: Unpack[ChangeOptions]) -> bool:
        """Take an amount out, or raise ``InsufficientFunds``."""
        return change_row(self, self._balance, "take", amount, **options)

    @alters_data
    def set_balance(self, amount: AmountLike, **options: Unpack[SetOptions]) -> bool:
        """Say how much there is in all, whether reserved or not."""
        return change_row(self, self._balance, "set", amount, **options)

    @alters_data
    def transfer_to(
        self, other: BalanceMixin, amount: AmountLike, **options: Unpack[ChangeOptions]
    ) -> bool:
        """Move an amount to another row of this model, all or nothing."""
        counter = self._balance
        if not isinstance(other, BalanceMixin):
            raise TypeError(f"Cannot transfer to {other!r}, which has no balance.")
        credit, _currency = counter.parse_many([(other, amount)])
        if counter.pk.of(self) in credit:
            raise ValueError("Cannot transfer from a row to itself.")
        legs = [(self, negate(total(credit.values()))), (other, amount)]
        return change_rows(type(self), counter, "transfer", legs, **options).acted

    @classmethod
    @alters_data
    def transfer_many(cls, legs: Basket, **options: Unpack[ChangeOptions]) -> bool:
        """Add ``{instance or primary key: amount}``, which must add up to zero."""
        return change_rows(cls, cls._balance, "transfer", _pairs(legs), **options).acted

    @classmethod
    @alters_data
    def set_balance_many(cls, totals: Basket, **options: Unpack[SetOptions]) -> bool:
        """Say what there is, ``{instance or primary key: amount}``, all or nothing."""
        return change_rows(cls, cls._balance, "set", _pairs(totals), **options).acted

    @alters_data
    def reserve_funds(
        self, amount: AmountLike, **options: Unpack[ReserveOptions]
    ) -> Reservation:
        """Take an amount out, which comes back unless it is confirmed in time."""
        return reserve(type(self), self._balance, [(self, amount)], **options)

    def available_balance(self) -> Any:
        """Return how much can be taken now. Expired reservations count as free."""
        return _read(self._balance, self, self._balance.available())

    def reserved_funds(self) -> Any:
        """Return how much reservations hold now."""
        return _read(self._balance, self, self._balance.reserved())

    def balance_reservations(self) -> models.QuerySet[Reservation]:
        """Return the reservations that hold some of the row now, oldest first."""
        return _holders(self._balance, self)

    def balance_entries(self) -> models.QuerySet[JournalEntry]:
        """Return the row's journal, oldest first."""
        return _entries(self._balance, self)

    adeposit = async_twin(deposit)
    awithdraw = async_twin(withdraw)
    aset_balance = async_twin(set_balance)
    atransfer_to = async_twin(transfer_to)
    areserve_funds = async_twin(reserve_funds)
    aavailable_balance = async_twin(available_balance)
    areserved_funds = async_twin(reserved_funds)

    @classmethod
    @alters_data
    async def atransfer_many(cls, legs: Basket, **options: Any) -> bool:
        return await sync_to_async(cls.transfer_many)(legs, **options)

    @classmethod
    @alters_data
    async def aset_balance_many(cls, totals: Basket, **options: Any) -> bool:
        return await sync_to_async(cls.set_balance_many)(totals, **options)


class _ForEachRow(models.Expression):
    #: Which of the model's counters, and which of that one's expressions.
    word: str
    method: str

    def resolve_expression(self, query: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (counter := getattr(query.model, f"_{self.word}", None)) is None:
            raise TypeError(f"{query.model._meta.label} has no {self.word}.")
        expression = getattr(counter, self.method)()
        return expression.resolve_expression(query, *args, **kwargs)


class AvailableStock(_ForEachRow):
    """``available_stock()`` for each row of a queryset."""

    word = "stock"
    method = "available"


class AvailableBalance(AvailableStock):
    """``available_balance()`` for each row of a queryset."""

    word = "balance"


class ReservedStock(_ForEachRow):
    """``reserved_stock()`` for each row of a queryset."""

    word = "stock"
    method = "reserved"


class ReservedFunds(ReservedStock):
    """``reserved_funds()`` for each row of a queryset."""

    word = "balance"
