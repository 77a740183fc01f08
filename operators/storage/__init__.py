"""Files on disk or in a bucket: fsspec with retries, clear errors and create-if-absent."""

from .location import FileInfo, Location
from .range_file import open_file
from .scratch import ScratchFolder, scratch_file

__all__ = ["FileInfo", "Location", "ScratchFolder", "open_file", "scratch_file"]
