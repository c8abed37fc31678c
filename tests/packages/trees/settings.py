"""For treebeard's newest release, which Wagtail does not allow beside itself."""

from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "treebeard", "tests.packages.trees"]
