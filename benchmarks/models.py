from typing import Any

from concurrency.fields import IntegerVersionField
from django.db import models

from django_distlock.models import StockMixin, VersionedMixin


class PeerItem(models.Model):
    """The same row as the tests' ``Item``, versioned by django-concurrency."""

    name: "models.CharField[str, str]" = models.CharField(max_length=50, default="")
    price: "models.IntegerField[int, int]" = models.IntegerField(default=0)
    stock: "models.BigIntegerField[int, int]" = models.BigIntegerField(default=0)
    version = IntegerVersionField()


class Article(models.Model):
    """The columns that the models below share."""

    name: "models.CharField[str, str]" = models.CharField(max_length=50, default="")
    price: "models.IntegerField[int, int]" = models.IntegerField(default=0)
    created: "models.DateTimeField[Any, Any]" = models.DateTimeField(auto_now_add=True)

    class Meta:
        abstract = True


class Plain(Article):
    """It has the column of a version too, and leaves it alone."""

    version: "models.BigIntegerField[int, int]" = models.BigIntegerField(default=0)


class PlainItem(Article):
    stock: "models.BigIntegerField[int, int]" = models.BigIntegerField(default=0)


class Versioned(VersionedMixin, Article):
    pass


class Stocked(StockMixin, VersionedMixin, Article):
    pass


class PeerVersioned(Article):
    version = IntegerVersionField()
