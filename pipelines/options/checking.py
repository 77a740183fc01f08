"""The options of the jobs that check a corpus."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY
from typing import Annotated

from ...operators.options import Argument, Flag, Place, Switch, UserCode
from .adding import ENV_HELP, WRAPPER_FLAG, EnvKwargs
from .shared import ConditionOrView, CorpusAccess, RunOptions, SnapshotUrl, SourceAccess, WorkerOptions

MIN_PSNR = 25.0


class VerifyOptions(SourceAccess, CorpusAccess, RunOptions):
    """Check every file against its checksum, and every count against the index. Exits 1 on a fault."""

    url: SnapshotUrl
    _: KW_ONLY
    repair: Annotated[bool, Switch("Drop the episodes of damaged files, for a job to redo.")] = False
    since: Annotated[
        int | str | None,
        Flag("WHEN", "Only what is newer, and a sample of the rest: last, a version, a tag, an age or a date."),
    ] = None
    sample: Annotated[
        int | str | None, Flag("N|P%", "With --since, the older shards to check. By default, up to 4.")
    ] = None
    against_sources: Annotated[bool, Switch("Also compare values with the sources.")] = False
    transform: Annotated[
        UserCode | Sequence[UserCode] | None,
        Flag("MODULE:FUNCTION", "Your transform, if the conversion used one.", repeated=True),
    ] = None
    format: Annotated[
        str | Sequence[str] | None, Flag("MODULE:CLASS", "Your format, if the conversion used one.", repeated=True)
    ] = None
    min_psnr: Annotated[float, Flag("DB", "The least that a lossily encoded frame may have.")] = MIN_PSNR


def _rule_names() -> list[str]:
    from ...operators.lint.finding import RULES

    return list(RULES)


class LintOptions(CorpusAccess, RunOptions):
    """Find what would ruin training, and name the episodes and steps. Exits 1 on a finding.

    The rules are non-finite, action-range, constant-column, duplicate-column, frozen-camera, black-camera,
    duplicate-episode, timestamp-gap, extreme-length, state-jump and early-end-flag.
    """

    url: SnapshotUrl
    _: KW_ONLY
    where: ConditionOrView = None
    rules: Annotated[
        Iterable[str] | None, Flag("NAME", "Apply only this rule.", "--rule", repeated=True, choices=_rule_names)
    ] = None
    skip: Annotated[Iterable[str] | None, Flag("NAME", "Leave this rule out.", repeated=True, choices=_rule_names)] = (
        None
    )
    output: Annotated[Place | None, Flag("FILE", "Save the report as JSON.", "--output -o")] = None


class ReplayOptions(CorpusAccess):
    """Run recorded actions through the environment again, and report the first step that differs."""

    url: SnapshotUrl
    _: KW_ONLY
    where: ConditionOrView = None
    limit: Annotated[int | None, Flag("N", "Only the first N episodes.")] = None
    env: Annotated[UserCode | None, Flag("ENV", f"{ENV_HELP} By default, the stored id.")] = None
    env_kwargs: EnvKwargs = None
    wrappers: Annotated[Sequence[UserCode] | None, WRAPPER_FLAG] = None
    imports: Annotated[
        Sequence[str], Flag("MODULE", "Registers the environment, or has its wrappers.", "--import", repeated=True)
    ] = ()
    tolerance: Annotated[float, Flag("X", "How far floating-point values may differ.", default=0)] = 0.0
    progress: bool = True


class DiffOptions(CorpusAccess, WorkerOptions):
    """Compare two corpora or snapshots by their values, not their layout. Exits 1 if they differ."""

    a: Annotated[Place, Argument("A", "A corpus, or CORPUS@VERSION.")]
    b: Annotated[Place, Argument("B", "Another.")]


class DoctorOptions(CorpusAccess):
    """Check this machine, a cluster's nodes and their way to a store, and say what to mend. Exits 1 on a fault."""

    url: Annotated[Place | None, Argument("[URL]", "A corpus, a place for one, or a source, which is only read.")] = (
        None
    )
    _: KW_ONLY
    address: Annotated[str | None, Flag("HOST:PORT", "A Ray cluster. Else RAY_ADDRESS, else only this machine.")] = None
