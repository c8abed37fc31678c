"""Admin pages that compare a row with the version that its editor saw."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.utils import flatten_fieldsets
from django.db import router, transaction
from django.http import HttpRequest, HttpResponseRedirect
from django.utils.html import format_html
from django.utils.translation import gettext as _

from django_distlock.exceptions import VersionConflict
from django_distlock.models.fields import version_field

if TYPE_CHECKING:
    Base = admin.ModelAdmin[Any]
else:
    Base = object


class VersionedAdminMixin(Base):
    """For a ``ModelAdmin``, whose inlines it covers too, or for an inline alone."""

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        fieldsets = list(super().get_fieldsets(request, obj))
        version = version_field(self.model)
        if version and fieldsets and version.name not in flatten_fieldsets(fieldsets):
            title, options = fieldsets[0]
            fields = [*options["fields"], version.name]
            fieldsets[0] = title, {**options, "fields": fields}
        return fieldsets

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return self._without_version(super().get_readonly_fields(request, obj))

    def get_exclude(self, request: HttpRequest, obj: Any = None) -> Any:
        excluded = super().get_exclude(request, obj)
        if excluded is None:  # The admin would now turn to the form's own list.
            excluded = getattr(getattr(self.form, "_meta", None), "exclude", None)
        return excluded and self._without_version(excluded)

    def _without_version(self, names: Any) -> list[Any]:
        version = version_field(self.model)
        return [name for name in names if not version or name != version.name]

    def get_inlines(self, request: HttpRequest, obj: Any) -> Any:
        return [
            inline
            if issubclass(inline, VersionedAdminMixin)
            else type(inline.__name__, (VersionedAdminMixin, inline), {})
            for inline in super().get_inlines(request, obj)
        ]

    def get_changelist_formset(self, request: HttpRequest, **kwargs: Any) -> Any:
        formset: Any = super().get_changelist_formset(request, **kwargs)
        if not (field := version_field(self.model)):
            return formset
        version = field

        class KeyAndVersion(forms.BoundField):
            # A row's key is the only hidden field that the list renders.
            def __str__(self) -> Any:
                return format_html("{}{}", super().__str__(), self.form[version.name])

        class VersionedFormSet(formset):  # type: ignore[misc]
            def add_fields(self, form: Any, index: int | None) -> None:
                super().add_fields(form, index)
                form.fields[version.name] = version.formfield()
                form.fields[self.model._meta.pk.name].bound_field_class = KeyAndVersion

        return VersionedFormSet

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return self._surviving(super().changeform_view, request, *args, **kwargs)

    def changelist_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return self._surviving(super().changelist_view, request, *args, **kwargs)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return self._surviving(super().delete_view, request, *args, **kwargs)

    def _surviving(
        self, view: Callable[..., Any], request: HttpRequest, *args: Any, **kwargs: Any
    ) -> Any:
        """Explain a conflict that arose between validation and saving."""
        if request.method != "POST":
            return view(request, *args, **kwargs)
        using = router.db_for_write(self.model)
        # Run again, a form fails its validation instead. An action must not repeat.
        tries = 1 if "action" in request.POST and "_save" not in request.POST else 2
        for _try in range(tries):
            with suppress(VersionConflict), transaction.atomic(using):
                return view(request, *args, **kwargs)
        problem = _(
            "Someone else changed this meanwhile. Please check it, and try again."
        )
        self.message_user(request, problem, messages.ERROR)
        return HttpResponseRedirect(request.get_full_path())
