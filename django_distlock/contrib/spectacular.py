"""Teaches drf-spectacular about versions, counters and ``Idempotency-Key``.

Importing it registers the extensions, and the app does so if ``drf_spectacular`` is
installed. A project's own extension for a view or a serializer goes before these.
"""

from __future__ import annotations

from typing import Any

from drf_spectacular.extensions import OpenApiSerializerExtension, OpenApiViewExtension
from drf_spectacular.openapi import AutoSchema
from rest_framework.serializers import BaseSerializer, SerializerMetaclass
from rest_framework.views import APIView

from django_distlock.compat.models import combine, copy_as
from django_distlock.compat.packages import api_view_function
from django_distlock.contrib.rest_framework import (
    CONDITIONAL_METHODS,
    VersionedSerializerMixin,
    VersionedViewMixin,
)
from django_distlock.models.fields import version_field

REFUSAL = {
    "type": "object",
    "properties": {"code": {"type": "string"}, "detail": {"type": "string"}},
    "required": ["code", "detail"],
}


def _is_versioned(serializer: Any, depth: int = 5) -> bool:
    """Return whether a serializer, or one that it writes through, has the mixin."""
    serializer = getattr(serializer, "child", serializer)
    if isinstance(serializer, VersionedSerializerMixin):
        return True
    declared = getattr(serializer, "fields", {}).values() if depth else ()
    nested = (f for f in declared if isinstance(f, BaseSerializer) and not f.read_only)
    return any(_is_versioned(field, depth - 1) for field in nested)


class _Schema(AutoSchema):
    """Goes before a view's own schema class."""

    #: What ``@idempotent`` left on the URL's callback, if it was put there.
    callback_key: str | None = None

    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        operation = super().get_operation(*args, **kwargs)
        if operation:
            self._describe_version(operation)
            self._describe_idempotency(operation)
        return operation

    def get_description(self) -> str:  # type: ignore[override]
        description = super().get_description()
        # A view without a docstring would show the mixin's to the API's users.
        return "" if description == VersionedViewMixin.__doc__ else description

    def get_request_serializer(self) -> Any:
        serializer = super().get_request_serializer()
        instance: Any = serializer
        if isinstance(serializer, SerializerMetaclass):
            instance = serializer()
        if self.method not in ("PUT", "PATCH") or not _is_versioned(instance):
            return serializer
        # An update takes other fields than a creation does. Make them anew.
        context = {"view": self.view, "request": self.view.request}
        context |= {**instance.context, "distlock_update": True}
        kind: Any = type(getattr(instance, "child", instance))
        return kind(context=context, many=hasattr(instance, "child"))

    def get_serializer_name(self, serializer: Any, direction: Any) -> str:
        name = super().get_serializer_name(serializer, direction)
        if serializer.context.get("distlock_update") and _is_versioned(serializer):
            return f"{name.removesuffix('Serializer')}Update"
        return name

    def _describe_version(self, operation: dict[str, Any]) -> None:
        if not isinstance(self.view, VersionedViewMixin):
            updating = self.method in ("PUT", "PATCH")
            if updating and _is_versioned(self.get_request_serializer()):
                _add_refusal(operation, 409, "The version is stale.")
            return
        if self.method in CONDITIONAL_METHODS:
            about = "The ETag that was read. Send either this or the version."
            _add_header(operation, "If-Match", about, required=False)
            _add_refusal(operation, 409, "The version is stale.")
            _add_refusal(operation, 412, "If-Match is stale.")
            _add_refusal(operation, 428, "Neither If-Match nor the version was sent.")
        if not self._is_list_view():
            etag = {"schema": {"type": "string"}, "description": "For If-Match."}
            for status in operation["responses"].keys() & {"200", "201"}:
                headers = operation["responses"][status].setdefault("headers", {})
                headers.setdefault("ETag", etag)

    def _describe_idempotency(self, operation: dict[str, Any]) -> None:
        action = getattr(self.view, "action", None) or ""
        names = action, self.method.lower(), "dispatch"
        handlers = [getattr(self.view, name, None) for name in names]
        handlers += [api_view_function(handler) for handler in handlers]
        marks = [self.callback_key, *map(_idempotency_key, handlers)]
        if any(marks) and self.method in ("POST", *CONDITIONAL_METHODS):
            about = (
                "A repeat with the same key gets the first answer, and does nothing."
            )
            _add_header(operation, "Idempotency-Key", about, "required" in marks)
            _add_refusal(operation, 409, "A request with this key is still running.")
            _add_refusal(operation, 422, "This key was used for another request.")


def _idempotency_key(handler: object) -> str | None:
    return getattr(handler, "idempotency_key", None)


def _add_header(
    operation: dict[str, Any], name: str, about: str, required: bool
) -> None:
    parameters = operation.setdefault("parameters", [])
    if not any(known.get("name", "").lower() == name.lower() for known in parameters):
        header = {"in": "header", "name": name, "description": about}
        parameters.append(header | {"schema": {"type": "string"}, "required": required})


def _add_refusal(operation: dict[str, Any], status: int, about: str) -> None:
    content = {"application/json": {"schema": REFUSAL}}
    response = {"description": about, "content": content}
    operation.setdefault("responses", {}).setdefault(str(status), response)


class ViewExtension(OpenApiViewExtension):  # type: ignore[no-untyped-call]
    """Puts ``_Schema`` before whichever schema class a view or its action has."""

    target_class = APIView
    match_subclasses = True
    priority = -1

    def view_replacement(self) -> Any:
        target = self.target
        callback_key = _idempotency_key(self.target_callback)

        def set_schema(view: Any, schema: Any) -> None:
            if isinstance(schema, AutoSchema) and not isinstance(schema, _Schema):
                own = schema.__class__  # Not type(), since it may be a weak proxy.
                schema = copy_as(combine(_Schema, own, named_after=own), schema)
                schema.callback_key = callback_key
                schema.view = view
            view.distlock_schema = schema

        def get_schema(view: Any) -> Any:
            if not hasattr(view, "distlock_schema"):
                set_schema(view, super(replacement, view).schema)  # type: ignore[misc]
            return view.distlock_schema

        attributes = {
            "schema": property(get_schema, set_schema),
            "__doc__": target.__doc__,
            "__module__": target.__module__,
        }
        replacement: Any = type(target.__name__, (target,), attributes)
        return replacement


class PatchExtension(OpenApiSerializerExtension):  # type: ignore[no-untyped-call]
    """Keeps the version required in a PATCH, where all other fields are optional."""

    target_class = VersionedSerializerMixin
    match_subclasses = True
    priority = -1

    def map_serializer(self, auto_schema: Any, direction: Any) -> Any:
        self.target_class = self.target  # What the method below maps.
        schema = super().map_serializer(auto_schema, direction)
        if schema.get("description") == VersionedSerializerMixin.__doc__:
            del schema["description"]
        version = version_field(self.target.Meta.model)
        field = version and self.target.fields.get(version.name)
        required = schema.get("required", [])
        if field and field.required and field.field_name not in required:
            schema["required"] = [*required, field.field_name]
        return schema
