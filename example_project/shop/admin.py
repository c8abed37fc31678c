from typing import Any

from django.contrib import admin
from django.urls import reverse
from django.utils.html import format_html
from django.utils.http import urlencode

from django_distlock.admin import VersionedAdminMixin, counter_links
from shop.models import Cart, Order, Payment, Product, Voucher, Wallet

ModelAdmin: Any = admin.ModelAdmin


@admin.register(Product)
class ProductAdmin(VersionedAdminMixin, ModelAdmin):  # type: ignore[misc]
    fields = ("name", "picture", "price", "stock")
    list_display = ("name", "price", "stock", counter_links)
    list_editable = ("price", "stock")


@admin.register(Wallet)
class WalletAdmin(VersionedAdminMixin, ModelAdmin):  # type: ignore[misc]
    list_display = ("owner", "balance", "credit_limit", "records")
    list_select_related = ("owner",)

    def records(self, wallet: Wallet) -> str:
        """A shopper reserves goods and not money, so ``counter_links`` finds none."""
        return format_html(
            '<a href="{}?{}">Reservations</a> · <a href="{}?{}">Journal</a>',
            reverse("admin:django_distlock_reservation_changelist"),
            urlencode({"q": str(Cart(wallet=wallet))}),
            reverse("admin:django_distlock_journalentry_changelist"),
            urlencode({"counter": "shop.wallet.balance", "row": wallet.pk}),
        )


@admin.register(Voucher)
class VoucherAdmin(VersionedAdminMixin, ModelAdmin):  # type: ignore[misc]
    list_display = ("code", "value", "redeemed")
    readonly_fields = ("redeemed",)


class ReadOnlyAdmin(ModelAdmin):  # type: ignore[misc]
    """For what only the checkout may write."""

    def has_add_permission(self, request: Any) -> bool:
        return False

    def has_change_permission(self, request: Any, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: Any, obj: Any = None) -> bool:
        return False


@admin.register(Order)
class OrderAdmin(ReadOnlyAdmin):
    list_display = ("__str__", "wallet", "total", "payment", "payment__state", "placed")
    list_select_related = ("wallet__owner", "payment")


@admin.register(Payment)
class PaymentAdmin(ReadOnlyAdmin):
    list_display = ("__str__", "wallet", "fee", "by_card", "state", "started")
    list_filter = ("state",)
    list_select_related = ("wallet__owner",)
