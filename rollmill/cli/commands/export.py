"""The `export` command."""

from collections.abc import Iterator

from ...operators.units import counted
from ...pipelines.options.handing_over import ExportOptions
from .declaration import Report, add_command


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


add_command("export", ExportOptions, render, 'export my-corpus lift.hdf5 --format robomimic --where "success"')
