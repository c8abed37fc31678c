"""Form fields that compare a row with what its editor saw.

A ``ModelForm`` gets them from the model, so it needs no mixin. The page carries the
version, and a short digest of each field's stored value. When the form comes back,
the digests tell the editor's changes from other people's, so that only hers are stored.
"""

from __future__ import annotations

import json
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Model
from django.utils.crypto import salted_hmac
from django.utils.html import format_html
from django.utils.text import Truncator, capfirst
from django.utils.translation import gettext as _

from django_distlock.compat.models import combine, notes, replace_data

#: In ``notes()``: by counter, the amount that the instance's next save is to add.
ADJUSTMENTS = "distlock_adjustments"
#: In ``notes()``: the counters whose new values a count field has compared.
COMPARED = "distlock_compared"


class _RowField(forms.Field):
    """A field that can see its form, and the row that the form edits."""

    #: Each form has its own copy of a field, so this is never shared.
    bound: forms.BoundField

    def get_bound_field(
        self, form: forms.BaseForm, field_name: str
    ) -> forms.BoundField:
        self.bound = super().get_bound_field(form, field_name)
        return self.bound

    @property
    def row(self) -> Model | None:
        """The stored row that the form edits, if it edits one."""
        form = self.bound.form if hasattr(self, "bound") else None
        instance: Model | None = getattr(form, "instance", None)
        return None if instance is None or instance._state.adding else instance


class _BoundVersion(forms.BoundField):
    field: VersionFormField

    def value(self) -> Any:
        if self.field.stored is not None:  # The page now shows the row as it is.
            return self.field.current
        if self.form.is_bound:
            return self.data
        return getattr(self.field.row, self.field.attname, 0)

    def as_widget(self, *args: Any, **kwargs: Any) -> Any:
        field, name = self.field, f"{self.html_name}-seen"
        if field.stored is None and self.form.is_bound:
            seen = self.form.data.get(name, "")
        else:
            seen = json.dumps(field.stored or field.snapshot(), separators=(",", ":"))
        widget = super().as_widget(*args, **kwargs)
        return format_html("{}{}", widget, forms.HiddenInput().render(name, seen))


class VersionFormField(_RowField, forms.IntegerField):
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
        self.current, self.stored = int(getattr(row, self.attname)), self.snapshot()
        self.is_stale = seen != self.current
        theirs = self._keep_their_changes(self.stored)
        # A form does not know its formset, but only those have both of these marks.
        in_formset = not form.use_required_attribute and form.prefix
        if not self.is_stale or (in_formset and not form.has_changed()):
            return self.current  # A formset does not save a form that is unchanged.
        # On the form, as nobody would see an error on a hidden field.
        form.add_error(None, self._explain(row, seen, theirs))
        # Even an invalid form's row can be deleted, which must conflict as well.
        vars(row)[self.attname] = version = -1 if seen is None else seen
        return int(version)

    def snapshot(self) -> dict[str, Any]:
        """Return a digest of each field's stored value, or a many-to-many's keys."""
        fields, snapshot = self.bound.form.fields, dict[str, Any]()
        names = [name for name in fields if not isinstance(fields[name], _RowField)]
        values = forms.model_to_dict(self.row, names) if self.row else {}
        for name, value in values.items():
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
        form, shown = self.bound.form, self._shown()
        if not shown:
            return [name for name in form.changed_data if name in stored]
        theirs = [name for name in stored if shown.get(name) != stored[name]]
        for name in theirs:
            bound, then = form[name], shown.get(name)
            if bound.field.disabled or isinstance(bound.field, forms.FileField):
                continue  # These never send an old value back.
            if isinstance(then, list) and isinstance(stored[name], list):
                # A many-to-many changes without the version, so this is always done.
                replace_data(bound, _merge_choices(bound, then, stored[name]))
            elif self.is_stale and then in _digests_of_input(bound):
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
        name, form = {"name": row._meta.verbose_name}, self.bound.form
        return [
            ValidationError(f"{problem} {advice}", "version_conflict", name),
            *(_now_holds(form[field].label, _display(row, field)) for field in theirs),
        ]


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
    value, widget = bound.field.prepare_value(bound.initial), bound.field.widget
    return widget.decompress(value) if isinstance(widget, forms.MultiWidget) else value


def _merge_choices(bound: forms.BoundField, then: list[Any], now: list[str]) -> Any:
    """Return the editor's choices, with what others have added and removed since."""
    field: Any = bound.field
    shown, key = set(map(str, then)), field.to_field_name or "pk"
    added = field.queryset.filter(**{f"{key}__in": set(now) - shown})
    removed = shown - set(now)
    chosen = [*map(str, bound.data or ()), *map(str, field.prepare_value(added))]
    return [choice for choice in dict.fromkeys(chosen) if choice not in removed]


def _display(row: Model, name: str) -> str:
    if row._meta.get_field(name).many_to_many:
        return ", ".join(map(str, getattr(row, name).all()))
    display = getattr(row, f"get_{name}_display", None)
    value = display() if display else getattr(row, name)
    return "" if value is None else str(value)


def _now_holds(label: Any, value: str) -> ValidationError:
    return ValidationError(
        _("%(label)s is now “%(value)s”."),
        "changed",
        {"label": capfirst(label), "value": Truncator(value).chars(300)},
    )


class _BoundCount(forms.BoundField):
    field: CountFieldMixin

    def as_widget(self, *args: Any, **kwargs: Any) -> Any:
        field, html = self.field, super().as_widget(*args, **kwargs)
        if field.row is None:
            return html
        seen = _number(self.initial)
        if self.form.is_bound and not field.overtaken:
            seen = self.form.data.get(self.html_initial_name)
        html += forms.HiddenInput().render(self.html_initial_name, seen)
        wanted = field.adjustable or field.overtaken or field.typed_adjustment
        if not wanted or field.disabled or self.is_hidden:
            return html
        attrs = {
            "step": "any",
            "placeholder": _("Add or remove"),
            "title": _("An amount to add, such as 5, or to remove, such as -3"),
            "aria-label": _("Add to or remove from %(name)s") % {"name": self.label},
            "style": "width: 9em; margin-inline-start: 0.5em",
        }
        name = field.adjustment_name
        return html + forms.NumberInput(attrs).render(name, field.typed_adjustment)


class CountFieldMixin(_RowField):
    """Leaves a count alone unless the editor changed it, and it has not moved.

    A second input takes an amount to add or remove, which no sale can conflict with.
    It appears after a conflict, or from the start if ``adjustable`` is set.
    """

    bound_field_class = _BoundCount
    adjustable = False
    #: Whether the editor is being told that the count has moved.
    overtaken = False

    @property
    def adjustment_name(self) -> str:
        return f"{self.bound.html_name}-adjust"

    @property
    def typed_adjustment(self) -> str:
        return str(self.bound.form.data.get(self.adjustment_name) or "").strip()

    def has_changed(self, initial: Any, data: Any) -> bool:
        if self.row is None or self.disabled:
            return super().has_changed(initial, data)
        try:
            return bool(self.typed_adjustment) or self._was_edited(super().clean(data))
        except ValidationError:
            return True

    def clean(self, value: Any) -> Any:
        typed = super().clean(value)
        if (row := self.row) is None or self.disabled:
            return typed
        name, known = self.bound.name, notes(row)
        current = getattr(row, name)
        known[COMPARED] = {*known.get(COMPARED, ()), name}
        adjustment = self._adjustment()
        known[ADJUSTMENTS] = known.get(ADJUSTMENTS, {}) | {name: adjustment}
        if not self._was_edited(typed):
            return current
        if adjustment:
            self.overtaken = True
            replace_data(self.bound, _as_input(self.bound), clean_again=False)
            problem = _(
                "Give either a new value or an amount to add. The value has been put"
                " back: save again to add the amount."
            )
            raise ValidationError(problem, "count_and_amount")
        if _number(current) == self._seen() or typed == current:
            return typed
        self.overtaken = True
        problem = _(
            "This has become %(current)s meanwhile. Save again to replace that, or give"
            " an amount to add or remove."
        )
        raise ValidationError(problem, "count_conflict", {"current": current})

    def _seen(self) -> Decimal | None:
        text = self.bound.form.data.get(self.bound.html_initial_name)
        try:
            seen: Decimal | None = forms.DecimalField(required=False).clean(text)
        except ValidationError:
            return None
        return seen

    def _was_edited(self, typed: Any) -> bool:
        currencies = {getattr(v, "currency", None) for v in (typed, self.bound.initial)}
        return _number(typed) != self._seen() or len(currencies) > 1

    def _adjustment(self) -> Any:
        whole = not isinstance(self, forms.DecimalField | forms.MultiValueField)
        kind = forms.IntegerField if whole else forms.DecimalField
        return kind(required=False).clean(self.typed_adjustment)


def _number(value: Any) -> Any:
    return getattr(value, "amount", value)  # django-money's values have a currency too.


def as_count_field(field: forms.Field) -> forms.Field:
    """Add ``CountFieldMixin`` to whatever form field a counter column has made."""
    if not isinstance(field, CountFieldMixin):
        field.__class__ = combine(CountFieldMixin, type(field), named_after=type(field))
        field.bound_field_class = _BoundCount  # Its __init__ has hidden the mixin's.
    field.show_hidden_initial = False  # It renders and reads that input itself.
    return field


def check_compared(row: Model, name: str, value: object) -> None:
    """Refuse a new count from a form field that cannot know what its editor saw."""
    compared = notes(row).get(COMPARED, set())
    notes(row)[COMPARED] = compared - {name}
    if not (name in compared or row._state.adding or value == getattr(row, name)):
        problem = _(
            "This form cannot change %(name)s safely: its field needs CountFieldMixin."
        )
        raise ValidationError(problem, "unguarded_count", {"name": name})
