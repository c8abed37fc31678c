"""What we must know of the packages that projects use beside versioned models.

A class of another package is named as ``"package.Class"``, so none has to be imported.
"""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, transaction
from django.db.models import Model, QuerySet
from django.db.models.fields.related import lazy_related_operation

from django_distlock.compat import hooks
from django_distlock.compat.hooks import Hook
from django_distlock.compat.models import SteppedModel, wrap

#: The columns that a package keeps up by itself, which are nobody's edit.
BOOKKEEPING = {
    "django.AbstractBaseUser": ["last_login"],
    "model_utils.TimeStampedModel": ["modified"],  # It joins every update_fields.
    "treebeard.AL_Node": ["sib_order"],
    "treebeard.LT_Node": ["path"],
    "treebeard.MP_Node": ["path", "depth", "numchild"],
    "treebeard.NS_Node": ["lft", "rgt", "tree_id", "depth"],
    "wagtail.AbstractPage": ["draft_title", "latest_revision_created_at"],
    "wagtail.DraftStateMixin": ["has_unpublished_changes"],
    "wagtail.LockableMixin": ["locked", "locked_at", "locked_by"],
    "wagtail.RevisionMixin": ["latest_revision"],
}
#: The methods that renumber other rows, going by an instance's place among them.
MOVES = {
    "mptt.MPTTModel": ["move_to"],
    "mptt.TreeManager": ["move_node"],
    "ordered_model.OrderedModelBase": ["save", "delete", "swap", "to"],
    "treebeard.Node": ["add_child", "add_sibling", "move"],
    "treebeard.NodeManager": ["add_child", "add_sibling", "move"],
}


def _bases(cls: type) -> list[str]:
    return [f"{base.__module__.split('.')[0]}.{base.__name__}" for base in cls.__mro__]


def bookkeeping_fields(model: Any) -> list[str]:
    """Return names of columns, which the model may lack or not have been given yet."""
    bases = _bases(model)
    names = [name for base in bases for name in BOOKKEEPING.get(base, ())]
    if "mptt.MPTTModel" in bases:
        tree = model._mptt_meta
        names += [tree.left_attr, tree.right_attr, tree.tree_id_attr, tree.level_attr]
    if "ordered_model.OrderedModelBase" in bases:
        names.append(model.order_field_name)
    return names


def wrap_moves(cls: type, around: Callable[..., Any]) -> None:
    """Surround the methods with which a model or a manager moves rows."""
    for base in _bases(cls):
        for name in MOVES.get(base, ()):
            wrap(cls, name, around)


def wrap_drafts(
    model: type[Model], saving: Callable[..., Any], opening: Callable[..., Any]
) -> None:
    """Surround the methods with which Wagtail stores a revision, and opens one."""
    if "wagtail.RevisionMixin" in _bases(model):
        wrap(model, "save_revision", saving)
        wrap(model, "with_content_json", opening)

    def wrap_parent(child: Any, parent: type[Model]) -> None:
        if parent is not child:
            wrap_drafts(parent, saving, opening)

    # A child's values are in the revisions of its parent, which may be defined later.
    for field in model._meta.local_fields:
        if "modelcluster.ParentalKey" in _bases(type(field)):
            lazy_related_operation(wrap_parent, model, field.remote_field.model)  # type: ignore[union-attr]


def rows_of_draft(draft: Model) -> Iterator[Model]:
    """Yield a page or a snippet, and the children that it holds in memory."""
    yield draft
    held = getattr(draft, "_cluster_related_objects", {})
    # It holds the targets of many-to-many fields too, which are not part of it.
    for name in held.keys() - {field.name for field in draft._meta.many_to_many}:
        for child in held[name]:
            yield from rows_of_draft(child)


def wrap_autosaves(more: Callable[[Any], Iterable[tuple[str, str]]]) -> None:
    """Add to the inputs that Wagtail's editor updates after a background save."""

    def wrapper(usual: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda form: [*usual(form), *more(form)]

    if forms := sys.modules.get("wagtail.admin.forms.models"):
        form = forms.WagtailAdminModelForm
        hooks.wrap(Hook.AUTOSAVES, form, "get_field_updates_for_resave", wrapper)


def wrap_logins(
    model: type[Model], around: Callable[..., Any], around_async: Callable[..., Any]
) -> None:
    """Surround the methods with which a user model checks a password."""
    if "django.AbstractBaseUser" in _bases(model):
        wrap(model, "check_password", around)
        wrap(model, "acheck_password", around_async)


def wrap_reverts(
    save_record: Callable[..., None], lock_kept: Callable[..., Any]
) -> None:
    """Have django-reversion and django-pghistory revert through these functions."""

    def for_reversion(usual: Callable[..., None]) -> Callable[..., None]:
        # It saves as a fixture does, which would store every column as it was.
        def revert(version: Any) -> None:
            row = version._object_version.object
            if isinstance(row, SteppedModel):
                save_record(row, version.db, lambda: usual(version))
                # The cached object is no longer the record.
                del version._object_version
            else:
                usual(version)

        return functools.wraps(usual)(revert)

    def for_pghistory(usual: Callable[..., Any]) -> Callable[..., Any]:
        # It assigns each of the event's values to the row, and saves that.
        def revert(event: Any, using: str = DEFAULT_DB_ALIAS) -> Any:
            model = event.pgh_tracked_model
            if not (issubclass(model, SteppedModel) and event.can_revert):
                return usual(event, using)
            event = copy.copy(event)
            with transaction.atomic(using):
                kept = lock_kept(model, getattr(event, model._meta.pk.attname), using)
                for name, value in kept.items():
                    setattr(event, name, value)
                return usual(event, using)

        return functools.wraps(usual)(revert)

    if apps.is_installed("reversion"):
        from reversion.models import Version

        hooks.wrap(Hook.REVERTS, Version, "revert", for_reversion)
    if apps.is_installed("pghistory"):
        from pghistory.models import Event

        hooks.wrap(Hook.REVERTS, Event, "revert", for_pghistory)


def is_from_history(instance: Model) -> bool:
    """Return whether django-simple-history built an instance from a record."""
    return isinstance(instance.__dict__.get("_history"), Model)


def is_event_model(model: type[Model]) -> bool:
    """Return whether django-pghistory keeps another model's past in this one."""
    return hasattr(model, "pgh_tracked_model")


def rebind_money_methods(rows: QuerySet[Any]) -> QuerySet[Any]:
    """Make django-money's wrappers call a copy of a queryset, not the original."""
    if "update" in vars(rows) and hasattr(rows.update, "__wrapped__"):
        from djmoney.models import managers

        for name in managers.RELEVANT_QUERYSET_METHODS:
            vars(rows).pop(name, None)
        managers.add_money_comprehension_to_queryset(rows)
    return rows


def api_view_function(handler: object) -> object:
    """Return the function that REST framework's ``@api_view`` has made a handler of."""
    if not inspect.ismethod(handler):
        return None
    closure = inspect.getclosurevars(inspect.unwrap(handler.__func__))
    return closure.nonlocals.get("func")
