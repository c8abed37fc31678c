"""Connects the core to Django's cursors, transactions, routers and settings.

Nothing is patched on import. A block calls ``install()``, and so does keyed work,
through ``watch_statements()``. ``compat.hooks`` lists all patches.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from django.core.signals import setting_changed
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from django_distlock.compat.caches import fresh_reads_when
from django_distlock.compat.connections import read_from_primary_when
from django_distlock.compat.cursors import Call, hook_cursors
from django_distlock.db import transactions
from django_distlock.db.classify import Kind
from django_distlock.db.statements import Statement
from django_distlock.db.transactions import Transaction, transaction_of
from django_distlock.locks import runtime
from django_distlock.locks.blocks import is_in_block
from django_distlock.locks.events import open_blocks
from django_distlock.locks.guard import Guard


class Watcher(Protocol):
    """Hears of every statement of the process, on the thread that runs it."""

    def before(self, statement: Statement) -> None:
        """It may raise, to refuse the statement."""

    def after(self, statement: Statement) -> None:
        """It is called even if the statement has failed."""


class _ThisThread(threading.local):
    is_ready = False


this_thread = _ThisThread()
_watchers: dict[Watcher, None] = {}


def install() -> None:
    """Install the hooks that blocks need, and follow this thread's connections."""
    _install_once()
    # Any of them may be in a transaction that began before there were hooks.
    for connection in connections.all(initialized_only=True):
        transaction_of(connection)
    this_thread.is_ready = True


@functools.cache
def _install_once() -> None:
    fresh_reads_when(is_in_block)
    read_from_primary_when(is_in_block)  # A replica may lack the last holder's work.
    transactions.before_begin.add(_before_begin)
    transactions.before_locking_rows.add(_before_locking_rows)
    _hook_cursors()


def watch_statements(watcher: Watcher) -> None:
    """Tell a watcher of all statements from now on. A second call does nothing."""
    global _watchers
    if watcher not in _watchers:
        _hook_cursors()
        _watchers = {**_watchers, watcher: None}  # Other threads may be reading it.


def _hook_cursors(**kwargs: Any) -> None:
    hook_cursors(_run, _around)
    transactions.follow_connections()
    # A database engine that is loaded later may bring a cursor class of its own.
    connection_created.connect(_hook_cursors)


def _run(call: Call) -> Any:
    transaction = transaction_of(call.cursor.db)
    is_under_way = transaction.used and not transaction.only_configured
    if is_under_way and not (open_blocks.get() or _watchers):
        return call.proceed(call.sql)  # There is nothing to fence, and nothing to note.
    statement = Statement(call)
    _before(statement, transaction)
    try:
        if open_blocks.get():
            return Guard(transaction).run(statement)
        return statement.run()
    finally:
        _after(statement, transaction)


@contextmanager
def _around(call: Call) -> Iterator[None]:
    transaction = transaction_of(call.cursor.db)
    statement = Statement(call)
    _before(statement, transaction)
    try:
        with Guard(transaction).around(statement):
            yield
    finally:
        _after(statement, transaction)


def _before(statement: Statement, transaction: Transaction) -> None:
    for watcher in _watchers:
        watcher.before(statement)
    if not transaction.used and not statement.connection.autocommit:
        statement.only_configures = (
            statement.traits.kind is Kind.BEGIN and transaction.is_untouched()
        )


def _after(statement: Statement, transaction: Transaction) -> None:
    transaction.used = True
    transaction.only_configured = statement.only_configures
    for watcher in _watchers:
        watcher.after(statement)


def _before_begin(transaction: Transaction) -> None:
    if open_blocks.get():
        Guard(transaction).before_begin()


def _before_locking_rows(transaction: Transaction) -> None:
    if open_blocks.get():
        Guard(transaction).fence_transaction()


@receiver(setting_changed)
def _setting_changed(setting: str, **kwargs: Any) -> None:
    if setting in {"DISTLOCK", "CACHES", "DATABASES"}:
        runtime.forget()


@receiver(connection_created)
def _follow_database_name(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    """Notice that the test runner has put another database behind an alias."""
    name = connection.settings_dict["NAME"]
    if runtime.runtimes and connection in connections.all(initialized_only=True):
        runtime.forget(
            lambda backend: (
                backend.database == connection.alias and backend.database_name != name
            )
        )
