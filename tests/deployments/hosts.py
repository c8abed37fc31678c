"""Starts each server or worker, and gives a function that has it do one thing."""

import json
import os
import sys
import sysconfig
from functools import partial

from tests.support.programs import await_port, post
from tests.support.servers import HOST, eventually, free_port

PROJECT = "tests.deployments.project"
UWSGI = (
    f"uwsgi --master --processes 3 --http-socket {HOST}:PORT --module {PROJECT}:wsgi"
)
GUNICORN = f"gunicorn {PROJECT}:wsgi --bind {HOST}:PORT --no-control-socket"
GRANIAN = f"granian --host {HOST} --port PORT --workers 2 --respawn-failed-workers"
#: The commands of the web servers.
WEB = {
    "uwsgi": UWSGI,
    "uwsgi-threads": f"{UWSGI} --threads 2",
    "uwsgi-lazy": f"{UWSGI} --lazy-apps",
    "uwsgi-hooks": f"{UWSGI} --py-call-uwsgi-fork-hooks",
    "gunicorn": f"{GUNICORN} --preload --workers 3",
    "uvicorn": f"uvicorn {PROJECT}:asgi --host {HOST} --port PORT --workers 2",
    "granian": f"{GRANIAN} --interface wsgi --blocking-threads 4 {PROJECT}:wsgi",
    "granian-asgi": f"{GRANIAN} --interface asginl {PROJECT}:asgi",
}


def start(host, run, env):
    """``run(command, env)`` starts a program."""
    if host in WEB:
        return web_server(host, run, env)
    return {"celery": celery, "rq": rq}[host](run, env)


def _command(text):
    program, *arguments = text.split()
    return [os.path.join(sysconfig.get_path("scripts"), program), *arguments]


def web_server(host, run, env):
    def ask(name):
        status, body = post(port, f"/{name}")
        assert status == 200, body
        return json.loads(body)

    port = free_port()
    command = _command(WEB[host].replace("PORT", str(port)))
    if host.startswith("uwsgi"):
        command += ["--virtualenv", sys.prefix]
    await_port(run(command, env), port)
    return ask


def celery(run, env):
    from celery import Celery

    def ask(name):
        sent = app.send_task("perform", [name])
        # Its result backend is not for use by several threads, except to poll.
        eventually(
            partial(app.backend.client.exists, f"celery-task-meta-{sent.id}"), 60
        )
        return app.backend.get_result(sent.id)

    url = env["TEST_REDIS_URL"]
    app = Celery(broker=url, backend=url)
    app.conf.task_ignore_result = False
    command = _command(
        f"celery -A {PROJECT}:app worker --pool prefork --concurrency 3"
        " --prefetch-multiplier 1 --without-gossip --without-mingle"
    )
    run(command, env | {"TEST_CELERY": "1"})
    return ask


def rq(run, env):
    from redis import Redis
    from rq import Queue

    def ask(name):
        job = queue.enqueue(f"{PROJECT}.perform", name)
        return eventually(partial(job.return_value, refresh=True), 60)

    url = env["TEST_REDIS_URL"]
    queue = Queue(connection=Redis.from_url(url))
    for _ in range(2):  # Each forks for every job, from a process with the project.
        run(_command(f"rq worker --url {url} --config {PROJECT}"), env)
    return ask
