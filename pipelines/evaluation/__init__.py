"""`report`: how often a policy succeeded, and what it earned."""

from .job import report

__all__ = ["report"]
