"""Points this process's default database and DISTLOCK at real servers."""

from contextlib import contextmanager

from django.conf import settings
from django.core.management import call_command
from django.db import connections
from django.test import override_settings

from django_distlock.locks import runtime

_migrated = set()


def current_site():
    """Return what another process needs to join this one."""
    return dict(connections.settings["default"]), getattr(settings, "DISTLOCK", {})


@contextmanager
def site(database, distlock):
    before = connections.settings["default"], connections["default"]
    filled = connections.configure_settings({"default": dict(database)})
    connections.settings["default"] = filled["default"]
    del connections["default"]
    try:
        with override_settings(DISTLOCK=distlock):
            try:
                yield
            finally:
                runtime.close()
    finally:
        connections["default"].close()
        connections.settings["default"], connections["default"] = before


def migrate_once():
    database = connections.settings["default"]
    if (key := (database["NAME"], database["PORT"])) not in _migrated:
        call_command("migrate", run_syncdb=True, verbosity=0)
        _migrated.add(key)
        if connections["default"].vendor == "postgresql":
            # Its sequences do not skip the small ids that some tests give their rows.
            connections["default"].cursor().execute(
                "SELECT setval(oid, nextval(oid) + 100000) FROM pg_class"
                " WHERE relkind = 'S' AND starts_with(relname, 'app_')"
            )


@contextmanager
def alias(name, **changes):
    connections.settings[name] = connections.settings["default"] | changes
    try:
        yield connections[name]
    finally:
        connections[name].close()
        del connections[name], connections.settings[name]
