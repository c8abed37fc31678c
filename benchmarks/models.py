from concurrency.fields import IntegerVersionField
from django.db import models


class PeerItem(models.Model):
    """The same row as the tests' ``Item``, versioned by django-concurrency."""

    name: "models.CharField[str, str]" = models.CharField(max_length=50, default="")
    price: "models.IntegerField[int, int]" = models.IntegerField(default=0)
    stock: "models.BigIntegerField[int, int]" = models.BigIntegerField(default=0)
    version = IntegerVersionField()
