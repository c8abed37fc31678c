"""Saves, deletions and bulk writes that refuse a stale copy of a row."""
