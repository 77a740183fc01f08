"""The options of the jobs that keep a corpus in shape, and of those for its history."""

from dataclasses import KW_ONLY
from typing import Annotated

from ...operators.options import Argument, Flag, Switch, Time
from ...operators.options.layout import AutoOptions, LayoutOptions
from .shared import CorpusAccess, CorpusUrl, DryRun, RunOptions, SnapshotUrl, TimeLimit


class OptimizeOptions(LayoutOptions, AutoOptions, CorpusAccess, DryRun, RunOptions):
    """Compact, rechunk and recompress what is out of line, while others read and write.

    Lossless options are remembered. A lossy --images is an edit, for this run only.
    """

    url: CorpusUrl


class GcOptions(DryRun, TimeLimit, CorpusAccess):
    """Expire old untagged snapshots, and remove the files that no other snapshot needs."""

    url: CorpusUrl
    _: KW_ONLY
    older_than: Annotated[Time, Flag("TIME", "How long a file stays after its last use.")] = "7d"
    force: Annotated[bool, Switch("Allow an --older-than under one hour.")] = False


class LogOptions(CorpusAccess):
    """Show the commits of a corpus, newest first."""

    url: SnapshotUrl
    _: KW_ONLY
    limit: Annotated[int | None, Flag("N", "How many commits to show.", least=1)] = 50


class TagOptions(CorpusAccess):
    """Name a snapshot, so that CORPUS@NAME opens it and gc keeps it."""

    url: SnapshotUrl
    name: Annotated[str, Argument("NAME", "The tag. {date} and {time} stand for the present ones.")]
    _: KW_ONLY
    version: int | str | None = None
    delete: Annotated[bool, Switch("Remove the tag.")] = False
    overwrite: Annotated[bool, Switch("Move the tag if it names another version.")] = False
    keep: Annotated[int | None, Flag("N", "For a name with {date}: remove all but the last N such tags.")] = None


class RollbackOptions(DryRun, CorpusAccess):
    """Go back to an earlier snapshot, by a new commit that can itself be undone."""

    url: CorpusUrl
    version: Annotated[int | str, Argument("VERSION", "A version or a tag.")]
