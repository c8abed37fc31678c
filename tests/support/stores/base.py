import importlib.util

from tests.support.servers import Missing, SQLite, running

STORES = {}


class Store:
    """A backend on its server, with a database for the data that it guards."""

    #: The class's path, after "django_distlock.backends.".
    backend = "database.DatabaseBackend"
    #: Python packages that it needs.
    clients = ()
    #: What has ``down()`` and ``frozen()``; None if there is no server to fail.
    server = None
    database_server = None
    across_processes = True
    #: Whether it runs the whole contract, or only tests that name it.
    whole_contract = True

    def __init_subclass__(cls, name=None):
        if name:
            cls.name = name
            STORES[name] = cls

    def __init__(self):
        for client in self.clients:
            if not any(map(importlib.util.find_spec, client.split("|"))):
                raise Missing(client)

    @property
    def database(self):
        return running(SQLite).database

    def settings(self):
        """Return LOCATION and OPTIONS."""
        return {}

    def entry(self, **overrides):
        backend = f"django_distlock.backends.{self.backend}"
        return {"BACKEND": backend, **self.settings(), **overrides}

    def forget_locks(self):
        """Have the store drop all locks, behind their holders' backs."""
        raise NotImplementedError

    def size(self):
        """Count the keys, nodes, rows or locks that the store has."""
        raise NotImplementedError
