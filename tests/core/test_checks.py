from io import StringIO

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import models
from django.test.utils import isolate_apps

from django_distlock.checks import check_fence_tables, check_managers
from django_distlock.models import StockMixin, VersionField
from tests.contract.test_fence import without_the_table

LOCMEM = {"BACKEND": "django_distlock.backends.locmem.LocMemBackend"}


def check_ids(**options):
    return [message.id for message in checks.run_checks(tags=["distlock"], **options)]


def test_local_memory_is_flagged_for_production_only(settings, monkeypatch):
    settings.DISTLOCK = {"default": LOCMEM}
    assert check_ids() == []
    assert check_ids(include_deployment_checks=True) == ["distlock.W002"]
    monkeypatch.delattr("django.core.mail.outbox")
    assert check_ids() == check_ids(include_deployment_checks=True) == ["distlock.W002"]


@pytest.mark.stores("sqlite")
def test_sqlites_transaction_mode_is_checked(store):
    assert check_ids(include_deployment_checks=True) == ["distlock.W005"]
    assert check_ids() == []
    store.configure({"ATOMIC_REQUESTS": True})
    assert check_ids() == check_ids(include_deployment_checks=True) == ["distlock.W005"]
    store.configure({"OPTIONS": {"transaction_mode": "immediate"}})
    assert check_ids(include_deployment_checks=True) == []


@pytest.mark.stores("redis")
def test_checks_connect_only_when_asked(store):
    def complains(*options):
        out = StringIO()
        call_command("check", *options, stderr=out, stdout=out)
        return "distlock.W007" in out.getvalue()

    asked = "--deploy", "--database=default"
    assert not complains(*asked)
    with store.server.down():
        assert [complains(), *map(complains, asked), complains(*asked)] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "strategies",
    [
        ["x"],
        {"app.Nothing": "default"},
        {"app.Item": "typo"},
        {"app.Entry": "default"},
        {"app.Tally": "optimistic"},
    ],
)
def test_bad_strategies_are_an_error(settings, strategies):
    settings.DISTLOCK_STRATEGIES = strategies
    assert check_ids() == ["distlock.E002"]


@pytest.fixture
def declare():
    with isolate_apps("tests.app") as registry:

        def declare(name, *bases, **fields):
            return type(name, bases, fields | {"__module__": "tests.app.models"})

        declare.app = registry.get_app_config("app")
        yield declare


def test_a_second_or_nullable_version_is_an_error(declare):
    for name, fields in {
        "Two": {"one": VersionField(), "other": VersionField()},
        "Nullable": {"version": VersionField(null=True)},
    }.items():
        model = declare(name, models.Model, **fields)
        assert [message.id for message in model.check()] == ["distlock.E003"]


def test_a_manager_that_would_not_guard_is_an_error(declare):
    declare("Fine", StockMixin, objects=models.Manager())
    model = declare("Versioned", models.Model, version=VersionField())
    assert check_managers([declare.app]) == []
    model._meta.default_manager = models.Manager()
    assert [(m.id, m.obj) for m in check_managers([declare.app])] == [
        ("distlock.E004", model)
    ]


def test_a_manager_that_needs_a_request_does_not_break_the_checks(declare):
    class PerTenant(models.Manager):
        def get_queryset(self):
            raise LookupError

    declare("Tenanted", StockMixin, objects=PerTenant())
    assert check_managers([declare.app]) == []


def test_a_counter_on_a_parents_column_is_refused(declare):
    parent = declare("Parent", models.Model, count=models.IntegerField())
    with pytest.raises(ImproperlyConfigured, match="on the model that has app.Parent"):
        declare("Child", StockMixin, parent, stock_field="count")


@pytest.mark.stores("postgresql", "mysql")
def test_a_database_that_takes_no_fence_records_is_flagged(database):
    def ids():
        found = check_fence_tables(databases=["default"])
        return [message.id for message in found]

    assert ids() == []
    with without_the_table():
        assert ids() == ["distlock.W012"]
