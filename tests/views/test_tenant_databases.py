"""``DISTLOCK_TENANT``, and routers that go by context. For schemas, see packages."""

from contextvars import ContextVar

import pytest
from django.contrib.auth.models import User
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections, transaction
from django.http import HttpResponse

from django_distlock import exactly_once, held_locks, lock, no_overlap, once, testing
from django_distlock.decorators import idempotent
from django_distlock.models.tables import Job, Rerun, StoredResponse
from tests.app.models import Entry
from tests.views.test_idempotent import request
from tests.views.test_unknown_outcomes import EntriesElsewhere

pytestmark = pytest.mark.stores("postgresql")
context = ContextVar("context", default=None)
current = context.get
RECORDS = Job, Rerun, StoredResponse


class ByContext:
    def __init__(self, *models):
        self.models = models

    def db_for_write(self, model, **hints):
        return context.get() if model in self.models else None


@pytest.fixture
def routed(other_database, settings):
    """Have a router send some models to the database that the context names."""
    with connections["other"].schema_editor() as editor:
        for model in RECORDS:
            editor.create_model(model)
    return lambda *models: setattr(settings, "DATABASE_ROUTERS", [ByContext(*models)])


def within(value, function):
    before = context.set(value)
    try:
        return function()
    finally:
        context.reset(before)


def as_a_request(work, user=None):
    def call():
        sent = request()
        sent.user = user
        return idempotent(scope="test")(lambda _: HttpResponse(work()))(sent).text

    return call


KINDS = {
    "request": as_a_request,
    "exactly_once": exactly_once("refund:7"),
    "once": once("job", per="1h"),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def runs_for(contexts, decorator):
    """Call in each context, and return those in which it ran, and the answers."""
    runs = []
    call = decorator(lambda: runs.append(current()) or str(current()))
    return runs, [within(value, call) for value in contexts]


@each_kind
def test_a_router_of_the_projects_own_models_makes_no_tenants(routed, kind):
    routed(Entry)
    assert runs_for(["other", "default", None], KINDS[kind])[0] == ["other"]


@pytest.mark.parametrize("decorator", [*KINDS.values(), no_overlap("sync")])
def test_a_router_of_the_records_is_refused_until_the_project_says(routed, decorator):
    routed(*RECORDS)
    with pytest.raises(ImproperlyConfigured, match="DISTLOCK_TENANT.*function.*None"):
        within("other", decorator(pytest.fail))


def test_so_is_a_router_that_gives_each_database_its_user_1(routed):
    routed(User)
    with pytest.raises(ImproperlyConfigured, match="auth.User.*DISTLOCK_TENANT"):
        within("other", as_a_request(pytest.fail, User(pk=1)))


@each_kind
@pytest.mark.parametrize("order", [["other", "default"], ["default", "other"]])
def test_with_no_tenants_it_runs_once_wherever_it_is_routed(
    routed, settings, kind, order
):
    routed(*RECORDS)
    settings.DISTLOCK_TENANT = None
    assert runs_for(order * 2, KINDS[kind])[0] == order[:1]


@each_kind
@pytest.mark.parametrize("models", [RECORDS, ()])
def test_each_named_tenant_has_its_own_run(routed, settings, kind, models):
    routed(*models)
    settings.DISTLOCK_TENANT = f" {__name__}.current "
    tenants = [None, "other", "default"]
    runs, answers = runs_for(tenants * 2, KINDS[kind])
    assert runs == tenants
    repeats = [None] * 3 if kind == "once" else answers[:3]
    assert answers == [*map(str, tenants), *repeats]


def test_a_tenants_lock_has_its_name_and_no_other(database, settings):
    settings.DISTLOCK_TENANT = current
    job = once("job", per=0.001)(lambda: [each.name for each in held_locks()])
    assert within(7, job) == ["7/job"]


@pytest.mark.parametrize("setting", ["no.such", "", 7, object, bool])
def test_a_setting_that_names_no_tenant_is_refused(database, settings, setting):
    settings.DISTLOCK_TENANT = setting
    with pytest.raises(ImproperlyConfigured, match="DISTLOCK_TENANT"):
        once("job", per="1h")(pytest.fail)()


@pytest.mark.usefixtures("database")
def test_a_misspelt_setting_is_pointed_out(settings):
    settings.DISTLOCK_TENANTS = "myapp.tenants.current"
    assert "distlock.W009" in [message.id for message in checks.run_checks()]


def test_fixed_routing_is_no_tenant_and_a_plain_lock_keeps_a_job_out(
    other_database, settings
):
    settings.DATABASE_ROUTERS = [EntriesElsewhere()]
    job = once("job", per="1h")(lambda: held_locks()[0].name)
    with lock("job").acquire():
        assert job() is None
    assert job() == "job"


@pytest.mark.parametrize("commits_for", ["a", "b"])
def test_a_rerun_that_waits_for_a_commit_never_runs_for_another_tenant(
    database, settings, commits_for
):
    def request_in_a_transaction():
        with transaction.atomic(), testing.busy("a/sync"):
            within("a", sync)

    settings.DISTLOCK_TENANT = current
    runs = []
    sync = no_overlap("sync")(lambda: runs.append(current()))
    within(commits_for, request_in_a_transaction)
    left = Rerun.objects.count()
    assert (runs, left) == {"a": (["a"], 0), "b": ([], 1)}[commits_for]
