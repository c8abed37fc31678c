"""``@idempotent`` views whose work no single transaction covers."""

import os
import signal
from contextlib import suppress
from importlib import import_module

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, connection, connections, transaction
from django.http import Http404, HttpResponse
from django.test import Client
from rest_framework.exceptions import ValidationError

from django_distlock import InsufficientStock, exactly_once, held_locks, testing
from django_distlock.decorators import allow_retry, idempotent, lock_view
from tests.app.models import Entry, Item, Tally
from tests.core.test_cursor_methods import copy_in, on_psycopg3
from tests.support.locks import in_thread
from tests.support.servers import eventually
from tests.support.sites import alias
from tests.support.stores.databases import sql
from tests.views.test_idempotent import counted, request
from tests.views.test_request_state import repeatable_read

in_memory = pytest.mark.django_db


def loose(view, **options):
    return idempotent(scope="test", atomic=False, **options)(view)


def in_a_task(view, **options):
    async def async_view(request):
        return await sync_to_async(view)(request)

    return async_to_sync(idempotent(scope="test", **options)(async_view))


either = pytest.mark.parametrize("guard", [loose, in_a_task])


def is_unknown(response):
    return response.status_code == 409 and b"outcome_unknown" in response.content


@pytest.mark.stores("redis")
@either
def test_a_repeat_does_not_run_beside_a_request_that_lost_its_lock(
    store, database, guard
):
    def order(_):
        Tally.objects.create()
        store.forget_locks()
        assert is_unknown(in_thread(counted(), request()).result(30))
        return HttpResponse("first", status=201)

    assert [guard(order)(request()).content for _ in "12"] == [b"first"] * 2
    assert Tally.objects.count() == 1


def throw(error):
    raise error


class ProviderError(Exception):
    def __init__(self, status_code):
        self.status_code = status_code


FAILURES = {
    "an exception": (lambda: 1 / 0, False),
    "a 500": (lambda: HttpResponse(status=500), False),
    "a 429": (lambda: HttpResponse(status=429), True),
    "Retry-After": (lambda: HttpResponse(status=503, headers={"Retry-After": 1}), True),
    "a 404": (lambda: throw(Http404), True),
    "an API's 400": (lambda: throw(ValidationError), True),
    "another service's 400": (lambda: throw(ProviderError(400)), False),
    "another service's silence": (lambda: throw(ProviderError(None)), False),
}


@in_memory
@either
@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize("failure", FAILURES)
def test_after_a_failure_it_runs_again_only_if_it_declined_and_wrote_nothing(
    guard, writes, failure
):
    fail, declines = FAILURES[failure]

    def view(_):
        Tally.objects.filter(value=0 if writes else 404).update(value=1)
        return fail()

    Tally.objects.create()
    with suppress(ZeroDivisionError, Http404, ProviderError, ValidationError):
        guard(view)(request())
    assert is_unknown(counted()(request())) == (writes or not declines)


@pytest.mark.parametrize("undone", [True, False])
def test_a_shortage_or_a_busy_lock_leaves_the_key_free(database, undone):
    def buy(_):
        if undone:
            Tally.objects.create()
        item.take_stock()
        return HttpResponse()

    item = Item.objects.create()
    view = loose(lock_view("a")(transaction.atomic(buy) if undone else buy))
    with testing.busy("a"):
        assert b"busy" in view(request()).content
    with pytest.raises(InsufficientStock):
        view(request())
    item.add_stock(1)
    assert view(request()).status_code == 200


@pytest.mark.stores("sqlite")
def test_rows_that_an_update_returns_reach_the_view_and_count_as_a_write(database):
    update = f"UPDATE {Tally._meta.db_table} SET value = value + 1 RETURNING id, value"

    def view(_):
        seen.append([row.value for row in Tally.objects.raw(update)])
        with connection.cursor() as cursor:
            for statement in update, update, "SELECT 0, 7":
                cursor.execute(statement)
                seen.append((cursor.fetchone()[1], cursor.fetchall()))
        return HttpResponse(status=429)

    seen = [Tally.objects.create().value]
    loose(view)(request())
    assert seen == [0, [1], (2, []), (3, []), (7, [])]
    assert is_unknown(loose(view)(request()))


@pytest.mark.parametrize("allowed", [True, False])
def test_under_atomic_requests_a_write_elsewhere_stays_on_record(
    store, other_database, settings, serve, allowed
):
    @idempotent(scope="test")
    def view(request):
        Tally.objects.create()
        Entry.objects.create(id=os.urandom(8).hex())
        if allowed:
            allow_retry(request)
        return HttpResponse(1 / divisors.pop())

    store.configure({"ATOMIC_REQUESTS": True})
    settings.DATABASE_ROUTERS, divisors = [EntriesElsewhere()], [1, 0]
    serve(view)
    client = Client(raise_request_exception=False, headers={"Idempotency-Key": "k"})
    statuses = [client.post("/").status_code for _ in "123"]
    assert statuses == ([500, 200, 200] if allowed else [500, 409, 409])
    assert Tally.objects.count() == allowed


@pytest.mark.stores("postgresql", "mysql")
def test_a_fenced_write_is_seen_as_a_write(database):
    view = loose(lambda _: Tally.objects.create() and HttpResponse(status=429))
    in_thread(view, request()).result(30)  # On a connection that is yet to be made.
    assert is_unknown(view(request()))


@pytest.mark.stores("postgresql")
def test_a_copy_is_seen_as_a_write(database):
    view = loose(lambda _: copy_in(iter(["1\n"])) or HttpResponse(status=429))
    assert view(request()).status_code == 429
    assert is_unknown(view(request()))


@pytest.mark.stores("postgresql")
def test_a_read_in_composed_sql_is_not_seen_as_a_write(database):
    def declines(request):
        with connection.cursor() as cursor:
            cursor.execute(composing.SQL("SELECT value FROM app_tally"))
        return HttpResponse(status=429)

    composing = import_module("psycopg.sql" if on_psycopg3() else "psycopg2.sql")
    assert [loose(declines)(request()).status_code for _ in "12"] == [429, 429]


@in_memory
@either
@pytest.mark.parametrize("by_option", [True, False])
def test_a_view_can_say_that_a_retry_is_safe(guard, by_option):
    def view(request):
        Tally.objects.create()
        if not by_option:
            allow_retry(request)
        return HttpResponse(status=statuses.pop(0))

    statuses, view = [502, 201], guard(view, allow_retry=by_option)
    assert [view(request()).status_code for _ in "123"] == [502, 201, 201]
    assert Tally.objects.count() == 2


@pytest.mark.stores("postgresql")
def test_a_crash_leaves_the_outcome_unknown(database, spawn):
    die = counted(lambda: os.kill(os.getpid(), signal.SIGKILL), atomic=False)
    with pytest.raises(EOFError):
        spawn(lambda: die(request())).result()
    assert is_unknown(eventually_answered())
    assert Tally.objects.count() == 1


def eventually_answered():
    def answered():
        response = counted()(request())
        return not response.has_header("Retry-After") and response

    return eventually(answered)


@in_memory
def test_an_atomic_view_that_loses_its_lock_is_undone_and_may_be_retried():
    lost = counted(lambda: testing.lose(held_locks()[0].name) and HttpResponse())
    response = lost(request())
    assert (response.status_code, response["Retry-After"]) == (503, "1")
    assert counted()(request()).status_code == 200
    assert Tally.objects.count() == 1


class EntriesElsewhere:
    def db_for_write(self, model, **hints):
        return "other" if model is Entry else None


def writes_elsewhere(status):
    def answer():
        Entry.objects.create(id=os.urandom(8).hex())
        return status() if callable(status) else HttpResponse(status=status)

    return counted(answer)


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_write_to_another_database_is_not_repeated(
    store, other_database, settings, snapshot
):
    if snapshot:
        repeatable_read(store)
    settings.DATABASE_ROUTERS = [EntriesElsewhere()]
    assert writes_elsewhere(503)(request("a")).status_code == 503
    assert is_unknown(writes_elsewhere(201)(request("a")))
    assert [writes_elsewhere(201)(request("b")).status_code for _ in "12"] == [201] * 2
    assert (other_database.count(), Tally.objects.count()) == (2, 1)
    # A view that keeps to one database is as it would be with no router.
    counted(lambda: HttpResponse(status=503))(request("c"))
    assert counted()(request("c")).status_code == 200


@pytest.mark.stores("postgresql")
def test_that_write_is_on_record_before_it_is_made(other_database, settings):
    def crash():
        pid = connection.connection.info.backend_pid
        sql(f"SELECT pg_terminate_backend({pid}, 5000)")
        stored.extend(sql("SELECT status FROM django_distlock_storedresponse"))
        return Tally.objects.count()

    settings.DATABASE_ROUTERS, stored = [EntriesElsewhere()], []
    with pytest.raises(Error):
        writes_elsewhere(crash)(request())
    assert stored == [(0,)]
    assert is_unknown(eventually_answered())


@pytest.mark.stores("sqlite")
def test_a_write_that_cannot_be_followed_is_refused(other_database):
    with pytest.raises(ImproperlyConfigured, match="using='other'"):
        counted(lambda: other_database.create(id="a"))(request())
    with pytest.raises(ImproperlyConfigured, match="using='other'"):
        exactly_once("a")(lambda: other_database.create(id="a").id)()
    script = "INSERT INTO app_entry VALUES ('a', '')"
    with pytest.raises(ImproperlyConfigured, match="using='other'"):
        exactly_once("a")(lambda: connections["other"].cursor().executescript(script))()
    assert not other_database.exists()


READS = [
    "SELECT count(*) FROM app_entry",
    "select (select count(*) from app_entry) /* not an UPDATE */",
    "WITH ids AS (SELECT id FROM app_entry) SELECT count(*) FROM ids",
    "SELECT abs(count(*)) FROM app_entry WHERE id <> '; DELETE FROM app_entry'",
]


def on_other(sql):
    with connections["other"].cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


@pytest.mark.parametrize("sql", READS)
def test_raw_sql_that_only_reads_works_on_another_database(database, sql):
    def view(request):
        return HttpResponse(on_other(sql), status=statuses.pop(0))

    statuses = [500, 200]
    with alias("other"):
        assert exactly_once("a")(lambda: on_other(sql))() == 0
        # After a write there, the failure would have left the outcome unknown.
        guarded = idempotent(scope="test")(view)
        assert [guarded(request()).status_code for _ in "12"] == [500, 200]


@pytest.mark.stores("postgresql")
def test_a_select_that_writes_on_another_database_is_refused(database):
    connection.cursor().execute(
        "CREATE OR REPLACE FUNCTION add_tally() RETURNS int LANGUAGE sql"
        " AS 'INSERT INTO app_tally (value) VALUES (1) RETURNING 1'"
    )
    with alias("other"), pytest.raises(ImproperlyConfigured, match="using='other'"):
        exactly_once("a")(lambda: on_other("SELECT add_tally()"))()
    assert not Tally.objects.exists()
