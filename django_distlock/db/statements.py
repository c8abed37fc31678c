"""``Statement``: SQL on its way to the driver, classified once for all who ask."""

from __future__ import annotations

from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.compat.cursors import Call, FetchedCursor, orm_select_locks_rows
from django_distlock.db.classify import Kind, Traits, classify, functions_may_write
from django_distlock.db.raw import text_of

_ORM_SELECTS = {
    False: Traits(Kind.READ, leaves_traces=False, is_plain=True),
    True: Traits(Kind.READ, leaves_traces=True, is_plain=True),
}
#: The modules of the cursors that Django makes. A tracer puts its own in their place.
_STOCK_CURSORS = {
    "django.db.backends.postgresql.base",
    "psycopg2.extensions",
    "MySQLdb.cursors",
}


class Statement:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.connection: BaseDatabaseWrapper = call.cursor.db
        #: Whether it has run without an error.
        self.succeeded = False
        #: Whether it is the first of its transaction, and only says how that is to run.
        self.only_configures = False
        self._traits: Traits | None = None
        self._may_write: bool | None = None

    @property
    def text(self) -> str:
        return text_of(self.call.sql, self.connection)

    @property
    def traits(self) -> Traits:
        if self._traits is None:
            locks_rows = orm_select_locks_rows(self.call)
            if locks_rows is None:
                self._traits = classify(self.text, self.connection.vendor)
            else:
                self._traits = _ORM_SELECTS[locks_rows]
        return self._traits

    def may_write(self) -> bool:
        """Return False only if it provably changes no row. It may ask the server."""
        if self._may_write is None:
            traits = self.traits
            self._may_write = traits.kind is Kind.WRITE or functions_may_write(
                traits.functions, self.connection
            )
        return self._may_write

    def may_have_written(self) -> bool:
        """Return, once it has run, whether a row may have changed."""
        if not self.may_write():
            return False
        counts_rows = self.traits.is_plain and not self.text.startswith("INSERT")
        if not (self.succeeded and counts_rows):
            return True
        cursor = self.call.cursor
        if self.connection.vendor == "sqlite" and cursor.description:
            return self.fetch_ahead().has_rows  # It counts rows as they are fetched.
        return bool(cursor.rowcount)

    def can_be_joined(self) -> bool:
        """Return whether SQL of ours can go to the server in the same string.

        Not if a query log or a tracer would then show it as the caller's.
        """
        call = self.call
        if call.method != "execute" or not isinstance(call.sql, str):
            return False
        if self.connection.queries_logged or not self.traits.is_plain:
            return False
        cursor = call.cursor.cursor
        if self.connection.vendor == "mysql":
            cursor = cursor.cursor  # Django has one more wrapper there.
        is_on_server = getattr(cursor, "name", None) is not None
        return type(cursor).__module__ in _STOCK_CURSORS and not is_on_server

    def run(self, sql: str | None = None) -> Any:
        """Run it, or else other SQL with its parameters."""
        result = self.call.proceed(self.call.sql if sql is None else sql)
        self.succeeded = True
        return result

    def fetch_ahead(self) -> FetchedCursor:
        """Finish it by fetching its rows, which the caller can still read."""
        cursor = self.call.cursor
        if isinstance(cursor.cursor, FetchedCursor):
            return cursor.cursor
        return FetchedCursor(cursor)
