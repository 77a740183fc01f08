"""The options that say how episodes are stored. `Layout` reads them."""

from dataclasses import KW_ONLY
from typing import Annotated

from .declaration import Flag, OptionGroup
from .kinds import ColumnPatterns, PerColumn, Size


class ImageOptions(OptionGroup):
    _: KW_ONLY
    images: Annotated[
        PerColumn | None,
        Flag(
            "[PATTERN=]CODEC",
            "lossless, jpeg[:Q], jpeg2000[:LEVEL] or video[:CODEC[:CRF]], for all pictures or matching columns.",
            repeated=True,
        ),
    ] = None


class RoleOptions(OptionGroup):
    """Whatever adds to a dataset takes this. The dataset remembers it."""

    _: KW_ONLY
    roles: Annotated[
        PerColumn | None,
        Flag(
            "PATTERN=ROLE",
            "What pictures show, where their name does not tell: colour, depth or mask.",
            names="--role",
            repeated=True,
        ),
    ] = None


class ShardOptions(OptionGroup):
    """Whatever writes to a corpus takes these."""

    _: KW_ONLY
    shard_size: Annotated[Size | None, Flag("SIZE", "The size at which a shard is full, such as 256MB.")] = None
    row_group_size: Annotated[int | None, Flag("ROWS", "The most rows in a Parquet row group.")] = None


class ChunkOptions(OptionGroup):
    """Whatever lays out Zarr arrays anew takes these."""

    _: KW_ONLY
    chunk_size: Annotated[
        PerColumn | None, Flag("[PATTERN=]SIZE", "The decoded size of a chunk, such as 2MB.", repeated=True)
    ] = None
    chunks: Annotated[
        PerColumn | None, Flag("[PATTERN=]N,…", "Chunk lengths, time first, such as 16 or 1,64,64.", repeated=True)
    ] = None
    compression: Annotated[
        PerColumn | None,
        Flag("[PATTERN=]CODEC", "zstd[:LEVEL], blosc[:COMPRESSOR][:LEVEL], lz4 or none.", repeated=True),
    ] = None


class LayoutOptions(ShardOptions, ChunkOptions, ImageOptions):
    """All that a corpus has."""


class AutoOptions(OptionGroup):
    _: KW_ONLY
    auto: Annotated[
        str | None,
        Flag(
            "size|balanced",
            "Try lossless layouts on a sample. Take the smallest, or the smallest that reads at least half as fast.",
            choices=lambda: ["size", "balanced"],
        ),
    ] = None


class ArrayOptions(ChunkOptions, AutoOptions):
    """What is to become of the arrays of a plain Zarr store."""

    _: KW_ONLY
    arrays: Annotated[ColumnPatterns, Flag("PATTERN", "Change only these arrays.", "--array", repeated=True)] = None
    chunks: Annotated[
        PerColumn | None, Flag("[PATTERN=]N,N…", "Lengths along the first axes, or `keep`.", repeated=True)
    ] = None
    compression: Annotated[
        PerColumn | None,
        Flag("[PATTERN=]CODEC", "zstd[:LEVEL], blosc[:COMPRESSOR][:LEVEL], lz4, none or jpegxl.", repeated=True),
    ] = None
    chunk_length: Annotated[
        PerColumn | None, Flag("[PATTERN=]N", "Rows in a chunk. Other axes keep their chunks.", repeated=True)
    ] = None
    max_chunk_length: Annotated[PerColumn | None, Flag("[PATTERN=]N", "The most rows in a chunk.", repeated=True)] = (
        None
    )
