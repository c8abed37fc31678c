import django
from django.conf import settings

settings.configure(
    INSTALLED_APPS=[
        "django.contrib.admin",
        "django.contrib.auth",
        "django.contrib.contenttypes",
        "django_distlock",
    ]
)
django.setup()

project = "django-distlock"
extensions = ["sphinx.ext.autodoc"]
html_theme = "furo"
html_show_copyright = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
