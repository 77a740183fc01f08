"""UniEnv's replay buffers. No class that a file names is ever imported."""

from .source import UnienvSource

__all__ = ["UnienvSource"]
