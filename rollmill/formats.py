"""What another package needs to add a source format."""

from .operators.codecs.pictures import picture_column
from .operators.codecs.video import video_column
from .operators.containers.documents import natural_order
from .operators.model.columns import LazyColumn
from .operators.model.episode import EpisodeData
from .operators.model.schema import ColumnType
from .operators.sources.mapping.grid import SampleStream, StepGrid
from .operators.sources.source import Entry, NoSteps, Plan, Source
from .operators.storage import Location

__all__ = [
    "ColumnType",
    "Entry",
    "EpisodeData",
    "LazyColumn",
    "Location",
    "NoSteps",
    "Plan",
    "SampleStream",
    "Source",
    "StepGrid",
    "natural_order",
    "picture_column",
    "video_column",
]
