"""The command line."""

from . import commands
from .app import main

__all__ = ["commands", "main"]
