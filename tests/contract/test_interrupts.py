"""``KeyboardInterrupt``, or a Celery time limit, at any point, on every store."""

import gc
import signal
import sys
import time
from contextlib import suppress

import pytest

from django_distlock import lock
from tests.support.locks import await_waiters, hold, in_thread, is_free
from tests.support.servers import eventually


def test_an_interrupted_waiter_leaves_the_queue(spawn):
    with lock("a"):
        waiter = spawn(hold, "a", {"timeout": None})
        await_waiters("a")
        waiter.signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            waiter.result()
    assert is_free("a")


def test_interrupts_at_any_point_leave_nothing_held(store, spawn):
    store.configure(LEASE=60)

    def be_interrupted():
        def interrupt(number, frame):
            raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        started = time.monotonic()
        for _ in range(5):
            with lock("warm"):
                pass
        usual = (time.monotonic() - started) / 5
        for n in range(100):
            started = time.monotonic()
            try:
                signal.setitimer(signal.ITIMER_REAL, usual * (n + 1) / 80)
                with lock(f"a{n}"):
                    pass
                usual = min(usual, time.monotonic() - started)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
        gc.collect()
        with lock("still working"):
            pass

    spawn(be_interrupted).result()
    eventually(lambda: all(is_free(f"a{n}") for n in range(100)))


def test_an_interrupt_after_each_call_in_turn_blocks_nobody(store, spawn):
    def interrupt_call(number):
        """Return whether there were that many calls."""

        def count_down(frame, event, function):
            if event in {"call", "c_return"} and not next(left, None):
                raise KeyboardInterrupt

        left = iter(range(number, 0, -1))
        with suppress(KeyboardInterrupt):
            sys.setprofile(count_down)
            with lock(f"a{number}") as held:
                assert held.token
            sys.setprofile(None)
        return not next(left, None)

    def try_each():
        for number in range(5000):
            assert in_thread(is_free, "b").result(20)
            if not interrupt_call(number):
                break
        gc.collect()
        return number

    store.configure(LEASE=60)
    calls = spawn(try_each).result()
    assert 20 < calls < 4999
    eventually(lambda: all(is_free(f"a{number}") for number in range(calls)))
