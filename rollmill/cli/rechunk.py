"""The `rechunk` command."""

from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

import rollmill

from ..operators.units import counted, format_duration, format_size
from . import options as opt
from .app import Report, command, was_stopped
from .output import table, type_text


def _change(array: Report, name: str) -> str:
    sides = [side[name] for side in (array["before"], array["after"]) if side and side[name] is not None]
    texts = [format_size(value) if name == "bytes" else str(value) for value in sides]
    return " -> ".join(dict.fromkeys(texts))


def render(report: Report) -> Iterator[str]:
    words = {"in_shape": "in shape", "remaining": "to rewrite" if report["dry_run"] else "not finished"}
    arrays = {array["path"] or "/": array for array in report["arrays"]}
    rows = (
        (
            path,
            type_text(array) if array["dtype"] else "",
            *(_change(array, name) for name in ("chunks", "compression", "bytes")),
            words.get(array["outcome"], array["outcome"]),
        )
        for path, array in arrays.items()
    )
    yield from table(("array", "type", "chunks", "compression", "size", "outcome"), rows)
    yield from (f"{path or '/'}: finished the swap that an earlier run began." for path in report["recovered"])
    for path, array in arrays.items():
        if array["why"]:
            yield f"{path}: {array['why']}."
        if array["after"] and array["before"]["shards"] != array["after"]["shards"]:
            yield f"{path}: shards {_change(array, 'shards')}."
        if array["after"] and array["absent_files"]:
            yield f"{path}: {counted(array['absent_files'], 'absent chunk')}, which zarr reads as the fill value."
    written = report["destination"] or report["source"]
    if report["dry_run"]:
        yield f"Dry run: {counted(report['remaining'], 'array')} to rewrite. Nothing changed."
    elif was_stopped(report):
        yield "Stopped at the time limit. The same command does the rest."
    elif report["status"] in ("done", "partial") and (report["rewritten"] or report["destination"]):
        yield f"Rewrote {counted(report['rewritten'], 'array')} in {written}, in {format_duration(report['seconds'])}."
    elif report["status"] == "done":
        yield f"Nothing {'more ' * bool(report['recovered'])}to do in {written}."


@command(render, "rechunk pusht.zarr --chunks data/img=1 --chunk-size 2MB --compression zstd:3")
def rechunk(
    source: Annotated[str, Argument(metavar="ZARR", help="A Zarr group or array: a folder, zip or URL.")],
    dest: Annotated[str | None, Argument(metavar="[DEST]", help="A new store. Without it, in place.")] = None,
    array: Annotated[list[str] | None, Option(metavar="PATTERN", help="Change only these arrays.")] = None,
    chunk_size: opt.ChunkSize = None,
    chunks: Annotated[
        list[str] | None, Option(metavar="[PATTERN=]N,N…", help="Lengths along the first axes, or `keep`.")
    ] = None,
    chunk_length: Annotated[
        list[str] | None, Option(metavar="[PATTERN=]N", help="Rows in a chunk. Other axes keep their chunks.")
    ] = None,
    max_chunk_length: Annotated[
        list[str] | None, Option(metavar="[PATTERN=]N", help="The most rows in a chunk.")
    ] = None,
    compression: opt.Compression = None,
    check: Annotated[bool, Option("--check", help="Read back every new chunk of DEST, as is done in place.")] = False,
    overwrite: opt.Overwrite = False,
    source_option: opt.SourceOption = None,
    storage_option: Annotated[
        list[str] | None, Option(metavar="K=V", help="An fsspec option for the store that is written.")
    ] = None,
    dry_run: opt.DryRun = False,
    time_limit: opt.TimeLimit = None,
    address: opt.Address = None,
    workers: opt.Workers = None,
) -> Report:
    """Give a plain Zarr store new chunks or a new compressor. In place, nothing else may use it meanwhile."""
    return rollmill.rechunk(
        source,
        dest,
        arrays=array,
        chunk_size=chunk_size,
        chunks=chunks,
        chunk_length=chunk_length,
        max_chunk_length=max_chunk_length,
        compression=compression,
        check=check,
        overwrite=overwrite,
        source_options=opt.key_values(source_option),
        storage_options=opt.key_values(storage_option),
        dry_run=dry_run,
        time_limit=time_limit,
        address=address,
        workers=workers,
    )
