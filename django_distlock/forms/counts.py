"""The form field of a stock or a balance: "set on hand", and "add or remove".

Its input shows what is on hand, reserved or not. The page also carries the number that
it showed, and a key, so that an amount that is sent twice is added once.
``models/counters/edits.py`` reads the numbers, and makes the changes.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple
from uuid import uuid4

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Model
from django.forms.utils import flatatt
from django.utils.formats import localize
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from django_distlock.compat.models import combine, notes

#: In ``notes()``: by counter, the edit that the instance's next save is to apply.
ADJUSTMENTS = "distlock_adjustments"
#: In ``notes()``: the counters whose new values a count field has compared.
COMPARED = "distlock_compared"

_NUMBER = forms.DecimalField(required=False)


class Levels(NamedTuple):
    """How much one row has."""

    on_hand: Any
    reserved: Any = 0
    available: Any = None
    #: Whether some of it is off the column, as it is until a reservation is swept.
    has_reservations: bool = False

    def __str__(self) -> str:
        if self.on_hand is None:
            return ""
        if not self.has_reservations:
            return str(localize(self.on_hand))
        text = _("%(on_hand)s on hand, %(reserved)s reserved, %(available)s available")
        return text % {name: localize(value) for name, value in self._asdict().items()}


def editors_of(model: type[Model]) -> dict[str, Any]:
    """Return the ``CountEditor`` of each of a model's counters, by its field's name."""
    fields = getattr(model._meta, "distlock_counters", ())
    return {field.name: field.distlock_editor for field in fields}


def hidden_input(name: str, value: Any) -> SafeString:
    # A widget would render a template, which is slow for each row of a list.
    attrs = {"name": name, "value": value}
    return format_html('<input type="hidden"{}>', flatatt(attrs))


def carries_a_key(data: Mapping[str, Any]) -> bool:
    """Return whether a page has a count's key, which no other page has."""
    initial = (value for name, value in data.items() if name.startswith("initial-"))
    return any(re.fullmatch(r"\S* [0-9a-f]{32}", value) for value in initial)


class RowField(forms.Field):
    """A field that can see its form, and the row that the form edits."""

    #: Each form has its own copy of a field, so this is never shared.
    bound: forms.BoundField
    #: The stored row that the form edits, if it edits one.
    row: Any = None

    def get_bound_field(
        self, form: forms.BaseForm, field_name: str
    ) -> forms.BoundField:
        self.bound = super().get_bound_field(form, field_name)
        instance = getattr(form, "instance", None)
        if isinstance(instance, Model) and not instance._state.adding:
            self.row = instance
        return self.bound


class _BoundCount(forms.BoundField):
    field: CountFieldMixin

    @cached_property
    def initial(self) -> Any:
        if self.field.editor:
            return self.field.levels.on_hand
        return self.form.get_initial_for_field(self.field, self.name)

    def value(self) -> Any:
        if self.field.editor and not self._keeps_typed_value():
            return self.field.prepare_value(self.field.levels.on_hand)
        return super().value()

    def as_widget(self, *args: Any, **kwargs: Any) -> Any:
        field = self.field
        html = super().as_widget(*args, **kwargs)
        if not field.editor:
            return html
        seen = _number(field.levels.on_hand)
        if self._refused("count_conflict"):
            html += hidden_input(f"{self.html_name}-refused", _number(field.typed()))
        elif self._keeps_typed_value():
            seen = field.seen()
        amount = field.sent("adjust")
        key = field.key()
        if self._refused("key_reused"):
            key = ""
        elif field.amount_was_added():
            amount = key = ""
        # They share an input, since Django limits how many a request may have.
        html += hidden_input(self.html_initial_name, f"{seen} {key or uuid4().hex}")
        if self.is_hidden:
            return html
        if self._offers_amount():
            html = _captioned(_("Set on hand"), html)
            html += _captioned(_("Add or remove"), self._amount(amount))
        return format_html("<span>{}{}</span>", html, self._levels())

    def _keeps_typed_value(self) -> bool:
        """Return whether the input shows what was sent, and not what is on hand."""
        if not self.form.is_bound or self._refused("count_and_amount"):
            return False
        return self.field.is_edited()

    def _refused(self, code: str) -> bool:
        return self.form.has_error(self.name, code)

    def _offers_amount(self) -> bool:
        field = self.field
        in_trouble = bool(field.sent("adjust")) or self._refused("count_conflict")
        wanted = field.adjustable or in_trouble or field.levels.has_reservations
        return wanted and not field.disabled

    def _amount(self, amount: str) -> str:
        attrs = {
            "name": f"{self.html_name}-adjust",
            "value": amount,
            "class": self.field.widget.attrs.get("class"),  # An admin theme's look.
            "placeholder": _("such as 5 or -3"),
            "aria-label": _("Add or remove: %(name)s") % {"name": self.label},
            "style": "width: 10em",
        }
        return format_html('<input type="number" step="any"{}>', flatatt(attrs))

    def _levels(self) -> str:
        """Return what is reserved, with a way to cancel it if it is in the way."""
        if not self.field.levels.has_reservations:
            return ""
        html = format_html("<br><small>{}</small>", str(self.field.levels))
        ticked = bool(self.field.sent("cancel"))
        if ticked or self._refused("too_much_reserved"):
            box = forms.CheckboxInput().render(f"{self.html_name}-cancel", ticked)
            text = _("Cancel the newest reservations until the rest fit")
            html += format_html(
                '<br><label style="all: unset">{} {}</label>', box, text
            )
        return html


class CountFieldMixin(RowField):
    """Leaves a count alone unless the editor changed it, and it has not moved.

    A second input takes an amount to add or remove, which no sale can conflict with.
    It appears if the row has reservations, after a conflict, or with ``adjustable``.
    """

    bound_field_class = _BoundCount
    adjustable = False
    #: What ``clean()`` has left for the row's ``save()`` to do.
    edit: Any = None

    @property
    def editor(self) -> Any:
        """The counter's ``CountEditor``. A row that is not stored yet needs none."""
        if self.row is None:
            return None
        return editors_of(type(self.row)).get(self.bound.name)

    @cached_property
    def levels(self) -> Levels:
        (levels,) = self.editor.read([self.row]).values()
        return levels  # type: ignore[no-any-return]

    def sent(self, suffix: str) -> str:
        """Return what was sent for one of the field's further inputs."""
        name = f"{self.bound.html_name}-{suffix}"
        return str(self.bound.form.data.get(name) or "").strip()

    def typed(self) -> Any:
        return super().clean(self.bound.data)

    def seen(self) -> Any:
        """Return what the editor's page said was on hand."""
        return _parse(self._carried().partition(" ")[0])

    def key(self) -> str:
        return self._carried().partition(" ")[2]

    def _carried(self) -> str:
        return str(self.bound.form.data.get(self.bound.html_initial_name, ""))

    def has_moved(self) -> bool:
        return bool(self.editor and _number(self.levels.on_hand) != self.seen())

    def is_edited(self) -> bool:
        """Return whether the editor has asked to set what is on hand."""
        if self.disabled:
            return False
        try:
            typed = self.typed()
        except ValidationError:
            return True
        refused = _parse(self.sent("refused"))
        if self.sent("adjust") and refused is not None and _number(typed) == refused:
            return False  # After a conflict, she has given an amount instead.
        currencies = {getattr(v, "currency", None) for v in (typed, self._current())}
        return _number(typed) != self.seen() or len(currencies) > 1

    def is_resend(self) -> bool:
        """Return whether the amount on this page has been added before."""
        if self.editor and self.sent("adjust"):
            with suppress(ValidationError):
                return self._plan_amount() is None
        return False

    def amount_was_added(self) -> bool:
        if self.edit:  # Its save takes it out of the notes.
            return notes(self.row)[ADJUSTMENTS].get(self.bound.name) is None
        return self.is_resend()

    def has_changed(self, initial: Any, data: Any) -> bool:
        if not self.editor or self.disabled:
            return super().has_changed(initial, data)
        return bool(self.sent("adjust")) or self.is_edited()

    def clean(self, value: Any) -> Any:
        if not self.editor:
            return super().clean(value)
        if self.disabled:
            return self._current()
        name = self.bound.name
        known = notes(self.row)
        known[COMPARED] = {*known.get(COMPARED, ()), name}
        known[ADJUSTMENTS] = known.get(ADJUSTMENTS, {}) | {name: None}
        if self.is_edited():
            typed = super().clean(value)
            self._check_new_value(typed)
            if self._current() == self.levels.on_hand:
                return typed  # Nothing is reserved, so the column is what is on hand.
            cancel = bool(self.sent("cancel"))
            self.edit = self.editor.plan_set(self.row, typed, self.levels, cancel)
        elif self.sent("adjust"):
            self.edit = self._plan_amount()
        known[ADJUSTMENTS][name] = self.edit
        return self._current()

    def _current(self) -> Any:
        return getattr(self.row, self.bound.name)

    def _check_new_value(self, typed: Any) -> None:
        if self.sent("adjust"):
            problem = _(
                "Give either a new value or an amount to add. The value has been put"
                " back: save again to add the amount."
            )
            raise ValidationError(problem, "count_and_amount")
        if self.has_moved() and typed != self.levels.on_hand:
            problem = _(
                "This has become %(current)s meanwhile. Save again to replace that, or"
                " give an amount to add or remove instead."
            )
            facts = {"current": localize(self.levels.on_hand)}
            raise ValidationError(problem, "count_conflict", facts)

    def _plan_amount(self) -> Any:
        key = None
        if sent := forms.UUIDField(required=False).clean(self.key()):
            key = f"form:{sent.hex}"
        return self.editor.plan_amount(self.row, self.sent("adjust"), key)


def _captioned(caption: str, html: str) -> SafeString:
    template = '<span style="display: inline-block"><small>{}</small><br>{}</span> '
    return format_html(template, caption, html)


def _parse(text: Any) -> Any:
    try:
        return _NUMBER.clean(text)
    except ValidationError:
        return None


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
