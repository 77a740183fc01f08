"""Choosing episodes of a snapshot, and reading them."""
