from django.contrib import admin
from django.http import HttpResponse
from django.template import engines

from django_distlock.admin import VersionedAdminMixin, counter_links
from tests.app.counter_models import Ware
from tests.app.models import Item, Poster, Shelf


@admin.register(Item)
class ItemAdmin(VersionedAdminMixin, admin.ModelAdmin):
    fields = ["name", "price", "stock"]
    list_display = ["id", "name", "price", "stock"]
    list_editable = ["name", "price", "stock"]
    ordering = ["-id"]
    actions = ["give_away", "give_away_if_sure"]

    @admin.action
    def give_away(self, request, rows):
        rows.update(price=0)

    @admin.action
    def give_away_if_sure(self, request, rows):
        if "sure" in request.POST:
            return self.give_away(request, rows)
        page = engines["django"].from_string(
            '<form method="post">{% csrf_token %}<input name="sure">'
            '<input name="action" value="give_away_if_sure">'
            '<input name="_selected_action" value="{{ rows.0.pk }}"></form>'
        )
        return HttpResponse(page.render({"rows": rows}, request))


class ItemInline(admin.TabularInline):
    model = Item
    fields = ["name", "stock"]
    extra = 1


@admin.register(Shelf)
class ShelfAdmin(VersionedAdminMixin, admin.ModelAdmin):
    inlines = [ItemInline]
    readonly_fields = ["version"]


@admin.register(Poster)
class PosterAdmin(VersionedAdminMixin, admin.ModelAdmin):
    pass


@admin.register(Ware)
class WareAdmin(VersionedAdminMixin, admin.ModelAdmin):
    list_display = ["id", "stock", counter_links]
