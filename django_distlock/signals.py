"""Signals for metrics and logs.

The sender is the backend's class. Each carries ``name``, ``template`` (the name
before its placeholders were filled) and ``backend`` (the alias), and either
``waited`` or ``held``, in seconds. Re-entry sends nothing.
"""

from django.dispatch import Signal

lock_acquired = Signal()  # waited
lock_timed_out = Signal()  # waited
lock_released = Signal()  # held
lock_lost = Signal()  # held
