"""The options of the jobs that make one edit."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any, TypeAlias

from ...operators.options import Argument, CorpusView, Flag, Ids, KeyValues, Place, Size, Switch
from .shared import CorpusAccess, CorpusUrl, DryRun, WorkerOptions

_ChosenByCondition: TypeAlias = Annotated[
    str | CorpusView | None, Flag("SQL", "The episodes that meet this condition on the index columns and the steps.")
]
_ChosenIds: TypeAlias = Annotated[
    Ids | None, Flag("ID", "An episode, as DATASET/KEY. Repeat it for more.", "--id", repeated=True)
]
_DatasetName: TypeAlias = Annotated[str, Argument("DATASET", "A dataset's name.")]


class EditOptions(DryRun, CorpusAccess):
    """What every edit takes."""

    url: CorpusUrl


class DeleteOptions(EditOptions):
    """Delete episodes. Earlier snapshots keep them, and no job adds them again."""

    where: _ChosenByCondition = None
    _: KW_ONLY
    ids: _ChosenIds = None
    findings: Annotated[
        Place | Mapping[str, Any] | None, Flag("FILE", "The episodes named in a report saved by lint --output.")
    ] = None


class RelabelOptions(EditOptions):
    """Change the instruction, success label or metadata of episodes, without rewriting shards."""

    where: _ChosenByCondition = None
    _: KW_ONLY
    ids: _ChosenIds = None
    instruction: Annotated[str | None, Flag("TEXT", "The new instruction.")] = None
    success: Annotated[bool | None, Switch("The new success label.", "--success/--failure")] = None
    metadata: Annotated[Mapping[str, Any] | None, KeyValues("A value to set; null removes the key.")] = None
    labels: Annotated[
        Place | Sequence[Mapping[str, Any]] | None,
        Flag("FILE", "A CSV, JSON or Parquet table with an id and labels in each row.", "--from"),
    ] = None
    skip_missing: Annotated[bool, Switch("With --from, go on without the ids that the corpus lacks.")] = False


class TrimOptions(EditOptions, WorkerOptions):
    """Remove idle steps from episodes, or keep a span of each. Ids, labels and votes stay, and nothing is decoded."""

    where: _ChosenByCondition = None
    _: KW_ONLY
    ids: _ChosenIds = None
    start: Annotated[int | None, Flag("STEP", "The first step of each episode to keep.")] = None
    stop: Annotated[int | None, Flag("STEP", "The first step after those to keep.")] = None
    idle: Annotated[bool, Switch("Remove the steps at which the robot rests.")] = False
    rule: Annotated[str | None, Flag("still|openpi|openvla", "What a rest is. By default, still.")] = None
    throughout: Annotated[
        bool | None, Switch("Remove every rest, or those at the ends. By default, the rule's.", "--throughout/--ends")
    ] = None
    split: Annotated[bool, Switch("Make an episode of each stretch between rests, rather than join them.")] = False
    column: Annotated[str | None, Flag("NAME", "The column or group to watch. By default, the action.")] = None
    threshold: Annotated[float | None, Flag("X", "The least that counts as motion, in its own units.")] = None
    min_steps: Annotated[int | None, Flag("N", "A shorter rest stays.")] = None
    margin: Annotated[int, Flag("N", "Keep this many steps of a rest next to the motion.")] = 0


class AmendOptions(EditOptions):
    """Set values of a dataset's metadata, such as its rate. No later job undoes it."""

    dataset: _DatasetName
    metadata: Annotated[Mapping[str, Any] | None, KeyValues("A value to set; null removes the key.")] = None


class CutOptions(EditOptions):
    """Remove a range of steps. An episode that is cut in the middle becomes two."""

    start: Annotated[int, Flag("STEP", "The first step to remove, counted across all episodes.")]
    stop: Annotated[int | None, Flag("STEP", "The first step to keep again. By default, none.")] = None


class RenameOptions(EditOptions):
    """Rename a dataset."""

    dataset: _DatasetName
    name: Annotated[str, Argument("NAME", "Its new name.")]


class RemoveOptions(EditOptions):
    """Remove a dataset and forget it, so that a job can make it afresh. Earlier snapshots keep it."""

    dataset: _DatasetName


class CapacityOptions(EditOptions):
    """Make the corpus a ring buffer. From now on, each commit drops the oldest episodes that do not fit."""

    _: KW_ONLY
    episodes: Annotated[int | None, Flag("N", "The most episodes.")] = None
    steps: Annotated[int | None, Flag("N", "The most steps.")] = None
    bytes: Annotated[Size | None, Flag("SIZE", "The most stored bytes, such as 50GB.")] = None
    unlimited: Annotated[bool, Switch("Lift the capacity.")] = False
