"""The `optimize` command."""

from collections.abc import Iterator

from ...operators.units import counted, format_duration, format_size
from ...pipelines.options.maintaining import OptimizeOptions
from ...pipelines.reports.maintaining import CorpusSize, ExpectedColumn, OptimizeReport
from .declaration import add_command
from .output import table
from .phrases import STOPPED, choice_lines, codec_and_chunk, quality_line

_REASONS = {
    "small": "small",
    "large": "too large",
    "deleted": "with deleted episodes",
    "layout": "in another layout",
    "overlays": "with added columns to fold in",
}


def render(report: OptimizeReport) -> Iterator[str]:
    planned = report["planned"]
    yield from (f"warning: {warning}" for warning in report["warnings"])
    yield from choice_lines(report["measured"], report["dry_run"])
    if not planned["tasks"] and report["status"] == "stopped":  # While it measured.
        yield STOPPED
        return
    if not planned["tasks"]:
        yield f"Nothing to do: {report['corpus']} is in line with its layout."
        return
    reasons = ", ".join(f"{count:,} {_REASONS[reason]}" for reason, count in planned["reasons"].items())
    contents = f"{counted(planned['episodes'], 'episode')}, {format_size(planned['bytes'])}"
    yield f"To rewrite: {counted(planned['shards'], 'shard')} ({reasons}), with {contents}."
    if report["dry_run"]:
        yield from _expectations(report)
    else:
        yield from _results(report)


def _row(column: ExpectedColumn) -> tuple[str, ...]:
    sides = column["before"], column["after"]
    loss = "no loss"
    if column["psnr"] is not None:
        loss = f"{column['psnr']:.1f} dB"
    return (
        column["column"],
        " → ".join(map(codec_and_chunk, sides)),
        " → ".join(format_size(side["bytes"]) for side in sides),
        " → ".join(f"{side['windows_per_second'] or 0:,}" for side in sides),
        loss,
    )


def _expectations(report: OptimizeReport) -> Iterator[str]:
    header = ("column", "stored as", "size", "windows/s", "PSNR")
    yield from table(header, map(_row, report["expected"]["columns"]), "  ")
    sizes = f"{format_size(report['before']['bytes'])} would become about {format_size(report['expected']['bytes'])}"
    yield f"Dry run: {sizes}, in {counted(report['planned']['tasks'], 'task')}. Nothing changed."


def _results(report: OptimizeReport) -> Iterator[str]:
    def totals(counts: CorpusSize) -> str:
        return f"{counted(counts['shards'], 'shard')} ({format_size(counts['bytes'])})"

    for name, quality in report["quality"].items():
        yield quality_line(name, quality)
    yield from (f"  failed: {failure}" for failure in report["failures"])
    yield (
        f"{totals(report['before'])} became {totals(report['after'])} at version {report['version']}, "
        f"after {format_duration(report['seconds'])}. `rollmill gc` frees the old ones later."
    )
    if report["status"] == "stopped":
        yield STOPPED


add_command("optimize", OptimizeOptions, render, "optimize s3://lab/corpus --compression zstd:9 --time-limit 2h")
