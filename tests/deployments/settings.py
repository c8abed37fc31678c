"""For the deployed project. The tests themselves use ``tests.settings``."""

import ctypes
import json
import os

from tests.deployments import beside

# This raises unless confine.c is loaded, so that no tracer ever starts without it.
ctypes.c_int.in_dll(ctypes.CDLL(None), "is_confined")

SECRET_KEY = "tests"
ALLOWED_HOSTS = ["127.0.0.1"]
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django_distlock",
    "tests.app",
]
DATABASES = {}
DATABASES["default"], DISTLOCK = json.loads(os.environ["TEST_SITE"])
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
MIDDLEWARE = []
ROOT_URLCONF = "tests.deployments.workload"

if package := os.environ.get("TEST_BESIDE"):
    getattr(beside, package)(globals())
