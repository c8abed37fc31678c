"""Signals for metrics and logs.

The sender is the backend's class. Each carries ``name``, ``template`` (the name
before its placeholders were filled) and ``backend`` (the alias), and a time in
seconds. Re-entry sends nothing.
"""

from django.dispatch import Signal

#: With ``waited``.
lock_acquired = Signal()
#: With ``waited``.
lock_timed_out = Signal()
#: With ``held``.
lock_released = Signal()
#: With ``held``.
lock_lost = Signal()
