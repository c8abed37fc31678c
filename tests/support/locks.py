"""Small moves that many tests make."""

import threading
from concurrent.futures import Future

from django.db import connections

from django_distlock import held_locks, lock
from django_distlock.locks.fence_records import RecordKeeper
from tests.support.servers import eventually


def is_free(name, **options):
    """Return whether someone else could have the lock right now."""
    held = lock(name, **options).try_acquire()
    if held:
        held.release()
    return held is not None


def hold(name, options=None):
    """For a peer: hold a lock between two steps."""
    with lock(name, **(options or {})) as held:
        yield held.token


def in_thread(function, *args):
    """Start a function on a thread of its own, and return its future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:  # noqa: BLE001 (the future raises it)
            future.set_exception(error)
        finally:
            connections.close_all()

    threading.Thread(target=run, daemon=True).start()
    return future


def listed(name, state):
    return [record for record in held_locks(pattern=name) if record.state == state]


def await_waiters(name, count=1):
    eventually(lambda: len(listed(name, "waiting")) == count)


def together(spawn, jobs, timeout=60):
    """Start each job in a process of its own at one moment, and return the results."""

    def when_told(job):
        yield
        return job()

    peers = [spawn(when_told, job) for job in jobs]
    for peer in peers:
        peer.result()
    for peer in peers:
        peer.resume()
    return [peer.result(timeout) for peer in peers]


def switch_off_fence():
    """For a peer that is to show what would happen without it."""
    RecordKeeper.uses = lambda self, blocks: []
