"""Snapshots and the tables that they list."""
