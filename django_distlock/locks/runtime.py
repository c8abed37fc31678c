"""Each backend as this process uses it, and the registry of them by alias.

A ``Runtime`` knows which claims the process has on one backend. It releases them,
and has a thread that renews them. Runtimes are made on first use, and again after a
fork or a change of settings.
"""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from asyncio import CancelledError
from collections.abc import Callable, Sequence
from functools import partial

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.module_loading import import_string

from django_distlock.backends.base import BaseBackend
from django_distlock.backends.claims import EXPIRED, FORGOTTEN, Claim, Stage, read_note
from django_distlock.compat.connections import before_test_database_goes
from django_distlock.conf import BackendConfig, read_config
from django_distlock.db.fences.eraser import eraser
from django_distlock.db.fences.sqlite import delete_files
from django_distlock.exceptions import BackendUnavailable, ClientMissing
from django_distlock.locks import events
from django_distlock.locks.renewal import LeaseRenewer
from django_distlock.records import LockRecord
from django_distlock.signals import lock_released
from django_distlock.utils import logger
from django_distlock.utils.clock import monotonic
from django_distlock.utils.process import at_fork, is_uwsgi_master, notice_fork

EXTRAS = {
    "redis": ("redis", "hiredis"),
    "zookeeper": ("kazoo",),
    "etcd": ("etcd3", "grpc", "google"),
}
HINT = 'Give a full path, like "django_distlock.backends.redis.RedisBackend".'
#: Seconds that closing waits for other threads to finish a request to the store.
CLOSING_TIME = 1.0


class Runtime:
    def __init__(self, backend: BaseBackend) -> None:
        self.backend = backend
        #: Every claim by its id, until its end. Whoever removes one announces that.
        self.claims: dict[str, Claim] = {}
        #: The claims of open blocks, by owner and name, for re-entry. A lost one
        #: stays, so that its owner cannot re-enter as if nothing had happened.
        self.owned: dict[tuple[object, str], Claim] = {}
        self.renewer = LeaseRenewer(backend, self.claims, self.owned)
        self.closed = False
        self._inherited = False
        self._ends_with_last_claim = is_uwsgi_master()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, where the claims are still the parent's."""
        notice_fork()
        return self._inherited

    def add(self, claim: Claim) -> None:
        """Track a claim, before the store hears of it."""
        self.claims[claim.id] = claim
        if (owner := claim.caller.owner) is not None:
            self.owned[owner, claim.name] = claim
        if self.closed:
            raise self.closed_error()
        self.renewer.thread.start()

    def release(self, claims: Sequence[Claim]) -> None:
        """Take claims out of the store. If that fails, the renewer goes on trying."""
        gone: Sequence[Claim] = ()
        try:
            if stored := self._close(claims):
                gone = self.backend.release(stored)
        except BaseException:
            self._retry_later(claims)
            raise
        finally:
            if announce := self._forget(claims, gone):
                announce()
        if self._ends_with_last_claim and not self.claims:
            forget(lambda backend: backend is self.backend)

    async def arelease(self, claims: Sequence[Claim]) -> None:
        gone: Sequence[Claim] = ()
        try:
            if stored := self._close(claims):
                gone = await self.backend.arelease(stored)
        except CancelledError:
            await self.backend.workers.call(partial(self._release_again, stored))
            raise
        except BaseException:
            self._retry_later(claims)
            raise
        finally:
            if announce := self._forget(claims, gone):
                await self.backend.workers.call(announce)  # Receivers may block.

    def release_later(self, claims: Sequence[Claim]) -> None:
        """Leave claims to the renewer, rather than wait on a store that has failed."""
        self.renewer.release_later(self._close(claims))
        self._forget(claims, ())

    def _close(self, claims: Sequence[Claim]) -> list[Claim]:
        """Mark claims as closed, and return those that the store may have."""
        now = monotonic()
        stored = []
        for claim in claims:
            if now > claim.expires and claim.granted:
                claim.lose(EXPIRED)
            if claim.stage is not Stage.CLOSED:
                claim.stage = Stage.CLOSED
                if claim.state is not None and claim.id in self.claims:
                    stored.append(claim)
        return stored

    def _retry_later(self, claims: Sequence[Claim]) -> None:
        self.renewer.release_later([c for c in claims if c.id in self.claims])

    def _release_again(self, claims: Sequence[Claim]) -> None:
        try:
            self.backend.release(claims)
        except BackendUnavailable:
            self._retry_later(claims)

    def _forget(
        self, claims: Sequence[Claim], gone: Sequence[Claim]
    ) -> Callable[[], None] | None:
        """Stop tracking claims, and return a function that announces their end."""
        for claim in gone:
            claim.loss = claim.loss or FORGOTTEN
        ended = []
        for claim in claims:
            self.renewer.disown(claim)
            was_tracked = self.claims.pop(claim.id, None)
            if was_tracked and (claim.loss or lock_released.receivers):
                ended.append(claim)
        if not ended:
            return None
        return partial(events.ended, self.backend, ended)

    def holders(self, name: str) -> list[LockRecord]:
        """Ask the store, unless the one holder is known to be in this process."""
        for claim in self.claims.copy().values():
            alone = claim.limit == 1 and not claim.shared
            live = claim.granted and not (claim.lost or claim.closed)
            if claim.name == name and alone and live:
                return [read_note(claim.note(), self.backend.alias, held=True)]
        return self.backend.holders(name)

    def records(self) -> list[LockRecord]:
        """List all claims, with this process's own locks as they are right now."""
        self.renewer.publish_now()
        return self.backend.records()

    def retire(self) -> None:
        """Close the backend as soon as its last lock is released."""
        self.renewer.close_when_idle = True
        if not self.claims:
            self.renewer.stop()
            self.backend.close()

    def close(self) -> None:
        """Give up all locks and connections."""
        self.closed = True
        self.renewer.stop()
        self._await_other_threads()
        claims = list(self.claims.copy().values())
        for claim in claims:
            claim.lose("its backend was closed")
        try:
            self.release(claims)
            self.renewer.pending.flush()
        except BackendUnavailable as error:
            logger.warning("Locks are left to expire. %s", error)
        self.backend.close()

    def closed_error(self) -> BaseException:
        if _exiting and threading.current_thread() is not threading.main_thread():
            return SystemExit()  # It ends a daemon thread without a traceback.
        return self.backend.unavailable("it has been closed")

    def _await_other_threads(self) -> None:
        # A request that is on its way could reach the store after our release.
        deadline = monotonic() + CLOSING_TIME
        while monotonic() < deadline:
            claims = self.claims.copy().values()
            busy = [claim for claim in claims if claim.stage is not Stage.HELD]
            if not busy:
                return
            for claim in busy:
                claim.wake()
            time.sleep(0.005)

    def after_fork_in_child(self) -> None:
        self._inherited = True
        for claim in self.claims.values():
            claim.loss = "it belongs to the parent of this forked process"
        self.claims.clear()
        self.backend.after_fork_in_child()


runtimes: dict[str, Runtime] = {}
# Also those that a change of settings replaced while their locks were held.
_alive: weakref.WeakSet[Runtime] = weakref.WeakSet()
# Kept from the collector, whose finalizers would talk on the parent's sockets.
_of_parents: list[Runtime] = []
# By thread, the runtimes that are paused for a fork.
_forking: dict[int, list[Runtime]] = {}
_exiting = False


def get_runtime(alias: str) -> Runtime:
    notice_fork()
    if runtime := runtimes.get(alias):
        return runtime
    if apps.apps_ready and not apps.is_installed("django_distlock"):
        raise ImproperlyConfigured(
            'Add "django_distlock" to INSTALLED_APPS and run migrate. Without its'
            " tables, a lock cannot protect your data."
        )
    runtime = Runtime(_load_backend(read_config(alias)))
    if _exiting and threading.current_thread() is not threading.main_thread():
        raise runtime.closed_error()  # Nobody would be left to release its lock.
    before_test_database_goes(_leave_test_database)
    _alive.add(runtime)
    return runtimes.setdefault(alias, runtime)


def get_backend(alias: str = "default") -> BaseBackend:
    """Return the backend behind a ``DISTLOCK`` alias."""
    return get_runtime(alias).backend


def list_records(alias: str) -> list[LockRecord]:
    """List a backend's holders and waiters, in all processes."""
    return get_runtime(alias).records()


def _load_backend(config: BackendConfig) -> BaseBackend:
    try:
        backend_class = import_string(config.backend)
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        for extra, packages in EXTRAS.items():
            if package in packages:
                raise ClientMissing(
                    f"DISTLOCK[{config.alias!r}] needs the {package} package."
                    f' Run: pip install "django-distlock[{extra}]"'
                ) from error
        raise config.error(f"cannot import BACKEND: {error}. {HINT}") from error
    if not (isinstance(backend_class, type) and issubclass(backend_class, BaseBackend)):
        raise config.error(f"BACKEND {config.backend!r} is not a lock backend. {HINT}")
    backend: BaseBackend = backend_class(config)
    return backend


def forget(which: Callable[[BaseBackend], bool] = lambda backend: True) -> None:
    """Have backends read their settings anew. Locks that are held stay held."""
    notice_fork()
    for alias, runtime in list(runtimes.items()):
        if which(runtime.backend):
            runtimes.pop(alias, None)
            runtime.retire()


def close(which: Callable[[BaseBackend], bool] = lambda backend: True) -> None:
    """Give up backends' locks and connections."""
    notice_fork()
    for alias, runtime in list(runtimes.items()):
        if which(runtime.backend):
            runtimes.pop(alias, None)
    for runtime in list(_alive):
        if which(runtime.backend):
            _alive.discard(runtime)
            runtime.close()


def _leave_test_database(connection: BaseDatabaseWrapper, name: str) -> None:
    """Close our connections to a database, and delete the files that we keep by it."""
    eraser.flush()
    close(lambda backend: backend.database == connection.alias)
    if connection.vendor == "sqlite":
        delete_files(name)


@atexit.register
def _at_exit() -> None:
    global _exiting
    _exiting = True
    close()


def _before_fork() -> None:
    # In one order, in case two threads fork at once.
    paused = sorted(_alive, key=id)
    _forking[threading.get_ident()] = paused
    for runtime in paused:
        runtime.backend.before_fork()


def _after_fork_in_parent() -> None:
    for runtime in _forking.pop(threading.get_ident()):
        runtime.backend.after_fork_in_parent()


def _after_fork_in_child() -> None:
    inherited = list(_alive)
    _of_parents.extend(inherited)
    for collection in runtimes, _alive, _forking:
        collection.clear()
    for runtime in inherited:
        runtime.after_fork_in_child()


at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
