"""Changing a corpus by hand: `edit`, and the jobs that make one edit each."""
