"""Gives an ``@exactly_once`` call its stored result, or runs it and stores one."""

from __future__ import annotations

import inspect
import json
from contextlib import suppress
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.serializers.json import DjangoJSONEncoder
from django.db import router

from django_distlock.exceptions import KeyReused
from django_distlock.jobs import tenants
from django_distlock.jobs.results import AlreadyStored, Result, Writes, sha256
from django_distlock.locks import atomic_lock
from django_distlock.locks.arguments import canonical
from django_distlock.models.tables import StoredResponse

#: What Celery's ``bind=True`` and Django's ``takes_context=True`` pass first.
TASK_CONTEXTS = {
    "celery.app.task.Task",
    "django.tasks.base.TaskContext",
    "django_tasks.base.TaskContext",
}
NO_RESULT = b"null"


class Task:
    """One call. Its result is JSON throughout."""

    def __init__(
        self,
        name: str,
        keys: list[str],
        function: partial[Any],
        ttl: float,
        using: str | None,
    ) -> None:
        self.name = name
        self.keys = keys
        self.function = function
        self.fingerprints = [sha256(text) for text in _spell_arguments(function, name)]
        tenant = tenants.current_tenant()
        self.lock_name = tenant.lock_name(name)
        self.using = using or router.db_for_write(StoredResponse)
        ids = [
            sha256(json.dumps(["task", owner, key]))
            for owner in tenant.keys
            for key in keys
        ]
        databases = [self.using]
        if not using:
            databases += tenants.other_databases(StoredResponse, self.using)
        #: Where the result may be. A new one goes in the first.
        self.places = [Result(alias, ids, [""], ttl) for alias in databases]

    def stored_or_run(self, block: atomic_lock) -> bytes:
        try:
            with block:
                return self._under_lock()
        except AlreadyStored:
            # This run has been rolled back, in favour of one under another lock.
            if earlier := self._stored():
                return earlier
            raise

    def _under_lock(self) -> bytes:
        result, *elsewhere = self.places
        first, *more = self.fingerprints
        row = {"status": 200, "fingerprint": first, "headers": json.dumps(more)}
        # With one place to look, an INSERT is the look-up too. Most tasks return
        # None, and so need no other statement.
        has_one_place = len(result.ids) == 1 and not elsewhere
        if has_one_place and result.insert(body=NO_RESULT, **row):
            body = self._run()
            if body != NO_RESULT or not result.is_ready_to_commit():
                result.update(body=body)
            return body
        if earlier := self._stored():
            return earlier
        body = self._run()
        # A queue may turn Decimal("1.50") into "1.50", so each spelling counts.
        for id in result.ids[: len(self.keys)]:
            result.id = id
            result.add(body=body, **row)
        return body

    def _stored(self) -> bytes | None:
        for place in self.places:
            if row := place.find():
                spellings = {row.fingerprint, *json.loads(row.headers)}
                if spellings.isdisjoint(self.fingerprints):
                    message = f"{self.name!r} was already used with other arguments."
                    raise KeyReused(message, key=self.name)
                return bytes(row.body or b"")
        return None

    def _run(self) -> bytes:
        with Writes(self.using, self._refuse_write).watching():
            value = self.function()
        return _as_json(value, f"The result of {self.name!r}").encode()

    def _refuse_write(self, alias: str) -> None:
        raise ImproperlyConfigured(
            f"{self.name!r} keeps its result in database {self.using!r}, so a"
            f" write to {alias!r} could happen twice. Give @exactly_once"
            f" using={alias!r}, or make that write in transaction.on_commit()."
        )


def _spell_arguments(function: partial[Any], task: str) -> list[str]:
    """Return the arguments as JSON: as they were given, and as all equal ones are."""
    signature = inspect.signature(function.func)
    bound = signature.bind(*function.args, **function.keywords)
    given = {}
    equal = {}
    for name, value in bound.arguments.items():
        kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__}
        if name in ("self", "cls") or kinds & TASK_CONTEXTS:
            continue
        # Defaults are left out, so that a new parameter does not spoil old keys.
        default = signature.parameters[name].default
        if type(value) is type(default) and value == default:
            continue
        text = _as_json(value, f"Argument {name!r} of {task!r}")
        with suppress(TypeError):  # A queue hands over a default tuple as a list.
            if default is not signature.empty and text == _as_json(default, "It"):
                continue
        # After a trip through JSON, every dict's keys can be sorted.
        given[name] = json.loads(text)
        equal[name] = json.loads(_as_json(_canonical(value), name))
    spellings = (json.dumps(each, sort_keys=True) for each in (given, equal))
    return list(dict.fromkeys(spellings))


def _canonical(value: object) -> object:
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return canonical(value)


def _as_json(value: object, what: str) -> str:
    try:
        return json.dumps(value, cls=DjangoJSONEncoder)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} must be JSON for @exactly_once. {error}.") from error
