"""Connects the core to Django's connections, routers, settings and test runner."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from django.core.signals import setting_changed
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from django_distlock.backends.base import BaseBackend
from django_distlock.compat import connections as compat
from django_distlock.compat.cursors import around_unwrapped_methods
from django_distlock.db.raw import lock_file
from django_distlock.locks import runtime
from django_distlock.locks.events import open_blocks
from django_distlock.locks.guard import active_blocks, guard_of

_database_names: dict[str, object] = {}

# A replica may not have the last holder's work yet.
compat.read_from_primary_when(lambda: bool(open_blocks.get() and active_blocks()))


@receiver(setting_changed)
def _setting_changed(setting: str, **kwargs: Any) -> None:
    if setting in {"DISTLOCK", "CACHES", "DATABASES"}:
        runtime.forget()


@receiver(connection_created)
def watch_connection(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    def on_this_database(backend: BaseBackend) -> bool:
        return backend.database == connection.alias

    def leave_test_database(name: str) -> None:
        runtime.close(on_this_database)
        if connection.vendor == "sqlite":
            for suffix in "", "-wal", "-shm":
                Path(lock_file(name) + suffix).unlink(missing_ok=True)

    around_unwrapped_methods(connection, lambda db, sql: guard_of(db).around(sql))
    guard = guard_of(connection)
    guard.transaction.connected()
    if not guard.uses_fence:
        return
    name = connection.settings_dict["NAME"]
    if _database_names.get(connection.alias) != name:
        _database_names[connection.alias] = name
        # The test runner has put another database behind the alias.
        runtime.forget(lambda b: on_this_database(b) and b.database_name != name)
    compat.before_test_database_goes(connection, leave_test_database)
