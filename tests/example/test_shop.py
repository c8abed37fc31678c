import re
import sqlite3
from contextlib import closing

import pytest

from tests.example.conftest import QUICK_SETTINGS, manage
from tests.support.stores.databases import sql

SMALL = "--buyers", 3, "--stock", 30


def oversold(table):
    rows = re.findall(r"^(\S.*?) +(\d+) +(\d+) +\d+ +\d+ ms$", table, re.M)
    return {title: int(over) for title, _, over in rows}


@pytest.mark.stores("sqlite", "redis+sqlite", "redlock", "zookeeper", "etcd")
def test_only_the_race_without_a_lock_oversells(store, shop):
    alias, location = store.backend.partition(".")[0], store.settings().get("LOCATION")
    if location:
        shop[f"SHOP_{alias.upper()}"] = (
            location if isinstance(location, str) else ",".join(location)
        )
    rows = oversold(
        manage(shop, "race", *SMALL, "--backend", alias if location else "default")
    )
    assert rows.pop("no lock") > 0
    assert list(rows.values()) == [0] * 6


@pytest.mark.stores("postgresql", "mysql")
def test_the_race_and_a_crowd_of_shoppers_on_a_database_server(store, scale):
    sql("CREATE DATABASE shop")
    url = "{scheme}://{USER}@{HOST}:{PORT}/shop".format(
        scheme=store.name, **store.database
    )
    manage({"SHOP_DATABASE": url}, "migrate")
    crowd = f"from tests.example.crowd import run; run(steps={scale(6, 40)})"
    manage({"SHOP_DATABASE": url}, "shell", "-c", crowd)
    rows = oversold(manage({"SHOP_DATABASE": url}, "race", *SMALL))
    assert rows.pop("no lock") > 0
    assert list(rows.values()) == [0] * 6


def test_the_race_fails_if_a_locked_run_oversells(shop):
    script = (
        "from django.core.management import call_command; from shop import ways;"
        "ways.safe_ways = lambda backend: {'broken': ways.with_no_lock};"
        "call_command('race', buyers=3, stock=30)"
    )
    assert oversold(manage(shop, "shell", "-c", script, code=1))["broken"] > 0


def test_the_shops_own_tests_pass_and_no_migration_is_missing(shop):
    manage(shop, "test", "shop", "--parallel", 2, "--settings", QUICK_SETTINGS)
    manage(shop, "makemigrations", "--check", "--dry-run")


OLD_SHOP = """
INSERT INTO auth_user (id, password, is_superuser, username, first_name, last_name,
    email, is_staff, is_active, date_joined)
    VALUES (1, '', 0, 'a', '', '', '', 0, 1, 0);
INSERT INTO shop_wallet (id, owner_id, balance, credit_limit) VALUES (1, 1, 5, 0);
INSERT INTO shop_product (id, name, picture, price, stock, version)
    VALUES (1, 'Tea', 'cup', 4, 5, 1);
INSERT INTO shop_charge (reference, approved) VALUES ('a', 1), ('b', 0);
INSERT INTO django_distlock_reservation (id, counter, note, state, reserved, outcome,
    currency, created) VALUES (1, '', '', 'held', '', '', '', 0),
    (2, '', '', 'held', '', '', '', 0);
INSERT INTO shop_order (product_id, wallet_id, quantity, price, placed, reservation_id)
    VALUES (1, 1, 1, 4, 0, 1), (1, 1, 2, 4, 0, 2), (1, 1, 7, 4, 0, NULL);
"""


def test_carts_orders_and_charges_survive_the_migrations(tmp_path):
    shop = {"SHOP_DATABASE": str(tmp_path / "db")}
    for target in ("auth",), ("shop", "0002"):
        manage(shop, "migrate", *target)
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        database.executescript(OLD_SHOP)
        manage(shop, "migrate")
        queries = {
            "SELECT quantity FROM shop_line": [(3,)],
            "SELECT name, quantity FROM shop_order": [("Tea", 7)],
            "SELECT outcome FROM shop_charge ORDER BY id": [("paid",), ("declined",)],
        }
        assert {
            query: database.execute(query).fetchall() for query in queries
        } == queries
