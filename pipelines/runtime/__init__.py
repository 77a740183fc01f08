"""One runtime for every job, in this process or on Ray."""

from .executor import WornOut
from .runtime import RunOptions, Runtime
from .stopping import Interrupted, should_stop

__all__ = ["Interrupted", "RunOptions", "Runtime", "WornOut", "should_stop"]
