"""A program that forks without this library's fork hooks, and reports what it finds.

Python's own hooks do run. Without them a child hangs if another thread wanted the GIL
at the wrong moment. tests/deployments has the real uWSGI.
"""

import gc
import json
import os
import sys

import django


def without_our_hooks(register):
    def register_others(**hooks):
        modules = [getattr(hook, "__module__", None) or "" for hook in hooks.values()]
        if not any(module.startswith("django_distlock") for module in modules):
            register(**hooks)

    return register_others


def in_child(function):
    """Return what a function gives in a child, which then exits as programs do."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writing, json.dumps(function()).encode())
        sys.exit()
    os.close(writing)
    assert os.waitpid(child, 0)[1] == 0
    return json.loads(os.read(reading, 1000))


def main():
    from django.db import connection, transaction

    from django_distlock import held_locks, lock
    from tests.support.locks import is_free

    def is_listed_as_its_own():
        with lock("b"):
            return [record.pid for record in held_locks(pattern="b")] == [os.getpid()]

    def keeps_a_lock_until_its_commit():
        with transaction.atomic():
            with lock("b"):
                pass
            return not is_free("b")

    with lock("warm"), connection.cursor() as cursor:
        cursor.execute("SELECT 1")
    connection.close()
    held = lock("a").acquire()
    gc.freeze()  # Or each child would go through all of it as it exits.
    # Each child does one thing, so that each has to notice the fork by itself.
    found = {
        "only exits": in_child(lambda: True),
        "has lost the handle": in_child(lambda: held.lost),
        "releases in vain": in_child(lambda: held.release() is None),
        "finds the name busy": in_child(lambda: not is_free("a")),
        "is listed as itself": in_child(is_listed_as_its_own),
        "follows its own transaction": in_child(keeps_a_lock_until_its_commit),
        "leaves the parent's lock": bool(held.token) and not is_free("a"),
    }
    held.release()
    print([what for what, true in found.items() if not true])


if __name__ == "__main__":
    os.register_at_fork = without_our_hooks(os.register_at_fork)
    django.setup()
    main()
