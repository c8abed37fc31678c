"""The app's own tables."""

from django_distlock.models.tables.history import ForcedRelease, HistoryRow
from django_distlock.models.tables.locks import Clock, Lock
from django_distlock.models.tables.once import (
    Job,
    Rerun,
    StoredResponse,
    read_with_clock,
)

__all__ = [
    "Clock",
    "ForcedRelease",
    "HistoryRow",
    "Job",
    "Lock",
    "Rerun",
    "StoredResponse",
    "read_with_clock",
]
