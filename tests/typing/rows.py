from decimal import Decimal

from django import forms
from django.contrib import admin
from rest_framework import serializers, viewsets
from typing_extensions import assert_type

from django_distlock import InsufficientStock, VersionConflict
from django_distlock.admin import VersionedAdminMixin
from django_distlock.contrib.rest_framework import (
    VersionedSerializerMixin,
    VersionedViewMixin,
)
from django_distlock.models import AvailableStock, JournalEntry, Reservation
from tests.typing.models import (
    Article,
    Draft,
    Order,
    Page,
    Product,
    Row,
    Seat,
    Ticket,
    Wallet,
)


def rename(product: Product) -> None:
    product.name = "Tea"


async def edit() -> None:
    with Product.objects.filter(stock=0).locked(pk=1) as product:
        assert_type(product, Product)
        assert_type(product.version, int)
    with Product.objects.annotate(free=AvailableStock()).only("name").locked_all():
        pass
    assert_type(Product.objects.modify(rename, pk=1), Product)
    assert_type(await Product.objects.amodify(rename, pk=1), Product)
    assert_type(Article.objects.recent().get(), Article)
    with Order.objects.unpaid().locked_all(timeout="5s") as orders:
        assert_type(orders, list[Order])
    with Seat.objects.all().free().locked() as seat:
        assert_type(seat, Seat)
    assert_type(Draft.objects.all().mine().get(), Draft)
    with Row.objects.locked() as row:
        assert_type(row, Row)
    assert_type(Page.objects.get(), Page)
    with Ticket.objects.locked(pk=1) as ticket:
        assert_type(ticket, Ticket)
    try:
        product.save()
    except VersionConflict as conflict:
        assert_type(conflict.field, str)


def sell(product: Product, wallet: Wallet) -> None:
    try:
        reservation = Product.reserve_stock_many({product: 2}, key="a", ttl="20m")
    except InsufficientStock as error:
        print(error.shortages[0].short_by)
        return
    assert_type(Reservation.objects.get(key="a"), Reservation)
    reservation.confirm()
    Reservation.objects.sweep()
    product.take_stock(1, note="Sold")
    wallet.withdraw(Decimal("1.50"), key="a")
    assert_type(product.stock, int)
    assert_type(wallet.balance, Decimal)
    assert_type(product.stock_entries().get(), JournalEntry)


class ProductForm(forms.ModelForm[Product]):
    class Meta:
        model = Product
        fields = ["name", "stock", "version"]


@admin.register(Product)
class ProductAdmin(VersionedAdminMixin, admin.ModelAdmin[Product]):
    fields = ["name", "stock"]


class ProductSerializer(VersionedSerializerMixin, serializers.ModelSerializer[Product]):
    class Meta:  # pyright: ignore[reportIncompatibleVariableOverride] (DRF's stubs)
        model = Product
        fields = ["name", "stock", "version"]


class ProductViewSet(VersionedViewMixin, viewsets.ModelViewSet[Product]):
    queryset = Product.objects.all()
    serializer_class = ProductSerializer
