"""Managers, fields and mixins for your models."""

from django_distlock.models import tables as tables
