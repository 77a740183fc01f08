"""Commands that look at a corpus: `info`, `log`, `diff` and `verify`."""

from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

import rollmill

from ..operators.units import counted, format_size
from . import options as opt
from .app import Report, command
from .output import table, type_text


def _totals(counts: Report) -> str:
    numbers = (counted(counts[f"{noun}s"], noun) for noun in ("episode", "step", "shard"))
    return f"{', '.join(numbers)}, {format_size(counts['bytes'])}"


def render_info(report: Report) -> Iterator[str]:
    pairs = f", {counted(report['pairs'], 'preference pair')}" if report["pairs"] else ""
    yield f"{report['corpus']}@{report['version']}: {_totals(report)}{pairs}"
    for dataset in report["datasets"]:
        others = ", ".join(f"{count:,} {state}" for state, count in dataset["not_live"].items())
        yield ""
        yield f"{dataset['name']}: {_totals(dataset)}{f' (and {others})' if others else ''}"
        rows = ((c["name"], type_text(c), c["codec"], format_size(c["bytes"])) for c in dataset["columns"])
        yield from table(("column", "type", "stored as", "size"), rows, "  ")


@command(render_info, "info s3://lab/corpus")
def info(corpus: opt.Snapshot, storage_option: opt.StorageOption = None) -> Report:
    """Show the datasets of a corpus, with their columns, sizes and codecs."""
    return rollmill.info(corpus, storage_options=opt.key_values(storage_option))


def render_log(report: Report) -> Iterator[str]:
    def changes(summary: Report) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in summary.items())

    rows = ((c["version"], c["time"], c["operation"], c["episodes"], changes(c["summary"])) for c in report["commits"])
    yield from table(("version", "time", "operation", "episodes", "changes"), rows)
    if earlier := report["version"] + 1 - len(report["commits"]):
        yield f"and {earlier:,} earlier; raise --limit to see them"


@command(render_log, "log my-corpus --limit 10")
def log(
    corpus: opt.Snapshot,
    limit: Annotated[int, Option(metavar="N", min=1, help="How many commits to show.")] = 50,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Show the commits of a corpus, newest first."""
    return rollmill.log(corpus, limit=limit, storage_options=opt.key_values(storage_option))


def render_diff(report: Report) -> Iterator[str]:
    for episode in report["differences"]:
        yield f"{episode['id']}: {'; '.join(episode['differences'])}"
    if not report["same_order"]:
        yield "The episodes are in a different order."
    if not report["same_pairs"]:
        yield "The preference pairs differ."
    if report["equal"]:
        yield f"No differences in {counted(report['same'], 'episode')}."
    else:
        yield (
            f"{report['same']:,} same, {report['changed']:,} changed, {report['only_in_a']:,} only in the first, "
            f"{report['only_in_b']:,} only in the second."
        )


@command(render_diff, "diff my-corpus@3 my-corpus")
def diff(
    a: Annotated[str, Argument(metavar="A", help="A corpus, or CORPUS@VERSION.")],
    b: Annotated[str, Argument(metavar="B", help="Another.")],
    storage_option: opt.StorageOption = None,
    address: opt.Address = None,
    workers: opt.Workers = None,
) -> Report:
    """Compare two corpora or snapshots by their values, not their layout. Exits 1 if they differ."""
    return rollmill.diff(a, b, storage_options=opt.key_values(storage_option), address=address, workers=workers)


def render_verify(report: Report) -> Iterator[str]:
    for problem in report["problems"]:
        yield problem["message"] + (
            f" It affects {counted(problem['episodes'], 'episode')}." * bool(problem["episodes"])
        )
    checked = f"{counted(report['episodes'], 'episode')} in {counted(report['shards'], 'shard')}"
    verdict = counted(len(report["problems"]), "problem") if report["problems"] else "no problems"
    yield f"Checked {checked} ({format_size(report['bytes'])}) of version {report['version']}: {verdict}."
    if report["status"] == "stopped":
        yield "Stopped at the time limit, before the end."


@command(render_verify, "verify s3://lab/corpus")
def verify(
    corpus: opt.Snapshot,
    storage_option: opt.StorageOption = None,
    time_limit: opt.TimeLimit = None,
    address: opt.Address = None,
    workers: opt.Workers = None,
) -> Report:
    """Check every file against its checksum, and every count against the index. Exits 1 on a fault."""
    return rollmill.verify(
        corpus, storage_options=opt.key_values(storage_option), time_limit=time_limit, address=address, workers=workers
    )
