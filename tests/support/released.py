"""Processes that run the released code, for tests of upgrades."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path

from tests.support.servers import Missing
from tests.support.sites import current_site

RELEASE = "e3a1f7f"
PRELUDE = """
import json, sys, django
django.setup()

def say(value=None):
    print(json.dumps(value), flush=True)
    return sys.stdin.readline()
"""


@functools.cache
def released_tree(release=RELEASE):
    """Return a folder with that commit's package and test app."""
    archive = subprocess.run(
        ["git", "archive", release, "django_distlock", "tests"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
    )
    if archive.returncode:
        raise Missing(f"the git history with {release}")
    folder = tempfile.mkdtemp(prefix="distlock-released-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


class OldProcess:
    def __init__(self, process):
        self.process = process

    def result(self):
        """Return what the script next passes to ``say()``, where it then waits."""
        line = self.process.stdout.readline()
        assert line, "the released code has ended"
        return json.loads(line)

    def resume(self):
        print(file=self.process.stdin, flush=True)

    def step(self):
        self.resume()
        return self.result()


@contextmanager
def released(script, release=RELEASE):
    """Run a script on the released code, on the current store and database."""
    environment = os.environ | {
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "TEST_SITE": json.dumps(current_site()),
        "PYTHONPATH": released_tree(release),
    }
    with subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        cwd=released_tree(release),
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield OldProcess(process)
        finally:
            process.kill()
