from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS as TESTS_APPS

INSTALLED_APPS = [*TESTS_APPS, "pgactivity", "pglock", "benchmarks"]
MIGRATION_MODULES = {"pgactivity": None, "pglock": None}
