"""Work that must happen once, or one at a time, however often it is asked for.

``decorators`` has the public names, and ``modes`` lets each serve sync and async code.

``@once``, ``@no_overlap`` and ``distlock_run`` start and end a run through ``runs``.
That asks ``schedule`` whether one is due, and ``runners`` whether the last is alive.

``@exactly_once`` has its steps in ``tasks``. It stores with ``results``, and so does
``@idempotent`` in the layer above. ``table`` has the SQL of jobs and results, and
``tenants`` keeps each tenant's apart.
"""
