"""Work that must happen only once. Rows of release 0.1 lack the nullable columns."""

from django.db import models


class StoredResponse(models.Model):
    """What an ``@idempotent`` view answered, or an ``@exactly_once`` call returned."""

    #: The status of a request that has begun, and whose outcome is not known.
    STARTED = 0

    #: A digest of the endpoint, the caller and the key; or of a function's name.
    id = models.CharField(primary_key=True, max_length=64)
    fingerprint = models.CharField(max_length=64)
    expires = models.BigIntegerField(db_index=True)
    status = models.PositiveSmallIntegerField()
    #: A JSON list of pairs. A function's has other spellings of its fingerprint.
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

    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"

    #: A digest of the KEY_PREFIX and the name.
    id = models.CharField(primary_key=True, max_length=32)
    #: As JSON, since a name can hold what a text column cannot.
    name = models.TextField()
    backend = models.TextField()
    period = models.BigIntegerField(default=0)
    #: How far the schedule has had its runs: see ``jobs.schedule``.
    anchor = models.BigIntegerField(default=0)
    #: It is 0, and the outcome is empty, until a job has had its first run.
    started = models.BigIntegerField()
    finished = models.BigIntegerField(null=True)
    host = models.CharField(max_length=255)
    pid = models.BigIntegerField()
    outcome = models.CharField(max_length=16)
    #: The cron expression and its time zone, if the job has those for a period.
    cron = models.TextField(null=True)
    #: Whose row it is, as ``jobs.tenants.Tenant.key``.
    tenant = models.TextField(null=True)
    #: ``jobs.runners.Runner`` as JSON.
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
