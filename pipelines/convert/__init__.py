"""`convert`: datasets in outside formats, read in place, into a corpus."""

from .job import convert

__all__ = ["convert"]
