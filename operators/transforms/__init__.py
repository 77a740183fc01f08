"""Episode in, episode out. Columns stay lazy, and those that nothing touches stay encoded."""

from .chain import Transforms
from .changes import Changes, Dropped

__all__ = ["Changes", "Dropped", "Transforms"]
