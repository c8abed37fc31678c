"""Processes of the released code and of this one exclude each other, on every store."""

import pytest

from django_distlock import LockTimeout, atomic_lock, lock
from tests.support.locks import await_waiters, in_thread, is_free, listed
from tests.support.released import released
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

OLD = """
from django_distlock import atomic_lock, held_locks, lock

with lock("a") as held:
    say(held.token)
say()
say([lock("a").try_acquire() is None, [r.label for r in held_locks(pattern="a")]])
with atomic_lock("a", timeout=60) as held:
    say(held.token)
say()
"""


def test_old_and_new_processes_take_turns(spawn):
    def hold_after_a_wait():
        with atomic_lock("a", timeout=60, label="new") as held:
            yield held.token

    with released(OLD, "866c116") as old:
        tokens = [old.result()]
        assert not is_free("a")
        new = spawn(hold_after_a_wait)
        await_waiters("a")
        old.step()
        tokens.append(new.result())
        eventually(lambda: [r.label for r in listed("a", "held")] == ["new"])
        assert old.step() == [True, ["new"]]
        old.resume()
        await_waiters("a")
        new.step()
        tokens.append(old.result())
        with pytest.raises(LockTimeout):
            in_thread(lock("a", timeout=0.05).acquire).result(30)
        old.step()
    assert is_free("a")
    assert tokens == sorted(set(tokens))
