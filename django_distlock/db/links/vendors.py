"""Which link goes with which database."""

from __future__ import annotations

from django.db import NotSupportedError
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.db.links.base import Link
from django_distlock.db.links.mysql import MySQLLink
from django_distlock.db.links.postgresql import postgresql_link_class
from django_distlock.db.links.sqlite import SQLiteLink

VENDORS = ("postgresql", "mysql", "sqlite")


def link_class(wrapper: BaseDatabaseWrapper) -> type[Link]:
    if wrapper.vendor == "postgresql":
        return postgresql_link_class(wrapper)
    if wrapper.vendor == "mysql":
        return MySQLLink
    if wrapper.vendor == "sqlite":
        return SQLiteLink
    raise NotSupportedError(
        f"Database {wrapper.alias!r} is not PostgreSQL, MySQL or SQLite."
    )
