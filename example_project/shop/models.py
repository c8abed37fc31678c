from __future__ import annotations

from decimal import Decimal
from typing import Any

from django.conf import settings
from django.db import models, transaction

from django_distlock.models import BalanceMixin, StockMixin, VersionedMixin


class Product(StockMixin, VersionedMixin):
    name = models.CharField(max_length=100)
    price = models.DecimalField(max_digits=8, decimal_places=2, default=Decimal(1))

    def __str__(self) -> str:
        return str(self.name)


class Wallet(BalanceMixin):
    owner = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE)

    def __str__(self) -> str:
        return f"{self.owner}'s wallet"


class Order(models.Model):
    product = models.ForeignKey(Product, models.CASCADE)
    wallet = models.ForeignKey(Wallet, models.CASCADE, null=True)
    quantity = models.PositiveIntegerField(default=1)
    placed = models.DateTimeField(auto_now_add=True)


class Voucher(models.Model):
    code = models.CharField(max_length=20, unique=True)
    value = models.DecimalField(max_digits=8, decimal_places=2)
    redeemed = models.BooleanField(default=False)

    def __str__(self) -> str:
        return str(self.code)


def checkout(wallet: Wallet, product: Any, quantity: int) -> Order:
    """Take the stock and the money together, or neither."""
    with transaction.atomic():
        product.take_stock(quantity)
        wallet.withdraw(product.price * quantity)
        return Order.objects.create(product=product, wallet=wallet, quantity=quantity)
