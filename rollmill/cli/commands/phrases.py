"""What several commands say in the same words."""

from collections.abc import Iterator

from ...operators.records import MeasuredColumn, Quality, StoredAs
from ...operators.units import counted, format_size
from ...pipelines.reports.adding import CollectReport, ConvertReport
from ...pipelines.reports.handing_over import RechunkReport
from .output import table

MOST_LISTED = 10  # Of failures and the like. `--json` has more.
STOPPED = "Stopped at the time limit. The same command does the rest."


def was_stopped(report: CollectReport | ConvertReport | RechunkReport) -> bool:
    """Whether a time limit left work undone. Skipped input is worse, and so takes the status."""
    if report["status"] == "partial":
        return bool(report["remaining"]) and not report["dry_run"]
    return report["status"] == "stopped"


def nonzero_counts(counts: dict[str, int]) -> list[str]:
    """Such as "3 failed", for each count that is not zero."""
    return [f"{count:,} {text}" for text, count in counts.items() if count]


def type_text(dtype: str, shape: list[int] | None) -> str:
    if shape is None:
        return f"{dtype}[varies]"
    return f"{dtype}{shape or ''}"


def quality_line(column: str, quality: Quality) -> str:
    loss = "no loss"
    if quality["psnr"] is not None:
        loss = f"PSNR {quality['psnr']:.1f} dB"
    return f"  {column}: {loss} on {counted(quality['frames'], 'sampled frame')}"


def codec_and_chunk(storage: StoredAs) -> str:
    if not storage["chunk"]:
        return storage["codec"]
    return f"{storage['codec']} {'×'.join(map(str, storage['chunk']))}"


def choice_lines(columns: list[MeasuredColumn], dry_run: bool) -> Iterator[str]:
    """What `--auto` chose, and in a dry run all that it tried."""
    for column in columns:
        chosen = column["candidates"][column["chosen"]]
        yield f"{column['column'] or '/'}: chose {codec_and_chunk(chosen)}, for {column['goal']}."
        if dry_run:
            marks = {0: "now", column["chosen"]: "chosen"}
            rows = (
                (codec_and_chunk(each), format_size(each["bytes"]), f"{each['windows_per_second']:,}", marks.get(n, ""))
                for n, each in enumerate(column["candidates"])
            )
            yield from table(("candidate", "size", "windows/s", ""), rows, "  ")
