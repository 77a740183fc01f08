"""Each module declares some commands, and how their reports read. The work is in `pipelines`."""

from . import collect, convert, export, history, inspect, maintain, optimize, query, rechunk, run, stats, view

__all__ = [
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
