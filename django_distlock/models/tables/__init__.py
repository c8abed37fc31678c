"""The app's own tables: of locks, of work that is done once, and of the history.

Those of reservations, keys and journals are in ``counters``.
"""

from __future__ import annotations

from typing import Any

from django.db import NotSupportedError, models
from django.utils.translation import gettext_lazy as _

from django_distlock.db.raw import NOW


class Clock(models.Expression):
    """The database's time in microseconds since 1970, whatever the time zone."""

    def __init__(self) -> None:
        super().__init__(output_field=models.BigIntegerField())

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        if connection.vendor not in NOW:
            raise NotSupportedError(
                f"Database {connection.alias!r} is not PostgreSQL, MySQL or SQLite."
            )
        return NOW[connection.vendor], ()


# Locks. Backends reach these tables by SQL, on side connections.


class Counter(models.Model):
    """A source of tickets and tokens. On PostgreSQL, so is the id's sequence."""

    value = models.BigIntegerField()

    class Meta:
        default_permissions = ()


class ClaimRow(models.Model):
    id = models.CharField(primary_key=True, max_length=40)
    #: A digest of the KEY_PREFIX.
    scope = models.CharField(max_length=32)
    #: Microseconds since 1970, on the database's clock.
    expires = models.BigIntegerField()
    #: ``Claim.note()`` in hex, since a name can hold what a text column cannot.
    note = models.TextField()

    class Meta:
        abstract = True
        default_permissions = ()


class Lease(ClaimRow):
    """A claim on ``TableBackend``."""

    digest = models.CharField(max_length=32)
    ticket = models.BigIntegerField()
    #: The claim's limit, or 0 if it is shared.
    capacity = models.IntegerField()

    class Meta(ClaimRow.Meta):
        indexes = (
            models.Index(
                fields=["digest", "ticket"], name="django_distlock_lease_digest"
            ),
        )


class Notice(ClaimRow):
    """The description of an advisory or named lock, for listings."""

    base = models.BigIntegerField()
    slot = models.BigIntegerField()
    session = models.BigIntegerField()
    held = models.SmallIntegerField()


class Lock(Notice):
    """Only a place for the dashboard in the admin, and for its permissions."""

    class Meta:
        proxy = True
        verbose_name = _("lock")
        verbose_name_plural = _("locks")
        default_permissions = ("view",)
        permissions = (("release_lock", "Can release lock"),)


# Work that must happen only once. Every column that release 0.1 does not know is
# nullable, so that its processes can go on writing rows during an upgrade.


class StoredResponse(models.Model):
    """What an ``@idempotent`` view answered, or an ``@exactly_once`` call returned."""

    #: The status of a request that has begun, and whose outcome is not known.
    STARTED = 0

    #: A digest of the endpoint, the caller and the key; or of a function's name.
    id = models.CharField(primary_key=True, max_length=64)
    fingerprint = models.CharField(max_length=64)
    expires = models.BigIntegerField(db_index=True)
    status = models.PositiveSmallIntegerField()
    #: A JSON list of pairs.
    headers = models.TextField()
    #: Null if it was too large to keep, or there is none yet.
    body = models.BinaryField(null=True)
    #: The tenant or API client, if there is one. Null in a row of release 0.1.
    owner = models.TextField(null=True)
    #: What the view added with ``django.contrib.messages``, as JSON.
    messages = models.TextField(null=True)

    class Meta:
        default_permissions = ()


class Job(models.Model):
    """The schedule and the last run of a ``once`` job. Times are ``Clock``'s."""

    RUNNING, SUCCEEDED, FAILED = "running", "succeeded", "failed"

    #: A digest of the KEY_PREFIX and the name.
    id = models.CharField(primary_key=True, max_length=32)
    #: As JSON, since a name can hold what a text column cannot.
    name = models.TextField()
    backend = models.TextField()
    period = models.BigIntegerField(default=0)
    #: How far the schedule has had its runs: see ``jobs.schedule``.
    anchor = models.BigIntegerField(default=0)
    started = models.BigIntegerField()
    finished = models.BigIntegerField(null=True)
    host = models.CharField(max_length=255)
    pid = models.BigIntegerField()
    outcome = models.CharField(max_length=16)
    #: The cron expression and its time zone, if the job has those for a period.
    cron = models.TextField(null=True)
    #: Whose row it is. Null until a release after 0.1 has used it.
    tenant = models.TextField(null=True)
    #: ``jobs.rows.Runner`` as JSON.
    runner = models.TextField(null=True)
    #: When another caller found the run without its lock. A live run clears it.
    doubted = models.BigIntegerField(null=True)

    class Meta:
        default_permissions = ()


class Rerun(models.Model):
    """A call that found a ``@no_overlap`` function running, and wants another run.

    Each call adds a row of its own, so that it never waits for a row's lock.
    """

    id = models.BigAutoField(primary_key=True)
    #: The id of the ``Job``, whose row exists only during a run.
    job = models.CharField(max_length=32, db_index=True)

    class Meta:
        default_permissions = ()


# What went badly, for the dashboard and ``distlock_status --history``. Times are
# seconds since 1970 on the database's clock. Users' text is kept as JSON, since a name
# can hold what a text column cannot. On SQLite, ``operations.history`` makes these
# tables in the lock file, where no migration reaches them.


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
    #: The holder in the longest incident that had a known one, and that length.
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
