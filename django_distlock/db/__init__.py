"""Django's databases as locking needs them: transactions, fences, side links."""
