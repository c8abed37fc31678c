import sqlite3
from contextlib import closing
from contextvars import Context

from django.db import OperationalError, connections

from django_distlock.backends.mysql import NO_SUCH_CONNECTION
from django_distlock.locks import get_backend
from tests.support.servers import MySQL, PgBouncer, PostgreSQL, running
from tests.support.stores.base import Store


def sql(statement):
    """Run a statement outside whatever transaction or block the test is in."""
    return Context().run(_on_new_connection, statement)


def _on_new_connection(statement):
    with closing(connections.create_connection("default")) as connection:
        cursor = connection.cursor()
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


class OnPostgreSQL(Store):
    clients = ("psycopg2|psycopg",)
    database_server = property(lambda self: running(PostgreSQL))

    @property
    def database(self):
        return running(PostgreSQL).database


class OnMariaDB(Store):
    clients = ("MySQLdb",)
    database_server = property(lambda self: running(MySQL))

    @property
    def database(self):
        return running(MySQL).database


class LocMem(Store, name="locmem"):
    backend = "locmem.LocMemBackend"
    across_processes = False

    def size(self):
        return len(get_backend().memory.queues)


class Table(Store):
    backend = "table.TableBackend"
    sql = staticmethod(sql)

    def forget_locks(self):
        self.sql("DELETE FROM django_distlock_lease")
        self.sql("DELETE FROM django_distlock_counter")

    def size(self):
        return sum(
            self.sql(f"SELECT COUNT(*) FROM django_distlock_{table}")[0][0]
            for table in ("lease", "counter")
        )


class SQLiteDefault(Table, name="sqlite"):
    backend = Store.backend

    def sql(self, statement):
        get_backend().ping()  # It makes the file.
        path = f"{self.database['NAME']}.locks"
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()


class PostgreSQLTable(Table, OnPostgreSQL, name="table-postgresql"):
    server = property(lambda self: running(PostgreSQL))


class MariaDBTable(Table, OnMariaDB, name="table-mysql"):
    server = property(lambda self: running(MySQL))


class Advisory(OnPostgreSQL, name="postgresql"):
    server = property(lambda self: running(PostgreSQL))

    def forget_locks(self):
        sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM (SELECT DISTINCT pid FROM"
            " pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 1)"
            " AS holders"
        )

    def size(self):
        return sql(
            "SELECT (SELECT COUNT(*) FROM pg_locks WHERE locktype = 'advisory')"
            " + (SELECT COUNT(*) FROM django_distlock_notice)"
        )[0][0]


class Pooled(Advisory, name="pgbouncer"):
    server = property(lambda self: running(PgBouncer, 30))

    @property
    def database(self):
        return self.server.database


class Named(OnMariaDB, name="mysql"):
    server = property(lambda self: running(MySQL))

    def holders(self):
        if not MySQL.is_mariadb():
            return sql(
                "SELECT processlist_id FROM performance_schema.metadata_locks"
                " JOIN performance_schema.threads ON thread_id = owner_thread_id"
                " WHERE object_type = 'USER LEVEL LOCK' AND lock_status = 'GRANTED'"
            )
        if not sql("SHOW TABLES FROM information_schema LIKE 'METADATA_LOCK_INFO'"):
            sql("INSTALL SONAME 'metadata_lock_info'")
        return sql(
            "SELECT thread_id FROM information_schema.metadata_lock_info"
            " WHERE lock_type = 'User lock'"
        )

    def forget_locks(self):
        for (session,) in set(self.holders()):
            try:
                sql(f"KILL {session}")
            except OperationalError as error:
                if error.args[0] != NO_SUCH_CONNECTION:  # It may have ended by itself.
                    raise

    def size(self):
        notices = sql("SELECT COUNT(*) FROM django_distlock_notice")[0][0]
        return len(self.holders()) + notices
