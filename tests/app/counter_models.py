"""Models for the tests of reservations, keys, floors and journals."""

import uuid

from django.db import models
from django.db.models import F

from django_distlock.models import BalanceMixin, StockMixin


class Ware(StockMixin):
    stock_journal = True

    on_sale = models.BooleanField(default=True)
    shelf = models.ForeignKey("Shelf", models.CASCADE, null=True, blank=True)


class Ticket(Ware):
    seated = models.BooleanField(default=True)


class Crate(StockMixin):
    """It has neither a version nor a journal, and its keys are random."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)


class Purse(BalanceMixin):
    balance_floor = -F("credit_limit")
    balance_journal = True

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    credit_limit = models.DecimalField(max_digits=9, decimal_places=2, default=0)


class StockRecord(StockMixin):
    """On hand less allocated, where either may be null."""

    stock_field = "on_hand"
    stock_floor = F("allocated")
    stock_journal = True

    sku = models.CharField(primary_key=True, max_length=20)
    on_hand = models.PositiveIntegerField(null=True)
    allocated = models.IntegerField(null=True)


class Bin(StockMixin):
    """Stock in one warehouse, which takes some back orders."""

    stock_floor = -F("back_orders")
    stock_journal = True

    pk = models.CompositePrimaryKey("warehouse", "number")
    warehouse = models.CharField(max_length=20)
    number = models.IntegerField()
    back_orders = models.PositiveIntegerField(default=0)


class Day(StockMixin, BalanceMixin):
    stock_floor = 2
    stock_journal = True
    balance_floor = None

    date = models.DateField(primary_key=True)


class Escrow(BalanceMixin):
    balance_floor = F("disputed") + F("pending")

    disputed = models.DecimalField(max_digits=9, decimal_places=2, default=0)
    pending = models.DecimalField(max_digits=9, decimal_places=2, null=True, blank=True)
