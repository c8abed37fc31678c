"""Locks. Backends reach these tables by SQL, on side connections."""

from django.db import models
from django.utils.translation import gettext_lazy as _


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
