"""What another package needs to add an export format."""

from .operators.exports.contents import Contents, Notes, dense
from .operators.exports.target import Target, Written

__all__ = ["Contents", "Notes", "Target", "Written", "dense"]
