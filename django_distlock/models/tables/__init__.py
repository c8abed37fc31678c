"""The app's own tables, and the database's clock that dates their rows."""

from __future__ import annotations

from typing import Any

from django.db import NotSupportedError, models

from django_distlock.db.raw import NOW
from django_distlock.models.tables.history import ForcedRelease, HistoryRow
from django_distlock.models.tables.jobs import Job, Rerun, StoredResponse
from django_distlock.models.tables.locks import Lock

__all__ = [
    "Clock",
    "ForcedRelease",
    "HistoryRow",
    "Job",
    "Lock",
    "Rerun",
    "StoredResponse",
]


class Clock(models.Expression):
    """The database's time in microseconds since 1970, whatever the time zone."""

    #: How many microseconds ``testing.advance()`` has moved it on, in this process.
    ahead = 0

    def __init__(self) -> None:
        super().__init__(output_field=models.BigIntegerField())

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        return self.sql(connection), ()

    @classmethod
    def sql(cls, connection: Any) -> str:
        """Return it for a statement that is written by hand. Do not keep the text."""
        if connection.vendor not in NOW:
            raise NotSupportedError(
                f"Database {connection.alias!r} is not PostgreSQL, MySQL or SQLite."
            )
        if cls.ahead:
            return f"({NOW[connection.vendor]} + {cls.ahead})"
        return NOW[connection.vendor]
