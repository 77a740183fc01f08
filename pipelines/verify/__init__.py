"""`verify`: whether a corpus is whole."""

from .job import verify

__all__ = ["verify"]
