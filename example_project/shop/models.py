from __future__ import annotations

from decimal import Decimal
from typing import Any, ClassVar

from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.validators import MinValueValidator
from django.db import models, transaction
from django.db.models import F, Q

from django_distlock.models import (
    BalanceMixin,
    LockingManager,
    Reservation,
    StockMixin,
    VersionedMixin,
)

CENT = Decimal("0.01")
#: The drawings in static/shop/pictures.svg.
PICTURES = "parcel", "ticket", "teapot", "cup", "notebook", "star", "guitar"


def money(**options: Any) -> Any:
    return models.DecimalField(max_digits=8, decimal_places=2, **options)


class Product(StockMixin, VersionedMixin):
    stock_journal = True

    name = models.CharField(max_length=100)
    picture = models.CharField(
        max_length=10, default="parcel", choices={name: name for name in PICTURES}
    )
    price = money(default=Decimal(1), validators=[MinValueValidator(0)])

    def __str__(self) -> str:
        return str(self.name)


class Wallet(BalanceMixin, VersionedMixin):
    balance_floor = -F("credit_limit")
    balance_journal = True

    owner = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE)
    credit_limit = models.DecimalField(max_digits=15, decimal_places=2, default=0)

    def __str__(self) -> str:
        return f"{self.owner}'s wallet"

    @classmethod
    def of(cls, user: Any, **defaults: Any) -> Wallet:
        wallet: Wallet = cls.objects.get_or_create(owner=user, defaults=defaults)[0]
        return wallet

    @classmethod
    def of_the(cls, role: str, **defaults: Any) -> Wallet:
        """Return one of the shop's own wallets. Their owners cannot sign in."""
        users = get_user_model().objects
        user, _ = users.get_or_create(username=f"the {role}", is_active=False)
        return cls.of(user, **defaults)


class Cart(models.Model):
    """What a shopper means to buy. Its lines stay when its reservation expires."""

    wallet = models.OneToOneField(Wallet, models.CASCADE)
    #: One reservation holds all of the lines.
    reservation = models.ForeignKey(Reservation, models.SET_NULL, "+", null=True)

    objects: ClassVar[LockingManager[Cart]] = LockingManager()

    def __str__(self) -> str:
        return f"Cart of {self.wallet}"


class Line(models.Model):
    cart = models.ForeignKey(Cart, models.CASCADE, "lines")
    product = models.ForeignKey(Product, models.CASCADE)
    quantity = models.PositiveIntegerField()

    class Meta:
        ordering = ["pk"]
        constraints = [
            models.UniqueConstraint(fields=["cart", "product"], name="one_line_each")
        ]

    def __str__(self) -> str:
        return f"{self.quantity} \N{MULTIPLICATION SIGN} {self.product}"

    @property
    def total(self) -> Decimal:
        return Decimal(self.product.price * self.quantity)


class Payment(models.Model):
    """One try at paying for a cart."""

    class State(models.TextChoices):
        PENDING = "pending"
        PAID = "paid"
        DECLINED = "declined"
        #: The charge never reached the bank.
        VOID = "void"
        #: The card was charged, but the goods were no longer there.
        REFUNDED = "refunded"

    wallet = models.ForeignKey(Wallet, models.PROTECT)
    total = models.DecimalField(max_digits=15, decimal_places=2)
    by_card = models.BooleanField()
    state = models.CharField(max_length=10, choices=State, default=State.PENDING)
    started = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"Payment {self.pk} of {self.total}"

    @property
    def reference(self) -> str:
        """What the bank calls it."""
        return f"payment:{self.pk}"

    @property
    def fee(self) -> Decimal:
        """What the platform keeps: a tenth."""
        return Decimal(self.total / 10).quantize(CENT)


class Order(models.Model):
    """Some units of a product, which are sold once their payment is paid."""

    product = models.ForeignKey(Product, models.SET_NULL, null=True)
    #: The product's name and price at the time. The product may change, or be deleted.
    name = models.CharField(max_length=100, default="")
    price = money(default=Decimal(0))
    wallet = models.ForeignKey(Wallet, models.PROTECT, null=True)
    quantity = models.PositiveIntegerField(default=1)
    placed = models.DateTimeField(auto_now_add=True)
    reservation = models.ForeignKey(Reservation, models.SET_NULL, null=True)
    payment = models.ForeignKey(Payment, models.CASCADE, "orders", null=True)

    def __str__(self) -> str:
        return f"{self.quantity} \N{MULTIPLICATION SIGN} {self.name}"

    @property
    def total(self) -> Decimal:
        return Decimal(self.price * self.quantity)


class Voucher(VersionedMixin):
    code = models.CharField(max_length=20, unique=True)
    value = money(validators=[MinValueValidator(CENT)])
    redeemed = models.BooleanField(default=False, editable=False)

    class Meta:
        constraints = [
            models.CheckConstraint(condition=Q(value__gt=0), name="voucher_has_value")
        ]

    def __str__(self) -> str:
        return str(self.code)

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.clean()
        super().save(*args, **kwargs)

    @transaction.atomic
    def pay_into(self, wallet: Wallet) -> None:
        """Raise ``ValueError``, and stay unused, if the wallet would overflow."""
        self.redeemed = True
        self.save()
        wallet.deposit(self.value, note=f"Voucher {self}")

    def clean(self) -> None:
        self.code = self.spelled(self.code)

    @staticmethod
    def spelled(code: Any) -> Any:
        """Return a code as it is stored, however it was typed."""
        return code.replace("\0", "").strip().upper()


class Charge(models.Model):
    """What the pretend bank remembers. A real one has a database of its own."""

    reference = models.CharField(max_length=50, unique=True)
    outcome = models.CharField(max_length=10, choices=Payment.State, default="paid")

    def __str__(self) -> str:
        return str(self.reference)
