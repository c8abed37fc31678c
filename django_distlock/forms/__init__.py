"""Form fields that compare a row with what its editor saw.

A ``ModelForm`` gets them from the model, so it needs no mixin.
"""

from django_distlock.forms.counts import ADJUSTMENTS, CountFieldMixin
from django_distlock.forms.versions import VersionedFormSetMixin, VersionFormField

__all__ = [
    "ADJUSTMENTS",
    "CountFieldMixin",
    "VersionFormField",
    "VersionedFormSetMixin",
]
