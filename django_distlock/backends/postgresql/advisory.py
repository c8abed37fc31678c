"""What side connections and callers' own share in holding advisory locks.

Both hold *session* locks, and both only inside a transaction. Session locks can be
freed one by one, and survive errors and savepoints. The open transaction keeps a
pooler from passing the connection on, locks and all, to another client.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from django_distlock.backends.claims import Claim
from django_distlock.backends.sessions.session import Session
from django_distlock.db.raw import ADVISORY_LOCKS, advisory

LONGEST_TIMEOUT = 2**31 - 1

# Rolling back undoes the settings of a wait, and an error, but not a session lock.
END_WAIT = "ROLLBACK TO SAVEPOINT distlock; RELEASE SAVEPOINT distlock;"


def wait_sql(key: int, claim: Claim) -> str:
    timeout = claim.remaining() * 1000
    milliseconds = 0 if timeout > LONGEST_TIMEOUT else max(1, math.ceil(timeout))
    return (
        f"SAVEPOINT distlock; SET LOCAL lock_timeout = {milliseconds};"
        " SET LOCAL statement_timeout = 0;"
        # So that a killed waiter leaves the queue. Windows servers refuse it.
        " SELECT set_config('client_connection_check_interval', '200', true)"
        " WHERE version() !~ 'Visual C|msvc|mingw';"
        f" SELECT {advisory('advisory_lock', key, claim.shared)}; {END_WAIT}"
    )


def undo_wait_sql(key: int, shared: bool) -> str:
    # The lock can be granted in the very moment that the wait fails.
    return (
        f"{END_WAIT} SELECT {advisory('advisory_unlock', key, shared)}"
        f" FROM {ADVISORY_LOCKS} WHERE key = {key} AND pid = pg_backend_pid()"
    )


def select_each(action: str, locks: Sequence[tuple[int, bool]]) -> str:
    return f"SELECT ARRAY[{', '.join(f'{advisory(action, *k)}::text' for k in locks)}]"


class AdvisorySession(Session):
    def try_sql(self, key: int, shared: bool) -> str:
        if key not in self.shared:
            return advisory("try_advisory_lock", key, shared)
        # A second reader joins the session's first, unless a writer is waiting.
        waiters = f"SELECT FROM {ADVISORY_LOCKS} WHERE key = {key} AND NOT granted"
        return f"(NOT EXISTS ({waiters}))"

    def free_sql(self, key: int) -> str:
        attempt = advisory("try_advisory_lock", key, True)
        undo = advisory("advisory_unlock", key, True)
        return f"(CASE WHEN {attempt} THEN {undo} ELSE FALSE END)"
