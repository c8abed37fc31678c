"""``VersionField``, and which of a model's fields are guarded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from django.core import checks
from django.db import models

from django_distlock.forms import VersionFormField

if TYPE_CHECKING:
    BigIntegerField = models.BigIntegerField[int, int]
else:
    BigIntegerField = models.BigIntegerField


class VersionField(BigIntegerField):
    """Counts a row's changes, so that a stale copy cannot overwrite a newer one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # 0 marks an object that has never been saved.
        kwargs.setdefault("default", 0)
        super().__init__(*args, **kwargs)

    def deconstruct(self) -> Any:
        name, path, args, kwargs = super().deconstruct()
        path = path.replace("models.fields.VersionField", "models.VersionField")
        return name, path, args, kwargs

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        if add and not getattr(model_instance, self.attname):
            setattr(model_instance, self.attname, 1)
        return vars(model_instance).get(self.attname)

    def formfield(self, *args: Any, **kwargs: Any) -> Any:
        label = kwargs.get("label", self.verbose_name)
        return VersionFormField(attname=self.attname, label=label)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        messages = super().check(**kwargs)
        if self.null or version_field(self.model) is not self:
            problem = "A model can have one VersionField, and it cannot be null."
            messages.append(checks.Error(problem, obj=self, id="distlock.E003"))
        return messages


def version_field(model: type[models.Model]) -> VersionField | None:
    for field in model._meta.concrete_fields:
        if isinstance(field, VersionField):
            return field
    return None


def counter_fields(model: type[models.Model]) -> list[models.Field[Any, Any]]:
    """Return the fields that ``StockMixin`` and ``BalanceMixin`` guard."""
    return getattr(model, "_distlock_counters", [])
