"""The `export` and `card` commands."""

from collections.abc import Iterator

from ...operators.units import counted
from ...pipelines.options.handing_over import CardOptions, ExportOptions
from ...pipelines.reports.handing_over import CardReport, ExportReport
from .declaration import add_command


def render(report: ExportReport) -> Iterator[str]:
    for label, notes in (
        ("left out", report["left_out"]),
        ("filled", report["filled"]),
        ("changed", report["changed"]),
    ):
        yield from (f"{label}: {what}: {why}" for what, why in notes.items())
    what = f"{counted(report['episodes'], 'episode')} ({counted(report['steps'], 'step')}) as {report['format']}"
    place = report["destination"]
    if report["up_to_date"]:
        yield f"{place} is up to date, with {what}. Nothing was written."
    elif report["dry_run"] and report["replaces"]:
        yield f"Would export {what} to {place}, replacing the export there."
    elif report["dry_run"]:
        yield f"Would export {what} to {place}."
    elif report["revision"]:
        yield f"Published {what} to {place}, as commit {report['revision']}."
    elif report["finished"] and report["kept_files"]:
        yield f"Updated {place} to {what}, and kept {counted(report['kept_files'], 'file')}."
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


def render_card(report: CardReport) -> Iterator[str]:
    if report["output"]:
        yield f"Wrote the card of {counted(report['episodes'], 'episode')} to {report['output']}."
    else:
        yield from report["markdown"].splitlines()


add_command("export", ExportOptions, render, 'export my-corpus lift.hdf5 --format robomimic --where "success"')
add_command("card", CardOptions, render_card, "card my-corpus --output README.md")
