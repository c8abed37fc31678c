"""MySQL's and MariaDB's named locks: the SQL for ``backends.sessions``."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence

from django_distlock.backends.sessions import SessionBackend
from django_distlock.backends.sessions.session import (
    WAIT_IO_TIMEOUT,
    ServerLock,
    SessionClaim,
    SideSession,
)
from django_distlock.db.connections import (
    MySQLConnection,
    ServerConnection,
    StatementError,
    refuse_read_only,
)
from django_distlock.db.raw import mysql_name
from django_distlock.exceptions import BackendUnavailable
from django_distlock.utils.keys import number
from django_distlock.utils.waiting import Pause

#: A negative timeout means "for ever" only on MySQL, so ask for a long one.
LONGEST_WAIT = 86_400 * 365
QUERY_INTERRUPTED = 1317
NO_SUCH_CONNECTION = 1094


class NamedLockSession(SideSession):
    """The server's limit on idle connections is the lease.

    A failover can make a server read-only under a live connection, and named locks
    would go on working there. So each grant and renewal asks again.
    """

    HARMLESS_ERRORS = frozenset({QUERY_INTERRUPTED})
    connection: MySQLConnection
    #: Short, as the server may have become read-only during the wait.
    confirm_after = 0.1

    def try_sql(self, key: int, shared: bool) -> str:
        return f"(GET_LOCK({mysql_name(key)}, 0) <=> 1)"

    def free_sql(self, key: int) -> str:
        return f"(IS_FREE_LOCK({mysql_name(key)}) <=> 1)"

    def ask(self, expression: str, io_timeout: float) -> int:
        self.connection.send(f"SELECT {expression} AS n, @@read_only", io_timeout)
        [[(answer, read_only)]] = self.connection.results(io_timeout)
        refuse_read_only(read_only)
        return int(answer)

    def unlock(self, locks: Sequence[ServerLock], io_timeout: float) -> None:
        calls = ", ".join([f"RELEASE_LOCK({mysql_name(key)})" for key, _ in locks])
        self.connection.send(f"DO {calls}", io_timeout)
        self.connection.results(io_timeout)

    def block(self, key: int, claim: SessionClaim) -> Generator[Pause, None, bool]:
        seconds = max(0.001, min(claim.remaining(), LONGEST_WAIT))
        if not self.connection.mariadb:
            # MySQL counts whole seconds, so the wait may have to be cancelled.
            seconds = math.ceil(seconds)
        sql = f"SELECT GET_LOCK({mysql_name(key)}, {seconds:.3f}) AS n"
        return self.run_wait(sql, key, claim)

    def finish_wait(self) -> bool:
        try:
            [[(answer,)]] = self.connection.results(WAIT_IO_TIMEOUT)
        except StatementError as error:
            if error.code != QUERY_INTERRUPTED:
                raise
            self.connection.run("DO RELEASE_ALL_LOCKS()", WAIT_IO_TIMEOUT)
            return False
        return bool(answer == 1)


class MySQLBackend(SessionBackend):
    VENDOR = "mysql"

    supports_shared = False
    # MariaDB has served waiters in order in every test; neither server promises to.
    supports_fairness = False

    def key(self, name: str) -> int:
        # Named locks are server-wide, so the database's name is a part of the key.
        if self.db.name is None:
            self.ping()
        return number(f"{self.db.name}/{self.prefix}", name)

    def new_session(
        self, connection: ServerConnection, io_timeout: float
    ) -> SideSession:
        assert isinstance(connection, MySQLConnection)
        limit = "max_statement_time" if connection.mariadb else "max_execution_time"
        if connection.run(
            f"SET SESSION wait_timeout = {math.ceil(self.lease)}, {limit} = 0;"
            " SHOW VARIABLES WHERE Variable_name = 'wsrep_on' AND Value = 'ON'"
            " OR Variable_name = 'pxc_strict_mode'",
            io_timeout,
        ):
            raise self.config.error(
                "on Galera, a named lock is local to one node. Set BACKEND to"
                ' "django_distlock.backends.table.TableBackend".'
            )
        return NamedLockSession(connection, self)

    def owners(
        self, keys: Sequence[int], io_timeout: float | None = None
    ) -> set[tuple[int, int]]:
        calls = ", ".join(f"IFNULL(IS_USED_LOCK({mysql_name(key)}), 0)" for key in keys)
        ((found,),) = self.db.transact(
            f"SELECT CONCAT_WS(',', {calls}) AS owners", io_timeout=io_timeout
        )
        sessions = map(int, found.split(","))
        return {pair for pair in zip(keys, sessions, strict=True) if pair[1]}

    def live_connections(self, io_timeout: float | None = None) -> set[int]:
        rows = self.db.transact(
            "SELECT id FROM information_schema.processlist", io_timeout=io_timeout
        )
        return {int(server_id) for (server_id,) in rows}

    def kill(self, server_id: int) -> None:
        try:
            self.db.transact(f"KILL {server_id:d}")
        except BackendUnavailable as error:
            if getattr(error.__cause__, "code", None) != NO_SUCH_CONNECTION:
                raise

    def cancel(self, server_id: int) -> None:
        self.db.transact(f"KILL QUERY {server_id:d}", io_timeout=WAIT_IO_TIMEOUT)

    def rest(self) -> None:
        self.close()  # The server would end them after a lease, and log it.
