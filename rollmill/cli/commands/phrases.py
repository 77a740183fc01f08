"""What several commands say in the same words."""

from ...operators.records import Quality
from ...operators.units import counted
from ...pipelines.reports.adding import CollectReport, ConvertReport
from ...pipelines.reports.handing_over import RechunkReport

MOST_LISTED = 10  # Of failures and the like. `--json` has more.
STOPPED = "Stopped at the time limit. The same command does the rest."


def was_stopped(report: CollectReport | ConvertReport | RechunkReport) -> bool:
    """Whether a time limit left work undone. Skipped input is worse, and so takes the status."""
    if report["status"] == "partial":
        return bool(report["remaining"]) and not report["dry_run"]
    return report["status"] == "stopped"


def type_text(dtype: str, shape: list[int] | None) -> str:
    if shape is None:
        return f"{dtype}[varies]"
    return f"{dtype}{shape or ''}"


def quality_line(column: str, quality: Quality) -> str:
    loss = "no loss"
    if quality["psnr"] is not None:
        loss = f"PSNR {quality['psnr']:.1f} dB"
    return f"  {column}: {loss} on {counted(quality['frames'], 'sampled frame')}"
