"""Makes the changes that the mixins' methods ask for, and shows them on instances.

``_with_locks()`` can make any change, and explains any refusal, so read that first.
Most are tried beforehand in one statement, by ``shortcuts.py``.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, Q, QuerySet
from django.db.models.constants import OnConflict

from django_distlock.compat.querysets import compile_on_own_table
from django_distlock.db.raw import NOW, run_raw
from django_distlock.exceptions import ConditionFailed, KeyReused, Shortage
from django_distlock.models.amounts import Amount, negate, to_amount
from django_distlock.models.counters import shortcuts
from django_distlock.models.counters.changes import (
    KEY_COLUMNS,
    RESERVED_COLUMNS,
    Change,
    Kind,
    Outcome,
    read_change,
)
from django_distlock.models.counters.column import SQL, CounterColumn, insert, into
from django_distlock.models.counters.ledger import (
    MAX_NAMED,
    LockedRows,
    locking,
    reservation_model,
)
from django_distlock.models.rows.loaded import remember_counts, restore_on_rollback
from django_distlock.models.tables.counters import ReservedAmount, UsedKey
from django_distlock.utils import batches

OPTIONS = {"where", "key", "note", "using"}
#: Any other change is for good, so a ``ttl`` on it is a mistake.
RESERVE_OPTIONS = OPTIONS | {"ttl"}


def change_rows(
    model: type[Model],
    counter: CounterColumn,
    kind: Kind,
    given: Sequence[tuple[Any, Any]],
    **options: Any,
) -> Any:
    """Make a change, and return its reservation if it has one.

    A refusal leaves the caller's transaction usable.
    """
    if unknown := options.keys() - (RESERVE_OPTIONS if kind == "reserve" else OPTIONS):
        raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
    change = read_change(model, counter, kind, given, **options)
    own_test = outcome = None
    # A join or a subquery would see what was there before a wait for the row, so such
    # a condition gets a statement of its own once the rows are locked.
    if change.where and model._meta.concrete_model is counter.model:
        own_test = compile_on_own_table(model, change.where, change.connection)
    if own_test or not change.where:
        outcome = shortcuts.attempt(change, own_test)
    values, reservation = outcome or _with_locks(change, own_test)
    show(counter, (row for row, _amount in given), values, change.connection)
    return reservation


def change_row(
    instance: Model, counter: CounterColumn, kind: Kind, given: Any, **options: Any
) -> None:
    """Add to one row, or take from it. The usual case has no ``Change`` to build."""
    if options or counter.journal or counter.currency:
        change_rows(type(instance), counter, kind, [(instance, given)], **options)
        return
    pk, amount = counter.pk.of(instance), to_amount(given, counter.field)
    amount = amount if kind == "add" else negate(amount)
    connection = connections[router.db_for_write(type(instance), instance=instance)]
    if (value := shortcuts.add_to_row(counter, connection, pk, amount)) is None:
        change = Change(counter, type(instance), connection, kind, {pk: amount})
        shortcuts.refuse_if_sold_out(change)
        value = _with_locks(change, None).values[pk]
    _show(counter, instance, value, connection)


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


def _with_locks(change: Change, own_test: SQL | None) -> Outcome:
    """Lock, check and write. ``own_test`` is a ``where`` that reads only the row."""
    with locking(change.counter, change.using, change.amounts, own_test) as rows:
        if change.key and not _use_key(change):
            return Outcome(rows.values, _earlier_reservation(change))
        rows.require(change.amounts, change.model)
        if change.currency or change.kind == "transfer":
            rows.require_one_currency(change.amounts, change.currency)
        if change.where:
            _check_where(change, rows if own_test else None)
        _check_floors(change, rows)
        for pk, amount in change.amounts.items():
            rows.add(pk, amount, change.key, change.note)
        reservation = _insert_reservation(change, rows) if change.reserve else None
    return Outcome(rows.values, reservation)


def _use_key(change: Change) -> bool:
    """Record the key, and return False if this very change already has."""
    ops: Any = change.connection.ops
    verb = ops.insert_statement(OnConflict.IGNORE).removesuffix(" INTO")
    suffix = ops.on_conflict_suffix_sql([], OnConflict.IGNORE, [], [])
    table = into(change.connection, UsedKey, KEY_COLUMNS)
    key_id, fingerprint = change.key_record
    with change.connection.cursor() as cursor:
        cursor.execute(f"{verb} {table} VALUES (%s, %s) {suffix}", change.key_record)
        if cursor.rowcount:
            return True
    if _latest(change, UsedKey).get(pk=key_id).fingerprint != fingerprint:
        raise _key_reused(change, "was already used for other rows or amounts")
    return False


def _latest(change: Change, table: Any) -> QuerySet[Any]:
    """Return rows as last committed. On MySQL, only a lock sees past a snapshot."""
    rows: QuerySet[Any] = table.objects.using(change.using)
    return rows.select_for_update() if change.connection.vendor == "mysql" else rows


def _earlier_reservation(change: Change) -> Any:
    if not change.reserve:
        return None
    table, wanted = reservation_model(), Q(key=change.key, counter=change.counter.label)
    # Without a lock if possible, so as not to wait for a checkout that confirms it.
    for rows in table.objects.using(change.using), _latest(change, table):
        if reservation := rows.filter(wanted).last():
            return reservation
    raise _key_reused(change, "made a reservation that has since been deleted")


def _key_reused(change: Change, what: str) -> KeyReused:
    label, key = change.model._meta.label, change.key or ""
    return KeyReused(f"The key {key!r} of {label} {what}.", key=key, model=label)


def _check_where(change: Change, asked: LockedRows | None) -> None:
    """Check ``where``, which the locking read has answered if ``asked`` is given."""
    if asked:
        matching = {pk for pk, row in asked.found.items() if row.matches}
    else:
        name, matching = change.counter.model._meta.pk.name, set()
        rows: QuerySet[Any] = QuerySet(change.model, using=change.using)
        keys = rows.filter(change.where).order_by().values_list(name, flat=True)
        for batch in batches(list(change.amounts)):
            matching.update(keys.filter(**{f"{name}__in": batch}))
    if failed := [pk for pk in change.amounts if pk not in matching]:
        label = change.model._meta.label
        raise ConditionFailed(
            f"The condition does not hold for {label} {failed[:MAX_NAMED]}.",
            model=label,
            pks=failed,
        )


def _check_floors(change: Change, rows: LockedRows) -> None:
    if change.counter.floor is None:
        return
    short = [
        Shortage(pk, negate(amount), rows.free(pk))
        for pk, amount in change.amounts.items()
        if amount < 0 and rows.free(pk) < negate(amount)
    ]
    if short and rows.any_overdue([shortage.pk for shortage in short]):
        again = (Shortage(pk, n, rows.make_room(pk, n)) for pk, n, _ in short)
        short = [each for each in again if each.available < each.requested]
    if short:
        raise change.insufficient(short)


def _insert_reservation(change: Change, rows: LockedRows) -> Any:
    connection, counter = change.connection, change.counter
    currencies = {row.currency for row in rows.found.values()}
    (now,) = run_raw(connection, f"SELECT {NOW[connection.vendor]}")
    expires = None if change.ttl is None else now + change.ttl
    fields = change.reservation_fields() | {
        "currency": currencies.pop() if len(currencies) == 1 else "",
        "created": now,
        "expires": expires,
    }
    returning = " RETURNING id" if connection.vendor == "postgresql" else ""
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT {into(connection, reservation_model(), fields)}"
            f" VALUES ({', '.join(['%s'] * len(fields))}){returning}",
            list(fields.values()),
        )
        new_id = cursor.fetchone()[0] if returning else cursor.lastrowid
    label, name = counter.label, counter.pk.to_object_id
    reserved = [
        (label, name(pk), negate(amount), new_id, expires)
        for pk, amount in change.amounts.items()
    ]
    insert(connection, ReservedAmount, RESERVED_COLUMNS, reserved)
    return change.new_reservation(fields | {"id": new_id})
