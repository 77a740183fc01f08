"""Arguments and options that several commands take."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from ..operators.errors import UsageError

Corpus = Annotated[str, Argument(metavar="CORPUS", help="A folder or URL.", show_default=False)]
Snapshot = Annotated[
    str, Argument(metavar="CORPUS", help="A folder or URL. Add @VERSION or @TAG for a snapshot.", show_default=False)
]
StorageOption = Annotated[
    list[str] | None, Option(metavar="K=V", help="An fsspec option for the corpus, such as endpoint_url=URL.")
]
SourceOption = Annotated[
    list[str] | None, Option(metavar="K=V", help="An fsspec option for the sources, such as anon=true.")
]
Where = Annotated[
    str | None, Option(metavar="SQL", help="Only episodes that meet this condition on the index columns.")
]
Images = Annotated[
    list[str] | None,
    Option(
        metavar="[PATTERN=]CODEC",
        help="lossless, jpeg[:Q], jpeg2000[:LEVEL] or video[:CODEC[:CRF]], for all pictures or matching columns.",
    ),
]
ShardSize = Annotated[str | None, Option(metavar="SIZE", help="The size at which a shard is full, such as 256MB.")]
RowGroupSize = Annotated[int | None, Option(metavar="ROWS", help="The most rows in a Parquet row group.")]
ChunkSize = Annotated[
    list[str] | None, Option(metavar="[PATTERN=]SIZE", help="The decoded size of a chunk, such as 2MB.")
]
Chunks = Annotated[
    list[str] | None, Option(metavar="[PATTERN=]N,…", help="Chunk lengths, time first, such as 16 or 1,64,64.")
]
Compression = Annotated[
    list[str] | None, Option(metavar="[PATTERN=]CODEC", help="zstd[:LEVEL], blosc[:COMPRESSOR][:LEVEL], lz4 or none.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is there.")]

DryRun = Annotated[bool, Option("--dry-run", help="Show what would be done, and change nothing.")]
TimeLimit = Annotated[str | None, Option(metavar="TIME", help="Stop cleanly after this long, such as 90s or 2h.")]
Address = Annotated[str | None, Option(metavar="HOST:PORT", help="A Ray cluster. Else RAY_ADDRESS, else a local Ray.")]
Workers = Annotated[int | None, Option(metavar="N", help="Ray workers; 0 runs in this process. By default, all cores.")]

_TEXT_KEYS = ("key", "secret", "token", "password", "username", "profile")


def key_values(pairs: list[str] | None) -> dict[str, Any]:
    """Read `K=V` options. Values are JSON where they parse as it, and `a.b=V` nests."""
    options: dict[str, Any] = {}
    for pair in pairs or ():
        path, separator, text = pair.partition("=")
        if not path or not separator:
            raise UsageError("Expected an option of the form KEY=VALUE; found one without '='.")  # It may be a secret.
        *groups, key = path.split(".")
        target = options
        for group in groups:
            target = target.setdefault(group, {})
        try:
            value = text.lower() if text.lower() in ("true", "false") else text
            target[key] = text if key in _TEXT_KEYS else json.loads(value)
        except ValueError:
            target[key] = text
    return options
