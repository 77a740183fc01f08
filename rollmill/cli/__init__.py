"""The command line. Each module declares some commands and how their reports read; the work is in `pipelines`."""

from . import collect, convert, export, history, inspect, lint, maintain, optimize, query, rechunk, run, stats, view
from .app import main

__all__ = [
    "collect",
    "convert",
    "export",
    "history",
    "inspect",
    "lint",
    "main",
    "maintain",
    "optimize",
    "query",
    "rechunk",
    "run",
    "stats",
    "view",
]
