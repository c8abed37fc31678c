"""Makes the changes that the mixins' methods ask for, and shows them on instances.

``_with_locks()`` can make any change, and explains any refusal, so read that first.
Most are tried beforehand in one statement, by ``shortcuts.py``.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, QuerySet
from django.db.models.constants import OnConflict

from django_distlock.compat.caches import fresh_reads
from django_distlock.exceptions import ConditionFailed, KeyReused, Shortage
from django_distlock.models.amounts import (
    Amount,
    negate,
    to_amount,
)
from django_distlock.models.counters import (
    CONFIRMED,
    EXPIRED,
    HELD,
    Reservation,
    records,
    shortcuts,
    stocktaking,
)
from django_distlock.models.counters.changes import (
    Change,
    Kind,
    Outcome,
    already_ended,
    read_change,
)
from django_distlock.models.counters.column import (
    CounterColumn,
    latest,
    reads_from_snapshot,
)
from django_distlock.models.counters.journal import Cause
from django_distlock.models.counters.ledger import (
    MAX_NAMED,
    LockedRows,
    lock_before_reading,
    locking,
)
from django_distlock.models.rows.loaded import remember_counts, restore_on_rollback
from django_distlock.models.tables import Clock
from django_distlock.models.tables.counters import (
    RENAMED,
    UsedKey,
    to_microseconds,
)
from django_distlock.utils import batches

OPTIONS = {"where", "key", "note", "using"}
#: Any other change is for good, so a ``ttl`` on it is a mistake.
MORE_OPTIONS = {"reserve": {"ttl"}, "set": {"cancel"}}


def change_rows(
    model: type[Model],
    counter: CounterColumn,
    kind: Kind,
    given: Sequence[tuple[Any, Any]],
    **options: Any,
) -> Outcome:
    """Make a change. A refusal leaves the caller's transaction usable."""
    if unknown := options.keys() - OPTIONS - MORE_OPTIONS.get(kind, set()):
        raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
    change = read_change(model, counter, kind, given, **options)
    lock_before_reading(change.connection)
    outcome = shortcuts.attempt(change) or _after_shortcut(change)
    show(counter, (row for row, _amount in given), outcome.values, change.connection)
    return outcome


def reserve(
    model: type[Model],
    counter: CounterColumn,
    given: Sequence[tuple[Any, Any]],
    ttl: object = "15m",
    **options: Any,
) -> Reservation:
    outcome = change_rows(model, counter, "reserve", given, ttl=ttl, **options)
    made: Reservation = outcome.reservation
    return made


def change_row(
    instance: Model, counter: CounterColumn, kind: Kind, given: Any, **options: Any
) -> bool:
    """Change one row. The usual case has no ``Change`` to build."""
    model = type(instance)
    if options or counter.journal or counter.currency or kind == "set":
        return change_rows(model, counter, kind, [(instance, given)], **options).acted
    pk = counter.pk.of(instance)
    amount = to_amount(given, counter.field)
    if kind == "take":
        amount = negate(amount)
    connection = connections[router.db_for_write(model, instance=instance)]
    if (value := shortcuts.add_to_row(counter, connection, pk, amount)) is None:
        change = Change(counter, model, connection, kind, {pk: amount})
        value = _after_shortcut(change).values[pk]
    _show(counter, instance, value, connection)
    return True


def show(
    counter: CounterColumn,
    rows: Iterable[Any],
    values: Mapping[Any, Amount],
    connection: BaseDatabaseWrapper,
) -> None:
    """Give their new values to the instances among some rows."""
    for row in rows:
        # A repeat succeeds even if its row has been deleted since.
        if isinstance(row, Model) and (pk := counter.pk.of(row)) in values:
            _show(counter, row, values[pk], connection)


def _show(
    counter: CounterColumn,
    instance: Model,
    value: Amount,
    connection: BaseDatabaseWrapper,
) -> None:
    if not connection.autocommit:
        restore_on_rollback(instance, connection.alias)
    setattr(instance, counter.field.attname, value)
    remember_counts(instance, [counter.field])


def _after_shortcut(change: Change) -> Outcome:
    # The key is read second, since the change that used it may be what sold out.
    refusal = shortcuts.sold_out(change)
    if outcome := _repeat(change):
        return outcome
    if refusal:
        raise refusal
    return _with_locks(change)


def _with_locks(change: Change) -> Outcome:
    pks: Collection[Any] = change.amounts
    if change.kind == "set":
        pks = stocktaking.rows_to_lock(change)
    with locking(change.counter, change.using, pks) as rows:
        if not _use_key(change):
            return _repeat_under_locks(change, rows)
        check(change, rows)
        if change.kind == "set":
            stocktaking.set_on_hand(change, rows)
            return Outcome(rows.values)
        reservation = None
        cause = Cause(change.kind, change.key, change.note)
        if change.reserve:
            reservation = _insert_reservation(change, rows)
            cause = cause._replace(reservation_id=reservation.pk)
        for pk, amount in change.amounts.items():
            rows.add(pk, amount, cause)
        return Outcome(rows.values, reservation)


def check(change: Change, rows: LockedRows) -> None:
    """Raise if a change cannot be made to its rows, which are locked."""
    rows.require(change.amounts, change.model)
    if change.currency or change.kind == "transfer":
        rows.require_one_currency(change.amounts, change.currency)
    if change.where:
        _check_where(change, rows)
    if change.counter.floor is not None and change.kind != "set":
        _check_floors(change, rows)


def _check_where(change: Change, rows: LockedRows) -> None:
    if change.where_reads_counter():
        rows.take_back_all(change.amounts)
        rows.save()
    matching = _matching_rows(change)
    if failed := [pk for pk in change.amounts if pk not in matching]:
        label = change.model._meta.label
        raise ConditionFailed(
            f"The condition does not hold for {label} {failed[:MAX_NAMED]}.",
            model=label,
            pks=failed,
        )


def _matching_rows(change: Change) -> set[Any]:
    if test := change.own_test:
        found = change.counter.read(change.connection, change.amounts, test, lock=True)
        return {pk for pk, row in found.items() if row.matches}
    name = change.counter.model._meta.pk.name
    candidates: QuerySet[Any] = QuerySet(change.model, using=change.using)
    keys = candidates.filter(change.where).order_by().values_list(name, flat=True)
    matching: set[Any] = set()
    for batch in batches(list(change.amounts)):
        matching.update(keys.filter(**{f"{name}__in": batch}))
    return matching


def _check_floors(change: Change, rows: LockedRows) -> None:
    wanted = change.taken()
    lacking = [pk for pk, n in wanted.items() if n > 0 and rows.free(pk) < n]
    if not lacking:
        return
    if rows.any_expired(lacking):
        free = {pk: rows.make_room(pk, wanted[pk]) for pk in lacking}
    else:
        free = {pk: rows.free(pk) for pk in lacking}
    short = [Shortage(pk, wanted[pk], free[pk]) for pk in free if free[pk] < wanted[pk]]
    if short:
        raise change.insufficient(short)


def _insert_reservation(change: Change, rows: LockedRows) -> Reservation:
    connection = change.connection
    currencies = {row.currency for row in rows.found.values()}
    expires = None if change.ttl is None else rows.now + change.ttl
    columns = change.reservation_columns() | {
        "currency": currencies.pop() if len(currencies) == 1 else "",
        "created": rows.now,
        "expires": expires,
    }
    values = list(columns.values())
    target = records.into(connection, Reservation, columns)
    insert = f"INSERT {target} VALUES ({records.marks(values)})"
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute(f"{insert} RETURNING id", values)
            (pk,) = cursor.fetchone()
        else:
            cursor.execute(insert, values)
            pk = cursor.lastrowid
    records.insert_shares(change.counter, connection, change.taken(), pk, expires)
    return change.new_reservation(columns | {"id": pk})


def _use_key(change: Change) -> bool:
    """Record the change's key, if it has one. Return False if it is used already."""
    if not change.key:
        return True
    ops: Any = change.connection.ops
    verb = ops.insert_statement(OnConflict.IGNORE).removesuffix(" INTO")
    suffix = ops.on_conflict_suffix_sql([], OnConflict.IGNORE, [], [])
    target = records.into(change.connection, UsedKey, ["id", "fingerprint", "used"])
    values = f"%s, %s, {Clock.sql(change.connection)}"
    with change.connection.cursor() as cursor:
        cursor.execute(f"{verb} {target} VALUES ({values}) {suffix}", change.key_record)
        return bool(cursor.rowcount)


def _repeat(change: Change) -> Outcome | None:
    """Answer a repeat without locking its rows, if its key is to be seen."""
    if not change.key:
        return None
    key_id, fingerprint = change.key_record
    renamed = RENAMED + change.counter.label
    stored = _fingerprints(change, [key_id, renamed])
    ours = {(key_id, fingerprint)}
    if former_names := stored.pop(renamed, "").split():
        ours.update(map(change.key_record_under, former_names))
        stored = _fingerprints(change, [key_id for key_id, _ in ours])
    if not stored:
        return None
    if ours.isdisjoint(stored.items()):
        raise _key_reused(change, "was already used for other rows or amounts")
    found = change.counter.read(change.connection, change.amounts)
    values = {pk: row.value for pk, row in found.items()}
    return Outcome(values, _earlier_reservation(change), acted=False)


def _fingerprints(change: Change, ids: list[str]) -> dict[str, str]:
    return dict(records.select(change.connection, UsedKey, "id, fingerprint", ids))


def _repeat_under_locks(change: Change, rows: LockedRows) -> Outcome:
    """Answer a change whose key a rival has used since ``_repeat()`` looked."""
    key_id, fingerprint = change.key_record
    used = latest(UsedKey.objects.using(change.using)).get(pk=key_id)
    if used.fingerprint != fingerprint:
        raise _key_reused(change, "was already used for other rows or amounts")
    return Outcome(rows.values, _earlier_reservation(change), acted=False)


@fresh_reads()
def _earlier_reservation(change: Change) -> Reservation | None:
    if not change.reserve:
        return None
    theirs = Reservation.objects.using(change.using)
    theirs = theirs.filter(key=change.key, counter=change.counter.label)
    reservation: Any = theirs.annotate(now=Clock()).last()
    if reads_from_snapshot(change.connection) and change.connection.in_atomic_block:
        known = theirs.filter(pk=reservation.pk) if reservation else theirs
        reservation = latest(known).annotate(now=Clock()).last()
    if reservation is None:
        raise _key_reused(change, "made a reservation that has since been deleted")
    deadline = to_microseconds(reservation.expires)
    late = deadline is not None and deadline <= reservation.now
    if reservation.state == HELD and late:
        reservation.state = EXPIRED
    if reservation.state not in (HELD, CONFIRMED):
        raise already_ended(reservation, "had again. Use a new key for a new one")
    return reservation  # type: ignore[no-any-return]


def _key_reused(change: Change, what: str) -> KeyReused:
    label = change.model._meta.label
    key = change.key or ""
    return KeyReused(f"The key {key!r} of {label} {what}.", key=key, model=label)
