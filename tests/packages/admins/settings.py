import os

from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS as TESTS_APPS

#: "unfold", "jazzmin" or "grappelli". Each replaces the admin's templates.
THEME = os.environ["ADMIN_THEME"]
INSTALLED_APPS = [THEME, *TESTS_APPS]
ROOT_URLCONF = "tests.packages.admins.urls"
JAZZMIN_SETTINGS = {"use_google_fonts_cdn": False}
