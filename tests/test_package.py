"""The package as a newcomer installs it, and uses it in a new project."""

import inspect
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from django.conf import settings

from tests.support.programs import python
from tests.test_docs import blocks, use_README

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
README_MODEL = """
from django.db import models
from django_distlock.models import StockMixin, VersionedMixin

class Product(StockMixin, VersionedMixin):
    price = models.IntegerField(default=0)
"""
PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A clone, but with the changes that are not committed yet."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ".gitignore", "setup.cfg", "pyproject.toml", "README.rst", "LICENSE":
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "django_distlock", folder / "django_distlock")
    git = ["git", "-C", folder, "-c", "user.name=Tests", "-c", "user.email="]
    for command in "init -q", "add .", "commit -q --no-gpg-sign -m Everything":
        subprocess.run([*git, *command.split()], check=True)
    return folder


@pytest.fixture(scope="session")
def installed(repository, tmp_path_factory):
    """A folder with the wheel in it, for use with this environment's clients."""
    wheels = tmp_path_factory.mktemp("wheels")
    target = tmp_path_factory.mktemp("site")
    subprocess.run([*PIP, "wheel", "--no-deps", "-w", wheels, repository], check=True)
    (wheel,) = wheels.iterdir()
    subprocess.run([*PIP, "install", "--no-deps", "-t", target, wheel], check=True)
    return target


def new_project(folder, python, path=""):
    env = os.environ | {"PYTHONPATH": str(path)}
    del env["DJANGO_SETTINGS_MODULE"]

    def run(*args):
        return subprocess.check_output([python, *args], cwd=folder, env=env, text=True)

    def add_settings(text):
        with (folder / "new/settings.py").open("a") as file:
            file.write(f"\n{text}\n")

    run("-m", "django", "startproject", "new", ".")
    add_settings("INSTALLED_APPS += ['django_distlock']")
    return run, add_settings


@pytest.fixture
def project(installed, tmp_path):
    return new_project(tmp_path, sys.executable, installed)


def files(root):
    paths = (root / "django_distlock").rglob("*.*")
    return {path.relative_to(root) for path in paths if path.suffix != ".pyc"}


def follow_the_readme(folder, run, add_settings):
    """Return the folder that the new project has imported this package from."""
    (folder / "shop").mkdir()
    (folder / "shop/models.py").write_text(README_MODEL)
    add_settings("INSTALLED_APPS += ['shop']")
    run("manage.py", "migrate", "--run-syncdb")
    arguments = ", ".join(inspect.signature(use_README).parameters)
    script = [
        "import django_distlock; from shop.models import Product",
        "Product.objects.create(pk=7, stock=5)",
        *blocks("README", "python"),
        inspect.getsource(use_README),
        f"use_README({arguments})",
        RACE,
        "print(django_distlock.__path__[0])",
    ]
    output = run("manage.py", "shell", "-v0", "-c", "\n".join(script))
    excludes_another_process, package = output.splitlines()
    assert excludes_another_process == "True"
    return Path(package).parent


def test_a_wheel_has_every_file_and_runs_the_readme(installed, project, tmp_path):
    run, add_settings = project
    assert follow_the_readme(tmp_path, run, add_settings) == installed
    assert files(installed) == files(ROOT)
    run("manage.py", "makemigrations", "--check")


def test_a_git_url_brings_all_that_the_readme_needs(repository, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    url = f"git+{repository.as_uri()}"
    command = [*PIP, "--python", python, "install", "--no-compile", url]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": ""})
    found = follow_the_readme(tmp_path, *new_project(tmp_path, python))
    assert found.is_relative_to(tmp_path / "env")
    assert files(found) == files(ROOT)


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
    # Django's own apps would take most of the time, with their migrations.
    add_settings("INSTALLED_APPS = ['django_distlock']; MIDDLEWARE = []")
    (tmp_path / "new/urls.py").write_text("urlpatterns = []")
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
