"""Version checks for Django REST framework.

The serializer mixin takes the version from the body. The view mixin also takes it from
``If-Match``, and covers DELETE, which uses no serializer.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from django.core.exceptions import ValidationError as DjangoValidationError
from django.db import router
from django.db.models import Model, QuerySet
from django.http import HttpResponse
from django.utils.http import parse_etags
from django.utils.translation import gettext_lazy as _
from rest_framework import exceptions, generics, serializers, views
from rest_framework.request import Request
from rest_framework.response import Response

from django_distlock.compat.querysets import for_writing
from django_distlock.exceptions import VersionConflict
from django_distlock.models.fields import (
    SeenVersion,
    VersionField,
    counter_fields,
    version_field,
)
from django_distlock.models.rows import loaded
from django_distlock.views.responses import refusal_for

if TYPE_CHECKING:
    SerializerBase = serializers.ModelSerializer[Any]
    ViewBase = generics.GenericAPIView[Any]
else:
    SerializerBase = ViewBase = object

CONDITIONAL_METHODS = ("PUT", "PATCH", "DELETE")


class VersionedSerializerMixin(SerializerBase):
    """Shows the version, demands it back in each update, and leaves counters alone."""

    def get_fields(self) -> dict[str, Any]:
        fields = super().get_fields()
        updating = self.is_in_update()
        # A nested item shows by itself whether its row is new.
        stored = updating and not self._is_nested()
        if version := version_field(self.Meta.model):
            required = stored and not self._view_checks_version()
            fields[version.name] = serializers.IntegerField(
                read_only=not updating, required=required
            )
        if stored:
            for name in self._counter_names(fields):
                # A client sends back the count that it read, which is old by now.
                fields[name].read_only = True
                fields[name].required = False
        return fields

    def is_in_update(self) -> bool:
        """Return whether the outermost serializer changes something that exists."""
        if getattr(self.context.get("view"), "swagger_fake_view", False):
            return bool(self.context.get("distlock_update"))  # Set for the schema.
        return self.root.instance is not None

    def _is_nested(self) -> bool:
        """Return whether it is part of another serializer, other than by many=True."""
        if isinstance(self.parent, serializers.ListSerializer):
            return self.parent.parent is not None
        return self.parent is not None

    def _view_checks_version(self) -> bool:
        view = self.context.get("view")
        if not isinstance(view, VersionedViewMixin):
            return False
        for_schema = getattr(view, "swagger_fake_view", False)
        return for_schema or view.checked_row is self.instance

    def _counter_names(self, fields: Mapping[str, Any]) -> list[str]:
        columns = {counter.name for counter in counter_fields(self.Meta.model)}
        return [name for name in fields if (fields[name].source or name) in columns]

    def to_internal_value(self, data: Any) -> Any:
        values = super().to_internal_value(data)
        version = version_field(self.Meta.model)
        if not self.is_in_update():
            return self._in_creation(data, values)
        row = self._row_for(data)
        has_version = version and values.get(version.name)
        if row is None and not has_version and self._is_nested():
            return values  # A new row, with its opening counts.
        self._drop_counters(values)
        if version and version.name in values:
            values[version.name] = SeenVersion(values[version.name])
            if self.parent is not None and row is not None:
                # A hand-written update() may never look at it.
                self._compare(row, version, values[version.name])
        elif version and not self._view_checks_version():
            raise _version_required(version)  # PATCH requires nothing by itself.
        return values

    def _in_creation(self, data: Mapping[str, Any], values: dict[str, Any]) -> Any:
        """Guard an item that names a stored row, though its parent is new."""
        if self.parent is None:
            return values
        # A key that is read-only never reaches create(), so that item is a copy.
        writable = {
            name: data.get(name)
            for name, field in self.fields.items()
            if field.source in values
        }
        if (row := self._row_for(writable)) is None:
            return values
        self._drop_counters(values)
        version = version_field(self.Meta.model)
        if version and data.get(version.name) is not None:
            self._compare(row, version, _parse_version(version, data[version.name]))
        return values

    def _drop_counters(self, values: dict[str, Any]) -> None:
        for name in self._counter_names(self.fields):
            values.pop(str(self.fields[name].source), None)

    def _row_for(self, data: Mapping[str, Any]) -> Model | None:
        """Return the stored row that an item stands for, if that can be told."""
        model: Any = self.Meta.model
        # A list serializer may have set a child's instance.
        if self.parent is None or isinstance(self.instance, Model):
            return self.instance
        unique = {f.name for f in model._meta.concrete_fields if f.unique} | {"pk"}
        rows = model._default_manager.db_manager(router.db_for_write(model))
        for name, field in self.fields.items():
            if field.source in unique and isinstance(data.get(name), int | str):
                with suppress(ValueError, DjangoValidationError):
                    row = rows.filter(**{str(field.source): data[name]}).first()
                    if row is not None:
                        return cast(Model, row)
        if isinstance(self.parent.instance, Model) and self.source_attrs:
            # It names no row, so it stands for the one that its parent has now.
            related = getattr(self.parent.instance, self.source_attrs[0], None)
            return related if isinstance(related, Model) else None
        return None

    def _compare(self, row: Model, version: VersionField, seen: int) -> None:
        if error := _conflict(row, version, seen):
            # The client chose the nested row, and may have no right to see it.
            if isinstance(self.root.instance, Model):
                error.current = dict(self.root.to_representation(self.root.instance))
            raise error

    def save(self, **kwargs: Any) -> Any:
        # Here too, for a serializer whose own update() does not call ours.
        version = version_field(self.Meta.model)
        row = self.instance
        values = self.validated_data
        if version and row is not None and version.name in values:
            self._compare(row, version, values[version.name])
        return super().save(**kwargs)

    def update(self, instance: Any, validated_data: Any) -> Any:
        version = version_field(type(instance))
        validated_data = dict(validated_data)
        nested = self._is_nested()
        if nested:  # It may have passed for a new item, until the parent found its row.
            self._drop_counters(validated_data)
        if version and version.name in validated_data:
            self._compare(instance, version, validated_data.pop(version.name))
        elif version and nested and self.is_in_update():
            raise _version_required(version)
        return super().update(instance, validated_data)


def _version_required(version: VersionField) -> serializers.ValidationError:
    missing = serializers.Field.default_error_messages["required"]
    return serializers.ValidationError({version.name: [missing]}, "required")


def _parse_version(version: VersionField, sent: Any) -> int:
    try:
        return int(serializers.IntegerField().run_validation(sent))
    except serializers.ValidationError as error:
        raise serializers.ValidationError({version.name: error.detail}) from None


def _conflict(row: Model, version: VersionField, seen: int) -> VersionConflict | None:
    found = {version.attname: getattr(row, version.attname)}
    if found[version.attname] == seen:
        return None
    return loaded.conflict(row, str(row._state.db), {version: int(seen)}, found)


class PreconditionFailed(exceptions.APIException):
    status_code = 412
    default_code = "precondition_failed"
    default_detail = _("Someone else changed this first. Reload it, and try again.")


class PreconditionRequired(exceptions.APIException):
    status_code = 428
    default_code = "precondition_required"
    default_detail = _("Send the ETag that you read as If-Match, or send the version.")


class VersionedViewMixin(ViewBase):
    """Sends an ``ETag``, and demands ``If-Match`` or the version for each change."""

    #: The row whose version this request has been compared with.
    checked_row: Model | None = None

    def filter_queryset(self, queryset: Any) -> Any:
        rows = super().filter_queryset(queryset)
        if self.request.method in CONDITIONAL_METHODS and isinstance(rows, QuerySet):
            return rows.using(for_writing(rows))  # A replica's version may be old.
        return rows

    def get_object(self) -> Any:
        row = super().get_object()
        self.check_version(self.request, row)
        return row

    def check_version(self, request: Request, row: Model) -> None:
        """Refuse a change to a stale row. A ``get_object()`` of yours calls it."""
        version = version_field(type(row))
        # OPTIONS and the browsable API ask for the row with a pretended method.
        pretended = request.method != request.META.get("REQUEST_METHOD")
        if not version or request.method not in CONDITIONAL_METHODS or pretended:
            return
        if self.checked_row == row and request.method != "DELETE":
            # The view has fetched the row again. If its version has moved, perhaps by
            # this request's own change, a serializer will demand one before saving it.
            checked = getattr(self.checked_row, version.attname)
            if getattr(row, version.attname) == checked:
                self.checked_row = row
            return
        body = request.data if isinstance(request.data, Mapping) else {}
        seen = body.get(version.name, request.query_params.get(version.name))
        if header := request.headers.get("If-Match"):
            if not _matches(header, getattr(row, version.attname)):
                raise PreconditionFailed
        elif seen is None:
            raise PreconditionRequired
        elif conflict := _conflict(row, version, _parse_version(version, seen)):
            if request.method != "DELETE":
                conflict.current = dict(self.get_serializer(row).data)
            raise conflict
        self.checked_row = row

    def handle_exception(self, exc: Exception) -> Response:
        conditional = self.request.headers.get("If-Match", "*").strip() != "*"
        if isinstance(exc, VersionConflict) and conditional and self._is_about_row(exc):
            exc = PreconditionFailed()  # It lost the race after the header was checked.
        try:
            response = super().handle_exception(exc)
        except VersionConflict as conflict:  # The project's handler does not know it.
            return cast(Response, exception_handler(conflict, {}))
        own = isinstance(exc, PreconditionFailed | PreconditionRequired)
        if own and isinstance(response.data, dict):
            response.data.setdefault("code", exc.default_code)  # type: ignore[attr-defined]
        return response

    def _is_about_row(self, conflict: VersionConflict) -> bool:
        row = self.checked_row
        if row is None:
            return False
        return bool(row._meta.label == conflict.model and row.pk == conflict.pk)

    def finalize_response(
        self, request: Request, response: Any, *args: Any, **kwargs: Any
    ) -> Any:
        response = super().finalize_response(request, response, *args, **kwargs)
        serializer = getattr(getattr(response, "data", None), "serializer", None)
        row = getattr(serializer, "instance", None)
        if not (isinstance(row, Model) and 200 <= response.status_code < 300):
            return response
        if version := version_field(type(row)):
            number = getattr(row, version.attname)
            response.add_post_render_callback(lambda page: _set_etag(page, number))
        return response


def _set_etag(response: HttpResponse, version: int) -> None:
    # A sale or a related row changes the body and not the version. Without the body's
    # digest, a cache would be told that its old copy is still good.
    digest = hashlib.sha256(response.content).hexdigest()[:20]
    response["ETag"] = f'"{version}-{digest}"'


def _matches(header: str, version: int) -> bool:
    """Compare versions only, so that a sale does not make an edit stale."""
    # Weak tags count too: compressing a response turns its tag into one.
    ours = re.compile(rf'\*|(W/)?"{version}(-[^"]*)?"')
    return any(map(ours.fullmatch, parse_etags(header)))


def exception_handler(exc: Exception, context: dict[str, Any]) -> Response | None:
    """Answer refused changes with 409 and outages with 503, else as usual."""
    if not (refusal := refusal_for(exc)):
        return views.exception_handler(exc, context)
    views.set_rollback()
    body: dict[str, Any] = {"code": refusal.code, "detail": refusal.detail}
    if isinstance(exc, VersionConflict) and exc.current is not None:
        body["current"] = exc.current
    return Response(body, status=refusal.status, headers=refusal.headers)
