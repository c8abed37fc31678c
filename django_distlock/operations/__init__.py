"""What operators see and do, through the commands and the dashboard.

``listing`` asks the stores and databases who holds and who waits right now.
``recorder`` notes what goes badly, as ``totals``, and ``history`` stores that.
``report`` gathers all of it for display, and ``release`` takes a lock by force.
"""
