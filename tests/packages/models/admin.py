from django.contrib import admin
from reversion.admin import VersionAdmin
from simple_history.admin import SimpleHistoryAdmin

from django_distlock.admin import VersionedAdminMixin
from tests.packages.models.models import Priced, Purse, Reverted, Wallet


@admin.register(Wallet)
class WalletAdmin(VersionedAdminMixin, SimpleHistoryAdmin):
    pass


@admin.register(Reverted)
class RevertedAdmin(VersionedAdminMixin, VersionAdmin):
    pass


@admin.register(Priced, Purse)
class MoneyAdmin(VersionedAdminMixin, admin.ModelAdmin):
    pass
