"""`rechunk`: new chunks and compressors for a plain Zarr store, in place or as a copy."""

from .job import rechunk

__all__ = ["rechunk"]
