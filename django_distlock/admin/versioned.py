"""Admin pages that compare a row with the version that its editor saw.

Forms get that from ``django_distlock.forms``, once the version is among their fields.
Deleting and actions have no form, so their pages get one hidden input, which holds the
versions of the rows that they show.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.utils import flatten_fieldsets
from django.db import IntegrityError, router, transaction
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import SimpleTemplateResponse
from django.utils.functional import SimpleLazyObject
from django.utils.html import format_html
from django.utils.translation import gettext as _

from django_distlock.db.transactions import writing
from django_distlock.exceptions import Insufficient, VersionConflict
from django_distlock.forms import CountFieldMixin, VersionedFormSetMixin
from django_distlock.forms.counts import carries_a_key, editors_of, hidden_input
from django_distlock.models.counters import journal
from django_distlock.models.fields import version_field
from django_distlock.models.rows import loaded
from django_distlock.models.rows.locking import read_locked
from django_distlock.models.tables import Clock
from django_distlock.models.tables.counters import UsedKey
from django_distlock.utils.keys import digest

if TYPE_CHECKING:
    Base = admin.ModelAdmin[Any]
else:
    Base = object

#: The name of the hidden input.
VERSIONS = "_versions"
#: How many rows' versions it may hold.
MAX_VERSIONS = 10_000
#: Every form that the admin posts has this, whoever wrote its template.
CSRF_INPUT = b'<input type="hidden" name="csrfmiddlewaretoken"'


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

    def formfield_for_dbfield(self, *args: Any, **kwargs: Any) -> Any:
        field = super().formfield_for_dbfield(*args, **kwargs)
        if isinstance(field, CountFieldMixin):
            field.adjustable = True
        return field

    def get_inlines(self, request: HttpRequest, obj: Any) -> Any:
        inlines = super().get_inlines(request, obj)
        return [_with_mixin(VersionedAdminMixin, inline) for inline in inlines]

    def get_formset(self, *args: Any, **kwargs: Any) -> Any:
        """Return an inline's formset."""
        formset = super().get_formset(*args, **kwargs)  # type: ignore[misc]
        return _with_mixin(VersionedFormSetMixin, formset)

    def get_changelist_formset(self, request: HttpRequest, **kwargs: Any) -> Any:
        formset: Any = super().get_changelist_formset(request, **kwargs)
        version: Any = version_field(self.model)

        class KeyAndVersion(forms.BoundField):
            # A row's key is the only hidden field that the list renders.
            def __str__(self) -> Any:
                return format_html("{}{}", super().__str__(), self.form[version.name])

        class ListFormSet(VersionedFormSetMixin, formset):  # type: ignore[misc]
            def add_fields(self, form: Any, index: int | None) -> None:
                super().add_fields(form, index)
                for field in form.fields.values():
                    if field.label:  # The list has no labels for a screen reader.
                        field.widget.attrs.setdefault("aria-label", field.label)
                if version:
                    form.fields[version.name] = version.formfield()
                    key = form.fields[self.model._meta.pk.name]
                    key.bound_field_class = KeyAndVersion

        return ListFormSet

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        response = self._run_view(super().changeform_view, request, *args, **kwargs)
        context = _context(response)
        if not (row := context.get("original")):
            return response
        if "adminform" in context:
            editable = context["has_change_permission"]
            _show_levels(context["adminform"], self.model, [row], editable)
            for inline in context["inline_admin_formsets"]:
                rows = inline.formset.get_queryset()
                editable = inline.has_change_permission
                _show_levels(inline, inline.opts.model, rows, editable)
        # From Django 6.1 on, this page can have actions too.
        return self._carrying_versions(response, [row])

    def changelist_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        response = self._run_view(super().changelist_view, request, *args, **kwargs)
        page = _context(response).get("cl")
        if page is None:
            return response
        formset = getattr(page, "formset", None)
        if isinstance(formset, VersionedFormSetMixin) and formset.is_bound:
            if formset.gone and not formset.forms:
                return self._start_over(request)
            # The list pairs rows with forms by position, and rows may have come, gone
            # or moved since. So show the rows that the forms are for.
            edited = [form.instance for form in formset.forms]
            keys = [row.pk for row in edited]
            stored = {row.pk: row for row in page.root_queryset.filter(pk__in=keys)}
            page.result_list = [stored.get(row.pk, row) for row in edited]
        displays = _level_displays(self.model, page.result_list)
        # Inputs show the levels themselves, and links are found by the field's name.
        kept = [
            *(page.list_editable if formset else ()),
            *(page.list_display_links or ()),
        ]
        for name in displays.keys() & set(page.list_display) - set(kept):
            page.list_display = _replace(page.list_display, {name: displays[name]})
            page.sortable_by = _replace(page.sortable_by, {name: displays[name]})
        return self._carrying_versions(response, page.result_list)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        response = self._run_view(super().delete_view, request, *args, **kwargs)
        if row := _context(response).get("object"):
            return self._carrying_versions(response, [row])
        return response

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        # The delete page calls this once it has found the row and checked permissions.
        if request.method == "POST" and ACTION_CHECKBOX_NAME not in request.POST:
            self._lock_as_shown(request, [row.pk for row in objs])
        return super().get_deleted_objects(objs, request)

    def response_action(
        self, request: HttpRequest, queryset: QuerySet[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not version_field(self.model):
            return super().response_action(request, queryset, *args, **kwargs)
        keys: list[Any] = request.POST.getlist(ACTION_CHECKBOX_NAME)
        chosen = queryset.filter(pk__in=keys)
        if forms.BooleanField(required=False).clean(request.POST.get("select_across")):
            chosen = queryset
            keys = list(chosen.values_list("pk", flat=True)[:MAX_VERSIONS])
        self._lock_as_shown(request, keys)
        response = super().response_action(request, queryset, *args, **kwargs)
        # The action may answer with a page that asks for a confirmation.
        return self._carrying_versions(response, chosen[:MAX_VERSIONS])

    def _carrying_versions(self, response: Any, rows: Iterable[Model]) -> Any:
        """Add the versions of some rows to each form of a page."""
        version = version_field(self.model)
        is_page = isinstance(response, HttpResponse) and response.status_code == 200
        if not (version and is_page and "html" in response.get("Content-Type", "")):
            return response
        # Read before the page is rendered, so that they are never newer than it.
        shown = {str(row.pk): getattr(row, version.attname) for row in rows}

        def add_input(page: HttpResponse) -> None:
            html = hidden_input(VERSIONS, json.dumps(shown))
            page.content = page.content.replace(CSRF_INPUT, html.encode() + CSRF_INPUT)

        if isinstance(response, SimpleTemplateResponse):
            response.add_post_render_callback(add_input)
        else:
            add_input(response)
        return response

    def _lock_as_shown(self, request: HttpRequest, keys: Iterable[Any]) -> None:
        """Lock some rows, and raise a conflict if one is not as its page showed it."""
        version = version_field(self.model)
        shown = _shown_versions(request)
        if not (version and shown):
            return
        pk = self.model._meta.pk
        using = router.db_for_write(self.model)
        seen = {pk.to_python(k): shown[str(k)] for k in keys if str(k) in shown}
        with writing(using, self.model._meta.label):
            rows: QuerySet[Any] = QuerySet(self.model, using=using)
            stored = read_locked(rows, seen, [version.attname])
        for key, found in stored.items():
            if found[version.attname] != seen[key]:
                row = rows.get(pk=key)
                raise loaded.conflict(row, using, {version: seen[key]}, found)

    def _run_view(
        self, view: Callable[..., Any], request: HttpRequest, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a view in a transaction, and explain a conflict that arises in it."""
        if request.method != "POST":
            return view(request, *args, **kwargs)
        using = router.db_for_write(self.model)
        # If a form loses the race after its validation, a second run shows the conflict
        # on the form. An action may have sent mail, so it is never run twice.
        is_action = ACTION_CHECKBOX_NAME in request.POST and "_save" not in request.POST
        only_once = carries_a_key(request.POST) and not is_action
        tries = 1 if is_action else 2
        for _try in range(tries):
            with (
                suppress(VersionConflict, Insufficient),
                transaction.atomic(using),
                journal.edited_by(request.user.get_username()),
            ):
                if only_once and not _record_page(request, using):
                    self.message_user(request, _("Your changes were already saved."))
                    return HttpResponseRedirect(request.get_full_path())
                response = view(request, *args, **kwargs)
                if only_once and not _was_saved(response):
                    UsedKey.objects.using(using).filter(id=_page_id(request)).delete()
                return response
        return self._start_over(request)

    def _start_over(self, request: HttpRequest) -> HttpResponse:
        problem = _(
            "Someone else changed this meanwhile, so nothing was done. Please check it,"
            " and try again."
        )
        self.message_user(request, problem, messages.ERROR)
        return HttpResponseRedirect(request.get_full_path())


def _with_mixin(mixin: type, cls: type) -> type:
    if issubclass(cls, mixin):
        return cls
    return type(cls.__name__, (mixin, cls), {})


def _page_id(request: HttpRequest) -> str:
    sent = sorted(request.POST.lists())
    for name, uploads in sorted(request.FILES.lists()):
        sent.append((name, [f"{upload.name} {upload.size}" for upload in uploads]))
    return digest(request.path, json.dumps(sent), b"admin page").hex()


def _record_page(request: HttpRequest, using: str) -> bool:
    """Return False if this very page was saved before, as in a double click.

    A second click waits here until the first has been committed.
    """
    try:
        with transaction.atomic(using):
            keys = UsedKey.objects.using(using)
            keys.create(id=_page_id(request), fingerprint="", used=Clock())
    except IntegrityError:
        return False
    return True


def _level_displays(model: type[Model], rows: Iterable[Model]) -> dict[str, Any]:
    """Return, for each counter's name, a display function to take its place.

    The column alone would leave out what is reserved, even after that has expired.
    """

    def display_for(name: str, editor: Any) -> Any:
        levels = SimpleLazyObject(lambda: editor.read(rows))

        @admin.display(description=editor.field.verbose_name, ordering=name)
        def display(row: Model) -> Any:
            if row.pk in levels and levels[row.pk].has_reservations:
                return str(levels[row.pk])
            return getattr(row, name)

        display.__name__ = name  # It names the column in the page's CSS.
        return display

    return {name: display_for(name, each) for name, each in editors_of(model).items()}


def _show_levels(part: Any, model: type[Model], rows: Any, editable: bool) -> None:
    """Put the levels in place of the read-only counts of a form or an inline."""
    displays = {
        name: display
        for name, display in _level_displays(model, rows).items()
        if name in part.readonly_fields or not editable
    }
    part.readonly_fields = [*part.readonly_fields, *displays.values()]
    part.fieldsets = [
        (title, {**options, "fields": _replace(options["fields"], displays)})
        for title, options in part.fieldsets
    ]


def _replace(fields: Any, displays: dict[str, Any]) -> Any:
    """Replace some names in a list of fields, which may have lines of several."""
    if isinstance(fields, list | tuple):
        return [_replace(each, displays) for each in fields]
    return displays.get(fields, fields)


def _context(response: Any) -> dict[str, Any]:
    return getattr(response, "context_data", None) or {}


def _was_saved(response: Any) -> bool:
    return response.status_code != 200 or "popup_response_data" in _context(response)


def _shown_versions(request: HttpRequest) -> dict[str, Any]:
    try:
        shown = json.loads(request.POST.get(VERSIONS, "{}"))
    except (ValueError, RecursionError):
        return {}
    return shown if isinstance(shown, dict) else {}
