"""Keeps a guarded row right when another package moves, reverts or publishes it.

Each function here surrounds one of their methods. ``compat/packages.py`` knows which.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator
from typing import Any

from asgiref.sync import sync_to_async
from django.db import transaction
from django.db.models import F, Model

from django_distlock.compat import packages
from django_distlock.compat.caches import fresh_reads
from django_distlock.compat.models import notes
from django_distlock.db.transactions import writing
from django_distlock.exceptions import VersionConflict
from django_distlock.forms import ADJUSTMENTS, CountFieldMixin, VersionFormField
from django_distlock.models.fields import counter_fields
from django_distlock.models.rows import loaded
from django_distlock.models.rows.locking import all_rows
from django_distlock.models.versions.save import GuardedModel, Save, database_for


def adapt_model(model: type[Model]) -> None:
    packages.wrap_moves(model, _moving)
    packages.wrap_drafts(model, _saving_draft, _opening_draft)
    packages.wrap_logins(model, _checking_password, _achecking_password)
    packages.wrap_reverts(_save_record, loaded.read_kept)


def adapt_manager(manager: type) -> None:
    packages.wrap_moves(manager, _moving)


def _moving(
    owner: object, move: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Move rows in a tree or a list, all or none, from where they stand now.

    A row's place changes without its version, so a current instance may not know it.
    """
    given = owner, *args, *kwargs.values()
    rows = [row for row in given if isinstance(row, GuardedModel)]
    rows = [row for row in rows if row.pk is not None and not row._state.adding]
    if not rows:
        return move(*args, **kwargs)
    using = kwargs.get("using") or database_for(rows[0])
    places = [(row, loaded.unchanged_exempt(row)) for row in rows]
    with writing(using, rows[0]._meta.label):
        for row, names in places:
            loaded.restore_on_rollback(row, using, names)
            stored = loaded.read_kept(type(row), row.pk, using)
            loaded.take_from_row(row, {n: stored[n] for n in names if n in stored})
        result = move(*args, **kwargs)
    for row, names in places:
        loaded.remember_exempt(row, names)  # The move has stored what it assigned.
    return result


def _save_record(row: Model, using: str, save_raw: Callable[[], None]) -> None:
    """Save an old record by a function that writes only the model's last table."""
    save = Save(row, using)
    save.reverting = True
    with transaction.atomic(using):
        save.run(save_raw)
        if save.version and save.version.model is not row._meta.concrete_model:
            name = save.version.name
            all_rows(type(row), using).filter(pk=row.pk).update(**{name: F(name) + 1})


def _stored_rows(draft: Model) -> list[Model]:
    rows = packages.rows_of_draft(draft)
    return [row for row in rows if isinstance(row, GuardedModel) and row.pk is not None]


def _opening_draft(
    owner: Model, open_draft: Callable[..., Model], /, *args: Any, **kwargs: Any
) -> Model:
    draft = open_draft(*args, **kwargs)
    for row in _stored_rows(draft):
        if not loaded.keep_from_row(row, database_for(owner), lock=False):
            row._state.adding = True  # Publishing brings a deleted child back.
    return draft


def _saving_draft(
    draft: Model, save: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Store edited counts at once, since publishing the draft will keep the rows'."""
    packages.wrap_autosaves(_inputs_after_save)
    using = database_for(draft)
    with transaction.atomic(using):
        for row in _stored_rows(draft):
            if not row._state.adding:
                Model.save(row, using=using, update_fields=_edited_counts(row))
        return save(*args, **kwargs)


def _edited_counts(row: Model) -> list[str]:
    counters = counter_fields(type(row))
    _, unchanged = loaded.changed_counts(row, counters)
    pending = notes(row).get(ADJUSTMENTS, {})
    return [f.name for f in counters if f not in unchanged or pending.get(f.name)]


def _inputs_after_save(form: Any) -> Iterator[tuple[str, str]]:
    """Yield new values for a page that stays open, or it would conflict with itself."""
    for bound in form:
        field = bound.field
        if isinstance(field, VersionFormField):
            field.row = form.instance  # The form may have created it.
            yield bound.html_name, str(getattr(field.row, field.attname))
            yield f"{bound.html_name}-seen", json.dumps(field.snapshot())
        elif isinstance(field, CountFieldMixin) and field.editor and field.is_edited():
            typed = field.typed()
            number = getattr(typed, "amount", typed)
            yield bound.html_initial_name, f"{number} {field.key()}"


def _checking_password(
    user: Model, check: Callable[..., bool], /, raw_password: str
) -> bool:
    """Django may save a stronger hash here, and another login may do so first."""
    try:
        return check(raw_password)
    except VersionConflict as conflict:
        return _check_stored_password(user, raw_password, conflict)


async def _achecking_password(
    user: Model, check: Callable[..., Any], /, raw_password: str
) -> Any:
    try:
        return await check(raw_password)
    except VersionConflict as conflict:
        return await sync_to_async(_check_stored_password)(user, raw_password, conflict)


@fresh_reads()
def _check_stored_password(user: Any, password: str, conflict: VersionConflict) -> bool:
    if conflict.found is None:  # The row is gone, or the transaction has failed.
        raise conflict
    current = copy.copy(user)
    current.refresh_from_db(database_for(user))
    is_right: bool = current.check_password(password)
    user.password = current.password  # The session is tied to the stored hash.
    return is_right
