"""Commands for the history of a corpus: `tag`, `rollback` and `gc`."""

from collections.abc import Iterator

from ...operators.units import counted, format_size
from ...pipelines.options.maintaining import GcOptions, RollbackOptions, TagOptions
from ...pipelines.reports.maintaining import GcReport, RollbackReport, TagReport
from .declaration import add_command
from .phrases import STOPPED


def render_tag(report: TagReport) -> Iterator[str]:
    if report["deleted"]:
        yield f"{report['tag']} no longer tags version {report['tagged']}."
    else:
        yield f"{report['tag']} tags version {report['tagged']}."
    removed = report.get("removed")
    if removed:
        yield f"Removed the earlier tags {', '.join(removed)}."


add_command("tag", TagOptions, render_tag, "tag my-corpus paper-v1")


def render_rollback(report: RollbackReport) -> Iterator[str]:
    episodes = f"{counted(report['episodes'], 'episode')} in place of {report['episodes_before']:,}"
    if report["dry_run"]:
        yield f"Would go back to version {report['restored']}: {episodes}. Nothing changed."
    else:
        yield f"Version {report['version']} holds what version {report['restored']} did: {episodes}."


add_command("rollback", RollbackOptions, render_rollback, "rollback my-corpus 41")


def render_gc(report: GcReport) -> Iterator[str]:
    versions = counted(report["expired_versions"], "version")
    files = f"{counted(report['removed_files'], 'file')} ({format_size(report['removed_bytes'])})"
    if report["warnings"]:
        yield from report["warnings"]
    elif report["status"] == "done" and not report["removed_files"]:
        yield f"Nothing to do: {report['corpus']} has no unneeded file that is old enough."
    elif report["dry_run"]:
        yield f"Would expire {versions} and remove {files}. Nothing changed."
    else:
        yield f"Expired {versions} and removed {files}."
    if report["foreign_files"]:
        foreign = counted(report["foreign_files"], "file")
        yield f"Not rollmill's, and left alone: {foreign}, such as {report['foreign'][0]}"
    if report["status"] == "stopped":
        yield STOPPED


add_command("gc", GcOptions, render_gc, "gc s3://lab/corpus --older-than 14d")
