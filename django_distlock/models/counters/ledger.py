"""``LockedRows``: some rows of one counter, locked and changed in a transaction.

Whatever adds to several rows, or ends a reservation, goes through it. They cannot
deadlock with each other, because all of them take locks in this order:

1. the counter's rows, by primary key;
2. the change's key, or the reservation that is being ended;
3. that reservation's reserved amounts.

Taking back what has expired is the exception, and so it never waits: it passes over
whatever someone else has locked. That can only be a confirmation or an extension that
began in time, since everyone else who wants a row's amounts must first lock the row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from django.apps import AppConfig, apps
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet, Sum
from django.db.models.signals import post_migrate
from django.dispatch import receiver

from django_distlock.db.transactions import writing
from django_distlock.models.amounts import Amount, add, from_database, subtract
from django_distlock.models.counters import journal
from django_distlock.models.counters.column import (
    SQL,
    STATEMENT_TIME,
    CounterColumn,
    all_counters,
    counter_named,
    lock_clause,
    overdue,
)
from django_distlock.models.counters.journal import Movement
from django_distlock.models.tables.counters import (
    JournalEntry,
    ReservedAmount,
    UsedKey,
    has_reservations,
)
from django_distlock.utils import batches, logger

HELD, CONFIRMED, CANCELLED, EXPIRED = "held", "confirmed", "cancelled", "expired"
#: The most rows that an error message names.
MAX_NAMED = 5
#: How many expired amounts a change takes back at first, and then at each step.
FIRST_BATCH, BATCH = 50, 1000


@cache
def reservation_model() -> Any:
    """Return ``Reservation``, whose methods need this module."""
    return apps.get_model("django_distlock", "Reservation")


@receiver(post_migrate)
def _create_missing_tables(app_config: AppConfig, using: str, **kwargs: Any) -> None:
    """Give the tables to a database that gets its first counter after our migration."""
    if app_config.label != "django_distlock" or has_reservations(using):
        return
    try:
        kwargs["apps"].get_model("django_distlock", "Reservation")
    except LookupError:  # That migration is yet to run.
        return
    if any(router.allow_migrate_model(using, each.model) for each in all_counters()):
        with connections[using].schema_editor() as editor:
            for model in UsedKey, JournalEntry, reservation_model(), ReservedAmount:
                editor.create_model(model)


def locked(rows: QuerySet[Any], *, wait: bool = True) -> QuerySet[Any]:
    """Lock rows. Without ``wait``, leave out those that someone else has locked."""
    features = connections[rows.db].features
    return rows.select_for_update(
        skip_locked=not wait and features.has_select_for_update_skip_locked,
        no_key=features.has_select_for_no_key_update,
    )


def mark_expired(reservations: QuerySet[Any]) -> int:
    """End those of some reservations that are overdue, and that nobody has locked."""
    # The state is tested here, to keep the database off its index. PostgreSQL might
    # walk all that are held, and on MySQL a lock taken through it can deadlock.
    late = locked(reservations.filter(expires__lte=STATEMENT_TIME), wait=False)
    ending = [pk for pk, state in late.values_list("pk", "state") if state == HELD]
    return reservations.filter(pk__in=ending).update(state=EXPIRED)


def lock_amounts(
    connection: BaseDatabaseWrapper, reservation: int, size: int
) -> list[ReservedAmount]:
    """Lock what is left of a reservation that was made with ``size`` amounts."""
    source = f"FROM {ReservedAmount._meta.db_table} WHERE"
    chosen, params = "reservation_id = %s", [reservation]
    with connection.cursor() as cursor:
        if connection.vendor == "mysql":
            # It would wait with this index's entries locked, and deadlock with a sale
            # that is deleting them. So lock by id, if the snapshot shows them all.
            cursor.execute(f"SELECT id {source} {chosen}", params)
            if len(ids := [pk for (pk,) in cursor.fetchall()]) == size:
                chosen, params = f"id IN ({', '.join(['%s'] * size)})", ids
        cursor.execute(
            f"SELECT id, reservation_id, counter, object_id, amount {source} {chosen}"
            f"{lock_clause(connection)}",
            params,
        )
        return [ReservedAmount(*values) for values in cursor.fetchall()]


@contextmanager
def locking(
    counter: CounterColumn,
    using: str,
    pks: Collection[Any],
    question: SQL | None = None,
) -> Iterator[LockedRows]:
    """Lock some rows. Store what was added to them, unless the block raises."""
    with writing(using, counter.model._meta.label):
        rows = LockedRows(counter, using, pks, question)
        yield rows
        rows.save()


class LockedRows:
    """Collects what is added to some locked rows, to store it in one statement."""

    def __init__(
        self,
        counter: CounterColumn,
        using: str,
        pks: Collection[Any],
        question: SQL | None,
    ) -> None:
        self.counter, self.using = counter, using
        self.connection = connections[using]
        #: The rows that exist, as they were when they were locked.
        self.found = counter.read(self.connection, pks, question, lock=True)
        self.values = {pk: row.value for pk, row in self.found.items()}
        self.movements: list[Movement] = []

    def require(self, pks: Iterable[Any], model: Any) -> None:
        if missing := [pk for pk in pks if pk not in self.found]:
            label = model._meta.label
            raise model.DoesNotExist(f"There is no {label} {missing[:MAX_NAMED]}.")

    def require_one_currency(self, pks: Iterable[Any], currency: str | None) -> None:
        """Refuse rows that hold another currency than this, or than each other."""
        for pk in pks:
            held = self.found[pk].currency
            if held != (currency := currency or held):
                raise ValueError(
                    f"{self.counter.model._meta.label} {pk} holds {held}, and cannot"
                    f" take part in a change in {currency}."
                )

    def add(self, pk: Any, amount: Amount, key: str | None, note: str) -> None:
        if amount:
            self.values[pk] = add(self.values[pk], amount)
            self.movements.append(Movement(pk, amount, self.values[pk], key, note))

    def free(self, pk: Any) -> Amount:
        """Return how much can be taken from a row that has a floor."""
        return subtract(self.values[pk], self.found[pk].floor or 0)

    def save(self) -> None:
        counter = self.counter
        changed = {movement.pk: movement.value for movement in self.movements}
        largest = counter.sql(self.connection).largest
        for pk, value in changed.items():
            if value > largest or add(value, largest) < 0:
                raise ValueError(
                    f"The {counter.field.name} of {counter.model._meta.label} {pk}"
                    f" cannot pass {'-' if value < 0 else ''}{largest}."
                )
        counter.store(self.connection, changed)
        journal.write_entries(counter, self.connection, self.movements)
        journal.announce(counter, self.using, self.movements)

    def overdue(self, pks: Iterable[Any]) -> QuerySet[ReservedAmount]:
        names = list(map(self.counter.pk.to_object_id, pks))
        expired = overdue(self.using)
        return expired.filter(counter=self.counter.label, object_id__in=names)

    def any_overdue(self, pks: Sequence[Any]) -> bool:
        return has_reservations(self.using) and any(
            self.overdue(batch).exists() for batch in batches(pks)
        )

    def make_room(self, pk: Any, wanted: Amount) -> Amount:
        """Take back what has expired until a row has enough. Return what it has.

        It takes little more than it needs, so that a backlog does not stall a sale.
        """
        expired = self.overdue([pk])
        next_ones = locked(expired.order_by("expires"), wait=False)
        self.take_back(taken := list(next_ones[:FIRST_BATCH]))
        if self.free(pk) < wanted and len(taken) == FIRST_BATCH:
            rest = expired.aggregate(total=Sum("amount"))["total"]
            at_most = add(self.free(pk), from_database(rest, self.counter.field))
            if at_most < wanted:  # The refusal would only roll the work back.
                return at_most
            while self.free(pk) < wanted and (taken := list(next_ones[:BATCH])):
                self.take_back(taken)
        return self.free(pk)

    def take_back(self, expired: Sequence[ReservedAmount]) -> int:
        """Return locked, expired amounts to their rows, and end their reservations.

        Return how many reservations that has ended.
        """
        if not expired:
            return 0
        pks = {each.reservation_id for each in expired}
        theirs = reservation_model().objects.using(self.using).filter(pk__in=pks)
        keys = dict(theirs.values_list("pk", "key")) if self.counter.journal else {}
        for each in expired:
            note = f"Reservation {each.reservation_id} expired"
            self.give_back(each, keys.get(each.reservation_id), note)
        self.delete(expired)
        return mark_expired(theirs)

    def give_back(
        self, reserved: ReservedAmount, key: str | None, note: str, less: Amount = 0
    ) -> None:
        """Add a reserved amount to its row, unless that has been deleted."""
        pk = self.counter.pk.from_object_id(reserved.object_id)
        if pk in self.found and reserved.counter == self.counter.label:
            amount = from_database(reserved.amount, self.counter.field)
            self.add(pk, subtract(amount, less), key, note)

    def delete(self, reserved: Sequence[ReservedAmount]) -> None:
        # By hand and by key: under REPEATABLE READ the ORM might first look for them
        # in an old snapshot, and MySQL would lock the gaps of any other index.
        with self.connection.cursor() as cursor:
            for batch in batches([each.pk for each in reserved]):
                cursor.execute(
                    f"DELETE FROM {ReservedAmount._meta.db_table}"
                    f" WHERE id IN ({', '.join(['%s'] * len(batch))})",
                    batch,
                )


def sweep(using: str) -> int:
    """Give back all that has expired in one database. Return how many that ended."""
    if not has_reservations(using):
        return 0
    ended, after = 0, 0
    expired = overdue(using).order_by("pk")
    while batch := list(expired.filter(pk__gt=after)[:BATCH]):
        after, by_counter = batch[-1].pk, defaultdict(list)
        for reserved in batch:
            by_counter[reserved.counter.removesuffix(journal.DELETED)].append(reserved)
        for label, amounts in by_counter.items():
            if counter := counter_named(label):
                ended += _sweep_amounts(counter, using, amounts)
    # A sale does not wait to mark a reservation that someone else has locked.
    reservations = reservation_model().objects.using(using)
    late = reservations.filter(state=HELD, expires__lte=STATEMENT_TIME)
    for pks in batches(list(late.values_list("pk", flat=True))):
        with writing(using, "the reservations"):
            ended += mark_expired(reservations.filter(pk__in=pks))
    return ended


def _sweep_amounts(
    counter: CounterColumn, using: str, amounts: list[ReservedAmount]
) -> int:
    pks = {counter.pk.from_object_id(each.object_id) for each in amounts}
    expired = overdue(using).filter(pk__in=[each.pk for each in amounts])
    try:
        with locking(counter, using, pks) as rows:
            return rows.take_back(list(locked(expired, wait=False)))
    except ValueError as error:  # A row is too full, which must not hold up the rest.
        if len(amounts) > 1:
            return sum(_sweep_amounts(counter, using, [each]) for each in amounts)
        logger.warning("An expired reservation cannot be given back. %s", error)
        return 0
