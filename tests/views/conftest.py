import pytest
from django.contrib.auth.models import User
from django.test import Client
from rest_framework.authtoken.models import Token


@pytest.fixture
def caller():
    """Make a client that is logged in: by token for an API, else by session."""

    def caller(name, kind="function"):
        user = User.objects.create(username=name)
        if kind.startswith("api"):
            key = Token.objects.create(user=user).key
            client = Client(
                enforce_csrf_checks=True, headers={"Authorization": f"Token {key}"}
            )
        else:
            client = Client()
            client.force_login(user)
        client.user = user
        return client

    return caller
