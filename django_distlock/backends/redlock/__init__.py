"""A majority of independent Redis servers."""

from django_distlock.backends.redlock.backend import RedlockBackend

__all__ = ["RedlockBackend"]
