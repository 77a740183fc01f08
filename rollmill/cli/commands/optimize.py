"""The `optimize` command."""

from collections.abc import Iterator

from ...operators.units import counted, format_duration, format_size
from ...pipelines.options.maintaining import OptimizeOptions
from .declaration import Report, add_command
from .output import table

_REASONS = {"small": "small", "large": "too large", "deleted": "with deleted episodes", "layout": "in another layout"}


def render(report: Report) -> Iterator[str]:
    planned = report["planned"]
    yield from (f"warning: {warning}" for warning in report["warnings"])
    if not planned["tasks"]:
        yield f"Nothing to do: {report['corpus']} is in line with its layout."
        return
    reasons = ", ".join(f"{count:,} {_REASONS[reason]}" for reason, count in planned["reasons"].items())
    contents = f"{counted(planned['episodes'], 'episode')}, {format_size(planned['bytes'])}"
    yield f"To rewrite: {counted(planned['shards'], 'shard')} ({reasons}), with {contents}."
    yield from _expectations(report) if report["dry_run"] else _results(report)


def _expectations(report: Report) -> Iterator[str]:
    def stored(side: Report) -> str:
        return str(side["codec"]) + (f" {'×'.join(map(str, side['chunk']))}" if side["chunk"] else "")

    def row(column: Report) -> tuple[str, ...]:
        sides = column["before"], column["after"]
        return (
            column["column"],
            " → ".join(map(stored, sides)),
            " → ".join(format_size(side["bytes"]) for side in sides),
            " → ".join(f"{side['windows_per_second'] or 0:,}" for side in sides),
            "no loss" if column["psnr"] is None else f"{column['psnr']:.1f} dB",
        )

    header = ("column", "stored as", "size", "windows/s", "PSNR")
    yield from table(header, map(row, report["expected"]["columns"]), "  ")
    sizes = f"{format_size(report['before']['bytes'])} would become about {format_size(report['expected']['bytes'])}"
    yield f"Dry run: {sizes}, in {counted(report['planned']['tasks'], 'task')}. Nothing changed."


def _results(report: Report) -> Iterator[str]:
    def totals(counts: Report) -> str:
        return f"{counted(counts['shards'], 'shard')} ({format_size(counts['bytes'])})"

    for name, quality in report["quality"].items():
        psnr = "no loss" if quality["psnr"] is None else f"PSNR {quality['psnr']:.1f} dB"
        yield f"  {name}: {psnr} on {counted(quality['frames'], 'sampled frame')}"
    yield from (f"  failed: {failure}" for failure in report["failures"])
    yield (
        f"{totals(report['before'])} became {totals(report['after'])} at version {report['version']}, "
        f"after {format_duration(report['seconds'])}. `rollmill gc` frees the old ones later."
    )
    if report["status"] == "stopped":
        yield "Stopped at the time limit. The same command does the rest."


add_command("optimize", OptimizeOptions, render, "optimize s3://lab/corpus --compression zstd:9 --time-limit 2h")
