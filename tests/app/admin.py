from django.contrib import admin

from django_distlock.admin import VersionedAdminMixin
from tests.app.models import Item, Shelf


@admin.register(Item)
class ItemAdmin(VersionedAdminMixin, admin.ModelAdmin):
    fields = ["name", "price", "stock"]
    list_display = ["id", "name", "stock"]
    list_editable = ["name", "stock"]
    ordering = ["id"]


class ItemInline(admin.TabularInline):
    model = Item
    fields = ["name", "stock"]
    extra = 1


@admin.register(Shelf)
class ShelfAdmin(VersionedAdminMixin, admin.ModelAdmin):
    inlines = [ItemInline]
    readonly_fields = ["version"]
