"""Reads a counter for its form field, and makes the changes that were typed into it.

A form only plans a change, and leaves it in the instance's notes. ``save()`` applies
it, so that it commits with the rest of the form.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db import router, transaction
from django.db.models import Model
from django.utils.formats import localize
from django.utils.translation import gettext as _

from django_distlock.compat.models import hook_forms
from django_distlock.db.transactions import writing
from django_distlock.exceptions import Insufficient, KeyReused, VersionConflict
from django_distlock.forms.counts import Levels, as_count_field, check_compared
from django_distlock.models.amounts import from_database, negate
from django_distlock.models.counters import counters_of, journal, writes
from django_distlock.models.counters.column import CounterColumn
from django_distlock.utils import batches


def adapt_forms(field: Any) -> None:
    """Make a counter's field give a count field to every ``ModelForm``."""
    field.distlock_editor = CountEditor(field)
    hook_forms(field, as_count_field, check_compared)


@dataclass(frozen=True)
class Adjustment:
    """An amount to add, or to remove if it is negative."""

    field: Any
    amount: Any
    key: str | None

    def apply(self, row: Model, using: str) -> bool:
        counter = self.field.distlock_editor.counter
        options = {"using": using, "key": self.key, "note": journal.signed("Adjusted")}
        if self.amount > 0:
            return writes.change_row(row, counter, "add", self.amount, **options)
        return writes.change_row(row, counter, "take", negate(self.amount), **options)


@dataclass(frozen=True)
class Stocktaking:
    """A new amount on hand, for a row that has reservations."""

    field: Any
    on_hand: Any
    seen: Any
    cancel: bool

    def apply(self, row: Model, using: str) -> bool:
        editor = self.field.distlock_editor
        counter = editor.counter
        with writing(using, row._meta.label):
            journal.lock_values(counter, using, [counter.pk.of(row)])
            if editor.read([row], using)[row.pk].on_hand != self.seen:
                problem = f"The {self.field.name} of {row!r} has moved meanwhile."
                raise VersionConflict(problem, model=row._meta.label, pk=row.pk)
            note = journal.signed("Counted")
            options = {"using": using, "cancel": self.cancel, "note": note}
            return writes.change_row(row, counter, "set", self.on_hand, **options)


class CountEditor:
    """What a ``CountFieldMixin`` needs from the database."""

    def __init__(self, field: Any) -> None:
        self.field = field

    @property
    def counter(self) -> CounterColumn:
        return counters_of(self.field.model)[self.field]

    def read(self, rows: Iterable[Model], using: str = "") -> dict[Any, Levels]:
        """Return the levels of some rows of one database, by their keys."""
        counter = self.counter
        columns = counter.on_hand(), counter.reserved(), counter.available()
        levels = {}
        for batch in batches(list(rows)):
            keys = [counter.pk.of(row) for row in batch]
            stored = counter.rows(using or _database_of(batch[0])).filter(pk__in=keys)
            found = stored.order_by().values_list("pk", self.field.name, *columns)
            numbers = {pk: rest for pk, *rest in found}
            for row, key in zip(batch, keys, strict=True):
                levels[row.pk] = self._levels(row, numbers.get(key))
        return levels

    def _levels(self, row: Model, numbers: list[Any] | None) -> Levels:
        loaded = getattr(row, self.field.name)
        if numbers is None or numbers[:2] == [None, 0]:  # It is deleted, or null.
            return Levels(loaded)
        column, *amounts = (from_database(number, self.field) for number in numbers)
        has_reservations = column != amounts[0]
        if hasattr(loaded, "currency"):
            amounts = [type(loaded)(amount, loaded.currency) for amount in amounts]
        on_hand, reserved, available = amounts
        return Levels(on_hand, reserved, available, has_reservations)

    def plan_amount(self, row: Model, typed: str, key: str | None) -> Any:
        """Return an edit, or ``None`` if it does nothing. Raise if it would fail."""
        reader: forms.Field = forms.IntegerField()
        if self.counter.decimal:
            reader = forms.DecimalField(decimal_places=self.field.decimal_places)
        edit = Adjustment(self.field, reader.clean(typed), key)
        try:
            if edit.amount and _rehearse(edit, row):
                return edit
            return None
        except KeyReused:
            problem = _(
                "This page was saved before, with another amount. Save again to add"
                " this one as well."
            )
            raise ValidationError(problem, "key_reused") from None
        except Insufficient as error:
            problem = _("At most %(available)s can be removed.")
            facts = {"available": localize(max(error.available, 0))}
            raise ValidationError(problem, "insufficient", facts) from None

    def plan_set(self, row: Model, typed: Any, now: Levels, cancel: bool) -> Any:
        """Return an edit that sets what is on hand. Raise if it would fail."""
        self.field.run_validators(typed)
        edit = Stocktaking(self.field, typed or 0, now.on_hand, cancel)
        try:
            _rehearse(edit, row)
        except VersionConflict:
            problem = _("This has just changed. Please check it, and save again.")
            raise ValidationError(problem, "count_moved") from None
        except Insufficient:
            if cancel or not now.reserved:
                problem = _("This would leave the %(name)s below its limit.")
                facts = {"name": self.field.verbose_name}
                raise ValidationError(problem, "below_floor", facts) from None
            problem = _(
                "That is too little for the %(reserved)s reserved. Give a larger"
                " number, or tick the box to cancel reservations."
            )
            facts = {"reserved": localize(now.reserved)}
            raise ValidationError(problem, "too_much_reserved", facts) from None
        return edit


def _rehearse(edit: Adjustment | Stocktaking, row: Model) -> bool:
    """Make a change and roll it back, so that a form can say why it would fail."""
    using = _database_of(row)
    try:
        with transaction.atomic(using):
            acted = edit.apply(copy.copy(row), using)
            transaction.set_rollback(True, using)
    except ValueError:
        problem = _("The %(name)s cannot hold that amount.")
        facts = {"name": edit.field.verbose_name}
        raise ValidationError(problem, "invalid", facts) from None
    return acted


def _database_of(row: Model) -> str:
    return router.db_for_write(type(row), instance=row)
