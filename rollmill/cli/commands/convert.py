"""The `convert` command."""

from collections.abc import Iterator

from ...operators.units import counted, format_duration, format_size
from ...pipelines.options.adding import ConvertOptions
from .declaration import Report, add_command, was_stopped
from .output import table, type_text

_LISTED = 10
_DETAILED_DATASETS = 5


def render(report: Report) -> Iterator[str]:
    for dataset in report["datasets"]:
        brief = len(report["datasets"]) > _DETAILED_DATASETS and not report["dry_run"]
        yield f"{dataset['name']} ({dataset['format']}): {_sum(dataset, report['dry_run'])}"
        if dataset["tasks"]:
            yield from _details(dataset, report["dry_run"], brief)
        if dataset["tasks"] or _has_news(dataset):
            yield from _messages(dataset)
    for source in report["unreadable"]:
        yield f"unreadable: {source['reason']}"
    if report["ignored_files"]:
        yield f"Part of no dataset: {counted(report['ignored_files'], 'file')}, such as {report['ignored'][0]}"
    if len(report["datasets"]) > 1:
        yield f"In all: {_sum(report, report['dry_run'])}"
    if report["dry_run"]:
        yield f"Dry run: {format_size(report['bytes'])} to read in {counted(report['tasks'], 'task')}. Nothing changed."
    elif report["status"] == "done" and not report["tasks"] and not _has_news(report):
        yield f"Nothing to do: {report['corpus']} is up to date."
    elif report["version"] is not None:
        yield f"{report['corpus']} is at version {report['version']}, after {format_duration(report['seconds'])}."
    if was_stopped(report):
        yield "Stopped at the time limit. The same command does the rest."


def _has_news(counts: Report) -> bool:
    """Whether a run that had nothing to read still has something to tell."""
    return any(counts[name] for name in ("removed", "dropped", "kept", "outdated", "pairs_brought", "pairs_disputed"))


def _sum(counts: Report, dry_run: bool) -> str:
    terms = {
        "converted": None if dry_run else counts["converted"],
        "already there": counts["already_there"],
        "filtered": counts["filtered"],
        "failed": None if dry_run else counts["failed"],
        "to convert" if dry_run else "not reached": counts["remaining"] or None,
    }
    notes = {
        "replaced": "changed in the source",
        "deleted": "deleted earlier",
        "removed": "gone from the source, removed",
        "kept": "kept although the source differs",
        "overwritten": "overwritten",
        "dropped": "dropped by the overwrite",
        "outdated": "not yet overwritten",
        "pairs_brought": "pairs added or updated",
    }
    extra = "; ".join(f"{counts[name]:,} {text}" for name, text in notes.items() if counts[name])
    total = " + ".join(f"{count:,} {name}" for name, count in terms.items() if count is not None)
    return f"{counted(counts['found'], 'episode')} found = {total}{f' ({extra})' if extra else ''}"


def _details(dataset: Report, dry_run: bool, brief: bool) -> Iterator[str]:
    if dry_run:
        yield f"  {format_size(dataset['bytes'])} in {counted(dataset['tasks'], 'task')}, from {dataset['source']}"
        columns = ((name, type_text(column), column["codec"]) for name, column in dataset["columns"].items())
        yield from table(("column", "type", "stored as"), columns, "  ")
    fields = (
        (name, field["fate"], field["target"] or "", field["why"])
        for name, field in dataset["fields"].items()
        if not brief or field["fate"] == "dropped"
    )
    yield from table(("source field", "fate", "as", "why"), fields, "  ")
    for name, quality in dataset["quality"].items():
        psnr = "no loss" if quality["psnr"] is None else f"PSNR {quality['psnr']:.1f} dB"
        yield f"  {name}: {psnr} on {counted(quality['frames'], 'sampled frame')}"
    if dataset["frames_checked"]:
        yield f"  {counted(dataset['frames_checked'], 'frame')} decoded as a check"


def _messages(dataset: Report) -> Iterator[str]:
    reasons = [failure["reason"] for failure in dataset["failures"]]
    for label, messages in (("guess", dataset["guesses"]), ("warning", dataset["warnings"]), ("failed", reasons)):
        yield from (f"  {label}: {message}" for message in messages[:_LISTED])
        if len(messages) > _LISTED:
            yield f"  {label}: and more, which --json lists"


add_command("convert", ConvertOptions, render, "convert s3://lab/demos/ my-corpus --images jpeg:90 --on-error skip")
