"""The `export` command."""

from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

import rollmill

from ..operators.exports.registry import EXPORTS
from ..operators.units import counted
from . import options as opt
from .app import Report, command

_FORMATS = ", ".join(EXPORTS.built_in)


def render(report: Report) -> Iterator[str]:
    for kind in ("left_out", "filled", "changed"):
        yield from (f"{kind.replace('_', ' ')}: {what}: {why}" for what, why in report[kind].items())
    what = f"{counted(report['episodes'], 'episode')} ({counted(report['steps'], 'step')}) as {report['format']}"
    place = report["destination"]
    if report["dry_run"] and report["replaces"]:
        yield f"Would export {what} to {place}, replacing the export there."
    elif report["dry_run"]:
        yield f"Would export {what} to {place}."
    elif report["finished"]:
        yield f"Exported {what} to {place}."
    else:
        if report["replaces"]:
            yield f"The export to {place} is not finished. The earlier one is still there."
        else:
            yield f"The export to {place} is not finished, and does not open."
        if report["resumable"]:
            yield "Run it again to go on from here."
        else:
            yield "Run it again, with time for all of it: it starts afresh."


@command(render, 'export my-corpus lift.hdf5 --format robomimic --where "success"')
def export(
    corpus: opt.Snapshot,
    dest: Annotated[str, Argument(metavar="DEST", help="A file for robomimic or a .zip, else a folder; or a URL.")],
    format: Annotated[str, Option(metavar="F", help=f"One of {_FORMATS}.", autocompletion=lambda: EXPORTS.names())],
    where: opt.Where = None,
    images: Annotated[
        list[str] | None,
        Option(metavar="[PATTERN=]CODEC", help="lossless; jpeg2000[:LEVEL] for Zarr; video[:CODEC[:CRF]] for LeRobot."),
    ] = None,
    compression: opt.Compression = None,
    chunk_size: opt.ChunkSize = None,
    chunks: opt.Chunks = None,
    fps: Annotated[float | None, Option(metavar="HZ", help="Steps a second, for LeRobot.")] = None,
    overwrite: opt.Overwrite = False,
    storage_option: opt.StorageOption = None,
    dest_option: Annotated[
        list[str] | None, Option(metavar="K=V", help="An fsspec option for DEST. By default, the corpus's.")
    ] = None,
    dry_run: opt.DryRun = False,
    time_limit: opt.TimeLimit = None,
    address: opt.Address = None,
    workers: opt.Workers = None,
) -> Report:
    """Write episodes in another tool's format, and say what that could not hold."""
    return rollmill.export(
        corpus,
        dest,
        format=format,
        where=where,
        images=images,
        compression=compression,
        chunk_size=chunk_size,
        chunks=chunks,
        fps=fps,
        overwrite=overwrite,
        storage_options=opt.key_values(storage_option),
        dest_options=opt.key_values(dest_option),
        dry_run=dry_run,
        time_limit=time_limit,
        address=address,
        workers=workers,
    )
