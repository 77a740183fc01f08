"""The options of the jobs that make one edit."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any, TypeAlias

from ...operators.options import Argument, Flag, Ids, KeyValues, Place, Size, Switch
from .shared import CorpusAccess, CorpusUrl, DryRun

_ChosenByCondition: TypeAlias = Annotated[
    str | None, Flag("SQL", "The episodes that meet this condition on the index columns.")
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
