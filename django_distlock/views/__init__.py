"""The parts of the view decorators, which ``django_distlock.decorators`` exports.

``locking`` is ``@lock_view``. For ``@idempotent``, ``identity`` says which requests are
the same, and ``attempts`` runs or replays each one.

Both see every kind of view as a ``calls.ViewCall``. ``state`` brings the user and the
session under the lock, ``transactions`` deals with ``ATOMIC_REQUESTS``, and
``responses`` has the answers that are given in the view's place.
"""
