"""What is the same on every store: names, re-entry, waiting, renewal, loss."""
