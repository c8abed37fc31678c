"""Ways to make, refuse or confirm a change in one statement.

They are for speed alone. Each either gives the result that ``writes.py`` would reach
under locks, or changes nothing and leaves the matter to it.

A plain change of one row is one UPDATE on every database. PostgreSQL and MariaDB can
also write the row's key, entry and reservation in the same statement, so that a
best-seller's row is not kept locked while Python runs.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from django.db import IntegrityError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from django_distlock.db.raw import run_raw
from django_distlock.exceptions import Shortage
from django_distlock.models.amounts import Amount, from_database, negate, subtract
from django_distlock.models.counters import (
    CONFIRMED,
    HELD,
    Reservation,
    journal,
    records,
)
from django_distlock.models.counters.changes import Change, Outcome, remember
from django_distlock.models.counters.column import (
    SQL,
    CounterColumn,
    reads_from_snapshot,
)
from django_distlock.models.counters.journal import Cause, Movement
from django_distlock.models.counters.records import Computed, into, run
from django_distlock.models.tables import Clock
from django_distlock.models.tables.counters import (
    RENAMED,
    JournalEntry,
    ReservedAmount,
    UsedKey,
    has_reservations,
    to_microseconds,
)

KEYS = UsedKey._meta.db_table
RESERVATIONS = Reservation._meta.db_table
SHARES = ReservedAmount._meta.db_table

# What a statement learns as it runs, and its inserts may use. On PostgreSQL these are
# columns of its earlier steps, and on MariaDB they are variables.
VALUE = Computed("distlock_value")
CURRENCY = Computed("distlock_currency")
NOW = Computed("distlock_now")
RESERVATION = Computed("distlock_reservation")
ENTRY_TIME = {
    "postgresql": Computed(f"timestamptz 'epoch' + {NOW} * interval '1 microsecond'"),
    "mysql": Computed(f"TIMESTAMPADD(MICROSECOND, {NOW}, '1970-01-01')"),
}
#: It joins a transaction if the server has one, as it does under a lock's fence.
MARIADB_BLOCK = f"""BEGIN NOT ATOMIC
DECLARE distlock_alone BOOL DEFAULT @@autocommit AND NOT @@in_transaction;
DECLARE {VALUE} DECIMAL(65, 24);
DECLARE {CURRENCY} VARCHAR(255);
DECLARE {NOW}, {RESERVATION} BIGINT;
DECLARE EXIT HANDLER FOR SQLEXCEPTION
    BEGIN IF distlock_alone THEN ROLLBACK; END IF; RESIGNAL; END;
IF distlock_alone THEN START TRANSACTION; END IF;
{{update}};
IF ROW_COUNT() THEN {{then}}; END IF;
IF distlock_alone THEN COMMIT; END IF;
SELECT {VALUE}, {CURRENCY}, {NOW}, {RESERVATION} FROM DUAL WHERE {NOW};
END"""


def attempt(change: Change) -> Outcome | None:
    """Make a change of one row, if nothing is in its way."""
    if not change.adds_to_one_row or (tests := _tests(change)) is None:
        return None
    ((pk, amount),) = change.amounts.items()
    if not (change.key or change.reserve or change.counter.journal):
        value = add_to_row(change.counter, change.connection, pk, amount, tests)
        return None if value is None else Outcome({pk: value})
    if _can_record_at_once(change):
        return _add_and_record(change, pk, amount, tests)
    return None


def _tests(change: Change) -> list[SQL] | None:
    """Return what the UPDATE must test besides the amount, unless it cannot."""
    connection = change.connection
    tests: list[SQL] = []
    if change.currency:
        currency = change.counter.sql(connection).currency
        tests.append((f"{currency} = %s", [change.currency]))
    if change.key:
        unused = f"NOT EXISTS (SELECT 1 FROM {KEYS} WHERE id IN (%s, %s))"
        tests.append((unused, [change.key_record[0], RENAMED + change.counter.label]))
    if change.where:
        if change.own_test is None:
            return None
        tests.append(change.own_test)
    if change.where_reads_counter():
        if reads_from_snapshot(connection):  # The subquery would lock gaps.
            return None
        expired, params = _has_expired_shares(change)
        tests.append((f"NOT ({expired})", params))
    return tests


def _has_expired_shares(change: Change) -> SQL:
    if not has_reservations(change.using):
        return "1 = 0", []
    (pk,) = change.amounts
    return (
        f"EXISTS (SELECT 1 FROM {SHARES} WHERE counter = %s AND object_id = %s"
        f" AND expires <= (SELECT {Clock.sql(change.connection)}))",
        [change.counter.label, change.counter.pk.to_object_id(pk)],
    )


def add_to_row(
    counter: CounterColumn,
    connection: BaseDatabaseWrapper,
    pk: Any,
    amount: Amount,
    tests: Sequence[SQL] = (),
) -> Amount | None:
    """Try a change of one row that has nothing to record. Return the new value."""
    sql = counter.sql(connection)
    where, params = _can_take(counter, connection, pk, amount, tests)
    new = f"{sql.value} + %s"
    if counter.decimal and connection.vendor == "sqlite":
        new = f"ROUND({new}, {counter.places})"
    update = f"UPDATE {sql.table} SET {sql.column} ="
    with connection.cursor() as cursor:
        if connection.vendor == "mysql":  # It has no RETURNING.
            update += f" (@distlock := {new}) WHERE {where}"
            cursor.execute(update, [amount, *params])
            row = cursor.rowcount and run_raw(connection, "SELECT @distlock")
        else:
            update += f" {new} WHERE {where} RETURNING {sql.column}"
            cursor.execute(update, [amount, *params])
            row = next(iter(cursor.fetchall()), None)
    if not row:
        return None
    value = from_database(row[0], counter.field)
    if journal.has_receivers(counter):
        movement = Movement(pk, amount, value, Cause(""))
        journal.announce(counter, connection.alias, [movement])
    return value


def _can_take(
    counter: CounterColumn,
    connection: BaseDatabaseWrapper,
    pk: Any,
    amount: Amount,
    tests: Sequence[SQL],
) -> SQL:
    """Return the test that a row is this one, can take the amount, and passes tests."""
    sql = counter.sql(connection)
    where = f"({sql.pk}) = {counter.pk.placeholder}"
    params = counter.pk.params(pk, connection)
    # The sum is not in it, since that could overflow. SQLite is sent a Decimal as
    # text, which "+ 0" turns into a number.
    if amount > 0:
        where += f" AND {sql.value} <= %s + 0"
        params.append(subtract(sql.largest, amount))
    else:
        where += f" AND {sql.value} >= %s + 0"
        params.append(subtract(sql.least, amount))
    if counter.floor_varies and amount < 0:
        where += f" AND {sql.value} >= {sql.floor[0]} + %s"
        params += *sql.floor[1], negate(amount)
    for test, its_params in tests:
        where += f" AND ({test})"
        params += its_params
    return where, params


def _can_record_at_once(change: Change) -> bool:
    connection: Any = change.connection
    if connection.vendor == "postgresql":
        # A race for a key ends in an error, which would spoil the caller's transaction.
        return not change.key or connection.get_autocommit()
    return bool(
        connection.vendor == "mysql"
        and connection.mysql_is_mariadb
        and connection.get_autocommit()
        and not (change.key and reads_from_snapshot(connection))
        and not (change.counter.journal and connection.timezone_name != "UTC")
    )


def _add_and_record(
    change: Change, pk: Any, amount: Amount, tests: list[SQL]
) -> Outcome | None:
    counter = change.counter
    connection = change.connection
    sql = counter.sql(connection)
    where, params = _can_take(counter, connection, pk, amount, tests)
    update = f"UPDATE {sql.table} SET {sql.column} = {sql.value} + %s WHERE {where}"
    new_records = _records_of(change, pk, amount)
    build = _postgresql if connection.vendor == "postgresql" else _mariadb
    try:
        rows = run(connection, *build(change, (update, [amount, *params]), new_records))
    except IntegrityError:
        if not change.key:
            raise
        return None  # A rival has just used the key.
    if not rows:
        return None
    ((stored, currency, now, reservation),) = rows
    value = from_database(stored, counter.field)
    journal.announce(counter, change.using, [Movement(pk, amount, value, Cause(""))])
    if not change.reserve:
        return Outcome({pk: value})
    expires = None if change.ttl is None else now + change.ttl
    learned = {"id": reservation, "currency": currency, "created": now}
    columns = new_records[Reservation] | learned | {"expires": expires}
    return Outcome({pk: value}, change.new_reservation(columns))


#: For each table, the one row to insert. A reservation comes first.
Records = dict[type[Model], dict[str, Any]]


def _records_of(change: Change, pk: Any, amount: Amount) -> Records:
    counter = change.counter
    new: Records = {}
    cause = Cause(change.kind, change.key, change.note)
    if change.reserve:
        expires = None if change.ttl is None else Computed(f"{NOW} + {change.ttl}")
        learned = {"currency": CURRENCY, "created": NOW, "expires": expires}
        new[Reservation] = change.reservation_columns() | learned
        new[ReservedAmount] = records.share_columns(
            counter, pk, negate(amount), RESERVATION, expires
        )
        cause = cause._replace(reservation_id=RESERVATION)
    if change.key:
        key_id, fingerprint = change.key_record
        new[UsedKey] = {"id": key_id, "fingerprint": fingerprint, "used": NOW}
    if counter.journal:
        at = ENTRY_TIME[change.connection.vendor]
        new[JournalEntry] = Movement(pk, amount, VALUE, cause).columns(counter, at)
    return new


def _postgresql(change: Change, update: SQL, new: Records) -> SQL:
    """Return an UPDATE with inserts that select from its result, if it has one."""
    connection = change.connection
    sql = change.counter.sql(connection)
    learned = (
        f"{sql.column} AS {VALUE}, {sql.currency} AS {CURRENCY},"
        f" {Clock.sql(connection)} AS {NOW}"
    )
    steps = [f"changed AS ({update[0]} RETURNING {learned})"]
    params = list(update[1])
    source = "changed"
    for table, row in new.items():
        values, its_params = records.spell(row.values())
        target = into(connection, table, row)
        insert = f"INSERT {target} SELECT {', '.join(values)} FROM {source}"
        params += its_params
        if table is Reservation:
            steps.append(f"made AS ({insert} RETURNING id AS {RESERVATION})")
            source = "changed, made"
        else:
            steps.append(f"new_{table._meta.model_name} AS ({insert})")
    made = RESERVATION if change.reserve else "NULL"
    result = f"SELECT {VALUE}, {CURRENCY}, {NOW}, {made} FROM {source}"
    return f"WITH {', '.join(steps)} {result}", params


def _mariadb(change: Change, update: SQL, new: Records) -> SQL:
    """Return a block that runs an UPDATE, and the inserts if that finds its row."""
    connection = change.connection
    sql = change.counter.sql(connection)
    chosen, keys = change.counter.among(connection, list(change.amounts))
    steps = [
        f"SELECT {sql.column}, {sql.currency}, {Clock.sql(connection)}"
        f" INTO {VALUE}, {CURRENCY}, {NOW} FROM {sql.table} WHERE {chosen}"
    ]
    params = [*update[1], *keys]
    for table, row in new.items():
        values, its_params = records.spell(row.values())
        target = into(connection, table, row)
        steps.append(f"INSERT {target} VALUES ({', '.join(values)})")
        params += its_params
        if table is Reservation:
            steps.append(f"SET {RESERVATION} = LAST_INSERT_ID()")
    return MARIADB_BLOCK.format(update=update[0], then="; ".join(steps)), params


def confirm(connection: BaseDatabaseWrapper, reservation: Reservation) -> bool:
    """Confirm a reservation of one row, if it is held and as the instance knows it."""
    if connection.vendor == "sqlite" or len(json.loads(reservation.reserved)) != 1:
        return False
    # The CONCAT keeps the planner off the index of all that are held. It gives up if
    # it has waited for an extension: to go on then could deadlock.
    as_known = (
        f"id = %s AND CONCAT(state, '') = '{HELD}' AND reserved = %s"
        " AND COALESCE(expires, 0) = %s"
        f" AND COALESCE(expires > {Clock.sql(connection)}, true)"
    )
    expires = to_microseconds(reservation.expires) or 0
    test = as_known, [reservation.pk, reservation.reserved, expires]
    sell = _sell_on_mysql if connection.vendor == "mysql" else _sell_on_postgresql
    if (now := sell(connection, reservation.pk, test)) is None:
        return False
    remember(reservation, {"state": CONFIRMED, "ended": now})
    records.announce_ended(connection.alias, [reservation.pk])
    return True


def _sell_on_postgresql(connection: BaseDatabaseWrapper, pk: int, test: SQL) -> Any:
    rows = run(
        connection,
        f"WITH sold AS (DELETE FROM {SHARES} WHERE reservation_id = %s AND EXISTS"
        f" (SELECT FROM {RESERVATIONS} WHERE {test[0]} FOR NO KEY UPDATE) RETURNING 1)"
        f" UPDATE {RESERVATIONS} SET state = '{CONFIRMED}',"
        f" ended = {Clock.sql(connection)}"
        " WHERE id = %s AND EXISTS (SELECT FROM sold) RETURNING ended",
        [pk, *test[1], pk],
    )
    return rows[0][0] if rows else None


def _sell_on_mysql(connection: BaseDatabaseWrapper, pk: int, test: SQL) -> Any:
    find = f"SELECT id, {Clock.sql(connection)} FROM {SHARES} WHERE reservation_id = %s"
    if len(shares := run(connection, find, [pk])) != 1:
        return None
    ((share, now),) = shares
    end = f"UPDATE {RESERVATIONS} SET state = '{CONFIRMED}', ended = %s WHERE {test[0]}"
    with transaction.atomic(connection.alias, savepoint=False):
        with connection.cursor() as cursor:
            cursor.execute(end, [now, *test[1]])
            if not cursor.rowcount:
                return None
            cursor.execute(f"DELETE FROM {SHARES} WHERE id = %s", [share])
            if cursor.rowcount:
                return now
        # The share has just gone. This undoes the UPDATE, for less than a savepoint.
        records.update(connection, Reservation, [pk], state=HELD, ended=None)
    return None


def sold_out(change: Change) -> Exception | None:
    """Find a refusal without a lock, so that buyers who come too late form no queue."""
    if not change.adds_to_one_row or change.where or change.currency:
        return None
    ((pk, amount),) = change.amounts.items()
    if amount > 0 or reads_from_snapshot(change.connection):
        return None
    question = _has_expired_shares(change)
    row = change.counter.read(change.connection, [pk], question).get(pk)
    if row is None or row.floor is None or row.matches:
        return None
    if (free := subtract(row.value, row.floor)) >= negate(amount):
        return None
    return change.insufficient([Shortage(pk, negate(amount), free)])
