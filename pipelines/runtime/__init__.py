"""One runtime for every job, in this process or on Ray."""

from .runtime import RunOptions, Runtime
from .stopping import Interrupted, should_stop

__all__ = ["Interrupted", "RunOptions", "Runtime", "should_stop"]
