"""Sets what is on hand: a row's column becomes that, less what reservations hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from django.db.models import QuerySet

from django_distlock.compat.caches import fresh_reads
from django_distlock.exceptions import Shortage
from django_distlock.models.amounts import Amount, add, from_database, subtract, total
from django_distlock.models.counters import CANCELLED, HELD, Reservation
from django_distlock.models.counters.changes import Change
from django_distlock.models.counters.column import RowState, latest, live
from django_distlock.models.counters.journal import Cause
from django_distlock.models.counters.ledger import LockedRows
from django_distlock.models.tables.counters import ReservedAmount, has_reservations

#: For each row, what each reservation holds of it, by the reservation's id.
Holdings = defaultdict[Any, dict[int, Amount]]


def rows_to_lock(change: Change) -> set[Any]:
    """Return the change's rows, and the other rows of baskets that it will cancel."""
    pks = set(change.amounts)
    if not change.cancel:
        return pks
    with fresh_reads():
        holdings = _holdings(change, live(change.using))
        rows = change.counter.read(change.connection, holdings)
        surplus = _surplus(change, rows, holdings)
        baskets = Reservation.objects.using(change.using).in_bulk(surplus)
    for basket in baskets.values():
        pks.update(basket.amounts)
    return pks


def set_on_hand(change: Change, rows: LockedRows) -> None:
    rows.take_back_all(change.amounts)
    shares = ReservedAmount.objects.using(change.using)
    if rows.in_callers_transaction:  # Its snapshot may be older than the rows' locks.
        shares = latest(shares)
    holdings = _holdings(change, shares)
    if change.cancel:
        _cancel_surplus(change, rows, holdings)
    held = {pk: total(holdings[pk].values()) for pk in change.amounts}
    _check_fit(change, rows, held)
    cause = Cause("set", change.key, change.note)
    for pk, on_hand in change.amounts.items():
        difference = subtract(on_hand, add(held[pk], rows.values[pk]))
        rows.add(pk, difference, cause)
        if change.note and not difference:
            rows.note(pk, rows.values[pk], cause)


def _cancel_surplus(change: Change, rows: LockedRows, holdings: Holdings) -> None:
    """Cancel the reservations that do not fit, and drop them from ``holdings``."""
    surplus = _surplus(change, rows.found, holdings)
    for pk in sorted(surplus):
        stored = rows.lock_reservation(pk, "give back")
        if stored.state == HELD:
            stored.end(CANCELLED)
        rows.release(stored, change.note or f"Reservation {pk} cancelled")
    for held in holdings.values():
        for pk in held.keys() & surplus:
            del held[pk]


def _holdings(change: Change, shares: QuerySet[ReservedAmount]) -> Holdings:
    counter = change.counter
    holdings: Holdings = defaultdict(dict)
    if not has_reservations(change.using):
        return holdings
    for batch in counter.records(shares, change.amounts):
        found = batch.values_list("object_id", "reservation", "amount")
        for object_id, reservation, amount in found:
            pk = counter.pk.from_object_id(object_id)
            holdings[pk][reservation] = from_database(amount, counter.field)
    return holdings


def _surplus(
    change: Change, rows: Mapping[Any, RowState], holdings: Holdings
) -> set[int]:
    """Return the newest reservations, without which the others fit."""
    excess = {}
    by_reservation = defaultdict(list)
    for pk, held in holdings.items():
        if pk not in rows or (floor := rows[pk].floor) is None:
            continue
        room = subtract(change.amounts[pk], floor)
        excess[pk] = subtract(total(held.values()), room)
        for reservation in held:
            by_reservation[reservation].append(pk)
    surplus = set()
    for reservation, pks in sorted(by_reservation.items(), reverse=True):
        if any(excess[pk] > 0 for pk in pks):
            surplus.add(reservation)
            for pk in pks:
                excess[pk] = subtract(excess[pk], holdings[pk][reservation])
    return surplus


def _check_fit(change: Change, rows: LockedRows, held: dict[Any, Amount]) -> None:
    if change.counter.floor is None:
        return
    short = []
    for pk, on_hand in change.amounts.items():
        room = subtract(on_hand, rows.found[pk].floor or 0)
        if room < held[pk]:
            short.append(Shortage(pk, held[pk], room))
    if not short:
        return
    label = change.model._meta.label
    pk, reserved, room = short[0]
    problem = f"{label} {pk} cannot have {change.amounts[pk]} on hand"
    if room < 0:
        problem += f", since its floor is {rows.found[pk].floor}."
    else:
        problem += (
            f", since {reserved} are reserved and only {room} would fit. Pass"
            " cancel=True to cancel the newest reservations until the rest fit."
        )
    raise change.counter.error(problem, model=label, shortages=short)
