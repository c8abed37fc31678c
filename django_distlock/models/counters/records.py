"""Reads, locks and writes reservations and their shares, by id.

A share is what one reservation holds of one row: a ``ReservedAmount``. Every cart and
checkout runs these few statements, and the ORM would take three times as long to build
each as the server takes to run it, so they are written by hand.

Records are found by a plain read, and then locked by id. Through any other index, MySQL
would lock entries that others are waiting to delete, and under REPEATABLE READ also the
gaps into which they insert. Both end in deadlocks.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from django_distlock.compat.caches import fresh_reads
from django_distlock.models.amounts import Amount
from django_distlock.models.counters import EXPIRED, HELD, Reservation, counter_named
from django_distlock.models.counters.column import (
    CounterColumn,
    by_primary_key,
    lock_clause,
    reads_from_snapshot,
)
from django_distlock.models.tables import Clock
from django_distlock.models.tables.counters import ReservedAmount
from django_distlock.signals import reservation_ended
from django_distlock.utils import batches


class Share(NamedTuple):
    id: int
    reservation_id: int
    counter: str
    object_id: str
    #: As the driver gives it.
    amount: Any


SHARE_COLUMNS = ", ".join(Share._fields)


class Computed(str):
    """SQL that stands where a value could, and so is not sent as a parameter."""


def spell(values: Collection[Any]) -> tuple[list[str], list[Any]]:
    """Return the SQL of each value, and the parameters of them all."""
    texts = [value if isinstance(value, Computed) else "%s" for value in values]
    return texts, [value for value in values if not isinstance(value, Computed)]


def marks(values: Sequence[Any]) -> str:
    return ", ".join(["%s"] * len(values))


def into(
    connection: BaseDatabaseWrapper, table: type[Model], columns: Iterable[str]
) -> str:
    names = ", ".join(map(connection.ops.quote_name, columns))
    return f"INTO {table._meta.db_table} ({names})"


def run(connection: BaseDatabaseWrapper, sql: str, params: Sequence[Any]) -> list[Any]:
    """Run a statement, and return its rows if it has any."""
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall()) if cursor.description else []


def now(connection: BaseDatabaseWrapper) -> int:
    return int(run(connection, f"SELECT {Clock.sql(connection)}", [])[0][0])


def select(
    connection: BaseDatabaseWrapper,
    table: type[Model],
    columns: str,
    ids: Sequence[Any],
    ending: str = "",
) -> list[Any]:
    rows = []
    for batch in batches(ids):
        source = f"{by_primary_key(connection, table)} WHERE id IN ({marks(batch)})"
        rows += run(connection, f"SELECT {columns} FROM {source}{ending}", batch)
    return rows


def insert(
    connection: BaseDatabaseWrapper, table: type[Model], rows: Sequence[dict[str, Any]]
) -> None:
    for batch in batches(rows):
        columns = list(batch[0])
        values = ", ".join([f"({marks(columns)})"] * len(batch))
        params = [value for row in batch for value in row.values()]
        target = into(connection, table, columns)
        run(connection, f"INSERT {target} VALUES {values}", params)


def update(
    connection: BaseDatabaseWrapper,
    table: type[Model],
    ids: Sequence[int],
    **values: Any,
) -> None:
    texts, params = spell(values.values())
    changes = ", ".join(map("{} = {}".format, values, texts))
    sql = f"UPDATE {by_primary_key(connection, table)} SET {changes}"
    for batch in batches(ids):
        run(connection, f"{sql} WHERE id IN ({marks(batch)})", [*params, *batch])


def share_columns(
    counter: CounterColumn, pk: Any, amount: Amount, reservation: Any, expires: Any
) -> dict[str, Any]:
    return {
        "counter": counter.label,
        "object_id": counter.pk.to_object_id(pk),
        "amount": amount,
        "reservation_id": reservation,
        "expires": expires,
    }


def insert_shares(
    counter: CounterColumn,
    connection: BaseDatabaseWrapper,
    amounts: Mapping[Any, Amount],
    reservation: int,
    expires: int | None,
) -> None:
    rows = [
        share_columns(counter, pk, amount, reservation, expires)
        for pk, amount in amounts.items()
    ]
    insert(connection, ReservedAmount, rows)


def resize_shares(
    connection: BaseDatabaseWrapper, amounts: Mapping[int, Amount]
) -> None:
    table = by_primary_key(connection, ReservedAmount)
    for ids in batches(list(amounts)):
        cases = " WHEN %s THEN %s" * len(ids)
        pairs = [param for pk in ids for param in (pk, amounts[pk])]
        sql = f"UPDATE {table} SET amount = CASE id{cases} END"
        run(connection, f"{sql} WHERE id IN ({marks(ids)})", [*pairs, *ids])


def _if_overdue(connection: BaseDatabaseWrapper) -> str:
    """Return SQL to lock the records that are overdue, and that nobody has locked."""
    ending = f" AND expires <= {Clock.sql(connection)}{lock_clause(connection)}"
    if connection.features.has_select_for_update_skip_locked:
        ending += " SKIP LOCKED"
    return ending


def lock_expired_shares(
    connection: BaseDatabaseWrapper, ids: Sequence[int]
) -> list[Share]:
    ending = _if_overdue(connection)
    rows = select(connection, ReservedAmount, SHARE_COLUMNS, ids, ending)
    return list(map(Share._make, rows))


def mark_expired(connection: BaseDatabaseWrapper, ids: Sequence[int]) -> int:
    """End those of some reservations that are overdue, and return how many."""
    # The state is tested here, or PostgreSQL might walk the index of all that are held.
    late = select(connection, Reservation, "id, state", ids, _if_overdue(connection))
    ending = [pk for pk, state in late if state == HELD]
    update(connection, Reservation, ending, state=EXPIRED, ended=Computed("expires"))
    announce_ended(connection.alias, ending)
    return len(ending)


def delete_shares(connection: BaseDatabaseWrapper, shares: Sequence[Share]) -> None:
    for ids in batches([share.id for share in shares]):
        sql = f"DELETE FROM {ReservedAmount._meta.db_table} WHERE id IN ({marks(ids)})"
        if connection.vendor == "mysql":  # A DELETE takes no hint, so this is one.
            sql += f" ORDER BY id LIMIT {len(ids)}"
        run(connection, sql, ids)


#: Why a reservation is locked, which decides what is needed of its shares. To "edit"
#: is to touch only the shares of rows that are locked, which nobody can take back. Only
#: to "give back" are the shares of one that has ended wanted too.
Purpose = Literal["edit", "extend", "confirm", "give back"]


class LockedReservation:
    """A locked reservation, and its shares. If it is overdue, it is marked expired."""

    def __init__(
        self, connection: BaseDatabaseWrapper, pk: int, purpose: Purpose
    ) -> None:
        self.connection = connection
        self.pk = pk
        key = connection.ops.quote_name("key")
        columns = f"{key}, state, reserved, outcome, expires, ended"
        columns += f", {Clock.sql(connection)}"
        rows = select(connection, Reservation, columns, [pk], lock_clause(connection))
        if not rows:
            raise Reservation.DoesNotExist(
                "The reservation was rolled back, or deleted."
            )
        self.state: str
        self.reserved: str
        self.key, self.state, self.reserved, self.outcome, *times = rows[0]
        self.expires, self.ended, self.now = times
        late = self.expires is not None and self.expires <= self.now
        self.shares: list[Share] = []
        if self.state == HELD and not late:
            expected = len(json.loads(self.reserved))
            self.shares = self._shares(purpose, expected)
            # A share is missing if a sale took it back while we waited for the lock.
            late = len(self.shares) < expected
        elif purpose == "give back":
            self.shares = self._shares(purpose, expected=0)
        if self.state == HELD and late:
            self.end(EXPIRED)

    def _shares(self, purpose: Purpose, expected: int) -> list[Share]:
        connection = self.connection
        lock = lock_clause(connection)
        own = f"FROM {ReservedAmount._meta.db_table} WHERE reservation_id = %s"
        if purpose == "edit" and not reads_from_snapshot(connection):
            lock = ""
        elif connection.vendor == "mysql":
            ids = [pk for (pk,) in run(connection, f"SELECT id {own}", [self.pk])]
            rows = select(connection, ReservedAmount, SHARE_COLUMNS, ids, lock)
            if len(rows) >= expected or not reads_from_snapshot(connection):
                return list(map(Share._make, rows))
        rows = run(connection, f"SELECT {SHARE_COLUMNS} {own}{lock}", [self.pk])
        return list(map(Share._make, rows))

    def columns(self) -> dict[str, Any]:
        names = "state", "reserved", "outcome", "expires", "ended"
        return {name: getattr(self, name) for name in names}

    def store(self, **values: Any) -> None:
        update(self.connection, Reservation, [self.pk], **values)
        for name, value in values.items():
            setattr(self, name, value)

    def extend(self, life: int | None) -> None:
        expires = None if life is None else self.now + life
        self.store(expires=expires)
        ids = [share.id for share in self.shares]
        update(self.connection, ReservedAmount, ids, expires=expires)

    def end(self, state: str, outcome: str = "") -> None:
        ended = self.now
        if state == EXPIRED and self.expires is not None:
            ended = min(self.expires, self.now)
        self.store(state=state, outcome=outcome, ended=ended)
        announce_ended(self.connection.alias, [self.pk])


def announce_ended(using: str, pks: Sequence[int]) -> None:
    """Send ``reservation_ended`` once the ends of these are committed."""
    if pks and reservation_ended.receivers:
        with fresh_reads():
            ended = list(Reservation.objects.using(using).filter(pk__in=pks))
        after_commit(using, partial(_send_ended, ended))


def _send_ended(reservations: list[Reservation]) -> None:
    for reservation in reservations:
        if counter := counter_named(reservation.counter):
            # A receiver's error is logged. Raised, it would pass for a failed call.
            reservation_ended.send_robust(counter.model, reservation=reservation)


def after_commit(using: str, callback: Callable[[], None]) -> None:
    # Where transactions are managed by hand, on_commit() needs an atomic block.
    manual = not connections[using].get_autocommit()
    with transaction.atomic(using, savepoint=False) if manual else nullcontext():
        transaction.on_commit(callback, using)
