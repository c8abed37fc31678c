"""What the methods of ``Reservation`` do. ``writes.py`` makes reservations.

Whoever would change or end one locks it first, and goes by what is stored, since the
caller's instance may be out of date. ``ledger.py`` has the order of all locks.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import QuerySet

from django_distlock.compat.caches import fresh_reads
from django_distlock.db.transactions import writing
from django_distlock.models.amounts import Amount, plainly, subtract, total
from django_distlock.models.counters import (
    CANCELLED,
    CONFIRMED,
    HELD,
    UNCHANGED,
    Reservation,
    ledger,
    shortcuts,
    writes,
)
from django_distlock.models.counters.changes import (
    Change,
    already_ended,
    clean_note,
    clean_ttl,
    clean_where,
    remember,
    to_json,
)
from django_distlock.models.counters.column import database_of, overdue
from django_distlock.models.counters.journal import Cause
from django_distlock.models.counters.ledger import LockedRows, locking
from django_distlock.models.counters.records import (
    LockedReservation,
    Purpose,
    delete_shares,
    insert_shares,
    resize_shares,
    select,
)
from django_distlock.models.tables.counters import ReservedAmount
from django_distlock.utils import batches


def change(
    reservation: Reservation, given: Any, where: Any, note: object, ttl: Any
) -> bool:
    counter = reservation.column
    totals = _parse(reservation, given)
    edit = Change(
        counter,
        counter.model,
        connections[reservation.database],
        "reserve",
        amounts={},
        currency=reservation.currency,
        where=clean_where(where),
        note=clean_note(note),
    )
    purpose: Purpose = "edit"
    if ttl is not UNCHANGED:
        edit.ttl = clean_ttl(ttl)
        purpose = "extend"
    with locking(counter, edit.using, totals) as rows:
        stored = rows.lock_reservation(reservation.pk, purpose)
        before = stored.reserved
        if stored.state == HELD:
            if purpose == "extend":
                stored.extend(edit.ttl)
            _set_totals(edit, totals, rows, stored)
    remember(reservation, stored.columns())
    if stored.state != HELD:
        raise already_ended(reservation, "changed")
    writes.show(counter, _rows_in(given), rows.values, edit.connection)
    return stored.reserved != before


def _set_totals(
    edit: Change, totals: dict[Any, Amount], rows: LockedRows, stored: LockedReservation
) -> None:
    counter = edit.counter
    by_object_id = {share.object_id: share for share in stored.shares}
    reserved = json.loads(stored.reserved)
    differences: dict[Any, Amount] = {}
    joining = {}
    resized = {}
    dropped = []
    for pk, wanted in totals.items():
        object_id = counter.pk.to_object_id(pk)
        share = by_object_id.get(object_id)
        held = rows.amount_of(share) if share else 0
        if wanted == held:
            continue
        if share is None or rows.owns(share):
            differences[pk] = subtract(held, wanted)
        elif wanted > held:  # Its row was deleted, so it can only get less.
            raise ledger.no_such_rows(counter.model, [pk])
        reserved[object_id] = plainly(wanted)
        if share is None:
            joining[pk] = wanted
        elif wanted:
            resized[share.id] = wanted
        else:
            dropped.append(share)
            del reserved[object_id]
    if not (joining or resized or dropped):
        return

    edit.amounts = differences
    writes.check(edit, rows)
    for pk, difference in differences.items():
        kind = "release" if difference > 0 else "reserve"
        rows.add(pk, difference, Cause(kind, stored.key, edit.note, stored.pk))
    insert_shares(counter, edit.connection, joining, stored.pk, stored.expires)
    resize_shares(edit.connection, resized)
    delete_shares(edit.connection, dropped)
    stored.store(reserved=json.dumps(reserved, sort_keys=True))


class _Confirmation(NamedTuple):
    """What the arguments of ``confirm()`` mean, given what is reserved."""

    kept: dict[Any, Amount]
    #: What each receiver gets.
    paid: dict[Any, Amount]
    #: The rows whose counters change.
    changing: list[Any]
    #: For the column of that name, by which a repeat is known.
    outcome: str


def confirm(reservation: Reservation, amount: Any, to: Any, note: object) -> bool:
    note = clean_note(note)
    counter = reservation.column
    connection = connections[reservation.database]
    if amount is not None or to is not None:
        _read_amounts_again(reservation)
    elif not (note and counter.journal) and shortcuts.confirm(connection, reservation):
        return True
    changing = _read_confirmation(reservation, amount, to).changing
    with locking(counter, connection.alias, changing) as rows:
        stored = rows.lock_reservation(reservation.pk, "confirm")
        remember(reservation, {"reserved": stored.reserved})
        plan = _read_confirmation(reservation, amount, to)
        confirming = stored.state == HELD
        if confirming:
            _sell(reservation, plan, note, rows, stored)
    remember(reservation, stored.columns())
    if stored.state != CONFIRMED:
        raise already_ended(reservation, "confirmed")
    if stored.outcome != plan.outcome:
        raise already_ended(reservation, "confirmed in another way")
    writes.show(counter, [*_rows_in(amount), *_rows_in(to)], rows.values, connection)
    return confirming


def _sell(
    reservation: Reservation,
    plan: _Confirmation,
    note: str,
    rows: LockedRows,
    stored: LockedReservation,
) -> None:
    if not plan.kept:
        raise ValueError("There is nothing to confirm. Call cancel() instead.")
    rows.require(plan.paid, rows.counter.model)
    rows.require_one_currency(plan.paid, reservation.currency)
    sale = Cause("confirm", stored.key, note or reservation.note, stored.pk)
    for pk, amount in plan.paid.items():
        rows.add(pk, amount, sale)
    if note and rows.counter.journal:
        untouched = plan.kept.keys() - plan.changing
        for pk, row in rows.counter.read(rows.connection, untouched).items():
            rows.note(pk, row.value, sale)
    why = note or f"{reservation} confirmed in part"
    rows.release(stored, why, less=plan.kept)
    stored.end(CONFIRMED, plan.outcome)


def _read_confirmation(reservation: Reservation, amount: Any, to: Any) -> _Confirmation:
    reserved = reservation.amounts
    kept = reserved
    if amount is not None:
        kept = _without_zeros(_parse(reservation, amount))
    for pk, part in kept.items():
        if part > reserved.get(pk, 0):
            raise ValueError(
                f"Cannot confirm {part} of row {pk}: {reservation} has"
                f" {reserved.get(pk, 0)} of it."
            )
    paid = {} if to is None else _parse_receivers(reservation, to, kept)
    changing = [pk for pk in reserved if kept.get(pk) != reserved[pk]] + list(paid)
    outcome = ""
    if changing:
        counter = reservation.column
        outcome = f"[{to_json(counter, kept)}, {to_json(counter, paid)}]"
    return _Confirmation(kept, paid, changing, outcome)


def _parse_receivers(
    reservation: Reservation, to: Any, kept: dict[Any, Amount]
) -> dict[Any, Amount]:
    if len(kept) > 1:
        raise ValueError(f"{reservation} has several rows, so it cannot be passed on.")
    confirmed = total(kept.values())
    if not isinstance(to, Mapping):
        to = {to: confirmed}
    paid = _without_zeros(_parse(reservation, to))
    if (shared := total(paid.values())) != confirmed:
        raise ValueError(f"The shares add up to {shared}, and not to {confirmed}.")
    if paid.keys() & kept.keys():
        raise ValueError("Cannot transfer from a row to itself.")
    return paid


def cancel(reservation: Reservation, note: object) -> bool:
    note = clean_note(note)
    _read_amounts_again(reservation)
    with locking(reservation.column, reservation.database, reservation.amounts) as rows:
        stored = rows.lock_reservation(reservation.pk, "give back")
        cancelling = stored.state == HELD
        if cancelling:
            stored.end(CANCELLED)
        rows.release(stored, note or f"{reservation} {stored.state}")
    remember(reservation, stored.columns())
    if stored.state == CONFIRMED:
        raise already_ended(reservation, "cancelled")
    return cancelling


def extend(reservation: Reservation, ttl: object) -> None:
    life = clean_ttl(ttl)
    connection = connections[reservation.database]
    with writing(connection.alias, "the reservations"):
        stored = LockedReservation(connection, reservation.pk, "extend")
        if stored.state == HELD:
            stored.extend(life)
    remember(reservation, stored.columns())
    if stored.state != HELD:
        raise already_ended(reservation, "extended")


@contextmanager
def moving_deadlines(chosen: QuerySet[Reservation], expires: Any) -> Iterator[None]:
    """Surround an ``update()`` of ``expires``, and make it to the copies as well."""
    with writing(chosen.db, "the reservations"):
        states = chosen.select_for_update().values_list("pk", "state")
        held = [pk for pk, state in states if state == HELD]
        copies = ReservedAmount.objects.using(chosen.db)
        for batch in batches(held):
            copies.filter(reservation__in=batch).update(expires=expires)
        yield


@fresh_reads()
def ready_to_delete(chosen: QuerySet[Reservation]) -> QuerySet[Reservation]:
    """Give back what has expired of some reservations, and return the same ones."""
    chosen = chosen.using(chosen.db)
    expired = overdue(chosen.db).filter(reservation__in=chosen.values("pk"))
    if late := set(expired.values_list("reservation", flat=True)):
        # Their states are about to change, and the filter may be on those.
        chosen |= Reservation.objects.using(chosen.db).filter(pk__in=late)
        ledger.give_back(overdue(chosen.db).filter(reservation__in=late))
    return chosen


def _parse(reservation: Reservation, given: Any) -> dict[Any, Amount]:
    """Read ``{row: amount}``, or an amount for the only row. One may be zero."""
    if not isinstance(given, Mapping):
        if len(json.loads(reservation.reserved)) != 1:
            how_many = "several rows" if reservation.amounts else "no row"
            raise ValueError(f"{reservation} has {how_many}, so pass {{row: amount}}.")
        given = dict.fromkeys(reservation.amounts, given)
    amounts, currency = reservation.column.parse_many(given, signed=True)
    if len(amounts) < len(given):
        raise ValueError("A row is named twice.")
    if currency not in (None, reservation.currency):
        raise ValueError(f"{reservation} is not in {currency}.")
    if any(amount < 0 for amount in amounts.values()):
        raise ValueError("An amount of a reservation cannot be less than zero.")
    database_of(given, reservation.database)
    return amounts


def _without_zeros(amounts: dict[Any, Amount]) -> dict[Any, Amount]:
    return {pk: amount for pk, amount in amounts.items() if amount}


def _rows_in(argument: Any) -> Iterable[Any]:
    return argument if isinstance(argument, Mapping) else [argument]


def _read_amounts_again(reservation: Reservation) -> None:
    """Learn which rows to lock, in case it was changed through another instance."""
    connection = connections[reservation.database]
    ledger.lock_before_reading(connection)
    for (reserved,) in select(connection, Reservation, "reserved", [reservation.pk]):
        remember(reservation, {"reserved": reserved})
