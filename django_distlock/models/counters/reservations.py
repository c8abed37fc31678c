"""``Reservation``: an amount that is off its rows until it is sold or given back.

``writes.py`` makes reservations. This module ends them, each exactly once: whoever
would end one locks its row first. ``ledger.py`` has the order of all locks.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, TypeVar

from asgiref.sync import sync_to_async
from django.db import connections, models, router
from django.utils.translation import gettext_lazy as _

from django_distlock.db.raw import NOW, run_raw
from django_distlock.db.transactions import writing
from django_distlock.exceptions import ReservationEnded
from django_distlock.models.amounts import (
    Amount,
    AmountLike,
    from_database,
    total,
)
from django_distlock.models.counters import ledger, shortcuts
from django_distlock.models.counters.changes import clean_note, clean_ttl, to_json
from django_distlock.models.counters.column import (
    CounterColumn,
    counter_databases,
    counter_named,
    database_of,
    lock_clause,
    statement_time,
)
from django_distlock.models.counters.ledger import (
    CANCELLED,
    CONFIRMED,
    EXPIRED,
    HELD,
    locking,
)
from django_distlock.models.counters.writes import show
from django_distlock.models.rows.loaded import restore_on_rollback
from django_distlock.models.tables.counters import (
    ClockField,
    ExactTextField,
    ReservedAmount,
    in_microseconds,
    to_datetime,
    to_microseconds,
)
from django_distlock.utils import batches
from django_distlock.utils.durations import Duration

if TYPE_CHECKING:
    from typing_extensions import Self

F = TypeVar("F", bound=Callable[..., Any])

#: The attributes of a reservation that a rollback puts back.
CHANGING = "id", "state", "outcome", "expires"


def alters_data(method: F) -> F:
    """Keep templates from calling a method."""
    method.alters_data = True  # type: ignore[attr-defined]
    return method


class ReservationQuerySet(models.QuerySet["Reservation"]):
    _db: str | None
    _hints: dict[str, Any]

    @property
    def db(self) -> str:
        """Where the counters are written. A replica might not have a new one yet."""
        if self._db:
            return self._db
        if isinstance(instance := self._hints.get("instance"), Reservation):
            return instance.database
        used, usual = counter_databases(), router.db_for_write(self.model)
        return used[0] if len(used) == 1 else usual

    def get(self, *args: Any, **kwargs: Any) -> Reservation:
        """Look in every database that has counters, unless one was chosen."""
        if self._db or self._hints or len(databases := counter_databases()) < 2:
            return super().get(*args, **kwargs)
        found = {}
        for using in databases:
            with suppress(self.model.DoesNotExist):
                found[using] = self.using(using).get(*args, **kwargs)
        if not found:
            raise self.model.DoesNotExist(f"No such reservation is in {databases}.")
        if len(found) > 1:
            raise self.model.MultipleObjectsReturned(
                f"Each of {list(found)} has such a reservation. Choose with using()."
            )
        return found.popitem()[1]

    @alters_data
    def sweep(self) -> int:
        """Give back all that has expired. Return how many reservations that ended."""
        return sum(map(ledger.sweep, [self._db] if self._db else counter_databases()))

    @alters_data
    async def asweep(self) -> int:
        return await sync_to_async(self.sweep)()

    def update(self, **kwargs: Any) -> int:
        """Keep the deadline's copies true, as when a test makes one expire."""
        if "expires" not in kwargs:
            return super().update(**kwargs)
        kwargs["expires"] = in_microseconds(kwargs["expires"])
        with writing(self.db, "the reservations"):
            copies = ReservedAmount.objects.using(self.db)
            for batch in batches(list(ledger.locked(self).values_list("pk"))):
                held = copies.filter(reservation__in=[pk for (pk,) in batch])
                held.update(expires=kwargs["expires"])
            return super().update(**kwargs)


class _Stored(NamedTuple):
    """A reservation as the database has it, under a lock."""

    #: "expired" as soon as the deadline has passed.
    state: str
    outcome: str
    amounts: list[ReservedAmount]


class Reservation(models.Model):
    """What ``reserve_stock()`` and ``reserve_funds()`` return."""

    class State(models.TextChoices):
        HELD = HELD, _("held")
        CONFIRMED = CONFIRMED, _("confirmed")
        CANCELLED = CANCELLED, _("cancelled")
        EXPIRED = EXPIRED, _("expired")

    counter = ExactTextField()
    key: models.Field[Any, str | None] = ExactTextField(
        _("key"), null=True, db_index=True
    )
    note: models.TextField[str, str] = models.TextField(_("note"))
    state: models.CharField[str, str] = models.CharField(
        _("state"), max_length=10, choices=State
    )
    #: JSON: the amount that was taken from each ``object_id``.
    reserved: models.TextField[str, str] = models.TextField()
    #: JSON: what was confirmed and who received it. Empty if it was all, and nobody.
    outcome: models.TextField[str, str] = models.TextField()
    #: What the rows held, if the counter is django-money's field.
    currency = ExactTextField()
    created: models.Field[Any, datetime] = ClockField(_("created"))
    expires: models.Field[Any, datetime | None] = ClockField(_("expires"), null=True)

    objects: ClassVar[ReservationQuerySet] = ReservationQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        verbose_name = _("reservation")
        verbose_name_plural = _("reservations")
        base_manager_name = "objects"
        default_permissions = ("view",)
        permissions = (("cancel_reservation", "Can cancel reservation"),)
        indexes = (
            models.Index(fields=["state", "expires"], name="django_distlock_by_state"),
        )

    def __str__(self) -> str:
        return f"Reservation {self.pk}"

    def save(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse, since an old copy would bring an ended reservation back."""
        raise TypeError("Change a reservation with confirm(), cancel() or extend().")

    @classmethod
    def just_inserted(cls, using: str, values: dict[str, Any]) -> Self:
        names = [field.attname for field in cls._meta.concrete_fields]
        reservation = cls.from_db(using, names, [values[name] for name in names])
        # After a rollback, SQLite gives the same id to someone else's reservation.
        reservation.pk = None
        restore_on_rollback(reservation, using, CHANGING)
        reservation.pk = values["id"]
        return reservation

    @property
    def database(self) -> str:
        return self._state.db or Reservation.objects.all().db

    @property
    def amounts(self) -> dict[Any, Amount]:
        """What was reserved, by the primary key of each row."""
        counter = self._counter()
        return {
            counter.pk.from_object_id(object_id): from_database(amount, counter.field)
            for object_id, amount in json.loads(self.reserved).items()
        }

    @alters_data
    def confirm(
        self,
        amount: AmountLike | Mapping[Any, AmountLike] | None = None,
        *,
        to: Any = None,
        note: str = "",
    ) -> None:
        """Make it final, or raise ``ReservationEnded``.

        With an ``amount`` (for a basket, ``{row: amount}``) the rest is given back.
        ``to`` is a row that receives what is confirmed, or ``{row: amount}``.
        """
        note = clean_note(note)
        if amount is None and to is None and self._confirm_in_one_statement():
            self._became(CONFIRMED)
            return
        counter, reserved = self._counter(), self.amounts
        kept = reserved if amount is None else self._parse_part(amount, reserved)
        paid = {} if to is None else self._parse_receivers(to, kept)
        outcome = ""
        if kept != reserved or paid:
            outcome = f"[{to_json(counter, kept)}, {to_json(counter, paid)}]"
        changing = [pk for pk in reserved if kept.get(pk) != reserved[pk]] + list(paid)
        with locking(counter, self.database, changing) as rows:
            stored = self._lock()
            if stored.state == HELD:
                rows.require(paid, counter.model)
                rows.require_one_currency(paid, self.currency)
                for each in stored.amounts:
                    less = kept.get(counter.pk.from_object_id(each.object_id), 0)
                    rest = note or f"Reservation {self.pk} confirmed in part"
                    rows.give_back(each, self.key, rest, less)
                for pk, share in paid.items():
                    rows.add(pk, share, self.key, note or self.note)
                rows.delete(stored.amounts)
                self._store(CONFIRMED, outcome)
                stored = _Stored(CONFIRMED, outcome, [])
        self._became(stored.state, stored.outcome)
        if (stored.state, stored.outcome) != (CONFIRMED, outcome):
            otherwise = " in another way" if stored.state == CONFIRMED else ""
            raise self._ended(f"confirmed{otherwise}")
        for given in amount, to:
            named = given if isinstance(given, Mapping) else [given]
            show(counter, named, rows.values, rows.connection)

    @alters_data
    def cancel(self, *, note: str = "") -> None:
        """Give it all back. It is harmless to repeat, and after expiry."""
        note = clean_note(note)
        with locking(self._counter(), self.database, self.amounts) as rows:
            stored = self._lock(giving_back=True)
            state = CANCELLED if stored.state == HELD else stored.state
            for each in stored.amounts:
                rows.give_back(each, self.key, note or f"Reservation {self.pk} {state}")
            rows.delete(stored.amounts)
            if stored.state == HELD:
                self._store(CANCELLED)
        self._became(state, stored.outcome)
        if state == CONFIRMED:
            raise self._ended("cancelled")

    @alters_data
    def extend(self, ttl: Duration | None) -> None:
        """Set the deadline to ``ttl`` from now. With ``None``, it never expires."""
        life, using = clean_ttl(ttl), self.database
        connection = connections[using]
        with writing(using, "the reservations"):
            stored = self._lock()
            if stored.state == HELD:
                (now,) = run_raw(connection, f"SELECT {NOW[connection.vendor]}")
                expires = None if life is None else now + life
                Reservation.objects.using(using).filter(pk=self.pk).update(
                    expires=expires
                )
        self._became(stored.state, stored.outcome)
        if stored.state != HELD:
            raise self._ended("extended")
        self.expires = to_datetime(expires)

    @alters_data
    async def aconfirm(
        self,
        amount: AmountLike | Mapping[Any, AmountLike] | None = None,
        *,
        to: Any = None,
        note: str = "",
    ) -> None:
        await sync_to_async(self.confirm)(amount, to=to, note=note)

    @alters_data
    async def acancel(self, *, note: str = "") -> None:
        await sync_to_async(self.cancel)(note=note)

    @alters_data
    async def aextend(self, ttl: Duration | None) -> None:
        await sync_to_async(self.extend)(ttl)

    def _counter(self) -> CounterColumn:
        if counter := counter_named(self.counter):
            return counter
        raise LookupError(f"{self} is on {self.counter}, which no model has any more.")

    def _parse_part(
        self, amount: Any, reserved: dict[Any, Amount]
    ) -> dict[Any, Amount]:
        if not isinstance(amount, Mapping):
            if len(reserved) > 1:
                raise ValueError(f"{self} has several rows, so pass {{row: amount}}.")
            amount = dict.fromkeys(reserved, amount)
        kept = self._parse(amount)
        for pk, part in kept.items():
            if part > reserved.get(pk, 0):
                raise ValueError(
                    f"Cannot confirm {part} of row {pk}: {self} has"
                    f" {reserved.get(pk, 0)} of it."
                )
        if not kept:
            raise ValueError("There is nothing to confirm. Call cancel() instead.")
        return kept

    def _parse_receivers(self, to: Any, kept: dict[Any, Amount]) -> dict[Any, Amount]:
        if len(kept) > 1:
            raise ValueError(f"{self} has several rows, so it cannot be passed on.")
        confirmed = total(kept.values())
        paid = self._parse(to if isinstance(to, Mapping) else {to: confirmed})
        if (shared := total(paid.values())) != confirmed:
            raise ValueError(f"The shares add up to {shared}, and not to {confirmed}.")
        if paid.keys() & kept.keys():
            raise ValueError("Cannot transfer from a row to itself.")
        return paid

    def _parse(self, given: Mapping[Any, Any]) -> dict[Any, Amount]:
        """Read parts of the reserved amount. A part may be zero, as a fee can."""
        counter = self._counter()
        parts, currency = counter.parse_many(given, signed=True)
        if currency not in (None, self.currency):
            raise ValueError(f"{self} is not in {currency}.")
        if any(part < 0 for part in parts.values()):
            raise ValueError("An amount to confirm cannot be less than zero.")
        database_of(given, self.database)
        return {pk: part for pk, part in parts.items() if part}

    def _confirm_in_one_statement(self) -> bool:
        connection = connections[self.database]
        return (
            connection.vendor == "postgresql"
            and len(json.loads(self.reserved)) == 1
            and shortcuts.confirm(connection, self.pk, to_microseconds(self.expires))
        )

    def _lock(self, *, giving_back: bool = False) -> _Stored:
        """Lock the reservation and its amounts, and mark it if it has expired.

        Expired amounts are left for sales to take back, unless ``giving_back``.
        """
        connection, size = connections[self.database], len(json.loads(self.reserved))
        with connection.cursor() as cursor:
            cursor.execute(
                f"SELECT state, outcome, expires <= {statement_time(connection)} FROM"
                f" {self._meta.db_table} WHERE id = %s{lock_clause(connection)}",
                [self.pk],
            )
            if (row := cursor.fetchone()) is None:
                raise self.DoesNotExist("The reservation was rolled back, or deleted.")
        state, outcome, late = row
        amounts = []
        if (state == HELD and not late) or giving_back:
            amounts = ledger.lock_amounts(connection, self.pk, size)
        # An amount is missing if a sale took it back while we waited for the lock.
        if state == HELD and (late or len(amounts) < size):
            self._store(state := EXPIRED)
        return _Stored(state, outcome, amounts)

    def _store(self, state: str, outcome: str = "") -> None:
        with connections[self.database].cursor() as cursor:
            cursor.execute(
                f"UPDATE {self._meta.db_table} SET state = %s, outcome = %s"
                " WHERE id = %s",
                [state, outcome, self.pk],
            )

    def _became(self, state: str, outcome: str = "") -> None:
        restore_on_rollback(self, self.database, CHANGING)
        self.state, self.outcome = state, outcome

    def _ended(self, attempt: str) -> ReservationEnded:
        return ReservationEnded(
            f"{self} is already {self.state}, so it cannot be {attempt}.",
            pk=self.pk,
            key=self.key,
            state=self.state,
        )
