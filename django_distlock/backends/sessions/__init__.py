"""Locks that live and die with a database connection: PostgreSQL's and MySQL's.

A name has 1,000 slots, numbered up from its key. Exclusive and shared locks take
slot 0; a semaphore takes the lowest free one of its first ``limit``. No server can
wait for "any slot", so a semaphore's waiters queue on a gate, the key below slot
0, and only the one at the gate polls.
"""
