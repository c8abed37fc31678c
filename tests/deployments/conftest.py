import select
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from socketserver import StreamRequestHandler, TCPServer

import psutil
import pytest

from tests.deployments import hosts
from tests.support.programs import started
from tests.support.servers import (
    HOST,
    Missing,
    Redis,
    free_port,
    program,
    running,
    udp_twins,
)


@pytest.fixture(scope="session")
def confinement(tmp_path_factory):
    """Build the library that keeps a program from all but the test's own servers."""
    if sys.platform != "linux":
        raise Missing("Linux")
    library = tmp_path_factory.mktemp("confine") / "confine.so"
    source = Path(__file__).with_name("confine.c")
    command = [program("cc"), "-shared", "-fPIC", "-o", library, source, "-ldl"]
    subprocess.run(command, check=True)
    return library


@pytest.fixture
def agent():
    """The port where a tracer expects its agent. It may ask, but must send nothing."""

    class Agent(StreamRequestHandler):
        def handle(self):
            requests.add(self.rfile.readline().strip())

    requests = set()
    port = free_port()
    with TCPServer((HOST, port), Agent) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield port
        server.shutdown()
    assert not select.select([udp_twins[port]], [], [], 0)[0], "metrics were sent"
    # Datadog asks what its agent supports, and has no setting against that.
    assert requests <= {b"GET /info HTTP/1.1", b""}


def own_ports():
    """Return the ports on which this process and its children listen."""
    ports = set()
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections("tcp")
            ports |= {each.laddr.port for each in sockets if each.status == "LISTEN"}
    return ports


@pytest.fixture
def run(confinement, tmp_path):
    """Start a confined program. The test fails if it has tried to reach anything."""
    refused = tmp_path / "refused"
    refused.touch()

    def run(command, env, **options):
        confined = {
            "LD_PRELOAD": str(confinement),
            "CONFINE_PORTS": f",{','.join(map(str, own_ports()))},",
            "CONFINE_LOG": str(refused),
        }
        return stack.enter_context(started(command, env=env | confined, **options))

    with ExitStack() as stack:
        yield run
    assert refused.read_text() == ""


@pytest.fixture
def deploy(store, database, agent, run, tmp_path):
    """Deploy the project. The result calls a function of the workload in a worker."""

    def deploy(host, *, beside="", warm_up=False, keep=False):
        def call(name):
            answer = ask(name)
            assert "error" not in answer, answer["error"]
            return answer["result"]

        queues = running(Redis, "--databases", "1")
        queues.client().flushall()
        env = {
            "DJANGO_SETTINGS_MODULE": "tests.deployments.settings",
            "TEST_BESIDE": beside,
            "TEST_FOLDER": str(tmp_path),
            "TEST_REDIS_URL": queues.url,
            "TEST_AGENT": f"{HOST}:{agent}",
        }
        if warm_up:
            env["TEST_WARM_UP"] = "1"
        if keep:
            env["TEST_KEEP"] = "1"
        ask = hosts.start(host, run, env)
        return call

    return deploy
