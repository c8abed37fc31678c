"""The tables behind reservations, keys and journals, for stock and balances alike.

They are in the same database as the rows that they describe, so that a change and
its records commit together. ``Reservation`` itself is in ``models/counters``.

In each table, ``counter`` names a column, as ``"shop.product.stock"``, and
``object_id`` is a row's primary key as text.
"""

from __future__ import annotations

from datetime import date, datetime, time, timedelta
from datetime import timezone as zones
from decimal import Context, Decimal
from typing import TYPE_CHECKING, Any, NoReturn

from django.apps import apps
from django.conf import settings
from django.db import connections, models, router
from django.db.models import lookups
from django.db.models.expressions import CombinedExpression
from django.db.models.functions import Now
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from django_distlock.models.amounts import SQLITE_DIGITS, from_database, plainly
from django_distlock.models.tables import Clock

if TYPE_CHECKING:
    from django.db.backends.base.base import BaseDatabaseWrapper

    AnyField = models.Field[Any, Any]
else:
    AnyField = models.Field

#: The longest key, and on MySQL the longest primary key as text.
MAX_TEXT = 255
#: What an ``AmountField`` holds on MySQL, whose decimals must have a fixed size.
MYSQL_DIGITS = 65
MYSQL_PLACES = 24
EPOCH = datetime(1970, 1, 1, tzinfo=zones.utc)
MICROSECOND = timedelta(microseconds=1)
#: Added to ``counter`` in the records of a deleted row whose key is used again.
DELETED = " (deleted)"
#: Begins the ``id`` of the ``UsedKey`` that lists the former names of a counter.
RENAMED = "renamed to "


class ExactTextField(AnyField):
    """Indexed text in which case and spaces matter, as on MySQL they usually do not."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Without it, Django warns that a unique column may be too long for MySQL.
        kwargs.setdefault("max_length", MAX_TEXT)
        super().__init__(*args, **kwargs)

    def db_type(self, connection: BaseDatabaseWrapper) -> str:
        if connection.vendor == "mysql":
            return f"varchar({MAX_TEXT}) CHARACTER SET utf8mb4 {_exactly(connection)}"
        # Spelled as "text", PostgreSQL's would get a second index, for LIKE.
        return "character varying"

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else str(value)


class ExactText(models.Func):
    """Text to compare with an ``ExactTextField``, whatever its own collation."""

    template = "%(expressions)s"

    def as_mysql(self, compiler: Any, connection: Any, **context: Any) -> Any:
        template = f"(CONVERT(%(expressions)s USING utf8mb4) {_exactly(connection)})"
        return self.as_sql(compiler, connection, template=template, **context)


def _exactly(connection: Any) -> str:
    """Return MySQL's strictest collation. Under utf8mb4_bin, "a" would equal "a "."""
    return f"COLLATE utf8mb4_{'nopad' if connection.mysql_is_mariadb else '0900'}_bin"


class AmountField(AnyField):
    """An exact number, with as many places as the column that it describes."""

    def db_type(self, connection: BaseDatabaseWrapper) -> str:
        if connection.vendor == "mysql":
            return f"decimal({MYSQL_DIGITS}, {MYSQL_PLACES})"
        return "numeric"

    def from_db_value(self, value: Any, *context: Any) -> Decimal | None:
        if isinstance(value, float):  # From SQLite.
            value = Context(prec=SQLITE_DIGITS).create_decimal_from_float(value)
        if value is None:
            return None
        return Decimal(plainly(value))

    def to_python(self, value: Any) -> Decimal | None:
        return None if value is None else Decimal(str(value))

    def get_db_prep_value(
        self, value: Any, connection: BaseDatabaseWrapper, prepared: bool = False
    ) -> Any:
        number = self.to_python(value)
        if number is None or connection.vendor != "sqlite":
            return number
        # A Decimal would be sent as text, which SQLite does not compare with a sum.
        return int(number) if number == int(number) else float(number)


class ClockField(AnyField):
    """A ``datetime``, stored as ``Clock`` gives it: in microseconds since 1970.

    A datetime column can be compared with the database's own clock only if every
    connection agrees on a time zone.
    """

    def db_type(self, connection: BaseDatabaseWrapper) -> str:
        return "bigint"

    def from_db_value(self, value: int | None, *context: Any) -> datetime | None:
        return to_datetime(value)

    def to_python(self, value: Any) -> Any:
        if isinstance(value, str):
            return models.DateTimeField().to_python(value)
        if type(value) is date:
            return datetime.combine(value, time.min)
        return value

    def get_prep_value(self, value: Any) -> Any:
        moment = self.to_python(value)
        return to_microseconds(moment) if isinstance(moment, datetime) else moment


def in_microseconds(value: Any) -> Any:
    """Rewrite an expression such as ``Now() - timedelta(1)`` for a ``ClockField``.

    MySQL and SQLite would compare a datetime with the stored number, and not complain.
    """
    if isinstance(value, Now):
        return Clock()
    if isinstance(value, CombinedExpression):
        one = in_microseconds(value.lhs)
        other = in_microseconds(value.rhs)
        return CombinedExpression(one, value.connector, other, ClockField())
    if isinstance(value, models.Value):
        if isinstance(value.value, timedelta):
            return models.Value(value.value // MICROSECOND, models.BigIntegerField())
        return models.Value(value.value, ClockField())
    temporal = models.DateField, models.DurationField
    if isinstance(getattr(value, "output_field", None), temporal):
        raise TypeError(
            f"Use a datetime, Now() or F() with a reservation's times, not {value!r}."
        )
    return value


class _ClockLookup(lookups.Lookup):
    def get_prep_lookup(self) -> Any:
        if isinstance(self.rhs, list | tuple):
            self.rhs = list(map(in_microseconds, self.rhs))
        else:
            self.rhs = in_microseconds(self.rhs)
        return super().get_prep_lookup()


for _usual in (
    lookups.Exact,
    lookups.GreaterThan,
    lookups.GreaterThanOrEqual,
    lookups.In,
    lookups.LessThan,
    lookups.LessThanOrEqual,
    lookups.Range,
):
    ClockField.register_lookup(type(_usual.__name__, (_ClockLookup, _usual), {}))


def to_microseconds(moment: datetime | None) -> int | None:
    if moment is None:
        return None
    if timezone.is_naive(moment):
        moment = timezone.make_aware(moment, timezone.get_default_timezone())
    return (moment - EPOCH) // MICROSECOND


def to_datetime(microseconds: int | None) -> datetime | None:
    """Return a reading of ``Clock`` as ``timezone.now()`` would have given it."""
    if microseconds is None:
        return None
    moment = EPOCH + microseconds * MICROSECOND
    if settings.USE_TZ:
        return moment
    return timezone.make_naive(moment, timezone.get_default_timezone())


def named_field(counter: str) -> Any:
    """Return the field that a ``counter`` names, or ``None`` if it is gone."""
    label, _dot, name = counter.rpartition(".")
    try:
        fields = apps.get_model(label)._meta.concrete_fields
    except LookupError:
        return None
    return next((field for field in fields if field.name == name), None)


class ReservedAmount(models.Model):
    """What a reservation has taken off one row, until it is sold or given back.

    Whoever deletes this record decides what becomes of the amount. So a sale can
    take back its own row's share of an expired basket, and lock no other row.
    """

    reservation: models.ForeignKey[Any, Any] = models.ForeignKey(
        "Reservation", models.PROTECT, related_name="+", db_constraint=False
    )
    reservation_id: int
    counter = ExactTextField()
    object_id = ExactTextField()
    amount = AmountField()
    #: A copy of the reservation's, so that one index finds what a row can take back.
    expires = ClockField(null=True)

    class Meta:
        default_permissions = ()
        indexes = (
            models.Index(
                fields=["counter", "object_id", "expires"],
                name="django_distlock_reserved_row",
            ),
        )


class UsedKey(models.Model):
    """Proof that the change with some ``key`` was committed.

    Digests cannot follow a rename. So a renamed counter has one more row, whose ``id``
    is ``RENAMED`` and its name, and whose ``fingerprint`` lists its former names.
    """

    #: A digest of the model's label and the key.
    id = ExactTextField(primary_key=True)
    #: A digest of the change's column, rows and amounts.
    fingerprint = ExactTextField()
    #: Null if it was used before this column was added.
    used = ClockField(null=True)

    class Meta:
        default_permissions = ()


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        "Journal entries cannot be changed or deleted. To correct one, make another"
        " change to its row."
    )


class JournalQuerySet(models.QuerySet["JournalEntry"]):
    def update(self, **kwargs: Any) -> NoReturn:
        _refuse()

    def delete(self) -> NoReturn:
        _refuse()


class JournalEntry(models.Model):
    """One change to one row's stock or balance."""

    class Kind(models.TextChoices):
        OPEN = "open", _("opening value")
        ADD = "add", _("added")
        TAKE = "take", _("taken")
        TRANSFER = "transfer", _("transferred")
        SET = "set", _("set on hand")
        EDIT = "edit", _("edited")
        RESERVE = "reserve", _("reserved")
        RELEASE = "release", _("given back")
        CONFIRM = "confirm", _("confirmed")
        RECONCILE = "reconcile", _("reconciled")

    counter = ExactTextField()
    object_id = ExactTextField()
    amount = AmountField(_("amount"))
    #: The column's value afterwards.
    value = AmountField(_("value"))
    at: models.DateTimeField[Any, datetime] = models.DateTimeField(_("time"))
    key = ExactTextField(_("key"), null=True)
    note: models.TextField[str, str] = models.TextField(_("note"))
    #: Empty if the entry was stored before this column was added.
    kind: models.CharField[str, str] = models.CharField(
        _("kind"), max_length=10, choices=Kind, db_default=""
    )
    #: Not a foreign key, since entries outlive their reservation.
    reservation_id: models.BigIntegerField[Any, int | None] = models.BigIntegerField(
        _("reservation"), null=True
    )

    objects = JournalQuerySet.as_manager()

    class Meta:
        verbose_name = _("journal entry")
        verbose_name_plural = _("journal entries")
        default_permissions = ("view",)
        indexes = (
            models.Index(
                fields=["counter", "object_id", "id"], name="django_distlock_entry_row"
            ),
            models.Index(fields=["key"], name="django_distlock_entry_key"),
        )

    def __str__(self) -> str:
        return f"{self.amount:+} on {self.counter} of {self.object_id}"

    def save(self, **kwargs: Any) -> None:
        if not self._state.adding:
            _refuse()
        kwargs["force_insert"] = True
        super().save(**kwargs)

    def delete(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse()

    @classmethod
    def from_db(cls, *args: Any, **kwargs: Any) -> JournalEntry:
        """Give the numbers their column's type: 5 for a stock, 5.00 for a balance."""
        entry = super().from_db(*args, **kwargs)
        deferred = entry.get_deferred_fields()
        if "counter" not in deferred and (field := named_field(entry.counter)):
            for name in {"amount", "value"} - deferred:
                setattr(entry, name, from_database(getattr(entry, name), field))
        return entry


def has_reservations(using: str) -> bool:
    """Return whether a database has the table, which routers may keep it from."""
    return router.allow_migrate_model(using, ReservedAmount) or (
        ReservedAmount._meta.db_table in connections[using].introspection.table_names()
    )
