"""Throwaway servers, on free loopback ports.

Their programs come from PATH. To test another build, set TEST_POSTGRESQL, TEST_MYSQL
(MySQL or MariaDB), TEST_REDIS (Redis or Valkey), TEST_PGBOUNCER or TEST_ETCD to the
folder that holds its ``bin``, or TEST_ZOOKEEPER to a folder of jars.
``tests/fetch-servers`` unpacks the newest builds.
"""

import atexit
import functools
import glob
import os
import pwd
import random
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

HOST = "127.0.0.1"
#: For each variable, the programs that it points to, with their other names.
PROGRAMS = {
    "TEST_POSTGRESQL": dict.fromkeys(
        ["postgres", "initdb", "pg_basebackup", "pg_isready", "psql"], ()
    ),
    "TEST_MYSQL": {
        "mariadbd": ("mysqld",),
        "mariadb": ("mysql",),
        "mariadb-install-db": (),
    },
    "TEST_REDIS": {"redis-server": ("valkey-server",)},
    "TEST_PGBOUNCER": {"pgbouncer": ()},
    "TEST_ETCD": {"etcd": ()},
}


class Missing(Exception):
    """A server, or its client, is not installed."""


def program(name):
    variable = next((key for key in PROGRAMS if name in PROGRAMS[key]), "")
    names = [name, *PROGRAMS.get(variable, {}).get(name, ())]
    chosen = os.environ.get(variable)
    prefix = chosen or "/usr"
    folders = [
        f"{prefix}/bin" if chosen else os.environ["PATH"],
        f"{prefix}/sbin",
        *sorted(glob.glob(f"{prefix}/lib/postgresql/*/bin"), reverse=True),
    ]
    for each in names:
        if found := shutil.which(each, path=os.pathsep.join(folders)):
            return found
    # Not Missing, or a mistyped folder would look like a run that passed.
    assert not chosen, f"{variable} is {chosen}, which has no {' or '.join(names)}"
    raise Missing(name)


def eventually(condition, timeout=20):
    """Wait for what another process or a server does, and return the result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.01)
    return result


#: For each port that is spoken for, a UDP socket that tells other test processes so.
udp_twins = {}


def free_port():
    # Below the range for outgoing connections, so that a restart finds it free.
    while True:
        port = random.SystemRandom().randrange(10_000, 22_000)
        marker = socket.socket(type=socket.SOCK_DGRAM)
        with socket.socket() as probe, suppress(OSError):
            marker.bind((HOST, port))
            probe.bind((HOST, port))
            udp_twins[port] = marker
            return port
        marker.close()


@functools.cache
def running(server_class, *args):
    """Return this process's one server of a kind."""
    return server_class(*args).start()


class Server:
    def __init__(self, *options):
        """The options are added to the command, where later ones win."""
        self.options = options
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="distlock-"))
        self.process = None
        self.as_user = []
        if os.geteuid() == 0:  # Several servers refuse to run as root.
            nobody = pwd.getpwnam("nobody")
            # Popen(user=...) would fork, and gRPC's fork handlers can abort the child.
            ids = f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}"
            self.as_user = [program("setpriv"), *ids, "--keep-groups"]
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        self._creator = os.getpid()
        atexit.register(self.remove)
        self.prepare()

    env = {}

    def prepare(self):
        """Write what the server needs before its first start."""

    def command(self):
        raise NotImplementedError

    def ready(self):
        with suppress(OSError), socket.create_connection((HOST, self.port), 1):
            return True

    def run(self, *command):
        result = subprocess.run(
            [*self.as_user, *map(str, command)],
            capture_output=True,
            cwd=self.folder,
            text=True,
        )
        return result.returncode == 0

    def launch(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [*self.as_user, *map(str, self.command())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=os.environ | self.env,
            )

    def start(self):
        self.launch()
        return self.wait_until_ready()

    def wait_until_ready(self):
        eventually(lambda: self.process.poll() is not None or self.ready(), 90)
        assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
        return self

    def _signal(self, action):
        """Act on the server, then on its children, which it can no longer make."""
        root = psutil.Process(self.process.pid)
        root.suspend()
        family = [*root.children(recursive=True), root]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                action(member)
        return family

    def kill(self):
        if self.process and self.process.poll() is None:
            family = self._signal(psutil.Process.kill)
            self.process.wait()
            eventually(lambda: not any(map(_alive, family)))

    def freeze(self):
        self._signal(psutil.Process.suspend)

    def thaw(self):
        self._signal(psutil.Process.resume)

    @contextmanager
    def down(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    def remove(self):
        if os.getpid() == self._creator:
            self.kill()
            shutil.rmtree(self.folder, ignore_errors=True)


def _alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


class Redis(Server):
    def __init__(self, *options):
        super().__init__(*options)
        self.url = f"redis://{HOST}:{self.port}/0"

    def command(self):
        basics = ["--port", self.port, "--bind", HOST, "--save", ""]
        return [program("redis-server"), *basics, *self.options]

    def client(self):
        import redis

        return redis.Redis(HOST, self.port)


class PostgreSQL(Server):
    #: Options with which a commit waits for the disk, as in production.
    DURABLE = ("-c", "fsync=on")

    def prepare(self):
        assert self.run(
            program("initdb"), "-D", "data", "-U", "postgres", "-A", "trust", "-N",
            "-E", "UTF8", "--locale=C",
        )  # fmt: skip

    def command(self):
        # A killed server leaves both behind.
        (self.folder / "data/postmaster.pid").unlink(missing_ok=True)
        return [
            program("postgres"), "-D", "data", "-p", self.port, "-h", HOST, "-k", "",
            "-F", "-N", 200, "-c", "dynamic_shared_memory_type=mmap", *self.options,
        ]  # fmt: skip

    def ready(self):
        return self.run(
            program("pg_isready"), "-h", HOST, "-p", self.port, "-U", "postgres"
        )

    @property
    def database(self):
        return {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": "postgres",
            "USER": "postgres",
            "HOST": HOST,
            "PORT": self.port,
        }

    def sql(self, statements):
        """Run statements as the superuser."""
        login = ["-h", HOST, "-p", self.port, "-U", "postgres"]
        assert self.run(program("psql"), "-X", *login, "-c", statements), statements

    @functools.cached_property
    def ordinary_database(self):
        """The same database, for a role that may only read and write rows."""
        grants = ["SELECT, INSERT, UPDATE, DELETE", "USAGE, SELECT"]
        self.sql("CREATE ROLE ordinary LOGIN")
        for rights, kind in zip(grants, ["TABLES", "SEQUENCES"], strict=True):
            self.sql(
                f"GRANT {rights} ON ALL {kind} IN SCHEMA public TO ordinary;"
                f"ALTER DEFAULT PRIVILEGES GRANT {rights} ON {kind} TO ordinary"
            )
        return self.database | {"USER": "ordinary"}


class Standby(PostgreSQL):
    def prepare(self):
        super().prepare()
        assert self.run("touch", "data/standby.signal")


class Replica(PostgreSQL):
    """A standby that follows the server that tests share."""

    def prepare(self):
        login = ["-h", HOST, "-p", running(PostgreSQL).port, "-U", "postgres"]
        copy = program("pg_basebackup"), "-D", "data", "-R", "-N", "-c", "fast"
        assert self.run(*copy, *login)


class Pgpool(Server):
    """In front of the server that tests share, and of a replica."""

    def __init__(self, replica, **settings):
        self.nodes = running(PostgreSQL), replica
        self.settings = settings
        super().__init__()
        self.database = self.nodes[0].database | {"PORT": self.port}

    def prepare(self):
        settings = {
            "backend_clustering_mode": "streaming_replication",
            "listen_addresses": HOST,
            "port": self.port,
            "pcp_listen_addresses": HOST,
            "pcp_port": free_port(),
            "pid_file_name": self.folder / "pid",
            "num_init_children": 12,
            "sr_check_user": "postgres",
            "pool_passwd": "",
        }
        for folder in "socket_dir", "pcp_socket_dir", "wd_ipc_socket_dir", "logdir":
            settings[folder] = self.folder
        for number, node in enumerate(self.nodes):
            settings[f"backend_hostname{number}"] = HOST
            settings[f"backend_port{number}"] = node.port
            # Whatever Pgpool takes for a read goes to the replica.
            settings[f"backend_weight{number}"] = number
        lines = [f"{k} = '{v}'\n" for k, v in (settings | self.settings).items()]
        (self.folder / "pgpool.conf").write_text("".join(lines))
        (self.folder / "pcp.conf").touch()

    def command(self):
        files = "-f", self.folder / "pgpool.conf", "-F", self.folder / "pcp.conf"
        return [program("pgpool"), "-n", *files]

    ready = PostgreSQL.ready


class PgBouncer(Server):
    def __init__(self, size):
        self.size = size
        self.behind = running(PostgreSQL)
        super().__init__()
        self.database = self.behind.database | {
            "PORT": self.port,
            "DISABLE_SERVER_SIDE_CURSORS": True,
        }

    def prepare(self):
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self.behind.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
            f"default_pool_size = {self.size}\nmax_client_conn = 500\n"
            "server_login_retry = 0.1\n"
        )

    def command(self):
        return [program("pgbouncer"), "pgbouncer.ini"]


class MySQL(Server):
    """MariaDB or MySQL, whichever is installed or TEST_MYSQL points to."""

    #: Options with which a commit waits for the disk, as in production.
    DURABLE = ("--innodb-flush-log-at-trx-commit=1",)

    @staticmethod
    def is_mariadb():
        return Path(program("mariadbd")).name == "mariadbd"

    @property
    def prefix(self):
        return Path(program("mariadbd")).resolve().parent.parent

    def basics(self):
        options = [
            "--no-defaults", f"--basedir={self.prefix}",
            f"--datadir={self.folder}/data", f"--tmpdir={self.folder}",
            "--innodb-flush-log-at-trx-commit=2", "--innodb-use-native-aio=0",
        ]  # fmt: skip
        if self.is_mariadb():
            return [*options, "--innodb-log-file-size=8M"]
        return [
            *options, "--innodb-redo-log-capacity=8M", "--skip-log-bin",
            "--mysqlx=OFF", "--secure-file-priv=NULL",
        ]  # fmt: skip

    def prepare(self):
        if self.is_mariadb():
            assert self.run(
                program("mariadb-install-db"), *self.basics(), "--skip-test-db",
                "--auth-root-authentication-method=normal",
            )  # fmt: skip
        else:
            assert self.run(
                program("mariadbd"), *self.basics(), "--initialize-insecure"
            )
        (self.folder / "init.sql").write_text(
            "CREATE DATABASE IF NOT EXISTS distlock CHARACTER SET utf8mb4;\n"
        )

    def command(self):
        return [
            program("mariadbd"), *self.basics(),
            f"--port={self.port}", f"--bind-address={HOST}",
            f"--socket={self.folder}/socket", f"--init-file={self.folder}/init.sql",
            *self.options,
        ]  # fmt: skip

    def _execute(self, statements):
        login = ["--no-defaults", f"--socket={self.folder}/socket", "-uroot"]
        return self.run(program("mariadb"), *login, "-e", statements)

    def ready(self):
        return self._execute("USE distlock")

    def sql(self, statements):
        """Run statements as root."""
        assert self._execute(statements), statements

    @functools.cached_property
    def ordinary_database(self):
        """The same database, for a user who may only read and write rows."""
        self.sql(
            "CREATE USER ordinary@localhost;"
            "GRANT SELECT, INSERT, UPDATE, DELETE ON distlock.* TO ordinary@localhost"
        )
        return self.database | {"USER": "ordinary"}

    @property
    def database(self):
        return {
            "ENGINE": "django.db.backends.mysql",
            "NAME": "distlock",
            "USER": "root",
            "HOST": HOST,
            "PORT": self.port,
        }


class Galera(MySQL):
    """A cluster of one node."""

    def command(self):
        providers = glob.glob(f"{self.prefix}/lib*/galera*/libgalera_smm.so")
        if not (providers and self.is_mariadb()):
            raise Missing("galera")
        options = f"gmcast.listen_addr=tcp://{HOST}:{free_port()};gcache.size=1M"
        return [
            *super().command(), "--wsrep-on=ON", f"--wsrep-provider={providers[0]}",
            "--wsrep-new-cluster", "--wsrep-cluster-address=gcomm://",
            f"--wsrep-node-address={HOST}", f"--wsrep-provider-options={options}",
            "--binlog-format=row",
        ]  # fmt: skip


class SQLite(Server):
    """No server at all: just a folder for the file."""

    def start(self):
        return self

    @property
    def database(self):
        return {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": str(self.folder / "db.sqlite3"),
            "OPTIONS": {"init_command": "PRAGMA synchronous = OFF"},
        }
