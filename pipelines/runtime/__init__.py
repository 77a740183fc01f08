"""One runtime for every job, in this process or on Ray."""

from ..options.shared import RunOptions
from ..reports.shared import Status, status_of, worst
from .runtime import Runtime
from .scheduling.executor import WornOut
from .scheduling.stopping import Interrupted, should_stop

__all__ = ["Interrupted", "RunOptions", "Runtime", "Status", "WornOut", "should_stop", "status_of", "worst"]
