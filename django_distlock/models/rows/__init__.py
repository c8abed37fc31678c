"""Row locks, and what an instance knows of the row that it was loaded from."""
