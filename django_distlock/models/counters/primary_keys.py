"""A model's primary key, of whatever kind, as counters need it.

Counters write their own SQL, and refer to rows from the app's tables by an
``object_id`` in text. How a key becomes that text is stored, so it never changes.
"""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Sequence
from datetime import datetime, timezone
from decimal import Decimal
from functools import cached_property
from typing import Any
from urllib.parse import unquote
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db import models
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Case, F, OuterRef, Q, Value, When
from django.db.models.functions import Cast, Concat, Replace
from django.db.models.lookups import Exact

from django_distlock.models.amounts import from_database
from django_distlock.models.tables.counters import ExactText

#: How the parts of a composite key are escaped, before commas join them.
ESCAPES = ("%", "%25"), (",", "%2C")
#: Fields whose values every database writes as text just as ``_text()`` does.
PLAIN_TEXT = models.IntegerField, models.CharField, models.TextField, models.UUIDField
AUTOMATIC = models.AutoField, models.BigAutoField, models.SmallAutoField
TEXT: Any = models.TextField()


class PrimaryKey:
    """The primary key of one model. A composite key's values are tuples."""

    def __init__(self, model: type[models.Model]) -> None:
        self.model = model
        self.meta: Any = model._meta
        self.composite: bool = self.meta.is_composite_pk

    @cached_property
    def fields(self) -> list[Any]:
        return list(self.meta.pk_fields)

    def of(self, row: Any) -> Any:
        """Return the key of a saved instance, or a key as the model has it."""
        if isinstance(row, models.Model):
            if not isinstance(row, self.model):
                raise TypeError(f"{row!r} is not a {self.meta.label}.")
            unsaved = row._state.adding and self.meta.pk.has_default()
            row = getattr(row, self.meta.pk.attname)
            if unsaved or row is None or (self.composite and None in row):
                raise ValueError(f"Save this {self.meta.label} first.")
        try:
            if self.composite:
                pairs = zip(self.fields, row, strict=True)
                return tuple(field.to_python(part) for field, part in pairs)
            return self.meta.pk.to_python(row)
        except (TypeError, ValidationError, ValueError):
            raise ValueError(f"{row!r} is no key of {self.meta.label}.") from None

    def columns(self, connection: BaseDatabaseWrapper) -> str:
        return ", ".join(connection.ops.quote_name(f.column) for f in self.fields)

    @cached_property
    def placeholder(self) -> str:
        """The SQL for one key, to be filled by ``params()``."""
        return f"({', '.join(['%s'] * len(self.fields))})" if self.composite else "%s"

    def params(self, pk: Any, connection: BaseDatabaseWrapper) -> list[Any]:
        if type(self.meta.pk) in AUTOMATIC:
            return [pk]
        pairs = zip(self.fields, pk if self.composite else [pk], strict=True)
        # As a lookup does it, which does not refuse an id of 0 on MySQL.
        return [
            field.get_db_prep_value(field.get_prep_value(part), connection, True)
            for field, part in pairs
        ]

    def from_rows(
        self, rows: Sequence[Sequence[Any]], connection: BaseDatabaseWrapper
    ) -> list[Any]:
        """Return the keys of raw rows that begin with ``columns()``."""
        columns = []
        for index, field in enumerate(self.fields):
            values = [row[index] for row in rows]
            column = field.cached_col
            for convert in (
                *connection.ops.get_db_converters(column),
                *column.get_db_converters(connection),
            ):
                values = [convert(value, column, connection) for value in values]
            columns.append(values)
        return list(zip(*columns, strict=True)) if self.composite else columns[0]

    def to_object_id(self, pk: Any) -> str:
        if not self.composite:
            return _text(self.fields[0], pk)
        parts = list(map(_text, self.fields, pk))
        for character, escaped in ESCAPES:
            parts = [part.replace(character, escaped) for part in parts]
        return ",".join(parts)

    def from_object_id(self, text: str) -> Any:
        return self.of(list(map(unquote, text.split(","))) if self.composite else text)

    def is_outer_row(self, counter: str) -> Q:
        """Return a subquery's test that a record describes the outer query's row."""
        ours = Q(counter=counter)
        if object_id := self.object_id_in_sql(OuterRef):
            return ours & Q(object_id=object_id)
        # Dates and decimals have several spellings, so compare them as values.
        kind = _target(self.fields[0])
        recorded = Cast(Case(When(ours, then=F("object_id"))), kind)
        return ours & Q(Exact(recorded, Cast(OuterRef(self.fields[0].attname), kind)))

    def object_id_in_sql(self, refer: type[F] = F) -> ExactText | None:
        """Return ``to_object_id()`` as an expression, if databases agree on it."""
        if not self.composite and not isinstance(_target(self.fields[0]), PLAIN_TEXT):
            return None
        parts: list[Any] = []
        for field in self.fields:
            part: Any = Cast(refer(field.attname), TEXT)
            replacements = list(ESCAPES) if self.composite else []
            if isinstance(_target(field), models.UUIDField):
                replacements = [("-", "")]
            for old, new in replacements:
                part = Replace(part, Value(old), Value(new), output_field=TEXT)
            parts += part, Value(",")
        text = Concat(*parts[:-1], output_field=TEXT) if self.composite else parts[0]
        return ExactText(text)


def _target(field: Any) -> Any:
    return _target(field.target_field) if field.is_relation else field


def _text(field: Any, value: Any) -> str:
    value = field.get_prep_value(value)
    if isinstance(value, UUID):
        return value.hex
    if isinstance(value, Decimal):
        return f"{from_database(value, _target(field)):f}"
    if isinstance(value, datetime) and value.tzinfo:
        return str(value.astimezone(timezone.utc))
    if isinstance(value, bytes | memoryview):
        return b64encode(value).decode()
    return str(value)
