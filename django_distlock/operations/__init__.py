"""Who holds what: the one source of data for the commands and the dashboard."""
