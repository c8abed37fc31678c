"""The form field of a version, and formsets that know when a row has gone.

The page carries the version, and a short digest of each field's stored value. When the
form comes back, the digests tell the editor's changes from other people's, so that only
hers are stored.
"""

from __future__ import annotations

import json
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Model
from django.utils.crypto import salted_hmac
from django.utils.text import Truncator, capfirst
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_distlock.compat.models import drop_initial_forms, replace_data
from django_distlock.forms.counts import (
    CountFieldMixin,
    RowField,
    editors_of,
    hidden_input,
)

if TYPE_CHECKING:
    FormSetBase = forms.BaseModelFormSet[Any, Any]
else:
    FormSetBase = object

#: Given to a row whose form was sent without a version. No stored row has it.
NO_VERSION = -1


class _BoundVersion(forms.BoundField):
    field: VersionFormField

    def value(self) -> Any:
        if self.field.stored is not None:  # The page now shows the row as it is.
            return self.field.current
        if self.form.is_bound:
            return self.data
        return getattr(self.field.row, self.field.attname, 0)

    def as_widget(self, *args: Any, **kwargs: Any) -> Any:
        field = self.field
        name = f"{self.html_name}-seen"
        if field.stored is None and self.form.is_bound:
            seen = self.form.data.get(name, "")
        else:
            seen = json.dumps(field.stored or field.snapshot(), separators=(",", ":"))
        return super().as_widget(*args, **kwargs) + hidden_input(name, seen)


class VersionFormField(RowField, forms.IntegerField):
    """Carries the version that the editor saw, and what the fields then held."""

    bound_field_class = _BoundVersion
    widget = forms.HiddenInput
    #: Set by ``clean()``: the row's version and ``snapshot()``, and the verdict.
    current = 0
    stored: dict[str, Any] | None = None
    is_stale = False

    def __init__(self, *, attname: str, **kwargs: Any) -> None:
        super().__init__(required=False, **kwargs)
        self.attname = attname

    def has_changed(self, initial: Any, data: Any) -> bool:
        return False

    def clean(self, value: Any) -> int:
        if (row := self.row) is None:
            return 0
        form = self.bound.form
        try:
            seen = super().clean(value)
        except ValidationError:
            seen = None
        self.current = int(getattr(row, self.attname))
        self.stored = self.snapshot()
        self.is_stale = seen != self.current
        theirs = self._keep_their_changes(self.stored)
        if not self.is_stale or self._stores_nothing():
            return self.current
        # On the form, as nobody would see an error on a hidden field.
        form.add_error(None, self._explain(row, seen, theirs))
        # Even an invalid form's row can be deleted, which must conflict as well.
        version = NO_VERSION if seen is None else int(seen)
        row._meta.get_field(self.attname).save_form_data(row, version)
        return version

    def _stores_nothing(self) -> bool:
        """Return whether the form has nothing new, so that a conflict does no harm."""
        form = self.bound.form
        # A form does not know its formset, but only those have both of these marks.
        in_formset = not form.use_required_attribute and form.prefix
        if in_formset and not form.has_changed():
            return True  # A formset does not save a form that is unchanged.
        changed = [form.fields[name] for name in form.changed_data]
        return bool(changed) and all(
            isinstance(field, CountFieldMixin) and field.is_resend()
            for field in changed
        )

    def snapshot(self) -> dict[str, Any]:
        """Return a digest of each field's stored value, or a many-to-many's keys."""
        fields = self.bound.form.fields
        snapshot: dict[str, Any] = {}
        if self.row is None:
            return snapshot
        names = [name for name in fields if not isinstance(fields[name], RowField)]
        for name, value in forms.model_to_dict(self.row, names).items():
            if isinstance(fields[name], forms.ModelMultipleChoiceField):
                snapshot[name] = sorted(map(str, fields[name].prepare_value(value)))
            else:
                snapshot[name] = _digest(name, value)
        return snapshot

    def _shown(self) -> dict[str, Any]:
        """Return the snapshot that the page carried; an empty one if it has none."""
        try:
            shown = json.loads(self.bound.form.data[f"{self.bound.html_name}-seen"])
        except (KeyError, TypeError, ValueError, RecursionError):
            return {}
        return shown if isinstance(shown, dict) else {}

    def _keep_their_changes(self, stored: dict[str, Any]) -> list[str]:
        """Put others' values into the fields that the editor left alone.

        Return the names of all fields that others have changed.
        """
        form = self.bound.form
        shown = self._shown()
        if not shown:
            return [name for name in form.changed_data if name in stored]
        theirs = [name for name in stored if shown.get(name) != stored[name]]
        for name in theirs:
            bound = form[name]
            then = shown.get(name)
            if bound.field.disabled or isinstance(bound.field, forms.FileField):
                continue  # These never send an old value back.
            if isinstance(then, list) and isinstance(stored[name], list):
                # A many-to-many changes without the version, so this is always done.
                replace_data(bound, _merge_choices(bound, then, stored[name]))
            elif then in _digests_of_input(bound):
                replace_data(bound, _as_input(bound))
        return theirs

    def _explain(
        self, row: Model, seen: int | None, theirs: list[str]
    ) -> list[ValidationError]:
        if seen is None:
            problem = _(
                "This edit does not say which version of the %(name)s it changes."
            )
        else:
            problem = _("Someone else changed this %(name)s while you were editing it.")
        advice = _("Your edit is below. Save again to store it as it stands.")
        facts = {"name": row._meta.verbose_name}
        errors = [ValidationError(f"{problem} {advice}", "version_conflict", facts)]
        for bound in self.bound.form:
            field = bound.field
            if bound.name in theirs:
                errors.append(_now_holds(bound.label, _display(row, bound.name)))
            elif isinstance(field, CountFieldMixin) and field.has_moved():
                errors.append(_now_holds(bound.label, str(field.levels)))
        return errors


def _digest(name: str, value: Any) -> str:
    # Keyed, since a page may list a field without showing what it holds.
    text = ascii((name, _plain(value)))
    return salted_hmac(__name__, text, algorithm="sha256").hexdigest()[:12]


def _plain(value: Any) -> str:
    """Return a value as text, less what a trip through a browser would change."""
    if isinstance(value, Model):
        value = value.pk
    elif isinstance(value, datetime) and value.tzinfo:
        value = value.replace(microsecond=0).timestamp()
    elif isinstance(value, datetime | time):
        value = value.replace(microsecond=0)
    elif isinstance(value, Decimal) and value.is_finite():
        value = value.as_integer_ratio()
    elif isinstance(value, dict | list):
        value = json.dumps(value, sort_keys=True, default=str)
    return "" if value is None else str(value).replace("\r\n", "\n").strip()


def _digests_of_input(bound: forms.BoundField) -> list[str]:
    """Return the digests of what was sent for a field, both raw and cleaned."""
    values = [bound.data]
    with suppress(ValidationError):
        values.append(bound.field.clean(bound.data))
    return [_digest(bound.name, value) for value in values]


def _as_input(bound: forms.BoundField) -> Any:
    """Return what a new page would send for a field that is left alone."""
    value = bound.field.prepare_value(bound.initial)
    if isinstance(bound.field.widget, forms.MultiWidget):
        return bound.field.widget.decompress(value)
    return value


def _merge_choices(bound: forms.BoundField, then: list[Any], now: list[str]) -> Any:
    """Return the editor's choices, with what others have added and removed since."""
    field: Any = bound.field
    shown = set(map(str, then))
    key = field.to_field_name or "pk"
    added = field.queryset.filter(**{f"{key}__in": set(now) - shown})
    removed = shown - set(now)
    chosen = [*map(str, bound.data or ()), *map(str, field.prepare_value(added))]
    return [choice for choice in dict.fromkeys(chosen) if choice not in removed]


def _display(row: Model, name: str) -> str:
    if row._meta.get_field(name).many_to_many:
        return ", ".join(map(str, getattr(row, name).all()))
    value = getattr(row, name)
    if display := getattr(row, f"get_{name}_display", None):
        value = display()
    return "" if value is None else str(value)


def _now_holds(label: Any, value: str) -> ValidationError:
    return ValidationError(
        _("%(label)s is now “%(value)s”."),
        "changed",
        {"label": capfirst(label), "value": Truncator(value).chars(300)},
    )


class VersionedFormSetMixin(FormSetBase):
    """Explains rows that were deleted, or that changed before they could be.

    It also reads the counts of all rows in one query.
    """

    model: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Django would show an error on the hidden key, which nobody can see or mend.
        self.gone = self._find_gone() if self.is_bound else set()
        if self.gone:
            drop_initial_forms(self, self.gone)

    @cached_property
    def levels(self) -> dict[str, Any]:
        """The ``Levels`` of each row, by the counter's name and the row's key."""
        editors = editors_of(self.model).items()
        return {name: editor.read(self.get_queryset()) for name, editor in editors}

    def add_fields(self, form: Any, index: int | None) -> None:
        super().add_fields(form, index)
        for name in form.fields.keys() & editors_of(self.model):
            if levels := self.levels[name].get(form.instance.pk):
                form.fields[name].levels = levels

    def _find_gone(self) -> set[int]:
        pk = self.model._meta.pk
        keys = {row.pk for row in self.get_queryset()}
        gone = set()
        for index in range(min(self.initial_form_count(), self.total_form_count())):
            sent = self.data.get(f"{self.add_prefix(index)}-{pk.name}")
            with suppress(ValidationError):
                if sent and pk.to_python(sent) not in keys:
                    gone.add(index)
        return gone

    def clean(self) -> None:
        if self.gone:
            raise self._explain_gone()
        # The errors of a form that is marked for deletion are not counted.
        for form in self.initial_forms:
            fields = form.fields.values()
            stale = any(isinstance(f, VersionFormField) and f.is_stale for f in fields)
            if stale and getattr(form, "cleaned_data", {}).get("DELETE"):
                problem = _(
                    "Someone else changed “%(row)s”, which you are deleting. Save again"
                    " to delete it anyway."
                )
                facts = {"row": form.instance}
                raise ValidationError(problem, "version_conflict", facts)
        super().clean()

    def _explain_gone(self) -> ValidationError:
        problem = ngettext(
            "Someone else removed one %(name)s that was on your page, so it is no"
            " longer shown. Nothing was saved yet: save again to store your other"
            " changes.",
            "Someone else removed %(count)d %(names)s that were on your page, so they"
            " are no longer shown. Nothing was saved yet: save again to store your"
            " other changes.",
            len(self.gone),
        )
        facts = {
            "count": len(self.gone),
            "name": self.model._meta.verbose_name,
            "names": self.model._meta.verbose_name_plural,
        }
        return ValidationError(problem, "deleted", facts)
