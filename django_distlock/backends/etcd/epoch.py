"""What carries tokens over the loss of all of etcd's data, when revisions restart.

The first host to need a token notes the time, as the length of one lease. Unlike a
key, that outlives a flush, so no other host's clock is asked while revisions rise.
"""

from __future__ import annotations

import time
from contextlib import suppress

from django_distlock.backends.etcd.api import GRANT, INSPECT
from django_distlock.backends.etcd.client import Client, LeaseGone
from django_distlock.backends.ordered.attempts import Attempt, Refusal

LEASE_ID = int.from_bytes(b"distlock", "big")
#: Tenths of a second since 2020 stay under etcd's longest lease until 2048.
START = 1_577_836_800


def epoch(client: Client, attempt: Attempt) -> int:
    """Return when this cluster's tokens began, in microseconds since 1970."""
    while True:
        with suppress(LeaseGone):
            found = client.call(INSPECT, INSPECT.request(ID=LEASE_ID), attempt)
            if found.grantedTTL > 0:
                return START * 10**6 + int(found.grantedTTL) * 10**5
        tenths = int((time.time() - START) * 10)
        try:
            client.call(GRANT, GRANT.request(ID=LEASE_ID, TTL=tenths), attempt)
        except Refusal as refusal:
            if "lease already exists" not in str(refusal):
                raise
