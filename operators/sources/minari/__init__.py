"""Minari datasets, 0.4 and 0.5."""
