"""The fence covers the cursor methods that Django does not show to execute wrappers."""

import io
import threading
from contextlib import nullcontext, suppress

import pytest
from django.db import IntegrityError, connection, transaction
from django.test.utils import CaptureQueriesContext

from django_distlock import LockLost, LockTimeout, atomic_lock, lock
from django_distlock.locks import fence_waits
from tests.app.models import Tally
from tests.support.fence import overtake
from tests.support.locks import in_thread
from tests.support.servers import eventually
from tests.support.stores.databases import sql

pytestmark = pytest.mark.usefixtures("database")

COPY_IN = "COPY app_tally (value) FROM STDIN"
ROUTINES = {
    "postgresql": "CREATE OR REPLACE FUNCTION add_row(n int) RETURNS int LANGUAGE sql"
    " AS 'INSERT INTO app_tally (value) VALUES (n) RETURNING value'",
    "mysql": "CREATE PROCEDURE IF NOT EXISTS add_row(n int)"
    " BEGIN INSERT INTO app_tally (value) VALUES (n); SELECT n; END",
}


def callproc(cursor, value):
    cursor.callproc("add_row", [value])
    assert cursor.fetchone() == (value,)


def copy(cursor, value):
    with cursor.copy(statement=COPY_IN) as rows:
        rows.write_row([value])


def copy_expert(cursor, value):
    cursor.copy_expert(file=io.StringIO(f"{value}\n"), sql=COPY_IN)


def copy_from(cursor, value):
    cursor.copy_from(io.StringIO(f"{value}\n"), "app_tally", columns=["value"])


def executescript(cursor, value):
    cursor.executescript(f"INSERT INTO app_tally (value) VALUES ({value});")


def stream(cursor, value):
    insert = "INSERT INTO app_tally (value) VALUES (%s) RETURNING value"
    assert list(cursor.stream(insert, [value])) == [(value,)]


def writers():
    """Return the ways to add a row that this database's driver has."""
    if connection.vendor == "sqlite":
        return [executescript]
    sql(ROUTINES[connection.vendor])
    if connection.vendor == "mysql":
        return [callproc]
    return [callproc, *([copy, stream] if on_psycopg3() else [copy_expert, copy_from])]


def on_psycopg3():
    return connection.Database.__name__ == "psycopg"


def copy_in(chunks, statement=COPY_IN):
    """Copy lines as an iterator gives them, with either driver."""

    class File:
        def read(self, size):
            return next(chunks, "")

    with connection.cursor() as cursor:
        if not on_psycopg3():
            cursor.copy_expert(statement, File())
            return
        with cursor.copy(statement) as rows:
            for chunk in chunks:
                rows.write(chunk)


def copy_out():
    statement, file = "COPY (SELECT value FROM app_tally) TO STDOUT", io.BytesIO()
    with connection.cursor() as cursor:
        if on_psycopg3():
            with cursor.copy(statement) as rows:
                file.writelines(rows)
        else:
            cursor.copy_expert(statement, file)
    return file.getvalue()


def copy_to():
    file = io.BytesIO()
    with connection.cursor() as cursor:
        cursor.copy_to(file, "app_tally", columns=["value"])
    return file.getvalue()


def values():
    return [value for (value,) in sql("SELECT value FROM app_tally ORDER BY id")]


@pytest.mark.parametrize("logged", [False, True])
@pytest.mark.parametrize("around", [nullcontext, transaction.atomic])
def test_an_overtaken_holder_cannot_write_through_them(around, logged):
    def run(write, value):
        with around(), connection.cursor() as cursor:
            write(cursor, value)

    for write in writers():
        Tally.objects.all().delete()
        with CaptureQueriesContext(connection) if logged else nullcontext():
            run(write, 1)
            with pytest.raises(LockLost), lock("a"):
                run(write, 2)
                assert values() == [1, 2], write
                overtake()
                run(write, 3)
        assert values() == [1, 2], write


def test_a_cursor_has_only_the_methods_of_its_driver():
    with connection.cursor() as cursor:
        for name in "copy", "copy_expert", "copy_to", "executescript", "stream":
            assert hasattr(cursor, name) == hasattr(cursor.cursor, name), name


@pytest.mark.stores("redis")
def test_a_second_holder_waits_for_a_copy_that_is_under_way(store):
    started, finish = threading.Event(), threading.Event()

    def chunks():
        yield "1\n"
        started.set()
        assert finish.wait(20)

    def first():
        with suppress(LockLost), lock("a"):
            copy_in(chunks())

    copying = in_thread(first)
    try:
        assert started.wait(20)
        store.forget_locks()
        with pytest.raises(LockTimeout, match="still fenced"):
            atomic_lock("a", timeout=0)(Tally.objects.count)()
    finally:
        finish.set()
    copying.result(20)
    assert atomic_lock("a")(Tally.objects.count)() == 1


@pytest.mark.stores("redis")
def test_a_copy_out_is_a_read_that_displaces_the_earlier_holder(store, monkeypatch):
    monkeypatch.setattr(fence_waits, "LATE", 60)  # Only the fence may find it out.
    for read in [copy_out] if on_psycopg3() else [copy_out, copy_to]:
        Tally.objects.all().delete()
        after_the_loss = None
        with pytest.raises(LockLost), lock("a"):
            Tally.objects.create(value=1)
            store.forget_locks()
            assert in_thread(lock("a")(read)).result(20) == b"1\n"
            with pytest.raises(LockLost):
                Tally.objects.create(value=2)
            after_the_loss = read()
        assert (after_the_loss, values()) == (b"1\n", [1]), read


@pytest.mark.stores("postgresql")
def test_a_streamed_write_is_committed_without_waiting_for_its_reader():
    pytest.importorskip("psycopg")
    insert = "INSERT INTO app_tally (value) VALUES (1) RETURNING value"
    with lock("a"), connection.cursor() as cursor:
        for _ in cursor.stream(insert):
            eventually(lambda: values() == [1])
    assert values() == [1]


@pytest.mark.stores("postgresql")
def test_a_copy_that_fails_leaves_the_block_usable():
    with lock("a"):
        with pytest.raises(connection.Database.DataError):
            copy_in(iter(["1\n", "two\n"]))
        with pytest.raises(IntegrityError, match="foreign key"):
            copy_in(iter(["1\t404\n"]), "COPY app_label (version, shelf_id) FROM STDIN")
        copy_in(iter(["3\n"]))
        assert values() == [3]


@pytest.mark.stores("postgresql")
def test_a_copy_in_a_transaction_made_by_hand_is_left_to_its_maker():
    with lock("a"), connection.cursor() as cursor:
        Tally.objects.count()
        cursor.execute("BEGIN")
        copy_in(iter(["1\n"]))
        cursor.execute("ROLLBACK")
    assert values() == []
