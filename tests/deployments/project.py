"""What servers and workers load, as they would a project's wsgi.py or celery.py."""

import os
import threading
from contextlib import suppress
from pathlib import Path

# Tracers must start before Django is imported.
import tests.deployments.settings  # noqa: F401

# isort: split
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import connection

from django_distlock import LockTimeout, lock
from django_distlock.utils.process import is_uwsgi_master

wsgi = get_wsgi_application()
asgi = get_asgi_application()

from tests.app.models import Tally  # noqa: E402
from tests.deployments.workload import perform  # noqa: E402

if "TEST_WARM_UP" in os.environ:
    with lock("warm-up", timeout=60):
        if is_uwsgi_master():  # A wait has threads of its own.
            with suppress(LockTimeout):
                lock("warm-up", timeout=0.2).acquire()
        Tally.objects.count()
    connection.close()
    if is_uwsgi_master():
        threads = [each.name for each in threading.enumerate()]
        Path(os.environ["TEST_FOLDER"], "threads").write_text(" ".join(threads))

if "TEST_KEEP" in os.environ:
    kept = lock("kept").acquire()

if "TEST_CELERY" in os.environ:
    from celery import Celery

    url = os.environ["TEST_REDIS_URL"]
    app = Celery(broker=url, backend=url)
    app.task(perform, name="perform")
