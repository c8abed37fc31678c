import socket
import subprocess
import sys

import pytest

from tests.support.servers import HOST

TRY_PORTS = """
import socket, sys

allowed, other = (("127.0.0.1", int(port)) for port in sys.argv[1:])
socket.create_connection(allowed)
sys.stdin.read()
for attempt in (
    lambda: socket.create_connection(other),
    lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", other),
    lambda: socket.getaddrinfo("localhost", None, flags=socket.AI_NUMERICHOST),
):
    try:
        attempt()
    except OSError:
        continue
    sys.exit(1)
"""


def test_a_deployment_reaches_only_the_servers_that_it_was_given(run, tmp_path):
    with socket.create_server((HOST, 0)) as given, socket.socket() as other:
        other.bind((HOST, 0))  # It does not listen yet, and so is not among them.
        port = other.getsockname()[1]
        command = [sys.executable, "-c", TRY_PORTS, given.getsockname()[1], port]
        program = run(command, {}, stdin=subprocess.PIPE)
        other.listen()
        program.communicate(timeout=60)
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
    refused = tmp_path / "refused"
    assert program.returncode == 0
    assert refused.read_text() == f"address {HOST} {port}\n" * 2 + "name localhost 0\n"
    refused.write_text("")
