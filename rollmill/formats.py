"""What another package needs to add a source format."""

from .operators.codecs.pictures import picture_column
from .operators.columns import LazyColumn
from .operators.episode import EpisodeData
from .operators.formats.documents import natural_order
from .operators.formats.source import Entry, NoSteps, Plan, Source
from .operators.schema import ColumnType
from .operators.storage import Location

__all__ = [
    "ColumnType",
    "Entry",
    "EpisodeData",
    "LazyColumn",
    "Location",
    "NoSteps",
    "Plan",
    "Source",
    "natural_order",
    "picture_column",
]
