"""SQL over the `episodes` and `steps` of a selection."""

from .database import Database

__all__ = ["Database"]
