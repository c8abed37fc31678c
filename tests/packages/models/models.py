import pghistory
import reversion
from auditlog.registry import auditlog
from django.contrib.auth.base_user import AbstractBaseUser
from django.db import models
from djmoney.models.fields import MoneyField
from djmoney.models.managers import money_manager
from model_utils import FieldTracker
from model_utils.managers import InheritanceManager, QueryManager
from model_utils.models import SoftDeletableModel, TimeStampedModel
from modelcluster.fields import ParentalKey
from mptt.models import MPTTModel, TreeForeignKey
from ordered_model.models import OrderedModel
from safedelete.models import SafeDeleteModel
from simple_history.models import HistoricalRecords
from treebeard.al_tree import AL_Node
from treebeard.mp_tree import MP_Node
from treebeard.ns_tree import NS_Node
from wagtail.admin.panels import FieldPanel, InlinePanel
from wagtail.models import DraftStateMixin, Page, RevisionMixin
from wagtail.snippets.models import register_snippet

from django_distlock.models import BalanceMixin, StockMixin, VersionedMixin


class Offers(models.Manager):
    def get_queryset(self):
        return models.QuerySet(self.model, using=self._db)


class Priced(VersionedMixin):
    name = models.CharField(max_length=50, default="")
    price = MoneyField(
        max_digits=9, decimal_places=2, default_currency="EUR", default=1
    )


class Offer(VersionedMixin):
    """Its manager makes a queryset by hand."""

    price = MoneyField(
        max_digits=9, decimal_places=2, default_currency="EUR", default=1
    )

    objects = money_manager(Offers())


class Purse(BalanceMixin):
    name = models.CharField(max_length=50, default="")
    balance = MoneyField(
        max_digits=9, decimal_places=2, default_currency="EUR", default=0
    )


class Note(VersionedMixin, SafeDeleteModel):
    name = models.CharField(max_length=50, default="")


class Part(SafeDeleteModel, StockMixin):
    name = models.CharField(max_length=50, default="")


class Wallet(BalanceMixin, VersionedMixin):
    name = models.CharField(max_length=50, default="")
    history = HistoricalRecords()


class Jar(BalanceMixin):
    name = models.CharField(max_length=50, default="")
    history = HistoricalRecords()


class Product(StockMixin, VersionedMixin):
    sku = models.CharField(max_length=50, unique=True)
    name = models.CharField(max_length=50, default="")


class Named(VersionedMixin):
    name = models.CharField(max_length=50, default="", blank=True)

    class Meta:
        abstract = True


class Place(Named, SoftDeletableModel, TimeStampedModel):
    kinds = InheritanceManager()
    unnamed = QueryManager(name="")
    tracker = FieldTracker()


class Cafe(Place):
    pass


class Customer(TimeStampedModel, AbstractBaseUser, Named):
    USERNAME_FIELD = "name"


class Branch(Named, MPTTModel):
    parent = TreeForeignKey("self", models.CASCADE, null=True)


class PathNode(Named, MP_Node):
    pass


class SetNode(NS_Node, Named):
    pass


class ListNode(Named, AL_Node):
    parent = models.ForeignKey("self", models.CASCADE, null=True)
    sib_order = models.PositiveIntegerField()


class Step(Named, OrderedModel):
    product = models.ForeignKey(Product, models.CASCADE)
    order_with_respect_to = "product"

    class Meta:
        ordering = ["order"]


@auditlog.register()
class Audited(Named):
    pass


@reversion.register()
class Reverted(StockMixin, Named):
    stock_journal = True


@reversion.register(follow=["reverted_ptr"])
class RevertedChild(Reverted):
    colour = models.CharField(max_length=50, default="")


@pghistory.track()
class Tracked(StockMixin, Named):
    pass


PANELS = [FieldPanel("name"), FieldPanel("stock"), FieldPanel("version")]


@register_snippet
class Snippet(StockMixin, Named):
    panels = PANELS


@register_snippet
class BareSnippet(StockMixin):
    """It has no version, and the panels that Wagtail makes by itself."""


@register_snippet
class RevisedSnippet(RevisionMixin, StockMixin, Named):
    panels = PANELS


@register_snippet
class DraftSnippet(DraftStateMixin, RevisionMixin, StockMixin, Named):
    panels = PANELS


class ProductPage(StockMixin, Named, Page):
    content_panels = Page.content_panels + PANELS


class RangePage(Page):
    """Only its children are guarded."""

    content_panels = [*Page.content_panels, InlinePanel("variants", PANELS)]


class Variant(StockMixin, Named):
    page = ParentalKey("RangePage", related_name="variants")
