"""The `rechunk` command."""

from collections.abc import Iterator

from ...operators.units import counted, format_duration, format_size
from ...pipelines.options.handing_over import RechunkOptions
from .declaration import Report, add_command, was_stopped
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


add_command(
    "rechunk", RechunkOptions, render, "rechunk pusht.zarr --chunks data/img=1 --chunk-size 2MB --compression zstd:3"
)
