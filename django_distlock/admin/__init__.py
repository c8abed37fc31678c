"""``VersionedAdminMixin`` for your models, and the dashboard of locks."""

from django_distlock.admin.dashboard import LockAdmin
from django_distlock.admin.versioned import VersionedAdminMixin

__all__ = ["LockAdmin", "VersionedAdminMixin"]
