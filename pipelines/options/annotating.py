"""The options of the jobs that add and drop columns."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Annotated, Any

from ...operators.options import Argument, ColumnPatterns, Flag, KeyValues, Switch, UserCode
from .editing import EditOptions
from .shared import ConditionOrView, CorpusAccess, CorpusUrl, DryRun, RunOptions


class AnnotateOptions(CorpusAccess, DryRun, RunOptions):
    """Add columns or labels with a function or model, without copying data. A second run does only new episodes."""

    url: CorpusUrl
    function: Annotated[
        UserCode, Argument("FUNCTION", "module:function, module:Class, return_to_go, idle or near_duplicates.")
    ]
    _: KW_ONLY
    name: Annotated[str | None, Flag("N", "What the work is remembered as. By default, the function's name.")] = None
    version: Annotated[str, Flag("V", "Another version does every episode again.")] = "1"
    reads: Annotated[
        ColumnPatterns, Flag("PATTERN", "Columns that it needs. Episodes without them are skipped.", repeated=True)
    ] = None
    where: ConditionOrView = None
    function_kwargs: Annotated[
        Mapping[str, Any] | None, KeyValues("Arguments for the function, or for making the class.", takes_json=True)
    ] = None
    block_steps: Annotated[int | None, Flag("N", "Call it on N steps at a time, not on whole episodes.")] = None
    gpus_per_worker: Annotated[float, Flag("X", "GPUs for each worker, such as 0.25.")] = 0
    overwrite: Annotated[bool, Switch("Let it replace columns that the episodes came with.")] = False


class DropOptions(EditOptions):
    """Drop columns from a dataset's episodes. Earlier snapshots keep them."""

    dataset: Annotated[str, Argument("DATASET", "A dataset's name.")]
    columns: Annotated[str | Sequence[str], Argument("PATTERN...", "Columns, groups or globs.", repeated=True)]
