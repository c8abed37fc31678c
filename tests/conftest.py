import gc
import os
import secrets
import signal
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from django_distlock.db.fences.eraser import eraser
from django_distlock.operations.recorder import current_recorder
from tests.support.fence import delete_records
from tests.support.peers import Peer
from tests.support.programs import python
from tests.support.servers import Missing
from tests.support.sites import migrate_once, site
from tests.support.stores import STORES

hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
hypothesis_settings.load_profile("seeded")

# A shell's background job ignores it, and so would every program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

DATABASES = ("sqlite", "postgresql", "mysql")
# It needs servers and tracers of its own: see tox.ini.
collect_ignore = ["deployments"]


def pytest_configure(config):
    config.addinivalue_line("markers", "full: run only with --full")
    config.addinivalue_line("markers", "soak: set on each test that --full changes")


def pytest_addoption(parser):
    parser.addoption(
        "--store",
        action="append",
        choices=[*sorted(STORES), "none"],
        help='test only on this store, or with "none" what uses no store; repeatable',
    )
    parser.addoption(
        "--full", action="store_true", help="run faults and soaks at length"
    )
    parser.addoption(
        "--server-side-binding",
        action="store_true",
        help="turn on that option of psycopg 3; use it with --store postgresql",
    )
    parser.addoption("--seed", type=int, default=1, help="for the schedule of faults")


@pytest.fixture
def scale(request):
    """Choose between the size for every run and the size for ``--full``."""
    return lambda short, full: full if request.config.getoption("full") else short


def pytest_generate_tests(metafunc):
    given = metafunc.definition.iter_markers("parametrize")
    if any(marker.kwargs.get("indirect") == ["store"] for marker in given):
        return  # The test pairs its own cases with stores.
    if "store" in metafunc.fixturenames:
        if marker := metafunc.definition.get_closest_marker("stores"):
            names = marker.args
        elif "database" in metafunc.fixturenames:
            names = DATABASES
        else:
            names = [name for name, store in STORES.items() if store.whole_contract]
        if {"spawn", "launch"} & set(metafunc.fixturenames):
            names = [name for name in names if STORES[name].across_processes]
        metafunc.parametrize("store", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    def store_of(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("store", "none")

    for item in items:
        if "scale" in item.fixturenames or item.get_closest_marker("full"):
            item.add_marker("soak")
    if not config.getoption("full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    if wanted := config.getoption("store"):
        items[:] = [item for item in items if store_of(item) in wanted]
    # Each worker gets tests that are next to each other, and so starts few servers.
    items.sort(key=store_of)


def pytest_collection_finish():
    # Or each full collection of garbage would go through thousands of tests.
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Leave out what needs a missing server, except in CI, where that is a failure."""
    report = yield
    missing = call.excinfo and call.excinfo.errisinstance(Missing)
    if missing and os.environ.get("CI") != "true":
        report.outcome = "skipped"
        report.longrepr = (
            "tests",
            0,
            f"left out: {call.excinfo.value} is not installed",
        )
    return report


@pytest.fixture
def store(request, django_db_blocker):
    """Make a real store the default backend. ``store.configure()`` changes settings."""
    store = STORES[request.param]()
    # So that what one test leaves to expire is never in the way of another.
    store.prefix = secrets.token_hex(4)
    with django_db_blocker.unblock(), ExitStack() as stack:

        def configure(database=(), **overrides):
            stack.close()
            entry = store.entry(**{"KEY_PREFIX": store.prefix} | overrides)
            database = store.database | dict(database)
            if request.config.getoption("server_side_binding"):
                binding = {"server_side_binding": True}
                database["OPTIONS"] = binding | database.get("OPTIONS", {})
            stack.enter_context(site(database, {"default": entry}))

        store.configure = configure
        configure()
        migrate_once()
        yield store
        # Or their threads would connect in the middle of a later test.
        eraser.flush()
        current_recorder().flush()


@pytest.fixture
def database(store):
    """Run on each database, with its default backend, and start with no rows."""
    from django.apps import apps
    from django.db import connection

    tables = [
        model._meta.db_table for model in apps.get_models(True) if model._meta.managed
    ]
    tables.append("django_distlock_fence")  # It has no model.
    with connection.constraint_checks_disabled(), connection.cursor() as cursor:
        cursor.execute("BEGIN")
        for table in tables:
            if not table.startswith(("auth_permission", "django_content_type")):
                cursor.execute(f"DELETE FROM {connection.ops.quote_name(table)}")
        cursor.execute("COMMIT")
    if connection.vendor == "sqlite":
        delete_records()
    return connection.vendor


@pytest.fixture
def spawn(store):
    """Start other processes on the same store, and kill them afterwards."""
    peers = []

    def spawn(function, *args, **options):
        peers.append(Peer(function, *args, **options))
        return peers[-1]

    yield spawn
    for peer in peers:
        peer.close()


@pytest.fixture
def launch(store):
    """Start ``python -m ...`` on the same store, and kill it afterwards."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(python(*args, **options))
