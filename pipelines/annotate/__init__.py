"""`annotate`: running a function over stored episodes, and keeping only what it adds."""

from .job import annotate

__all__ = ["annotate"]
