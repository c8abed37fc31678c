"""Imported once by the process that peers are forked from, to make them start fast."""

import gc
import importlib
import os
from contextlib import suppress

import django

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tests.settings")
django.setup()
for module in (
    "cloudpickle",
    "django.test",
    "hypothesis.stateful",
    "pytest",
    "rest_framework.test",
    "tests.support.locks",
    "tests.support.stores",
    "django_distlock.decorators",
    "django_distlock.jobs.decorators",
    "django_distlock.operations.recorder",
    "django_distlock.testing",
    "django_distlock.locks",
    "django_distlock.backends.database",
    "django_distlock.backends.etcd",
    "django_distlock.backends.zookeeper",
    "django_distlock.backends.redis",
    "django_distlock.backends.redlock",
    "django.db.backends.postgresql.base",
    "django.db.backends.mysql.base",
):
    with suppress(ImportError, django.core.exceptions.ImproperlyConfigured):
        importlib.import_module(module)
# Or a peer's first collection of garbage would copy all of this process's memory.
gc.freeze()
