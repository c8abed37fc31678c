import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
QUICK_SETTINGS = "tests.example.settings"


@pytest.fixture(scope="session")
def shop_file(tmp_path_factory):
    """A migrated database of the example shop, to be copied."""
    path = tmp_path_factory.mktemp("shop") / "db.sqlite3"
    manage({"SHOP_DATABASE": str(path)}, "migrate")
    return path


@pytest.fixture
def shop(shop_file, tmp_path):
    return copy_of(shop_file, tmp_path)


def copy_of(shop_file, folder):
    """Return the environment of a shop with a database of its own."""
    path = folder / "db.sqlite3"
    path.write_bytes(shop_file.read_bytes())
    return {"SHOP_DATABASE": str(path), "PYTHONPATH": f"{ROOT}:{ROOT}/example_project"}


def manage(env, *args, code=0):
    result = subprocess.run(
        [sys.executable, ROOT / "example_project/manage.py", *map(str, args)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | env,
        capture_output=True,
        text=True,
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout
