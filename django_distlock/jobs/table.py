"""The statements that every job and keyed request makes, each one round trip.

They are plain SQL because the ORM cannot say whether an INSERT met a conflict without
spoiling the transaction, puts BEGIN and COMMIT around a DELETE, and takes longer to
build these queries than the database takes to run them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from django_distlock.models.tables import Clock, Rerun

M = TypeVar("M", bound=Model)
Columns = dict[str, Any]

REQUESTED = f"EXISTS (SELECT 1 FROM {Rerun._meta.db_table} WHERE job = %s)"


@dataclass(frozen=True)
class FromNow:
    """As the value of a column: the database's time, plus some microseconds."""

    offset: int = 0


@dataclass(frozen=True)
class Reading(Generic[M]):
    #: The database's time.
    now: int
    #: The rows that are stored, by id.
    rows: dict[str, M]
    #: Whether the first id has a ``Rerun``, if that was asked.
    rerun_requested: bool


class Table(Generic[M]):
    """Each write returns whether it has changed a row."""

    def __init__(self, model: type[M], using: str) -> None:
        self.model = model
        self.using = using
        self.name = model._meta.db_table

    @property
    def connection(self) -> BaseDatabaseWrapper:
        return connections[self.using]  # It differs from thread to thread.

    def read(self, ids: list[str], *, with_reruns: bool = False) -> Reading[M]:
        connection = self.connection
        names = [field.attname for field in self.model._meta.fields]
        requested = REQUESTED if with_reruns else "0"
        with connection.cursor() as cursor:
            # The join gives one row with the time, even if none is stored.
            cursor.execute(
                f"SELECT {Clock.sql(connection)}, {requested}, {', '.join(names)}"
                f" FROM (SELECT 1) AS one LEFT JOIN {self.name}"
                f" ON id IN ({', '.join(['%s'] * len(ids))})",
                [ids[0], *ids] if with_reruns else ids,
            )
            found = cursor.fetchall()
        rows = [self.model.from_db(self.using, names, r[2:]) for r in found if r[2]]
        return Reading(found[0][0], {row.pk: row for row in rows}, bool(found[0][1]))

    def insert(self, id: str, columns: Columns, unless_requested: bool = False) -> bool:
        values, params = self._values({"id": id} | columns)
        source = f"VALUES ({', '.join(values)})"
        if unless_requested:
            source = f"SELECT {', '.join(values)} FROM (SELECT 1) AS one"
            source += f" WHERE NOT {REQUESTED}"
            params.append(id)
        row = f"{self.name} (id, {', '.join(columns)}) {source}"
        if self.connection.vendor == "mysql":
            return self._write(f"INSERT IGNORE INTO {row}", params)
        return self._write(f"INSERT INTO {row} ON CONFLICT DO NOTHING", params)

    def update(self, columns: Columns, **where: Any) -> bool:
        values, params = self._values(columns)
        changes = ", ".join(map("{} = {}".format, columns, values))
        return self._write(f"UPDATE {self.name} SET {changes}", params, **where)

    def delete(self, **where: Any) -> bool:
        return self._write(f"DELETE FROM {self.name}", [], **where)

    def _values(self, columns: Columns) -> tuple[list[str], list[Any]]:
        """Return the SQL for each value, and the parameters that go with it."""
        values = []
        params = []
        for value in columns.values():
            if isinstance(value, FromNow):
                values.append(f"{Clock.sql(self.connection)} + {value.offset:d}")
            else:
                values.append("%s")
                params.append(value)
        return values, params

    def _write(self, sql: str, params: list[Any], **where: Any) -> bool:
        if where:
            sql += " WHERE " + " AND ".join(f"{name} = %s" for name in where)
        with transaction.mark_for_rollback_on_error(self.using):
            with self.connection.cursor() as cursor:
                cursor.execute(sql, [*params, *where.values()])
                return bool(cursor.rowcount)
