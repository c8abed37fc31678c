"""A small project for mypy, with its Django plugin, and pyright. It is not run."""
