"""One runtime for every job, in this process or on Ray."""

from .executor import WornOut
from .report import Status, status_of, worst
from .runtime import RunOptions, Runtime
from .stopping import Interrupted, should_stop

__all__ = ["Interrupted", "RunOptions", "Runtime", "Status", "WornOut", "should_stop", "status_of", "worst"]
