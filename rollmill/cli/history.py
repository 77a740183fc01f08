"""Commands for the history of a corpus: `tag`, `rollback` and `gc`."""

from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

import rollmill

from ..operators.units import counted, format_size
from . import options as opt
from .app import Report, command


def render_tag(report: Report) -> Iterator[str]:
    yield f"{report['tag']} {'no longer tags' if report['deleted'] else 'tags'} version {report['tagged']}."


@command(render_tag, "tag my-corpus paper-v1")
def tag(
    corpus: opt.Snapshot,
    name: Annotated[str, Argument(metavar="NAME", help="The tag.", show_default=False)],
    delete: Annotated[bool, Option("--delete", help="Remove the tag.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Move the tag if it names another version.")] = False,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Name a snapshot, so that CORPUS@NAME opens it and gc keeps it."""
    options = opt.key_values(storage_option)
    return rollmill.tag(corpus, name, delete=delete, overwrite=overwrite, storage_options=options)


def render_rollback(report: Report) -> Iterator[str]:
    episodes = f"{counted(report['episodes'], 'episode')} in place of {report['episodes_before']:,}"
    if report["dry_run"]:
        yield f"Would go back to version {report['restored']}: {episodes}. Nothing changed."
    else:
        yield f"Version {report['version']} holds what version {report['restored']} did: {episodes}."


@command(render_rollback, "rollback my-corpus 41")
def rollback(
    corpus: opt.Corpus,
    version: Annotated[str, Argument(metavar="VERSION", help="A version or a tag.", show_default=False)],
    dry_run: opt.DryRun = False,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Go back to an earlier snapshot, by a new commit that can itself be undone."""
    return rollmill.rollback(corpus, version, dry_run=dry_run, storage_options=opt.key_values(storage_option))


def render_gc(report: Report) -> Iterator[str]:
    versions, files = counted(report["expired_versions"], "version"), counted(report["removed_files"], "file")
    files += f" ({format_size(report['removed_bytes'])})"
    if report["status"] == "done" and not report["removed_files"]:
        yield f"Nothing to do: {report['corpus']} has no unneeded file that is old enough."
    elif report["dry_run"]:
        yield f"Would expire {versions} and remove {files}. Nothing changed."
    else:
        yield f"Expired {versions} and removed {files}."
    if report["foreign_files"]:
        foreign = counted(report["foreign_files"], "file")
        yield f"Not rollmill's, and left alone: {foreign}, such as {report['foreign'][0]}"
    if report["status"] == "stopped":
        yield "Stopped at the time limit. The same command does the rest."


@command(render_gc, "gc s3://lab/corpus --older-than 14d")
def gc(
    corpus: opt.Corpus,
    older_than: Annotated[str, Option(metavar="TIME", help="How long a file stays after its last use.")] = "7d",
    force: Annotated[bool, Option("--force", help="Allow an --older-than under one hour.")] = False,
    dry_run: opt.DryRun = False,
    time_limit: opt.TimeLimit = None,
    storage_option: opt.StorageOption = None,
) -> Report:
    """Expire old untagged snapshots, and remove the files that no other snapshot needs."""
    options = opt.key_values(storage_option)
    return rollmill.gc(
        corpus, older_than=older_than, force=force, dry_run=dry_run, time_limit=time_limit, storage_options=options
    )
