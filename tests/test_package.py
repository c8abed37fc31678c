"""The wheel, as a newcomer would use it in a new project."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from django.conf import settings

from tests.support.programs import python

ROOT = Path(__file__).parents[1]

RACE = """
import subprocess, sys
from django_distlock import lock
ask = "from django_distlock import lock; print(lock('a').try_acquire() is None)"
with lock("a") as held:
    assert held.token
    subprocess.run([sys.executable, "manage.py", "shell", "-v0", "-c", ask], check=True)
"""
USERS_TESTS = """
from django.test import TestCase, TransactionTestCase
from django_distlock import atomic_lock, lock

class Locks:
    def test_locks(self):
        with atomic_lock("a"):
            self.assertIsNone(lock("a").try_acquire())
        with lock("a", timeout=0).acquire() as held:
            self.assertTrue(held.token)

class One(Locks, TestCase): pass
class Two(Locks, TransactionTestCase): pass
"""


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    source, target = (tmp_path_factory.mktemp(name) for name in ("source", "site"))
    for name in "setup.cfg", "pyproject.toml", "README.rst", "LICENSE":
        shutil.copy(ROOT / name, source)
    shutil.copytree(ROOT / "django_distlock", source / "django_distlock")
    subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(target)
    return target


@pytest.fixture
def project(installed, tmp_path):
    env = os.environ | {"PYTHONPATH": str(installed)}
    del env["DJANGO_SETTINGS_MODULE"]

    def run(*args):
        return subprocess.check_output(
            [sys.executable, *args], cwd=tmp_path, env=env, text=True
        )

    def add_settings(text):
        with (tmp_path / "new/settings.py").open("a") as file:
            file.write(f"\n{text}\n")

    run("-m", "django", "startproject", "new", ".")
    add_settings("INSTALLED_APPS += ['django_distlock']")
    return run, add_settings


def test_it_has_every_file(installed):
    def files(root):
        paths = (root / "django_distlock").rglob("*.*")
        return {path.relative_to(root) for path in paths if path.suffix != ".pyc"}

    assert files(installed) == files(ROOT)


def test_it_locks_across_processes_with_one_line_of_settings(project):
    run, _ = project
    run("manage.py", "migrate")
    run("manage.py", "makemigrations", "--check")
    assert run("manage.py", "shell", "-v0", "-c", RACE) == "True\n"


@pytest.mark.stores("postgresql", "redis")
def test_it_moves_to_another_store_by_settings_alone(store, project):
    run, add_settings = project
    add_settings(f"DATABASES = {{'default': {store.database!r}}}")
    add_settings(f"DISTLOCK = {settings.DISTLOCK!r}")
    assert run("manage.py", "shell", "-v0", "-c", RACE) == "True\n"


def test_a_users_own_tests_run_and_their_database_is_dropped(
    store, database, project, tmp_path
):
    run, add_settings = project
    test_file = (
        {"TEST": {"NAME": str(tmp_path / "test.db")}} if database == "sqlite" else {}
    )
    add_settings(f"DATABASES = {{'default': {store.database | test_file!r}}}")
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    run("manage.py", "test", "--noinput")
    run("manage.py", "test", "--noinput", "--parallel", "2")
    run("-m", "pytest", "--ds=new.settings", "-W", "error", "-n2")
    assert not list(tmp_path.glob("test*.db*"))


@pytest.mark.stores("redis")
def test_start_up_imports_no_client_and_opens_no_connection(store):
    script = (
        "import django, psutil, sys, threading; django.setup();"
        "import django_distlock.decorators, django_distlock.models;"
        "assert not {'redis', 'kazoo', 'grpc', 'MySQLdb'} & sys.modules.keys();"
        "assert not psutil.Process().net_connections();"
        "assert threading.active_count() == 1"
    )
    with python("timeit", "-n1", "-r1", script) as process:
        assert process.wait(60) == 0
