"""`rollmill view`: a page for looking at a corpus, and the small server behind it."""

from .server import Viewer

__all__ = ["Viewer"]
