"""Other processes, stepped from the test.

A peer runs a function. If that is a generator, it stops at each ``yield`` until the
test asks for the next step, so tests are ordered by events rather than by sleeps.
"""

import inspect
import multiprocessing
import os
import signal
import traceback

import cloudpickle

from tests.support.sites import current_site, site

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.boot"])


class Peer:
    """A process that is already on its way to its first ``yield``."""

    def __init__(self, function, *args, where=None):
        self._line, theirs = _context.Pipe()
        job = cloudpickle.dumps((function, args))
        self._process = _context.Process(
            target=_serve, args=(theirs, where or current_site(), job)
        )
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def result(self, timeout=60):
        """Return what the running step yields or returns, or raise what it raises."""
        assert self._line.poll(timeout), "the peer did not finish its step"
        value, trace = self._line.recv()
        if trace:
            raise value from RuntimeError(f"in the peer:\n{trace}")
        return value

    def has_result(self, timeout=0):
        return self._line.poll(timeout)

    def resume(self, value=None):
        self._line.send(value)

    def step(self, value=None):
        self.resume(value)
        return self.result()

    def signal(self, number):
        os.kill(self.pid, number)

    def freeze(self):
        self.signal(signal.SIGSTOP)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()

    def close(self):
        self.kill()
        self._line.close()


def _serve(line, where, job):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with site(*where):
        try:
            function, args = cloudpickle.loads(job)
            outcome = function(*args)
            if inspect.isgenerator(outcome):
                outcome = _step_through(outcome, line)
            line.send((outcome, None))
        except BaseException as error:  # noqa: BLE001 (it is raised in the test)
            line.send((error, traceback.format_exc()))
        line.poll(None)  # Stay, so that a leak is not hidden by the process's end.


def _step_through(steps, line):
    answer = None
    while True:
        try:
            line.send((steps.send(answer), None))
        except StopIteration as stop:
            return stop.value
        answer = line.recv()
