"""The command line. Each module declares some commands and how their reports read; the work is in `pipelines`."""

from . import convert, inspect, lint, maintain, query
from .app import main

__all__ = ["convert", "inspect", "lint", "main", "maintain", "query"]
