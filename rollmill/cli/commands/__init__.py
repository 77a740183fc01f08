"""Each module declares some commands, and how their reports read. The work is in `pipelines`."""

from . import annotate, collect, convert, export, history, inspect, maintain, optimize, query, rechunk, run, stats, view

__all__ = [
    "annotate",
    "collect",
    "convert",
    "export",
    "history",
    "inspect",
    "maintain",
    "optimize",
    "query",
    "rechunk",
    "run",
    "stats",
    "view",
]
