"""Locks that live and die with a database connection: PostgreSQL's and MySQL's.

Such a connection is a *session*, and all holders in a process share the sessions.
A waiter blocks one, so only a process's first waiter for a name stands in the server's
queue, and the others queue in the process. One name thus needs two connections at most,
and a third serves listings and tokens. A waiter that cannot have a connection polls.

A name has 1,000 slots, numbered up from its key. Exclusive and shared locks take
slot 0; a semaphore takes the lowest free one of its first ``limit``. No server can
wait for "any slot", so a semaphore's waiters queue on a gate, the key below slot
0, and only the one at the gate polls.

=============  =================================================================
``backend``    The backend interface: which session a claim goes to, and waiting
``session``    One connection's locks, and how threads take turns at it
``sharing``    When a process may open one more session, and which waiter gets it
``notices``    The rows that give the server's numbered locks a name
=============  =================================================================

``backends.postgresql`` and ``backends.mysql`` add the SQL.
"""
