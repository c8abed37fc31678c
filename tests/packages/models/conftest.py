import pytest
from django.contrib.auth.models import User
from django.contrib.contenttypes.models import ContentType
from pghistory.models import MiddlewareEvents

# A proxy of a model with no table, which the `database` fixture must not try to empty.
MiddlewareEvents._meta.managed = False


@pytest.fixture(autouse=True)
def forget_content_types():
    """Their ids differ from one database to the next."""
    ContentType.objects.clear_cache()


@pytest.fixture
def admin_client(database, client):
    client.force_login(User.objects.create_superuser("admin"))
    return client
