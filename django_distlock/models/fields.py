"""``VersionField``, and which of a model's fields are its version and its counters.

A counter is a column that ``StockMixin`` or ``BalanceMixin`` guards. Both kinds are
recorded on the model by ``registration.py``, and the other modules ask for them here.
"""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from django.core import checks
from django.db import models
from django.db.models.query_utils import DeferredAttribute
from django.db.models.signals import class_prepared
from django.dispatch import receiver

from django_distlock.compat.models import SteppedModel, is_registered, notes
from django_distlock.compat.packages import is_event_model

if TYPE_CHECKING:
    BigIntegerField = models.BigIntegerField[int, int]
else:
    BigIntegerField = models.BigIntegerField

#: In ``notes()``: true once other code has assigned to the instance's version.
ASSIGNED_VERSION = "distlock_assigned_version"
#: In ``notes()``: a deferred version, fetched after the rest of its row.
LATE_VERSION = "distlock_late_version"


class SeenVersion(int):
    """A version that a client sent back. ``update()`` checks it, and raises it."""


class VersionAttribute(DeferredAttribute):
    def fetch_many(self, instances: Any) -> None:
        # Django 6.1 can load a deferred field this way, with no refresh_from_db().
        name = self.field.attname
        late = [instance for instance in instances if name not in instance.__dict__]
        super().fetch_many(instances)
        for instance in late:
            notes(instance)[LATE_VERSION] = instance.__dict__.get(name)


class WatchedVersionAttribute(VersionAttribute):
    """Notes when a version is assigned, as it is from a file or a request.

    It slows the loading of rows, and only a model that has counters needs to know.
    """

    def __set__(self, instance: models.Model, value: Any) -> None:
        name = self.field.attname
        if name in instance.__dict__:  # Otherwise it is being loaded.
            notes(instance)[ASSIGNED_VERSION] = True
        instance.__dict__[name] = value

    def __delete__(self, instance: models.Model) -> None:
        del instance.__dict__[self.field.attname]


class VersionField(BigIntegerField):
    """Counts a row's changes, so that a stale copy cannot overwrite a newer one."""

    descriptor_class = VersionAttribute
    #: True in a history table, where the field only records another row's version.
    is_copy = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # 0 marks an object that has never been saved.
        kwargs.setdefault("default", 0)
        super().__init__(*args, **kwargs)

    def contribute_to_class(
        self, cls: type[models.Model], name: str, private_only: bool = False
    ) -> None:
        # History packages copy the fields of a finished model.
        copied = hasattr(self, "model") and not self.model._meta.abstract
        self.is_copy = copied or is_event_model(cls)
        super().contribute_to_class(cls, name, private_only)
        if is_registered(cls):  # It comes by add_to_class().
            _set_up(cls)

    def deconstruct(self) -> Any:
        name, path, args, kwargs = super().deconstruct()
        path = path.replace("models.fields.VersionField", "models.VersionField")
        return name, path, args, kwargs

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        if add and not self.is_copy and not getattr(model_instance, self.attname):
            self.set(model_instance, 1)
        return model_instance.__dict__.get(self.attname)

    def set(self, instance: models.Model, version: Any) -> None:
        """Give an instance a version, without counting that as an assignment."""
        instance.__dict__[self.attname] = version

    def save_form_data(self, instance: models.Model, data: Any) -> None:
        self.set(instance, data)  # A form's count fields make their own comparison.

    def formfield(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_copy:
            return super().formfield(*args, **kwargs)
        from django_distlock.forms import VersionFormField

        label = kwargs.get("label", self.verbose_name)
        return VersionFormField(attname=self.attname, label=label)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        messages = super().check(**kwargs)
        if not self.is_copy and (self.null or version_field(self.model) is not self):
            problem = "A model can have one VersionField, and it cannot be null."
            messages.append(checks.Error(problem, obj=self, id="distlock.E003"))
        return messages


@receiver(class_prepared)
def _set_up(sender: type[models.Model], **kwargs: Any) -> None:
    if issubclass(sender, SteppedModel) or find_version(sender):
        # That module needs the whole package, so it waits for the first such model.
        import_module("django_distlock.models.registration").set_up(sender)


def find_version(model: type[models.Model]) -> VersionField | None:
    """Search a model's fields, which ``version_field()`` need not do again."""
    # Not _meta.fields, which a child has cached before its parent's add_to_class().
    tables = [model._meta.concrete_model or model, *model._meta.all_parents]
    fields = (field for table in tables for field in table._meta.local_fields)
    versions = (field for field in fields if isinstance(field, VersionField))
    return next((field for field in versions if not field.is_copy), None)


def version_field(model: type[models.Model]) -> VersionField | None:
    return getattr(model._meta, "distlock_version", None)


def are_exempt(model: type[models.Model], names: Iterable[str]) -> bool:
    """Return whether a write of only these fields leaves the version alone."""
    exempt: dict[str, str] = getattr(model._meta, "distlock_exempt", {})
    return bool(exempt) and all(name in exempt for name in names)


def counter_fields(model: type[models.Model]) -> list[models.Field[Any, Any]]:
    return list(getattr(model._meta, "distlock_counters", ()))
