"""Until the app is used, it changes nothing in a project. Then it works at once."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.support.sites import current_site

SET_UP = """
import json, sys, threading
import django
from django.conf import settings

database, distlock, apps = json.loads(sys.argv[1])
settings.configure(
    DATABASES={"default": database}, DISTLOCK=distlock, INSTALLED_APPS=apps
)
django.setup()
from django.db import connection, connections, router, transaction

def run(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
"""
LOOK = """
from django.db.backends import utils
from django.db.backends.base.creation import BaseDatabaseCreation
from django.db.models import Manager, Model, QuerySet
from django.db.models.sql.compiler import SQLCompiler

def count_calls():
    calls = []
    sys.setprofile(lambda frame, event, arg: calls.append(event))
    with transaction.atomic():
        run("SELECT 1")
    sys.setprofile(None)
    return calls.count("call")

def origin(value):
    code = getattr(value, "__code__", None)
    return code.co_filename if code else type(value).__module__

def is_ours(name, value):
    return "distlock" in name or "django_distlock" in origin(value)

count_calls()
own = connections["default"]
targets = [own, *type(own).__mro__[:-1], router, type(router), BaseDatabaseCreation]
targets += [utils.CursorWrapper, utils.CursorDebugWrapper, SQLCompiler]
targets += [Manager, Model, QuerySet]
print(json.dumps({
    "calls": count_calls(),
    "patched": [n for t in targets for n, v in vars(t).items() if is_ours(n, v)],
    "wrappers": len(own.execute_wrappers),
    "threads": threading.active_count(),
    "modules": [name for name in sys.modules if name.startswith("django_distlock")],
}))
"""


def project(script, apps=("django_distlock",)):
    site = json.dumps([*current_site(), apps])
    command = [sys.executable, "-c", SET_UP + textwrap.dedent(script), site]
    return json.loads(
        subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    )


@pytest.mark.usefixtures("database")
def test_an_app_that_is_not_used_patches_nothing_and_imports_little():
    with_it = project(LOOK)
    without_it = project(LOOK, apps=[])
    assert 0 < len(with_it.pop("modules")) <= 35
    assert without_it.pop("modules") == []
    assert with_it == without_it
    in_use = project(f"{FIRST_LOCK}\nwith lock('a'): pass\n{LOOK}")
    assert {"_execute", "db_for_read", "_commit"} <= set(in_use["patched"])


FIRST_LOCK = """
from django_distlock import LockLost, StaleSnapshot, lock, testing

def is_free():
    held = lock("a").try_acquire()
    return bool(held) and not held.release()
"""


@pytest.mark.usefixtures("database")
def test_a_first_lock_inside_an_open_transaction_lasts_until_its_end():
    script = """
    with transaction.atomic():
        run("INSERT INTO app_tally (value) VALUES (1)")
        with lock("a"):
            run("UPDATE app_tally SET value = 2")
        inside = is_free()
    print(json.dumps([inside, is_free()]))
    """
    assert project(FIRST_LOCK + textwrap.dedent(script)) == [False, True]


@pytest.mark.stores("postgresql", "mysql", "redis")
@pytest.mark.parametrize("has_read", [False, True])
def test_and_knows_whether_that_has_read_from_a_snapshot(store, database, has_read):
    level = "repeatable read"
    if database == "postgresql":
        from django.db.backends.postgresql.psycopg_any import IsolationLevel

        level = int(IsolationLevel.REPEATABLE_READ)
    store.configure({"OPTIONS": {"isolation_level": level}})
    script = f"""
    try:
        with transaction.atomic():
            if {has_read}:
                run("SELECT count(*) FROM app_tally")
            with lock("a"):
                run("UPDATE app_tally SET value = 2")
        print("false")
    except StaleSnapshot:
        print("true")
    """
    assert project(FIRST_LOCK + textwrap.dedent(script)) is has_read


@pytest.mark.usefixtures("database")
def test_a_first_lock_guards_a_connection_that_another_thread_had_opened():
    script = """
    from concurrent.futures import ThreadPoolExecutor
    from contextvars import copy_context

    other = ThreadPoolExecutor(1)
    other.submit(run, "SELECT 1").result()
    try:
        with lock("a"):
            testing.lose("a")
            write = other.submit(copy_context().run, run, "DELETE FROM app_tally")
            print(json.dumps(type(write.exception()).__name__))
    except LockLost:
        pass
    """
    assert project(FIRST_LOCK + textwrap.dedent(script)) == "LockLost"
