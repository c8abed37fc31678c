"""What went badly, for the dashboard and ``distlock_status --history``. Times are
seconds since 1970 on the database's clock. Users' text is kept as JSON, since a name
can hold what a text column cannot. On SQLite, ``operations.history`` makes these
tables in the lock file, where no migration reaches them.
"""

from django.db import models


class HistoryRow(models.Model):
    """The totals of one template, from all processes, for one interval."""

    #: The next three fields, joined.
    id = models.CharField(primary_key=True, max_length=64)
    #: The interval's length and start.
    step = models.IntegerField()
    start = models.BigIntegerField()
    #: A digest of ``subject``, to look it up by.
    digest = models.CharField(max_length=32)
    #: The backend's alias and the template.
    subject = models.TextField()
    first = models.FloatField()
    last = models.FloatField()
    waits = models.BigIntegerField(default=0)
    waited = models.FloatField(default=0)
    longest = models.FloatField(default=0)
    timeouts = models.BigIntegerField(default=0)
    losses = models.BigIntegerField(default=0)
    deadlocks = models.BigIntegerField(default=0)
    row_waits = models.BigIntegerField(default=0)
    conflicts = models.BigIntegerField(default=0)
    #: The holder that kept others waiting longest, and for how many seconds.
    holder = models.TextField(default="")
    holder_seconds = models.FloatField(default=-1)

    class Meta:
        default_permissions = ()
        indexes = (
            models.Index(fields=["step", "start"], name="django_distlock_history_time"),
        )


class ForcedRelease(models.Model):
    """A lock that an operator took from its holder."""

    at = models.FloatField()
    #: An object with ``backend``, ``by`` and ``holder``.
    facts = models.TextField()

    class Meta:
        default_permissions = ()
