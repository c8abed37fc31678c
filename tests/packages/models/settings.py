from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS, REST_FRAMEWORK

INSTALLED_APPS = [
    *INSTALLED_APPS,
    "auditlog",
    "djmoney",
    "drf_spectacular",
    "import_export",
    "mptt",
    "ordered_model",
    "pghistory",
    "pgtransaction",
    "pgtrigger",
    "reversion",
    "safedelete",
    "simple_history",
    "taggit",
    "treebeard",
    "wagtail",
    "wagtail.admin",
    "wagtail.documents",
    "wagtail.images",
    "wagtail.search",
    "wagtail.snippets",
    "wagtail.users",
    "tests.packages.models",
]
REST_FRAMEWORK = REST_FRAMEWORK | {
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema"
}
CURRENCIES = ["EUR", "USD"]
ROOT_URLCONF = "tests.packages.models.urls"
LANGUAGE_CODE = "en"
WAGTAIL_SITE_NAME = "Shop"
WAGTAILADMIN_BASE_URL = "http://testserver"
WAGTAILSEARCH_BACKENDS = {
    "default": {"BACKEND": "wagtail.search.backends.database", "AUTO_UPDATE": False}
}


class OnlyOurMigrations:
    """Other apps' tables are made from their models, which is many times quicker."""

    def __contains__(self, label):
        return label != "django_distlock"

    def __getitem__(self, label):
        return None


MIGRATION_MODULES = OnlyOurMigrations()
