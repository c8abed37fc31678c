"""Commands and web servers, run as users run them."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

from tests.support.servers import HOST, eventually, free_port
from tests.support.sites import current_site


def python(*args, **options):
    return started([sys.executable, "-m", *args], **options)


@contextmanager
def started(command, env=(), **options):
    environment = os.environ | {
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "TEST_SITE": json.dumps(current_site()),
    }
    with subprocess.Popen(
        list(map(str, command)),
        env=environment | dict(env),
        start_new_session=True,
        text=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def await_port(process, port):
    def listening():
        assert process.poll() is None, "the server has ended"
        with suppress(OSError), socket.create_connection((HOST, port), 1):
            return True

    eventually(listening, 60)
    return port


def web_server(launch, kind):
    """Start a server with several workers, and return its port."""
    port = free_port()
    if kind == "uvicorn":
        command = ["uvicorn", "tests.app.web:asgi", "--host", HOST, "--port", port]
        command += ["--workers", 2, "--log-level", "warning"]
    else:
        module = "green" if kind == "gevent" else "web"
        command = ["gunicorn", f"tests.app.{module}:wsgi", "--bind", f"{HOST}:{port}"]
        command += ["--preload", "--workers", 3, "--worker-class", kind]
        command += ["--threads", 4, "--no-control-socket", "--log-level", "warning"]
    return await_port(launch(*command), port)


def post(port, path, **headers):
    connection = HTTPConnection(HOST, port, timeout=60)
    try:
        connection.request(
            "POST", path, b"{}", {k.replace("_", "-"): v for k, v in headers.items()}
        )
        response = connection.getresponse()
        return response.status, response.read()
    finally:
        connection.close()
