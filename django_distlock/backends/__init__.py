"""One thin translation of ``base.BaseBackend`` for each store."""
