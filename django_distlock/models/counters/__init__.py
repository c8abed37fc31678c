"""Stock and balances: their changes, reservations and journal."""

from django_distlock.models.counters.column import all_counters

__all__ = ["all_counters"]
