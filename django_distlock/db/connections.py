"""Side connections: to a Django database, but outside the caller's transaction.

The database backends keep locks, lease rows and listings on these. Unlike Django's
own connections, they never wait for an answer for longer than ``io_timeout``, and
their sockets can be handed to an event loop. They take whole statements and no
parameters, since only numbers and hex digits are ever sent.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from django_distlock.compat import drivers
from django_distlock.db.raw import ON_PRIMARY, sqlstate
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import disown_socket
from django_distlock.utils.waiting import wait_for_socket

Rows = Sequence[Sequence[Any]]

#: Seconds that connecting may always take, however short the caller's io_timeout is.
MIN_CONNECT_TIMEOUT = 1.0
NOT_PRIMARY = "so its locks would exclude nobody. Connect to the primary"
STANDBY = f"the server is a standby in recovery, {NOT_PRIMARY}"


class StatementError(OSError):
    """Connecting or a statement failed. ``code`` is the server's, if it gave one."""

    def __init__(self, message: object, code: object = None) -> None:
        super().__init__(str(message))
        self.code = code


class SideConnection(ABC):
    """Every failure is an ``OSError``, and silence is a ``TimeoutError``."""

    @abstractmethod
    def transact(self, statements: Sequence[str], io_timeout: float) -> Rows:
        """Run statements as one transaction, in one request.

        The transaction thus never waits for this process. Return the last
        statement's rows or, if it is a write, ``[[row count]]``.
        """

    def measure_load(self, io_timeout: float) -> float:
        """Return the share of the server's connections that are in use."""
        return 0.0

    @abstractmethod
    def close(self) -> None: ...

    def disown(self) -> None:  # noqa: B027
        """Cut the connection loose in a forked child."""


class ServerConnection(SideConnection):
    """A connection whose answer can be read later than its statement was sent."""

    fd = -1
    #: The server's own number for the connection. A proxy's handshake has another.
    server_id = 0
    #: Whether a pooler stands between us and the server.
    pooled = False
    #: On MySQL, the name that the server has for the database.
    database = ""

    def __init__(
        self, template: BaseDatabaseWrapper, options: dict[str, Any], seconds: float
    ) -> None:
        """Connect as Django would for ``template``, but with these ``OPTIONS``."""
        self.driver: Any = template.Database  # type: ignore[attr-defined]
        self.alias = template.alias
        seconds = max(seconds, MIN_CONNECT_TIMEOUT)
        try:
            self.raw = drivers.connect(template, options, seconds)
        except (self.driver.Error, Error) as error:
            raise StatementError(error) from error

    @abstractmethod
    def prepare(self, io_timeout: float) -> None:
        """Learn what there is to know of a new connection and its server."""

    @abstractmethod
    def send(self, sql: str, io_timeout: float) -> None: ...

    @abstractmethod
    def receive(self, io_timeout: float) -> Rows: ...

    @abstractmethod
    def drain(self, io_timeout: float) -> None:
        """Skip the answer, if one is due, that a timeout or an interrupt left."""

    def run(self, sql: str, io_timeout: float) -> Rows:
        self.send(sql, io_timeout)
        return self.receive(io_timeout)

    def close(self) -> None:
        self.fd = -1
        with suppress(self.driver.Error):
            self.raw.close()

    def disown(self) -> None:
        if self.fd >= 0:
            disown_socket(self.fd)


def _await_socket(fd: int, seconds: float, *, writing: bool = False) -> None:
    if not wait_for_socket(fd, seconds, writing=writing):
        raise TimeoutError("no answer in time")


class PostgreSQLConnection(ServerConnection):
    #: The server, the role and the database can each have a limit. Inside a
    #: transaction, statistics are a snapshot until it is cleared.
    LOAD = """
        SELECT pg_stat_clear_snapshot();
        SELECT GREATEST(
            count(*)::float / (current_setting('max_connections')::int
                - current_setting('superuser_reserved_connections')::int),
            count(*) FILTER (WHERE usename = session_user)::float / (
                SELECT NULLIF(rolconnlimit, 0) FROM pg_roles
                WHERE rolname = session_user),
            count(*) FILTER (WHERE datname = current_database())::float / (
                SELECT NULLIF(datconnlimit, 0) FROM pg_database
                WHERE datname = current_database())
        ) FROM pg_stat_activity WHERE datid IS NOT NULL
    """

    def __init__(
        self, template: BaseDatabaseWrapper, io_timeout: float, **extra: Any
    ) -> None:
        options = {
            "connect_timeout": max(2, math.ceil(io_timeout)),  # libpq's least is 2.
            "fallback_application_name": "distlock",
            **template.settings_dict["OPTIONS"],
            **extra,
        }
        for unwanted in "pool", "isolation_level":
            options.pop(unwanted, None)
        self.preamble = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
        if role := options.get("assume_role"):
            # Django has set it for the session, which a pooler does not keep.
            self.preamble += f"SET LOCAL ROLE {template.ops.quote_name(role)};"
        # libpq tries a list of hosts in turn, and gives each the whole timeout.
        hosts = str(template.settings_dict["HOST"] or options.get("host"))
        seconds = io_timeout + hosts.count(",") * float(options["connect_timeout"] or 0)
        super().__init__(template, options, seconds)

    def prepare(self, io_timeout: float) -> None:
        self.fd = self.raw.fileno()
        # A proxy's handshake may give another version than the server's.
        ((pid, standby, version),) = self.run(
            "SELECT pg_backend_pid(), pg_is_in_recovery(),"
            " current_setting('server_version_num')",
            io_timeout,
        )
        if standby:
            raise StatementError(STANDBY)
        self.version = int(version)
        self.server_id = int(pid)
        self.pooled = self.server_id != self.raw.info.backend_pid

    def transact(self, statements: Sequence[str], io_timeout: float) -> Rows:
        # The statements of one message are one transaction, with no BEGIN.
        return self.run(self.preamble + ";".join(statements), io_timeout)

    def measure_load(self, io_timeout: float) -> float:
        if self.pooled:  # Then a client's connection is not one of the server's.
            return 0.0
        return float(self.run(self.LOAD, io_timeout)[0][0])


class Psycopg2Connection(PostgreSQLConnection):
    def __init__(self, template: BaseDatabaseWrapper, io_timeout: float) -> None:
        seconds = max(io_timeout, MIN_CONNECT_TIMEOUT)
        extensions = template.Database.extensions  # type: ignore[attr-defined]
        factory = drivers.psycopg2_factory(
            extensions, lambda raw: self._finish(raw, seconds)
        )
        super().__init__(template, io_timeout, connection_factory=factory)

    def prepare(self, io_timeout: float) -> None:
        if not self.raw.async_:
            raise ImproperlyConfigured(
                f"The ENGINE of database {self.alias!r} ignores OPTIONS, as"
                " those with a pool of their own do. Add an alias for the same database"
                " with Django's ENGINE, and name it in DISTLOCK's LOCATION."
            )
        # A tracer may have put a proxy around the connection, which psycopg2's own
        # classes refuse. A cursor knows the real one, whose renewals are not traced.
        self.raw = self.raw.cursor().connection
        self.cursor = self.driver.extensions.cursor(self.raw)
        super().prepare(io_timeout)

    def send(self, sql: str, io_timeout: float) -> None:
        try:
            self.cursor.execute(ON_PRIMARY + sql)
        except self.driver.Error as error:
            raise StatementError(error) from error

    def receive(self, io_timeout: float) -> Rows:
        try:
            self._finish(self.raw, io_timeout)
        except self.driver.Error as error:
            raise StatementError(error, sqlstate(error)) from error
        cursor = self.cursor
        return cursor.fetchall() if cursor.description else [[cursor.rowcount]]

    def drain(self, io_timeout: float) -> None:
        with suppress(self.driver.Error):
            self._finish(self.raw, io_timeout)

    def _finish(self, raw: Any, io_timeout: float) -> None:
        deadline = monotonic() + io_timeout
        states = self.driver.extensions
        while (state := raw.poll()) != states.POLL_OK:
            writing = state == states.POLL_WRITE
            _await_socket(raw.fileno(), deadline - monotonic(), writing=writing)


class Psycopg3Connection(PostgreSQLConnection):
    """Uses libpq's own interface, as psycopg's cursors cannot time out."""

    BOOLEAN = 16

    def send(self, sql: str, io_timeout: float) -> None:
        try:
            self.raw.pgconn.send_query((ON_PRIMARY + sql).encode())
            self._flush(monotonic() + io_timeout)
        except self.driver.Error as error:
            raise StatementError(error) from error

    def receive(self, io_timeout: float) -> Rows:
        try:
            result = self._last_result(monotonic() + io_timeout)
        except self.driver.Error as error:
            raise StatementError(error) from error
        pq = self.driver.pq
        if result.status == pq.ExecStatus.FATAL_ERROR:
            code = result.error_field(pq.DiagnosticField.SQLSTATE)
            message = result.error_message.decode(errors="replace")
            raise StatementError(message.removeprefix("ERROR:"), code and code.decode())
        if result.status != pq.ExecStatus.TUPLES_OK:
            return [[result.command_tuples]]
        return [
            [self._value(result, row, column) for column in range(result.nfields)]
            for row in range(result.ntuples)
        ]

    def drain(self, io_timeout: float) -> None:
        deadline = monotonic() + io_timeout
        with suppress(self.driver.Error):
            self._flush(deadline)
            self._last_result(deadline)

    def _flush(self, deadline: float) -> None:
        while self.raw.pgconn.flush():
            _await_socket(self.fd, deadline - monotonic(), writing=True)

    def _last_result(self, deadline: float) -> Any:
        libpq = self.raw.pgconn
        last = None
        while True:
            while libpq.is_busy():
                _await_socket(self.fd, deadline - monotonic())
                libpq.consume_input()
            if (result := libpq.get_result()) is None:
                return last
            last = result

    def _value(self, result: Any, row: int, column: int) -> str | bool:
        text: str = (result.get_value(row, column) or b"").decode()
        return text == "t" if result.ftype(column) == self.BOOLEAN else text


class MySQLConnection(ServerConnection):
    """For MySQL and MariaDB, through mysqlclient or PyMySQL."""

    #: Seconds for a read or write that stalls midway, inside the driver.
    STALL_TIMEOUT = 5
    DEADLOCK = 1213
    FOUND_ROWS = 2
    MULTI_STATEMENTS = 1 << 16
    #: The limits that protect people at a prompt would refuse or cut our statements.
    #: Only MariaDB runs the comment, whatever version it or a proxy reports.
    PREPARE = f"""
        SET SESSION sql_safe_updates = 0, sql_select_limit = {2**64 - 1};
        SELECT CONNECTION_ID(), IFNULL(DATABASE(), ''), 0 /*M! + 1 */ AS mariadb,
            @@log_bin AND @@binlog_format = 'STATEMENT', @@read_only, @@innodb_read_only
    """

    #: Unlike libpq, these drivers do not know whether an answer is due, or half read.
    answer_due = False
    reading = False

    def __init__(self, template: BaseDatabaseWrapper, io_timeout: float) -> None:
        options = template.settings_dict["OPTIONS"]
        flags = options.get("client_flag", self.FOUND_ROWS) | self.MULTI_STATEMENTS
        own = {
            "client_flag": flags,
            "connect_timeout": max(1, math.ceil(io_timeout)),
            "read_timeout": self.STALL_TIMEOUT,
            "write_timeout": self.STALL_TIMEOUT,
        }
        super().__init__(template, options | own, io_timeout)

    def prepare(self, io_timeout: float) -> None:
        if self.driver.__name__ == "pymysql":
            self.raw = drivers.PyMySQLAdapter(self.raw)
        self.fd = self.raw.fileno()
        (row,) = self.run(self.PREPARE, io_timeout)
        self.server_id, self.database, self.mariadb, logs_statements, *read_only = row
        # Under READ COMMITTED, InnoDB refuses writes that are logged as statements.
        self.isolation = "REPEATABLE READ" if logs_statements else "READ COMMITTED"
        for setting in read_only:
            refuse_read_only(setting)

    def transact(self, statements: Sequence[str], io_timeout: float) -> Rows:
        begin = f"SET TRANSACTION ISOLATION LEVEL {self.isolation}; BEGIN"
        sql = ";".join(["SELECT @@read_only", begin, *statements, "COMMIT"])
        deadline = monotonic() + io_timeout
        while True:
            try:
                self.send(sql, io_timeout)
                results = self.results(io_timeout)
                break
            except StatementError as error:
                # Gap locks, or a write on another Galera node, have rolled it back.
                if error.code != self.DEADLOCK or monotonic() > deadline:
                    raise
        # The server itself lets a privileged user write despite read_only.
        refuse_read_only(results[0][0][0])
        return results[-2]

    def measure_load(self, io_timeout: float) -> float:
        self.send(
            "SHOW GLOBAL STATUS LIKE 'Threads_connected';"
            " SELECT @@max_connections, @@max_user_connections",
            io_timeout,
        )
        ((_, connected),), ((limit, users_limit),) = self.results(io_timeout)
        load: float = int(connected) / limit
        if users_limit > 0:
            ((own,),) = self.run(
                "SELECT COUNT(*) FROM information_schema.processlist"
                " WHERE user = SUBSTRING_INDEX(USER(), '@', 1)",
                io_timeout,
            )
            load = max(load, own / users_limit)
        return load

    def send(self, sql: str, io_timeout: float) -> None:
        if self.answer_due or self.reading:
            # It would be taken for this statement's answer, and could grant a lock.
            raise StatementError("the last statement's answer has not been read")
        try:
            self.answer_due = True
            self.raw.send_query(sql)
        except self.driver.Error as error:
            raise StatementError(error) from error

    def receive(self, io_timeout: float) -> Rows:
        return self.results(io_timeout)[-1]

    def drain(self, io_timeout: float) -> None:
        if self.reading:
            raise StatementError("an answer was read only in part")
        if self.answer_due:
            with suppress(StatementError):
                self.results(io_timeout)

    def results(self, io_timeout: float) -> list[Rows]:
        """Read the answer to each of the statements that were sent together."""
        _await_socket(self.fd, io_timeout)
        raw = self.raw
        results = []
        self.reading = True
        self.answer_due = False
        try:
            raw.read_query_result()
            while True:
                rows = raw.store_result()
                results.append(rows.fetch_row(0) if rows else [[raw.affected_rows()]])
                if raw.next_result() != 0:
                    break
        except self.driver.Error as error:
            self.reading = False
            raise StatementError(error, error.args[0]) from error
        self.reading = False
        return results


def refuse_read_only(setting: object) -> None:
    """Raise unless MySQL's ``@@read_only`` is off, which some servers spell out."""
    if setting not in (0, "OFF"):
        raise StatementError(f"the server has read_only on, {NOT_PRIMARY}")


#: By the name of the module that Django's backend uses.
DRIVERS: dict[str, type[Psycopg2Connection | Psycopg3Connection | MySQLConnection]] = {
    "psycopg2": Psycopg2Connection,
    "psycopg": Psycopg3Connection,
    "MySQLdb": MySQLConnection,
    "pymysql": MySQLConnection,
}


def driver_name(wrapper: Any) -> str:
    return str(wrapper.Database.__name__)


def open_connection(
    template: BaseDatabaseWrapper, io_timeout: float
) -> ServerConnection:
    """Open a side connection to the database that a wrapper is configured for."""
    connection = DRIVERS[driver_name(template)](template, io_timeout)
    try:
        connection.prepare(io_timeout)
    except BaseException:
        connection.close()
        raise
    return connection
