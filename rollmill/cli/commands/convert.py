"""The commands `convert` and `scan`."""

from collections.abc import Iterator

from ...operators.units import counted, format_duration, format_size
from ...pipelines.options.adding import ConvertOptions
from ...pipelines.options.looking import ScanOptions
from ...pipelines.reports.adding import ConvertCounts, ConvertReport, DatasetReceipt
from ...pipelines.reports.looking import ScanReport
from .declaration import add_command
from .output import table
from .phrases import MOST_LISTED, STOPPED, nonzero_counts, quality_line, type_text, was_stopped

_DETAILED_DATASETS = 5


def render(report: ConvertReport) -> Iterator[str]:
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
        yield STOPPED


def _has_news(counts: ConvertCounts) -> bool:
    """Whether a run that had nothing to read still has something to tell."""
    lost_or_kept = counts["removed"] or counts["dropped"] or counts["kept"] or counts["outdated"]
    return bool(lost_or_kept or counts["pairs_brought"] or counts["pairs_disputed"])


def _sum(counts: ConvertCounts, dry_run: bool) -> str:
    """The episodes that were found, as the sum of what became of them."""
    terms = [f"{counts['already_there']:,} already there", f"{counts['filtered']:,} filtered"]
    if not dry_run:
        terms = [f"{counts['converted']:,} converted", *terms, f"{counts['failed']:,} failed"]
    if counts["remaining"] and dry_run:
        terms.append(f"{counts['remaining']:,} to convert")
    elif counts["remaining"]:
        terms.append(f"{counts['remaining']:,} not reached")
    notes = {
        "changed in the source": counts["replaced"],
        "deleted earlier": counts["deleted"],
        "gone from the source, removed": counts["removed"],
        "kept although the source differs": counts["kept"],
        "overwritten": counts["overwritten"],
        "dropped by the overwrite": counts["dropped"],
        "not yet overwritten": counts["outdated"],
        "pairs added or updated": counts["pairs_brought"],
    }
    line = f"{counted(counts['found'], 'episode')} found = {' + '.join(terms)}"
    extra = "; ".join(nonzero_counts(notes))
    if extra:
        line += f" ({extra})"
    return line


def _details(dataset: DatasetReceipt, dry_run: bool, brief: bool) -> Iterator[str]:
    if dry_run:
        yield f"  {format_size(dataset['bytes'])} in {counted(dataset['tasks'], 'task')}, from {dataset['source']}"
        columns = (
            (name, type_text(column["dtype"], column["shape"]), column["codec"])
            for name, column in dataset["columns"].items()
        )
        yield from table(("column", "type", "stored as"), columns, "  ")
    fields = (
        (name, field["fate"], field["target"] or "", field["why"])
        for name, field in dataset["fields"].items()
        if not brief or field["fate"] == "dropped"
    )
    yield from table(("source field", "fate", "as", "why"), fields, "  ")
    streams = (
        (name, _rate_text(each["rate"]), f"{each['offset']:.3f} s", each["gaps"], f"{each['oldest_held']:.3f} s")
        for name, each in dataset["streams"].items()
    )
    yield from table(("stream", "rate", "offset", "gaps", "oldest held"), streams, "  ")
    for name, quality in dataset["quality"].items():
        yield quality_line(name, quality)
    if dataset["frames_checked"]:
        yield f"  {counted(dataset['frames_checked'], 'frame')} decoded as a check"


def _messages(dataset: DatasetReceipt) -> Iterator[str]:
    reasons = [failure["reason"] for failure in dataset["failures"]]
    for label, messages in (("guess", dataset["guesses"]), ("warning", dataset["warnings"]), ("failed", reasons)):
        yield from (f"  {label}: {message}" for message in messages[:MOST_LISTED])
        if len(messages) > MOST_LISTED:
            yield f"  {label}: and more, which --json lists"


def _rate_text(rate: float | None) -> str:
    if rate is None:
        return ""
    return f"{rate:.4g} Hz"


def render_scan(report: ScanReport) -> Iterator[str]:
    found = [report["format"] or "a layout of its own"]
    if report["datasets"] > 1:
        found.append(f"the first of {report['datasets']:,} datasets")
    if report["episodes"] is not None:
        found.append(counted(report["episodes"], "episode"))
    yield f"{report['source']}: {', '.join(found)}"
    fields = (
        (each["name"], each["type"], "" if each["count"] is None else each["count"], _rate_text(each["rate"]))
        for each in report["fields"]
    )
    yield from table(("field", "type", "count", "rate"), fields, "  ")
    if report["draft"] is None:
        yield from (f"  note: {note}" for note in report["notes"])
        if report["format"]:
            yield "`rollmill convert` reads it as it is."
        return
    yield ""
    yield from report["draft"].splitlines()
    yield ""
    if report["output"]:
        yield f"Check the draft in {report['output']}, and give it to `rollmill convert` with --mapping."
    else:
        yield "To save this draft for `rollmill convert --mapping`, add --output FILE."


add_command("scan", ScanOptions, render_scan, "scan recordings/ --output lab.yaml")
add_command("convert", ConvertOptions, render, "convert s3://lab/demos/ my-corpus --images jpeg:90 --on-error skip")
