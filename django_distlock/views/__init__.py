"""The parts of the view decorators in ``django_distlock.decorators``.

For ``@idempotent``, ``identity`` says which requests are the same, and ``attempts``
runs or replays each one.

Both decorators see every kind of view as a ``calls.ViewCall``. ``sessions`` brings the
user and the session under the lock, ``transactions`` deals with ``ATOMIC_REQUESTS``,
and ``responses`` has the answers that are given in the view's place.
"""
