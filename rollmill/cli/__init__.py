"""The command line. Each module declares some commands and how their reports read; the work is in `pipelines`."""

from . import collect, convert, inspect, lint, maintain, query
from .app import main

__all__ = ["collect", "convert", "inspect", "lint", "main", "maintain", "query"]
