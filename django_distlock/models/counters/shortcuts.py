"""Ways to make, refuse or confirm a change in one statement.

They are for speed alone. Each either gives the result that ``writes.py`` would reach
under locks, or changes nothing and leaves the matter to it.

A plain change of one row is one UPDATE on every database. PostgreSQL can also write
several rows, the key, the journal and a reservation in the same statement.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from django.db import IntegrityError
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.db.raw import NOW, run_raw
from django_distlock.exceptions import Shortage
from django_distlock.models.amounts import (
    Amount,
    from_database,
    negate,
    subtract,
)
from django_distlock.models.counters import journal
from django_distlock.models.counters.changes import (
    KEY_COLUMNS,
    RESERVED_COLUMNS,
    Change,
    Outcome,
)
from django_distlock.models.counters.column import (
    SQL,
    CounterColumn,
    Fragments,
    into,
    statement_time,
)
from django_distlock.models.counters.journal import ENTRY_COLUMNS, Movement
from django_distlock.models.counters.ledger import CONFIRMED, HELD, reservation_model
from django_distlock.models.tables.counters import (
    JournalEntry,
    ReservedAmount,
    UsedKey,
    has_reservations,
)

KEYS, RESERVED = UsedKey._meta.db_table, ReservedAmount._meta.db_table
#: The most rows that are tried in one statement, in which each searches a list of all.
MOST_ROWS = 1000
#: The columns of a new reservation that the database decides.
DECIDED = "id", "currency", "created", "expires"


def attempt(change: Change, own_test: SQL | None) -> Outcome | None:
    """Make a change if that is simple. ``own_test`` is the SQL of its ``where``."""
    counter, connection = change.counter, change.connection
    tests = [own_test] if own_test else []
    if change.currency:
        tests.append((f"{counter.sql(connection).currency} = %s", [change.currency]))
    recorded = change.key or change.reserve or counter.journal
    if len(change.amounts) == 1 and not recorded:
        ((pk, amount),) = change.amounts.items()
        if (value := add_to_row(counter, connection, pk, amount, tests)) is not None:
            return Outcome({pk: value})
    elif not _fits_one_request(change):
        return None
    elif outcome := _in_one_request(change, tests):
        return outcome
    refuse_if_sold_out(change)
    return None


def add_to_row(
    counter: CounterColumn,
    connection: BaseDatabaseWrapper,
    pk: Any,
    amount: Amount,
    tests: Sequence[SQL] = (),
) -> Amount | None:
    """Try a change of one row that has nothing to record. Return the new value."""
    sql = counter.sql(connection)
    where, params = _all_of([_can_take(counter, sql, connection, pk, amount), *tests])
    new, returning = f"{sql.value} + %s", f" RETURNING {sql.column}"
    if mysql := connection.vendor == "mysql":  # It has no RETURNING.
        new, returning = f"(@distlock := {new})", ""
    elif counter.decimal and connection.vendor == "sqlite":
        new = f"ROUND({new}, {counter.places})"
    with connection.cursor() as cursor:
        cursor.execute(
            f"UPDATE {sql.table} SET {sql.column} = {new} WHERE {where}{returning}",
            [amount, *params],
        )
        if mysql:
            row = cursor.rowcount and run_raw(connection, "SELECT @distlock")
        else:
            row = next(iter(cursor.fetchall()), None)
    if not row:
        return None
    value = from_database(row[0], counter.field)
    if journal.has_receivers(counter):
        journal.announce(counter, connection.alias, [Movement(pk, amount, value)])
    return value


def _can_take(
    counter: CounterColumn,
    sql: Fragments,
    connection: BaseDatabaseWrapper,
    pk: Any,
    amount: Amount,
) -> SQL:
    """Return the test that a row is this one, and can take this amount."""
    # The sum is not in it, since that could overflow. SQLite is sent a Decimal as
    # text, which "+ 0" turns into a number.
    sign, limit = ("<=", sql.largest) if amount > 0 else (">=", sql.least)
    test = f"({sql.pk}) = {counter.pk.placeholder} AND {sql.value} {sign} %s + 0"
    params = [*counter.pk.params(pk, connection), subtract(limit, amount)]
    if counter.floor_varies and amount < 0:
        test += f" AND {sql.value} >= {sql.floor[0]} + %s"
        params += *sql.floor[1], negate(amount)
    return test, params


def _all_of(parts: Sequence[SQL]) -> SQL:
    if len(parts) == 1:
        return parts[0]
    text = " AND ".join([f"({sql})" for sql, _ in parts])
    return text, [param for _, params in parts for param in params]


def _fits_one_request(change: Change) -> bool:
    connection, amounts = change.connection, change.amounts
    if connection.vendor != "postgresql":  # The others write one table at a time.
        return False
    if len(amounts) == 1 and not change.key:
        return True
    # A try that fails may keep some of its locks or, in a race for a key, end in an
    # error. Neither must be left in a transaction of the caller's.
    if not connection.get_autocommit():
        return False
    return len(amounts) == 1 or (
        1 < len(amounts) <= MOST_ROWS
        and all(amounts.values())
        and not change.counter.currency
        # With this option, a request cannot have two statements.
        and not connection.settings_dict["OPTIONS"].get("server_side_binding")
    )


def _in_one_request(change: Change, tests: list[SQL]) -> Outcome | None:
    """Try a change together with its records, on PostgreSQL."""
    connection, counter = change.connection, change.counter
    if change.key:
        unused = f"NOT EXISTS (SELECT FROM {KEYS} WHERE id = %s)"
        tests = [*tests, (unused, change.key_record[:1])]
    update = _update_all_or_none(change, tests)
    fields = change.reservation_fields() if change.reserve else {}
    with connection.cursor() as cursor:
        try:
            cursor.execute(*_with_records(change, update, fields))
        except IntegrityError:
            if not change.key:
                raise
            return None  # A rival has just used the key.
        # psycopg 3 starts at the first statement's result, psycopg2 at the last.
        while hasattr(cursor.cursor, "pgresult") and cursor.nextset():
            pass
        if not (rows := cursor.fetchall()):
            return None
    movements = [
        Movement(pk, amount, from_database(row[0], counter.field))
        for (pk, amount), row in zip(change.amounts.items(), rows, strict=True)
    ]
    journal.announce(counter, change.using, movements)
    values = {movement.pk: movement.value for movement in movements}
    if not change.reserve:
        return Outcome(values)
    made = zip(DECIDED, rows[0][1:], strict=True)
    return Outcome(values, change.new_reservation(fields | dict(made)))


def _update_all_or_none(change: Change, tests: Sequence[SQL]) -> SQL:
    """Return PostgreSQL's UPDATE for a change. Several rows must be locked first.

    It ends by returning each row's ``value``, ``currency`` and ``place``, which counts
    through the change's amounts from 1.
    """
    connection, counter, amounts = change.connection, change.counter, change.amounts
    sql = counter.sql(connection)
    added, by_amount = counter.for_each(connection, amounts)
    if len(amounts) == 1:
        test = _can_take(counter, sql, connection, *next(iter(amounts.items())))
        where, params = _all_of([test, *tests])
    else:
        chosen, keys = rows = counter.among(connection, list(amounts))
        floor, by_floor = sql.floor  # greatest() passes over a null.
        in_range = (
            f"{sql.value}::numeric + {added} BETWEEN greatest({floor}, %s) AND %s",
            [*by_amount, *by_floor, sql.least, sql.largest],
        )
        fit, params = _all_of([rows, in_range, *tests])
        count = f"SELECT count(*) FROM {sql.table} WHERE {fit}"
        where, params = f"{chosen} AND ({count}) = {len(amounts)}", [*keys, *params]
    places = {pk: place for place, pk in enumerate(amounts, 1)}
    place, by_place = counter.for_each(connection, places)
    return (
        f"UPDATE {sql.table} SET {sql.column} = {sql.value} + {added} WHERE {where}"
        f" RETURNING {sql.column} AS value, {sql.currency} AS currency,"
        f" {place} AS place",
        [*by_amount, *params, *by_place],
    )


def _with_records(change: Change, update: SQL, fields: dict[str, Any]) -> SQL:
    """Add to an UPDATE the inserts that are to happen if it finds its rows.

    The statement returns each row's value, in the order of ``amounts``, and then what
    the database has decided of a new reservation.
    """
    connection, counter, amounts = change.connection, change.counter, change.amounts
    clock = f", {NOW['postgresql']} AS now" if change.reserve else ""
    steps, params = [f"changed AS ({update[0]}{clock})"], list(update[1])

    def add_insert(
        name: str, table: Any, columns: Any, select: str, *given: Any
    ) -> None:
        target = into(connection, table, columns)
        steps.append(f"{name} AS (INSERT {target} SELECT {select})")
        params.extend(given)

    ids = [counter.pk.to_object_id(pk) for pk in amounts]
    row: tuple[Any, ...]
    if len(amounts) == 1:  # Planning is most of its cost, so it has no needless part.
        its_id, its_amount, once, each = "%s", "(%s::numeric)", "changed", "made"
        row = counter.label, *ids, *map(str, amounts.values())
    else:  # Each changed row picks its own id and amount from two arrays.
        its_id, its_amount = "(%s::text[])[place]", "(%s::numeric[])[place]"
        once, each = "changed WHERE place = 1", "changed, made"
        row = counter.label, ids, list(map(str, amounts.values()))
    if change.key:
        used = f"%s, %s FROM {once}"
        add_insert("used", UsedKey, KEY_COLUMNS, used, *change.key_record)
    if counter.journal:
        entry = (
            f"%s, {its_id}, {its_amount}, %s, %s, value, clock_timestamp() FROM changed"
        )
        given = *row, change.key, change.note
        add_insert("entry", JournalEntry, ENTRY_COLUMNS, entry, *given)
    result = "value FROM changed"
    if change.reserve:
        table, columns = reservation_model(), (*fields, *DECIDED[1:])
        made = (
            f"{'%s, ' * len(fields)} currency, now, now + %s::bigint FROM {once}"
            f" RETURNING {', '.join(DECIDED)}"
        )
        add_insert("made", table, columns, made, *fields.values(), change.ttl)
        reserved = f"%s, {its_id}, -{its_amount}, id, expires FROM {each}"
        add_insert("reserved", ReservedAmount, RESERVED_COLUMNS, reserved, *row)
        result = "value, made.* FROM changed, made"
    sql = f"WITH {', '.join(steps)} SELECT {result}"
    if len(amounts) == 1:
        return sql, params
    # Should a trigger or a policy skip a row, this division by zero undoes it all.
    sql += f" ORDER BY place / (count(*) OVER () = {len(amounts)})::int"
    # The locks need a statement of their own, sent in the same request. One that both
    # waits for rows and changes them can deadlock beside the locks of foreign keys.
    # It begins with WITH, so that nobody who looks at it takes it for a read.
    own, (chosen, keys) = counter.sql(connection), counter.among(connection, [*amounts])
    lock = (
        f"WITH distlock_rows AS (SELECT FROM {own.table} WHERE {chosen}"
        f" ORDER BY {own.pk} FOR NO KEY UPDATE) SELECT count(*) FROM distlock_rows"
    )
    return f"{lock}; {sql}", [*keys, *params]


def confirm(connection: BaseDatabaseWrapper, pk: int, expires: int | None) -> bool:
    """On PostgreSQL, confirm a reservation of one row if nothing is in the way."""
    table = reservation_model()._meta.db_table
    with connection.cursor() as cursor:
        # The "||" keeps the planner off the index of all that are held. It gives up
        # if it has waited for an extension: to go on then could deadlock.
        cursor.execute(
            f"WITH sold AS (DELETE FROM {RESERVED} WHERE reservation_id = %s AND"
            f" EXISTS (SELECT FROM {table} WHERE id = %s AND state || '' = '{HELD}'"
            " AND expires IS NOT DISTINCT FROM %s AND coalesce(expires >"
            f" {NOW['postgresql']}, true) FOR NO KEY UPDATE) RETURNING 1)"
            f" UPDATE {table} SET state = '{CONFIRMED}'"
            " WHERE id = %s AND EXISTS (SELECT FROM sold)",
            [pk, pk, expires, pk],
        )
        return bool(cursor.rowcount)


def refuse_if_sold_out(change: Change) -> None:
    """Refuse without a lock, so that the buyers who come too late form no queue."""
    (pk, amount), *others = change.amounts.items()
    if others or amount > 0 or change.where or change.currency:
        return
    # It is no refusal yet if something has expired, or if the change is a repeat.
    doubts, params = ["1 = 0"], list[Any]()
    if has_reservations(change.using):
        doubts.append(
            f"EXISTS (SELECT 1 FROM {RESERVED} WHERE counter = %s"
            f" AND object_id = %s AND expires <= {statement_time(change.connection)})"
        )
        params += change.counter.label, change.counter.pk.to_object_id(pk)
    if change.key:
        doubts.append(f"EXISTS (SELECT 1 FROM {KEYS} WHERE id = %s)")
        params.append(change.key_record[0])
    question = " OR ".join(doubts), params
    row = change.counter.read(change.connection, [pk], question).get(pk)
    if row is None or row.floor is None or row.matches:
        return
    if (free := subtract(row.value, row.floor)) < negate(amount):
        raise change.insufficient([Shortage(pk, negate(amount), free)])
