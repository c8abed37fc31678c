import uuid

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import models

from django_distlock.models import (
    BalanceMixin,
    LockingManager,
    LockingQuerySet,
    StockMixin,
    VersionedMixin,
    VersionField,
)
from tests.app import counter_models as counter_models


class Tally(models.Model):
    value = models.IntegerField(default=0)

    objects = LockingManager()


class Entry(models.Model):
    """Proof that one operation of the fault suite was committed."""

    id = models.CharField(primary_key=True, max_length=40)
    kind = models.CharField(max_length=10)


class Shelf(VersionedMixin):
    name = models.CharField(max_length=50, default="")


class Item(StockMixin, VersionedMixin):
    name = models.CharField(max_length=50, default="")
    price = models.IntegerField(default=0)
    shelf = models.ForeignKey(Shelf, models.CASCADE, null=True, blank=True)

    class Meta:
        ordering = ["-name"]


class Book(Item):
    author = models.CharField(max_length=50, default="")


class Bargain(Item):
    class Meta:
        proxy = True


class Label(VersionedMixin):
    """Its manager is its own, and is the base manager too."""

    shelf = models.ForeignKey(Shelf, models.CASCADE, null=True)

    objects = LockingQuerySet.as_manager()

    class Meta:
        base_manager_name = "objects"


class Account(BalanceMixin):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    owner = models.CharField(max_length=50, default="")

    class Meta:
        ordering = ["owner"]


class Legacy(StockMixin, BalanceMixin):
    """A model that had its columns before it had the mixins."""

    stock_field = "quantity"
    balance_field = "credit"

    quantity = models.SmallIntegerField(db_default=0, db_column="qty")
    credit = models.DecimalField(max_digits=38, decimal_places=4, default=0)
    revision = VersionField()

    objects = LockingManager(strategy="optimistic")


class Hold(models.Model):
    """Units of an item that a buyer has set aside, without changing the item's row."""

    item = models.ForeignKey(Item, models.CASCADE)


class Tag(models.Model):
    name = models.CharField(max_length=50)

    def __str__(self):
        return self.name


class Posters(models.QuerySet):
    def titled(self):
        return self.exclude(title="")


class Poster(VersionedMixin):
    """It has a field of each kind that a browser sends back in another shape."""

    shelf = models.ForeignKey(Shelf, models.CASCADE)
    title = models.CharField(max_length=50, blank=True)
    text = models.TextField(blank=True)
    data = models.JSONField(default=dict, blank=True)
    shown = models.BooleanField(default=False)
    price = models.DecimalField(max_digits=6, decimal_places=2, null=True, blank=True)
    until = models.DateTimeField(null=True, blank=True)
    tags = models.ManyToManyField(Tag, blank=True)

    objects = Posters.as_manager()

    class Meta:
        order_with_respect_to = "shelf"


class Node(VersionedMixin):
    """It needs its key to know its path."""

    path = models.CharField(max_length=50, default="")

    def save(self, **kwargs):
        super().save(**kwargs)
        Node.objects.filter(pk=self.pk).update(path=f"/{self.pk}")

    def delete(self):
        Node.objects.filter(pk=self.pk).update(path="deleted")


class Receipt(StockMixin):
    """It writes another row before its own."""

    def save(self, **kwargs):
        Tally.objects.create()
        super().save(**kwargs)


class Member(AbstractBaseUser, VersionedMixin):
    name = models.CharField(max_length=50, default="")
    visits = models.JSONField(default=list)
    shelf = models.ForeignKey(Shelf, models.SET_NULL, null=True, related_name="+")

    USERNAME_FIELD = "name"
    version_exempt = ["visits", "shelf"]


class Foreign(models.Model):
    """Another app's model, which is given its version afterwards."""

    name = models.CharField(max_length=50, default="")


class ForeignProxy(Foreign):
    class Meta:
        proxy = True


Foreign.add_to_class("version", VersionField())
