"""RLDS episodes in a TFDS folder."""

from .target import RldsTarget

__all__ = ["RldsTarget"]
