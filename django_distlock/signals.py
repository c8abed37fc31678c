"""Signals for metrics and logs.

For the four ``lock_`` signals, the sender is the backend's class. Each carries
``name``, ``template`` (the name before its placeholders were filled) and ``backend``
(the alias), and a time in seconds. Re-entry sends nothing.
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
#: Sent after the commit of a change to a stock or a balance. The sender is the model.
#: With ``pk``, ``field``, ``amount`` and ``value``.
counter_changed = Signal()
#: Sent once for each reservation, after the commit that ends it. The sender is the
#: counter's model. With ``reservation``.
reservation_ended = Signal()

# Feeds the history, and is not public. An uncontended lock never sends it. The sender
# is None, and it carries:
#
# - kind: "wait", "timeout", "loss", "deadlock", "row_wait" or "conflict";
# - name, template and backend. For rows, the template is the model's label, and the
#   backend is the database's alias;
# - seconds: how long the caller has waited. A wait for a lock is sent every second or
#   so while it lasts, with the seconds that were ``reported`` before, and its failure
#   apart;
# - holder: the ``records.Holder`` that was in the way or lost the lock, if it is known.
#
# It may be sent on an event loop or inside a transaction, so receivers must not block.
incident = Signal()
