"""Policies: making them, calling them, and serving one to many workers."""
