"""The `rechunk` command."""

from collections.abc import Iterator
from typing import Literal

from ...operators.units import counted, format_duration, format_size
from ...pipelines.options.handing_over import RechunkOptions
from ...pipelines.reports.handing_over import RechunkedArray, RechunkReport
from .declaration import add_command
from .output import table
from .phrases import STOPPED, choice_lines, type_text, was_stopped


def _change(array: RechunkedArray, name: Literal["chunks", "shards", "compression", "bytes"]) -> str:
    """A value before and after, or once if it stays."""
    texts = []
    for side in (array["before"], array["after"]):
        if side is None or side[name] is None:
            continue
        if name == "bytes":
            texts.append(format_size(side["bytes"] or 0))
        else:
            texts.append(str(side[name]))
    return " -> ".join(dict.fromkeys(texts))


def _row(array: RechunkedArray, dry_run: bool) -> tuple[str, ...]:
    outcome = array["outcome"].replace("_", " ")
    if outcome == "remaining":
        outcome = "to rewrite" if dry_run else "not finished"
    type = ""
    if array["dtype"]:
        type = type_text(array["dtype"], array["shape"])
    changes = _change(array, "chunks"), _change(array, "compression"), _change(array, "bytes")
    return (array["path"] or "/", type, *changes, outcome)


def _notes(array: RechunkedArray) -> Iterator[str]:
    path, before, after = array["path"] or "/", array["before"], array["after"]
    if array["why"]:
        yield f"{path}: {array['why']}."
    if before and after and before["shards"] != after["shards"]:
        yield f"{path}: shards {_change(array, 'shards')}."
    if after and array["absent_files"]:
        yield f"{path}: {counted(array['absent_files'], 'absent chunk')}, which zarr reads as the fill value."


def render(report: RechunkReport) -> Iterator[str]:
    yield from choice_lines(report["measured"], report["dry_run"])
    rows = (_row(array, report["dry_run"]) for array in report["arrays"])
    yield from table(("array", "type", "chunks", "compression", "size", "outcome"), rows)
    yield from (f"{path or '/'}: finished the swap that an earlier run began." for path in report["recovered"])
    for array in report["arrays"]:
        yield from _notes(array)
    written = report["destination"] or report["source"]
    if report["dry_run"]:
        yield f"Dry run: {counted(report['remaining'], 'array')} to rewrite. Nothing changed."
    elif was_stopped(report):
        yield STOPPED
    elif report["status"] in ("done", "partial") and (report["rewritten"] or report["destination"]):
        yield f"Rewrote {counted(report['rewritten'], 'array')} in {written}, in {format_duration(report['seconds'])}."
    elif report["status"] == "done" and report["recovered"]:
        yield f"Nothing more to do in {written}."
    elif report["status"] == "done":
        yield f"Nothing to do in {written}."


add_command(
    "rechunk", RechunkOptions, render, "rechunk pusht.zarr --chunks data/img=1 --chunk-size 2MB --compression zstd:3"
)
