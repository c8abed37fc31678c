"""Us and our peers, side by side on real servers. Run it with ``make bench``."""
