"""Decorators for function, class-based, async and REST framework views."""

from django_distlock.views.idempotency import idempotent
from django_distlock.views.locking import lock_view

__all__ = ["idempotent", "lock_view"]
