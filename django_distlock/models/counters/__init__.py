"""Stock and balances: their changes, reservations and journal.

Django loads this module at start-up, to register ``Reservation``. So it imports the
modules beside it, which do the work, only when they are used.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from datetime import datetime
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import models, router
from django.utils.translation import gettext_lazy as _

from django_distlock.models.amounts import Amount, AmountLike, from_database
from django_distlock.models.tables.counters import (
    ClockField,
    ExactTextField,
    in_microseconds,
    named_field,
)

if TYPE_CHECKING:
    from django_distlock.models.counters.column import CounterColumn
    from django_distlock.utils.clock import Duration

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R")

HELD = "held"
CONFIRMED = "confirmed"
CANCELLED = "cancelled"
EXPIRED = "expired"
#: The default of a ``ttl``, for which ``None`` means that there is no deadline.
UNCHANGED: Any = ...


def counters_of(model: type[models.Model]) -> dict[Any, CounterColumn]:
    """Return a model's counters by their fields, those that it inherits included."""
    return getattr(model._meta, "distlock_counters", {})


def counter_named(label: str) -> CounterColumn | None:
    """Return the counter that the app's tables call so, unless it is gone."""
    field = named_field(label)
    return field and counters_of(field.model).get(field)


def all_counters() -> list[CounterColumn]:
    return [
        counter
        for model in apps.get_models()
        for counter in counters_of(model).values()
        if counter.model is model
    ]


def counter_databases() -> list[str]:
    """Return the aliases of the databases that routers write any counter to."""
    return sorted({router.db_for_write(counter.model) for counter in all_counters()})


def alters_data(method: F) -> F:
    """Keep templates from calling a method."""
    method.alters_data = True  # type: ignore[attr-defined]
    return method


def async_twin(method: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    """Return the ``a``-prefixed form of a method. It calls a subclass's override."""

    @wraps(method)
    async def twin(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await sync_to_async(getattr(self, method.__name__))(*args, **kwargs)

    twin.__name__ = f"a{method.__name__}"
    return twin  # type: ignore[return-value]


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
        if len(databases := counter_databases()) == 1:
            return databases[0]
        return router.db_for_write(self.model)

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
        from django_distlock.models.counters import ledger

        databases = [self._db] if self._db else counter_databases()
        return sum(ledger.sweep(using) for using in databases)

    asweep = async_twin(sweep)

    def update(self, **kwargs: Any) -> int:
        """Keep the deadline's copies true, as when a test makes one expire."""
        from django_distlock.models.counters import reservations

        if "expires" not in kwargs:
            return super().update(**kwargs)
        kwargs["expires"] = in_microseconds(kwargs["expires"])
        with reservations.moving_deadlines(self, kwargs["expires"]):
            return super().update(**kwargs)

    def delete(self) -> tuple[int, dict[str, int]]:
        """Give back what has expired first. One that still holds is protected."""
        from django_distlock.models.counters import reservations

        return models.QuerySet.delete(reservations.ready_to_delete(self))

    delete.queryset_only = True  # type: ignore[attr-defined]


class Reservation(models.Model):
    """An amount that is off its rows until it is sold or given back."""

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
    ended: models.Field[Any, datetime | None] = ClockField(_("ended"), null=True)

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
        raise TypeError(
            "Change a reservation with change(), confirm(), cancel() or extend()."
        )

    def delete(self, using: Any = None, keep_parents: bool = False) -> Any:
        from django_distlock.models.counters import reservations

        using = using or self.database
        reservations.ready_to_delete(
            Reservation.objects.using(using).filter(pk=self.pk)
        )
        return super().delete(using, keep_parents)

    @property
    def database(self) -> str:
        return self._state.db or Reservation.objects.all().db

    @property
    def column(self) -> CounterColumn:
        if counter := counter_named(self.counter):
            return counter
        raise LookupError(f"{self} is on {self.counter}, which no model has any more.")

    @property
    def amounts(self) -> dict[Any, Amount]:
        """What was reserved, by the primary key of each row."""
        counter = self.column
        return {
            counter.pk.from_object_id(object_id): from_database(amount, counter.field)
            for object_id, amount in json.loads(self.reserved).items()
        }

    @alters_data
    def change(
        self,
        totals: AmountLike | Mapping[Any, AmountLike],
        *,
        where: models.Q | None = None,
        note: str = "",
        ttl: Duration | None = UNCHANGED,
    ) -> bool:
        """Set new totals, ``{row: n}``. Return False if it held just those already.

        Zero drops a row, and a new row may join. Rows that are not named stay.
        """
        from django_distlock.models.counters import reservations

        return reservations.change(self, totals, where, note, ttl)

    @alters_data
    def confirm(
        self,
        amount: AmountLike | Mapping[Any, AmountLike] | None = None,
        *,
        to: Any = None,
        note: str = "",
    ) -> bool:
        """Make it final, or raise ``ReservationEnded``. Return False for a repeat.

        With an ``amount`` (for a basket, ``{row: amount}``) the rest is given back.
        ``to`` is a row that receives what is confirmed, or ``{row: amount}``.
        """
        from django_distlock.models.counters import reservations

        return reservations.confirm(self, amount, to, note)

    @alters_data
    def cancel(self, *, note: str = "") -> bool:
        """Give it all back. Return False for a repeat, and after expiry."""
        from django_distlock.models.counters import reservations

        return reservations.cancel(self, note)

    @alters_data
    def extend(self, ttl: Duration | None) -> None:
        """Set the deadline to ``ttl`` from now. With ``None``, it never expires."""
        from django_distlock.models.counters import reservations

        reservations.extend(self, ttl)

    achange = async_twin(change)
    aconfirm = async_twin(confirm)
    acancel = async_twin(cancel)
    aextend = async_twin(extend)
