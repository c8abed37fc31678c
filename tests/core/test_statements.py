"""Whatever changes a row is fenced, and raw SQL does the same in a block as outside."""

import itertools
import threading
from contextlib import closing, nullcontext, suppress

import pytest
from django.db import Error, connection, connections, transaction
from django.test.utils import CaptureQueriesContext
from hypothesis import given, settings
from hypothesis import strategies as st

from django_distlock import LockLost, lock
from django_distlock.db.classify import Kind, classify
from tests.app.models import Tally
from tests.support.fence import overtake
from tests.support.stores.databases import sql

UPDATE = "UPDATE app_tally SET value = value + 1"
WRITES = {
    "postgresql": [
        "WITH x AS (UPDATE app_tally SET value = 5 RETURNING 1) SELECT * FROM x",
        "WITH x AS (INSERT INTO app_tally (value) VALUES (5) RETURNING 1) TABLE x",
        f"DO $$ BEGIN {UPDATE}; END $$",
        f"DO 'BEGIN {UPDATE}; END'",
        "SELECT bump(id) FROM app_tally",
        "SELECT 1 FROM app_tally WHERE public.bump /* why */ (1) > 0",
        'VALUES ("bump"(1))',
        "SELECT 'a' AS \"--\", BUMP(1)",
        "SELECT E'\\'', bump(1) --'",
        "SELECT $a$'$a$, bump(1) --'",
        "SELECT 1 /* /* */ ' */, bump(1) --'",
        f"EXPLAIN (ANALYZE) {UPDATE}",
        "EXPLAIN ANALYSE SELECT bump(1)",
        "MERGE INTO app_tally USING (SELECT 1) s ON TRUE WHEN MATCHED THEN DELETE",
        f"PREPARE p AS {UPDATE}; EXECUTE p; DEALLOCATE p",
        "TRUNCATE app_tally",
    ],
    "mysql": [
        f"SET STATEMENT max_statement_time = 9 FOR {UPDATE}",
        f"BEGIN NOT ATOMIC {UPDATE}; END",
        f"/*! {UPDATE} */",
        f"/*M! {UPDATE} */",
        "SELECT 1 /*! , bump(1) */",
        "SELECT 1--1, bump(1)",
        "SELECT '\\'', bump(1) #'",
        "SELECT bump(id) FROM django_content_type LIMIT 1",
        "SELECT `bump`(1)",
        "SET @x = bump(1)",
        "SHOW DATABASES WHERE bump(1)",
        "DO bump(1)",
        f"EXECUTE IMMEDIATE '{UPDATE}'",
        f"ANALYZE {UPDATE}",
        "REPLACE app_tally VALUES (1, 5)",
    ],
    "sqlite": [
        "WITH x AS (SELECT 1) REPLACE INTO app_tally VALUES (1, 5)",
        "WITH \"select\" AS (SELECT '\\') UPDATE app_tally SET value = 5 --'",
        "WITH [--] AS (SELECT 1) DELETE FROM app_tally",
        "REPLACE INTO app_tally VALUES (1, 5)",
        f"{UPDATE} RETURNING value",
    ],
}
EVERYWHERE = [UPDATE, "DELETE FROM app_tally", "INSERT INTO app_tally VALUES (7, 5)"]
FIRST = {
    "postgresql": ["SET LOCAL lock_timeout = '1s';", "SELECT 1;", "SHOW ALL;", ";"],
    "mysql": ["SET @y = 1;", "SELECT 1;", "SELECT ';';"],
    "sqlite": [";"],
}
GAPS = ["", " ", "\n\t", "-- a note\n", "-- it's\n", "/* SELECT */", "/* ' */", "/**/"]
BUMP = {
    "postgresql": "CREATE OR REPLACE FUNCTION bump(n bigint) RETURNS int LANGUAGE sql"
    f" AS '{UPDATE} RETURNING 1'",
    "mysql": "CREATE FUNCTION IF NOT EXISTS bump(n int) RETURNS int DETERMINISTIC"
    f" BEGIN {UPDATE}; RETURN 1; END",
    "sqlite": "SELECT 1",
}


def rows():
    return list(Tally.objects.order_by("pk").values_list())


def run(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return list(cursor.fetchall()) if cursor.description else cursor.rowcount


def changes_a_row(statement):
    Tally.objects.all().delete()
    Tally.objects.create(pk=1)
    with suppress(Error, connection.Database.Warning):
        run(statement)
    return rows() != [(1, 0)]


def assert_is_refused(statement, around):
    before = rows()
    with pytest.raises(LockLost), lock("a"):
        Tally.objects.count()
        overtake()
        with around():
            run(statement)
    assert rows() == before


def test_each_kind_of_write_is_refused_to_an_overtaken_holder(database):
    sql(BUMP[database])
    for statement in EVERYWHERE + WRITES[database]:
        if "MERGE" in statement and connection.pg_version < 150000:
            continue
        is_oracles = database == "mysql" and not connection.mysql_is_mariadb
        if is_oracles and not changes_a_row(statement):
            continue  # MySQL lacks some of MariaDB's forms.
        assert changes_a_row(statement), statement
        for around in nullcontext, transaction.atomic:
            assert_is_refused(statement, around)


def test_and_so_is_any_shape_of_it_that_changes_a_row(database):
    writes = []

    @settings(max_examples=60)
    @given(
        st.tuples(
            st.sampled_from(GAPS),
            st.sampled_from(["", *FIRST[database]]),
            st.sampled_from(GAPS),
            st.sampled_from(EVERYWHERE + WRITES[database]),
            st.sampled_from(["", ";", " -- the end", "\n; SELECT 1"]),
        ),
        st.sampled_from([str, str.lower, str.swapcase]),
        st.sampled_from([nullcontext, transaction.atomic]),
    )
    def check(parts, case, around):
        statement = case("".join(parts)).replace("APP_TALLY", "app_tally")
        if changes_a_row(statement):
            writes.append(statement)
            assert_is_refused(statement, around)

    sql(BUMP[database])
    check()
    assert len(writes) > 20


READS = [
    "SELECT count(*) FROM app_tally",
    "select abs(value), length('a;b') from app_tally -- update",
    "WITH x AS (SELECT 'DELETE' AS word) SELECT word FROM x;",
    "/* INSERT INTO */ SELECT max(value) FROM app_tally WHERE id IN (1, 2)",
]


def test_an_overtaken_holder_can_still_read(database):
    Tally.objects.create(pk=1)
    expected = list(map(run, READS))
    with pytest.raises(LockLost), lock("a"):
        Tally.objects.count()
        overtake()
        with suppress(LockLost):
            Tally.objects.create()
        found = list(map(run, READS))
    assert found == expected


def test_a_long_statement_is_classified_whole():
    values = ", ".join(f"({n}, 'x')" for n in range(50_000))
    read = f"SELECT * FROM (VALUES {values}) v"
    assert classify(read, "postgresql").kind is Kind.READ
    assert classify(f"{read}; {UPDATE}", "postgresql").kind is Kind.WRITE


SEQUENCES = {
    "postgresql": [
        [f"{UPDATE} RETURNING value -- a note"],
        [f"{UPDATE}; SELECT sum(value) FROM app_tally"],
        ["UPDATE app_tally SET value = 7 % 4", "SELECT value FROM app_tally"],
    ],
    "mysql": [
        [f"{UPDATE} -- a note", "SELECT ROW_COUNT(), 'ROW_COUNT()'"],
        [f"{UPDATE} # a note", "UPDATE app_tally SET value = ROW_COUNT()"],
        [
            "INSERT INTO app_tally VALUES (9, LAST_INSERT_ID(4))",
            "SELECT LAST_INSERT_ID()",
        ],
        ["SET TRANSACTION READ ONLY", UPDATE],
        ["SET TRANSACTION READ ONLY", "START TRANSACTION", UPDATE, "ROLLBACK"],
    ],
    "sqlite": [
        [f"{UPDATE} -- a note", "SELECT changes()"],
        [UPDATE, "UPDATE app_tally SET value = changes()"],
        ["INSERT INTO app_tally VALUES (9, 1)", "SELECT last_insert_rowid()"],
        [f"{UPDATE} RETURNING value"],
    ],
}


def test_raw_sql_has_the_same_results_in_a_block(database):
    def results(statements, block):
        Tally.objects.all().delete()
        Tally.objects.bulk_create(Tally(pk=pk) for pk in (1, 2, 3))
        found = []
        with block:
            for statement in statements:
                try:
                    found.append(run(statement))
                except Error as error:
                    found.append(type(error))
        return found, rows()

    for statements in SEQUENCES[database]:
        assert results(statements, lock("a")) == results(statements, nullcontext())


def test_wrappers_and_the_query_log_see_the_callers_own_sql(database):
    def spy(execute, statement, *args):
        seen.append(statement)
        return execute(statement, *args)

    seen = []
    own = ["SELECT 1", UPDATE]
    with connection.execute_wrapper(spy), lock("a"):
        list(map(run, own))
    with CaptureQueriesContext(connection) as queries, lock("a"):
        list(map(run, own))
    assert seen == own
    assert [query["sql"] for query in queries] == own


def test_a_connection_made_on_the_side_is_fenced(database):
    Tally.objects.create(pk=1)
    with closing(connections.create_connection("default")) as side:
        with pytest.raises(LockLost), lock("a"), side.cursor() as cursor:
            cursor.execute(UPDATE)
            overtake()
            cursor.execute(UPDATE)
    assert rows() == [(1, 1)]


@pytest.mark.stores("redis", "redis+mysql")
def test_an_executemany_may_be_slower_than_a_lease(store, database):
    def slowly():
        yield (1,)
        threading.Event().wait(2.2)  # The slowness is the case itself.
        yield (2,)

    store.configure(LEASE=1)
    insert = "INSERT INTO app_tally (value) VALUES (%s)"
    with lock("a"), connection.cursor() as cursor:
        cursor.executemany(insert, itertools.chain(slowly(), [(3,)]))
    assert [value for _, value in rows()] == [1, 2, 3]


@pytest.mark.stores("postgresql", "redis")
def test_a_block_is_fenced_in_pipeline_mode(database):
    pytest.importorskip("psycopg")
    Tally.objects.create(pk=1)
    with pytest.raises(LockLost), connection.connection.pipeline(), lock("a"):
        run(UPDATE)
        with transaction.atomic():
            run(UPDATE)
        overtake()
        run(UPDATE)
    assert rows() == [(1, 2)]
