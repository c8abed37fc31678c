"""Side connections: to a Django database, but outside the caller's transaction."""
