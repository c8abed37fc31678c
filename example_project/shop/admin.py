from typing import Any

from django.contrib import admin

from django_distlock.admin import VersionedAdminMixin
from shop.models import Order, Product, Voucher, Wallet

ModelAdmin: Any = admin.ModelAdmin


@admin.register(Product)
class ProductAdmin(VersionedAdminMixin, ModelAdmin):  # type: ignore[misc]
    fields = ("name", "price", "stock")
    list_display = ("name", "price", "stock")
    list_editable = ("price", "stock")


admin.site.register([Order, Voucher, Wallet])
