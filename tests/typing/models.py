from typing import ClassVar

from django.contrib.auth.models import AbstractUser
from django.db import models
from django.db.models.base import ModelBase
from typing_extensions import Self

from django_distlock.models import (
    BalanceMixin,
    LockingManager,
    LockingQuerySet,
    StockMixin,
    VersionedMixin,
    VersionField,
)


class Product(StockMixin, VersionedMixin):
    name = models.CharField(max_length=50)
    last_viewed = models.DateTimeField(null=True)

    version_exempt = ["last_viewed"]
    stock_journal = True

    class Meta:
        ordering = ["name"]


class Wallet(BalanceMixin):
    balance_floor = -models.F("credit")
    credit = models.DecimalField(max_digits=9, decimal_places=2)


class Customer(AbstractUser, VersionedMixin):
    pass


class Published(models.Manager["Article"]):
    def recent(self) -> "models.QuerySet[Article]":
        return self.order_by("-pk")


class Article(VersionedMixin):
    """Its manager is a plain one of its own."""

    objects: ClassVar[Published] = Published()


class Note(VersionedMixin):
    objects = models.Manager["Note"]()


class Drafts(models.QuerySet["Draft"]):
    def mine(self) -> "Drafts":
        return self.all()


class Draft(VersionedMixin):
    objects = Drafts.as_manager()


class Orders(LockingManager["Order"]):
    def unpaid(self) -> "LockingQuerySet[Order]":
        return self.get_queryset().filter(paid=False)


class Order(VersionedMixin):
    """Its manager builds on ours, so type checkers know of locked()."""

    paid = models.BooleanField()

    objects = Orders()


class Seats(LockingQuerySet["Seat"]):
    def free(self) -> "Seats":
        return self.filter(taken=False)


class Seat(models.Model):
    taken = models.BooleanField()
    revision = VersionField()

    objects = Seats.as_manager()


class Row(models.Model):
    objects = LockingManager["Row"]()


class TreeBase(ModelBase):
    pass


class Tree(models.Model, metaclass=TreeBase):
    """As in django-mptt and Wagtail."""

    class Meta:
        abstract = True


class Page(Tree, VersionedMixin):  # type: ignore[metaclass]
    pass


class Ticket(StockMixin):
    objects: ClassVar[LockingManager[Self]] = LockingManager(strategy="optimistic")
