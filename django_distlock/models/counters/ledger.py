"""``LockedRows``: some rows of one counter, locked and changed in a transaction.

Whatever adds to several rows, or ends a reservation, goes through it. They cannot
deadlock with each other, because all of them take locks in this order:

1. the counter's rows, by primary key;
2. the change's key, or the reservations that it changes or ends, by id;
3. each of those reservations' shares.

Taking back what has expired is the exception, and so it never waits: it passes over
whatever someone else has locked. That can only be a call on the reservation that began
in time, since everyone else who wants a row's shares must first lock the row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet, Sum

from django_distlock.compat.caches import fresh_reads
from django_distlock.db.transactions import writing
from django_distlock.models.amounts import Amount, add, from_database, subtract
from django_distlock.models.counters import (
    HELD,
    Reservation,
    counter_named,
    journal,
    records,
)
from django_distlock.models.counters.column import (
    STATEMENT_TIME,
    CounterColumn,
    overdue,
)
from django_distlock.models.counters.journal import Cause, Movement
from django_distlock.models.counters.records import LockedReservation, Purpose, Share
from django_distlock.models.tables.counters import (
    DELETED,
    ReservedAmount,
    has_reservations,
)
from django_distlock.utils import batches, logger

#: The most rows that an error message names.
MAX_NAMED = 5
#: How many expired shares a change takes back at first, and then at each step.
FIRST_BATCH = 50
BATCH = 1000


def no_such_rows(model: Any, pks: list[Any]) -> Any:
    return model.DoesNotExist(f"There is no {model._meta.label} {pks[:MAX_NAMED]}.")


def lock_before_reading(connection: BaseDatabaseWrapper) -> None:
    """Take SQLite's write lock, which a transaction cannot wait for after a read."""
    if connection.vendor == "sqlite" and not connection.get_autocommit():
        with writing(connection.alias, "the database"):
            pass  # The caller's transaction keeps it.


@contextmanager
def locking(
    counter: CounterColumn, using: str, pks: Collection[Any]
) -> Iterator[LockedRows]:
    """Lock some rows. Store what was added to them, unless the block raises."""
    nested = not connections[using].get_autocommit()
    with writing(using, counter.model._meta.label), fresh_reads():
        rows = LockedRows(counter, using, pks, nested)
        yield rows
        rows.save()


class LockedRows:
    """Collects what is added to some locked rows, to store it in one statement."""

    def __init__(
        self, counter: CounterColumn, using: str, pks: Collection[Any], nested: bool
    ) -> None:
        self.in_callers_transaction = nested
        self.counter = counter
        self.using = using
        self.connection = connections[using]
        #: The keys that were asked for, whether or not their rows exist.
        self.asked = set(pks)
        #: The rows that exist, as they were when they were locked.
        self.found = counter.read(self.connection, pks, lock=True)
        self.values = {pk: row.value for pk, row in self.found.items()}
        self.movements: list[Movement] = []
        #: The ids of the reservations that have been locked.
        self.reservations: list[int] = []

    @cached_property
    def now(self) -> int:
        """The clock, read after the wait for the rows."""
        return records.now(self.connection)

    def lock_reservation(self, pk: int, purpose: Purpose) -> LockedReservation:
        stored = LockedReservation(self.connection, pk, purpose)
        self.now = stored.now
        self.reservations.append(pk)
        return stored

    def require(self, pks: Iterable[Any], model: Any) -> None:
        if missing := [pk for pk in pks if pk not in self.found]:
            raise no_such_rows(model, missing)

    def require_one_currency(self, pks: Iterable[Any], currency: str | None) -> None:
        """Refuse rows that hold another currency than this, or than each other."""
        for pk in pks:
            held = self.found[pk].currency
            currency = currency or held
            if held != currency:
                raise ValueError(
                    f"{self.counter.model._meta.label} {pk} holds {held}, and cannot"
                    f" take part in a change in {currency}."
                )

    def add(self, pk: Any, amount: Amount, cause: Cause) -> None:
        if amount:
            self.values[pk] = add(self.values[pk], amount)
            self.movements.append(Movement(pk, amount, self.values[pk], cause))

    def note(self, pk: Any, value: Amount, cause: Cause) -> None:
        """Keep a caller's note for a row that does not change."""
        self.movements.append(Movement(pk, 0, value, cause))

    def free(self, pk: Any) -> Amount:
        """Return how much can be taken from a row that has a floor."""
        return subtract(self.values[pk], self.found[pk].floor or 0)

    def save(self) -> None:
        if not self.movements:
            return
        counter = self.counter
        moved = [movement for movement in self.movements if movement.amount]
        changed = {movement.pk: movement.value for movement in moved}
        largest = counter.sql(self.connection).largest
        for pk, value in changed.items():
            if value > largest or add(value, largest) < 0:
                raise ValueError(
                    f"The {counter.field.name} of {counter.model._meta.label} {pk}"
                    f" cannot pass {'-' if value < 0 else ''}{largest}."
                )
        counter.store(self.connection, changed)
        if counter.journal:
            journal.write_entries(counter, self.connection, self.movements, self.now)
        journal.announce(counter, self.using, moved)
        self.movements = []

    def pk_of(self, share: Share) -> Any:
        return self.counter.pk.from_object_id(share.object_id)

    def amount_of(self, share: Share) -> Amount:
        return from_database(share.amount, self.counter.field)

    def owns(self, share: Share) -> bool:
        """Return whether a share is of one of these rows, and not of a deleted one."""
        return share.counter == self.counter.label and self.pk_of(share) in self.found

    def release(
        self, stored: LockedReservation, note: str, less: Mapping[Any, Amount] = {}
    ) -> None:
        """Give back an ending reservation's shares, ``less`` what was sold."""
        cause = Cause("release", stored.key, note, stored.pk)
        settled = []
        for share in stored.shares:
            pk = self.pk_of(share)
            rest = subtract(self.amount_of(share), less.get(pk, 0))
            if rest and pk not in self.asked:
                # This row has only just joined, and locking it now could deadlock.
                # As an expired share, the rest is free for whoever wants it.
                records.update(
                    self.connection, ReservedAmount, [share.id], amount=rest, expires=0
                )
                continue
            if self.owns(share):
                self.add(pk, rest, cause)
            settled.append(share)
        records.delete_shares(self.connection, settled)

    def make_room(self, pk: Any, wanted: Amount) -> Amount:
        """Take back what has expired until a row has enough. Return what it has.

        It takes little more than it needs, so that a backlog does not stall a sale.
        """
        (expired,) = self._expired([pk])
        ids = expired.order_by("expires").values_list("pk", flat=True)
        first = list(ids[:FIRST_BATCH])
        self.take_back(first)
        if self.free(pk) >= wanted or len(first) < FIRST_BATCH:
            return self.free(pk)
        rest = expired.aggregate(total=Sum("amount"))["total"]
        at_most = add(self.free(pk), from_database(rest, self.counter.field))
        if at_most < wanted:  # The refusal would only roll the work back.
            return at_most
        for batch in batches(list(ids), BATCH):
            self.take_back(batch)
            if self.free(pk) >= wanted:
                break
        return self.free(pk)

    def _expired(self, pks: Iterable[Any]) -> list[QuerySet[ReservedAmount]]:
        if not has_reservations(self.using):
            return []
        # One that was in time when it was locked stays so, though the clock runs on.
        expired = overdue(self.using).exclude(reservation__in=self.reservations)
        return self.counter.records(expired, pks)

    def any_expired(self, pks: Iterable[Any]) -> bool:
        return any(expired.exists() for expired in self._expired(pks))

    def take_back_all(self, pks: Iterable[Any]) -> None:
        for expired in self._expired(pks):
            for ids in batches(list(expired.values_list("pk", flat=True)), BATCH):
                self.take_back(ids)

    def take_back(self, ids: Sequence[int]) -> int:
        """Return expired shares to their rows. Return how many reservations ended."""
        shares = records.lock_expired_shares(self.connection, ids)
        pks = list({share.reservation_id for share in shares})
        keys = {}
        if self.counter.journal and pks:
            theirs = Reservation.objects.using(self.using).filter(pk__in=pks)
            keys = dict(theirs.values_list("pk", "key"))
        for share in filter(self.owns, shares):
            owner = share.reservation_id
            note = f"Reservation {owner} expired"
            cause = Cause("release", keys.get(owner), note, owner)
            self.add(self.pk_of(share), self.amount_of(share), cause)
        records.delete_shares(self.connection, shares)
        return records.mark_expired(self.connection, pks)


def take_back_expired(counter: CounterColumn, using: str, pks: set[Any]) -> None:
    """Call it before a write that may raise these rows' floors."""
    if pks and has_reservations(using):
        for expired in counter.records(overdue(using), pks):
            give_back(expired)


@fresh_reads()
def sweep(using: str) -> int:
    """Give back all that has expired in one database. Return how many that ended."""
    if not has_reservations(using):
        return 0
    ended = give_back(overdue(using))
    # A sale does not wait to mark a reservation that someone else has locked.
    held = Reservation.objects.using(using).filter(state=HELD)
    late = held.filter(expires__lte=STATEMENT_TIME).values_list("pk", flat=True)
    for pks in batches(list(late)):
        with writing(using, "the reservations"):
            ended += records.mark_expired(connections[using], pks)
    return ended


@fresh_reads()
def give_back(expired: QuerySet[ReservedAmount]) -> int:
    """Return expired shares of any counters. Return how many reservations ended."""
    shares = expired.order_by("pk").values_list("pk", "counter", "object_id")
    ended = 0
    batch = list(shares[:BATCH])
    while batch:
        by_counter = defaultdict(list)
        for pk, label, object_id in batch:
            by_counter[label.removesuffix(DELETED)].append((pk, object_id))
        for label, found in by_counter.items():
            if counter := counter_named(label):
                ended += _give_back_batch(counter, expired.db, found)
        batch = list(shares.filter(pk__gt=batch[-1][0])[:BATCH])
    return ended


def _give_back_batch(
    counter: CounterColumn, using: str, shares: list[tuple[int, str]]
) -> int:
    pks = {counter.pk.from_object_id(object_id) for _id, object_id in shares}
    try:
        with locking(counter, using, pks) as rows:
            return rows.take_back([pk for pk, _object_id in shares])
    except ValueError as error:  # A row is too full, which must not hold up the rest.
        if len(shares) > 1:
            return sum(_give_back_batch(counter, using, [each]) for each in shares)
        logger.warning("An expired reservation cannot be given back. %s", error)
        return 0
