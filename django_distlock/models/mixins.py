"""The abstract models that bring a version, a stock or a balance.

The last two differ only in their words. Each method passes its arguments on to
``writes.py``, where there is one mechanism for all of them. ``registration.py`` sets up
each model that inherits from one of these.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ClassVar

from asgiref.sync import sync_to_async
from django.db import models
from django.utils.translation import gettext_lazy as _

from django_distlock.models.amounts import (
    AmountLike,
    from_database,
    negate,
    total,
)
from django_distlock.models.counters.changes import DEFAULT_TTL, ChangeOptions
from django_distlock.models.counters.column import (
    CounterColumn,
    Floor,
    at_least,
    counters_of,
)
from django_distlock.models.counters.reservations import Reservation, alters_data
from django_distlock.models.counters.writes import change_row, change_rows
from django_distlock.models.fields import VersionField
from django_distlock.models.querysets import LockingManager
from django_distlock.models.tables.counters import JournalEntry
from django_distlock.models.versions.save import GuardedModel, database_for
from django_distlock.utils.durations import Duration

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

#: Rows, or their primary keys, each with an amount.
Basket = Mapping[Any, AmountLike]


def _pairs(basket: Basket) -> list[tuple[Any, Any]]:
    if not isinstance(basket, Mapping):
        raise TypeError(f"Pass {{row or primary key: amount}}, not {basket!r}.")
    return list(basket.items())


def _available(counter: CounterColumn, instance: models.Model) -> Any:
    using = database_for(instance)
    row = counter.rows(using).filter(pk=counter.pk.of(instance))
    currency = counter.currency.name if counter.currency else models.Value("")
    free, code = row.values_list(counter.available(), currency).get()
    amount = from_database(free, counter.field)
    if not counter.currency:
        return amount
    from djmoney.money import Money

    return Money(amount, code, decimal_places=counter.places)


def _entries(
    counter: CounterColumn, row: models.Model
) -> models.QuerySet[JournalEntry]:
    entries = JournalEntry.objects.using(database_for(row)).order_by("id")
    object_id = counter.pk.to_object_id(counter.pk.of(row))
    return entries.filter(counter=counter.label, object_id=object_id)


class VersionedMixin(GuardedModel):
    """A ``version`` that makes a stale ``save()`` or ``delete()`` raise."""

    version = VersionField(_("version"))

    if TYPE_CHECKING:
        # Not a real manager, which would hide those that the model gets elsewhere.
        objects: ClassVar[LockingManager[Self]]
    else:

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
        for field, counter in counters_of(type(self)).items():
            if not counter.floor_varies:
                continue
            condition = at_least(field, counter.floor)
            if not models.Q(condition).referenced_base_fields <= set(exclude or ()):
                problem = _("This would leave the %(name)s below its limit.")
                check = models.CheckConstraint(
                    condition=condition,
                    name=field.verbose_name,
                    violation_error_code="below_floor",
                    violation_error_message=problem,
                )
                check.validate(field.model, self, using=database_for(self))
        super().validate_constraints(exclude)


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
    def take_stock(self, n: AmountLike = 1, **options: Unpack[ChangeOptions]) -> None:
        """Take ``n`` units, or raise ``InsufficientStock``."""
        change_row(self, self._stock, "take", n, **options)

    @alters_data
    def add_stock(self, n: AmountLike, **options: Unpack[ChangeOptions]) -> None:
        """Add ``n`` units."""
        change_row(self, self._stock, "add", n, **options)

    @alters_data
    def reserve_stock(
        self,
        n: AmountLike = 1,
        *,
        ttl: Duration | None = DEFAULT_TTL,
        **options: Unpack[ChangeOptions],
    ) -> Reservation:
        """Take ``n`` units, which come back unless they are confirmed in time."""
        made: Reservation = change_rows(
            type(self), self._stock, "reserve", [(self, n)], ttl=ttl, **options
        )
        return made

    @classmethod
    @alters_data
    def take_stock_many(
        cls,
        wanted: Basket,
        *,
        using: str | None = None,
        **options: Unpack[ChangeOptions],
    ) -> None:
        """Take ``{instance or primary key: n}``, all or nothing."""
        change_rows(cls, cls._stock, "take", _pairs(wanted), using=using, **options)

    @classmethod
    @alters_data
    def add_stock_many(
        cls,
        added: Basket,
        *,
        using: str | None = None,
        **options: Unpack[ChangeOptions],
    ) -> None:
        """Add ``{instance or primary key: n}``, all or nothing."""
        change_rows(cls, cls._stock, "add", _pairs(added), using=using, **options)

    @classmethod
    @alters_data
    def reserve_stock_many(
        cls,
        wanted: Basket,
        *,
        ttl: Duration | None = DEFAULT_TTL,
        using: str | None = None,
        **options: Unpack[ChangeOptions],
    ) -> Reservation:
        """Make one reservation of ``{instance or primary key: n}``, all or nothing."""
        made: Reservation = change_rows(
            cls, cls._stock, "reserve", _pairs(wanted), using=using, ttl=ttl, **options
        )
        return made

    def available_stock(self) -> Any:
        """Return how much can be taken now. Expired reservations count as free."""
        return _available(self._stock, self)

    def stock_entries(self) -> models.QuerySet[JournalEntry]:
        """Return the row's journal, oldest first."""
        return _entries(self._stock, self)

    @alters_data
    async def atake_stock(
        self, n: AmountLike = 1, **options: Unpack[ChangeOptions]
    ) -> None:
        await sync_to_async(self.take_stock)(n, **options)

    @alters_data
    async def aadd_stock(self, n: AmountLike, **options: Unpack[ChangeOptions]) -> None:
        await sync_to_async(self.add_stock)(n, **options)

    @alters_data
    async def areserve_stock(self, n: AmountLike = 1, **options: Any) -> Reservation:
        return await sync_to_async(self.reserve_stock)(n, **options)

    @classmethod
    @alters_data
    async def atake_stock_many(cls, wanted: Basket, **options: Any) -> None:
        await sync_to_async(cls.take_stock_many)(wanted, **options)

    @classmethod
    @alters_data
    async def aadd_stock_many(cls, added: Basket, **options: Any) -> None:
        await sync_to_async(cls.add_stock_many)(added, **options)

    @classmethod
    @alters_data
    async def areserve_stock_many(cls, wanted: Basket, **options: Any) -> Reservation:
        return await sync_to_async(cls.reserve_stock_many)(wanted, **options)

    async def aavailable_stock(self) -> Any:
        return await sync_to_async(self.available_stock)()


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
    def deposit(self, amount: AmountLike, **options: Unpack[ChangeOptions]) -> None:
        """Put an amount in."""
        change_row(self, self._balance, "add", amount, **options)

    @alters_data
    def withdraw(self, amount: AmountLike, **options: Unpack[ChangeOptions]) -> None:
        """Take an amount out, or raise ``InsufficientFunds``."""
        change_row(self, self._balance, "take", amount, **options)

    @alters_data
    def transfer_to(
        self, other: BalanceMixin, amount: AmountLike, **options: Unpack[ChangeOptions]
    ) -> None:
        """Move an amount to another row of this model, all or nothing."""
        counter = self._balance
        if not isinstance(other, BalanceMixin):
            raise TypeError(f"Cannot transfer to {other!r}, which has no balance.")
        credit, _currency = counter.parse_many([(other, amount)])
        if counter.pk.of(self) in credit:
            raise ValueError("Cannot transfer from a row to itself.")
        legs = [(self, negate(total(credit.values()))), (other, amount)]
        change_rows(type(self), counter, "transfer", legs, **options)

    @classmethod
    @alters_data
    def transfer_many(
        cls, legs: Basket, *, using: str | None = None, **options: Unpack[ChangeOptions]
    ) -> None:
        """Add ``{instance or primary key: amount}``, which must add up to zero."""
        change_rows(cls, cls._balance, "transfer", _pairs(legs), using=using, **options)

    @alters_data
    def reserve_funds(
        self,
        amount: AmountLike,
        *,
        ttl: Duration | None = DEFAULT_TTL,
        **options: Unpack[ChangeOptions],
    ) -> Reservation:
        """Take an amount out, which comes back unless it is confirmed in time."""
        made: Reservation = change_rows(
            type(self), self._balance, "reserve", [(self, amount)], ttl=ttl, **options
        )
        return made

    def available_balance(self) -> Any:
        """Return how much can be taken now. Expired reservations count as free."""
        return _available(self._balance, self)

    def balance_entries(self) -> models.QuerySet[JournalEntry]:
        """Return the row's journal, oldest first."""
        return _entries(self._balance, self)

    @alters_data
    async def adeposit(
        self, amount: AmountLike, **options: Unpack[ChangeOptions]
    ) -> None:
        await sync_to_async(self.deposit)(amount, **options)

    @alters_data
    async def awithdraw(
        self, amount: AmountLike, **options: Unpack[ChangeOptions]
    ) -> None:
        await sync_to_async(self.withdraw)(amount, **options)

    @alters_data
    async def atransfer_to(
        self, other: BalanceMixin, amount: AmountLike, **options: Unpack[ChangeOptions]
    ) -> None:
        await sync_to_async(self.transfer_to)(other, amount, **options)

    @classmethod
    @alters_data
    async def atransfer_many(cls, legs: Basket, **options: Any) -> None:
        await sync_to_async(cls.transfer_many)(legs, **options)

    @alters_data
    async def areserve_funds(self, amount: AmountLike, **options: Any) -> Reservation:
        return await sync_to_async(self.reserve_funds)(amount, **options)

    async def aavailable_balance(self) -> Any:
        return await sync_to_async(self.available_balance)()


class _Available(models.Expression):
    attribute: str

    def resolve_expression(self, query: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (counter := getattr(query.model, self.attribute, None)) is None:
            label = query.model._meta.label
            raise TypeError(f"{label} has no {self.attribute.lstrip('_')}.")
        return counter.available().resolve_expression(query, *args, **kwargs)


class AvailableStock(_Available):
    """``available_stock()`` for each row of a queryset."""

    attribute = "_stock"


class AvailableBalance(_Available):
    """``available_balance()`` for each row of a queryset."""

    attribute = "_balance"
