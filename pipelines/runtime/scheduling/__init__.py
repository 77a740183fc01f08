"""Which piece runs where and when, whatever runs it."""
